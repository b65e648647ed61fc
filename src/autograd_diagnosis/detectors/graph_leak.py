"""Graphs that pile up in a holder, as opposed to graphs that grow for a reason."""

import re
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import functions, holders, old_causes, old_holders, pictures
from autograd_diagnosis.analysis.holders import Holder
from autograd_diagnosis.detectors.base import KEEPS_MORE, Detector, RunEnded, finding, place_of
from autograd_diagnosis.detectors.shared.kept_context import KEPT_CONTEXT
from autograd_diagnosis.detectors.shared.old_graph import ACCUMULATED_LOSS, CARRIED_STATE
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Message, Node, sequence_number
from autograd_diagnosis.graph.snapshot import walk
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace import events
from autograd_diagnosis.trace.context import GraphContext, inputs_of, kind_of
from autograd_diagnosis.trace.history import Step
from autograd_diagnosis.trace.operations import node_of
from autograd_diagnosis.trace.sites import Site
from autograd_diagnosis.trace.user_code import Call

_LEAK = "{holder} holds the graphs of at least {count} steps, so memory grows."
LEAKED_STATE = CARRIED_STATE.with_summary(_LEAK, retain_graph=KEEPS_MORE)
LEAKED_VALUES = LEAKED_STATE.with_options("Put the `.detach()` of each value into {it}.")
LEAKED_LOSS = ACCUMULATED_LOSS.with_summary(_LEAK, retain_graph=KEEPS_MORE)
LEAKED_BY_FUNCTION = KEPT_CONTEXT.with_summary(_LEAK, retain_graph=KEEPS_MORE)
LEAK_WITHOUT_BACKWARD = (
    "{holder} holds the graphs of at least {count} forward passes that no backward uses, so "
    "memory grows."
)
LEAKED_PASSES = {
    entry.cause: entry.with_summary(LEAK_WITHOUT_BACKWARD).with_options(
        "Run these passes under `torch.no_grad()`."
    )
    for entry in (LEAKED_STATE, LEAKED_LOSS)
}
MAY_BE_LEAKING = (
    "`{holder}` held the graphs of {count} forward passes when the run was cut short, from "
    "{place}. If no backward was to follow, run them under `torch.no_grad()`."
)
LARGE_WINDOW = (
    "`{holder}` holds the graphs of {count} steps or more, from {place}. Its length is bounded, "
    "so memory stops growing. If no backward needs them, store `.detach()` of each."
)

_MOST_SEARCHES = 48
_MOST_NODES = 100_000
_LOSS_NODE = re.compile("Loss(?!.*BackwardBackward)")


@dataclass
class _Leak:
    """`entries` are the numbers of a list's items, or of the links of a chain."""

    finding: Finding
    entries: frozenset[int]
    steps: list[weakref.ref[Step]]
    updates: int
    backward_sites: set[Site]
    sites: set[Site]
    is_chain: bool
    is_bounded: bool  # It may yet turn out to be a sliding window.
    reached: bool = False
    emptied: bool = False
    compared: bool = False  # with the graph of a backward, since it was last measured

    @property
    def is_fault(self) -> bool:
        count = len(self.steps)
        if self.is_bounded and count < thresholds.LEAK_STEPS_WITHOUT_UPDATES:
            return False
        if count == 1:
            return not any(site.trained for site in self.sites)
        is_log = self.finding.cause == Cause.ACCUMULATED_LOSS and not self.reached
        lasts = is_log or not self.emptied or count >= thresholds.LEAK_STEPS_IF_RARE
        is_long = count >= thresholds.LEAK_STEPS_WITHOUT_UPDATES and not self.reached
        return (self.updates >= 2 and lasts) or is_long


