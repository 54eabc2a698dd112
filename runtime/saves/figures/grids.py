"""What a plot shows: a value averaged over its rows, along labelled dimensions."""

from typing import NamedTuple

import numpy as np

from tracelang.errors import listing
from tracelang.ir.manifest import MOST_PANELS, Layout, Point, Positions, Series
from tracelang.ir.program import ELIGIBLE, Label
from tracelang.runtime.saves.results import RAGGED, Array, Finished, Result, assembled, shared_unit


class Scale(NamedTuple):
    name: str
    ticks: list[str]
    numbers: list[float] | None  # where its items are quantities, to draw a line through

    @property
    def is_ragged(self) -> bool:
        return self.name.split(" ")[0] in RAGGED


class Grid(NamedTuple):
    name: str
    unit: str | None
    scales: list[Scale]
    means: Array
    errors: Array  # standard errors over rows; NaN where there are none
    words: Array | None  # the tokens that `top_tokens` found, if there is only one row

    @property
    def label(self) -> str:
        return self.name + (f" ({self.unit})" if self.unit else "")


def grid_of(series: Series, finished: Finished) -> Grid:
    averaged = [_averaged(point.layout, finished.results[point.output]) for point in series.points]
    means, used = assembled(series, [mean for mean, _ in averaged], np.nan)
    errors, _ = assembled(series, [error for _, error in averaged], np.nan)
    scales = []
    for axis, items in zip(series.axes, used):
        name, labels = ", ".join(axis.variables), [axis.items[at] for at in items]
        if axis.ticks:
            scales.append(Scale(name, [_token_tick(axis.ticks[at], axis.items[at][0]) for at in items], None))
        else:
            scales.append(_scale(name, [own[0] if len(own) == 1 else ", ".join(map(str, own)) for own in labels]))
    layout = max((point.layout for point in series.points), key=lambda each: sum(map(len, each.labels)))
    for at, name in enumerate(layout.dims):
        if name != "row":
            size = means.shape[len(scales)]
            shared = all(point.layout.labels[at] == layout.labels[at] for point in series.points)
            labels_of = layout.labels[at] if shared else range(size)
            ragged = [own for point in series.points if (own := positions_of(point.layout, name)) is not None]
            scales.append(_token_scale(name, ragged, size, finished) if ragged else _scale(name, list(labels_of)))
    flat = [at for at, scale in enumerate(scales) if len(scale.ticks) == 1]
    kept = [scale for scale in scales if len(scale.ticks) > 1]
    return Grid(
        series.name,
        shared_unit(series),
        kept,
        means.squeeze(tuple(flat)),
        errors.squeeze(tuple(flat)),
        _words(series, finished, means.squeeze(tuple(flat)).shape),
    )


def _words(series: Series, finished: Finished, shape: tuple[int, ...]) -> Array | None:
    ids = [finished.results[point.output].extras.get("token") for point in series.points]
    if len(series.points[0].layout.example_ids) > 1 or any(each is None for each in ids):
        return None
    whole = assembled(series, [each for each in ids if each is not None], -1)[0].reshape(shape)
    words = [finished.decode([token]).strip(" ") if token >= 0 else "" for token in whole.ravel().tolist()]
    return np.array(words, dtype=object).reshape(shape)


def _averaged(layout: Layout, result: Result) -> tuple[Array, Array]:
    counts = result.state == ELIGIBLE
    data = np.where(counts, result.data, 0).astype(np.float64)
    if "row" not in layout.dims:
        return np.where(counts, data, np.nan), np.full(data.shape, np.nan)
    axis = layout.dims.index("row")
    count = counts.sum(axis)
    with np.errstate(all="ignore"):  # too few rows give NaN, which is drawn as a gap
        mean = data.sum(axis) / count
        squares = np.where(counts, data - np.expand_dims(mean, axis), 0) ** 2
        return np.asarray(mean), np.asarray(np.sqrt(squares.sum(axis) / (count - 1) / count))


def _scale(name: str, labels: list[Label]) -> Scale:
    numbers = [float(label) for label in labels if isinstance(label, int | float) and not isinstance(label, bool)]
    ordered = len(numbers) == len(labels) and name not in ("head", "kv_head", "rank")
    return Scale(
        name,
        [f"{label:g}" if isinstance(label, float) else str(label) for label in labels],
        numbers if ordered else None,
    )


