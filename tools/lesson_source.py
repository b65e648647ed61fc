"""Turns a lesson's source into its notebook and its exercises. See docs/contributing.md."""

import hashlib
import re
from html import escape
from pathlib import Path

import jupytext
import nbformat
from nbformat import NotebookNode

from autograd_clinic.teaching.checking.edits import apply_diff
from autograd_clinic.teaching.pictures import inline_html

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "notebooks" / "sources"
ANSWER_TAGS = ("solution", "hidden-solution", "also-right", "tempting", "also-wrong")
HIDDEN_CODE = ("driver", "conditions")
CLAIM = "# Makes sure that what the lesson says here is true.\n"
DIFF = re.compile(r"```diff\n(.*?)\n```", re.DOTALL)
PYTHON = re.compile(r"```python\n(.*?)\n```", re.DOTALL)
FOLDED = "# The lesson's own version. Try yours first, then click here to read it.\n"
# For front ends that open a read-only cell on a double click. The empty lines hide the answers.
SPOILER = (
    "<!-- You have opened this cell's source. Press Shift+Enter to close it again."
    + "\n" * 40
    + "-->\n\n"
)
DIFF_COLOURS = {"+": "rgba(60, 180, 90, 0.25)", "-": "rgba(255, 90, 70, 0.22)"}
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}


def lesson_names() -> list[str]:
    return sorted(path.stem for path in SOURCES.glob("*.py"))


def read_source(name: str) -> list[NotebookNode]:
    text = (SOURCES / f"{name}.py").read_text(encoding="utf-8-sig")
    return jupytext.reads(text, "py:percent").cells


def tag_of(cell: NotebookNode) -> str:
    return next(iter(cell.metadata.get("tags", [])), "")


def to_notebook(cells: list[NotebookNode]) -> NotebookNode:
    """The unrun notebook: hints, solutions and quizzes folded, the other answers left out."""
    shown: list[NotebookNode] = []
    hints = solutions = 0
    for cell in cells:
        tag = tag_of(cell)
        if tag in ("exercise", "script-check"):
            hints = solutions = 0
        if tag in ("hint", "solution"):
            is_first = not (hints or solutions)
            hints, solutions = hints + (tag == "hint"), solutions + (tag == "solution")
            title = "Solution" if solutions == 1 else "Another solution"
            title = f"Hint {hints}" if tag == "hint" else title
            folded = _details(title, _coloured_diffs(cell.source))
            if is_first:
                shown.append(_with_answers(folded))
            else:
                shown[-1].source += "\n\n" + folded
        elif tag in ("quiz", "predict"):
            shown.append(_with_answers(_quiz(cell.source)))
        elif cell.cell_type == "markdown" and tag not in ANSWER_TAGS:
            shown.append(nbformat.v4.new_markdown_cell(_coloured_diffs(cell.source)))
        elif tag == "claim":
            # Folded, because it gives away the answer to the prediction above it.
            folded_away = {"tags": [tag, "remove-cell"], "jupyter": {"source_hidden": True}}
            shown.append(nbformat.v4.new_code_cell(CLAIM + cell.source, metadata=folded_away))
        elif tag == "folded":
            folded_away = {"tags": [tag, "hide-input"], "jupyter": {"source_hidden": True}}
            shown.append(nbformat.v4.new_code_cell(FOLDED + cell.source, metadata=folded_away))
        elif cell.cell_type == "code" and tag not in (*HIDDEN_CODE, "test"):
            tags = {"tags": [t for t in cell.metadata.tags if t != "any-layers"]} if tag else {}
            shown.append(nbformat.v4.new_code_cell(cell.source, metadata=tags))
    # An id follows its cell's text, so a rebuild changes few lines and nbgitpuller can merge it.
    seen: list[str] = []
    for cell in shown:
        cell.id = hashlib.sha256(f"{seen.count(cell.source)}{cell.source}".encode()).hexdigest()[
            :12
        ]
        seen.append(cell.source)
    return nbformat.v4.new_notebook(cells=shown, metadata=nbformat.from_dict(METADATA))


