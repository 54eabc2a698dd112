"""The figures that show each element of a value, and not its mean over rows: scatter plots and histograms."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from tracelang.ir.manifest import Point
from tracelang.ir.program import ABSENT, ELIGIBLE
from tracelang.runtime.saves.disk_storage import Array
from tracelang.runtime.saves.figures.drawing import drawable
from tracelang.runtime.saves.figures.figure import Figure, SavedValue
from tracelang.runtime.saves.figures.grids import caption_of
from tracelang.runtime.saves.results import axis_labels, has_one_shape, shared_unit

_MOST_NAMED = 6  # dots
_MOST_OUTLINES = 6  # for the points of a sweep
_MOST_VECTOR_DOTS = 5000
_MOST_BINS = 60


def _numbers(value: SavedValue, point: Point) -> Array:
    """Gives one point's elements, with NaN for those that cannot be drawn."""
    result = value.finished.results[point.output]
    return np.where(result.reported_state == ELIGIBLE, result.data, np.nan)


def _label(value: SavedValue) -> str:
    unit = shared_unit(value.series)
    return drawable(value.series.name + f" ({unit})" * bool(unit), 80)


def _note_omitted(axes: Axes, values: list[SavedValue], shown: int) -> None:
    results = (own.finished.results[point.output] for own in values for point in own.series.points)
    omitted = sum(int((each.state != ABSENT).sum()) for each in results) - shown
    axes.set_title(f"n = {shown:,}" + f", {omitted:,} left out" * (omitted > 0), loc="right", fontsize=7, color="0.4")


class Scatter(Figure):
    """A dot for each element of a save's two values. If they have no rows, the most outlying dots are named."""

    @staticmethod
    def accepts(value: SavedValue) -> bool:
        return value.file.plot == "scatter"

    def _sides(self) -> list[SavedValue]:
        file = self.value.file
        return [self.value.other(each.name) for each in file.series if each.name not in file.interval_ends]

    def includes(self) -> list[str]:
        names = [each.name for each in self.value.file.series]
        return names[1:] if self.value.series.name == names[0] else []

    def size(self) -> tuple[float, float]:
        return 4.4, 3.6

    def draw(self, canvas: SubFigure) -> None:
        axes, sides = canvas.subplots(), self._sides()
        x, y = _paired(*sides)
        is_drawn = ~np.isnan(x + y)
        count = int(is_drawn.sum())
        area, is_raster = 16 if count < 1000 else 3, count > _MOST_VECTOR_DOTS
        axes.scatter(x[is_drawn], y[is_drawn], area, alpha=0.7, linewidths=0, rasterized=is_raster)
        for side in sides:
            if side.interval:
                ends = _paired(side.other(side.interval.low), side.other(side.interval.high))
                axes.plot(*((ends, (y, y)) if side is sides[0] else ((x, x), ends)), "C0-", linewidth=0.8)
        axes.set(xlabel=_label(sides[0]), ylabel=_label(sides[1]))
        _note_omitted(axes, sides[:1], count)
        if count and not sides[0].has_rows and has_one_shape(sides[0].series) and x.size == sides[0].size:
            _name_outliers(axes, sides[0], x, y)


def _paired(first: SavedValue, second: SavedValue) -> tuple[Array, Array]:
    """Flattens two values alike. Generation may have given one of them fewer tokens."""
    sides: tuple[list[Array], list[Array]] = [], []
    for one, other in zip(first.series.points, second.series.points):
        pair = _numbers(first, one), _numbers(second, other)
        shared = tuple(slice(min(sizes)) for sizes in zip(pair[0].shape, pair[1].shape))
        for side, own in zip(sides, pair):
            side.append(own[shared].ravel())
    return np.concatenate(sides[0]), np.concatenate(sides[1])


def _name_outliers(axes: Axes, value: SavedValue, x: Array, y: Array) -> None:
    scales = value.grid.scales
    names = list(itertools.product(*(scale.ticks for scale in scales)))
    separator = "." if [scale.name for scale in scales] == ["layer", "head"] else ", "
    places = np.stack([(own - np.nanmedian(own)) / ((np.nanmax(own) - np.nanmin(own)) or 1) for own in (x, y)], 1)
    named: list[int] = []
    for at in np.argsort(-np.nan_to_num(np.hypot(*places.T), nan=-1))[:_MOST_NAMED]:
        is_apart = all((abs(places[at] - places[other]) > (0.2, 0.06)).any() for other in named)
        if is_apart and not np.isnan(places[at]).any():
            named.append(at)
            text = drawable(separator.join(names[at]), 24)
            axes.annotate(text, (x[at], y[at]), (3, 2), textcoords="offset points", fontsize=7)
    axes.margins(0.1)


class Histogram(Figure):
    """How a value's elements are spread. Values with the same unit share their axes and their bins."""

    def __init__(self, value: SavedValue):
        super().__init__(value)
        self.values = [value]

    @staticmethod
    def accepts(value: SavedValue) -> bool:
        return value.file.plot == "histogram"

    def overlay(self, other: Figure) -> bool:
        if shares := shared_unit(other.value.series) == shared_unit(self.value.series):
            self.values.append(other.value)
        return shares

    def _samples(self) -> dict[str, Array]:
        """Gives the numbers of each outline. Each point of a short sweep has its own, if it has several numbers."""
        samples: dict[str, Array] = {}
        for value in self.values:
            series, parts = value.series, [_numbers(value, point).ravel() for point in value.series.points]
            if 1 < len(parts) <= _MOST_OUTLINES and len(parts[0]) > 1:
                prefix = f"{series.name}, " * (len(self.values) > 1)
                samples |= {prefix + caption_of(axis_labels(series, at)): own for at, own in zip(series.points, parts)}
            else:
                samples[series.name] = np.concatenate(parts)
        return {name: own[~np.isnan(own)].astype(np.float64) for name, own in samples.items()}

    def draw(self, canvas: SubFigure) -> None:
        axes, samples = canvas.subplots(), self._samples()
        pooled = np.concatenate(list(samples.values()))
        edges = _bin_edges(pooled)
        counts = [np.histogram(own, edges)[0] for own in samples.values()]
        handles = [axes.stairs(own, edges, fill=len(counts) == 1, linewidth=1.4) for own in counts]
        if len(handles) > 1:
            for handle, dashes in zip(handles, itertools.cycle(((1, 0), (4, 2), (1, 1)))):
                handle.set_linestyle((0, dashes))
            axes.legend(handles, list(map(drawable, samples)), fontsize=8)
        name = _label(self.value) if len(self.values) == 1 else shared_unit(self.value.series) or "value"
        axes.set(xlabel=name, ylabel="count")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        _note_omitted(axes, self.values, len(pooled))


def _bin_edges(numbers: Array) -> Array:
    """Whole numbers get bins that each cover equally many of them, since other bins would show false peaks."""
    count = min(_MOST_BINS, max(5, round(2 * len(numbers) ** (1 / 3))))
    if not len(numbers) or (numbers % 1).any() or abs(numbers).max() > 2**24:
        return np.histogram_bin_edges(numbers, count)
    span = np.ptp(numbers) + 1
    width = 1 if span <= _MOST_BINS else np.ceil(span / count)
    edges: Array = numbers.min() - 0.5 + width * np.arange(np.ceil(span / width) + 1)
    return edges
