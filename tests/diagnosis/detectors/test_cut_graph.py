"""Cuts between the weights and the loss, loud and silent."""

import pytest

PROGRAMS = {
    "lists from a comprehension, made into a tensor": """
        opt = sgd(net, other)
        for _ in range(3):
            h = torch.tensor([row.tolist() for row in other(x)])  # culprit: silent cut-graph
            update(net(h).square().sum())
    """,
    "an array from a helper, made into a tensor": """
        def as_array(h):
            return h.detach().numpy()  # culprit: silent cut-graph
        opt = sgd(net, other)
        for _ in range(3):
            h = torch.tensor(as_array(other(x)))
            update(net(h).square().sum())
    """,
    "a library that wraps a returned tensor in a new weight": """
        def table():
            return other(x)
        opt = sgd(net, other)
        for _ in range(3):
            lookup = nn.Embedding.from_pretrained(table(), False)  # culprit: silent cut-graph
            update(net(lookup(torch.arange(3))).square().sum())
    """,
    "computed weights that are loaded into a model": """
        kept, share = other.state_dict(), torch.ones(1, requires_grad=True)
        net.requires_grad_(False)
        blend = {name: share * weight for name, weight in kept.items()}
        net.load_state_dict(blend)  # culprit: no-grad-fn cut-graph
        net(x).sum().backward()
    """,
    "a module under a reentrant checkpoint, with no input that requires grad": """
        class Block(nn.Module):
            def forward(self, h):
                return net(h)
        opt = sgd(net, other)
        for _ in range(3):
            h = checkpoint(Block(), x, use_reentrant=True)  # culprit: silent cut-graph
            update(other(h).square().sum())
    """,
    "an array that one function returns and another takes": """
        def place():
            shift = other(x).detach().numpy()  # culprit: silent cut-graph
            return torch.from_numpy(shift + 1)
        def render(origins):
            return net(origins * 2)
        opt = sgd(net, other)
        for _ in range(3):
            update(render(place()).square().sum())
    """,
    "a weight through the math module": """
        import math
        angle = torch.tensor(0.3, requires_grad=True)
        lift = math.sin(2 * angle)  # culprit: no-grad-fn cut-graph
        F.mse_loss(x * lift, y).backward()
    """,
    "a term that is detached on its way to a number": """
        for _ in range(3):
            guess = net(x)
            size = guess.abs().mean().detach().item()  # culprit: silent cut-graph
            update(F.mse_loss(guess, y) + 2 * size)
    """,
    "the number, not the index that picked it": """
        def best(row):
            index = int(row.argmax())
            return float(row[index].detach())  # culprit: no-grad-fn cut-graph
        values = [best(row) for row in net(x)]
        update(torch.FloatTensor(values).mean())
    """,
    "the prediction's cut, not the target's": """
        wanted = other(x).detach()
        guess = net(x).argmax(1, keepdim=True).float()  # culprit: no-grad-fn cut-graph
        update((wanted - guess).square().mean())
    """,
    "a trip through NumPy, not the logged number": """
        def spectrum(wave):
            samples = wave.detach().numpy()  # culprit: no-grad-fn cut-graph
            return torch.from_numpy(np.abs(samples))
        wave = net(x)
        peak = wave.max().item()
        update(F.l1_loss(spectrum(wave), y))
    """,
    "a total of numbers": """
        total = 0
        for row in x:
            total += net(row).sum().item()  # culprit: no-grad-fn cut-graph
        update(torch.tensor(total / 8))
    """,
    "a decorator": """
        @torch.no_grad()  # culprit: no-grad-fn cut-graph
        def predict(x):
            return net(x)
        update(predict(x).sum())
    """,
    "inference mode": """
        with torch.inference_mode():  # culprit: no-grad-fn cut-graph
            out = net(x)
        update(F.mse_loss(out, y))
    """,
    "recording left off by a validation": """
        def validate():
            torch.set_grad_enabled(False)  # culprit: no-grad-fn cut-graph
            return net(y).sum()
        with torch.enable_grad():
            pass
        try:
            for epoch in range(2):
                for _ in range(10):
                    update(net(x).sum())
                validate()
        finally:
            torch.set_grad_enabled(True)
    """,
    "everything frozen": """
        for p in net.parameters():
            p.requires_grad = False  # culprit: no-grad-fn cut-graph
        update(net(x).sum())
    """,
    "a detach between frozen models, under enable_grad": """
        net.requires_grad_(False)
        with torch.no_grad():
            with torch.enable_grad():
                h = net(x.requires_grad_()).detach()  # culprit: no-grad-fn cut-graph
                torch.autograd.grad(net(h).sum(), x)
    """,
    "a weight replaced by its update": """
        w = torch.ones(4, requires_grad=True)
        for _ in range(2):
            (x @ w).sum().backward()
            with torch.no_grad():
                w = w - 0.1 * w.grad  # culprit: no-grad-fn cut-graph
    """,
    "a derivative without its graph": """
        out = net(x.requires_grad_()).sum()
        (slope,) = torch.autograd.grad(out, x)  # culprit: no-grad-fn cut-graph
        torch.autograd.grad(slope.sum(), x)
    """,
    "a sample in a library": """
        action = torch.distributions.Normal(net(x), 1.0).sample()  # culprit: no-grad-fn cut-graph
        update(action.square().sum())
    """,
    "a checkpoint on inputs without grad": """
        out = checkpoint(net, x, use_reentrant=True)  # culprit: no-grad-fn cut-graph
        update(out.sum())
    """,
    "a cut covered by requires_grad": """
        for _ in range(3):
            guess = (net(x) > 0).float()  # culprit: silent cut-graph
            loss = F.mse_loss(guess, y)
            loss.requires_grad = True
            update(loss)
    """,
    "a loss wrapped anew": """
        for _ in range(3):
            loss = F.mse_loss(net(x), y)
            loss = torch.autograd.Variable(loss, requires_grad=True)  # culprit: silent cut-graph
            update(loss)
    """,
    "the generator's cut, not the discriminator's": """
        judge = sgd(other)
        for _ in range(3):
            fake = net(x)
            judge.zero_grad()
            other(fake.detach()).sum().backward()
            judge.step()
            update(-other(fake.detach()).sum())  # culprit: silent cut-graph
    """,
    "rounding": """
        opt = sgd(net, other)
        for _ in range(3):
            code = net(x).round()  # culprit: silent cut-graph
            update(other(code).square().sum())
    """,
    "a learned scale read as a number": """
        scale = nn.Parameter(torch.tensor(1.3))
        opt.add_param_group({"params": [scale]})
        for _ in range(3):
            update((net(x) * scale.item()).square().sum())  # culprit: silent cut-graph
    """,
    "weights written through data": """
        layer = nn.Linear(4, 4)
        opt = sgd(net, layer)
        for _ in range(3):
            layer.weight.data = net(x[:4])  # culprit: silent cut-graph
            update(layer(x).square().sum())
    """,
    "a penalty added as a number": """
        def spread(weight):
            gap = weight @ weight.T - torch.eye(4)
            return gap.square().sum().item()  # culprit: silent cut-graph
        for _ in range(3):
            penalty = spread(net[0].weight)
            update(net(x).square().mean() + 0.5 * penalty)
    """,
    "a penalty on data": """
        for _ in range(3):
            penalty = sum(p.data.abs().sum() for p in net.parameters())  # culprit: silent cut-graph
            update(net(x).square().mean() + 0.1 * penalty)
    """,
    "a gradient penalty without its graph": """
        for _ in range(3):
            out = net(x.requires_grad_()).sum()
            g = torch.autograd.grad(out, x, retain_graph=True)  # culprit: silent cut-graph
            update(out + g[0].square().sum())
    """,
    "a freeze that is never undone, not the detach": """
        dopt = sgd(other)
        for i in range(3):
            fake = net(x)
            dopt.zero_grad()
            other(fake.detach()).mean().backward()
            dopt.step()
            for p in other.parameters():
                p.requires_grad = False  # culprit: no-grad-fn cut-graph
            update(other(fake).mean())
    """,
    "a constant loss on a line that runs late": """
        for i in range(30):
            out = net(x)
            mask = out > (-9 if i < 20 else 9)
            if mask.any():
                loss = out[mask].mean()
            else:
                loss = torch.tensor(0.0)  # culprit: no-grad-fn cut-graph
            update(loss)
    """,
    "a sample with no derivative": """
        opt = sgd(net, other)
        for i in range(4):
            z = torch.normal(net(x), 1.0)  # culprit: silent cut-graph
            update(F.mse_loss(other(z), x))
    """,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_names_the_cut(expect, name):
    expect(PROGRAMS[name])


TERM = """
    import math
    for _ in range(4):
        out = net(x)
        spread = out.var()
        penalty = {}  # culprit: silent cut-graph
        update(F.mse_loss(net(y), x) + 0.5 * penalty)
"""


@pytest.mark.parametrize(
    "penalty",
    [
        "1 - spread.item()",
        "math.sqrt(spread.item())",
        "math.log(spread.item())",
        "sum(weight.norm().item() for weight in net.parameters())",
        "float(np.abs(out.detach().numpy()).mean())",
    ],
)
def test_a_number_is_known_by_how_it_changes(expect, penalty):
    expect(TERM.format(penalty))


def test_a_number_that_only_may_come_from_a_tensor_gets_a_remark(watch):
    run = watch(TERM.format("(spread.item() - 1) ** 2"))
    assert run.findings == [] and "line 19 takes the numbers out" in run.remarks[0]


@pytest.mark.parametrize("logged", ["out.mean().item()", "out.detach().numpy()"])
@pytest.mark.parametrize("constant", ["0.01 * step", "np.log(2.0)", "torch.Tensor([0.3])"])
def test_a_constant_is_not_taken_for_what_was_logged(watch, logged, constant):
    run = watch(f"""
        for step in range(6):
            out = net(torch.from_numpy(np.random.rand(8, 4).astype("float32")))
            logged = {logged}
            update(F.mse_loss(out, y) + {constant})
    """)
    assert (run.findings, run.remarks) == ([], [])


def test_is_unsure_when_nothing_ever_required_grad(watch):
    (finding,) = watch("(x @ torch.ones(4)).sum().backward()").findings
    assert (finding.symptom, finding.certain) == ("no-grad-fn", False)
    assert "not certain" in str(finding)


def test_an_unused_part_gets_a_remark_and_no_finding(watch):
    run = watch("opt = sgd(net, other)\nupdate(net(x).sum())")
    assert run.findings == []
    assert "`other[0].weight`, `other[0].bias`" in run.remarks[0]
