"""Operators, attributes and subscripts for every kind of value, at one sweep point."""

import math
import operator
from dataclasses import replace
from typing import Any

from tracelang import limits
from tracelang.compiler.frontend.base.columns import as_text, convert, every_row, field_of
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import (
    Column,
    Featurizer,
    GraphValue,
    Place,
    Reading,
    Table,
    as_featurizer,
    is_list,
    kind_of,
    model_in,
    require,
    truth,
    wrong_type,
)
from tracelang.compiler.frontend.builtins.registry import items_of
from tracelang.compiler.frontend.features.dictionaries import Dictionary
from tracelang.compiler.frontend.features.featurizers import Basis, Chosen, Gate, Keep, Stack, Trainable
from tracelang.compiler.frontend.interventions import indexing, places, positions, tensors
from tracelang.compiler.frontend.interventions.reading import through
from tracelang.compiler.frontend.interventions.tensors import is_measured
from tracelang.compiler.frontend.tables.operators import Operator, indexed_by_row, on_columns
from tracelang.compiler.positions.position import Position, SliceValue
from tracelang.compiler.sweeps.swept import Labelled, Swept, axes_and_values, axes_of, labelled, spread
from tracelang.errors import Span, TracelangError, listing, refusal, suggest
from tracelang.ir.model import Model
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import SweptIndex
from tracelang.models.components import SITES
from tracelang.ops.circuits.graphs import SCORES, GraphScore
from tracelang.ops.index import Rename
from tracelang.ops.linear import MATRIX
from tracelang.ops.pointwise import COMPARISONS, Unary

_Sequence = str | tuple[object, ...]

_BEFORE_MLP = ("block_mid", "mlp_stream", "mlp_input_norm", "mlp_input")
_PYTHON: dict[str, Operator] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
}
_NUMBERS = (int, float)


def apply_unary(ctx: Context, name: str, value: object) -> object:
    if name == "not" and isinstance(value, Column):
        return apply_binary(ctx, "==", value, False)
    if name == "not" and not is_measured(value):
        return not truth(value)
    if isinstance(value, int | float):
        return -value if name == "-" else +value
    return tensors.unary(ctx, name, value)


def apply_binary(ctx: Context, name: str, left: object, right: object) -> object:
    if isinstance(left, _NUMBERS) and isinstance(right, _NUMBERS) and name in _PYTHON:
        return _arithmetic(name, left, right)
    if name == "@":
        return _at(ctx, left, right)
    if name == "via":
        return _via(ctx, left, as_featurizer(right))
    if name == "..":
        return integers(require(left, int, "The start of a range"), require(right, int, "The end of a range"), 1)
    if name == "|":
        return Position("union", (positions.as_position(left), positions.as_position(right)))
    if name in ("in", "not in"):
        return _contains(ctx, right, left) if name == "in" else apply_unary(ctx, "not", _contains(ctx, right, left))
    if name in ("==", "!=") and isinstance(left, Tensor) and left.type.kind == "label" and isinstance(right, str):
        if right not in left.type.categories:
            raise refusal("bad_value", f"This can never be {right!r}.", suggest(right, map(str, left.type.categories)))
        index = ctx.op(Unary("+"), left)
        return tensors.binary(ctx, name, index, left.type.categories.index(right))
    if is_measured(left) or is_measured(right):
        return tensors.binary(ctx, name, left, right)
    if isinstance(left, Column) or isinstance(right, Column):
        return on_columns(ctx, name, left, right, _PYTHON[name])
    if isinstance(left, Position) and name in ("+", "-"):
        by = require(right, int, "A shift")
        return Position("shift", (left, by if name == "+" else -by))
    return _on_sequences(name, left, right)


def binary_at_points(ctx: Context, span: Span, name: str, left: object, right: object) -> object:
    """Calls `apply_binary` at each sweep point. Arithmetic that cannot fail takes a faster path."""
    if (type(left) is not Swept and type(right) is not Swept) or not _is_safe_arithmetic(name, left, right):
        return ctx.map_points(span, apply_binary, name, left, right)
    ctx.span, axes = span, axes_of(left, right)
    ctx.observer.spreading(axes)
    return Swept(axes, list(map(_PYTHON[name], spread(left, axes), spread(right, axes))))


