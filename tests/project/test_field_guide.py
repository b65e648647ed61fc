"""The field guide covers all that the diagnosis knows, and its programs do what it says of them."""

import re
import runpy
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from autograd_clinic import diagnose
from autograd_clinic.classroom.copying import course_files
from autograd_clinic.teaching.judging.flaws import memory_flaw, outcome
from autograd_clinic.teaching.judging.recorder import run_trial
from autograd_clinic.teaching.judging.verdicts import gradient_flaw
from autograd_diagnosis.graph.internals import SLOTS_ARE_OPEN, Message
from autograd_diagnosis.report.catalogue import QUIET, Cause, Symptom
from tests.diagnosis.advice.trials import entries

DOCS = Path(__file__).resolve().parents[2] / "docs"
MAIN = "field-guide.md"
PAGES = {path.name: path.read_text(encoding="utf-8") for path in sorted(DOCS.glob("field-guide*"))}
PAIR = re.compile(
    r"\*\*Broken\*\* \(`([\w-]+)`\):\s+```python\n(.*?)```"
    r"(.*?)\*\*Fixed:\*\*\s+```python\n(.*?)```",
    re.DOTALL,
)
LINK = re.compile(r"\[([^][]*)\]\(([^)#]*)#?([^)]*)\)")
pytestmark = pytest.mark.filterwarnings("ignore")


class Pair(NamedTuple):
    page: str
    cause: str
    symptom: str
    broken: str
    fixed: str
    quotes: list[str]


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def anchors(text):
    headings = re.findall("^#+ (.*)", re.sub("```.*?```", "", text, flags=re.S), re.M)
    return set(map(anchor_of, headings))


def read_pairs():
    """Each pair of programs, by the anchor of its heading. A cause is a heading of level 2."""
    for page, text in PAGES.items():
        for marks, heading, body in re.findall(
            r"^(###?) (.*?)\n(.*?)(?=^##|\Z)", text, re.M | re.S
        ):
            if marks == "##":
                cause = heading
            for symptom, broken, between, fixed in PAIR.findall(body):
                quoted = "\n".join(re.findall("^> ?(.*)", between, re.M)).replace("\\", "")
                quotes = [" ".join(quote.split()) for quote in quoted.split("\n\n") if quote]
                yield anchor_of(heading), Pair(page, cause, symptom, broken, fixed, quotes)


def rows(heading):
    """The cells of the table under a heading of the main page."""
    section = PAGES[MAIN].split(f"\n## {heading}\n")[1].split("\n#")[0]
    return [line.split(" | ") for line in re.findall(r"^\| (.*) \|$", section, re.M)][1:]


def labels(cell):
    return [label for label, _, _ in LINK.findall(cell)]


def phrases(row):
    return re.findall('"(.*?)"', row[0])


PAIRS = dict(read_pairs())
MESSAGES, NO_MESSAGE = rows("Start from the message"), rows("If there is no message")
CAUSES = {labels(row[0])[0]: row for row in rows("The causes")}
SCRIPTS = [name for name, pair in PAIRS.items() if pair.cause != Cause.LEFTOVER]
WRONG_GRADIENTS = "gradients-that-do-not-match-the-inputs"
# The table's other wordings of a message, each with the edit of a broken program that raises it.
OTHER_WORDINGS = {
    "Inference tensors do not track version counter": (
        "inference-mode",
        "head(features)",
        "features._version",
    ),
    "Inplace update to inference tensor outside InferenceMode": (
        "inference-mode",
        "head(features)",
        "features.add_(1)",
    ),
    "returned an invalid gradient": (WRONG_GRADIENTS, "grad * ctx.factor", "grad[:2], None"),
    "returned a gradient different than None": (WRONG_GRADIENTS, "grad * ctx.factor", "grad, grad"),
    "A different number of tensors was saved during the original forward and recomputation": (
        "changed-recomputation",
        "layer(x[:keep])",
        "layer(x).tanh() if keep == 8 else layer(x)",
    ),
}