class GraphLeakDetector(Detector):
    def set_up(self) -> None:
        # By the line that makes their entries, because one leak can have many names.
        self._leaks: dict[Site, _Leak] = {}
        self._excused: set[Site] = set()
        self._large_windows: list[_Leak] = []
        self._feed_a_loss: set[Site] = set()
        self._read_in_steps: dict[Site, set[int]] = {}
        self._live_steps: list[weakref.ref[Step]] = []
        self._searches_due = list(thresholds.LEAK_SEARCHES)
        self._searches = 0
        self._loss_had_no_graph = False

    def on_error(self, event: events.ErrorRaised) -> None:
        """The passes of a rollout were meant for this backward, which a cut has kept from them."""
        self._loss_had_no_graph = event.message is Message.NO_GRAD_FN

    def on_computed(self, event: events.Computed) -> None:
        """Notes old results that later steps compute with, as they do with a replay buffer."""
        history = self.flow.history
        for node in filter(None, map(node_of, event.inputs[:2])) if self._leaks else ():
            origin = history.origin(node)
            if origin and origin.step.index < history.step.index - 1:
                self._read_in_steps.setdefault(origin.site, set()).add(history.step.index)

    def on_backward_ended(self, call: events.BackwardCall) -> None:
        for loss in call.losses if call.needed is not None else ():
            for cut in self.flow.lineage(loss, call.record.site).cuts:
                self._feed_a_loss |= set() if cut.guessed else cut.made_at
        for site, leak in list(self._leaks.items()):
            if len(leak.steps) == 1 or leak.emptied:
                continue
            dead = [step() is None for step in leak.steps[:-1]]
            leak.emptied = sum(dead) >= max(len(dead) - 1, thresholds.REPEATS)
            is_window = any(dead) and not leak.emptied
            is_usual = call.record.site in leak.backward_sites
            if not leak.compared or not is_usual:
                leak.compared = True
                needed = call.needed or call.context.needed_for(call.inputs)
                reaches = len(leak.entries.intersection(map(sequence_number, needed))) >= 2
                leak.reached |= reaches
                # Graphs that one backward of their own takes in at the end were kept for that.
                is_window |= reaches and not is_usual
            if is_window:
                self._excused.add(site)
                if leak.is_bounded and len(leak.steps) >= thresholds.LEAK_STEPS_CERTAIN - 1:
                    self._large_windows.append(leak)
                del self._leaks[site]

    def on_step_ended(self, event: events.StepEnded) -> None:
        if self._searches_due:
            self._live_steps = [step for step in self._live_steps if step() is not None]
            self._live_steps.append(weakref.ref(event.step))
            if len(self._live_steps) >= self._searches_due[0]:
                del self._searches_due[0]
                self._search(event.context)
                for leak in self._faults():
                    is_long = len(leak.steps) >= thresholds.LEAK_STEPS_CERTAIN - 1
                    if is_long and leak.updates >= 2 and not leak.is_bounded:
                        self.report(leak.finding)

    def on_repeated_passes(self, event: events.RepeatedPasses) -> None:
        self._search(event.context)

    def conclude(self, end: RunEnded) -> Iterator[Finding | str]:
        live = sum(step() is not None for step in self._live_steps)
        if self._searches_due and live >= thresholds.LEAK_STEPS:
            self._search(end.context)
        for leak in self._faults():
            if len(leak.steps) > 1 or end.completed:
                yield leak.finding
            elif end.interrupted and not self._loss_had_no_graph:
                yield _remark(MAY_BE_LEAKING, leak)
        yield from (_remark(LARGE_WINDOW, leak) for leak in self._large_windows)

    def _faults(self) -> list[_Leak]:
        faults = [
            leak
            for site, leak in self._leaks.items()
            # A rollout whose values go on into a loss is kept for that, and ends with it.
            if leak.is_fault and (len(leak.steps) > 1 or site not in self._feed_a_loss)
        ]
        faults.sort(key=lambda leak: (not leak.reached, -len(leak.steps), not leak.is_chain))
        return faults[: 1 if faults and faults[0].reached else 3]

    def _search(self, context: GraphContext) -> None:
        self._searches += 1
        budget = _MOST_NODES if self._searches <= _MOST_SEARCHES else 0
        for holder, site, tips in _groups(context) if budget else ():
            if site in self._excused or budget <= 0:
                continue
            graph = context.around(tips)
            budget -= len(graph.nodes)
            steps = self._read_in_steps.get(site, set())
            leak = _measure(graph, holder, site, any(step + 1 in steps for step in steps))
            known = self._leaks.get(site)
            if leak and (known is None or len(leak.entries) > len(known.entries)):
                leak.reached = bool(known and known.reached)
                # The name under which it grew says more than one that it was handed on to.
                if known and known.finding.holder != leak.finding.holder:
                    leak.finding = known.finding
                self._leaks[site] = leak


def _remark(text: str, leak: _Leak) -> str:
    holder, culprit = leak.finding.holder, leak.finding.culprit
    place = culprit.place if culprit else place_of(None)
    return text.format(holder=holder, count=len(leak.entries) + 1, place=place)


def _groups(context: GraphContext) -> Iterator[tuple[Holder, Site, list[Node]]]:
    """The held nodes of each line, by the list or dict that they are in. The largest come first."""
    groups: dict[tuple[tuple[str, ...], Site], dict[Node, Holder]] = {}
    for held in holders.search(context):
        origin = held.node and context.history.origin(held.node)
        if held.node and origin and not held.is_cell_output:
            container = held.container or held
            if not _is_full(container):
                groups.setdefault((container.path, origin.site), {}).setdefault(held.node, held)
    seen = set()
    for (path, site), members in sorted(groups.items(), key=lambda group: -len(group[1])):
        if frozenset(members) not in seen:
            seen.add(frozenset(members))
            first = next(iter(members.values()))
            holder = first.up_to(len(path)) if len(members) > 1 else first
            yield holder, site, sorted(members, key=sequence_number)


