"""Lesson 14's check counts the faults by what the script does."""

# ruff: noqa: E501

import itertools
import re
from pathlib import Path

import pytest
import torch

from autograd_clinic.resources import JOB_SCRIPT
from autograd_clinic.teaching.job.scripts import EXERCISES, mended_copy, mended_text, own_script
from autograd_clinic.teaching.job.verdicts import examine, judge_script, script_after

slow = pytest.mark.slow
SUBSETS = [solved for size in range(6) for solved in itertools.combinations(EXERCISES, size)]


@pytest.fixture(autouse=True)
def in_a_learners_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answer(number, *edits):
    """The script with every other fault mended, and these edits."""
    text = mended_text([other for other in EXERCISES if other != number])
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    own_script().write_text(text, "utf-8")
    return own_script()


@pytest.mark.parametrize(
    "solved",
    [pytest.param(one, marks=[slow] * (0 < len(one) < 5)) for one in SUBSETS],
    ids=" ".join,
)
def test_each_fault_is_counted_whatever_the_others(solved):
    found = examine(mended_copy(solved))
    assert found.own_fault is None
    assert sorted(found.faults) == [number for number in EXERCISES if number not in solved]


FIRST_LINE = "        x, out = self.heads[0](self.backbone(images))"
HOOK = "self.maps.append(out)"
BOX = "                boxes.append([x1, y1, x2, y2])"
BACKWARD = "            scaler.scale(loss / accumulate).backward()"
BLOCK = "self.act(self.conv(x))"
NORM = "        self.norm = nn.BatchNorm2d(c_out)\n"
AVERAGE = "smoothed += (loss - smoothed) / min(seen, 50)"
RESHAPE = "out.reshape(n, 3, rows, columns, 8)"
IN_LOSS = "output, has_object = output.float(),"
IN_VALIDATION = "[out.cpu() for"
UNSCRAMBLE = "{0}.reshape(len({0}), 3, 8, *{0}.shape[2:4]).permute(0, 1, 3, 4, 2)"
# fmt: off
RIGHT = [
    ("14.1", (FIRST_LINE, f"        self.maps = []\n{FIRST_LINE}")),
    ("14.1", ("self.maps[1 - i]", "self.maps.pop()")),
    ("14.1", ("self.maps[1 - i]", "self.maps[-1 - i]", "        return outputs", "        del self.maps[:-2]\n        return outputs")),
    ("14.2", (BOX, "                boxes.append([x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)])")),
    ("14.2", ("        targets = []", "        chosen &= (boxes[:, 2:] > 0).all(dim=1, keepdim=True)\n        targets = []")),
    ("14.2", ("            self.images.append(", "            if any(b[0] == b[2] for b in boxes):\n                continue\n            self.images.append(")),
    ("14.3", (BLOCK, "self.norm(self.act(self.conv(x)))", "inplace=True", "")),
    ("14.4", ("(loss - smoothed)", "(loss.detach() - smoothed)")),
    ("14.4", (AVERAGE, f"with torch.no_grad():\n                {AVERAGE}")),
    ("14.5", (RESHAPE, "out.permute(0, 2, 3, 1).unflatten(3, (3, 8)).movedim(3, 1)")),
    ("14.5", (RESHAPE, "out.view(n, 8, 3, rows, columns).permute(0, 2, 3, 4, 1)", "bias[::8]", "bias[:3]")),
    ("14.5", (IN_LOSS, f"output, has_object = {UNSCRAMBLE.format('output')},", IN_VALIDATION, f"[{UNSCRAMBLE.format('out')} for")),
    ("", ("    seen, smoothed", "    print(model(torch.zeros(2, 3, side, side))[0].shape)\n    seen, smoothed")),
    ("", ("        ram, took", "        validate(model, test, device)\n        ram, took")),
    ("", ("DataLoader(train, 4", "DataLoader(train, 16", "AdamW", "SGD")),
    ("", ("    torch.manual_seed(0)", "    torch.autograd.set_detect_anomaly(True)  # café")),
]
WRONG = [
    ("14.1", (".backward()", ".backward(retain_graph=True)"), "earlier batch"),
    ("14.1", (HOOK, "self.maps.append(out.detach())"), "reads an old tensor"),
    ("14.1", (HOOK, "self.maps.append(out.detach())", "self.maps[1 - i]", "self.maps.pop()"), "path is now cut"),
    ("14.1", ("self.maps[1 - i]", "self.maps[-1 - i]"), "still grows"),
    ("14.2", (BACKWARD, f"            if not loss.isfinite():\n                continue\n{BACKWARD}"), "skipped"),
    ("14.2", (BACKWARD, f"            loss = loss.nan_to_num()\n{BACKWARD}"), "NaN"),
    ("14.2", (BACKWARD, f"            assert loss.isfinite()\n{BACKWARD}"), "stops"),
    ("14.2", ("96, 8e-3", "96, 1e-4"), "NaN"),
    ("14.2", (BOX, f"                if x2 > x1:\n    {BOX}"), "wrong class"),
    ("14.2", (BOX, f"                if x2 == x1:\n                    break\n{BOX}"), "now lost"),
    ("14.2", (BOX, f"                if y2 - y1 < 50:\n                    continue\n{BOX}"), "now lost"),
    ("14.3", (BLOCK, "self.norm(self.conv(x))"), "lost its activations"),
    ("14.3", (NORM, ""), "fewer weights"),
    ("14.3", (NORM, NORM.replace(")", ").requires_grad_(False)")), "never"),
    ("14.3", (BLOCK, "self.act(nn.BatchNorm2d(self.conv.out_channels)(self.conv(x)))"), "never"),
    ("14.4", ("        ram, took", "        smoothed = smoothed.item()\n        ram, took"), "Old graphs"),
    ("14.4", (AVERAGE, f"{AVERAGE}\n            del loss, outputs"), "Old graphs"),
    ("14.5", (RESHAPE, "out.permute(0, 2, 3, 1).reshape(n, 3, rows, columns, 8)"), "where"),
    ("14.5", (RESHAPE, "out.reshape(n, 3, 8, rows, columns).permute(0, 1, 4, 3, 2)"), "where"),
    ("14.5", (IN_LOSS, f"output, has_object = {UNSCRAMBLE.format('output')},"), "where"),
    ("", ("                optimizer.zero_grad()\n", ""), "a new one"),
    ("", ("                scaler.step(optimizer)\n", ""), "0 times"),
    ("", ("return x + self.body(x)", "x += self.body(x)\n        return x"), "inplace operation"),
    ("", ("import time\n", "import time\n)"), "SyntaxError"),
    ("", ("    print(f\"mAP {score:.3f}\")", "    print(scor)"), "NameError"),
    ("", ('"--epochs"', '"--rounds"'), "Keep its options"),
]
# fmt: on