def edited(code, *edits):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in code
        code = code.replace(old, new)
    return code


def run_plainly(code, *edits):
    """The program's variables, and its warnings and its error as Python prints them."""
    names, error = {"__name__": "__main__"}, []
    code = edited(code, *edits)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            exec(code, names)
        except Exception as raised:
            error = [raised]
    close_process_group()
    return names, [as_printed(one.message) for one in caught], "".join(map(as_printed, error))


def error_of(code, *edits):
    return run_plainly(code, *edits)[2]


def as_printed(error):
    return " ".join(f"{type(error).__name__}: {error}".split())


def is_quoted(quote, printed):
    return re.fullmatch(".*".join(re.escape(part.strip()) for part in quote.split("...")), printed)


def close_process_group():
    """A DDP program that raises doesn't get to its last line."""
    if dist.is_initialized():
        dist.destroy_process_group()


def trial_of(code, *edits):
    code = edited(code, *edits)
    return run_trial(lambda: exec(code, {"__name__": "__main__"}))


def weights_are_finite(code, *edits):
    names, _, error = run_plainly(code, *edits)
    assert not error
    return all(weight.isfinite().all() for weight in names["optimizer"].param_groups[0]["params"])


def diagnosis_of(code, folder):
    script = folder / "program.py"
    script.write_text(code, encoding="utf-8")
    torch.manual_seed(0)
    run = diagnose()
    try:
        with run:
            runpy.run_path(str(script))
    except Exception:
        assert run.findings
    finally:
        close_process_group()
    return run


def test_every_cause_has_a_row_and_a_pair_of_short_programs():
    causes = {cause.value for cause in Cause}
    assert set(CAUSES) == causes == {pair.cause for pair in PAIRS.values()}
    assert causes == {label for row in MESSAGES + NO_MESSAGE for label in labels(row[-1])}
    assert "".join(PAGES.values()).count("```python") == 2 * len(PAIRS)
    for name in SCRIPTS:
        for code in PAIRS[name].broken, PAIRS[name].fixed:
            assert len(list(filter(None, code.splitlines()))) <= 16, name


def test_every_symptom_has_a_row_and_a_pair_of_programs():
    symptoms = {symptom.value for symptom in Symptom}
    assert {row[1].strip("`") for row in MESSAGES + NO_MESSAGE} == symptoms
    assert {row[1].strip("`") for row in NO_MESSAGE} == {symptom.value for symptom in QUIET}
    assert {pair.symptom for pair in PAIRS.values()} == symptoms


@pytest.mark.parametrize("message", Message, ids=lambda message: message.name)
def test_every_message_has_a_row_that_leads_to_a_program_that_raises_it(message):
    pairs = [pair for pair in PAIRS.values() if re.search(message.value, " ".join(pair.quotes))]
    assert pairs
    (row,) = (row for row in MESSAGES if phrases(row)[0] in pairs[0].quotes[-1])
    assert any(PAIRS[anchor] in pairs for _, _, anchor in LINK.findall(row[-1]))


@pytest.mark.parametrize("phrase", [phrase for row in MESSAGES for phrase in phrases(row)])
def test_every_phrase_in_the_table_is_pytorchs_own(phrase):
    if phrase in OTHER_WORDINGS:
        name, *edits = OTHER_WORDINGS[phrase]
        assert phrase in error_of(PAIRS[name].broken, *edits)
    else:
        assert any(phrase in quote for pair in PAIRS.values() for quote in pair.quotes)


@pytest.mark.parametrize("name", PAIRS)
def test_the_row_for_what_a_program_shows_names_its_cause(name):
    pair = PAIRS[name]
    found = [row for row in MESSAGES if phrases(row)[0] in " ".join(pair.quotes)]
    found = [row for row in (found if pair.quotes else NO_MESSAGE) if row[1] == f"`{pair.symptom}`"]
    assert any(pair.cause in labels(row[-1]) for row in found)


