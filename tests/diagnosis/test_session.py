"""`diagnose()` as a block, and that watching changes nothing."""

import contextlib
import gc
import pickle
import threading
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers

from autograd_clinic import diagnose
from autograd_clinic.teaching.judging.recorder import run_trial
from autograd_diagnosis.analysis.dataflow import DataFlow
from autograd_diagnosis.analysis.step_meter import StepMeter
from autograd_diagnosis.detectors import GraphLeakDetector, SecondBackwardDetector
from autograd_diagnosis.graph import internals
from autograd_diagnosis.trace.calls import CallRecorder
from autograd_diagnosis.trace.recorder import Recorder
from autograd_diagnosis.trace.steps import StepRecorder
from autograd_diagnosis.trace.writes import WriteRecorder


def train(steps=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.ReLU(True), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return [weight.tolist() for weight in model.parameters()]


def backward_twice():
    loss = torch.ones(3, requires_grad=True).exp().sum()
    loss.backward()
    loss.backward()


def state_of_pytorch():
    hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    return internals.function_modes(), *map(len, hooks), torch.is_grad_enabled()


def fail_in_step():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2).to_sparse()
    torch.optim.Adam([weight]).step()


def interrupt():
    raise KeyboardInterrupt


def test_training_gives_the_same_numbers():
    with diagnose() as run:
        watched = train()
    assert watched == train()
    assert (run.findings, run.remarks) == ([], [])
    assert (run.report.steps, run.report.backward_calls) == (8, 8)


@pytest.mark.parametrize(
    "fail",
    [backward_twice, lambda: torch.ones(2) @ torch.ones(3), lambda: nn.Dropout(0.1)("text")],
)
def test_an_error_keeps_its_message_and_its_traceback(fail):
    def describe(block):
        with pytest.raises((RuntimeError, TypeError)) as caught, block:
            fail()
        frames = traceback.extract_tb(caught.tb)
        return caught.value.args, vars(caught.value), [(f.filename, f.lineno) for f in frames]

    assert describe(diagnose()) == describe(contextlib.nullcontext())


def test_an_operator_still_defers_to_the_other_operand():
    class Other:
        def __radd__(self, tensor):
            return "added"

        __rpow__ = __radd__

    with diagnose():
        assert torch.ones(1) + Other() == torch.ones(1) ** Other() == "added"


def test_a_warning_names_the_users_line():
    def warned(block):
        with warnings.catch_warnings(record=True) as caught, block:
            warnings.simplefilter("always")
            nn.functional.mse_loss(torch.ones(2, 1), torch.ones(2))
            _ = torch.ones(1, requires_grad=True).exp().grad
        return [(warning.filename, warning.lineno) for warning in caught]

    assert warned(diagnose()) == warned(contextlib.nullcontext()) != []


@pytest.mark.parametrize("ending", [train, backward_twice, fail_in_step, interrupt])
def test_pytorch_is_left_as_it_was(ending):
    before = state_of_pytorch()
    with contextlib.suppress(RuntimeError, KeyboardInterrupt), diagnose():
        assert state_of_pytorch() != before
        ending()
    assert state_of_pytorch() == before


def test_a_default_device_set_inside_the_block_survives_it():
    try:
        with diagnose():
            torch.set_default_device("meta")
        assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)
    assert internals.function_modes() == []


def test_no_tensor_is_kept_alive_even_without_the_collector():
    model = nn.Linear(3, 3)
    gc.disable()
    try:
        with diagnose() as run:
            kept = []
            for _ in range(16):
                hidden = model(torch.ones(3)).tanh()
                alive = weakref.ref(hidden)
                hidden.data.mul_(1)
                kept.append(hidden.sum())
                kept[-1].backward()
                del hidden
                assert alive() is None
            alive = weakref.ref(kept[0])
            kept.clear()
            assert alive() is None
    finally:
        gc.enable()
    assert pickle.loads(pickle.dumps(run.findings)) == run.findings != []


def test_a_finding_keeps_no_tensor_alive():
    weight = torch.ones(3, requires_grad=True)
    with contextlib.suppress(RuntimeError), diagnose() as run:
        shared = weight.exp()
        shared.sum().backward()
        shared.mean().backward()
    alive = weakref.ref(shared)
    del shared
    assert alive() is None
    assert run.findings[0].holder == "shared"


def test_weights_can_still_be_swapped():
    with diagnose():
        one, other = nn.Parameter(torch.ones(2)), nn.Parameter(torch.zeros(2))
        one.detach().sum()
        torch.utils.swap_tensors(one, other)
    assert one.tolist() == [0, 0]


