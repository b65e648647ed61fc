"""Estimates a learner's time for a lesson, up to "More practice" or "Going further"."""

import re

from nbformat import NotebookNode

WORDS_A_MINUTE, LINES_A_MINUTE = 150, 8


def minutes(notebook: NotebookNode) -> int:
    """Folded text and folded code cost nothing, and an exercise what its heading states."""
    total = 0.0
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            if re.search(r"^#+ (More practice|Going further)", cell.source, re.MULTILINE):
                break
            unfolded = re.sub(r"</summary>.*?</details>", "", cell.source, flags=re.DOTALL)
            words = re.findall(r"[A-Za-z0-9]\S*", re.sub(r"<[^>]+>", "", unfolded))
            stated = re.findall(r"^#.*\((\d+) minutes?\)", cell.source, re.MULTILINE)
            total += len(words) / WORDS_A_MINUTE + sum(map(int, stated))
        elif not cell.metadata.get("jupyter", {}).get("source_hidden"):
            total += sum(bool(line.strip()) for line in cell.source.splitlines()) / LINES_A_MINUTE
    return round(total)
