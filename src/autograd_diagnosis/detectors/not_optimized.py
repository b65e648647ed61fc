"""Weights that get gradients, and that no optimizer updates."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter

from autograd_diagnosis.analysis import holders, quotes, source
from autograd_diagnosis.analysis.holders import Holder
from autograd_diagnosis.analysis.weight_log import last_assignment, making_line
from autograd_diagnosis.analysis.weights import Optimizer, Weight, labels
from autograd_diagnosis.detectors.base import (
    Detector,
    Entry,
    RunEnded,
    finding,
    model_name,
    place_of,
)
from autograd_diagnosis.graph.internals import Message, leaf_of
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.report.text import listing
from autograd_diagnosis.trace.context import GraphContext, leaves
from autograd_diagnosis.trace.events import BackwardCall, ErrorRaised
from autograd_diagnosis.trace.operations import node_of, weights_of
from autograd_diagnosis.trace.sites import Site
from autograd_diagnosis.trace.user_code import Call

UNREGISTERED = Entry(
    Cause.NOT_OPTIMIZED,
    "{holder} is a plain {kind}, so `parameters()` leaves out {names}, and no optimizer updates "
    "that part.",
    "Make {it} an `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`, or for a single tensor "
    "an `nn.Parameter`.",
    "If that part is meant to stay fixed, call `requires_grad_(False)` on it.",
)
CONVERTED_PARAMETER = Entry(
    Cause.NOT_OPTIMIZED,
    "{holder} is computed from a Parameter, and is not one itself. So `parameters()` leaves it "
    "out, and it is never updated.",
    "Make `nn.Parameter(...)` the last thing that you do to {it}, as in "
    "`nn.Parameter(values.to(device))`.",
)
ADDED_LATE = Entry(
    Cause.NOT_OPTIMIZED,
    "The optimizer was built before this line, so it doesn't hold {names}, and never updates that "
    "part.",
    "Give it the new weights after this line, with `{optimizer}.add_param_group`.",
    "Or, if it has not taken a step yet, build `{optimizer}` after this line.",
)
MADE_ANEW = Entry(
    Cause.NOT_OPTIMIZED,
    "This line makes new weights in every forward pass. No optimizer holds them, so they never "
    "learn.",
    "Make {made} once, in `__init__`, before `{optimizer}` is built.",
)
_REBUILD = (
    "If {holder} is the model that you mean to train, build `{optimizer}` from it, after any copy "
    "or rebuild."
)
OTHER_MODEL = Entry(
    Cause.NOT_OPTIMIZED,
    "The loss goes through {holder}, but `{optimizer}` holds other weights, which get no gradient. "
    "So its steps change nothing.",
    _REBUILD,
)
STALE_MODEL = OTHER_MODEL.with_options(
    "`{optimizer}` has the newer model, `{newer}`. If that is the one to train, as after loading "
    "a checkpoint, compute the loss from it.",
    _REBUILD,
)
SAME_MODEL_TWICE = OTHER_MODEL.with_summary(
    "This optimizer holds the same weights as another one, and none holds {holder}."
)
NO_OPTIMIZER = (
    "No optimizer holds {names}, {how} at {place}, so that part gets gradients and never changes. "
    "That is right for a fixed backbone, though `requires_grad_(False)` would save the work."
)

_MOST_SEARCHES = 12


class Stray(NamedTuple):
    """A weight that gets gradients and no update, and the way to it."""

    tensor: Tensor
    holder: Holder


# A finding with its strays. It stands if none of them is trained by the end.
Verdict = tuple[Finding, set[Weight]]


class NotOptimizedDetector(Detector):
    """Unless a stray looks like an accident, it may be a fixed backbone."""

    def set_up(self) -> None:
        self._verdicts: list[Verdict] = []
        self._in_no_optimizer: list[Weight] = []
        self._searched: set[object] = set()
        self._makings: dict[Site, set[Weight]] = {}

    def on_backward_ended(self, call: BackwardCall) -> None:
        if call.needed is None or self.gradients.latest is None:
            return
        context, reached = call.context, self.gradients.latest.weights
        stepped = [o for o in self.log.optimizers if o.steps and o.alive()]
        records = ((tensor, self.log.of(tensor)) for tensor in context.weights)
        strays = [tensor for tensor, weight in records if weight in reached and _is_stray(weight)]
        if not strays or not (stepped or any(weight.updated for weight in reached)):
            return
        for weight in map(self.log.of, strays):
            if weight.is_parameter and weight.made.site:
                made_here = self._makings.setdefault(weight.made.site, set())
                if len(made_here) < 256:
                    made_here.add(weight)
        idle = [o for o in stepped if o.idle_steps >= 2 and reached.isdisjoint(o.weights)]
        parameters = frozenset(id(weight) for weight in strays if isinstance(weight, Parameter))
        key = parameters, len(stepped), len(idle)
        if key in self._searched or len(self._searched) >= _MOST_SEARCHES:
            return
        self._searched.add(key)
        named = [Stray(w, holder) for w in strays if (holder := holders.holder_of(context, w))]
        named.sort(key=lambda stray: stray.holder.name)
        weights = [stray for stray in named if isinstance(stray.tensor, Parameter)]
        self._verdicts += self._unregistered(context, named)
        self._verdicts += self._converted(context, strays)
        self._verdicts += self._added_late(context, weights, stepped)
        if weights and stepped:
            self._verdicts += self._other_model(context, weights, stepped, idle)
            self._in_no_optimizer = [self.log.of(weight) for weight, _ in weights]

    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message is not Message.NO_PARAMETERS:
            return None
        context, held = event.context, holders.search(event.context)
        weights = [Stray(h.value, h) for h in held if h.node is None and h.value.requires_grad]
        for found, _ in self._unregistered(context, weights, Symptom.NO_PARAMETERS):
            return found
        for holder in held:
            if holder.node and _owner(holder) is not None:
                line = context.line_of(holder.node)
                return finding(CONVERTED_PARAMETER, Symptom.NO_PARAMETERS, line, holder=holder.name)
        return None

    def conclude(self, end: RunEnded) -> Iterator[Finding | str]:
        remade = [site for site, weights in self._makings.items() if _are_thrown_away(weights)]
        standing = [(found, some) for found, some in self._verdicts if all(map(_is_stray, some))]
        if remade:
            line = making_line(remade[0])
            made = quotes.target(line) or "the layer or the Parameter"
            optimizer = self.log.optimizer_variable() or "optimizer"
            yield finding(MADE_ANEW, Symptom.SILENT, line, made=made, optimizer=optimizer)
        elif standing:
            yield standing[0][0]
        explained = {weight for _, some in standing for weight in some}
        strays = [w for w in self._in_no_optimizer if _is_stray(w) and w not in explained]
        if strays := [weight for weight in strays if weight.made.site not in remade]:
            site, _ = strays[0].switched or strays[0].made[:2]
            how = "unfrozen" if strays[0].switched else "made"
            place = place_of(site.line if site else None)
            yield NO_OPTIMIZER.format(names=listing(labels(strays)), how=how, place=place)

    def _unregistered(
        self, context: GraphContext, strays: list[Stray], symptom: Symptom = Symptom.SILENT
    ) -> Iterator[Verdict]:
        """Weights that a module keeps in a plain list or dict, or as a plain tensor."""
        groups: dict[tuple[str, ...], list[Stray]] = {}
        for stray in strays:
            weight, holder = stray
            depth, site = _unregistered_depth(holder), self.log.made(weight).site
            in_init = site and any(call.function == "__init__" for call in site.stack)
            if depth and depth < len(holder.path):
                # A list of one model that was made elsewhere is meant to hide it.
                if in_init or site is None or holders.length_of(holder.objects[depth - 1]) != 1:
                    groups.setdefault(holder.path[:depth], []).append(stray)
            elif depth and in_init and not self.log.of(weight).gradient_read:
                groups.setdefault(holder.path, []).append(stray)
        for path, group in groups.items():
            container = group[0].holder.up_to(len(path))
            line = self.log.line_that_made(context, group[0].tensor, container)
            kind = type(container.value).__name__.lower()
            yield self._verdict(UNREGISTERED, line, container, group, symptom, kind=kind)

    def _converted(self, context: GraphContext, strays: list[Tensor]) -> Iterator[Verdict]:
        """As after `self.w = nn.Parameter(...).to(device)`: only the graph still holds the leaf."""
        unheld = {id(weight) for weight in strays if not holders.holder_of(context, weight)}
        for end in (node for node in context.consumers if id(leaf_of(node)) in unheld):
            node = end
            while len(context.consumers[node]) == 1:
                node = context.consumers[node][0]
                origin = context.origins.get(node)
                if origin is None or origin.step is context.history.step:
                    break
                holder = next((h for h in holders.search(context) if h.node == node), None)
                if holder and _owner(holder) is not None:
                    stored = source.storing_call(origin.site.stack, holder.last_names, True)
                    line = stored or origin.site.line
                    found = finding(CONVERTED_PARAMETER, Symptom.SILENT, line, holder=holder.name)
                    yield found, set(map(self.log.of, leaves([end])))
                    break

    def _added_late(
        self, context: GraphContext, strays: list[Stray], optimizers: list[Optimizer]
    ) -> Iterator[Verdict]:
        """Weights that joined a model, or were unfrozen, after its optimizer was built."""
        for optimizer in optimizers:
            models, has_orphans = set(), False
            for held in weights_of(optimizer.alive()):
                place = holders.holder_of(context, held)
                if place and not holders.is_in_optimizer(place):
                    models.add(id(_owner(place)))
                else:  # Weights that only the optimizer still has are those that were replaced.
                    has_orphans |= held.grad is None
            late: list[tuple[Stray, Site | None]] = []
            for stray in strays:
                record, made = self.log.of(stray.tensor), self.log.made(stray.tensor)
                site, moment = max(made[:2], record.switched or (None, 0), key=lambda one: one[1])
                is_later = 0 < (optimizer.made or optimizer.first_stepped) < moment
                is_in_model = id(_owner(stray.holder)) in models
                is_unfrozen = is_later and record.switched and not record.gradient_read
                if is_unfrozen or (is_in_model and (is_later or has_orphans)):
                    late.append((stray, site if is_later else None))
            for (weight, holder), site in late[:1]:
                layer = holder.up_to(len(holder.path) - 1) if len(holder.path) > 2 else holder
                line = self.log.line_that_made(context, weight, layer)
                made_at = self.log.made(weight).site
                yield self._verdict(
                    ADDED_LATE,
                    site.line if site and site is not made_at else line,
                    layer,
                    [stray for stray, _ in late],
                    events={Label.OPTIMIZER: optimizer.line},
                    certain=bool(site or made_at),
                    optimizer=optimizer.in_code,
                )

    def _other_model(
        self,
        context: GraphContext,
        strays: list[Stray],
        stepped: list[Optimizer],
        idle: list[Optimizer],
    ) -> Iterator[Verdict]:
        shapes = Counter(weight.shape for weight, _ in strays)
        model = holders.model_of(strays[0].holder)
        # An attribute says more than the argument of whichever function is running.
        same = (holder for holder in holders.search(context, Module) if holder.value is model.value)
        model = next((holder for holder in same if holder.is_attribute), model)
        for optimizer in idle:
            held = [weight for weight in weights_of(optimizer.alive()) if weight.requires_grad]
            is_twin = not Counter(weight.shape for weight in held) - shapes
            is_alone = len(idle) == len(stepped) and not any(map(self.flow.is_behind_a_cut, held))
            if held and (is_twin or is_alone):
                # One from before the watch is found by its variable.
                words = set(re.findall(r"[^\W\d]\w*", optimizer.variable.rpartition(".")[2]))
                line = optimizer.line or last_assignment(context, words)
                is_newer = self.log.made(held[0]).moment > self.log.made(strays[0].tensor).moment
                is_stale = is_newer and not self.log.of(held[0]).is_only_in_optimizer
                entry = STALE_MODEL if is_stale else OTHER_MODEL
                name, newer = optimizer.in_code, model_name(holders.names_of(context, held))
                yield self._verdict(entry, line, model, strays, optimizer=name, newer=newer)
        for first, second in zip(stepped, stepped[1:], strict=False):
            is_twin = first.weights == second.weights and first.kind == second.kind
            # Both were built before either took a step, so one is not taking over from the other.
            if is_twin and second.made_at and second.made < first.first_stepped:
                name = second.in_code
                yield self._verdict(SAME_MODEL_TWICE, second.line, model, strays, optimizer=name)

    def _verdict(
        self,
        entry: Entry,
        line: Call | None,
        holder: Holder,
        strays: list[Stray],
        symptom: Symptom = Symptom.SILENT,
        **details: Any,
    ) -> Verdict:
        names = [stray.holder.name for stray in strays]
        found = finding(entry, symptom, line, holder=holder.name, names=names, **details)
        return found, {self.log.of(stray.tensor) for stray in strays}


def _is_stray(weight: Weight) -> bool:
    return not (weight.is_optimized or weight.updated or weight.is_differentiated)


def _are_thrown_away(weights: set[Weight]) -> bool:
    """Whether a line made weights in two steps in a row, and nothing came of their gradients."""
    is_unused = all(_is_stray(weight) and not weight.gradient_read for weight in weights)
    steps = {weight.made.updates for weight in weights}
    return is_unused and any(step + 1 in steps for step in steps)


def _owner(holder: Holder) -> Module | None:
    return next(filter(holders.is_module, holder.objects), None)


def _unregistered_depth(holder: Holder) -> int | None:
    """How far along the way a module has a plain container, or a tensor that is no Parameter."""
    for depth, (parent, child) in enumerate(
        zip(holder.objects, holder.objects[1:], strict=False), 2
    ):
        is_tensor = (
            isinstance(child, Tensor) and not isinstance(child, Parameter) and not node_of(child)
        )
        if holders.is_module(parent) and (is_tensor or holders.length_of(child) is not None):
            return depth
    return None