def _with_answers(markdown: str) -> NotebookNode:
    """Read-only, so that a double click in the course's JupyterLab doesn't show the source."""
    return nbformat.v4.new_markdown_cell(SPOILER + markdown, metadata={"editable": False})


def _coloured_diffs(markdown: str) -> str:
    """JupyterLab shows a diff block in plain black."""

    def line_html(line: str) -> str:
        text = "  ..." if line.startswith("@@") else escape(line, quote=False)
        colour = DIFF_COLOURS.get(line[:1])
        return f'<span style="background: {colour}">{text}</span>' if colour else text

    return DIFF.sub(
        lambda diff: "<pre>" + "\n".join(map(line_html, diff[1].splitlines())) + "</pre>\n",
        markdown,
    )


def _details(title: str, body: str) -> str:
    return f"<details>\n<summary>{inline_html(title)}</summary>\n\n{body.strip()}\n\n</details>"


def quiz_options(source: str) -> tuple[str, list[tuple[bool, str, str]]]:
    """The question, and for each option whether it is right, its text and its feedback."""
    question, *parts = re.split(r"^- \[([ x])\] ", source, flags=re.MULTILINE)
    options = []
    for mark, text in zip(parts[::2], parts[1::2], strict=True):
        option, _, feedback = " ".join(text.split()).partition(" :: ")
        options.append((mark == "x", option, feedback))
    return question.strip(), options


def _quiz(source: str) -> str:
    question, options = quiz_options(source)
    folded = [
        _details(option, f"> **{'Right' if right else 'No'}.** {feedback}")
        for right, option, feedback in options
    ]
    return "\n\n".join([question, *folded])


def answers(cells: list[NotebookNode]) -> dict[str, dict]:
    """For each exercise's number: its starter, its hints, and its answers by tag."""
    found: dict[str, dict] = {}
    for cell, following in zip(cells, [*cells[1:], None], strict=True):
        tag = tag_of(cell)
        if tag == "script-check":
            break
        if tag == "exercise":
            call = re.fullmatch(r'check\("(\w+\.\d+)"\)', following.source if following else "")
            if not call or call[1] in found:
                raise ValueError(f'A new check("NN.N") must follow this exercise:\n{cell.source}')
            current = found[call[1]] = {"starter": cell.source, "hint": []}
            current.update({name: [] for name in ANSWER_TAGS})
            if "any-layers" in cell.metadata.tags:
                current["any_layers"] = True
        elif tag in HIDDEN_CODE:
            current[tag] = cell.source
        elif tag == "hint":
            current["hint"].append(cell.source)
        elif tag in ANSWER_TAGS:
            current[tag.removeprefix("hidden-")].append(_answer(cell.source, current))
    return found


def _answer(markdown: str, exercise: dict) -> dict[str, str]:
    """From a diff or from the whole cell. A diff of what is built applies to its first solution."""
    if block := DIFF.search(markdown):
        built = exercise["solution"] if "driver" in exercise else []
        code = apply_diff(built[0]["code"] if built else exercise["starter"], block[1])
    elif block := PYTHON.search(markdown):
        code = block[1]
    else:
        raise ValueError(f"This answer has neither a diff nor a python block:\n{markdown}")
    return {"code": code, "reason": " ".join(markdown.replace(block[0], "").split())}


def _script_fixes(cells: list[NotebookNode]) -> dict[str, dict]:
    """For the exercises on a script beside the lesson: the diff in each one's solution."""
    checks = [cell.source.split('"')[1] for cell in cells if tag_of(cell) == "script-check"]
    solutions = [cell.source for cell in cells if checks and tag_of(cell) == "solution"]
    return {
        number: {"script_fix": DIFF.findall(solution)[0]}
        for number, solution in zip(checks, solutions, strict=True)
    }


def to_exercises(cells: list[NotebookNode]) -> dict[str, dict]:
    """What `check` needs. The also-right and also-wrong answers stay out, to test it fairly."""
    return _script_fixes(cells) | {
        number: {
            "starter": parts["starter"],
            "solutions": [solution["code"] for solution in parts["solution"]],
            "tempting": parts["tempting"],
            **{key: parts[key] for key in (*HIDDEN_CODE, "any_layers") if key in parts},
        }
        for number, parts in answers(cells).items()
    }
