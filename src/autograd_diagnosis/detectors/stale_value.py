"""An old graph that backward keeps using, although the weights behind it have been updated.

PyTorch raises no error if the old nodes saved nothing, as for a sum, or only copies.
"""

from collections import Counter

from autograd_diagnosis.analysis import old_graph
from autograd_diagnosis.detectors.base import Detector
from autograd_diagnosis.detectors.shared.old_graph import old_graph_finding
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import sequence_number
from autograd_diagnosis.report.catalogue import Cause, Symptom
from autograd_diagnosis.trace.context import inputs_of, kind_of, leaves
from autograd_diagnosis.trace.events import BackwardCall

IS_OUT_OF_DATE = "The weights behind it have been updated since, and it still has its old value."

_MOST_TRIES = 3


class StaleValueDetector(Detector):
    def set_up(self) -> None:
        self._uses: Counter[int] = Counter()

    def on_backward_started(self, call: BackwardCall) -> None:
        if call.needed is None or call.outer:
            return
        context, history, stack = call.context, call.context.history, call.record.site.stack
        earlier = next(
            (backward for backward in reversed(history.backwards) if backward.site.stack == stack),
            None,
        )
        if earlier is None or earlier.passed is None:
            return
        tries = _MOST_TRIES
        for node in reversed(context.nodes):
            number = sequence_number(node)
            if number >= earlier.sequence_nr or not tries:
                break
            storages = {internals.storage_key(weight) for weight in leaves(inputs_of(node))}
            if not (
                storages and number in earlier.passed and history.updated_after(earlier, storages)
            ):
                continue
            # Under autocast, nodes save a cast copy of a weight, which no update overwrites.
            is_cast = kind_of(node) == "ToCopy"
            self._uses[number] += 1
            is_due = self._uses[number] == (1 if is_cast else 2)
            old = old_graph.explain(context, node, earlier) if is_due else None
            tries -= is_due
            if not old or not old.holder or old.cause is Cause.SHARED_GRAPH:
                continue
            if old.cause is not Cause.COMPUTED_ONCE and not is_cast:
                continue
            # A view follows its weight, and a copy may be refreshed by hand.
            memory = internals.storage_key(old.holder.value)
            if memory not in storages and not history.writes_after(old.reused_node, memory):
                self.suspect(old_graph_finding(context, old, Symptom.SILENT, {}, IS_OUT_OF_DATE))
                return
