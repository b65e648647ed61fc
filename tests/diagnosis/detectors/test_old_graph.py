"""Each way in which backward comes upon an old graph."""

import pytest

PROGRAMS = {
    "state that begins as another name for a local variable": """
        agent = types.SimpleNamespace(mean=None)
        def step():
            score = net(x).exp().mean() + 1  # culprit: second-backward carried-state agent.mean
            if agent.mean is None:
                agent.mean = score  # culprit
            else:
                agent.mean = 0.9 * agent.mean + 0.1 * score
            update(net(y).sum() * (score - agent.mean))
        step()
        step()
    """,
    "a copy kept between a step's two backward calls": """
        pool = []
        def swap(new):
            pool.append(new.clone())  # culprit: second-backward carried-state pool[0]
            return pool.pop(0) if len(pool) > 1 else new.detach()
        for _ in range(3):
            made = net(x)
            update(made.sum())
            other(swap(made)).sum().backward()
    """,
    "state in slots": """
        class State:
            __slots__ = ("h",)
        state = State()
        state.h = x
        for _ in range(3):
            state.h = net(state.h)  # culprit: second-backward carried-state state.h
            update(state.h.sum())
    """,
    "state that starts on another line": """
        class Smooth(nn.Module):
            mean = None
            def forward(self, h):
                if self.mean is None:
                    self.mean = h.mean(0)  # culprit: second-backward carried-state smooth.mean
                else:
                    self.mean = 0.9 * self.mean + 0.1 * h.mean(0)
                return h - self.mean
        smooth = Smooth()
        for _ in range(3):
            update(smooth(net(x)).square().sum())
    """,
    "state stored after backward": """
        bias = torch.zeros(4)
        for _ in range(3):
            out = net(x + bias)
            update(out.square().sum())
            bias = 0.5 * out.mean(0)  # culprit: second-backward carried-state bias
    """,
    "state stored before the update, and never freed": """
        value = torch.zeros(8, 4)
        for _ in range(3):
            loss = F.mse_loss(net(x), value)
            opt.zero_grad()
            loss.backward()
            value = net(y)  # culprit: inplace carried-state value
            opt.step()
    """,
    "state in a closure": """
        def make():
            last = x
            def step():
                nonlocal last
                last = net(last)  # culprit: second-backward carried-state step.last
                return last.sum()
            return step
        step = make()
        for _ in range(3):
            update(step())
    """,
    "state in a generator": """
        def stream():
            h = x
            while True:
                h = net(h)  # culprit: second-backward carried-state losses.h
                yield h.sum()
        losses = stream()
        for _ in range(3):
            update(next(losses))
    """,
    "state written into a buffer": """
        memory = torch.zeros(3, 4)
        for i in range(3):
            out = net(x + memory.sum(0))
            memory[i] = out.mean(0)  # culprit: second-backward carried-state memory
            update(out.square().sum())
    """,
    "state read under an alias": """
        replay = collections.deque(maxlen=4)
        for _ in range(6):
            latent = net(x)
            loss = latent.square().sum()
            if len(replay) > 2:
                old = replay[0]
                loss = loss + old.square().sum()
            update(loss)
            replay.append(latent)  # culprit: second-backward carried-state replay[0]
    """,
    "state through a Function": """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, a):
                ctx.save_for_backward(a)
                return a * a
            @staticmethod
            def backward(ctx, grad):
                return 2 * grad * ctx.saved_tensors[0]
        h = x
        for _ in range(3):
            h = Square.apply(net(h))  # culprit: second-backward carried-state h
            update(h.sum())
    """,
    "state through a checkpoint": """
        h = x.requires_grad_()
        for _ in range(3):
            h = checkpoint(net, h, use_reentrant=True)  # culprit: second-backward carried-state h
            update(h.sum())
    """,
    "state through a checkpoint that is not reentrant": """
        h = x
        for _ in range(3):
            h = checkpoint(net, h, use_reentrant=False)  # culprit: second-backward carried-state h
            update(h.sum())
    """,
    "state that is used long after the close watch": """
        kept = []
        for step in range(200):
            out = net(x + sum(kept[: step // 150]))
            kept[:] = [out.mean()]  # culprit: second-backward carried-state
            update(out.square().sum())
    """,
    "steps written out twice": """
        class Keeper(nn.Module):
            h = 0
            def forward(self, x):
                self.h = net(x + self.h)  # culprit: second-backward carried-state model.h
                return self.h.sum()
        model = Keeper()
        loss = model(x)
        loss.backward()
        opt.step()
        loss = model(x)
        loss.backward()
    """,
    "state under autocast, retained": """
        h = x
        for _ in range(3):
            with torch.autocast("cpu"):
                h = net(h).float() * net[0].bias  # culprit: inplace carried-state h
            update(h.square().sum(), retain_graph=True)
    """,
    "a value in a cache": """
        @functools.cache
        def bias(length):
            return net(x[:length]).sum()  # culprit: second-backward computed-once bias[...][3]
        for length in (2, 3, 4, 3):
            scores = net(y)
            scores = scores * bias(length)
            update(scores.sum())
    """,
    "a value computed once, with gradients accumulated": """
        features = other(x)  # culprit: second-backward computed-once features
        for i in range(4):
            net(features).sum().backward()
            if i % 2:
                opt.step()
    """,
    "a loss computed once": """
        loss = net(x).square().sum()  # culprit: second-backward computed-once loss
        for _ in range(3):
            update(loss)
    """,
    "a total that is never reset": """
        total = 0
        for _ in range(3):
            total += net(x).square().sum()  # culprit: second-backward accumulated-loss total
            update(total)
    """,
    "a list of losses that is never emptied": """
        terms = []
        for _ in range(3):
            term = net(x).square().sum()
            terms.append(term)  # culprit: second-backward accumulated-loss terms[0]
            update(torch.stack(terms).mean())
    """,
    "a loop over heads": """
        shared = net(x)
        for head in (mlp(), mlp()):
            head(shared).sum().backward()  # culprit: second-backward shared-graph shared
        opt.step()
    """,
    "two calls of one helper": """
        shared = net(x)  # culprit: second-backward shared-graph shared
        update(shared.sum())
        update(shared.mean())
    """,
    "samples within one step": """
        mean = net(x)
        for _ in range(3):
            draw = mean + torch.randn(4)
            draw.square().sum().backward()  # culprit: second-backward shared-graph mean
        opt.step()
    """,
    "one trunk, and a backward for each chunk of its result": """
        opt = sgd(net, other)
        shared = other(x)
        for start in (0, 4):
            chunk = net(shared[start : start + 4])
            chunk.sum().backward()  # culprit: second-backward shared-graph shared
    """,
    "a Jacobian, in a while loop": """
        out, row = net(x.requires_grad_()), 0
        while row < 4:
            torch.autograd.grad(out[:, row].sum(), x)  # culprit: second-backward shared-graph out
            row += 1
    """,
    "a value on the model, with gradients accumulated": """
        opt = sgd(net, other)
        net.table = other(x)  # culprit: second-backward computed-once net.table
        for row in y:
            net(row * net.table).sum().backward()
    """,
    "a value in a variable, with gradients accumulated": """
        opt = sgd(net, other)
        table = other(x)  # culprit: second-backward computed-once table
        for index, row in enumerate(y):
            net(row * table).sum().backward()
            if index % 4 == 3:
                opt.step()
    """,
    "a value that is computed once, in a loop with no optimizer": """
        table = other(x)  # culprit: second-backward computed-once table
        for _ in range(2):
            net(table).sum().backward()
    """,
    "a total that is subtracted from": """
        loss = 0
        for _ in range(3):
            loss -= net(x).log_softmax(1).sum()  # culprit: second-backward accumulated-loss loss
            update(loss)
    """,
    "a penalty added to a loss that is already freed": """
        loss = net(x.requires_grad_()).square().sum()
        (slope,) = torch.autograd.grad(loss, x)  # culprit: second-backward shared-graph
        loss = loss + slope.square().sum()
        update(loss)
    """,
    "a buffer, not the batch that is drawn from it": """
        def draw(): return store[:1]
        store = []
        for _ in range(3):
            store.append(net(x))  # culprit: second-backward carried-state store[0]
            batch = draw()
            update(torch.cat(batch).square().sum())
    """,
    "a loop over layers": """
        h = x
        for block in (net, other):
            h = block(h)
            h.square().sum().backward()  # culprit: second-backward shared-graph
    """,
    "a gradient penalty without create_graph": """
        out = net(x.requires_grad_())
        (slope,) = torch.autograd.grad(out.sum(), x)  # culprit: second-backward shared-graph
        update(out.square().sum() + slope.square().sum())
    """,
    "a loop over optimizers": """
        outputs = [net(x), other(x)]
        for i, one in enumerate([opt, sgd(other)]):
            F.mse_loss(outputs[i], outputs[1 - i]).backward(retain_graph=True)
            one.step()  # culprit: inplace early-step
    """,
    "forward passes all made before the updates": """
        replies = [net(x) for _ in range(3)]
        for reply in replies:
            reply.sum().backward()
            opt.step()  # culprit: inplace early-step
    """,
    "minibatches over one rollout": """
        for it in range(2):
            buf = []
            for t in range(8):
                buf.append(net(x[t]).log_softmax(0)[0])  # culprit: second-backward computed-once
            old = torch.stack(buf)  # culprit
            for epoch in range(3):
                for idx in torch.arange(8).split(4):
                    update((net(x[idx]).log_softmax(1)[:, 0] - old[idx]).exp().mean())
    """,
    "a weight that is no leaf, with no update": """
        w = nn.Parameter(x[0]).double() / 9  # culprit: second-backward computed-once
        for i in range(3):
            (x.double() @ w).square().mean().backward()
    """,
    "a cached property": """
        class M(nn.Module):
            def __init__(self):
                super().__init__()
                self.a = nn.Parameter(torch.eye(4))
            @functools.cached_property
            def inv(self):
                return self.a.inverse()  # culprit: second-backward computed-once
            def forward(self, h):
                return h @ self.inv  # culprit
        m = M()
        opt = sgd(m)
        for i in range(3):
            update(m(x).sum())
    """,
    "losses gathered by a hook": """
        acts = []
        hook = net[0].register_forward_hook
        hook(lambda m, i, o: acts.append(o.mean()))  # culprit: second-backward accumulated-loss
        for i in range(3):
            update(F.mse_loss(net(x), y) + sum(acts))
    """,
    "a total in a default argument, which the loop borrows": """
        def add(loss, sums={"fit": 0}):
            sums["fit"] = sums["fit"] + loss  # culprit: second-backward accumulated-loss
            return sums
        for _ in range(3):
            parts = add(net(x).square().mean())
            update(parts["fit"] * 2)
    """,
    "targets in a list that the loop goes through": """
        Row = collections.namedtuple("Row", "soft")
        rows = [Row(other(x))]  # culprit: second-backward computed-once rows[0].soft
        for _ in range(2):
            for row in rows:
                update(F.mse_loss(net(x), row.soft))
    """,
    "a cached property that calls a helper": """
        def squash(h):
            return h.tanh()
        class Task:
            @functools.cached_property
            def goal(self):
                return squash(other(y))  # culprit: second-backward computed-once task.goal
        task = Task()
        for _ in range(2):
            update(F.mse_loss(net(x), task.goal))
    """,
    "a cache that is read under another name, and then extended": """
        past = types.SimpleNamespace(keys=[None])
        def extend(new):
            old = past.keys[0]
            past.keys[0] = new if old is None else torch.cat([old, new])
            return past.keys[0]
        for _ in range(2):
            keys = extend(net(x))  # culprit: second-backward carried-state past.keys[0]
            update(keys.square().sum())
    """,
    "two losses that are both made before the first backward": """
        def size(loss):
            return torch.autograd.grad(loss, net[0].weight)[0].norm()
        shared = net(x)  # culprit: second-backward shared-graph shared
        first, second = shared.abs().mean(), other(shared).mean()
        size(first)
        size(second)
    """,
    "a tensor made after one epoch, for all steps of the next": """
        bias = 0
        for epoch in range(2):
            for _ in range(3):
                update((net(x) + bias).sum())
            bias = other(y)  # culprit: second-backward computed-once bias
    """,
    "a total that is reset just before backward": """
        net.cost = 0
        for step in range(4):
            out = net(x)
            net.cost += out.abs().mean()  # culprit: second-backward accumulated-loss net.cost
            loss = out.square().mean()
            if step == 2:
                loss, net.cost = loss + net.cost, 0
            update(loss)
    """,
    "state in a generator that only the loop refers to": """
        def days():
            state = x
            while True:
                state = net(state)  # culprit: second-backward carried-state state
                yield state.square().sum()
        for loss in days():
            update(loss)
    """,
    "the rows of a result, stored one by one": """
        slots = list(x)
        for _ in range(2):
            grown = net(torch.stack(slots))
            update(grown.sum())
            for i, row in enumerate(grown):
                slots[i] = row  # culprit: second-backward carried-state
    """,
    "state on a class": """
        class Cache:
            prev = None
        for i in range(3):
            out = net(x)
            loss = out.sum() if Cache.prev is None else (out - Cache.prev).square().sum()
            Cache.prev = out  # culprit: second-backward carried-state
            update(loss)
    """,
    "views of a weight, made once": """
        a, b = net[0].weight.chunk(2)  # culprit: view-inplace computed-once
        for i in range(2):
            l = (x @ a.T).sum()
            opt.zero_grad()
            l.backward()
            opt.step()  # culprit
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_names_the_line_the_cause_and_the_holder(expect, name):
    expect(PROGRAMS[name])


def test_says_where_the_tensor_was_saved_and_freed(expect):
    finding = expect("""
        a = torch.ones(3, requires_grad=True)
        b = a.exp()
        first, second = b.sum(), b.mean()
        first.backward()  # culprit: second-backward shared-graph
        second.backward()
    """)
    events = {what: line.source for what, line in finding.events}
    assert events["saved"] == "b = a.exp()"
    assert events["freed"].startswith("first.backward()")
    assert finding.picture.freed >= 1


def test_the_picture_leaves_out_what_the_failed_backward_freed(expect):
    finding = expect("""
        scale = torch.ones(4, requires_grad=True).exp()  # culprit: second-backward computed-once
        for _ in range(2):
            update(net(x * scale).square().sum())
    """)
    assert finding.picture.freed == 1
