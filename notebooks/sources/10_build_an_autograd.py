# %% [markdown]
# # 10. Build an autograd
#
# In [lesson 1](01_what_backward_needs.ipynb) you watched autograd at work. Here you write one: about
# 100 lines on top of NumPy, in nine small pieces, each checked against PyTorch. The first four compute
# gradients. The other five add what PyTorch's two famous errors come from: freeing and version
# counters. Then your engine raises both errors on lesson 1's programs, and you take its version check
# out, to see what it was for.
#
# You need only lesson 1. Allow 99 minutes. You can skip any piece: the lesson uses its own version
# until yours passes its check.

# %%
from collections import Counter

import numpy as np
import torch

# %%
from autograd_clinic.teaching import check, flip_through, set_up, show
from autograd_clinic.teaching import table, yours_or_ours
from autograd_clinic.teaching.engines import describe, random_program
from autograd_clinic.teaching.engines import result_of, same_result
from autograd_clinic.teaching.plots.engine import draw_nodes, watch_backward

set_up()

# %% [markdown]
# ## Nodes and the chain rule
#
# Every operation has a **backward function**. It receives `grad`, the gradient of the loss with
# respect to the operation's *output*, and the arrays that were saved for it. It returns a list with
# the gradient for each *input*. By the chain rule, that is `grad` times the local derivative.


# %%
def sin_backward(grad, x):
    return [grad * np.cos(x)]


def add_backward(grad):
    return [grad, grad]  # both local derivatives are 1


print(sin_backward(grad=10.0, x=0.0)[0], "is 10 * cos(0)")

# %% [markdown]
# ### Piece 1: the backward of a product (3 minutes)
#
# Write the backward function of `a * b`, for arrays and for plain numbers. Don't write into its
# arguments. Replace the `...`, run the cell, and run the check below it.


# %% tags=["exercise"]
def my_mul_backward(grad, a, b):
    """Returns [the gradient of a, the gradient of b]. All are arrays of one shape."""
    ...


# %%
check("10.1")


# %% tags=["driver"]
def cases():
    yield [np.array(value) for value in (10.0, 2.0, 3.0)]
    yield [10.0, 2.0, 3.0]
    rng = np.random.default_rng(0)
    for shape in [(), (2,), (2, 3)]:
        for _ in range(6):
            yield [np.array(rng.integers(-3, 4, shape), dtype=float) for _ in range(3)]
    yield [np.array(value) for value in ([1.0, -2.0], [0.0, 0.25], [-1.5, 0.0])]


def comparisons():
    for arrays in cases():
        values = [np.array(array).tolist() for array in arrays]
        grad, a, b = (torch.tensor(value, requires_grad=True) for value in values)
        expected = torch.autograd.grad(a * b, [a, b], grad)
        got = my_mul_backward(*arrays)
        is_pair = isinstance(got, list | tuple) and len(got) == 2
        assert is_pair, "Return a list of two gradients: that of `a`, and that of `b`."
        is_numpy = all(isinstance(one, np.ndarray | np.number | float) for one in got)
        assert is_numpy, (
            "Each of the two gradients should be a NumPy array or a number."
        )
        given = "For grad = {}, a = {} and b = {}".format(*values)
        yield f"{given}, the gradient of `a`", got[0], expected[0]
        yield f"{given}, the gradient of `b`", got[1], expected[1]
        unchanged = all(map(np.array_equal, arrays, values))
        assert unchanged, (
            "Don't write into the arguments: other nodes may still need them."
        )


# %% [markdown] tags=["hint"]
# If `a` grows by 1, by how much does `a * b` grow? That is the local derivative for `a`.

# %% [markdown] tags=["hint"]
# Multiply each of the two local derivatives by `grad`, as `sin_backward` does.

# %% [markdown] tags=["solution"]
# ```python
# def my_mul_backward(grad, a, b):
#     return [grad * b, grad * a]
# ```
# Each factor's local derivative is the *other* factor. That is why a product saves its inputs.

# %% [markdown] tags=["also-right"]
# ```diff
# -    return [grad * b, grad * a]
# +    return np.multiply(b, grad), np.multiply(a, grad)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    return [grad * b, grad * a]
# +    return [b, a]
# ```
# Those are the local derivatives. The chain rule multiplies them by `grad`.

# %% [markdown] tags=["tempting"]
# ```diff
# -    return [grad * b, grad * a]
# +    return [grad * a, grad * b]
# ```
# The two are swapped: if `a` grows by 1, the product grows by `b`.

# %% [markdown]
# After each piece, `yours_or_ours` puts it into the engine. We try this one on the end of lesson
# 1's backward pass: a gradient of 10 arrives at `w * x`, where `w` is 2 and `x` is 3.

# %%
mul_backward = yours_or_ours("10.1")
print("the gradient of w is", mul_backward(10.0, 2.0, 3.0)[0])

# %% [markdown]
# ## Recording the graph
#
# A **node** holds a backward function, the tensors saved for it, and the nodes that made its inputs.
# An input that needs no gradient has `None` in that list. Those links are the whole computation
# graph. (The lines about versions can wait until piece 7.)


# %%
class VersionCounter:
    version = 0


class SavedTensor:
    def __init__(self, tensor):
        self.data = tensor.data  # the same array, not a copy
        self.counter = tensor.counter
        self.version = tensor.counter.version


class Node:
    def __init__(self, name, backward, inputs, saved):
        self.name, self.backward = name, backward
        self.inputs = [tensor.node for tensor in inputs]
        self.saved = [SavedTensor(tensor) for tensor in saved]

    def run(self, grad):
        return self.backward(grad, *[saved.data for saved in self.saved])


# %% [markdown]
# A **tensor** is an array, plus the node that receives its gradient. For a result, that node is what
# PyTorch calls `grad_fn`. For a leaf it is `AccumulateGrad`, which adds the gradient to `.grad`.


