"""The table of what each module's gradients did, as plain data, and as text and HTML."""

import math
import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from autograd_diagnosis.report.text import as_html, html_table, printable, text_table, wrapped

MOST_ROWS = 15
_MOST_LOSSES = 4
_HEADINGS = ("module", "weights", "optimizer", "reached by", "gradient", "change", "status")
_LOSS_WIDTH = 28
_KEY = (
    "`gradient` is the norm, and `change` the size of the update as a share of the weights, both "
    "in the last step that was measured."
)


class Status(str, Enum):
    """The usual ones come first."""

    UPDATED = "updated"
    SET_BY_HAND = "updated, with no gradient"
    FROZEN = "frozen"
    HAS_GRADIENT = "has a gradient"
    REACHED = "in the graph"
    NO_GRADIENT = "no gradient"
    ZERO = "gradient always 0"
    TURNED_ZERO = "gradient has become 0"
    NON_FINITE = "gradient NaN or inf"
    NOT_UPDATED = "never updated"
    UNCHANGED = "step changes nothing"
    ROUNDS_AWAY = "update rounds away"


_USUAL = [status.value for status in Status][:5]


@dataclass(frozen=True)
class Row:
    """Weights that fared alike. `order` is what was done to their `.grad` in one step."""

    module: str
    weights: tuple[str, ...]
    elements: int
    trainable: bool
    optimizers: tuple[str, ...]
    losses: tuple[str, ...]
    backward_calls: tuple[str, ...]
    order: tuple[str, ...]
    gradient_norm: float | None
    change: float | None
    status: str

    @property
    def unusual(self) -> bool:
        return self.status not in _USUAL

    @property
    def shown_losses(self) -> tuple[str, ...]:
        more = len(self.losses) - _MOST_LOSSES
        return (*self.losses[:_MOST_LOSSES], f"{more} more") if more > 1 else self.losses

    def cells(self) -> list[str]:
        numbers = (
            "-" if n is None else f"{n:.1e}" if n else "0"
            for n in (self.gradient_norm, self.change)
        )
        names = (", ".join(some) or "-" for some in (self.optimizers[:3], self.shown_losses))
        return [*map(printable, (self.module, f"{self.elements:,}", *names, *numbers, self.status))]


class GradientTable(tuple[Row, ...]):
    """A tuple of rows that shows as a table."""

    @classmethod
    def folded(cls, rows: Sequence[Row]) -> "GradientTable":
        """Joins the weights of a layer, or of ever larger modules, if they fared alike."""
        paths = {row: path_of(row.module) for row in rows}
        # As in the model: a module's rows stay together, in the order of its first weights.
        starts = (path[: end + 1] for path in paths.values() for end in range(len(path)))
        places = {start: place for place, start in enumerate(dict.fromkeys(starts))}
        paths = dict(
            sorted(
                paths.items(),
                key=lambda item: [places[item[1][: end + 1]] for end in range(len(item[1]))],
            )
        )
        groups: dict[object, list[Row]] = {}
        for depth in range(max(map(len, paths.values()), default=0), -2, -1):
            groups = {}
            for row, path in paths.items():
                fate = (row.optimizers, row.losses) if depth >= 0 else ()
                layer = path[: min(max(depth, 0), max(len(path) - 1, 1))]
                groups.setdefault((layer, row.status, fate), []).append(row)
            if len(groups) <= MOST_ROWS:
                break
        return cls(_joined(group, paths) for group in groups.values())

    @classmethod
    def from_json(cls, data: Iterable[dict[str, Any]]) -> "GradientTable":
        def row(given: dict[str, Any]) -> Row:
            known = (given[name] for name in Row.__dataclass_fields__)
            return Row(*(tuple(value) if type(value) is list else value for value in known))  # type: ignore[arg-type]

        return cls(map(row, data))

    def as_json(self) -> list[dict[str, Any]]:
        def plain(value: object) -> object:
            return list(value) if type(value) is tuple else value

        return [
            {k: plain(v) for k, v in vars(row).items()} | {"unusual": row.unusual} for row in self
        ]

    def __repr__(self) -> str:
        if not self:
            return "No weight was seen."
        rows: list[tuple[str, ...]] = [(" ", *_HEADINGS)]
        for row in self:
            module, count, optimizer, _, *rest = row.cells()
            first, *more = _in_lines([printable(loss) for loss in row.shown_losses])
            rows.append(("!" if row.unusual else " ", module, count, optimizer, first, *rest))
            rows += [("", "", "", "", line, "", "", "") for line in more]
        return "\n".join([*text_table(rows), *(wrapped(note, "   ") for note in self._notes())])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        if not self:
            return f"<p>{self!r}</p>"
        marked = [row.cells() for row in self if row.unusual]
        table = html_table([_HEADINGS, *map(Row.cells, self)], marked)
        notes = "<br>".join(map(as_html, self._notes()))
        return f'{table}<p style="font-size:90%;max-width:64em">{notes}</p>'

    def _notes(self) -> list[str]:
        orders: dict[tuple[str, ...], Row] = {}
        for row in self:
            if row.backward_calls and row.order and not row.order[-1].startswith("backward"):
                orders.setdefault(row.order, row)
        notes = [f"`.grad` of `{row.module}`: {', '.join(order)}." for order, row in orders.items()]
        return [*[_KEY] * any(row.gradient_norm is not None for row in self), *notes[:4]]


def path_of(name: str) -> tuple[str, ...]:
    """`("net", ".layers", "[0]", ".weight")` for `net.layers[0].weight`."""
    return tuple(re.findall(r"\[[^]]*\]|\.?[^.[]+", name))


def _joined(group: list[Row], paths: dict[Row, tuple[str, ...]]) -> Row:
    def together(field: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for row in group for name in getattr(row, field)))

    norms = [row.gradient_norm for row in group if row.gradient_norm is not None]
    changes = [(row.change, row.elements) for row in group if row.change is not None]
    measured = sum(elements for _, elements in changes)
    return replace(
        group[0],
        module=_name([paths[row] for row in group], list(paths.values())),
        elements=sum(row.elements for row in group),
        gradient_norm=math.hypot(*norms) if norms else None,
        change=sum(change * elements for change, elements in changes) / measured
        if measured
        else None,
        **{name: together(name) for name in ("weights", "optimizers", "losses", "backward_calls")},  # type: ignore[arg-type]
    )


def _name(members: list[tuple[str, ...]], everything: list[tuple[str, ...]]) -> str:
    """The largest modules that have only these weights. Equal layers of a list go by one name."""
    others = set(everything) - set(members)
    shared = {path[:end] for path in others for end in range(len(path))}
    whole = (
        next(p[:end] for end in range(1, len(p) + 1) if p[:end] not in shared or end == len(p))
        for p in members
    )
    modules = list(dict.fromkeys(whole))
    common = os.path.commonprefix(members)
    if len(modules) == 1:
        return "".join(common)
    if len({re.sub(r"\[\d+\]", "[]", "".join(path)) for path in modules}) == 1:
        parts = (same[0] if len(set(same)) == 1 else "[*]" for same in zip(*modules, strict=True))
        return f"{''.join(parts)}, {len(modules)} of them"
    ends = ["".join(path[len(common) :]).removeprefix(".") for path in modules]
    listed = ", ".join(ends if len(ends) <= 3 else [ends[0], f"{len(ends) - 1} more"])
    return f"{''.join(common)}: {listed}" if common else listed


def _in_lines(names: list[str]) -> list[str]:
    text = ", ".join(name.replace(" ", "\0") for name in names) or "-"
    lines = textwrap.wrap(text, _LOSS_WIDTH, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]
