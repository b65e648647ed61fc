"""NaN and inf: where they are first made, and when they are no fault."""

import pytest
import torch

from autograd_clinic import diagnose
from autograd_diagnosis.trace import values

LOOP = "for step in range(3):\n    update({})"
PROGRAMS = {
    "sqrt at 0": (
        "for _ in range(3):\n"
        "    size = (net(x) * 0).square().sum().sqrt()  # culprit: non-finite nan-in-backward\n"
        "    update(size + net(x).mean())",
        "infinite at 0",
    ),
    "log of a probability that is 0": (
        """
        p = (net(x) * 1000).softmax(1)
        scores = p.log()  # culprit: non-finite nan-in-forward
        update(-(scores * y.abs()).mean())
        """,
        "`log` made -inf from values from 0 to 1",
    ),
    "the branch that where did not take": (
        """
        h = net(x)
        root = h.sqrt()  # culprit: non-finite nan-in-backward
        update(torch.where(h > 0, root, h).mean())
        """,
        "branch that was not taken",
    ),
    "a fully masked row, and not the mask": (
        """
        mask = torch.zeros(8, 4).log()
        mask[1:] = 0
        weights = (net(x) + mask).softmax(1)  # culprit: non-finite nan-in-forward
        update(other(weights).mean())
        """,
        "whole row is masked",
    ),
    "a fully masked row inside a layer": (
        """
        attention = nn.MultiheadAttention(4, 1, batch_first=True)
        h, padding = net(x).view(2, 4, 4), torch.tensor([[False] * 4, [True] * 4])
        h = attention(h, h, h, padding)[0]  # culprit: non-finite nan-in-forward
        update(h.mean())
        """,
        "whole row is masked",
    ),
    "the mean of an empty selection": (
        """
        for step in range(30):
            errors = (net(x) - y).square()
            hard = errors[errors > (0 if step < 20 else 1e9)]
            term = hard.mean()  # culprit: non-finite nan-in-forward
            update(errors.mean() * term)
        """,
        "In step 21",
    ),
    "an exp that overflows": (
        """
        e = (net(x) * 1000).exp()  # culprit: non-finite nan-in-forward
        update((e / e.sum(1, keepdim=True)).square().mean())
        """,
        "overflow in float32",
    ),
    "a product that overflows in float16": (
        """
        h = (net(x) * 3000).half()
        scores = h @ h.T  # culprit: non-finite nan-in-forward
        update(scores.float().square().mean())
        """,
        "overflow in float16",
    ),
    "a learning rate that is too high": (
        """
        net = nn.Linear(4, 4)
        opt = torch.optim.SGD(net.parameters(), lr=50)
        for _ in range(60):
            update(F.mse_loss(net(x), y))  # culprit: non-finite nan-in-forward
        """,
        "overflow",
    ),
    "NaN in the input of a late batch": (
        """
        data = torch.randn(40, 8, 4)
        data[30, 0, 0] = float("nan")
        for batch in data:
            h = net(batch)  # culprit: non-finite nan-in-data
            update(F.mse_loss(h, y))
        """,
        "In step 31",
    ),
    "NaN in a target, masked too late": (
        """
        y[0, 0] = float("nan")
        h = net(x)
        errors = (h - y) ** 2  # culprit: non-finite nan-in-data
        update(errors[~y.isnan()].mean())
        """,
        "brought NaN",
    ),
    "data divided by a deviation of 0": (
        """
        x[:, 0] = 1
        x = (x - x.mean(0)) / x.std(0)  # culprit: non-finite nan-in-forward
        for _ in range(2):
            update(net(x).square().mean())
        """,
        "`div` made NaN",
    ),
    "the entropy of masked logits": (
        """
        logp = net(x).masked_fill(torch.eye(8, 4).bool(), float("-inf")).log_softmax(1)
        p = logp.exp()
        entropy = p * logp  # culprit: non-finite nan-in-forward
        update(entropy.sum())
        """,
        "inf by 0",
    ),
    "a weight that was never initialised": (
        """
        gain = nn.Parameter(torch.full((4,), float("nan")))  # culprit: non-finite nan-in-data
        update((net(x) + gain).square().mean())
        """,
        "`gain` already had NaN",
    ),
    "Adam in float16": (
        """
        opt = torch.optim.Adam(net.half().parameters())
        (net(x.half()).float().mean() * 1e-3).backward()
        opt.step()  # culprit: non-finite nan-in-update
        """,
        "epsilon",
    ),
    "a gradient divided by its norm of 0": (
        """
        (net(x) * 0).sum().backward()
        for p in net.parameters():
            p.grad /= p.grad.norm()  # culprit: non-finite nan-in-update
        opt.step()
        """,
        "after backward",
    ),
    "an update by hand": (
        """
        w = torch.zeros(4, requires_grad=True)
        (x * w).abs().sqrt().sum().backward()  # culprit: non-finite nan-in-backward
        with torch.no_grad():
            w -= 0.1 * w.grad
        """,
        "spread it to",
    ),
    "a gradient with no optimizer at all": (
        """
        del opt
        cosine = torch.ones(3, requires_grad=True)
        cosine.acos().sum().backward()  # culprit: non-finite nan-in-backward
        """,
        "reached the gradients",
    ),
    "a Function's backward": (
        """
        class Root(torch.autograd.Function):
            @staticmethod
            def forward(ctx, a):
                ctx.save_for_backward(a)
                return a.sqrt()
            @staticmethod
            def backward(ctx, grad):
                return grad / (2 * ctx.saved_tensors[0].sqrt())  # culprit
        update(Root.apply(net(x).abs() * 0).sum())  # culprit: non-finite nan-in-backward
        """,
        "finite gradient",
    ),
    "a scaler that skips every step": (
        """
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(30):
            loss = (net(x).abs() * 0).sqrt().sum()  # culprit: non-finite nan-in-backward
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        """,
        "has been skipped",
    ),
    "a check of the program's own": (
        """
        loss = net(x).log().mean()  # culprit: non-finite nan-in-forward
        assert torch.isfinite(loss)
        """,
        "`log` made NaN",
    ),
    "anomaly mode's error": (
        """
        with torch.autograd.detect_anomaly():
            root = (net(x) * 0).sqrt()  # culprit: non-finite nan-in-backward
            update((root * 0).sum())
        """,
        "sqrt",
    ),
    "not the step that was skipped earlier": (
        """
        for step in range(12):
            h = net(x).abs()
            first = (h * (step != 3)).sqrt()
            second = (h * (step != 4)).pow(0.5)  # culprit: non-finite nan-in-backward
            opt.zero_grad()
            (first + second).sum().backward()
            if step != 3:
                opt.step()
        """,
        "pow",
    ),
}
RIGHT = {
    "a mask of -inf": LOOP.format(
        "(net(x) + torch.ones(8, 4).tril().log()).softmax(1)[:, 0].sum()"
    ),
    "a weight with -inf in it": """
        moves = nn.Parameter(torch.zeros(4))
        moves.data[0] = float("-inf")
        opt.add_param_group({"params": [moves]})
        for _ in range(3):
            update((net(x) + moves).logsumexp(1).sum())
            moves.data[0] = float("-inf")
    """,
    "a loop that skips a bad loss": """
        for step in range(6):
            loss = net(x).square().mean() / (step - 2.0)
            if loss.isfinite():
                update(loss)
    """,
    "a loop that skips bad gradients": """
        for step in range(6):
            opt.zero_grad()
            (net(x).abs() * step).sqrt().sum().backward()
            if nn.utils.clip_grad_norm_(net.parameters(), 1).isfinite():
                opt.step()
    """,
    "gradients that are cleaned before the step": """
        for step in range(6):
            opt.zero_grad()
            (net(x).abs() * step).sqrt().sum().backward()
            for p in net.parameters():
                p.grad.nan_to_num_(0, 0, 0)
            opt.step()
    """,
    "a metric that is NaN": """
        for _ in range(3):
            h = net(x)
            recall = h[h > 99].mean() / h.sum()
            update(h.square().mean())
    """,
    "missing targets that are selected away first": """
        y[0] = float("nan")
        for _ in range(3):
            update(F.mse_loss(net(x)[~y.isnan()], y[~y.isnan()]))
    """,
}


