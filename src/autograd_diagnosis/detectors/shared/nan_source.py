"""Where a NaN or an inf began, and the fix for each kind of beginning."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autograd_diagnosis.analysis import holders, non_finite, quotes
from autograd_diagnosis.analysis.weight_log import WeightLog
from autograd_diagnosis.detectors.base import Entry, finding, model_name
from autograd_diagnosis.graph import Picture
from autograd_diagnosis.graph.internals import sequence_number, storage_key
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.report.text import listing
from autograd_diagnosis.trace import values
from autograd_diagnosis.trace.context import GraphContext, kind_of
from autograd_diagnosis.trace.history import History
from autograd_diagnosis.trace.operations import is_weight
from autograd_diagnosis.trace.user_code import Call
from autograd_diagnosis.trace.values import Range, Reading, Severity, Stage

_MADE = "In step {step}, `{operation}` made {value} from {inputs}."
UNDEFINED_VALUE = Entry(
    Cause.NAN_IN_FORWARD,
    _MADE,
    "Where there is a stable form, such as `log_softmax` or a loss that takes logits, use it.",
    "Otherwise keep {input} where the result is defined: clamp it, or add an epsilon inside a "
    "`log`, a `sqrt` or a divisor.",
)
MASKED_ROW = Entry(
    Cause.NAN_IN_FORWARD,
    "In step {step}, `{operation}` made NaN. That happens when a whole row is masked.",
    "Mask {scores} with `masked_fill` and `torch.finfo(dtype).min` in place of -inf, and leave "
    "the empty rows out of the loss.",
    "Or drop the empty rows before this line.",
)
EMPTY_INPUT = Entry(
    Cause.NAN_IN_FORWARD,
    "In step {step}, `{operation}` made NaN, from too few elements to average.",
    "If {input} may rightly be empty, skip this term then. A standard deviation needs two "
    "elements.",
)
NO_LABELS = Entry(
    Cause.NAN_IN_FORWARD,
    "In step {step}, `{operation}` made NaN from finite values. That happens when every label is "
    "the `ignore_index`, or has a class weight of 0.",
    "If some labels in {call} should count, mend the line that masks them.",
    "If a batch may rightly have none, skip it.",
)
OVERFLOW = Entry(
    Cause.NAN_IN_FORWARD,
    "In step {step}, `{operation}` made {value} from {inputs}, by overflow in {dtype}.",
    "If {input} grows from step to step, lower {rate}.",
    "For `exp` in a softmax or a log-sum-exp, use `softmax` or `logsumexp`.",
    "In float16, compute {call} in float32: GradScaler cures no overflow in the forward pass.",
)
ZERO_TIMES_INF = Entry(
    Cause.NAN_IN_FORWARD,
    "In step {step}, this line multiplied inf by 0, as in the entropy of masked logits.",
    "Set the infinite values in {call} to 0 before you multiply, as in "
    "`p * log_p.masked_fill(mask, 0)`.",
)
UNDEFINED_SLOPE = Entry(
    Cause.NAN_IN_BACKWARD,
    "In step {step} the loss was finite, and the backward of `{operation}` made {value} from a "
    "finite gradient. It had saved {inputs}.",
    "Keep {input} away from that point: put an epsilon inside, as in `(... + 1e-8).sqrt()`, or "
    "clamp it first. A lower learning rate, clipping, or a mask afterwards doesn't help.",
)
SLOPE_OF_ANGLE = UNDEFINED_SLOPE.with_options(
    "Keep {input} away from both ends, with `.clamp(-1 + 1e-6, 1 - 1e-6)`."
)
SLOPES = {
    "sqrt": "The slope of a square root is infinite at 0.",
    "pow": "The slope of a power below 1 is infinite at 0.",
    "std": "A standard deviation has no slope where all values are equal.",
    "acos": "The slope of `acos` is infinite at -1 and 1.",
    "asin": "The slope of `asin` is infinite at -1 and 1.",
}
DISCARDED_BRANCH = Entry(
    Cause.NAN_IN_BACKWARD,
    "In step {step}, `{operation}` made {value} from {inputs}. `torch.where` or a mask kept that "
    "out of the loss, but backward goes through the branch that was not taken too, and 0 times "
    "{value} is NaN.",
    "Select the elements of {input} that count first, and compute only those.",
    "Or give `{operation}` a safe value where its result is discarded anyway, as in "
    "`torch.where(ok, ..., 1)`, and keep the mask that follows.",
)
UNKNOWN_GRADIENT = Entry(
    Cause.NAN_IN_BACKWARD,
    "In step {step} the loss was finite, and a gradient had {value}. No operation that was "
    "measured made it, so it overflowed, or came from another process. For NaN, "
    "`torch.autograd.detect_anomaly()` names the node.",
    "If it overflowed in float16, keep {weights} in float32, and compute in that.",
)
BAD_DATA = Entry(
    Cause.NAN_IN_DATA,
    "In step {step}, {tensor} brought {value} into the graph at this line.",
    "Find such values in {data} with `torch.isfinite`, and drop their rows before this line. A "
    "mask on the loss comes too late, since 0 times NaN is NaN.",
    "If you fill them instead, take any mask before you do.",
)
BAD_WEIGHT = Entry(
    Cause.NAN_IN_DATA,
    "In step {step}, {tensor} already had {value}, which no update had put there.",
    "Unless it was loaded so, initialise {data}: `torch.empty` and `torch.Tensor(n)` leave "
    "whatever was in the memory.",
)
_IN_UPDATE = "In step {step}, this update made {value} from finite gradients."
BAD_UPDATE = Entry(
    Cause.NAN_IN_UPDATE,
    _IN_UPDATE,
    "Where it divides, add an epsilon to {divisor}.",
    "If {weights} grow from step to step, lower {rate}.",
)
BAD_GRADIENT_MATH = BAD_UPDATE.with_summary(f"{_MADE} That came after backward.")
EPSILON_IN_FLOAT16 = Entry(
    Cause.NAN_IN_UPDATE,
    _IN_UPDATE + " The weights are float16, in which the optimizer's epsilon of {epsilon} is 0, so "
    "it divides by 0.",
    "Keep {weights} in float32, and use `torch.autocast` for speed.",
)


class Suspect(NamedTuple):
    """A possible source, which is a fault only if it reaches a weight. `seen` is what showed it."""

    seen: Reading
    entry: Entry
    culprit: Call | None
    facts: dict[str, Any]
    certain: bool = True
    node: int | None = None


class Sources:
    """Keeps the readings of forward passes, and traces a later reading back to one of them."""

    def __init__(self, log: WeightLog, history: History) -> None:
        self.in_forward: deque[Reading] = deque(maxlen=512)
        self.epsilon = 0.0  # of the latest optimizer to step
        # Operations that a library ran for a line, whose own words then mean another operation.
        self.in_library: set[tuple[Call | None, str]] = set()
        self._without_graph: dict[object, Reading] = {}
        self._data_names: dict[object, str] = {}  # by the line that the data came in at
        self._log, self._history = log, history

    def add(self, reading: Reading, context: GraphContext) -> None:
        self.in_forward.append(reading)
        if reading.stage is Stage.DATA and reading.site not in self._data_names:
            held = (holder.value for holder in holders.search(context) if not holder.is_context)
            data = (tensor for tensor in held if storage_key(tensor) in reading.tensors)
            self._data_names[reading.site] = holders.describe(context, next(data, None))
        if not reading.nodes:
            self._without_graph.pop(reading.site, None)
            self._without_graph[reading.site] = reading

    def without_suspect(
        self, update: Reading, made: list[Reading], has_bad_gradient: bool
    ) -> Suspect:
        """The loss was finite, and no node that was measured made the value."""
        since = [reading for reading in made if reading.step >= update.cleared_in_step]
        after_backward = [
            reading for reading in since if reading.step == update.step and not reading.nodes
        ]
        if after_backward:
            return self.made_by(update, after_backward[0])._replace(entry=BAD_GRADIENT_MATH)
        if since and (has_bad_gradient or not update.inputs):
            # -inf that no graph made is most often a mask.
            first = min(
                since, key=lambda r: not r.nodes and values.severity(r.outputs) < Severity.NAN
            )
            return self.made_by(update, first, is_hidden=True)
        facts = {"value": _value(update.outputs), "epsilon": self.epsilon}
        if has_bad_gradient:
            backwards = self._history.backwards
            line = backwards[-1].site.line if backwards else None
            return Suspect(update, UNKNOWN_GRADIENT, line, facts, certain=False)
        vanishes = update.dtype == torch.float16 and 0 < self.epsilon < 2**-24
        entry = EPSILON_IN_FLOAT16 if vanishes else BAD_UPDATE
        return Suspect(update, entry, line_of(update), facts, bool(update.inputs))

    def behind_loss(self, loss: Reading, context: GraphContext) -> Suspect:
        made = list(self.in_forward)
        source = non_finite.find_source(context, [reading for reading in made if reading.nodes])
        if source is None:
            now = [reading for reading in made if reading.step == loss.step]
            if now:
                return self.made_by(loss, now[0])._replace(certain=len(now) == 1)
            return Suspect(loss, BAD_DATA, line_of(loss), {"value": _value(loss.outputs)}, False)
        if source.reading:
            return self.made_by(loss, source.reading)
        line, number = context.line_of(source.node), sequence_number(source.node)
        facts = {"value": _value([source.values] if source.values else loss.outputs)}
        facts |= {"operation": kind_of(source.node).lower(), "dtype": _name(source.dtype)}
        if source.overflowed:
            facts["inputs"] = _describe(source.inputs)
            return Suspect(loss, OVERFLOW, line, facts, node=number)
        if source.multiplied:
            return Suspect(loss, ZERO_TIMES_INF, line, facts, node=number)
        facts["tensor"] = holders.describe(context, source.entered)
        if source.entered is not None and is_weight(source.entered):
            holder = holders.holder_of(context, source.entered)
            made_at = self._log.line_that_made(context, source.entered, holder)
            return Suspect(loss, BAD_WEIGHT, made_at or line, facts, node=number)
        data = Suspect(loss, BAD_DATA, line, facts, source.entered is not None, number)
        return self._behind_data(data, source.values.severity if source.values else Severity.NAN)

    def in_backward(self, reading: Reading) -> Suspect:
        number, line = reading.nodes[0], line_of(reading)
        made = [forward for forward in self.in_forward if forward.step == reading.step]
        own = [forward for forward in self.in_forward if number in forward.nodes]
        if own or (values.severity(reading.saved) and made):
            return self.made_by(reading, (own or made)[0], is_hidden=True)
        facts = _facts(reading, reading.saved)
        if values.severity(reading.saved):
            return self._behind_data(Suspect(reading, BAD_DATA, line, facts, False, number))
        is_angle = facts["operation"] in ("acos", "asin", "arccos", "arcsin")
        entry = SLOPE_OF_ANGLE if is_angle else UNDEFINED_SLOPE
        facts["slope"] = SLOPES.get(facts["operation"], "")
        return Suspect(reading, entry, line, facts, node=number)

    def made_by(self, seen: Reading, reading: Reading, is_hidden: bool = False) -> Suspect:
        facts, line = _facts(reading, reading.inputs), line_of(reading)
        name, node = facts["operation"], next(reversed(reading.nodes), None)
        if reading.stage is Stage.DATA:
            facts["tensor"] = self._data_names[reading.site]
            return self._behind_data(Suspect(seen, BAD_DATA, line, facts, node=node))
        is_softmax = "softm" in name or "attention" in name
        if is_softmax and all(given.high != float("inf") for given in reading.inputs):
            entry = MASKED_ROW
        elif is_hidden:
            entry = DISCARDED_BRANCH
        elif name in ("cross_entropy", "nll_loss") and not values.severity(reading.inputs):
            entry = NO_LABELS if facts["value"] == "NaN" else OVERFLOW
        elif name in ("mean", "std", "var") or Range(None, None) in reading.inputs:
            entry = EMPTY_INPUT
        elif non_finite.is_overflow(name, reading.inputs, reading.outputs, reading.dtype):
            entry = OVERFLOW
        else:
            entry = UNDEFINED_VALUE
        return Suspect(seen, entry, line, facts, node=node)

    def _behind_data(self, data: Suspect, severity: Severity = Severity.NAN) -> Suspect:
        """An operation with no graph, such as a normalisation of the data, may have made it."""
        made = [(r, values.severity(r.outputs)) for r in self._without_graph.values()]
        makers = [reading for reading, worst in made if worst == severity]
        # An inf that is not what came in is most often a mask.
        makers = makers or [r for r, worst in made if worst < severity and r.step == data.seen.step]
        if not makers:
            return data
        maker = self.made_by(data.seen, makers[-1])
        return maker._replace(certain=len(makers) == 1, node=data.node)

    def finding(
        self,
        suspect: Suspect,
        also: str,
        names: tuple[str, ...],
        update: Call | None,
        picture: Picture | None,
    ) -> Finding:
        """`names` are the weights that the value reached."""
        return finding(
            suspect.entry,
            Symptom.NON_FINITE,
            suspect.culprit,
            suspect.facts.get("slope", ""),
            also,
            names=names,
            step=suspect.seen.updates + (suspect.seen.stage is not Stage.UPDATE),
            events={Label.UPDATE: update},
            certain=suspect.certain,
            picture=picture,
            **self._own_words(suspect, names) | suspect.facts,
        )

    def _own_words(self, suspect: Suspect, names: tuple[str, ...]) -> dict[str, Any]:
        """The program's names for the gaps in a fix, or else general words."""
        operation, tensor = suspect.facts.get("operation", ""), suspect.facts.get("tensor", "")
        hidden = {_operation(name) for line, name in self.in_library if line == suspect.culprit}
        line = None if operation in hidden else suspect.culprit
        optimizer = self._log.optimizer_variable(filter(None, map(self._log.named.get, names)))
        model = model_name(names, "")
        weights = f"the weights of `{model}`" if model else f"the weights {listing(names)}".strip()
        operand = quotes.operand(line, operation)
        return {
            "input": operand or f"the input of `{operation}`",
            # An attention function is not given the scores, and computes them.
            "scores": operand if operand and "softm" in operation else "the scores",
            "call": quotes.call(line, operation) or "this line",
            "divisor": quotes.operand(line, "div") or "the divisor",
            "tensor": "a tensor",
            "data": tensor if "`" in tensor else "that tensor",
            "weights": weights,
            "rate": f"the learning rate of `{optimizer}`" if optimizer else "the learning rate",
        }


def line_of(reading: Reading) -> Call | None:
    return reading.site.line if reading.site else None


def _facts(reading: Reading, inputs: Sequence[Range]) -> dict[str, str]:
    return {
        "operation": _operation(reading.name),
        "value": _value(reading.outputs),
        "dtype": _name(reading.dtype),
        "inputs": _describe(inputs),
    }


def _operation(name: str) -> str:
    return re.sub("^(r|i)?(true)?(?=div|pow)|_forward$", "", name.strip("_"))


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def _value(ranges: list[Range]) -> str:
    if values.severity(ranges) == Severity.NAN:
        return "NaN"
    return "inf" if any(seen.high == float("inf") for seen in ranges) else "-inf"


def _describe(ranges: Sequence[Range]) -> str:
    known = [seen for seen in ranges if seen.low is not None and seen.severity < Severity.NAN][:2]
    parts = [
        f"the value {low:.3g}" if low == high else f"values from {low:.3g} to {high:.3g}"
        for low, high in known
    ]
    return " and ".join(parts) or "finite values"
