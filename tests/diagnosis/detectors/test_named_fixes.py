"""The fixes for a write and for a cut are in the program's own words."""

import pytest

from autograd_diagnosis.graph import internals
from tests.diagnosis.advice.trials import assert_same, gradients_of
from tests.diagnosis.conftest import PRELUDE

WRITING = """
gate = types.SimpleNamespace(open=net(x).sigmoid())
act = net(y).sigmoid()
{}
(gate.open * act).square().sum().backward()
"""
CUTTING = "scores = net(x)\n{}\nupdate((guess - y).square().mean())"


@pytest.mark.parametrize(
    "line, new_line, meant",
    [
        ("act += x", "act = act + x", "act = x + act"),
        ("act -= x - y", "act = act - (x - y)", "act = act - x + y"),
        ("gate.open *= 2", "gate.open = gate.open * 2", "gate.open = 2 * gate.open"),
        ("act.clamp_(max=0.5)", "act = act.clamp(max=0.5)", "act = act.where(act < 0.5, 0.5)"),
        ("act = act.mul_(3)", "act = act.mul(3)", "act = 3 * act"),
        ("act = F.elu(act, inplace=True)", "act = F.elu(act, inplace=False)", "pass"),
    ],
)
def test_a_write_gets_its_own_line_with_a_new_tensor(watch, line, new_line, meant):
    (found,) = watch(WRITING.format(line)).findings
    assert found.fix == f"Make a new tensor: `{new_line}`."
    assert_same(*(gradients_of(PRELUDE + WRITING.format(text)) for text in (new_line, meant)))


@pytest.mark.parametrize(
    "line",
    [
        "act[:, 0] = 1",
        "act[:, 0] += 1",
        "act[:2].mul_(2)",
        "act.mul_(2).add_(1)",
        "act.zero_()",
        "act.data += 1",
        "torch.relu_(act)",
        "F.relu(act, inplace=True)",
        "for _ in act.mul_(2): pass",
    ],
)
def test_a_write_that_no_plain_edit_mends_gets_the_name_of_its_tensor(watch, line):
    (found,) = watch(WRITING.format(line)).findings
    # Before 2.10, PyTorch doesn't show an overwritten tensor, so only the line can name it.
    by_shape = not internals.SLOTS_ARE_OPEN and not line.startswith("act")
    name = "a tensor of shape (8, 4)" if by_shape else "`act`"
    assert found.fix.startswith(f"Make a new tensor instead of writing into {name}")
    assert len(str(found).splitlines()) < 20


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "line, words",
    [
        ("guess = 2 * scores.detach()", "Use `scores` itself"),
        ("guess = 2 * scores.data", "Compute `guess` without"),
        ("guess = torch.tensor(scores)", "Use `scores` as computed"),
        ("guess = x * scores.sum().item()", "from `scores.sum()` itself"),
        ("guess = torch.tensor(scores.detach().numpy())", "from `scores` itself"),
        ("guess = (scores > 0).float()", "smooth version of `guess`"),
        ("guess = torch.distributions.Normal(scores, 1).sample()", "Draw `guess` with"),
        ("with torch.no_grad():\n    guess = other(scores)", "Compute `guess` outside"),
        ("other.requires_grad_(False)\nguess = other(x)", "weights of `other` that"),
    ],
)
def test_a_cut_names_what_its_line_takes_or_gives(watch, line, words):
    (found,) = watch(CUTTING.format(line)).findings
    assert words in found.fix


def test_a_fix_has_plain_words_where_there_is_no_source(watch):
    (found,) = watch('exec("update(net(x).detach().sum())")').findings
    assert found.fix.startswith("Use the tensor itself here")
