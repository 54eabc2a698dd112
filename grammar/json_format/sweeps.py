"""The sweeps of a JSON document: its points, and their folders' names."""

import json
import math
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple
from urllib.parse import quote

from tracelang import limits
from tracelang.errors import Span, refusal
from tracelang.grammar.json_format.parser import FieldPath, ParsedJson

ChoosePoints = Callable[[Sequence[int]], Iterator[tuple[int, ...]]]  # from the axes' sizes, the points to visit

NEVER_SWEPT = ("$schema", "header", "model")
SWEEP_TEST = {"$ref": "#/definitions/IsSweep"}  # `is_sweep`, as the JSON Schemas write it
_LONGEST_LABEL = 60
_LONGEST_FOLDER = 255
_POINT_BYTES, _FIELD_BYTES = 2000, 100  # roughly what compiling keeps of each point


class LabelledAxis(NamedTuple):
    name: str
    fields: tuple[FieldPath, ...]
    labels: Sequence[str]


@dataclass(frozen=True)
class Sweeps:
    """What the points of a document share."""

    parsed: ParsedJson
    values: dict[FieldPath, Sequence[Any]] = field(default_factory=dict)  # of each swept field
    axes: Sequence[LabelledAxis] = ()
    of_names: Sequence[FieldPath] = ()  # the swept fields that take more than mere numbers
    spans: dict[tuple[Any, ...], Span] = field(default_factory=dict)  # those that have been looked up
    holders: dict[tuple[FieldPath, bool], FieldPath] = field(default_factory=dict)  # the sweep that a field is in

    @property
    def count(self) -> int:
        return math.prod(len(axis.labels) for axis in self.axes)

    def draw(self, chance: random.Random) -> "SweepPoint":
        """Any point, without its folder."""
        indices = [chance.randrange(len(axis.labels)) for axis in self.axes]
        return SweepPoint(self, {path: at for axis, at in zip(self.axes, indices) for path in axis.fields})


class SweepPoint(NamedTuple):
    """The document with one value in place of each sweep. Without sweeps there is one point, with no folder."""

    sweeps: Sweeps
    chosen: dict[FieldPath, int]
    folder: str = ""

    @property
    def labels(self) -> dict[str, str]:
        named = {name: labels[self.chosen[fields[0]]] for name, fields, labels in self.sweeps.axes}
        return named if len(named) == len(self.sweeps.axes) else {"point": self.folder}

    @property
    def value(self) -> Any:
        return self.value_at(())

    def value_at(self, path: FieldPath) -> Any:
        """Of a field that is not itself inside a sweep."""
        value = reduce(operator.getitem, path, self.sweeps.parsed.value)
        for sweep, at in self.chosen.items():
            if sweep[: len(path)] == path:
                value = replaced(value, sweep[len(path) :], self.sweeps.values[sweep][at])
        return value

    def span(self, path: FieldPath, *, of_key: bool = False) -> Span:
        """Where a field of this point was written."""
        shared = self.sweeps
        if known := shared.spans.get((path, of_key)):
            return known
        if (path, of_key) not in shared.holders:
            holders = [each for each in self.chosen if path[: len(each)] == each and not (of_key and path == each)]
            if not holders:
                return shared.spans.setdefault((path, of_key), shared.parsed.span(path, of_key=of_key))
            shared.holders[path, of_key] = holders[0]
        sweep = shared.holders[path, of_key]
        key = path, of_key, self.chosen[sweep]
        if key not in shared.spans:
            shared.spans[key] = shared.parsed.span((*sweep, "sweep", key[2], *path[len(sweep) :]), of_key=of_key)
        return shared.spans[key]

    def names_chosen(self) -> tuple[int, ...]:
        """Points that agree on this use the same names."""
        return tuple(map(self.chosen.__getitem__, self.sweeps.of_names))


class _Axis(NamedTuple):
    name: str
    fields: dict[FieldPath, Sequence[Any]]


def is_sweep(value: Any) -> bool:
    """A step or a site may be called "sweep": its value is then an object with no `range`."""
    return (
        isinstance(value, dict)
        and "sweep" in value
        and (not isinstance(value["sweep"], dict) or "range" in value["sweep"])
    )