# %%
class Tensor:
    def __init__(self, data, requires_grad=False):
        self.data = np.asarray(data, dtype=float)  # doesn't copy an array of floats
        self.counter = VersionCounter()
        self.grad = self.node = None
        if requires_grad:
            self.node = Node("AccumulateGrad", self.accumulate, inputs=[], saved=[])

    def accumulate(self, grad):
        self.grad = Tensor(grad + (self.grad.data if self.grad else 0))
        return []

    def operand(self, other):  # lets us write x + 1
        if not isinstance(other, Tensor):
            return Tensor(np.full_like(self.data, other))
        if other.data.shape != self.data.shape:
            raise ValueError("The shapes must be equal: we have no broadcasting.")
        return other

    # fmt: off
    # PyTorch's spelling for the functions that we write below.
    def __add__(self, other): return add(self, self.operand(other))
    def __mul__(self, other): return mul(self, self.operand(other))
    def sin(self): return sin(self)
    def exp(self): return exp(self)
    def sum(self): return total(self)
    def add_(self, other): return add_(self, self.operand(other))
    def __iadd__(self, other): return self.add_(other)
    def detach(self): return detach(self)
    def backward(self, retain_graph=False): backward(self, retain_graph)
    # fmt: on


# %% [markdown]
# An operation computes its result with NumPy. Then `record` gives that result a node, if any of the
# inputs needs a gradient. Each operation decides for itself what to save.


# %%
def record(result, name, backward, inputs, saved):
    if any(tensor.node for tensor in inputs):
        result.node = Node(name, backward, inputs, saved)
    return result


def add(a, b):
    return record(Tensor(a.data + b.data), "Add", add_backward, [a, b], saved=[])


def mul(a, b):
    return record(Tensor(a.data * b.data), "Mul", mul_backward, [a, b], saved=[a, b])


def sin(x):
    return record(Tensor(np.sin(x.data)), "Sin", sin_backward, [x], saved=[x])


def total(x):
    shape = x.data.shape
    result = Tensor(x.data.sum())
    return record(result, "Sum", lambda grad: [np.full(shape, grad)], [x], saved=[])


# %% [markdown]
# ### Piece 2: what to save (6 minutes)
#
# Write `exp`, with `sin` as your model. Save as little as you can, and don't compute `np.exp` a second
# time in backward.


# %% tags=["exercise"]
def my_exp_backward(grad, saved):
    """Returns [the gradient of x]. `saved` is the array that my_exp chose to save."""
    ...


def my_exp(x):
    """Returns a Tensor with the values np.exp(x.data), and records its node."""
    ...


# %%
check("10.2")


# %% tags=["driver"]
from autograd_clinic.teaching.checking import pieces


def guarded(x):
    values = np.exp(x.data)
    y = my_exp(x)
    assert isinstance(y, Tensor) and y is not x, (
        "`my_exp` should return a new `Tensor`, as `sin` does."
    )
    assert same_result(y.data, values), (
        f"`exp` should give `{describe(values)}`. Yours gives `{describe(y.data)}`."
    )
    if not x.node:
        assert not y.node, (
            "`exp` should record no node, since its input needs no gradient."
        )
        return y
    assert y.node, "the result of `exp` has no node. Pass it to `record`."
    assert y.node.inputs == [x.node], "the `inputs` of your node should be `[x]`."
    assert len(y.node.saved) == 1, (
        f"your node saves {len(y.node.saved)} tensors. Save exactly one, as PyTorch does."
    )
    (saved,) = y.node.saved
    assert same_result(saved.data, values), (
        f"your node saves `{describe(saved.data)}`, where PyTorch's saves `{describe(values)}`."
    )
    assert saved.data is y.data and saved.counter is y.counter, (
        "your node saves a second tensor. Save the very one that you return."
    )
    assert callable(y.node.backward), (
        "your node needs the backward function itself. Don't call it yet."
    )
    # The second time with other numbers, which shows whether backward reads what was saved.
    for numbers in (values, values + 1):
        grad, array = np.full_like(values, 10.0), np.array(numbers)
        got = y.node.backward(grad, array)
        assert np.all(grad == 10) and np.all(array == numbers), (
            "your backward writes into its arguments, which others may still need."
        )
        is_list = isinstance(got, list | tuple) and len(got) == 1
        assert is_list and isinstance(got[0], np.ndarray | np.number | float), (
            "your backward should return a list with one NumPy array in it."
        )
        assert same_result(got[0], 10 * numbers), (
            f"your backward should turn grad = {describe(grad)} and saved = {describe(array)} "
            f"into `{describe(10 * numbers)}`. Yours gives `{describe(got[0])}`."
        )
    return y


def comparisons():
    flaw = pieces.flaw_of_piece(2, guarded, globals(), pieces.RETAINING)
    assert not flaw, flaw


# %% [markdown] tags=["hint"]
# What is the derivative of `exp`? The forward pass has just computed it.

# %% [markdown] tags=["hint"]
# Give the result a name first, so that you can pass it to `record` twice: as the result, and in
# `saved`.

# %% [markdown] tags=["solution"]
# ```python
# def my_exp_backward(grad, saved):
#     return [grad * saved]
#
#
# def my_exp(x):
#     result = Tensor(np.exp(x.data))
#     return record(result, "Exp", my_exp_backward, [x], saved=[result])
# ```
# The derivative of `exp` is its own output, so that is what it saves, in PyTorch too.

# %% [markdown] tags=["also-right"]
# ```python
# def my_exp(x):
#     y = Tensor(np.e**x.data)
#     if x.node:
#         y.node = Node("exp", lambda grad, y: (y * grad,), [x], [y])
#     return y
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    return [grad * saved]
# +    return [grad * np.exp(saved)]
# @@
# -    return record(result, "Exp", my_exp_backward, [x], saved=[result])
# +    return record(result, "Exp", my_exp_backward, [x], saved=[x])
# ```
# You saved the input, so backward has to compute `exp` again. Which tensor already holds the
# derivative?

# %% [markdown] tags=["tempting"]
# ```diff
# -    return [grad * saved]
# +    return [saved]
# ```
# That is the local derivative. The chain rule multiplies it by `grad`.

