"""A run's results as arrays, and what the writers need to know beside them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracelang.compiler.manifest import Claim, Layout, Manifest, Point, Positions, Series
from tracelang.compiler.program import ABSENT, ELIGIBLE, NON_FINITE, Label

Array = NDArray[Any]


class Result(NamedTuple):
    """All the arrays have one shape."""

    data: Array
    state: Array
    extras: dict[str, Array]

    @property
    def reported_state(self) -> Array:
        return np.where((self.state == ELIGIBLE) & ~np.isfinite(self.data), NON_FINITE, self.state)


def to_result(value: Any) -> Result:
    data = value.data.numpy()
    extras = {name: np.broadcast_to(each.numpy(), data.shape) for name, each in value.extras.items()}
    return Result(data, np.broadcast_to(value.state.numpy(), data.shape), extras)


def settled(manifest: Manifest, results: Sequence[Result], texts: Sequence[str]) -> Manifest:
    """With the texts, positions and token ids that only generation decided."""
    categories = tuple(texts)

    def rows(output: int) -> list[tuple[int, ...]]:
        data, state, _ = results[output]
        return [tuple(int(each) for each in row[own == ELIGIBLE]) for row, own in zip(data, state)]

    def point(old: Point) -> Point:
        layout, tokens = old.layout, old.layout.tokens
        if tokens is not None and tokens.pending is not None and tokens.ids is not None:
            found, new = map(rows, tokens.pending)
            ids = tuple(prompt + more for prompt, more in zip(tokens.ids, new))
            first = next((tuple(own[at] for at in places) for own, places in zip(ids, found) if places), ())
            layout = layout._replace(tokens=Positions(tuple(found), ids, first))
        return old._replace(layout=layout._replace(categories=categories) if layout.kind == "text" else layout)

    def series(old: Series) -> Series:
        return old._replace(points=tuple(map(point, old.points)))

    return Manifest(
        tuple(file._replace(series=tuple(map(series, file.series))) for file in manifest.files),
        tuple(Claim(series(claim.condition), tuple(map(series, claim.sides))) for claim in manifest.claims),
    )


@dataclass(frozen=True)
class Finished:
    manifest: Manifest
    results: Sequence[Result]
    decode: Callable[[Sequence[int]], str]
    stamp: dict[str, str]  # `produced_by`, and what ran


class Cell(NamedTuple):
    row: int | None
    labels: dict[str, Label]  # along each dimension but "row"
    value: Label
    state: int
    extras: dict[str, int]


def of_row(positions: Positions, row: int | None) -> tuple[int, ...]:
    return positions.rows[row if row is not None and len(positions.rows) > 1 else 0]


def axis_labels(series: Series, point: Point) -> dict[str, Label]:
    labels: dict[str, Label] = {}
    for axis, at in zip(series.axes, point.at):
        labels.update(zip(axis.variables, axis.items[at]))
        if axis.ticks:
            labels[f"{axis.variables[0]}_label"] = axis.ticks[at]
    return labels


def cells(layout: Layout, result: Result) -> Iterator[Cell]:
    """Every cell that exists. Padding does not."""
    extras = {name: each.ravel().tolist() for name, each in result.extras.items()}
    flat = zip(np.ndindex(result.data.shape), result.data.ravel().tolist(), result.reported_state.ravel().tolist())
    for at, (index, number, state) in enumerate(flat):
        if state == ABSENT:
            continue
        places = dict(zip(layout.dims, index))
        row = places.pop("row", None)
        labels = _labels(layout, places, row)
        if labels is not None:
            value = _shown(layout, number) if state == ELIGIBLE else None
            yield Cell(row, labels, value, state, {name: each[at] for name, each in extras.items()})


def _labels(layout: Layout, places: dict[str, int], row: int | None) -> dict[str, Label] | None:
    labels: dict[str, Label] = {}
    for name, at in places.items():
        ragged = layout.tokens if name == "token" else layout.keys if name == "key" else None
        own = layout.labels[layout.dims.index(name)] if ragged is None else of_row(ragged, row) or (None,)
        if at >= len(own):
            return None
        labels[name] = own[at]
    return labels


def _shown(layout: Layout, number: float) -> Label:
    if layout.kind in ("label", "text"):
        return layout.categories[int(number)]
    if layout.categories:
        return min(layout.categories, key=lambda item: abs(float(item or 0) - number))
    return int(number) if layout.kind == "integer" else number


def assembled(series: Series, arrays: Sequence[Array], fill: float) -> tuple[Array, list[list[int]]]:
    """One array over the axes, then the dimensions; and the items that it holds of each axis."""
    used = [sorted({point.at[axis] for point in series.points}) for axis in range(len(series.axes))]
    places = [{item: at for at, item in enumerate(items)} for items in used]
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays))]
    whole = np.full([*map(len, used), *shape], fill, dtype=arrays[0].dtype)
    for point, array in zip(series.points, arrays):
        index: tuple[Any, ...] = (*(place[at] for place, at in zip(places, point.at)), *map(slice, array.shape))
        whole[index] = array
    return whole, used
