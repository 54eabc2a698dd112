"""A run's results as arrays, and what the writers need to know beside them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracelang.errors import TracelangError, refusal
from tracelang.ir.manifest import Claim, Layout, Manifest, Point, Positions, Series
from tracelang.ir.program import ABSENT, ELIGIBLE, NON_FINITE, Label
from tracelang.runtime.saves.disk_storage import chunks

Array = NDArray[Any]
RAGGED = ("token", "key")


class Result(NamedTuple):
    """All the arrays have one shape."""

    data: Array
    state: Array
    extras: dict[str, Array]

    @property
    def reported_state(self) -> Array:
        return np.where((self.state == ELIGIBLE) & ~np.isfinite(self.data), NON_FINITE, self.state)

    def parts(self) -> Iterator["Result"]:
        """In order, and each small enough to work on in memory."""
        for index in chunks(self.data):
            yield Result(self.data[index], self.state[index], {name: each[index] for name, each in self.extras.items()})


class CachedResult(NamedTuple):
    """A result as an engine or the cache gives it."""

    dims: tuple[str, ...]
    arrays: dict[str, Array]  # "data", and what broadcasts to it: "state" and any extras
    texts: tuple[str, ...]  # what the data indexes, if it is text
    served: dict[str, Any]  # what `run.json` says of the engine that computed it


def to_results(pieces: Sequence[CachedResult]) -> tuple[list[Result], list[str]]:
    """And the one list that the results of text then index."""
    results, texts = [], list[str]()
    for _, arrays, own, _ in pieces:
        data = arrays["data"] + np.float32(len(texts)) if own else arrays["data"]
        extras = {name: np.broadcast_to(each, data.shape) for name, each in arrays.items() if name != "data"}
        results.append(Result(np.asarray(data), extras.pop("state"), extras))
        texts += own
    return results, texts


def with_final_labels(manifest: Manifest, results: Sequence[Result], texts: Sequence[str]) -> Manifest:
    """With the texts, positions and token ids that only generation decided. It refuses if a result is missing."""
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
        _check_results(old, results)
        return old._replace(points=tuple(map(point, old.points)))

    return Manifest(
        tuple(file._replace(series=tuple(map(series, file.series))) for file in manifest.files),
        tuple(Claim(series(claim.condition), tuple(map(series, claim.sides))) for claim in manifest.claims),
    )


def _check_results(series: Series, results: Sequence[Result]) -> None:
    """Each point but a declared gap has a result, with the cells that its layout names.

    So all that a writer ever pads is those gaps, and rows that have fewer tokens than others.
    """
    for point in series.points:
        if len(point.at) != len(series.axes) or point.output >= len(results):
            raise _lost(series, point.at)
        layout, shape = point.layout, results[point.output].data.shape
        if len(shape) != len(layout.dims) or any(
            size != len(labels) and dim not in RAGGED for dim, labels, size in zip(layout.dims, layout.labels, shape)
        ):
            raise _lost(series, point.at)
    used, found = items_used(series), {point.at for point in series.points}
    for at in itertools.product(*used):
        if at not in found and at not in series.gaps:
            raise _lost(series, at)


def _lost(series: Series, at: tuple[int, ...]) -> TracelangError:
    where = f" at the point {list(at)} of its sweep" if at else ""
    message = f"The result of `{series.name}`{where} is missing or incomplete."
    remedy = "This is a fault in Tracelang. Please report it, with the output of `--traceback`."
    return refusal("internal_error", message, remedy)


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
    indices = itertools.product(*map(range, result.data.shape))
    for part in result.parts():
        extras = {name: each.ravel().tolist() for name, each in part.extras.items()}
        flat = zip(part.data.ravel().tolist(), part.reported_state.ravel().tolist(), indices)
        for at, (number, state, index) in enumerate(flat):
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


def items_used(series: Series) -> list[list[int]]:
    """The items of each axis that the series has a point for."""
    return [sorted({point.at[axis] for point in series.points}) for axis in range(len(series.axes))]


def shared_unit(series: Series) -> str | None:
    """None if the points measure different things."""
    units = {point.layout.unit for point in series.points}
    return units.pop() if len(units) == 1 else None


def assembled(series: Series, arrays: Sequence[Array], fill: float) -> tuple[Array, list[list[int]]]:
    """One array over the axes, then the dimensions; and the items that it holds of each axis."""
    used = items_used(series)
    places = [{item: at for at, item in enumerate(items)} for items in used]
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays))]
    whole = np.full([*map(len, used), *shape], fill, dtype=arrays[0].dtype)
    for point, array in zip(series.points, arrays, strict=True):
        index: tuple[Any, ...] = (*(place[at] for place, at in zip(places, point.at)), *map(slice, array.shape))
        whole[index] = array
    return whole, used