def test_a_cause_links_to_every_lesson_that_the_diagnosis_names_for_it():
    for entry in entries():
        for lesson in entry.lesson.split(", "):
            assert f"/{lesson}.ipynb" in CAUSES[entry.cause.value][-1], entry.cause


@pytest.mark.parametrize("name", [name for name in SCRIPTS if PAIRS[name].quotes])
def test_a_loud_program_raises_the_quoted_message(name):
    _, warned, error = run_plainly(PAIRS[name].broken)
    *quoted_warnings, quoted_error = PAIRS[name].quotes
    assert is_quoted(quoted_error, error), error
    for quote in quoted_warnings:
        assert any(is_quoted(quote, warning) for warning in warned), warned


@pytest.mark.parametrize("name", [name for name in SCRIPTS if not PAIRS[name].quotes])
def test_a_quiet_program_runs_and_does_its_harm(name):
    pair = PAIRS[name]
    assert weights_are_finite(pair.fixed)
    assert weights_are_finite(pair.broken) == (pair.symptom != Symptom.NON_FINITE)
    if pair.symptom != Symptom.NON_FINITE:
        broken, fixed = trial_of(pair.broken), trial_of(pair.fixed)
        flaw = gradient_flaw(broken, fixed)
        assert bool(memory_flaw(broken, fixed)) == (pair.symptom == Symptom.MEMORY_GROWTH)
        assert bool(flaw) == (pair.symptom == Symptom.SILENT)
        assert not flaw or "other layers" not in flaw.brief


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_fixed_program_runs_and_has_no_finding(name, tmp_path):
    assert not error_of(PAIRS[name].fixed)
    run = diagnosis_of(PAIRS[name].fixed, tmp_path)
    assert (run.findings, run.remarks) == ([], [])


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_diagnosis_names_the_stated_symptom_cause_and_line(name, tmp_path):
    if name == "a-write-under-checkpointing" and not SLOTS_ARE_OPEN:
        pytest.skip("the guide says that this needs PyTorch 2.10")
    pair = PAIRS[name]
    (finding,) = diagnosis_of(pair.broken, tmp_path).findings
    assert (finding.symptom, finding.cause) == (pair.symptom, pair.cause)
    assert pair.broken.splitlines()[finding.culprit.line - 1].endswith("# culprit")


def test_the_leftover_cells_fail_until_the_first_is_run_again(capsys, monkeypatch):
    pair = PAIRS["leftover"]
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, colors="nocolor")

    def run_cells(code):
        for cell in re.split("^(?=# %%)", code, flags=re.M)[1:]:
            capsys.readouterr()
            error = shell.run_cell(cell, store_history=True).error_in_exec
            yield error, capsys.readouterr().out

    try:
        shell.run_cell("%load_ext autograd_clinic")
        broken, fixed = list(run_cells(pair.broken)), list(run_cells(pair.fixed))
    finally:
        shell.run_cell("%unload_ext autograd_clinic")
        InteractiveShell.clear_instance()
    assert [bool(error) for error, _ in broken] == [False, True, True]
    error, shown = broken[-1]
    assert is_quoted(pair.quotes[0], as_printed(error))
    report = shown.partition(f"Diagnosis: {pair.cause}")[2]
    assert pair.symptom in report
    assert re.search(r"^ *culprit .*# culprit$", report, re.M)
    assert fixed == [(None, "")] * 2


def test_what_retain_graph_does_to_each_freed_graph():
    def retained(code, *edits):
        return trial_of(code, ".backward()", ".backward(retain_graph=True)", *edits)

    assert outcome(retained(PAIRS["carried-state"].broken)) == "overwritten"

    once = PAIRS["computed-once"]
    assert outcome(retained(once.broken)) == "runs"
    assert gradient_flaw(retained(once.broken), trial_of(once.fixed))
    deeper = retained(once.broken, "encoder(x)", "encoder(torch.nn.Linear(3, 3)(x))")
    assert outcome(deeper) == "overwritten"

    shared = PAIRS["shared-graph"]
    assert gradient_flaw(retained(shared.broken), trial_of(shared.fixed)) is None