# %% [markdown]
# The forward pass now records a graph. Here is the one that we will go back through. It computes
# `y * y + y`, where `y = w * 3`. Each box is a node, with the tensor that it made. The arrows point to
# the node's inputs, which is the way that gradients will go.

# %%
exp = yours_or_ours("10.2")


def example():
    w = Tensor(2.0, requires_grad=True)
    y = w * 3
    square = y * y
    return {"w": w, "y": y, "square": square, "loss": square + y}


show(draw_nodes(example()), alt="Four nodes. Three arrows lead to the node of y.")

# %% [markdown]
# ## The backward pass
#
# `y` is used three times: twice in the square, and once in the sum. So three gradients will arrive at
# its node, and the node should run only once, when all of them are there.
#
# ### Piece 3: topological order (10 minutes)
#
# We need a list of the nodes in which each one comes **before all of its inputs**. That is called a
# **topological order**. It starts with the root, which is the loss's node.


# %% tags=["exercise"]
def my_topological_order(root):
    """Returns a list of every node behind root, each once and before its inputs.

    node.inputs is a list of nodes. Skip the entries that are None.
    """
    ...


# %%
check("10.3")


# %% tags=["driver"]
from autograd_clinic.teaching.checking import pieces


def guarded(root):
    nodes = pieces.nodes_behind(root)
    before = list(map(pieces.state_of, nodes))
    order = my_topological_order(root)
    assert isinstance(order, list), (
        f"your function should return a list. It returns a `{type(order).__name__}`."
    )
    assert None not in order, (
        "your list has a `None`. Leave it out: that input needs no gradient."
    )
    assert all(isinstance(node, Node) for node in order), (
        "your list should hold the nodes themselves, and nothing else."
    )
    assert list(map(pieces.state_of, nodes)) == before, (
        "your function changes the nodes. Leave the graph as it is."
    )
    assert set(order) <= set(nodes), (
        "your list has nodes of another graph. Start afresh in each call."
    )
    yours = f"your order is {[node.name for node in order]}."
    for node in nodes:
        assert node in order, f"{yours} One {node.name} node is missing."
        assert order.count(node) == 1, (
            f"{yours} It has the same {node.name} node more than once."
        )
    for place, node in enumerate(order):
        for earlier in filter(None, node.inputs):
            assert earlier not in order[:place], (
                f"{yours} {earlier.name} would run before {node.name} has sent it a gradient."
            )
    return order


def comparisons():
    flaw = pieces.flaw_of_piece(3, guarded, globals(), pieces.RETAINING)
    assert not flaw, flaw


# %% [markdown] tags=["hint"]
# The opposite order is easier: each node *after* all of its inputs. Build that list, and reverse it.

# %% [markdown] tags=["hint"]
# Write a recursive `visit(node)`. It returns at once for `None`, and for a node that it has seen.
# Otherwise it visits the node's inputs, and only then appends the node.

# %% [markdown] tags=["solution"]
# ```python
# def my_topological_order(root):
#     order, seen = [], set()
#
#     def visit(node):
#         if node is not None and node not in seen:
#             seen.add(node)
#             for earlier in node.inputs:
#                 visit(earlier)
#             order.append(node)
#
#     visit(root)
#     return order[::-1]
# ```
# This is a depth-first search. A node is appended only after everything behind it, so in the reversed
# list it comes before all of that.

# %% [markdown] tags=["also-right"]
# ```python
# def my_topological_order(root):
#     order, waiting = [], [root]
#     while waiting:
#         node = waiting.pop(0)
#         order = [other for other in order if other is not node] + [node]
#         waiting += [earlier for earlier in node.inputs if earlier]
#     return order
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    return order[::-1]
# +    return order
# ```
# That is the order of the forward pass. Backward needs it reversed.

# %% [markdown] tags=["tempting"]
# ```python
# def my_topological_order(root):
#     order = [root]
#     for node in order:
#         for earlier in node.inputs:
#             if earlier and earlier not in order:
#                 order.append(earlier)
#     return order
# ```
# You list a node when you first reach it. But a longer path may lead to the same node, and it has to
# wait for that one too.

# %% [markdown] tags=["tempting"]
# ```diff
# -        if node is not None and node not in seen:
# +        if node is not None:
# ```
# Several paths can lead to one node. Remember which nodes you have seen.

# %%
topological_order = yours_or_ours("10.3")
[node.name for node in topological_order(example()["loss"].node)]

# %% [markdown]
# ### Piece 4: accumulation (10 minutes)
#
# Now the heart of the engine. Go through the nodes in that order. Run each with its gradient, and
# hand the results to its inputs. Where several gradients arrive at one node, they **add up**.
#
# Call `run(node, grad)` in place of `node.run(grad)`. It returns the same list, and lets us add steps
# later without changing this function.


# %% tags=["exercise"]
def my_run_backward(root, run):
    """Calls run(node, grad) once for each node. The root's gradient is np.array(1.0).

    run returns a list with a gradient for each entry of node.inputs, even one that is None.
    """
    ...


# %%
check("10.4")


# %% tags=["driver"]
from autograd_clinic.teaching.checking import pieces


def guarded(root, run):
    nodes, ran = pieces.nodes_behind(root), []
    before = list(map(pieces.state_of, nodes))

    def watched(node, grad, /):
        assert node in nodes, (
            f"`run` should get a node of this graph. It gets a `{type(node).__name__}` that isn't one."
        )
        assert node not in ran, (
            f"you run the same {node.name} node twice. Run it once, with the sum of its gradients."
        )
        assert isinstance(grad, np.ndarray | np.number | float | int), (
            f"`run` should get a NumPy array as `grad`. It gets a `{type(grad).__name__}`."
        )
        ran.append(node)
        return run(node, grad)

    my_run_backward(root, watched)
    for node in nodes:
        assert node in ran, (
            f"you never call `run(node, grad)` for one {node.name} node."
        )
    assert list(map(pieces.state_of, nodes)) == before, (
        "your function changes the nodes. Leave the graph as it is."
    )


def comparisons():
    flaw = pieces.flaw_of_piece(4, guarded, globals(), pieces.RETAINING)
    assert not flaw, flaw