def _token_scale(name: str, by_point: list[Positions], size: int, finished: Finished) -> Scale:
    """A tick names a token or a position only if that is so at every point."""
    found: list[set[tuple[int, int | None]]] = [set() for _ in range(size)]
    for places, ids in {(next((row for row in own.rows if row), ()), own.ticks) for own in by_point}:
        for at, place in enumerate(places[:size]):
            found[at].add((place, ids[at] if at < len(ids) else None))
    ticks = []
    for at, own in enumerate(found):
        place, token = next(iter(own), (at, None))
        if len(own) == 1:
            ticks.append(_token_tick("" if token is None else finished.decode([token]), place))
        else:
            ticks.append(f"({place})" if len({each for each, _ in own}) == 1 else f"#{at}")
    differ = len({row for row in by_point[0].rows if row}) > 1
    return Scale(name + " (as in the first row)" * differ, ticks, None)


def _token_tick(piece: str, place: Label) -> str:
    return f"{piece.strip(' ') or '␣' * len(piece)} ({place})"


def positions_of(layout: Layout, dim: str) -> Positions | None:
    return layout.tokens if dim == "token" else layout.keys if dim == "key" else None


def with_generated_keys(series: Series) -> Series:
    """Under generation, keys run past the ids that the compiler knew. The queries' ids have the rest."""

    def completed(point: Point) -> Point:
        tokens, keys = point.layout.tokens, point.layout.keys
        if tokens is None or keys is None or not tokens.ids or not keys.ids or len(tokens.ids) != len(keys.ids):
            return point
        if tokens.ids == keys.ids or any(whole[: len(own)] != own for whole, own in zip(tokens.ids, keys.ids)):
            return point
        return point._replace(layout=point.layout._replace(keys=keys._replace(ids=tokens.ids)))

    return series._replace(points=tuple(map(completed, series.points)))


def has_one_shape(series: Series) -> bool:
    shapes = {
        (layout.dims, tuple(len(own) for name, own in zip(layout.dims, layout.labels) if name not in RAGGED))
        for layout in (point.layout for point in series.points)
    }
    return len(shapes) == 1


def extent_of(series: Series, finished: Finished) -> list[tuple[str, int]]:
    """The name and length of each axis, then of each dimension, of a value that has one shape."""
    shapes = (finished.results[point.output].data.shape for point in series.points)
    return [
        (", ".join(axis.variables), len({point.at[at] for point in series.points}))
        for at, axis in enumerate(series.axes)
    ] + list(zip(series.points[0].layout.dims, map(max, zip(*shapes))))


def rows_pair_up(series: Series) -> bool:
    """Whether a mean over rows is defined at each token."""
    return not any(
        len({len(row) for row in own.rows if row}) > 1
        for point in series.points
        for dim in point.layout.dims
        if "row" in point.layout.dims and (own := positions_of(point.layout, dim)) is not None
    )


def with_rows_apart(series: Series) -> Series:
    """Rows become a dimension like any other, and are not averaged. Tokens are then only counted."""

    def apart(point: Point) -> Point:
        old = point.layout
        dims = tuple("example" if dim == "row" else f"{dim} #" if dim in RAGGED else dim for dim in old.dims)
        labels = tuple(old.example_ids if dim == "row" else own for dim, own in zip(old.dims, old.labels))
        return point._replace(layout=old._replace(dims=dims, labels=labels, tokens=None, keys=None))

    return series._replace(points=tuple(map(apart, series.points)))


def why_not_plotted(series: Series, finished: Finished) -> str | None:
    """For a value that was not saved as a plot, and so was not checked as one."""
    if any(point.layout.kind in ("label", "text") for point in series.points):
        return "it is text"
    if not has_one_shape(series):
        return "it has different dimensions at different points"
    varying = [(name, size) for name, size in extent_of(series, finished) if size != 1 and name != "row"]
    if any(size == 0 for _, size in varying):
        return "it has no cells"
    if len(varying) > 3 or (len(varying) == 3 and min(size for _, size in varying) > MOST_PANELS):
        shown = listing(f"{name} ({size})" for name, size in varying)
        return f"it varies along {shown}, and a plot shows three at most, in {MOST_PANELS} panels"
    return None
