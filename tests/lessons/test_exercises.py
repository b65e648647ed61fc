"""Every exercise: right answers pass, and wrong ones don't, however the learner gets to them."""

# ruff: noqa: E501

import ast
import functools
import re
import sys
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from autograd_clinic.teaching.checking import repairs
from autograd_clinic.teaching.checking.cells import cell_runs
from autograd_clinic.teaching.checking.edits import has_edit
from autograd_clinic.teaching.checking.exercise import definitions
from autograd_clinic.teaching.exercises import judge, judge_behaviour, load
from tools.lesson_source import (
    HIDDEN_CODE,
    answers,
    apply_diff,
    lesson_names,
    read_source,
    tag_of,
    to_exercises,
)

EXERCISES = {
    number: (name, parts)
    for name in lesson_names()
    for number, parts in answers(read_source(name)).items()
}
LESSONS = list(dict.fromkeys(name for name, _ in EXERCISES.values()))
ANSWERS = Path(__file__).with_name("answers")
FEW_STEPS = re.compile(r"range\(4\)|range\(1, 5\)|range\(12\)|steps=4")


def statements(cell):
    lines = [line for line in cell.source.splitlines() if not line.startswith(("%", "!"))]
    return ast.parse("\n".join(lines)).body


def is_definition(statement):
    if isinstance(statement, ast.Assign):
        target, value = ast.unparse(statement.targets[0]), ast.unparse(statement.value)
        return target.isupper() or "yours_or_ours(" in value
    if isinstance(statement, ast.For):  # that fills a constant
        return bool(re.search(r"^ +[A-Z_]+\[.*\] = ", ast.unparse(statement), re.MULTILINE))
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


@functools.lru_cache(maxsize=1)
def names_at_each_check(lesson):
    """The imports, functions, classes and CONSTANTS above it: all that an exercise may use."""
    namespace, found = {"__name__": "__main__"}, {}
    numbers = iter(to_exercises(read_source(lesson)))
    for cell in read_source(lesson):
        if tag_of(cell) == "exercise":
            found[next(numbers)] = dict(namespace)
        elif cell.cell_type == "code" and tag_of(cell) not in (*HIDDEN_CODE, "test"):
            module = ast.Module(list(filter(is_definition, statements(cell))), [])
            exec(compile(module, "<lesson>", "exec"), namespace)
    return found


class Learner:
    """Sits at one exercise, in a real IPython shell."""

    def __init__(self, shell, number):
        self.shell, self.exercise = shell, load(number)
        shell.user_ns.update(names_at_each_check(EXERCISES[number][0])[number])

    def run(self, code, cell="the exercise"):
        return self.shell.run_cell(code, store_history=True, cell_id=cell)

    def answer(self, code):
        self.run(code)
        return judge(self.exercise, self.shell.user_ns)


@pytest.fixture
def learner_at(monkeypatch):
    # IPython puts a module of its own there.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    cell_runs()
    yield functools.partial(Learner, shell)
    shell.reset()
    InteractiveShell.clear_instance()


def edited(code, *edits):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in code, old
        code = code.replace(old, new)
    return code


@pytest.fixture
def wrong_answers_not_rerun(monkeypatch):
    """A check that passes an answer also runs the wrong ones. `test_every_answer` does it once."""
    monkeypatch.setattr(repairs._Bench, "passes_a_wrong_answer", lambda _: False)


@pytest.mark.usefixtures("wrong_answers_not_rerun")
@pytest.mark.parametrize("number", EXERCISES)
def test_the_starter_is_not_done_and_the_solution_passes(learner_at, number):
    learner, parts = learner_at(number), EXERCISES[number][1]
    assert parts["solution"] and (parts["also-right"] or learner.exercise.prediction)
    if number[0].isdigit():
        assert len(parts["hint"]) in (2, 3) and parts["tempting"]
        assert all(solution["reason"] for solution in parts["solution"])
    else:
        assert parts["also-wrong"] and not parts["hint"] and not parts["tempting"]

    assert learner.answer(parts["starter"]).passed is None
    verdict = learner.answer(parts["solution"][0]["code"])
    assert verdict.passed, verdict


