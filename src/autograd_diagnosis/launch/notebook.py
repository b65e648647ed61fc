"""Runs a notebook's code cells in order, in this process. The file is only read."""

import __future__

import ast
import builtins
import inspect
import json
import linecache
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from types import CodeType
from typing import Any

from autograd_diagnosis.launch.options import Refusal
from autograd_diagnosis.launch.program import Program, read
from autograd_diagnosis.launch.shadowing import standard_modules

# These change how a cell is timed or shown, not what it computes. Under `%%time` and `%%capture`
# IPython would run the cell itself, and its lines would lose their place in the notebook.
_NEEDLESS_MAGIC = re.compile(
    r"^([ \t]*)(?:%%time[ \t]*$|%%capture[ \t]*$|%time[ \t]+"
    r"|(%matplotlib\b.*|%(?:re)?load_ext[ \t]+autograd_clinic\b.*))",
    re.MULTILINE,
)
_IPYTHON_SYNTAX = re.compile(r"^\s*(?:[\w, ]+=\s*)?[%!?]|\?\s*$|\bget_ipython\(", re.MULTILINE)


class Notebook(Program):
    def __init__(self, command: list[str]) -> None:
        super().__init__(command)
        self._file = os.path.abspath(command[0])
        self._cells: dict[str, str] = {}  # by the file name that their code carries
        self._may_fail: set[str] = set()
        self._for_ipython: list[str] = []
        # Numbered as Restart and Run All numbers them.
        for number, (source, tags) in enumerate(_code_cells(command[0]), start=1):
            name = f"{self._file}, Cell In[{number}]"
            self._set_cell(name, _without_needless_magics(source))
            if "raises-exception" in tags:
                self._may_fail.add(name)
            if _needs_ipython(self._cells[name]):
                self._for_ipython.append(name)
                if find_spec("IPython") is None:
                    raise Refusal(
                        f"Cell In[{number}] of {command[0]} has a magic or a shell command, which "
                        "needs IPython. Install it with: pip install ipython"
                    )
        self.files = tuple(self._cells)

    def run(self) -> None:
        folder = os.path.dirname(self._file)
        os.chdir(folder)
        os.environ["MPLBACKEND"] = "agg"  # Otherwise `plt.show()` waits for a window to be closed.
        vars(builtins).setdefault("display", _display)
        if self._for_ipython:
            translate = _start_ipython(self.main)
            for name in self._for_ipython:
                self._set_cell(name, translate(self._cells[name]))
        self._become_main(list(self.command), folder)

        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        for name, source in self._cells.items():
            try:
                code = compile(source, name, "exec", flags, dont_inherit=True)
                flags |= code.co_flags & __future__.annotations.compiler_flag
                self._execute(code)
            except Exception as error:
                if name not in self._may_fail:
                    raise
                explanation = self.explain(error)
                self.show_ending(error)
                if explanation:
                    print(f"\n{explanation}\n", file=sys.stderr)

    def show_error(self, error: BaseException) -> None:
        # Before Python 3.13, `sys.excepthook` shows only lines that it can read from a file.
        traceback.print_exception(error)

    def _set_cell(self, name: str, source: str) -> None:
        """Tracebacks and reports quote a cell from `linecache`."""
        self._cells[name] = source
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name

    def _execute(self, code: CodeType) -> None:
        result = eval(code, vars(self.main))
        if code.co_flags & inspect.CO_COROUTINE:
            import asyncio

            asyncio.run(result)


def _code_cells(file: str) -> list[tuple[str, list[str]]]:
    """The source and the tags of each cell that Jupyter would run."""
    content = read(file)
    try:
        notebook = json.loads(content)
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        if not language.lower().startswith("python"):
            raise Refusal(f"{file} is a notebook in {language}, not in Python")
        cells = [
            ("".join(cell["source"]), list(cell.get("metadata", {}).get("tags", [])))
            for cell in notebook["cells"]
            if cell["cell_type"] == "code"
        ]
    except ValueError as error:
        raise Refusal(f"{file} is not a notebook, because it is not JSON: {error}") from None
    except (AttributeError, KeyError, TypeError):
        raise Refusal(f"{file} is not a notebook in Jupyter's format 4") from None
    return [
        (re.sub(r"\r\n?", "\n", source), tags)
        for source, tags in cells
        if source.strip() and "skip-execution" not in tags
    ]


def _without_needless_magics(source: str) -> str:
    """Every line keeps its number."""
    if _is_python(source):
        return source
    return _NEEDLESS_MAGIC.sub(lambda magic: magic[1] + ("pass" if magic[2] else ""), source)


def _needs_ipython(source: str) -> bool:
    return bool(_IPYTHON_SYNTAX.search(source)) and (
        "get_ipython(" in source or not _is_python(source)
    )


def _is_python(source: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    return True


def _start_ipython(main: Any) -> Callable[[str], str]:
    """Gives `main` a shell for its magics. Returns what turns a cell into plain Python."""
    with standard_modules():
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        config = Config({"HistoryManager": {"enabled": False}})
        shell = InteractiveShell.instance(user_module=main, config=config)

    def translate(source: str) -> str:
        # IPython drops the blank lines at the top, which would move every line number.
        blank_lines = source[: len(source) - len(source.lstrip())].count("\n")
        return "\n" * blank_lines + shell.transform_cell(source)

    return translate


def _display(*values: object, **options: object) -> None:
    print(*map(repr, values), sep="\n")