# %% [markdown] tags=["hint"]
# Keep a dict `grads`: for each node, the sum of what has arrived. Loop over
# `topological_order(root)`. `zip(node.inputs, run(node, grads[node]))` pairs each input
# with its gradient. The leaf's node fills `.grad` by itself when you run it.

# %% [markdown] tags=["hint"]
# `grads.get(earlier, 0)` is what has arrived so far. Add to it with `+`, and not with `+=`.

# %% [markdown] tags=["solution"]
# ```python
# def my_run_backward(root, run):
#     grads = {root: np.array(1.0)}
#     for node in topological_order(root):
#         for earlier, grad in zip(node.inputs, run(node, grads.pop(node))):
#             if earlier is not None:
#                 grads[earlier] = grads.get(earlier, 0) + grad
# ```
# Thanks to the order, a node's sum is complete when its turn comes. `pop` then lets go of it, which
# is why PyTorch, too, keeps a `.grad` only for leaves.

# %% [markdown] tags=["also-right"]
# ```python
# def my_run_backward(root, run):
#     arrived = {node: [] for node in topological_order(root)}
#     arrived[root].append(1.0)
#     for node, grads in arrived.items():
#         for place, grad in enumerate(run(node, sum(grads))):
#             if node.inputs[place]:
#                 arrived[node.inputs[place]].append(grad)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -                grads[earlier] = grads.get(earlier, 0) + grad
# +                grads[earlier] = grad
# ```
# A tensor that is used twice gets two gradients, and the second one has replaced the first. Add them.

# %% [markdown] tags=["tempting"]
# ```diff
# -            if earlier is not None:
# -                grads[earlier] = grads.get(earlier, 0) + grad
# +            if earlier in grads:
# +                grads[earlier] += grad
# +            elif earlier is not None:
# +                grads[earlier] = grad
# ```
# You have met an in-place fault of your own. `add_backward` hands the same array to both of its
# inputs, so `+=` on the gradient of one also changes the other's.

# %% [markdown]
# That is a working autograd. Move the slider to watch it run. See how the three gradients of `y` add
# up to 13, and compare the gradient of `w` with PyTorch's.

# %%
run_backward = yours_or_ours("10.4")

w = torch.tensor(2.0, requires_grad=True)
y = w * 3
(y * y + y).backward()
print("PyTorch's gradient of w:", w.grad.item())

flip_through(watch_backward(example(), run_backward, Node.run), label="step")

# %% [markdown]
# ## Freeing
#
# Our gradients are right, but the engine has a problem that shows on bigger tensors. We run 20 layers
# on 100,000 numbers, and count the memory that the nodes hold.


# %%
def deep_loss():
    hidden = Tensor(np.ones(100_000), requires_grad=True)
    for _ in range(20):
        hidden = (hidden + 1).sin()
    return hidden.sum()


def print_memory(when, loss):
    nodes = topological_order(loss.node)
    arrays = [saved.data for node in nodes for saved in node.saved]
    size = sum(array.nbytes for array in arrays if array is not None)
    print(f"{when:16}{size // 10**6:3} MB of saved tensors")


loss = deep_loss()
print_memory("after forward:", loss)
run_backward(loss.node, Node.run)
print_memory("after backward:", loss)

# %% [markdown]
# The gradient is done, but `loss` still holds every node, and each node holds its saved tensor. In a
# training loop, `loss` stays alive until the *next* forward pass has finished. So two steps' worth of
# saved tensors would be in memory at once.
#
# ### Piece 5: free a node (4 minutes)
#
# Make a node let go of its saved arrays, by setting the `data` of each saved tensor to `None`. Python
# releases an array as soon as nothing refers to it. Leave the rest of the node as it is.


# %% tags=["exercise"]
def my_free(node):
    """Lets go of the arrays that the node has saved."""
    ...


# %%
check("10.5")

# %% tags=["driver"]
from autograd_clinic.teaching.checking import pieces


def guarded(node):
    nodes = pieces.nodes_behind(node)
    others = [
        saved for other in nodes[1:] for saved in other.saved if saved.data is not None
    ]
    arrays = [saved.data for saved in node.saved]
    copies, before = [array.copy() for array in arrays], pieces.state_of(node)
    my_free(node)
    yours = f"after you free the {node.name} node,"
    assert all(map(np.array_equal, arrays, copies)), (
        f"{yours} an array that the program still uses has other numbers."
    )
    kept = getattr(node, "saved", None)
    assert (
        isinstance(kept, list)
        and len(kept) == len(arrays)
        and all(isinstance(one, SavedTensor) for one in kept)
    ), f"{yours} `node.saved` should be a list with the same `SavedTensor`s as before."
    assert all(getattr(one, "data", ...) is None for one in kept), (
        f"{yours} the `data` of each saved tensor should be `None`."
    )
    held = [value for one in (node, *kept) for value in vars(one).values()]
    held += [item for value in held if isinstance(value, list) for item in value]
    assert not any(isinstance(value, np.ndarray) for value in held), (
        f"{yours} it still holds an array, under another name."
    )
    assert pieces.state_of(node) == before, (
        f"{yours} more than its arrays has changed. Leave its inputs, its backward and the versions as they are."
    )
    assert all(saved.data is not None for saved in others), (
        f"{yours} a node behind it is freed too, before it has run."
    )


def comparisons():
    flaw = pieces.flaw_of_piece(
        5, guarded, globals(), pieces.FREEING + pieces.RETAINING
    )
    assert not flaw, flaw


# %% [markdown] tags=["hint"]
# `node.saved` is a list of `SavedTensor`s. It can have two entries, one, or none.

# %% [markdown] tags=["hint"]
# Don't change the array itself. The program may still be using it, as a weight for example.

# %% [markdown] tags=["solution"]
# ```python
# def my_free(node):
#     for saved in node.saved:
#         saved.data = None
# ```
# Only the node's reference goes. An array that your program still uses stays in memory, unchanged.