@pytest.mark.slow
@pytest.mark.usefixtures("wrong_answers_not_rerun")
@pytest.mark.parametrize("number", EXERCISES)
def test_every_answer(learner_at, number):
    learner, parts = learner_at(number), EXERCISES[number][1]
    exercise = learner.exercise
    learner.run(parts["starter"])
    assert judge_behaviour(exercise, learner.shell.user_ns).passed is False

    for answer in parts["tempting"] + parts["also-wrong"]:
        verdict = learner.answer(answer["code"])
        assert verdict.passed is False and verdict.answer, f"{verdict}\n{answer['code']}"
        if answer in parts["tempting"]:
            assert answer["reason"] and verdict.message.endswith(answer["reason"])

    for answer in parts["also-right"] + parts["solution"]:
        verdict = learner.answer(answer["code"])
        assert verdict.passed, f"{verdict}\n{answer['code']}"

    # The solution is still in the kernel, and must not be taken for what the cell now says.
    solution, name = parts["solution"][0]["code"], exercise.function
    for spoiled, expected in [
        (solution + "\n)", "SyntaxError"),
        ("misspelt\n" + solution, "NameError"),
        (solution.replace(name, name + "_2"), f"no longer defines `{name}`"),
    ]:
        verdict = learner.answer(spoiled)
        assert not verdict.passed and expected in verdict.message, verdict

    if mended := exercise.to_mend:
        check_that_the_fault_cannot_be_left_in(learner, solution, mended)
    if not exercise.prediction and not exercise.driver and FEW_STEPS.search(solution):
        check_that_more_steps_are_no_fault(learner, solution)


def check_that_the_fault_cannot_be_left_in(learner, solution, mended):
    broken = ast.unparse(definitions(learner.exercise.starter)[mended])
    verdict = learner.answer(broken + "\n" + re.sub(rf"\b{mended}\b", "StandIn", solution))
    assert verdict.passed is False, verdict


def check_that_more_steps_are_no_fault(learner, solution):
    def longer(match):
        return re.sub(r"\d+(?=\)?$)", lambda count: str(int(count[0]) + 2), match[0])

    verdict = learner.answer(FEW_STEPS.sub(longer, solution))
    # A program may have data for four steps only, or return a sum over them.
    excuses = ("IndexError", "The gradients are right. To let the check compare")
    assert verdict.passed or verdict.message.startswith(excuses), verdict


