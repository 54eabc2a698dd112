"""What a plot shows: a value averaged over its rows, along labelled dimensions."""

from typing import NamedTuple

import numpy as np

from tracelang.compiler.manifest import Layout, Positions, Series
from tracelang.compiler.program import ELIGIBLE, Label
from tracelang.runtime.saves.results import Array, Finished, Result, assembled


class Scale(NamedTuple):
    name: str
    ticks: list[str]
    numbers: list[float] | None  # where its items are quantities, to draw a line through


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
        ragged = layout.tokens if name == "token" else layout.keys if name == "key" else None
        if name != "row":
            size = means.shape[len(scales)]
            shared = all(point.layout.labels[at] == layout.labels[at] for point in series.points)
            labels_of = layout.labels[at] if shared else range(size)
            scales.append(
                _scale(name, list(labels_of)) if ragged is None else _token_scale(name, ragged, size, finished)
            )
    flat = [at for at, scale in enumerate(scales) if len(scale.ticks) == 1]
    kept = [scale for scale in scales if len(scale.ticks) > 1]
    return Grid(
        series.name,
        layout.unit,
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


def _token_scale(name: str, positions: Positions, size: int, finished: Finished) -> Scale:
    places = next((row for row in positions.rows if row), ())
    pieces = [finished.decode([token]) for token in positions.ticks] or [""] * len(places)
    ticks = [_token_tick(piece, place) for piece, place in zip(pieces, places)]
    differ = len({row for row in positions.rows if row}) > 1
    return Scale(name + " (as in the first row)" * differ, (ticks + [""] * size)[:size], None)


def _token_tick(piece: str, place: Label) -> str:
    return f"{piece.strip(' ') or '␣' * len(piece)} ({place})"
