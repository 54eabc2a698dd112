"""Picking from a measured value: `x[head=3]`, `x[layer=3]` and `x @ position`."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import unknown_dimension
from tracelang.compiler.frontend.base.values import Picked, Position, SliceValue, is_list, require
from tracelang.compiler.frontend.interventions import positions
from tracelang.compiler.frontend.interventions.generation import pick_later
from tracelang.compiler.frontend.interventions.places import ragged_constant
from tracelang.compiler.sweeps.swept import NO_POINT, Axis, Swept, points
from tracelang.errors import listing, refusal, suggest
from tracelang.ir.locating import Found, Row, find
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import OUT_OF_RANGE, Ragged
from tracelang.ir.types import RAGGED_DIMS, Dim, TensorType, TokenPositions, merge_missing, row_dim
from tracelang.ops.index import Pick, PickTokens


def dimension_named(value: TensorType, name: str) -> str | None:
    aliases = {"unit": "feature", "head": "kv_head"}
    return next((each for each in (name, aliases.get(name)) if each in value.names), None)


def pick(ctx: Context, value: Tensor, name: str, index: Any) -> Tensor:
    found = dimension_named(value.type, name)
    if found is None or (found != name == "head" and ctx.model.heads != ctx.model.kv_heads):
        raise unknown_dimension(name, value.type)
    if found in RAGGED_DIMS:
        return pick_tokens(ctx, value, found, index, in_prompt=True)
    if (
        found == "layer"
        and type(index) is int
        and -ctx.model.layers <= index < 0
        and index not in value.type.dim(found).labels
    ):
        index += ctx.model.layers
    return take(ctx, value, found, by_label(value.type.dim(found), index))


def take(ctx: Context, value: Tensor, name: str, picked: Picked) -> Tensor:
    """By place along the dimension, not by label."""
    return ctx.op(Pick(name, picked.indices, picked.single), value)


def by_label(dim: Dim, index: Any) -> Picked:
    labels = dim.labels
    if isinstance(index, SliceValue):
        numbers = [require(label, int, f'To be sliced, each label of "{dim.name}"') for label in labels]
        wanted = [label for label in index.of(range(max(numbers) + 1)) if label in labels]
    else:
        wanted = list(index) if is_list(index) else [index]
    places = []
    for label in wanted:
        if not isinstance(label, str | float):
            require(label, int, "An index")
        if isinstance(labels, range) and isinstance(label, int) and label < 0:
            label += len(labels)
        if label not in labels:
            remedy = f"Its labels are: {listing(labels)}."
            raise refusal("unknown_dimension", f'"{dim.name}" has no label {label!r}.', remedy)
        places.append(labels.index(label))
    if not places or len(set(places)) < len(places):
        raise refusal("bad_value", f'This selects nothing, or one "{dim.name}" twice.', "Name each once.")
    return Picked(tuple(places), not (is_list(index) or isinstance(index, SliceValue)))


def pick_tokens(ctx: Context, value: Tensor, name: str, index: Any, in_prompt: bool = False) -> Tensor:
    """Integers count within the value's own tokens, or with `in_prompt`, within the prompt."""
    if name not in value.type.names:
        raise unknown_dimension(name, value.type)
    position = positions.as_position(index)
    anchor = value.type.anchor(name)
    goes_on = anchor.prompts is not None and (anchor.prompts.generation or anchor.prompts.answers) is not None
    if (
        in_prompt
        and goes_on
        and all(type(each) is int and each >= 0 for each in (index if is_list(index) else (index,)))
    ):
        position = positions.cut(positions.EVERY_TOKEN, index)  # a label may lie past the prompt
    counts_within = positions.is_cut(index) and not in_prompt and not _is_whole_run(anchor)
    if name == "token" and anchor.pending is not None:
        inner = positions.inside(anchor.pending.position, index if counts_within else position)
        return pick_later(ctx, value, anchor, anchor.pending, inner)
    result, places = ctx.memo(
        ("tokens", value.type, name, position, counts_within),
        lambda: _token_places(ctx, value.type, name, position, counts_within),
    )
    return ctx.op(PickTokens(name), value, places, result=result)


def _is_whole_run(anchor: TokenPositions) -> bool:
    """With no first `@`, integers count in the prompt, also where the run goes on past it."""
    if anchor.pending is not None or anchor.prompts is None or anchor.prompts.answers is None:
        return anchor.pending is not None and anchor.pending.position == positions.EVERY_TOKEN
    return all(len(tokens) in (0, len(ids)) for tokens, ids in zip(anchor.positions, anchor.prompts.ids))


def _cut(position: Position, tokens: tuple[int, ...]) -> Found:
    """`position` is a cut of the prompt, which is applied to these tokens instead."""
    index = position.args[1]
    return find((position.form, index, ("found", tokens)), Row(0, 0, (), str))


