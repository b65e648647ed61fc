"""The start page's view of what the learner has solved."""

from datetime import datetime
from html import escape
from pathlib import Path

from autograd_clinic.classroom import progress_file, progress_report
from autograd_clinic.classroom.learner import Learner, Lesson, lessons
from autograd_clinic.resources import GREEN, GREY, ORANGE

_CORE_LESSONS = 6  # The others are listed once they are begun.
_MARK_WIDTH = 14
_MARKS = {
    "solved": ("✓", GREEN),
    "tried": ("✗", ORANGE),
    "stuck": ("✗", ORANGE),
    "not tried": ("○", GREY),
}


def overview(folder: Path | None, lessons_at: str | None = "") -> dict[str, str]:
    """What is solved in each lesson, and where to go on, in the formats of a cell's output.

    `lessons_at` is the address of the lessons' folder, if not the page's own. None gives no links.
    """
    learner, course, warning = Learner(""), lessons(), ""
    if folder:
        try:
            learner.history = progress_file.read(folder / progress_file.NAME)
        except FileNotFoundError:
            pass
        except OSError as error:
            warning = f"Your {progress_file.NAME} can't be read: {error.strerror}."
    if skipped := learner.history.damaged_lines + learner.history.newer_lines:
        warning = (
            f"Lines of your {progress_file.NAME} that can't be read, and are left out: {skipped}."
        )

    html = f"<p>{escape(warning)}</p>" if warning else ""
    if learner.history.attempts:
        html += _overview(learner, course, lessons_at)
    else:
        html += "<p>No exercise had been checked when this cell last ran. Run it to refresh.</p>"
    return {
        "text/html": f'<div style="padding: 10px 6px">{html}</div>',
        "text/plain": progress_report.one_learner(learner, course),
    }


def _overview(learner: Learner, course: list[Lesson], lessons_at: str | None) -> str:
    advice = f"<b>{progress_report.ALL_SOLVED}</b>"
    if place := learner.next_exercise(course):
        lesson, exercise = place
        advice = f"<b>Go on in {_link(lesson, lessons_at)}.</b> The next exercise is {exercise}."
    shown = [
        lesson
        for position, lesson in enumerate(course)
        if position < _CORE_LESSONS or any(map(learner.attempts, lesson.exercises))
    ]
    legend = f"{_mark('solved')} solved, {_mark('tried')} tried, {_mark('not tried')} not tried"
    when = f"As of {datetime.now():%d %B, %H:%M}: run the cell again to refresh."
    rows = _rows(learner, shown, lessons_at)
    return f"<p>{advice}</p>{rows}<p><small>{legend}. {when}</small></p>"


def _rows(learner: Learner, course: list[Lesson], lessons_at: str | None) -> str:
    width = _MARK_WIDTH * max(len(lesson.exercises) for lesson in course) + 8
    rows = (
        f'<div><span style="display: inline-block; width: {width}px">'
        f"{''.join(_mark(learner.status(number), number) for number in lesson.exercises)}"
        f"</span>{_link(lesson, lessons_at)}</div>"
        for lesson in course
    )
    return "".join(rows)


def _mark(status: str, exercise: str = "") -> str:
    sign, colour = _MARKS[status]
    style = f"display: inline-block; width: {_MARK_WIDTH}px; text-align: center; color: {colour}"
    return f'<b style="{style}" title="{exercise} {status}">{sign}</b>'


def _link(lesson: Lesson, lessons_at: str | None) -> str:
    if lessons_at is None:
        return escape(lesson.title)
    # Colab shows each output in a frame, inside which a lesson can't open.
    target = ' target="_blank"' if lessons_at else ""
    return f'<a href="{escape(lessons_at)}{lesson.name}.ipynb"{target}>{escape(lesson.title)}</a>'