def _measure(graph: GraphContext, holder: Holder, site: Site, is_read_back: bool) -> _Leak | None:
    """A leak is a container of many tensors, or one tensor at the end of a chain of its like."""
    tips = list(graph.roots)
    tip = tips[-1]
    alike = [n for n in reversed(graph.nodes) if type(n) is type(tip) and n in graph.origins]
    is_chain = (
        len(_steps_of(graph, tips)) < thresholds.LEAK_STEPS and len(tips) < thresholds.LEAK_PASSES
    )
    entries = [n for n in alike if graph.origins[n].site is site] if is_chain else tips
    steps = _steps_of(graph, entries)
    is_loss = _is_loss(graph, entries, is_chain)
    sites = {origin.site for origin in graph.origins.values()}

    if len(steps) >= thresholds.LEAK_STEPS:
        is_short = len(steps) < thresholds.LEAK_STEPS_WITHOUT_UPDATES
        # With no weight in common, a list holds one result of each of several models or inputs.
        earlier = entries[:1] if is_short else entries[:-1]
        if not is_chain and set(walk(earlier)).isdisjoint(walk(entries[-1:])):
            return None
        is_rare = steps[-1].index - steps[0].index >= thresholds.LEAK_RARE * len(steps)
        if is_rare and len(steps) < thresholds.LEAK_STEPS_IF_RARE and not is_loss:
            return None
    elif len(steps) == 1 and len(entries) >= thresholds.LEAK_PASSES and _repeats_a_weight(graph):
        is_state = holder.is_attribute and len(entries) >= thresholds.LEAK_PASSES_OF_STATE
        if (is_chain and not is_loss and not is_state) or any(site.trained for site in sites):
            return None
        # Entries that build on each other are one sequence, and not separate passes.
        if not is_chain and entries[-2] in walk(entries[-1:]):
            return None
    else:
        return None

    if is_chain:
        _, best = old_holders.best_holder(graph, entries[-2], graph.consumers[entries[-2]])
        if best and best.path[: len(holder.path)] != holder.path:
            holder = best
    culprit = old_holders.storing_line(graph.made_by(tip), holder)
    if len(steps) == 1 and _also_trains(graph, site, culprit):
        return None
    is_state = not is_loss and (is_chain or is_read_back or bool(_maxlen(holder)))
    entry = LEAKED_LOSS if not is_state else LEAKED_STATE if is_chain else LEAKED_VALUES
    if in_forward := functions.storing_in_forward(graph, tip, holder):
        entry, culprit = LEAKED_BY_FUNCTION, in_forward
    elif len(steps) == 1:
        entry = LEAKED_PASSES[entry.cause]
    labels = {f"{holder.name}[{index}]": entries[index] for index in (-3, -2, -1)}
    roots = {holder.name: entries[-1]} if is_chain else labels
    note = {entries[-1]: pictures.note(pictures.FAULT, culprit)}
    return _Leak(
        finding(
            entry,
            Symptom.MEMORY_GROWTH,
            culprit,
            holder=holder.name,
            events={Label.COMPUTED: graph.line_of(tip)},
            picture=pictures.draw(
                graph.around(entries[-3:]), note, sequence_number(entries[-2]) + 1, roots
            ),
            count=len(steps) if len(steps) > 1 else len(entries),
        ),
        frozenset(map(sequence_number, entries[:-1])),
        [weakref.ref(step) for step in steps],
        steps[-1].updates_before - steps[0].updates_before,
        {step.ended_by.site for step in steps if step.ended_by},
        sites,
        is_chain,
        bool(_maxlen(holder)),
    )


def _maxlen(holder: Holder) -> int | None:
    return holder.value.maxlen if type(holder.value) is deque else None


def _is_full(holder: Holder) -> bool:
    return _maxlen(holder) is not None and _maxlen(holder) == holders.length_of(holder.value)


def _also_trains(graph: GraphContext, site: Site, culprit: Call | None) -> bool:
    """Whether this is one forward pass, of a kind that backward follows at other times."""
    own = {call for call in site.stack if culprit and call.function == culprit.function}
    return any(other.trained and not own.isdisjoint(other.stack) for other in graph.sites)


def _steps_of(graph: GraphContext, nodes: list[Node]) -> list[Step]:
    return sorted({graph.origins[node].step for node in nodes}, key=lambda step: step.index)


def _is_loss(graph: GraphContext, entries: list[Node], is_chain: bool) -> bool:
    """Whether the entries are losses, or a total: single numbers that are only ever added up."""
    # A call with many roots is mostly on gradients, for a second derivative.
    losses = {n for call in graph.history.backwards for n in call.roots if len(call.roots) == 1}
    are_numbers = all(map(internals.makes_one_number, graph.roots))
    if are_numbers and is_chain and kind_of(entries[-1]) in ("Add", "Sub"):
        if entries[-2:-1] and entries[-2] in inputs_of(entries[-1]):
            return True
    if are_numbers and (not is_chain or kind_of(entries[-1]) == "Add"):
        parts = graph.nodes
    else:
        parts = [entries[-1], *inputs_of(entries[-1])]
        for _ in range(2):
            parts += [n for part in parts if old_causes.is_gathering(part) for n in inputs_of(part)]
    return any(sequence_number(n) in losses or _LOSS_NODE.search(n.name()) for n in parts)


def _repeats_a_weight(graph: GraphContext) -> bool:
    """Whether the entries are many passes through a model, and not one pass over its weights."""
    uses = Counter(n for node in graph.nodes for n in inputs_of(node) if not inputs_of(n))
    return max(uses.values(), default=0) >= thresholds.LEAK_PASSES