@slow
@pytest.mark.parametrize(("number", "edits"), RIGHT)
def test_another_right_answer_passes(number, edits):
    verdict = judge_script(number or "14.5", answer(number, *edits))
    assert verdict.passed and "No fault is left" in verdict.message, verdict
    assert not torch.is_anomaly_enabled()


@slow
@pytest.mark.parametrize(("number", "edits", "expected"), WRONG)
def test_a_wrong_answer_is_told_what_is_still_seen(number, edits, expected):
    verdict = judge_script(number or "14.5", answer(number, *edits))
    assert not verdict.passed and expected in verdict.message, verdict
    assert verdict.message.endswith("1 fault is left.") == bool(number), verdict


@slow
def test_the_check_counts_and_names_nothing(capsys):
    verdict = judge_script("14.1", own_script())
    assert verdict.passed is None and verdict.message.startswith("5 faults are left.")
    assert script_after("14.1") != own_script() and "lesson's copy" in capsys.readouterr().out

    # As Notepad may save it.
    own_script().write_bytes(mended_text(["14.1"]).replace("\n", "\r\n").encode("utf-8-sig"))
    verdicts = [judge_script(number, own_script()) for number in EXERCISES]
    assert [verdict.passed for verdict in verdicts] == [True, False, None, None, None]
    assert script_after("14.1") == own_script()
    said = " ".join(verdict.message for verdict in verdicts)
    assert said.count("4 faults are left.") == 5
    assert not re.search("maps|box|norm|smoothed|reshape|permute", said, re.IGNORECASE)
    assert [path.name for path in Path().iterdir()] == [JOB_SCRIPT]
