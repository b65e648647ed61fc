"""What one learner's verdicts add up to, exercise by exercise."""

import json
from dataclasses import dataclass, field
from itertools import dropwhile, groupby, takewhile

from autograd_clinic.classroom.progress_file import Attempt, History
from autograd_clinic.resources import DATA, LESSONS

ENTRY_TEST, EXIT_TEST = "entry_test", "exit_test"
STUCK_AFTER = 3


@dataclass(frozen=True)
class Lesson:
    name: str
    title: str
    exercises: list[str]

    @property
    def is_test(self) -> bool:
        return self.name in (ENTRY_TEST, EXIT_TEST)


def lessons() -> list[Lesson]:
    """The installed course's notebooks that have exercises, in order."""
    found = []
    for path in sorted((DATA / "exercises").glob("*.json")):
        cells = json.loads((LESSONS / f"{path.stem}.ipynb").read_bytes())["cells"]
        title = "".join(cells[0]["source"]).partition("\n")[0].lstrip("# ")
        found.append(Lesson(path.stem, title, list(json.loads(path.read_bytes()))))
    return found


@dataclass
class Learner:
    name: str
    history: History = field(default_factory=History)

    def attempts(self, exercise: str) -> list[Attempt]:
        """Checking the same code again, as Run All does, is no new attempt."""
        counted = self._entry_test() if _is_entry(exercise) else self.history.attempts
        attempts = [attempt for attempt in counted if attempt.exercise == exercise]
        runs = groupby(attempts, lambda a: (a.code_hash or id(a), a.passed, a.answer))
        return [list(repeats)[-1] for _, repeats in runs]

    def status(self, exercise: str) -> str:
        """Once solved, always solved: trying a wrong answer afterwards is a way to learn."""
        attempts = self.attempts(exercise)
        if any(attempt.passed for attempt in attempts):
            return "solved"
        return "stuck" if len(attempts) >= STUCK_AFTER else "tried" if attempts else "not tried"

    def solved(self, lesson: Lesson) -> int:
        return sum(self.status(exercise) == "solved" for exercise in lesson.exercises)

    def next_exercise(self, course: list[Lesson]) -> tuple[Lesson, str] | None:
        """The first unsolved exercise from the one that was checked last, or else before it."""
        taught = [lesson for lesson in course if not lesson.is_test]
        order = [(lesson, number) for lesson in taught for number in lesson.exercises]
        positions = {number: position for position, (_, number) in enumerate(order)}
        checked = [positions[a.exercise] for a in self.history.attempts if a.exercise in positions]
        last = checked[-1] if checked else 0
        remaining = order[last:] + order[:last]
        return next((place for place in remaining if self.status(place[1]) != "solved"), None)

    def score(self, test: Lesson) -> int | None:
        """How many of a test's programs were repaired, or None if none was tried."""
        return self.solved(test) if any(map(self.attempts, test.exercises)) else None

    def _entry_test(self) -> list[Attempt]:
        """What they come back to repair after a lesson is not what they knew on entry."""
        since = dropwhile(lambda a: not _is_entry(a.exercise), self.history.attempts)
        return list(takewhile(lambda a: _is_entry(a.exercise), since))


def _is_entry(exercise: str) -> bool:
    return exercise.startswith("entry.")