# %% [markdown] tags=["also-right"]
# ```diff
# -    for saved in node.saved:
# -        saved.data = None
# +    for place in range(len(node.saved)):
# +        node.saved[place].data = None
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    for saved in node.saved:
# -        saved.data = None
# +    node.saved = []
# ```
# That does release the memory. But a freed node now looks like one that never saved anything, and
# the next piece must tell them apart.

# %% [markdown] tags=["tempting"]
# ```diff
# -        saved.data = None
# +        saved.data[...] = 0
# ```
# Writing zeros releases nothing, and it destroys a tensor that the program shares with the node.

# %% [markdown]
# We free each node right after it has run.

# %%
free = yours_or_ours("10.5")


def run_and_free(node, grad):
    grads = node.run(grad)
    free(node)
    return grads


loss = deep_loss()
print_memory("after forward:", loss)
run_backward(loss.node, run_and_free)
print_memory("after backward:", loss)

# %% [markdown]
# That has a price. Here is a second backward pass through one graph. It is meant to fail.

# %% tags=["raises-exception"]
loss = Tensor(2.0, requires_grad=True).sin() * 3
run_backward(loss.node, run_and_free)
run_backward(loss.node, run_and_free)

# %% [markdown]
# The backward function got `None` where it expected an array. This crash *is* the second-backward
# error. PyTorch only gives it a better message.
#
# ### Piece 6: the first error (5 minutes)
#
# Write the check that runs before each node. Raise a `FreedError`, with a message that would have
# helped you, exactly when the node can't run any more.


# %%
class FreedError(RuntimeError):
    pass


# %% tags=["exercise"]
def my_check_not_freed(node):
    """Raises FreedError if the node needs a saved tensor that has been freed."""
    ...


# %%
check("10.6")


# %% tags=["driver"]
from autograd_clinic.teaching.checking import pieces


def guarded(node):
    is_freed = any(saved.data is None for saved in node.saved)
    try:
        my_check_not_freed(node)
    except RuntimeError as error:
        assert isinstance(error, FreedError), (
            f"your check raises `{type(error).__name__}`. Raise `FreedError`."
        )
        assert is_freed, (
            f"your check stops the {node.name} node, which has all that it needs to run."
        )
        assert str(error), "your `FreedError` has no message. Say what has happened."
        raise
    assert not is_freed, (
        f"a freed {node.name} node gets past your check. Raise `FreedError`."
    )


def comparisons():
    flaw = pieces.flaw_of_piece(
        6, guarded, globals(), pieces.FREEING + pieces.RETAINING
    )
    assert not flaw, flaw


# %% [markdown] tags=["hint"]
# What did `free` leave behind in `node.saved`?

# %% [markdown] tags=["hint"]
# A node that saved nothing can run any number of times, as in lesson 1's first exercise.

# %% [markdown] tags=["solution"]
# ```python
# def my_check_not_freed(node):
#     if any(saved.data is None for saved in node.saved):
#         raise FreedError(f"Backward reached {node.name} a second time. Its saved tensors are freed.")
# ```
# Nothing counts the calls of `backward()`. The error comes from one node that has lost what it needs.

# %% [markdown] tags=["also-right"]
# ```python
# def my_check_not_freed(node):
#     if node.saved and node.saved[0].data is None:
#         raise FreedError("freed")
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    if any(saved.data is None for saved in node.saved):
# +    if all(saved.data is None for saved in node.saved):
# ```
# Your check also stops a node that never saved anything. Such a node has lost nothing.

# %% [markdown] tags=["tempting"]
# ```python
# def my_check_not_freed(node):
#     if getattr(node, "has_run", False):
#         raise FreedError("This node has run before.")
#     node.has_run = True
# ```
# PyTorch lets a node run again if it saved nothing. Look at the saved tensors, and not at whether the
# node has run.

# %% [markdown]
# Watch the same backward pass as before, now with freeing. Which nodes could run a second time?

# %%
check_not_freed = yours_or_ours("10.6")
flip_through(watch_backward(example(), run_backward, run_and_free), label="step")

# %% [markdown]
# ## Version counters
#
# Freeing saves memory, and so does saving a tensor without copying it. But then the node and the
# program share one array, and the program can write into it.
#
# Comparing the numbers would need the very copy that we want to avoid. So PyTorch counts writes. Look
# back at [our classes](#Recording-the-graph): each tensor has a `counter`, and a `SavedTensor` keeps
# two things about it.
#
# | In a `SavedTensor` | What it is |
# |:--|:--|
# | `saved.version` | A plain number: the count at the moment of saving. It never changes. |
# | `saved.counter` | The tensor's own counter object. `saved.counter.version` is the count right now. |
#
# ### Piece 7: an in-place operation (7 minutes)
#
# Write the function behind `x += other`. It has three jobs: write the sum into the array that `x`
# already has, count that write, and record an "Add" node as `add` does, since the gradient must reach
# `other` too.


# %% tags=["exercise"]
def my_add_(x, other):
    """Adds the Tensor `other` to the Tensor x, in place, and returns x itself."""
    ...


# %%
check("10.7")


# %% tags=["driver"]
from autograd_clinic.teaching.checking import pieces


def guarded(x, other):
    array, counter, inputs = x.data, x.counter, [x.node, other.node]
    values, version = x.data + other.data, counter.version + 1
    untouched = other.data.tolist(), other.counter.version, other.node
    assert my_add_(x, other) is x, "your function should return `x` itself."
    assert same_result(x.data, values), (
        f"`x` should become `{describe(values)}`. Yours is `{describe(x.data)}`."
    )
    assert np.shares_memory(x.data, array), (
        "`x` no longer has the array that it had before."
    )
    assert x.counter is counter, (
        "`x` gets another counter. Keep the old one: saved tensors refer to it."
    )
    assert counter.version == version, (
        f"the version of `x` should become {version}. Yours is {counter.version}."
    )
    if other is not x:
        assert other.counter.version == untouched[1], (
            "the version of `other` changes, though nothing was written into it."
        )
        assert (other.data.tolist(), other.node) == untouched[::2], (
            "`other` changes. Leave it as it is."
        )
    if not any(inputs):
        assert not x.node, "`x` gets a node, though neither tensor needs a gradient."
        return x
    assert x.node and x.node not in inputs, (
        "`x` should get a new node, since one of the two tensors needs a gradient."
    )
    assert isinstance(x.node.name, str) and callable(x.node.backward), (
        "your node needs a name, and then the backward function itself."
    )
    assert not x.node.saved, (
        "your node saves tensors. The backward of a sum needs none, and PyTorch saves none."
    )
    assert set(x.node.inputs) - {None} == set(inputs) - {None}, (
        "the inputs of your node should be the old node of `x`, and the node of `other`."
    )
    return x


