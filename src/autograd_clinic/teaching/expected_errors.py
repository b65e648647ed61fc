"""Lets Run All go on past an expected error, in a front end that ignores a cell's tags.

No comment or magic marks such a cell, since that would answer the prediction above it.
"""

import hashlib
import re
import sys
from collections.abc import Collection
from typing import Any


def checksum(source: str) -> str:
    return hashlib.sha256(source.strip().encode(errors="replace")).hexdigest()[:12]


def go_on_after(shell: Any, checksums: Collection[str], exercise_names: Collection[str]) -> None:
    """The cells with these checksums, or with one of these names in them, no longer stop a run."""

    def may_fail(source: str) -> bool:
        # The Colab edition's ids are checksums too, so that a cell is still known after an edit.
        request = getattr(shell, "parent_header", None) or {}
        cell_id = request.get("metadata", {}).get("colab", {}).get("cell_id")
        if cell_id in checksums or checksum(source) in checksums:
            return True
        return any(word in exercise_names for word in re.findall(r"\w+", source))

    def print_traceback(kind: Any, error: Any, parts: Any) -> None:
        # As text, since an error message may stop the run. Colab wraps an ImportError's parts.
        sys.stdout.flush()
        text = shell.InteractiveTB.stb2text(getattr(parts, "stb", parts))
        print(text.rstrip(), file=sys.stderr, flush=True)

    def run_cell(raw_cell: str, *args: Any, **kwargs: Any) -> Any:
        if not may_fail(raw_cell):
            return type(shell).run_cell(shell, raw_cell, *args, **kwargs)
        show_traceback, shell._showtraceback = shell._showtraceback, print_traceback
        try:
            result = type(shell).run_cell(shell, raw_cell, *args, **kwargs)
        finally:
            shell._showtraceback = show_traceback
        # The diagnosis and the checks have seen the error by now. Only the kernel's reply loses it.
        if not isinstance(result.error_in_exec, KeyboardInterrupt):
            result.error_before_exec = result.error_in_exec = None
        return result

    shell.run_cell = run_cell