def test_an_error_caught_inside_gets_a_remark_and_one_caught_outside_a_finding():
    with diagnose() as inside, contextlib.suppress(RuntimeError):
        backward_twice()
    with contextlib.suppress(RuntimeError), diagnose() as outside:
        backward_twice()
    assert inside.findings == [] and "catch it outside" in inside.remarks[0]
    assert outside.findings[0].cause == "shared-graph"


def test_an_error_wrapped_in_another_is_explained():
    with pytest.raises(ValueError), diagnose() as run:
        try:
            backward_twice()
        except RuntimeError as error:
            raise ValueError("training failed") from error
    assert run.findings[0].symptom == "second-backward"


def test_a_trial_is_not_watched_and_the_watch_goes_on_after_it():
    def overwrite():
        y = torch.ones(2, requires_grad=True).exp()
        y.data.zero_()
        y.sum().backward()

    with diagnose() as run:
        assert not run_trial(overwrite).error
        assert "second time" in run_trial(backward_twice).error
    assert run.findings == run.remarks == []
    with diagnose() as run:
        run_trial(train)
        overwrite()
    assert [finding.symptom for finding in run.findings] == ["silent"]
    assert internals.function_modes() == []


def test_blocks_nest():
    with contextlib.suppress(RuntimeError), diagnose() as outer, diagnose() as inner:
        assert len(internals.function_modes()) == 1
        backward_twice()
    assert inner.findings == outer.findings != []


def test_a_run_cannot_be_entered_twice_at_once():
    with diagnose() as run, pytest.raises(RuntimeError, match="already watching"), run:
        pass


def test_each_thread_has_its_own_watch():
    runs = []

    def work():
        with contextlib.suppress(RuntimeError), diagnose() as run:
            runs.append(run)
            backward_twice()

    with diagnose() as main:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        train(2)
    assert main.findings == [] and runs[0].findings[0].cause == "shared-graph"


def test_a_graph_from_before_the_block_gets_what_can_be_known():
    weight = torch.ones(3, requires_grad=True)
    features = weight.exp()
    features.sum().backward()
    with contextlib.suppress(RuntimeError), diagnose() as run:
        (2 * features).sum().backward()
    (found,) = run.findings
    assert (found.holder, found.culprit, found.certain) == ("features", None, False)
    assert "before the watch began" in found.summary


@pytest.mark.parametrize(
    "owner, part",
    [
        *((Recorder, part) for part in ("context", "error")),
        *((CallRecorder, part) for part in ("call", "setting", "access")),
        *(
            (StepRecorder, part)
            for part in ("start_step", "end_step", "start_backward", "end_backward")
        ),
        (WriteRecorder, "before"),
        (StepMeter, "on_optimizer_step"),
        (DataFlow, "on_computed"),
        (GraphLeakDetector, "on_step_ended"),
        (SecondBackwardDetector, "explain"),
    ],
)
def test_a_fault_of_ours_neither_stops_training_nor_hides_the_error(monkeypatch, owner, part):
    def broken(*args):
        raise ZeroDivisionError

    monkeypatch.setattr(owner, part, broken)
    with pytest.raises(RuntimeError, match="second time"), diagnose() as run:
        watched = train()
        backward_twice()
    assert watched == train()
    assert "ZeroDivisionError" in run.remarks[-1]


def test_an_untested_pytorch_gets_a_note(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    with diagnose() as run:
        train(1)
    assert "not tested on PyTorch 3.0.0" in str(run)


def test_the_watch_has_no_tensors_of_its_own():
    def live_tensors():
        gc.collect()
        return {id(one): one for one in gc.get_objects() if type(one) is torch.Tensor}

    values, before = torch.ones(3), live_tensors()
    with diagnose():
        values.data.zero_()
        assert live_tensors().keys() == before.keys()


@pytest.mark.parametrize(
    "fault",
    [
        "F.mse_loss(net(x) + fixed(x), y).backward(); opt.step()",
        "update(F.mse_loss(net[2](net[:2](x).round()) + fixed(x), y))",
        "update(F.mse_loss(net(x) + fixed(x) + net.extra[0](x), y))",
    ],
    ids=["no zero_grad", "a cut", "a plain list"],
)
def test_a_finding_hides_no_remark_and_no_remark_repeats_it(watch, fault):
    run = watch(f"""
        net.extra = [nn.Linear(4, 4), nn.Linear(4, 4)]
        opt, fixed = sgd(net, other), nn.Linear(4, 4)
        for _ in range(6):
            {fault}
    """)
    fixed, unused = run.remarks
    assert len(run.findings) == 1
    assert "`other[0].weight`" in unused and "`fixed.weight`" in fixed
    assert "net" not in unused + fixed