def sweep_points(parsed: ParsedJson, choose: ChoosePoints) -> Iterator[SweepPoint]:
    axes = _axes(parsed)
    sizes = [len(next(iter(axis.fields.values()))) for axis in axes]
    first = parsed.span(next(iter(axes[0].fields))) if axes else None
    limits.SWEEP_POINTS.check(math.prod(sizes), first)
    limits.check_memory(math.prod(sizes) * (_POINT_BYTES + _FIELD_BYTES * _field_count(parsed.value)))
    labels = [_labels(axis, parsed) for axis in axes]
    folders = [[f"{name}={label}" for label in own] for name, own in zip((_safe(axis.name) for axis in axes), labels)]
    values = {path: own for axis in axes for path, own in axis.fields.items()}
    axis_of = {path: at for at, axis in enumerate(axes) for path in axis.fields}
    of_names = [path for path, own in values.items() if not {int, float}.issuperset(map(type, own))]
    sweeps = Sweeps(
        parsed, values, [LabelledAxis(name, tuple(own), each) for (name, own), each in zip(axes, labels)], of_names
    )
    for indices in choose(sizes):
        limits.check_memory()
        folder = ",".join(map(operator.getitem, folders, indices))
        if len(folder.encode()) > _LONGEST_FOLDER:
            remedy = "Give the sweeps short names with `as`."
            raise refusal("bad_sweep", "A point's folder would have too long a name.", remedy, first)
        yield SweepPoint(sweeps, {path: indices[axis] for path, axis in axis_of.items()}, folder)


def _field_count(value: Any) -> int:
    if is_sweep(value) or not isinstance(value, dict | list):
        return 1
    return sum(map(_field_count, value.values() if isinstance(value, dict) else value))


def replaced(value: Any, path: FieldPath, new: Any) -> Any:
    """A copy that shares all that is off the path."""
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new) if path[1:] else new
    return copy


def _sweeps(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, dict[str, Any]]]:
    if is_sweep(value):
        yield path, value
    elif isinstance(value, dict | list):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _sweeps(child, (*path, step))


def _axes(parsed: ParsedJson) -> list[_Axis]:
    axes: dict[str | FieldPath, _Axis] = {}
    for path, sweep in _sweeps(parsed.value, ()):
        values = _values(sweep, path, parsed)
        name = sweep.get("as") or next(step for step in reversed(path) if isinstance(step, str))
        axis = axes.setdefault(sweep.get("as") or path, _Axis(name, {}))
        count = len(next(iter(axis.fields.values()), values))
        if count != len(values):
            message = (
                f"The sweeps called `{name}` move together. The first has {count} values, and this has {len(values)}."
            )
            raise refusal("bad_sweep", message, "Give each as many, or give this one another `as`.", parsed.span(path))
        axis.fields[path] = values
    return list(axes.values())


def _values(sweep: dict[str, Any], path: FieldPath, parsed: ParsedJson) -> Sequence[Any]:
    given, span = sweep["sweep"], parsed.span((*path, "sweep"))
    try:  # the schema cannot see into an object whose `kind` is swept
        values = given if isinstance(given, list) else range(*map(_whole, given["range"]))
        sound = bool(values) and set(sweep) <= {"sweep", "as"} and isinstance(sweep.get("as", ""), str)
    except (TypeError, ValueError):
        sound = False
    if not sound or (isinstance(given, dict) and len(given) > 1):
        remedy = "Give a list of values, or a `range` from `start` up to, and not including, `stop`."
        raise refusal("bad_sweep", "This sweep gives no values.", remedy, span)
    limits.SWEEP_POINTS.check(len(values[: limits.SWEEP_POINTS.most + 1]), span)
    for inner, _ in _sweeps(given, (*path, "sweep")):
        remedy = "List every combination in the outer sweep, or sweep the two fields apart."
        raise refusal("bad_sweep", "This sweep is inside a value of another.", remedy, parsed.span(inner))
    return values


def _whole(number: Any) -> int:
    if number != int(number):
        raise ValueError(number)
    return int(number)


def _labels(axis: _Axis, parsed: ParsedJson) -> list[str]:
    """The first field's values, or where those are too long or do not tell the points apart, their indices."""
    path, values = next(iter(axis.fields.items()))
    seen: set[str] = set()
    for at, item in enumerate(json.dumps(each, sort_keys=True) for each in zip(*axis.fields.values())):
        if item in seen:
            span = parsed.span((*path, "sweep", at))
            raise refusal("bad_sweep", f"The sweep `{axis.name}` takes this value twice.", "Remove one.", span)
        seen.add(item)
    labels = [_label(value) for value in values]
    distinct = len({label.casefold() for label in labels}) == len(labels)  # some file systems ignore case
    fit = all(len(label.encode()) <= _LONGEST_LABEL for label in labels)
    return labels if distinct and fit else [str(at) for at in range(len(labels))]


def _label(value: Any) -> str:
    if isinstance(value, dict):
        return "+".join(f"{_safe(key)}_{_label(each)}" for key, each in value.items())
    if isinstance(value, list):
        return "+".join(map(_label, value))
    return _safe(value if isinstance(value, str) else json.dumps(value))


def _safe(text: str) -> str:
    return "".join(c if c.isalnum() or c in "-_.+" else quote(c, safe="") for c in text)