@pytest.fixture(params=["on the CPU", "as on an accelerator"])
def device(request, monkeypatch):
    """On an accelerator no value may be read at once, so every reading waits for the next fetch."""
    if request.param != "on the CPU":
        monkeypatch.setattr(values, "is_on_cpu", lambda device: False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_names_the_operation(expect, device, name):
    program, phrase = PROGRAMS[name]
    assert phrase in expect(program).summary


@pytest.mark.parametrize("name", RIGHT)
def test_a_value_that_reaches_no_weight_is_no_fault(watch, device, name):
    run = watch(RIGHT[name])
    assert (run.error, run.findings) == (None, [])


def test_finds_it_after_thousands_of_steps(expect):
    found = expect("""
        w = torch.ones(1, requires_grad=True)
        opt = torch.optim.SGD([w], lr=1e-6)
        for step in range(5001):
            update((w * (5000 - step)).sqrt().sum())  # culprit: non-finite nan-in-backward
    """)
    assert (found.step, found.names, found.certain) == (5001, ("w",), True)


def test_a_skipped_step_gets_a_remark_with_its_line(watch):
    run = watch("update(net(x).sum())\nloss = net(x).log().mean()")
    assert run.findings == [] and "net(x).log()" in run.remarks[0]
    assert "reached no weight" in run.remarks[0]


def test_weights_of_another_type_or_layout_are_left_alone(watch):
    run = watch("""
        table, z = nn.Embedding(9, 4, sparse=True), nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        opt = torch.optim.SGD([table.weight, z], lr=0.1)
        for _ in range(3):
            update(table(torch.arange(3)).exp().sum() + z.exp().abs().sum())
    """)
    assert run.findings == run.remarks == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize(
    "weight",
    [
        "nn.Parameter(torch.zeros(4, dtype=torch.cfloat))",
        "nn.Parameter(torch.zeros(4, dtype=torch.cdouble))",
        "nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))",
        "type('Tagged', (nn.Parameter,), {})(torch.zeros(4))",
        "torch.zeros(4).as_subclass(type('Tagged', (torch.Tensor,), {})).requires_grad_()",
    ],
)
def test_weights_of_any_type_get_the_same_finding(expect, device, weight, optimizer):
    found = expect(f"""
        w = {weight}
        opt = torch.optim.{optimizer}([w], lr=0.1)
        for _ in range(3):
            size = (x * w).abs().square().sum(1).sqrt()  # culprit: non-finite nan-in-backward
            update(size.mean())
    """)
    assert found.names == ("w",)


def test_a_complex_operation_that_makes_nan_is_named(expect, device):
    found = expect("""
        w = nn.Parameter(torch.zeros(4, dtype=torch.cfloat))
        opt = torch.optim.SGD([w], lr=0.1)
        for _ in range(3):
            phase = w / w.abs()  # culprit: non-finite nan-in-forward
            update(torch.fft.ifft(phase.conj() * x).real.square().mean())
    """)
    assert found.names == ("w",)


def test_nan_in_a_sparse_gradient_is_found(expect, device):
    expect("""
        table = nn.Embedding.from_pretrained(torch.zeros(9, 4), freeze=False, sparse=True)
        opt = sgd(table)
        for _ in range(3):
            rows = table(torch.arange(3))
            size = rows.square().sum().sqrt()  # culprit: non-finite nan-in-backward
            update(size)
    """)


UNSEEN_UPDATES = {
    "a new tensor in each step": """
        def train():
            w = torch.zeros(4, requires_grad=True)
            for _ in range(3):
                (grad,) = torch.autograd.grad(w.square().sum().sqrt(), w)
                w = (w - 0.1 * grad).detach().requires_grad_()
        train()
    """,
    "through NumPy": """
        for _ in range(3):
            opt.zero_grad()
            (net(x) * 0).square().sum().sqrt().backward()
            for p in net.parameters():
                p.detach().numpy()[:] -= p.grad.numpy()
    """,
    "of a wrapped tensor": """
        from torch.testing._internal.two_tensor import TwoTensor
        w = nn.Parameter(TwoTensor(torch.zeros(4), torch.zeros(4)))
        opt = torch.optim.SGD([w], lr=0.1)
        update(w.sum() * torch.nan)
        loss = net(x).log().sum()
    """,
}


@pytest.mark.parametrize("name", UNSEEN_UPDATES)
def test_never_says_that_no_weight_was_reached_unless_it_measured_them(watch, name):
    run = watch(UNSEEN_UPDATES[name])
    assert run.error is None and "NaN" in str(run) and "reached no weight" not in str(run)


def test_an_expanded_tensor_is_measured_without_a_copy():
    mask = torch.tensor([0, -torch.inf]).expand(2**18, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert values.ranges_of([mask]) == [(-torch.inf, 0)]
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000


def test_nan_that_an_earlier_run_has_left_in_another_model_is_no_fault():
    def train(steps, factor):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(steps):
            optimizer.zero_grad()
            (model(torch.randn(4, 2)).square().mean() * factor).backward()
            optimizer.step()
        return optimizer

    optimizer = train(1, torch.nan)
    with diagnose() as run:
        train(60, 1.0)
    assert optimizer.param_groups[0]["params"][0].grad.isnan().all() and not run.findings
