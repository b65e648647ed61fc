"""Shows anomaly mode's warning as Python prints it, without the calls that Jupyter itself made."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# From the kernel's start down to `run_code`, where IPython hands over to the learner's cell.
_JUPYTER_CALLS = re.compile(r"^  File .*, in run_code\n[^\n]*\n", re.DOTALL | re.MULTILINE)


@contextmanager
def without_jupyter_calls() -> Iterator[None]:
    """Prints the block's warnings, with one line in place of Jupyter's twenty or so calls."""
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
    finally:
        # Only now: in Colab each print warns, and would add to the list for ever.
        for warning in caught:
            text = _JUPYTER_CALLS.sub("  [Jupyter's own calls]\n", str(warning.message))
            print(f"{warning.category.__name__}: {text}", flush=True)
