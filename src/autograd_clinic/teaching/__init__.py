"""The plumbing of the lessons: pictures, widgets, progress and checks."""

from autograd_clinic.teaching.exercises import check, yours_or_ours
from autograd_clinic.teaching.judging.verdicts import assert_same, compare
from autograd_clinic.teaching.kernel import set_up, show_progress
from autograd_clinic.teaching.pictures import diagram, show, side_by_side, table
from autograd_clinic.teaching.progress import Progress
from autograd_clinic.teaching.widgets import browse, flip_through

__all__ = [
    "Progress",
    "assert_same",
    "browse",
    "check",
    "compare",
    "diagram",
    "flip_through",
    "set_up",
    "show",
    "show_progress",
    "side_by_side",
    "table",
    "yours_or_ours",
]
