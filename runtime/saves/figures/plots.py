"""Plots: bars or a line for one dimension, a heatmap for two, and small multiples for three."""

import io
import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any

import matplotlib
import matplotlib.rcsetup
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tracelang.ir.manifest import MOST_PANELS, SavedFile
from tracelang.runtime.saves.figures.drawing import MOST_WORDS, colour_scale, ink_on, shortened
from tracelang.runtime.saves.figures.grids import Grid, Scale, grid_of
from tracelang.runtime.saves.results import Finished

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(linestyle=["-", "--", ":", "-."])
    * matplotlib.rcsetup.cycler(color=["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]),
    "legend.frameon": False,
    "text.parse_math": False,  # a `$` in a token is a dollar sign
    "svg.hashsalt": "tracelang",  # or else the ids in an SVG are random
}
_MOST_TICKS = 48
_MOST_BARS = 64
_ERROR_NOTE = "mean over rows ± standard error"


@contextmanager
def _styled() -> Iterator[None]:
    """Whatever the user's own settings are, and without changing them."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        yield


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows other figures only once pyplot has been used."""
        with _styled(), io.BytesIO() as stream:
            self.savefig(stream, format="png", dpi=120)
            return stream.getvalue()


def write_plot(file: SavedFile, finished: Finished, extension: str, stream: IO[bytes]) -> None:
    with _styled():
        figure = draw(file, finished)
        metadata: dict[str, Any] = {"Description": f"produced_by {finished.stamp['produced_by']}"}
        figure.savefig(
            stream, format=extension[1:], dpi=200, metadata=metadata | ({"Date": None} if extension == ".svg" else {})
        )


@_styled()
def draw(file: SavedFile, finished: Finished) -> Figure:
    shared: dict[str, list[Grid]] = {}  # lines and bars share a panel where their scales and units agree
    for grid in (grid_of(series, finished) for series in file.series):
        shared.setdefault(repr((grid.scales, grid.unit)) if len(grid.scales) < 2 else grid.name, []).append(grid)
    panels = list(shared.values())
    sizes = [_size(own[0]) for own in panels]
    height = sum(each for _, each in sizes) + (0.3 if file.title else 0)
    figure = _Figure(figsize=(max(width for width, _ in sizes), height), layout="constrained")
    parts = figure.subfigures(len(panels), 1, squeeze=False, height_ratios=[each for _, each in sizes])[:, 0]
    for part, grids in zip(parts, panels):
        if len(grids[0].scales) < 2:
            _line_or_bars(part.subplots(), grids)
        else:
            _heatmaps(part, _panels_first(grids[0]))
    if file.title:
        figure.suptitle(_drawable(file.title, 200))
    return figure


def _size(grid: Grid) -> tuple[float, float]:
    if len(grid.scales) < 2:
        count = len(grid.scales[0].ticks) if grid.scales and grid.scales[0].numbers is None else 0
        return min(max(5.6, 0.25 * count), 12), 3.2 + (_room(grid.scales[0]) if count else 0)
    *facets, rows, columns = _panels_first(grid).scales
    width, height = (
        min(max(len(scale.ticks) * (0.17 if facets else 0.3), 1.6), 3.5 if facets else 9) for scale in (columns, rows)
    )
    width = width if grid.words is None else max(width, min(0.7 * len(columns.ticks), 14))
    across, down = _arrangement(len(facets[0].ticks) if facets else 1)
    return across * (width + 0.15) + 1.6 + _room(rows), down * (height + 0.35) + 0.4 + _room(columns)


def _room(scale: Scale) -> float:
    return 0.06 * min(max(map(len, scale.ticks)), 24)


def _arrangement(count: int) -> tuple[int, int]:
    across = count if count <= 4 else math.ceil(math.sqrt(count))
    return across, math.ceil(count / across)


def _panels_first(grid: Grid) -> Grid:
    """A pattern's queries and keys stay together in each panel."""
    if len(grid.scales) < 3:
        return grid
    ranks = [(len(scale.ticks) > MOST_PANELS, scale.is_ragged) for scale in grid.scales]
    at = ranks.index(min(ranks))
    return grid._replace(
        scales=[grid.scales[at], *grid.scales[:at], *grid.scales[at + 1 :]],
        means=np.moveaxis(grid.means, at, 0),
        words=None if grid.words is None else np.moveaxis(grid.words, at, 0),
    )


def _line_or_bars(axes: Any, grids: list[Grid]) -> None:
    scale = grids[0].scales[0] if grids[0].scales else Scale("", [grid.name for grid in grids], None)
    is_line = scale.numbers is not None or len(scale.ticks) > _MOST_BARS
    for at, grid in enumerate(grids):
        means, errors = (np.where(np.isfinite(each), each, np.nan) for each in (grid.means, grid.errors))
        if is_line:
            order = np.argsort(scale.numbers or range(len(means)))
            x, y, spread = np.array(scale.numbers or range(len(means)))[order], means[order], errors[order]
            (line,) = axes.plot(x, y, marker="o" if len(x) <= 40 else None, markersize=3.5)
            axes.fill_between(x, y - spread, y + spread, color=line.get_color(), alpha=0.2, linewidth=0)
        else:
            width = 0.8 / len(grids) if grid.scales else 0.6
            x = np.arange(len(scale.ticks)) + (at - (len(grids) - 1) / 2) * width if grid.scales else np.array(at)
            axes.bar(x, means, width, yerr=None if np.isnan(errors).all() else errors, error_kw={"linewidth": 1})
    if scale.numbers is None:
        _label(axes.xaxis, scale, rotate=True)
    elif _is_geometric(scale.numbers):
        axes.set_xscale("log")
        axes.set_xticks(scale.numbers, scale.ticks)
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(
            MaxNLocator(12, steps=[1, 2, 5, 10], integer=all(n.is_integer() for n in scale.numbers))
        )
    axes.set_xlabel(_drawable(scale.name))
    axes.set_ylabel(_drawable(grids[0].label, 80) if len(grids) == 1 else grids[0].unit or "value")
    if min(axes.get_ylim()) < 0 and any((grid.means < 0).any() for grid in grids):
        axes.axhline(0, color="0.3", linewidth=0.6, zorder=1)
    if len(grids) > 1 and grids[0].scales:
        drawn = axes.lines[: len(grids)] if is_line else [each for each in axes.containers if hasattr(each, "patches")]
        names = [_drawable(grid.name) for grid in grids]  # given outright, or one that starts with `_` is left out
        axes.legend(drawn, names, loc="upper left", bbox_to_anchor=(1, 1))
    if any(np.isfinite(grid.errors).any() for grid in grids):
        axes.set_title(_ERROR_NOTE, loc="right", fontsize=7, color="0.4")


def _is_geometric(numbers: list[float]) -> bool:
    """Whether a linear axis would crowd half of the points into its first tenth."""
    return 2 < len(numbers) <= 20 and min(numbers) > 0 and float(np.median(numbers)) <= max(numbers) / 10 + min(numbers)


def _heatmaps(figure: Any, grid: Grid) -> None:
    *facets, rows, columns = grid.scales
    means = np.ma.masked_invalid(grid.means if facets else grid.means[None])
    colours, norm = colour_scale(grid.means, grid.unit)
    across, down = _arrangement(len(means))
    cells = figure.subplots(down, across, squeeze=False).ravel()
    for at, axes in enumerate(cells):
        if at >= len(means):
            axes.set_visible(False)
            continue
        image = axes.imshow(
            means[at],
            cmap=colours,
            norm=norm,
            aspect="auto",
            interpolation="nearest" if means[at].size < 1e5 else "antialiased",
        )
        words = None if grid.words is None or means[at].size > MOST_WORDS else grid.words[at] if facets else grid.words
        for (y, x), word in np.ndenumerate(words) if words is not None else ():
            ink = ink_on(colours(norm(means.filled(np.nan)[at, y, x])))
            axes.text(x, y, _drawable(word, 12), ha="center", va="center", fontsize=7, color=ink)
        axes.spines[:].set(visible=True, linewidth=0.5)
        for axis, scale, shown in (
            (axes.yaxis, rows, at % across == 0),
            (axes.xaxis, columns, at + across >= len(means)),
        ):
            _label(
                axis,
                scale if shown else Scale("", [], None),
                rotate=axis is axes.xaxis,
                most=20 if facets else _MOST_TICKS,
            )
            axis.set_label_text(_drawable(scale.name) if shown else "")
        if facets:
            axes.set_title(_drawable(f"{facets[0].name} = {facets[0].ticks[at]}", 40), fontsize=9)
    figure.colorbar(
        image, ax=cells.tolist(), label=_drawable(grid.label, 80), aspect=25 * down**0.5
    ).outline.set_linewidth(0.5)


def _label(axis: Any, scale: Scale, rotate: bool, most: int = _MOST_TICKS) -> None:
    places = range(0, len(scale.ticks), math.ceil(len(scale.ticks) / most) or 1)
    ticks = [textwrap.fill(_drawable(scale.ticks[at], 72), 24) for at in places]
    slanted = rotate and max(map(len, ticks), default=0) > 2 and len(ticks) * max(map(len, ticks)) > 24
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axis.set_ticks(places, ticks, parse_math=False, **slant)  # said again, for a figure that the user draws later
    axis.set_tick_params(length=2)


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


def _drawable(text: str, most: int = 60) -> str:
    """Control characters, and those that the font lacks, are shown as escapes and not as empty boxes."""
    shown = "".join(c if c.isprintable() and ord(c) in _glyphs() else c.encode("unicode_escape").decode() for c in text)
    return shortened(shown, most)
