"""Lesson 2's search for an old graph, for the later lessons, and a crop of torchviz's picture."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

from graphviz import Digraph
from torch import Tensor
from torch.autograd.graph import Node
from torchviz import make_dot

from autograd_diagnosis.graph.snapshot import walk

_EDGE = re.compile(r"\s*(\d+) -> (\d+)")
_NODE = re.compile(r"\s*(\d+) \[")
_WEIGHT, _OUTPUT = "fillcolor=lightblue", "fillcolor=darkolivegreen1"


def shared_nodes(first: Tensor, second: Tensor) -> set[Node]:
    """The nodes in both tensors' graphs, but for the weights' own."""
    one, other = (set(walk(filter(None, [loss.grad_fn]))) for loss in (first, second))
    return {node for node in one & other if not hasattr(node, "variable")}


def make_marked_dot(first: Tensor, second: Tensor, params: Mapping[str, Tensor]) -> Digraph:
    """torchviz's picture of two steps' losses, with their shared nodes coloured."""
    dot = make_dot((first, second), params={"loss 1": first, "loss 2": second, **params})
    for node in shared_nodes(first, second):
        dot.node(str(id(node)), fillcolor="plum", xlabel="shared")
    return dot


def crop(dot: Digraph, near: Iterable[Node | Tensor], rows: int = 9) -> Digraph:
    """The part of a torchviz picture around whichever of `near` is closest to its last output.

    It shows the shortest way there from a weight, and on to each output, with the weights that
    enter on the way. A dashed arrow stands for what lies beyond `rows` nodes.
    """
    below: dict[str, list[str]] = defaultdict(list)
    above: dict[str, list[str]] = defaultdict(list)
    for edge in filter(None, map(_EDGE.match, dot.body)):
        below[edge[1]].append(edge[2])
        above[edge[2]].append(edge[1])
    boxes = [(box[1], box.string) for box in map(_NODE.match, dot.body) if box]
    weights = [box for box, line in boxes if _WEIGHT in line]
    outputs = [box for box, line in boxes if _OUTPUT in line]

    path = _shortest_path(outputs[-1], {str(id(one)) for one in near}, above)
    if not path:
        raise ValueError("Nothing in `near` is in the graph of the picture's last output.")
    start = _shortest_path(path[-1], set(weights), above)[::-1] or path[-1:]
    kept, gaps = set(outputs), set()
    for output in outputs:
        if rest := _shortest_path(start[-1], {output}, below):
            path = [*start, *rest[1:]]
            shown = [
                place for place in range(len(path)) if 0 <= place - _skipped(start, rows) < rows
            ]
            shown = sorted({0, *shown, len(path) - 1})
            kept |= {path[place] for place in shown}
            gaps |= {(path[a], path[b]) for a, b in pairwise(shown) if b > a + 1}
    for box in list(kept):
        for holder in above[box]:
            # The weight and its AccumulateGrad. A bias would only widen the picture.
            weight = next((one for one in above[holder] if one in weights), None)
            if weight and not any("bias" in line for one, line in boxes if one == weight):
                kept |= {weight, holder}

    small = Digraph(node_attr=dot.node_attr, graph_attr={"forcelabels": "true"})
    for line in dot.body:
        if _boxes(line) <= kept:
            small.body.append(line)
    for gap in sorted(gaps, key=lambda gap: outputs.index(gap[1]) if gap[1] in outputs else -1):
        small.edge(*gap, label=" more nodes", style="dashed", fontname="monospace", fontsize="9")
    return small


def crop_to(dot: Digraph, node: Node) -> Digraph:
    """`crop` of a view's torchviz picture, plus its base and the tensors that `node` saved."""
    small = crop(dot, near=[node])
    # Another node's line to a weight that it saved would draw a loop.
    lines = [line for line in dot.body if "dir=none" not in line or str(id(node)) in _boxes(line)]
    extra = [line for line in lines if "dir=none" in line or "darkolivegreen3" in line]
    kept = {box for line in small.body + extra for box in _boxes(line)}
    gaps = [line for line in small.body if "style=dashed" in line]
    small.body = [line for line in lines if _boxes(line) <= kept] + gaps
    return small


def _boxes(line: str) -> set[str]:
    """The one box that a line of DOT defines, or the two that it joins."""
    return set(re.findall(r"\d+", line.partition("[")[0]))


def _skipped(start: list[str], rows: int) -> int:
    """How many nodes above the point of interest don't fit, if a third of the rows go below it."""
    return max(0, len(start) - (rows - rows // 3))


def _shortest_path(start: str, ends: set[str], arrows: Mapping[str, list[str]]) -> list[str]:
    paths, seen = [[start]], {start}
    for path in paths:
        if path[-1] in ends:
            return path
        paths += [[*path, box] for box in arrows[path[-1]] if box not in seen]
        seen.update(arrows[path[-1]])
    return []
