"""The course's colours, and where its lessons and data are: in the wheel, or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]

LESSONS = _ROOT / "notebooks"
DATA = _ROOT / "data"

FIRST_LESSON = "00_start_here.ipynb"
JOB_SCRIPT = "train_cells.py"  # Lesson 14's, which the learner edits.
# In a learner's copy, `--update` moves their edited files to a dated folder inside this one.
BEFORE_UPDATE = "before-update"

GREY, BLUE, ORANGE, GREEN, RED = "#8a8a8a", "#0b6fb8", "#d9730d", "#1a8a5a", "#c62828"
