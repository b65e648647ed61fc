"""How nbval treats the lessons."""

import nbformat
import pytest
from nbval.plugin import IPyNbCell

from tools.lesson_source import lesson_names, read_source, tag_of
from tools.running import MOVE_SLIDERS

collect_ignore = ["sources"]


def pytest_collectstart(collector):
    # Pictures differ in their pixels. Each has a text twin, which is compared.
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "stderr")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Ends each lesson with its source's `test` cells, and with a move of each slider."""
    report = yield
    if hasattr(collector, "skip_compare") and report.result:
        name = collector.path.stem
        source = read_source(name) if name in lesson_names() else []
        tests = [("Test", cell.source) for cell in source if tag_of(cell) == "test"]
        # Jupyter hides an error in a slider's callback from nbval.
        for title, code in [("Sliders", MOVE_SLIDERS), *tests]:
            number = len(report.result)
            cell = nbformat.v4.new_code_cell(code, execution_count=number)
            options = {
                "check": title == "Sliders",
                "check_exception": False,
                "skip": False,
            }
            report.result.append(
                IPyNbCell.from_parent(
                    collector, name=title, cell_num=number, cell=cell, options=options
                )
            )
    return report