def _is_safe_arithmetic(name: str, *sides: object) -> bool:
    """Says whether the operator cannot fail: it does not divide, and the numbers are too small to overflow."""
    if name not in ("+", "-", "*", *COMPARISONS):
        return False
    values: list[Any] = [axes_and_values(side)[1] for side in sides]
    return all(set(map(type, own)).issubset(_NUMBERS) and max(map(abs, own)) < 1 << 31 for own in values)


def integers(start: int, stop: int, step: int) -> tuple[int, ...]:
    limits.LIST_LENGTH.check((stop - start) // step)
    limits.count_visits(max(0, (stop - start) // step))
    return tuple(range(start, stop, step))


def _on_sequences(name: str, left: object, right: object) -> object:
    """Applies an operator to strings or lists. Values of any other kind can only be tested for equality."""
    if name in ("==", "!="):
        _count_search(left, right)
        return _PYTHON[name](left, right)
    first, second = _as_sequence(left), _as_sequence(right)
    if first is not None and second is not None and isinstance(left, str) == isinstance(right, str):
        if name == "+":
            limits.LIST_LENGTH.check(len(first) + len(second))
            _count_copy(first, len(first) + len(second))
            if isinstance(left, Labelled) and isinstance(right, Labelled) and left.ticks == right.ticks:
                return labelled(left + right, left.labels + right.labels, left.ticks)
        if name == "+" or (name in COMPARISONS and isinstance(left, str)):
            return _PYTHON[name](left, right)
    items, times = (second, left) if first is None else (first, right)
    if name == "*" and items is not None and type(times) is int:
        limits.LIST_LENGTH.check(len(items) * times)
        _count_copy(items, len(items) * max(times, 0))
        return items * max(times, 0) if items else items
    raise _no_such_operation(name, left, right)


def _as_sequence(value: object) -> _Sequence | None:
    if isinstance(value, str):
        return value
    return items_of(value) if is_list(value) else None


def _count_copy(like: _Sequence, length: int) -> None:
    limits.count_visits(length // (32 if isinstance(like, str) else 4))


def _count_search(*sides: object) -> None:
    """Counts a comparison towards the limit on visits. Python looks at no more items than the shorter side has."""
    lengths = [len(side) // (16 if isinstance(side, str) else 1) for side in sides if isinstance(side, str | tuple)]
    if len(lengths) == len(sides):
        limits.count_visits(min(lengths))


def _no_such_operation(name: str, left: object, right: object) -> TracelangError:
    remedy = "Give it numbers or measured values."
    if isinstance(left, Place) or isinstance(right, Place):
        remedy = "Read the place from a run first, as in `clean.site`; in a write, `it` is its own value."
    return refusal("wrong_type", f"`{name}` cannot join {kind_of(left)} and {kind_of(right)}.", remedy)


def _arithmetic(name: str, left: float, right: float) -> object:
    if name == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
        limits.INTEGER_BITS.check(right)
    try:
        result = _PYTHON[name](left, right)
    except (ZeroDivisionError, OverflowError):
        result = math.nan
    if isinstance(result, int):
        limits.INTEGER_BITS.check(result.bit_length())
    elif isinstance(result, complex) or not math.isfinite(result):
        raise refusal("bad_value", f"{left} {name} {right} is not a finite number.", "Change one of the two.")
    return result


def _contains(ctx: Context, items: object, item: object) -> object:
    if isinstance(items, Column):
        wanted = require(item, str, "What is looked for in a column")
        remedy = "Pick one field of the cell."
        found = convert(
            items, lambda cell: wanted in (cell if isinstance(cell, list) else as_text(cell)), "text", remedy
        )
        return replace(items, cells=found, kind="bool")
    _count_search(items)
    if isinstance(items, str):
        return require(item, str, "What is looked for in a string") in items
    items = require(items, tuple, "The right side of `in`")
    if not isinstance(item, Column) and not is_measured(item):
        return item in items
    result: object = False
    for each in items:
        result = apply_binary(ctx, "or", apply_binary(ctx, "==", item, each), result)
    return result


def _at(ctx: Context, value: object, position: object) -> Position | Place | Reading | Tensor:
    if is_measured(value) and isinstance(position, Tensor) and "input" in position.type.names:
        raise wrong_type("What follows `@`", "a position", position, "For a matrix product, write `matmul(a, b)`.")
    if isinstance(value, Position):
        return positions.inside(value, position)
    if isinstance(value, Place):
        return places.at(value, position)
    if isinstance(value, Reading):
        return Reading(value.source, places.at(value.place, position))
    if isinstance(value, Tensor):
        return indexing.pick_tokens(ctx, value, "token", position)
    raise wrong_type("The left side of `@`", "a place or a measured value", value)


def _via(ctx: Context, value: object, featurizer: Featurizer) -> Featurizer | Place | Reading | Tensor:
    ctx.require_point()
    if isinstance(value, Featurizer):
        limits.PARTS.check(len(value.parts()) + len(featurizer.parts()))
        return Stack(value, featurizer)
    if isinstance(value, Place):
        return _place_via(value, featurizer)
    if isinstance(value, Reading):
        return Reading(value.source, _place_via(value.place, featurizer))
    if isinstance(value, Tensor):
        return through(ctx, featurizer, value, None)
    raise wrong_type("The left side of `via`", "a place, a featurizer or a measured value", value)


def _place_via(place: Place, featurizer: Featurizer) -> Place:
    place = place._replace(featurizer=Stack(place.featurizer, featurizer) if place.featurizer else featurizer)
    if place.transcoder and place.component in _BEFORE_MLP:  # it reads the one that it was trained on
        return place._replace(component=place.transcoder.component)
    return place


def some_features(featurizer: Featurizer, index: object) -> Featurizer:
    """Evaluates `f[index]`, the featurizer that has only these features."""
    if isinstance(index, Tensor):
        return Stack(featurizer, Chosen("feature", index))
    if isinstance(featurizer, Dictionary):
        return featurizer.narrowed(index)
    if isinstance(index, SliceValue):
        return Stack(featurizer, Keep(index))
    if is_list(index):
        return Stack(featurizer, Keep(tuple(require(each, int, "A feature") for each in items_of(index))))
    return Stack(featurizer, Keep(require(index, int, "A feature")))


def _narrow(ctx: Context, place: Place, name: str | None, index: object, model: Model | None) -> Place:
    if place.featurizer and name == "feature":
        return place._replace(featurizer=some_features(place.featurizer, index))
    field = places.slice_names(place, model).get(name or "layer") if isinstance(index, Tensor) else None
    if isinstance(index, Tensor) and field in ("heads", "units", "inputs"):
        # The whole place is read, and the index picks from it as the program runs.
        chosen = Chosen({"units": "feature", "inputs": "input"}.get(field) or str(SITES[place.component].heads), index)
        return place._replace(featurizer=Stack(chosen, place.featurizer) if place.featurizer else chosen)
    return places.narrow(ctx, place, name or "layer", index, model)


def attribute(ctx: Context, value: object, name: str) -> object:
    """Evaluates `value.name`, where the value is not a run or a model."""
    if isinstance(value, Featurizer):
        gates = [part for part in value.parts() if isinstance(part, Gate)]
        if name == "mask" and len(gates) == 1:
            return gates[0].mask(ctx, None)
        if name == "basis" and isinstance(value, Basis):
            return ctx.op(Rename(((MATRIX[0], "input"),), ()), value.basis(ctx, None))
        if name == "weight" and isinstance(value, Trainable):
            return value.known_weights(ctx)[0]
        known = "A gate has a `mask`, a subspace or a `pca` has a `basis`, and a trainable one has a `weight`."
        raise refusal("unknown_name", f"This {value.kind} has no `{name}`.", known)
    if isinstance(value, GraphValue):
        if name not in SCORES:
            raise refusal(
                "unknown_name", f"A graph has no `{name}`.", f"It has {listing(SCORES)}. For the rest, save it."
            )
        return ctx.op(GraphScore(name), value.packed)
    if isinstance(value, Table | Column):
        return field_of(ctx, value, name)
    if isinstance(value, Labelled) and not value.ticks:
        if name not in value.labels:
            raise refusal("unknown_name", f"This list has no item `{name}`.", suggest(name, value.labels))
        return value[value.labels.index(name)]
    remedy = "Write `transpose(w)`." if name == "T" and is_measured(value) else None
    raise wrong_type(f"What comes before `.{name}`", "a run, a model, a table or a column", value, remedy)


def subscript(ctx: Context, value: object, name: str | None, index: object) -> object:
    """Evaluates `value[index]`, or `value[name=index]`."""
    if isinstance(index, Reading):
        index = tensors.as_tensor(ctx, index, "An index")
    if type(index) is SweptIndex and not _takes_symbolic(ctx, value, str(name), index):
        ctx.require_point()
    if isinstance(value, Featurizer) and name in (None, "feature"):
        return some_features(value, index)
    if isinstance(value, Place):
        return _narrow(ctx, value, name, index, places.unbound_model(ctx))
    if isinstance(value, Reading) and name not in ("row", "token"):
        return Reading(value.source, _narrow(ctx, value.place, name, index, model_in(value.source).base))
    if is_measured(value):
        tensor = tensors.as_tensor(ctx, value, "This")
        if name is None:
            remedy = f"Name the dimension, as in `x[{(*tensor.type.names, 'head')[0]}=0]`, or use `@` for a token."
            raise refusal("bad_call", "A measured value is indexed by name.", remedy)
        return indexing.pick(ctx, tensor, name, index)
    if name is not None:
        message = f"This is {kind_of(value)}, with no dimension or sweep axis `{name}`."
        raise refusal("unknown_dimension", message, "Index it without a name.")
    if isinstance(value, Position):
        return positions.subscript(value, index)
    if isinstance(index, Column) and (isinstance(value, Column) or is_list(value)):
        lists = value if isinstance(value, Column) else every_row(ctx, items_of(value), "The list")
        return ctx.memo(("indexed", lists, index), indexed_by_row, ctx, lists, index)
    if isinstance(value, Table | Column) or (isinstance(value, Labelled) and isinstance(index, str)):
        if isinstance(index, str):
            return attribute(ctx, value, index)
        if isinstance(value, Column) and type(index) is int:
            return field_of(ctx, value, index)
        raise wrong_type("A column's name", "a string", index, "For fewer rows, use `take(rows, n)`.")
    if (items := _as_sequence(value)) is not None:
        return _item(items, index)
    raise wrong_type("What is indexed", "a list, a place, a position, a table or a measured value", value)


def _takes_symbolic(ctx: Context, value: object, name: str, index: SweptIndex) -> bool:
    """Tells whether every point's index is in range, and is its own label. Otherwise the points are checked singly."""
    place = value.place if isinstance(value, Reading) else value
    if isinstance(place, Place):
        count = places.whole_count(place, name, ctx.model)
    elif isinstance(value, Tensor) and (found := indexing.dimension_named(value.type, name)):
        dim = value.type.dim(found)
        count = len(dim) if dim.labels == range(len(dim)) else 0
    else:
        return False
    least, most = ctx.memo(("bounds", index), lambda: (min(index), max(index)))
    return least >= 0 and most < count


def _item(items: _Sequence, index: object) -> object:
    if isinstance(index, SliceValue):
        _count_copy(items, len(index.of(range(len(items)))))
        part = index.of(items)
        return labelled(part, index.of(items.labels), items.ticks) if isinstance(items, Labelled) else part
    index = require(index, int, "An index")
    if not -len(items) <= index < len(items):
        remedy = f"Use 0 to {len(items) - 1}." if items else "Give it some items."
        raise refusal("bad_value", f"There is no item {index} in a list of {len(items)}.", remedy)
    return items[index]


def make_cut(_: Context, *bounds: object) -> SliceValue:
    """Evaluates the slice `start:stop:step`."""
    made = SliceValue(*(None if bound is None else require(bound, int, "A slice's bound") for bound in bounds))
    if made.step == 0:
        raise refusal("bad_value", "A slice's step is 0.", "Use another integer, or leave it out.")
    return made