def comparisons():
    flaw = pieces.flaw_of_piece(7, guarded, globals(), pieces.WRITES + pieces.RETAINING)
    assert not flaw, flaw


# %% [markdown] tags=["hint"]
# On a NumPy array too, `+=` writes in place, while `a = a + b` makes a new array.

# %% [markdown] tags=["hint"]
# Call `record` as `add` does, with `x` as the result. It reads the old node of `x` for the inputs,
# before it gives `x` the new one.

# %% [markdown] tags=["solution"]
# ```python
# def my_add_(x, other):
#     x.data += other.data
#     x.counter.version += 1
#     return record(x, "Add", add_backward, [x, other], saved=[])
# ```
# The write itself is never refused. Whether it does harm depends on what backward will read later.

# %% [markdown] tags=["also-right"]
# ```python
# def my_add_(x, other):
#     result = add(x, other)
#     x.data[...], x.node = result.data, result.node
#     x.counter.version += 1
#     return x
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    x.data += other.data
# +    x.data = x.data + other.data
# ```
# That gives `x` a new array. An in-place operation writes into the old one.

# %% [markdown] tags=["tempting"]
# ```diff
# -    x.counter.version += 1
# ```
# Count the write in `x.counter.version`.

# %% [markdown] tags=["tempting"]
# ```diff
# -    return record(x, "Add", add_backward, [x, other], saved=[])
# +    return x
# ```
# The addition has no node, so no gradient reaches `other`.

# %% [markdown]
# `sin` saves `y`, and then we write into `y`. Move the slider, and watch what the Sin node holds.

# %%
add_ = yours_or_ours("10.7")

w = Tensor(2.0, requires_grad=True)
y = w + 3
loss = y.sin()
before = draw_nodes({"w": w, "y": y, "loss": loss}, versions=True)
y += 1
after = draw_nodes({"w": w, "y": y, "loss": loss}, versions=True)
flip_through({"Before `y += 1`": before, "After `y += 1`": after})

# %% [markdown]
# The Sin node's 5 has become a 6, although nobody touched the node. Note also that `y` now belongs to a
# new Add node. That is why PyTorch's message says "output 0 of Add": for a saved input, it names the
# tensor's *present* node, which is the write.
#
# ### Piece 8: the second error (5 minutes)
#
# Write the second check that runs before each node. Put both versions into your message, as PyTorch
# does.


# %%
class OverwrittenError(RuntimeError):
    pass


# %% tags=["exercise"]
def my_check_versions(node):
    """Raises OverwrittenError if one of the node's tensors was written to after saving."""
    ...


# %%
check("10.8")


# %% tags=["driver"]
import re

from autograd_clinic.teaching.checking import pieces


def guarded(node):
    before = pieces.state_of(node)
    versions = [(saved.version, saved.counter.version) for saved in node.saved]
    changed = [(then, now) for then, now in versions if then != now]
    try:
        my_check_versions(node)
    except RuntimeError as error:
        assert isinstance(error, OverwrittenError), (
            f"your check raises `{type(error).__name__}`. Raise `OverwrittenError`."
        )
        assert changed, (
            f"your check stops the {node.name} node, though nothing that it saved was written to afterwards."
        )
        numbers = set(map(int, re.findall(r"\d+", str(error))))
        assert any(numbers >= set(pair) for pair in changed), (
            "your message should have both versions in it, {} and {}.".format(
                *changed[0]
            )
        )
        raise
    assert not changed, (
        f"the {node.name} node gets past your check, though a tensor that it saved was written to afterwards. Raise `OverwrittenError`."
    )
    assert pieces.state_of(node) == before, (
        "your check changes the node. It should only look."
    )


def comparisons():
    flaw = pieces.flaw_of_piece(
        8, guarded, globals(), pieces.WRITES * 2 + pieces.RETAINING
    )
    assert not flaw, flaw


# %% [markdown] tags=["hint"]
# The table above has the two numbers to compare. A node can have saved several tensors.

# %% [markdown] tags=["hint"]
# A write *before* the tensor was saved is harmless, so the version need not be 0.

# %% [markdown] tags=["solution"]
# ```python
# def my_check_versions(node):
#     for saved in node.saved:
#         if saved.counter.version != saved.version:
#             raise OverwrittenError(
#                 f"A tensor that {node.name} saved was modified in place: it is at "
#                 f"version {saved.counter.version}; expected version {saved.version}."
#             )
# ```
# The check knows which node saved the tensor, but not which line wrote into it. All that the write
# left behind is a count. That is why this error can be so hard to trace.

# %% [markdown] tags=["also-right"]
# ```python
# def my_check_versions(node):
#     versions = [(saved.version, saved.counter.version) for saved in node.saved]
#     if any(now > then for then, now in versions):
#         raise OverwrittenError(f"overwritten: {versions}")
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        if saved.counter.version != saved.version:
# +        if saved.counter.version != 0:
# ```
# That write came before the tensor was saved, so the node has the right numbers. Compare with the
# version at the moment of saving.

# %% [markdown] tags=["tempting"]
# ```diff
# -    for saved in node.saved:
# +    for saved in node.saved[:1]:
# ```
# A product saves two tensors. Check them all.

# %% [markdown]
# ### Piece 9: detach (5 minutes)
#
# `detach()` returns a new tensor with the same numbers and no node. It must not copy the array, and
# it must leave `x` as it is. Think about what else the two tensors have to share.


