"""Draws heatmaps, with Matplotlib for a plot and as HTML for a page."""

import base64
import io
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import matplotlib.image
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import SubFigure

from tracelang.errors import counted
from tracelang.ir.manifest import MOST_PANELS
from tracelang.runtime.saves.disk_storage import Array
from tracelang.runtime.saves.figures.drawing import (
    MOST_TICKS,
    MOST_WORDS,
    Colours,
    colour_scale,
    data_uri,
    drawable,
    ink_on,
    set_ticks,
    tick_margin,
)
from tracelang.runtime.saves.figures.figure import Html, PageLimits
from tracelang.runtime.saves.figures.grids import Grid, Scale
from tracelang.runtime.saves.figures.templates import macro

_LONGEST_SIDE = 4096
_WIDTH = 900  # of the page's column, in CSS pixels
_LINE = 13  # the height of a label, in CSS pixels
_MOST_LABELLED = 16  # with more panels than this, a page leaves out their tick labels


def size(grid: Grid) -> tuple[float, float]:
    """The width and height that `draw` needs, in inches."""
    *facets, rows, columns = _panels_first(grid).scales
    width, height = (
        min(max(len(scale.ticks) * (0.17 if facets else 0.3), 1.6), 3.5 if facets else 9) for scale in (columns, rows)
    )
    width = width if grid.words is None else max(width, min(0.7 * len(columns.ticks), 14))
    across, down = _arrangement(len(facets[0].ticks) if facets else 1)
    return across * (width + 0.15) + 1.6 + tick_margin(rows), down * (height + 0.35) + 0.4 + tick_margin(columns)


def draw(canvas: SubFigure, grid: Grid) -> None:
    """Draws a grid of up to three scales. The third gives a panel for each of its items."""
    grid = _panels_first(grid)
    *facets, rows, columns = grid.scales
    means = np.ma.masked_invalid(grid.means if facets else grid.means[None])
    colours, norm = colour_scale(grid.means, grid.unit)
    across, down = _arrangement(len(means))
    panels = canvas.subplots(down, across, squeeze=False).ravel()
    for at, axes in enumerate(panels):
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
            axes.text(x, y, drawable(word, 12), ha="center", va="center", fontsize=7, color=ink)
        axes.spines[:].set(visible=True, linewidth=0.5)
        for axis, scale, shown in (
            (axes.yaxis, rows, at % across == 0),
            (axes.xaxis, columns, at + across >= len(means)),
        ):
            set_ticks(
                axis,
                scale if shown else Scale("", [], None),
                rotate=axis is axes.xaxis,
                most=20 if facets else MOST_TICKS,
            )
            axis.set_label_text(drawable(scale.name) if shown else "")
        if facets:
            axes.set_title(drawable(f"{facets[0].name} = {facets[0].ticks[at]}", 40), fontsize=9)
    canvas.colorbar(
        image, ax=panels.tolist(), label=drawable(grid.label, 80), aspect=25 * down**0.5
    ).outline.set_linewidth(0.5)


def _arrangement(count: int) -> tuple[int, int]:
    across = count if count <= 4 else math.ceil(math.sqrt(count))
    return across, math.ceil(count / across)


def _panels_first(grid: Grid) -> Grid:
    """Moves the scale that gives the panels to the front. An attention pattern's queries and keys stay in one panel."""
    order = list(range(len(grid.scales)))
    if len(order) > 2:
        first = min(order, key=lambda at: (len(grid.scales[at].ticks) > MOST_PANELS, grid.scales[at].is_ragged))
        order.sort(key=lambda at: at != first)
    return _transposed(grid, order)


def _tokens_last(grid: Grid) -> Grid:
    """Moves the scales of tokens to the end, if there are panels, so that they become the sides of each panel."""
    ragged = [scale.is_ragged for scale in grid.scales]
    return _transposed(grid, sorted(range(len(ragged)), key=lambda at: ragged[at] and len(ragged) > 2))


def _transposed(grid: Grid, order: list[int]) -> Grid:
    """Reorders a grid's scales, and adds blank ones in front until it has two."""
    scales = [Scale("", [""], None)] * (2 - len(order)) + [grid.scales[at] for at in order]

    def arranged(array: Array) -> Array:
        return array.transpose(order).reshape([len(scale.ticks) for scale in scales])

    words = None if grid.words is None else arranged(grid.words)
    return grid._replace(scales=scales, means=arranged(grid.means), errors=arranged(grid.errors), words=words)


