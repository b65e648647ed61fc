import copy
import gc
import random
from functools import partial

import pytest
import torch
from torch import nn

from autograd_clinic.teaching import assert_same
from autograd_clinic.teaching.judging.flaws import agree, memory_flaw
from autograd_clinic.teaching.judging.recorder import run_trial
from autograd_clinic.teaching.judging.verdicts import closest_flaw


def first_flaw(trial, expected):
    return closest_flaw(trial, [expected])


def train(fault=None, steps=4):
    frozen, body, head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
    x, kept = torch.linspace(0, 1, 12).view(4, 3), []
    groups = [head, body] if fault == "two optimizers" else [nn.ModuleList([body, head])]
    optimizers = [torch.optim.SGD(group.parameters(), lr=0.1) for group in groups]
    with torch.set_grad_enabled(fault in ("old graph", "retained")):
        features = frozen(x).tanh()
    for _ in range(steps):
        hidden = body(frozen(x).tanh() if fault == "stray" else features).tanh()
        loss = head(hidden.detach() if fault == "cut" else hidden).square().mean()
        for optimizer in optimizers if fault != "no zero_grad" else []:
            optimizer.zero_grad()
        loss.backward(retain_graph=fault in ("retained", "spare retain"))
        for optimizer in optimizers:
            optimizer.step()
        kept.append({"history": loss, "big": torch.ones(10_000)}.get(fault, loss.detach()))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("old graph", "Second-backward error at step 2"),
        ("cut", "`body.weight` and 1 more get no gradient"),
        ("no zero_grad", "at step 2 the gradient of `body.weight` is off by"),
        ("history", "memory grows by 7 graph nodes per step"),
        ("big", "memory grows by 40 kB per step"),
        ("retained", "nodes again that it had already visited"),
        ("stray", "no optimizer uses, for `frozen.weight` and 1 more"),
    ],
)
def test_each_fault_gets_its_own_flaw(fault, expected):
    assert expected in first_flaw(run_trial(lambda: train(fault)), run_trial(train)).sentence


@pytest.mark.parametrize("variant", [None, "two optimizers", "spare retain"])
def test_a_right_variant_has_no_flaw(variant):
    trial = run_trial(lambda: train(variant))
    assert first_flaw(trial, run_trial(train)) is None
    assert trial.needless_retain_graph == (variant == "spare retain")


@pytest.mark.parametrize("seed", range(8))
def test_optimizer_rate_seed_and_order_of_layers_do_not_matter(seed):
    def program(choose=lambda options: options[0], is_cut=False):
        torch.manual_seed(choose(range(9)))
        layers = {name: nn.Linear(3, 3) for name in choose(["abc", "cba", "bca"])}
        x = torch.randn(4, 5, 3)
        weights = [weight for layer in layers.values() for weight in layer.parameters()]
        optimizer = choose([torch.optim.SGD, torch.optim.AdamW])(weights, lr=choose([0.1, 0.01]))
        for step in range(choose([4, 6])):
            hidden = layers["a"](x[step % 4]).tanh()
            skip = hidden.detach() if is_cut else hidden
            hidden = nn.functional.dropout(layers["b"](hidden), 0.3) + skip
            optimizer.zero_grad()
            layers["c"](hidden).square().mean().backward()
            optimizer.step()

    reference = run_trial(program)
    right, wrong = (run_trial(partial(program, random.Random(seed).choice, cut)) for cut in (0, 1))
    assert first_flaw(right, reference) is None
    assert "at step 1 the gradient of" in first_flaw(wrong, reference).sentence


def test_a_new_input_at_each_step_is_no_leak():
    def program(needs_gradient):
        layer = nn.Linear(10_000, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
        for _ in range(4):
            layer(torch.ones(10_000, requires_grad=needs_gradient)).backward()
            optimizer.step()

    trial = run_trial(lambda: program(True))
    assert memory_flaw(trial, run_trial(lambda: program(False))) is None
    assert len(trial.unoptimized) == 4


def test_a_nan_gradient_is_named_and_equals_itself():
    def program(epsilon):
        w = torch.zeros(2, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1)
        (w * w + epsilon).sqrt().sum().backward()
        optimizer.step()

    broken, fixed = run_trial(lambda: program(0)), run_trial(lambda: program(1e-6))
    assert first_flaw(broken, fixed).brief == "NaN from step 1"
    assert first_flaw(broken, broken) is None and first_flaw(fixed, broken)


@pytest.mark.parametrize(("fault", "count"), [("late head", 2), ("copy", 4)])
def test_an_optimizer_over_the_wrong_weights(fault, count):
    def program(fault=None):
        model, head = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)), nn.Linear(2, 1)
        if fault != "late head":
            model[1] = head
        trained = copy.deepcopy(model) if fault == "copy" else model
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
        model[1] = head
        model(torch.ones(2)).backward()
        optimizer.step()

    flaw = first_flaw(run_trial(lambda: program(fault)), run_trial(program))
    assert flaw.brief == f"no optimizer updates {count} of 4 parameters"


def test_skipping_the_training_is_no_fix():
    assert (
        "more than 1 time"
        in first_flaw(run_trial(lambda: train(steps=1)), run_trial(train)).sentence
    )


def test_a_loop_without_end_is_stopped():
    assert "stops after 200 updates" in run_trial(lambda: train(steps=10**9)).error


def test_a_trial_leaves_the_kernel_as_it_was(capsys):
    state = torch.get_rng_state()
    run_trial(lambda: (print("noise"), train("old graph")))
    assert torch.equal(state, torch.get_rng_state())
    assert capsys.readouterr().out == ""
    assert gc.get_freeze_count() == 0


def test_agree():
    assert agree([1.0, torch.tensor(2.0)], torch.tensor([1.0, 2.0001]))
    for other in ["12", None, [12, 12], 11, float("nan"), {"a": 12}]:
        assert not agree(other, 12)


def test_assert_same_notices_a_wrong_gradient():
    def right(model):
        output = model(torch.ones(2))
        return output, output.sum()

    def wrong(model):
        output = model(torch.ones(2))
        return output, 2 * output.sum() - output.sum().detach()

    assert_same(nn.Linear(2, 2), nn.Linear(2, 2), right, right)
    with pytest.raises(AssertionError, match="weight|bias"):
        assert_same(nn.Linear(2, 2), nn.Linear(2, 2), right, wrong)


def test_an_early_update_is_not_put_in_the_next_step():
    def early_update():
        first, second = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (first, second)]
        loss = second(first(torch.ones(1, 2))).sum()
        loss.backward(retain_graph=True)
        optimizers[1].step()
        loss.backward()

    assert first_flaw(run_trial(early_update), run_trial(train)).brief == "in-place error"
