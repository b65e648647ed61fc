"""An IPython extension that the course's kernel loads: it helps a learner back in after a restart.

It imports nothing heavy, since every kernel waits for it.
"""

import json
import os
import re
import symtable
import traceback
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from IPython.display import display

RUN_ABOVE = (
    "Click this cell, choose <b>Run &gt; Run All Above Selected Cell</b>, "
    "wait for those cells to finish, and run this one again."
)
Cell = dict[str, Any]


@dataclass(frozen=True)
class Failure:
    cell_id: str | None
    previous: tuple[str | None, ...]  # the cells run before it, to place one that isn't saved yet
    where: str
    stops_a_run: bool


class ResumeHelp:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._failures: dict[str | None, Failure] = {}
        self._run: list[str | None] = []
        self._exercise_names: set[str] = set()
        self._stops_a_run = True

    def before_request(self, message: dict[str, Any]) -> None:
        """Lets Run All go on past an unfinished exercise, and past a cell that tries one out."""
        request, metadata = message["content"], message.get("metadata", {})
        tags, code = metadata.get("tags", []), request.get("code", "")
        if "exercise" in tags:
            self._exercise_names |= set(re.findall(r"^(?:def|class) (\w+)", code, re.MULTILINE))
        if "exercise" in tags or self._exercise_names & set(re.findall(r"\w+", code)):
            request["stop_on_error"] = False
        self._stops_a_run = request.get("stop_on_error", True)
        for cell_id in metadata.get("deletedCells", []):
            self._failures.pop(cell_id, None)

    def after_cell(self, result: Any) -> None:
        if result is None:
            return
        cell_id, error = result.info.cell_id, result.error_before_exec or result.error_in_exec
        self._failures.pop(cell_id, None)
        # Not its subclass UnboundLocalError, which no other cell can cure.
        if type(error) is NameError and error.name and (html := self._advice(error.name, cell_id)):
            style = "border-left: 4px solid #d9730d; padding: 4px 12px"
            display({"text/html": f'<div style="{style}">{html}</div>'}, raw=True)
        elif error is not None and not isinstance(error, KeyboardInterrupt):
            where = _where(error)
            self._failures[cell_id] = Failure(cell_id, tuple(self._run), where, self._stops_a_run)
        self._run = [*self._run[-20:], cell_id]

    def _advice(self, name: str, cell_id: str | None) -> str:
        shown = f"<code>{escape(name)}</code>"
        try:
            above = self._cells_above(cell_id)
        except (OSError, ValueError, KeyError):  # Such as a notebook that has just been renamed.
            return (
                f"Does a cell above define {shown}? A kernel that has been restarted has "
                f"forgotten it. {RUN_ABOVE}"
            )
        defining = [place for place, cell in enumerate(above) if name in self._names_in(cell)]
        if not defining:  # A typing mistake, which Python's own message explains.
            return ""
        ids, end = [cell.get("id", "") for cell in above], defining[-1]
        for failure in reversed(self._failures.values()):
            known = [one for one in (*failure.previous, failure.cell_id) if one in ids]
            place = ids.index(known[-1]) if known else end + 1
            is_saved_below = failure.cell_id not in ids and self._is_saved(failure.cell_id)
            is_in_the_way = failure.stops_a_run and place < end and not is_saved_below
            if failure.cell_id == ids[end] or is_in_the_way:
                return (
                    f"<b>A cell above failed, so the kernel never got to {shown}.</b> It is "
                    f"{_heading_of(above[: place + 1])}, and stopped {failure.where}<br>"
                    f"Mend that cell, or delete it if you added it. Then come back. {RUN_ABOVE}"
                )
        return (
            f"<b>This kernel doesn't have {shown} yet.</b> A cell above defines it. After a "
            "restart, or on a new day, the outputs are still on the page but the variables are "
            f"gone.<br>{RUN_ABOVE}"
        )

    def _saved_cells(self) -> list[Cell]:
        # The server sets this variable, and starts the kernel in the notebook's folder.
        path = Path(self._shell.starting_dir, Path(os.environ["JPY_SESSION_NAME"]).name)
        return list(json.loads(path.read_bytes())["cells"])

    def _is_saved(self, cell_id: str | None) -> bool:
        return any(cell.get("id", "") == cell_id for cell in self._saved_cells())

    def _cells_above(self, cell_id: str | None) -> list[Cell]:
        """As the notebook was last saved. For a cell that was added since, all of them."""
        cells = self._saved_cells()
        ids = [cell.get("id", "") for cell in cells]
        return cells[: ids.index(cell_id)] if cell_id in ids else cells

    def _names_in(self, cell: Cell) -> set[str]:
        if cell["cell_type"] != "code":
            return set()
        source = "".join(cell["source"])
        try:
            code = self._shell.input_transformer_manager.transform_cell(source)
            symbols = symtable.symtable(code, "cell", "exec").get_symbols()
        except SyntaxError:
            return set(re.findall(r"^(?:def |class )?(\w+) ?[(=:]", source, re.MULTILINE))
        return {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}


def _where(error: BaseException) -> str:
    """The line of the cell itself, as HTML."""
    if isinstance(error, SyntaxError):
        number, line = error.lineno, error.text
    else:
        frames = traceback.extract_tb(error.__traceback__)
        top = next((frame for frame in frames if frame.name.startswith("<")), frames[-1])
        number, line = top.lineno, top.line
    code = escape((line or "").strip())
    return f"at its line {number} ({escape(type(error).__name__)}): <code>{code}</code>"


def _heading_of(cells: list[Cell]) -> str:
    """Where the last of these cells is, as HTML."""
    text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    outside_code = re.sub(r"```.*?```|<pre>.*?</pre>", "", text, flags=re.DOTALL)
    if not (headings := re.findall(r"^#+ +(.+)", outside_code, re.MULTILINE)):
        return "at the top"
    title = headings[-1].replace("`", "")
    return f'under the heading <a href="#{escape(title.replace(" ", "-"))}">{escape(title)}</a>'


def load_ipython_extension(shell: Any) -> None:
    resume = ResumeHelp(shell)
    shell.events.register("post_run_cell", resume.after_cell)
    if kernel := getattr(shell, "kernel", None):
        execute = kernel.shell_handlers["execute_request"]

        def handle(stream: Any, identities: Any, message: dict[str, Any]) -> Any:
            resume.before_request(message)
            return execute(stream, identities, message)

        kernel.shell_handlers["execute_request"] = handle