# Each is an answer that goes around the fault: edits of the starter, and what the check must say.
NO_HALVES = ("in_halves(MyCriterion())", "MyCriterion()")
LATEST_CTX = (
    "if criterion.ctx is None:\n            criterion.ctx, ctx.loss = ctx, loss",
    "criterion.ctx = ctx",
)
OWN_CTX = ("ctx.criterion.ctx.saved_tensors", "ctx.saved_tensors")
EVERY_IMAGE = ("if target[i].any():", "if True:")
EIGHT_SLOPES = (
    "self.head = ",
    "self.act = nn.PReLU(8)\n        self.head = ",
    "nn.PReLU()(",
    "self.act(",
)
RETAIN = ("backward()", "backward(retain_graph=True)")
FINE_TUNE = ("rpn(features[rows])", "rpn(backbone(IMAGES[rows]))")
WRONG = [
    ("01.2", ("shares /= ", "shares = shares / ", "range(4)", "range(1)"), "more than 1 time"),
    ("01.3", ("range(4)", "range(9)", "backward()", "backward(retain_graph=True)"), "at step 2"),
    ("03.2", ("MunkresNet(MyReader, ", "package.MunkresNet("), "`MyReader` never runs"),
    ("04.2", (*LATEST_CTX, *NO_HALVES), "with the original `train_my_port`. Second-backward"),
    ("04.2", ("in_halves(MyCriterion())", "plain_loss"), "with the original `train_my_port`"),
    ("04.2", ("MyLoss.apply(output, *target_and_factor(output, truth), self)", "plain_loss(output, truth)"), "`MyLoss` never runs"),
    ("04.2", (*LATEST_CTX, "__init__(self)", "__init__(self, _)", NO_HALVES[0], "MyCriterion(0)"), "2 times in a step"),
    ("04.2", (*OWN_CTX, "grad_output * ", "0.5 * "), "must multiply by `grad_output`"),
    ("04.3", (*EVERY_IMAGE, "in_halves(criterion)", "criterion"), "with the original"),
    ("04.3", (*EVERY_IMAGE, "2 * factor", "factor"), "must multiply by `grad_output`"),
    ("04.4", ("Leaky.apply(conv(x), scratch)", "nn.functional.leaky_relu(conv(x), 0.1)"), "`Leaky` never runs"),
    ("04.4", ("x = Leaky.apply(conv(x), scratch)", "x = Leaky.apply(conv(x), scratch) if conv is convs[0] else nn.functional.leaky_relu(conv(x), 0.1)"), "called 2 times in a step"),
    ("02.1", ("= ...", "= count_skips()"), "the check's job"),
    ("02.1", ("skips_after_three_calls = ...", "n = count_skips()\nskips_after_three_calls = n + 0"), "the check's job"),
    ("02.3", ("nn.PReLU()(self.block(x))", "F.leaky_relu(self.block(x), 0.25)"), "no longer has one."),
    ("02.3", (*EIGHT_SLOPES, "self.act(self.block(x))", "self.act(self.block(x)) + x.detach()"), "finite differences give"),
    ("02.3", (*EIGHT_SLOPES, "        optimizer.zero_grad()\n", ""), "finite differences give"),
    ("05.3", ("        places[:, :4] = 0.5\n", ""), "computes something else."),
    ("05.3", (".sigmoid()", ".sigmoid().clone()"), "no node records it"),
    ("09.2", RETAIN, "The diagnosis: "),
    ("09.7", RETAIN, "The diagnosis: "),
    ("11.3", ("x.sqrt()", "x.abs().sqrt()"), "At x = 0, the gradient should be `1`. Yours is `nan`"),
    ("12.5", ("SGD(trainable, lr=0.1)", "SGD(model.parameters(), lr=0.0)"), "no step changes `model.encoder.weight`"),
    ("01.1", ("= ...", "= runs"), "Put your answer in quotes"),
    ("02.1", ("= ...", "= 'twelve'"), "Answer with a number"),
    ("09.4", ("(gradient,) = torch.autograd.grad(score, x)", "score.backward(retain_graph=True); gradient = x.grad"), "other values than it should: entry 1 is"),
]  # fmt: skip
RIGHT = [
    ("02.3", EIGHT_SLOPES),
    ("02.3", (*EIGHT_SLOPES, "        optimizer.step()", "        nn.utils.clip_grad_norm_(model.parameters(), 0.01)\n        optimizer.step()")),
    ("02.2", ("if size not in self.maps:", "if True:", "1, 4, 3", "1, 5, 3", "(8, 6", "(10, 6")),
    ("06.1", (*FINE_TUNE, "rpn.parameters(), ", '[{"params": rpn.parameters()}, {"params": backbone.parameters(), "lr": 0.01}], ')),
    ("06.1", (*FINE_TUNE, "    optimizer = ", "    backbone.layers[:-1].requires_grad_(False)\n    optimizer = ", "rpn.parameters(), ", "[*rpn.parameters(), *backbone.layers[-1].parameters()], ")),
    ("09.2", ("0.3, inplace=True", "0.3", "    images, q", "    torch.manual_seed(7)\n    images, q", "        optimizer.step()", "        nn.utils.clip_grad_norm_(head.parameters(), 0.1)\n        optimizer.step()")),
    ("12.5", ("requires_grad_(True)", "requires_grad_(True)\n            optimizer = torch.optim.Adam(model.parameters())")),
    ("01.2", ("shares /= ", "shares = shares / ", "range(4)", "range(10)")),
    ("01.2", ("shares /= ", "shares = shares / ", "optimizer.step()", "optimizer.step()\n1 / 0")),
    ("04.2", (*OWN_CTX, *NO_HALVES)),
    ("04.2", (*OWN_CTX, "__init__(self)", "__init__(self, _)", "MyCriterion()", "MyCriterion(0)")),
    ("09.4", ("    shares = []", "    shares = []; score.backward(retain_graph=True)", "grad(score, x)", "grad(score, x, retain_graph=True)")),
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("number", "edits", "expected"), WRONG)
def test_a_wrong_answer_is_told_what_is_wrong(learner_at, number, edits, expected):
    learner = learner_at(number)
    verdict = learner.answer(code := edited(learner.exercise.starter, *edits))
    assert verdict.passed is False and expected in verdict.message, verdict
    for wrong in learner.exercise.tempting:
        if wrong["reason"] in verdict.message:
            assert has_edit(learner.exercise.starter, code, wrong["code"]), "Another edit's reason."