class Legend(NamedTuple):
    low: float
    high: float
    gradient: str  # the colours of a CSS gradient


class Side(NamedTuple):
    name: str
    ticks: list[str]
    cell: int  # in pixels
    step: int  # every so many cells have a label
    turned: bool  # whether the labels run vertically


class Panel(NamedTuple):
    title: str
    short_title: str
    image: str
    values: str  # little-endian fp32, row by row, in base64
    errors: str
    words: list[tuple[str, str]]  # each with its colour


class Heatmaps(NamedTuple):
    rows: Side
    columns: Side
    panels: list[Panel]
    facets: str
    labelled: bool
    across: int | None  # the number of panels in a line, if they form a grid
    legend: Legend


def legend_of(colours: Colours) -> Legend:
    palette, norm = colours
    return Legend(norm.vmin or 0.0, norm.vmax or 0.0, ",".join(to_hex(palette(at / 10)) for at in range(11)))


def html(grids: Iterable[tuple[str, Grid]], colours: Colours, limits: PageLimits, opened: bool = True) -> Html:
    """Shows captioned grids until the limits are reached. With `opened`, the first is not folded away.

    Each panel is an image with one pixel for each cell, and carries the numbers that hovering shows.
    """
    shown, notes = [], []
    panels, cells = limits.panels, limits.cells
    for caption, grid in grids:
        grid = _tokens_last(grid)
        *facets, height, width = grid.means.shape
        if max(height, width) > _LONGEST_SIDE:
            notes.append(f"A heatmap of {height:,} × {width:,} cells is too large to draw.")
            break
        count, fitting = math.prod(facets), min(panels, cells // (height * width))
        if fitting:
            shown.append((caption, _heatmaps(grid, colours, fitting)))
        if fitting < count:
            whose = f" ({caption})" if caption else ""
            notes.append(f"Heatmaps stop after {fitting:,} of {counted(count, 'panel')}{whose}, for room.")
            break
        panels, cells = panels - count, cells - count * height * width
    return Html(macro("captioned_heatmaps", shown, opened), notes)


def _heatmaps(grid: Grid, colours: Colours, most_panels: int) -> Heatmaps:
    """Lays out the first panels of a grid. Its last two scales are the sides of each panel."""
    *facets, rows, columns = grid.scales
    count = math.prod(len(scale.ticks) for scale in facets)
    worded = grid.words is not None and grid.means.size <= MOST_WORDS
    labelled = count <= _MOST_LABELLED or worded
    across = None if labelled or len(facets) < 2 or len(facets[-1].ticks) > 16 else len(facets[-1].ticks)
    room = _WIDTH - 140 if count == 1 else 280 if labelled else _WIDTH // (across or 8) - 7
    width = 76 if worded else max(1, min(room // len(columns.ticks), 40))
    height = 24 if worded else max(1, min(max(width, _LINE * labelled), room // len(rows.ticks), 30))
    width = height if all(scale.is_ragged for scale in (rows, columns)) else width
    indices = itertools.islice(np.ndindex(grid.means.shape[:-2]), most_panels)
    panels = [_panel(grid, index, colours, worded) for index in indices]
    names = " · ".join(scale.name for scale in facets)
    return Heatmaps(_side(rows, height), _side(columns, width), panels, names, labelled, across, legend_of(colours))


def _side(scale: Scale, cell: int) -> Side:
    turned = 7 * max(map(len, scale.ticks)) > cell
    return Side(scale.name, scale.ticks, cell, math.ceil(_LINE / cell), turned)


def _panel(grid: Grid, index: tuple[int, ...], colours: Colours, worded: bool) -> Panel:
    palette, norm = colours
    means, errors = grid.means[index], grid.errors[index]
    pixels, stream = palette(norm(np.ma.masked_invalid(means)), bytes=True), io.BytesIO()
    matplotlib.image.imsave(stream, pixels, format="png", origin="upper", dpi=96, metadata={"Software": None})  # type: ignore[dict-item]
    words = grid.words[index].ravel() if worded and grid.words is not None else ()
    return Panel(
        ", ".join(f"{scale.name} {scale.ticks[at]}" for scale, at in zip(grid.scales, index)),
        " · ".join(scale.ticks[at] for scale, at in zip(grid.scales, index)),
        data_uri("png", stream.getvalue()),
        _packed(means),
        _packed(errors) if np.isfinite(errors).any() else "",
        [(word, ink_on((pixel / 255).tolist())) for word, pixel in zip(words, pixels.reshape(-1, 4))],
    )


def _packed(values: Array) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()