# %% tags=["exercise"]
def my_detach(x):
    """Returns a Tensor that shares the memory of x, but is not part of any graph."""
    ...


# %%
check("10.9")


# %% tags=["driver"]
from autograd_clinic.teaching.checking import pieces


def guarded(x):
    node, version = x.node, x.counter.version
    result = my_detach(x)
    assert isinstance(result, Tensor), (
        f"your function should return a `Tensor`. It returns a `{type(result).__name__}`."
    )
    assert x.node is node, (
        "`x` loses its node. Leave it alone, and return a new tensor."
    )
    assert result is not x, "your function returns `x` itself. Return a new tensor."
    assert result.node is None, "the new tensor should have no node."
    assert isinstance(result.counter, VersionCounter), (
        "the `counter` of the new tensor should be a `VersionCounter`."
    )
    assert x.counter.version == version, (
        "the version of `x` changes, though nothing was written into it."
    )
    return result


def comparisons():
    flaw = pieces.flaw_of_piece(
        9, guarded, globals(), pieces.DETACHES * 2 + pieces.WRITES
    )
    assert not flaw, flaw


# %% [markdown] tags=["hint"]
# `Tensor(x.data)` uses the same array, and has no node. What else does `Tensor.__init__` give it?

# %% [markdown] tags=["hint"]
# Suppose that a node has saved `x`, and someone writes into the detached tensor. How would your
# version check find out?

# %% [markdown] tags=["solution"]
# ```python
# def my_detach(x):
#     result = Tensor(x.data)
#     result.counter = x.counter
#     return result
# ```
# Tensors that share memory must share a counter. That is why the counter is an object, and not just a
# number in the tensor. PyTorch's views share it in the same way.

# %% [markdown] tags=["also-right"]
# ```python
# def my_detach(x):
#     result = Tensor(0.0)
#     result.data, result.counter = x.data[...], x.counter
#     return result
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    result.counter = x.counter
# ```
# You have built PyTorch's `.data`: the same memory with a counter of its own. A write through it goes
# unnoticed.

# %% [markdown] tags=["tempting"]
# ```diff
# -    result = Tensor(x.data)
# -    result.counter = x.counter
# +    result = Tensor(x.data.copy())
# ```
# That is a copy, like `x.detach().clone()`. `detach()` alone shares the memory.

# %% [markdown] tags=["tempting"]
# ```python
# def my_detach(x):
#     x.node = None
#     return x
# ```
# That is what PyTorch's `detach_()` does, with the underscore.

# %% [markdown]
# ## Your engine
#
# This cell collects all nine pieces, and says whose they are. If you go back and finish one, run it
# again.

# %%
mul_backward = yours_or_ours("10.1")
exp = yours_or_ours("10.2")
topological_order = yours_or_ours("10.3")
run_backward = yours_or_ours("10.4")
free = yours_or_ours("10.5")
check_not_freed = yours_or_ours("10.6")
add_ = yours_or_ours("10.7")
check_versions = yours_or_ours("10.8")
detach = yours_or_ours("10.9")

# %% [markdown]
# One function is left: `backward` itself. It checks each node, runs it, and frees it.
# `retain_graph=True` only skips the freeing, so it can't help against the second error.


# %%
def backward(loss, retain_graph=False):
    if loss.node is None or loss.data.shape != ():
        raise RuntimeError("Backward starts from a single number that has a node.")

    def run(node, grad):
        check_not_freed(node)
        check_versions(node)
        grads = node.run(grad)
        if not retain_graph:
            free(node)
        return grads

    run_backward(loss.node, run)


# %% [markdown]
# ### The first error, on both engines
#
# Here is lesson 1's loop with a holder. It takes the function that makes tensors, so it can run on
# either engine. First yours, then PyTorch. Both cells are meant to fail.


# %% tags=["raises-exception"]
def holder_loop(tensor):
    w = tensor([1.0, 2.0], requires_grad=True)
    state = tensor([1.0, 1.0])
    for step in (1, 2):
        state = state * w
        state.sum().backward()
        print(f"step {step} done")


holder_loop(Tensor)

# %% tags=["raises-exception"]
holder_loop(torch.tensor)

# %% [markdown]
# ### The second error, on both engines
#
# And here is lesson 1's write into the output of `exp`.


# %% tags=["raises-exception"]
def write_into_exp(tensor):
    w = tensor([1.0, 2.0], requires_grad=True)
    y = w.exp()
    y += 1
    y.sum().backward()


write_into_exp(Tensor)

# %% tags=["raises-exception"]
write_into_exp(torch.tensor)

# %% [markdown]
# ### With an optimizer
#
# An update is an in-place write that records no node, so we can write it with `detach()`. Here is
# lesson 1's last loop. We run it as it is, with `retain_graph=True`, and with the state detached.


# %%
def train(tensor, cure):
    w = tensor([1.0, 2.0], requires_grad=True)
    state = tensor([1.0, 1.0])
    for step in (1, 2):
        if cure == "detach":
            state = state.detach()
        state = state * w.sin()
        w.grad = None
        state.sum().backward(retain_graph=cure == "retain_graph")
        w.detach().add_(w.grad * -0.1)
    return w


rows = []
for cure in ["nothing", "retain_graph", "detach"]:
    yours, theirs = result_of(train, Tensor, cure), result_of(train, torch.tensor, cure)
    assert same_result(yours, theirs), (
        f"When we add {cure}, your engine gives {yours}, but PyTorch gives {theirs}."
    )
    rows.append([cure, describe(yours), describe(theirs)])

table(["what we add", "w on your engine", "w on PyTorch"], rows)

# %% [markdown]
# ### On random programs
#
# A few examples can agree by luck. So we generate 1,000 random programs, with in-place writes,
# `detach()` and repeated backward calls, and run each on both engines. The cell prints one of them.

# %%
endings = Counter()
for seed in range(1000):
    program = random_program(seed)
    yours, theirs = result_of(program, Tensor), result_of(program, torch.tensor)
    assert same_result(yours, theirs), (
        f"Your engine and PyTorch differ on\n{program.__doc__}"
    )
    endings[describe(yours) if isinstance(yours, str) else "the same gradient"] += 1