def test_a_stored_loss_fails_at_step_2_without_retain_graph():
    stored = PAIRS["a-stored-loss"].broken
    trial = trial_of(stored)
    assert "retain_graph" not in stored and (outcome(trial), trial.steps) == ("overwritten", 1)


@pytest.mark.parametrize(
    "name, edits, expected",
    [
        ("accumulated-loss", ("loss.backward()", "(total + loss).backward()"), "a second time"),
        ("inplace-op", ("layer(x).relu()", "layer(x); y = out.sin()", "out.sq", "y.sq"), "of Add"),
        ("a-write-into-a-leaf", ("w -= 0.1", "w = w - 0.1"), "'NoneType'"),
        (
            "a-write-under-checkpointing",
            ("checkpoint(block, ", "block(", ", use_reentrant=False", ""),
            "inplace operation",
        ),
        ("a-write-under-checkpointing", ("reentrant=False", "reentrant=True"), "does not require"),
        ("early-step", ("0.1", "0.1, fused=True"), ""),
        ("a-stored-loss", ("in losses", "in [sum(losses)]"), ""),
        ("layers-in-a-plain-list", ("__init__()", "__init__(); self.a = torch.nn.PReLU()"), ""),
        ("an-input-that-was-not-used", ("0])", "0], allow_unused=True); slope + 1"), "'NoneType'"),
        ("deepcopy-of-a-model", ("deepcopy(model)", "deepcopy(model.state_dict())"), ""),
        ("inference-mode", ("head(features)", "head(features.clone())"), ""),
        ("changed-recomputation", ("x[:keep]", "x * keep"), ""),
        ("unused-parameter", ("(Net())", "(Net(), find_unused_parameters=True)"), ""),
    ],
)
def test_what_the_prose_says_of_a_changed_program(name, edits, expected):
    error = error_of(PAIRS[name].broken, *edits)
    assert expected in error and bool(error) == bool(expected)


@pytest.mark.parametrize(
    "edits",
    [
        (".sqrt()", ".sqrt() + 1e-8"),
        ("lr=0.1", "lr=1e-9"),
        ("backward()", "backward(); torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)"),
    ],
)
def test_the_tempting_fixes_leave_a_nan_gradient(edits):
    assert not weights_are_finite(PAIRS["nan-in-backward"].broken, *edits)


def test_requires_grad_on_the_loss_only_hides_a_cut():
    cut = PAIRS["cut-graph"]
    hidden = trial_of(cut.broken, "loss.backward()", "loss.requires_grad_().backward()")
    assert not hidden.error
    assert gradient_flaw(hidden, trial_of(cut.fixed)).brief == "2 of 2 parameters get no gradient"


@pytest.mark.parametrize("page", [*PAGES, "glossary.md"])
def test_links_lead_somewhere_and_a_cause_leads_to_its_own_programs(page):
    links = LINK.findall((DOCS / page).read_text(encoding="utf-8"))
    assert links
    for label, target, anchor in links:
        target = target or page
        assert (DOCS / target).exists()
        if anchor and target.endswith(".md"):
            assert anchor in anchors((DOCS / target).read_text(encoding="utf-8")), (target, anchor)
        if label in CAUSES and page in PAGES:
            assert (PAIRS[anchor].page, PAIRS[anchor].cause) == (target, label)


def test_a_learners_copy_has_every_page_with_all_its_links():
    files = course_files()
    for page, text in PAGES.items():
        links = LINK.findall(files[page].decode())
        assert len(links) == len(LINK.findall(text))
        assert [target for _, target, _ in links if target and target not in files] == []


def test_jupyterlab_gives_the_programs_the_same_anchors():
    """It keeps a heading's capitals and punctuation, which GitHub and the site drop."""
    for page in PAGES.keys() - {MAIN}:
        for heading in re.findall("^###? (.*)", PAGES[page], re.M):
            assert heading.replace("`", "").replace(" ", "-") == anchor_of(heading)
