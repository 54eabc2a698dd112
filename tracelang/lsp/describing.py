"""Values in a few words: their kinds and dimensions, and the tokens that positions hit."""

import contextlib
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tracelang.compiler.frontend.base.columns import keys_of
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Column, Place, Position, Reading, RunValue, Table, is_list, kind_of
from tracelang.compiler.frontend.builtins.metrics import UNITS
from tracelang.compiler.frontend.interventions import places, positions
from tracelang.compiler.frontend.interventions.tensors import as_tensor
from tracelang.compiler.sweeps.swept import Failed, Swept, axes_and_cells, cells_of, describe_point, hoist_sweeps
from tracelang.errors import TracelangError, counted, listing, name_point, name_rows
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import REASONS
from tracelang.ir.types import RAGGED_DIMS, Prompts, Selection, TensorType
from tracelang.lsp.sampling import Sampler
from tracelang.models.components import SITES

_ROWS, _POINTS, _COLUMNS, _TOKENS, _CHARACTERS = 3, 3, 2, 8, 80


def describe(ctx: Context, sampler: Sampler, value: Any) -> list[str]:
    value = hoist_sweeps(value)
    cells = cells_of(value)
    if not isinstance(value, Swept):
        return [_one(ctx, value)]
    axes = ", ".join(f"{axis.name} ({sampler.size_of(axis.shown.variables):,})" for axis in value.axes)
    return [f"swept over {axes}", *(f"at the first point, {_one(ctx, cell)}" for cell in cells[:1])]


def _one(ctx: Context, value: Any) -> str:
    if isinstance(value, Reading):
        with contextlib.suppress(TracelangError):  # it may still lack its layer
            value = as_tensor(ctx, value, "")
    match value:
        case Tensor():
            return f"a measured value: {dimensions(value.type)}"
        case Place() | Reading():
            return _place(ctx, value if isinstance(value, Place) else value.place)
        case Table():
            return f"a table of {counted(len(value.rows), 'row')}: {listing(keys_of(value.records), 20)}"
        case Column():
            return f"a column of {counted(len(value.cells), 'row')}: {listing(map(_quoted, value.cells), _ROWS)}"
        case RunValue():
            rows, tokens = counted(len(value.prompts.rows), "row"), counted(value.prompts.longest, "token")
            return f"a run on {rows} of up to {tokens}, with {counted(len(value.writes), 'write')}"
        case Position():
            return f"a position: {positions.describe(value)}"
        case int() | float() | str():
            return f"{kind_of(value)}: {_quoted(value)}"
    if not is_list(value):
        return kind_of(value)
    plain = value and all(isinstance(item, int | float | str) for item in value)
    return f"a list of {counted(len(value), 'item')}" + (f": {listing(map(_quoted, value))}" if plain else "")


def dimensions(of: TensorType) -> str:
    def size(name: str) -> str:
        lengths = of.anchor(name).positions.lengths if name in RAGGED_DIMS else ()
        return f"{min(lengths)} to {max(lengths)}" if len(lengths) > 1 else f"{len(of.dim(name)):,}"

    sizes = ", ".join(f"{name} ({size(name)})" for name in of.names) or "no dimensions"
    return sizes + (f"; unit: {UNITS[of.metric]}" if of.metric else "")


def _place(ctx: Context, place: Place) -> str:
    component = SITES[place.component]
    counts = {"layer": ctx.model.layers, "head": ctx.model.heads, "kv_head": ctx.model.kv_heads}
    counts["feature"] = places.width(ctx, place)
    whole = ["layer"] * (component.stage == "block") + [component.heads or "", "feature"]
    has = ", ".join(f"{name} ({counts[name]:,})" for name in whole if counts.get(name))
    return f"a place: {places.describe(place)}" + (f"\nin this model, {place.component} has {has}" if has else "")


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"


def tokens_hit(ctx: Context, value: Any, on: list[Prompts]) -> list[str]:
    """For a position, or a value that has one. Unless `on` says, it is looked for wherever the document uses it."""
    axes, cells = axes_and_cells(value)
    first_points: dict[Any, int] = {}
    for at, cell in enumerate(cells):
        if type(cell) is not Failed and (position := position_of(cell)) is not None:
            first_points.setdefault(position, at)
    lines = []
    for position, at in islice(first_points.items(), _POINTS):
        point = name_point(describe_point(axes, at))
        for prompts, selection in islice(_selections(ctx, position, cells[at], on), _COLUMNS):
            lines += hit_lines(ctx, prompts, selection, f", at {point}" * (len(first_points) > 1))
    return lines + [f"and {counted(len(first_points) - _POINTS, 'more position')}"] * (len(first_points) > _POINTS)


def position_of(value: Any) -> Any:
    value = value.place if isinstance(value, Reading) else value
    if isinstance(value, Tensor):
        return value.type.tokens
    return value.position if isinstance(value, Place) else value if isinstance(value, Position) else None


def _selections(ctx: Context, position: Any, cell: Any, on: list[Prompts]) -> Iterator[tuple[Prompts, Selection]]:
    if isinstance(cell, Tensor):
        if position.prompts and not position.pending:
            yield position.prompts, Selection(position.positions, cell.type.missing, False)
        return
    used = [prompts for whole, prompts in ctx.memo_keys("resolve") if _is_part(position, whole)]
    own = [cell.source.prompts] if isinstance(cell, Reading) else on
    for prompts in dict.fromkeys(own or used or ctx.notes.run_prompts.values()):
        if prompts.generation is None or positions.known_before_generation(position):
            with contextlib.suppress(TracelangError):  # the diagnostics say why, where it matters
                yield prompts, positions.resolve(ctx, position, prompts)


def _is_part(position: Position, whole: Any) -> bool:
    return isinstance(whole, Position) and (whole == position or any(_is_part(position, part) for part in whole.args))


def hit_lines(ctx: Context, prompts: Prompts, selection: Selection, where: str = "") -> list[str]:
    column, reasons = prompts.column, dict(selection.missing)
    lines = [f"in {f'{column.table.name}.{column.name}' if column.path else 'the prompts'}{where}:"]
    for row, tokens in enumerate(selection.tokens[:_ROWS]):
        ids = prompts.ids.of_row(row)
        hits = (f"{at} {_quoted(ctx.tokenizer.piece(ids[at])) if at < len(ids) else '(generated)'}" for at in tokens)
        lines.append(f"  row {row}: {REASONS[reasons[row]] if row in reasons else listing(hits, _TOKENS)}")
    later = [row for row in reasons if row >= _ROWS]
    return lines + [f"  nothing on {name_rows(later)}"] * bool(later)