def _token_places(
    ctx: Context, value: TensorType, name: str, position: Position, counts_within: bool
) -> tuple[TensorType, Tensor]:
    anchor, single = value.anchor(name), positions.is_single(position)
    rows = range(len(value.rows) if value.rows is not None else 1)
    had = [anchor.positions.of_row(row) for row in rows]
    found: list[Found]
    if counts_within:
        found = [_cut(position, tokens) for tokens in had]
    else:
        wanted = _wanted(ctx, anchor, position, rows)
        found = [
            w if isinstance(w, int) else tuple(t for t in w if t in tokens) or OUT_OF_RANGE
            for w, tokens in zip(wanted, had)
        ]
    states = dict(value.missing)
    selection = positions.selection_of((states.get(row) or found[row] for row in rows), single)
    if value.rows is None and selection.missing:
        message = f'This value has no such "{name}".'
        raise refusal("unknown_dimension", message, f"Its positions are: {listing(had[0])}.")
    places = Ragged(tuple(map(tokens.index, chosen)) for tokens, chosen in zip(had, selection.tokens))
    kept = () if single else (Dim(name, range(places.width)),)
    ticks = tuple(anchor.ticks[place] for place in places[0]) if anchor.ticks else ()
    narrowed = TokenPositions(selection.tokens, anchor.prompts, ticks)
    result = replace(
        value,
        dims=tuple(each for dim in value.dims for each in (kept if dim.name == name else (dim,))),
        tokens=narrowed if name == "token" else value.tokens,
        keys=value.keys if name == "token" else None if single else narrowed,
        missing=merge_missing(value.missing, selection.missing),
    )
    row = () if value.rows is None else (row_dim(value.rows),)
    place_type = TensorType((*row, *kept), value.rows, narrowed, narrowed, selection.missing)
    return result, ragged_constant(ctx, place_type, places)


def _wanted(ctx: Context, anchor: TokenPositions, position: Position, rows: range) -> list[Found]:
    if anchor.prompts is not None:
        selection = positions.resolve(ctx, position, anchor.prompts)
        states, last = dict(selection.missing), len(selection.tokens) - 1
        return [states.get(min(row, last)) or selection.tokens.of_row(row) for row in rows]
    if position.args[:1] != (positions.PROMPT,) or position.form not in ("item", "items", "slice"):
        message = "This value no longer belongs to particular prompts, so only integers can pick its tokens."
        raise refusal("bad_position", message, "Select the position before reducing or picking rows.")
    spans = (range(max(anchor.positions.of_row(row), default=0) + 1) for row in rows)
    return [_cut(position, tuple(span)) for span in spans]


@lru_cache(maxsize=64)
def _items_by_label(axis: Axis, variable: int) -> dict[Any, list[int]]:
    found: dict[Any, list[int]] = {}
    for item, (labels, values) in enumerate(zip(axis.shown.items, axis.values)):
        own = [values[variable]] if isinstance(values[variable], str | int | float) else []
        for label in dict.fromkeys([labels[variable], *own]):
            found.setdefault(label, []).append(item)
    return found


def item_of_axis(axis: Axis, wanted: dict[str, Any]) -> int:
    """The one item at which these variables have these values or labels."""
    matches: set[int] | None = None
    for name, label in wanted.items():
        if not isinstance(label, str | float):
            require(label, int, f"The value of `{name}`")
        items = _items_by_label(axis, axis.shown.variables.index(name))
        if label not in items:
            remedy = suggest(str(label), map(str, items)) if isinstance(label, str) else f"It takes: {listing(items)}."
            raise refusal("unknown_dimension", f"The sweep `{name}` never takes {label!r}.", remedy)
        matches = set(items[label]) if matches is None else matches.intersection(items[label])
    if matches is None or len(matches) != 1:
        message = f"This matches {len(matches or ())} items of the sweep `{axis.name}`."
        raise refusal("unknown_dimension", message, "Give values of its variables that match exactly one.")
    return matches.pop()


def along(value: Swept, axes: tuple[Axis, ...]) -> tuple[tuple[Axis, ...], list[dict[tuple[int, ...], Any]]]:
    """The other axes, and at each of their points, the value's cells by their place on `axes`."""
    others = tuple(axis for axis in value.axes if axis not in axes)
    inner, outer = ([value.axes.index(axis) for axis in group] for group in (axes, others))
    groups: dict[tuple[int, ...], dict[tuple[int, ...], Any]] = {point: {} for point in points(others)}
    for point, cell in zip(points(value.axes), value.cells):
        if cell is not NO_POINT:
            groups[tuple(point[at] for at in outer)][tuple(point[at] for at in inner)] = cell
    return others, list(groups.values())