print(random_program(seed=1).__doc__)
table(["both engines end with", "programs"], endings.most_common())

# %% [markdown]
# ## Take the version check out
#
# The in-place error is a nuisance. Now that you own an engine, you can be rid of it.
#
# ### Exercise 10: remove the check (2 minutes)
#
# This is the core of your `backward`. Change it so that it never raises the in-place error, and leave
# the rest as it is.


# %% tags=["exercise"]
def my_unchecked_backward(loss):
    def run(node, grad):
        check_not_freed(node)
        check_versions(node)
        grads = node.run(grad)
        free(node)
        return grads

    run_backward(loss.node, run)


# %%
check("10.10")


# %% tags=["driver"]
from autograd_clinic.teaching.checking import pieces


def guarded(loss, retain_graph):
    try:
        my_unchecked_backward(loss)
    except OverwrittenError:
        raise AssertionError("your backward still raises the in-place error.") from None


def comparisons():
    flaw = pieces.flaw_of_piece(10, guarded, globals(), pieces.WRITES + pieces.FREEING)
    assert not flaw, flaw


# %% [markdown] tags=["hint"]
# Which of the two checks raises `OverwrittenError`?

# %% [markdown] tags=["hint"]
# Delete that one line.

# %% [markdown] tags=["solution"]
# ```diff
# -        check_versions(node)
# ```
# The writes are still counted, but nobody looks at the count.

# %% [markdown] tags=["also-right"]
# ```diff
# -        grads = node.run(grad)
# -        free(node)
# -        return grads
# +        return run_and_free(node, grad)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        check_not_freed(node)
# +        check_versions(node)
# ```
# You took out the check for freed tensors. It is the other one.

# %% [markdown] tags=["predict"]
# **Predict.** Take lesson 1's first example: `error = w * 3 - 1` is 5, the loss is its square, and the
# gradient of `w` is 30. Now we add `-10` to `error` in place, after the loss is computed. What does the
# engine do without its version check?
#
# - [ ] It gives 30, since the loss was computed before the write. :: The loss is still 25. But backward
#   doesn't read the loss. It reads the saved `error`.
# - [ ] It crashes, as it did for a freed tensor. :: The array is still there, with the right shape.
#   Nothing about it looks wrong.
# - [x] It gives -30. :: Backward finds -5 where the node saved 5, and computes 2 × (-5) × 3. An optimizer
#   would now move `w` the wrong way, with no sign of trouble.

# %%
unchecked_backward = yours_or_ours("10.10")


def loss_and_gradient(shift):
    w = Tensor(2.0, requires_grad=True)
    error = w * 3 + -1
    loss = error * error
    error += shift
    unchecked_backward(loss)
    return float(loss.data), float(w.grad.data)


rows = [[f"`error += {shift}`", *loss_and_gradient(shift)] for shift in (0, 1, -10)]
table(["the write", "loss", "gradient of w"], rows)

# %% [markdown]
# The first row adds 0, so its gradient is right. In training you watch only the loss. Would it have
# warned you in the other two rows? PyTorch has ways around its version check too, and
# [lesson 8](08_silent_faults.ipynb) measures what they do to a network.
#
# ## Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. Why does backward go through the nodes in topological order?**
#
# - [x] So that each node runs once, with the sum of all its gradients. :: It can then be freed at once,
#   because nothing more will arrive.
# - [ ] Because the chain rule's factors can't be swapped. :: Along one path the order is fixed anyway.
#   The trouble starts where several paths meet.
# - [ ] So that the leaves run first. :: A leaf's node runs after every node that uses the leaf.

# %% [markdown] tags=["quiz"]
# **2. A node has saved `y`. Then comes `y += 1`, and then `y += -1`. What does backward do?**
#
# - [ ] It runs, since the numbers are as they were. :: The check never looks at the numbers.
# - [x] It raises the in-place error. :: The version has gone up by 2. The check is cheap because it
#   only counts, and so it sometimes stops a harmless program.
# - [ ] Nothing: the first `+=` has already raised the error. :: A write doesn't know whether a backward
#   will come. The check runs when the node does.

# %% [markdown] tags=["quiz"]
# **3. Suppose that `SavedTensor` stored `tensor.data.copy()`. What would change?**
#
# - [ ] Freeing would no longer be needed. :: It would be needed even more: each node would have arrays
#   of its own.
# - [ ] The gradients of correct programs would change. :: The copy holds the same numbers.
# - [x] No version check would be needed, but the engine would use more time and memory. :: Every layer
#   would copy its weights and activations in every step. PyTorch counts writes to avoid that.

# %% [markdown]
# ## Remember
#
# - Backward runs the nodes in topological order. Each applies the chain rule, and gradients that meet
#   are added.
# - The second-backward error is the price of freeing saved tensors early.
# - The in-place error is the price of saving them without a copy. Without the version check, you
#   would get a wrong gradient and no warning.
#
# ## Going further
#
# PyTorch's engine has the same parts as yours, and a few more. Each of these is a good next step.
#
# | In PyTorch | In your engine |
# |:--|:--|
# | Under `no_grad()`, no node is recorded. | Add a flag that `record` looks at. |
# | A product saves a factor only if the *other* one needs a gradient. | `mul` saves both, so it raises the in-place error in some programs that PyTorch accepts. |
# | `w += 1` on a leaf that requires grad is refused. | It runs, and `w` is then no longer a leaf. |
# | Shapes broadcast. | Backward would have to sum the gradient over the broadcast dimensions. |
# | A graph can be thousands of nodes deep. | A recursive `visit` stops at Python's recursion limit. Count the arrows into each node, and run it when the last gradient has arrived. |
# | `create_graph=True` records the backward pass too. | Write the backward functions with `Tensor`s in place of arrays. |
#
# Andrej Karpathy's [micrograd](https://github.com/karpathy/micrograd) is a well-known engine of this
# size, on single numbers, with a small neural network library on top.
#
# If you came here from lesson 1, go on with [2. The hourglass that remembered](02_hourglass.ipynb).
