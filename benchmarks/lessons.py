"""Run All on each lesson, on one thread, beside a kernel that only imports PyTorch.

python -m benchmarks.lessons [--twice] [--seed N] [NAME...]
"""

import argparse
import re
import sys

import nbformat

from tools.lesson_source import lesson_names, read_source, to_notebook
from tools.running import run_notebook

SECONDS, MEGABYTES, FIRST_ERROR, QUIET_CELL, SLIDER = 120, 750, 20, 3, 0.3
MEGABYTES_WITH_WORKERS = {"13_bigger_models": 1200}
OTHER_SEED = """
import torch
torch.manual_seed = lambda seed, real=torch.manual_seed: real(seed + 1000 * {seed})
"""


def measure(name: str, notebook: nbformat.NotebookNode, twice: bool) -> bool:
    """Prints a row, and says whether the lesson kept to its budgets."""
    run = run_notebook(notebook, twice)
    # The style of the progress bar tells which cells showed one.
    quiet = [
        seconds
        for index, seconds in run.silent_seconds.items()
        if not any("height: 10px" in str(output) for output in notebook.cells[index].outputs)
    ]
    error = "" if run.first_error_at is None else f"{run.first_error_at:.0f}"
    slider = f"{run.slowest_slider:.2f}" if run.slowest_slider else ""
    row = [name, f"{run.seconds:.0f}", f"{run.peak_mb:.0f}", error, f"{max(quiet):.1f}", slider]
    print(f"| {' | '.join(row)} |", flush=True)
    return (
        run.seconds <= SECONDS
        and run.peak_mb <= MEGABYTES_WITH_WORKERS.get(name, MEGABYTES)
        and (run.first_error_at or 0) <= FIRST_ERROR
        and max(quiet) <= QUIET_CELL
        and run.slowest_slider <= SLIDER
    )


def score_tables(notebook: nbformat.NotebookNode) -> list[str]:
    """What the cells print that assert a training target."""
    cells = [cell for cell in notebook.cells if re.search("run to its end|mAP on", cell.source)]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return [output.data["text/plain"] for output in outputs if "<table" in str(output)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the start of a lesson's name, such as 02")
    parser.add_argument("--twice", action="store_true", help="run each cell twice")
    parser.add_argument("--seed", type=int, help="shift every torch.manual_seed in the lessons")
    arguments = parser.parse_args()
    print("| lesson | Run All, s | MB | first error, s | longest silent cell, s | slider, s |")
    print("|:--|--:|--:|--:|--:|--:|")
    peer = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("import torch")])
    measure("only `import torch`", peer, twice=False)
    missed: list[str] = []
    scores: list[str] = []
    for name in lesson_names():
        if name.startswith(tuple(arguments.names or [""])):
            notebook = to_notebook(read_source(name))
            if arguments.seed:
                shift = nbformat.v4.new_code_cell(OTHER_SEED.format(seed=arguments.seed))
                notebook.cells.insert(0, shift)
            if not measure(name, notebook, arguments.twice):
                missed.append(name)
            scores += [f"\n{name}\n{table}" for table in score_tables(notebook)]
    print(*scores, sep="\n")
    if missed and not arguments.twice:
        sys.exit(f"Over a budget: {', '.join(missed)}")


if __name__ == "__main__":
    main()