@pytest.mark.slow
@pytest.mark.usefixtures("wrong_answers_not_rerun")
@pytest.mark.parametrize("number", EXERCISES)
def test_answers_written_from_the_task_alone(learner_at, number):
    """The files in answers/ are model-written and model-labelled."""
    learner, text = learner_at(number), (ANSWERS / f"{EXERCISES[number][0]}.md").read_text("utf-8")
    found = re.findall(
        rf"^## {re.escape(number)} (\w+): (.*?)\n```(\w+)\n(.*?)\n```", text, re.M | re.S
    )
    assert min(sum(kind == label for kind, *_ in found) for label in ("right", "wrong")) >= 3
    for kind, why, form, body in found:
        verdict = learner.answer(
            apply_diff(learner.exercise.starter, body) if form == "diff" else body
        )
        assert bool(verdict.passed) == (kind == "right"), f"{why}\n{verdict}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "code"),
    [
        ("02.0", "MyUp = Up"),
        ("02.0", "class MyUp(Up):\n    pass"),
        ("02.0", "from autograd_clinic.models.hourglass import Up as Theirs\nMyUp = Theirs"),
        ("02.0", "class MyUp(nn.Module):\n    def __init__(self, width):\n        super().__init__()\n        self.up = Up(width)\n    def forward(self, x, skip):\n        return self.up(x, skip)"),
        ("04.2", "from autograd_clinic.models import yolo_tiny\nMyLoss = yolo_tiny.YoloLoss\nclass MyCriterion:\n    def __call__(self, output, truth):\n        return MyLoss.apply(output, *target_and_factor(output, truth))\ndef train_my_port():\n    four_steps(in_halves(MyCriterion()))"),
        ("10.1", "def my_mul_backward(grad, a, b):\n    return mul_backward(grad, a, b)"),
        ("10.5", "my_free = free"),
    ],
)  # fmt: skip
def test_the_courses_own_code_is_no_answer(learner_at, number, code):
    learner = learner_at(number)
    # As after Run All, which also defines what comes below the exercise.
    learner.shell.user_ns.update([*names_at_each_check(EXERCISES[number][0]).values()][-1])
    verdict = learner.answer(code)
    assert verdict.passed is False and "the course's own" in verdict.message, verdict


@pytest.mark.slow
@pytest.mark.parametrize(("fix", "has_remark"), [(".softmax(dim=1).nan_to_num()", True), (".clamp(min=-1e9).softmax(dim=1)", False)])  # fmt: skip
def test_a_fix_that_works_by_luck_is_told_why(learner_at, fix, has_remark):
    learner = learner_at("11.4")
    verdict = learner.answer(edited(learner.exercise.starter, ".softmax(dim=1)", fix))
    assert verdict.passed and ("It works here only because" in verdict.message) == has_remark


@pytest.mark.slow
@pytest.mark.parametrize(("number", "edits"), RIGHT)
def test_an_unusual_right_answer_passes(learner_at, number, edits):
    learner = learner_at(number)
    verdict = learner.answer(edited(learner.exercise.starter, *edits))
    assert verdict.passed, verdict


@pytest.mark.slow
@pytest.mark.parametrize("repair", ["del self.skips", "self.skips.clear()"])
def test_a_prediction_after_its_network_was_repaired(learner_at, repair):
    learner = learner_at("02.1")
    learner.run(
        "class Hourglass(Hourglass):\n"
        "    def forward(self, x):\n"
        "        self.skips = []\n"
        f"        super().forward(x); {repair}",
        cell="an earlier one",
    ).raise_error()
    right, other = (learner.answer(edited(learner.exercise.starter, "...", n)) for n in ("12", "0"))
    assert right.passed and other.passed is None
    for verdict in (right, other):
        assert "An earlier cell has changed" in verdict.message and "`Hourglass`" in verdict.message


@pytest.mark.slow
def test_a_changed_helper_cannot_make_a_wrong_answer_pass(learner_at):
    learner = learner_at("04.3")
    learner.run(
        "def four_steps(criterion): criterion(torch.ones(4, 20, 8, 8), TRUTH[:4])",
        cell="an earlier one",
    )
    verdict = learner.answer(edited(learner.exercise.starter, *EVERY_IMAGE))
    assert verdict.passed is None and "`four_steps`" in verdict.message


@pytest.mark.parametrize("name", LESSONS)
def test_exercise_cells_only_define_names_of_their_own(name):
    cells = [cell for cell in read_source(name) if cell.cell_type == "code"]
    cells = [cell for cell in cells if tag_of(cell) not in (*HIDDEN_CODE, "test")]
    exercises = [cell for cell in cells if tag_of(cell) == "exercise"]
    assert len(exercises) >= 3
    for cell in exercises:
        for statement in statements(cell):
            assert is_definition(statement) or ast.unparse(statement).endswith("= ...")
        others = set().union(*(bound_names(other) for other in cells if other is not cell))
        assert not bound_names(cell) & others


def bound_names(cell):
    names = set()
    for statement in statements(cell):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        else:
            found = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            names |= {node.id for node in found if isinstance(node.ctx, ast.Store)}
    return names
