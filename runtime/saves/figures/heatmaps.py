"""A page's heatmaps. Each is an image with one pixel for each cell, beside the numbers that hovering shows."""

import base64
import io
import itertools
import math
from typing import NamedTuple

import matplotlib.image
import numpy as np
from matplotlib.colors import to_hex

from tracelang.runtime.saves.figures.drawing import MOST_WORDS, Colours, ink_on
from tracelang.runtime.saves.figures.grids import Grid, Scale
from tracelang.runtime.saves.results import Array

LONGEST_SIDE = 4096
_WIDTH = 900  # of the page's column, in CSS pixels
_LINE = 13  # the room that a label needs
_MOST_LABELLED = 16


class Legend(NamedTuple):
    low: float
    high: float
    stops: str


class Side(NamedTuple):
    name: str
    ticks: list[str]
    cell: int  # in pixels
    step: int  # every so many cells have a label
    turned: bool


class Panel(NamedTuple):
    title: str
    short_title: str
    image: str
    values: str  # little-endian fp32, row by row, in base64
    errors: str
    words: list[tuple[str, str]]  # each with its ink


class Heatmaps(NamedTuple):
    rows: Side
    columns: Side
    panels: list[Panel]
    facets: str
    labelled: bool
    across: int | None  # where the panels form a grid of their own
    legend: Legend


def legend_of(colours: Colours) -> Legend:
    palette, norm = colours
    return Legend(norm.vmin or 0.0, norm.vmax or 0.0, ",".join(to_hex(palette(at / 10)) for at in range(11)))


def data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def sides_last(grid: Grid) -> Grid:
    """At least two scales, of which the last two are a panel's. A pattern's queries and keys stay together."""
    ragged = [scale.is_ragged for scale in grid.scales]
    order = sorted(range(len(ragged)), key=lambda at: ragged[at] and len(ragged) > 2)
    scales = [Scale("", [""], None)] * (2 - len(order)) + [grid.scales[at] for at in order]

    def arranged(array: Array) -> Array:
        return array.transpose(order).reshape([len(scale.ticks) for scale in scales])

    words = None if grid.words is None else arranged(grid.words)
    return grid._replace(scales=scales, means=arranged(grid.means), errors=arranged(grid.errors), words=words)


def heatmaps(grid: Grid, colours: Colours, most_panels: int) -> Heatmaps:
    """The first panels of a grid that `sides_last` has arranged."""
    *facets, rows, columns = grid.scales
    count = math.prod(len(scale.ticks) for scale in facets)
    worded = grid.words is not None and grid.means.size <= MOST_WORDS
    labelled = count <= _MOST_LABELLED or worded
    across = None if labelled or len(facets) < 2 or len(facets[-1].ticks) > 16 else len(facets[-1].ticks)
    room = _WIDTH - 140 if count == 1 else 280 if labelled else _WIDTH // (across or 8) - 7
    width = 76 if worded else max(1, min(room // len(columns.ticks), 40))
    height = 24 if worded else max(1, min(max(width, _LINE * labelled), room // len(rows.ticks), 30))
    width = height if all(scale.is_ragged for scale in (rows, columns)) else width
    places = itertools.islice(np.ndindex(grid.means.shape[:-2]), most_panels)
    panels = [_panel(grid, place, colours, worded) for place in places]
    names = " · ".join(scale.name for scale in facets)
    return Heatmaps(_side(rows, height), _side(columns, width), panels, names, labelled, across, legend_of(colours))


def _side(scale: Scale, cell: int) -> Side:
    turned = 7 * max(map(len, scale.ticks)) > cell
    return Side(scale.name, scale.ticks, cell, math.ceil(_LINE / cell), turned)


def _panel(grid: Grid, place: tuple[int, ...], colours: Colours, worded: bool) -> Panel:
    palette, norm = colours
    means, errors = grid.means[place], grid.errors[place]
    pixels, stream = palette(norm(np.ma.masked_invalid(means)), bytes=True), io.BytesIO()
    matplotlib.image.imsave(stream, pixels, format="png", origin="upper", dpi=96, metadata={"Software": None})  # type: ignore[dict-item]
    words = grid.words[place].ravel() if worded and grid.words is not None else ()
    return Panel(
        ", ".join(f"{scale.name} {scale.ticks[at]}" for scale, at in zip(grid.scales, place)),
        " · ".join(scale.ticks[at] for scale, at in zip(grid.scales, place)),
        data_uri("png", stream.getvalue()),
        _packed(means),
        _packed(errors) if np.isfinite(errors).any() else "",
        [(word, ink_on(pixel / 255)) for word, pixel in zip(words, pixels.reshape(-1, 4))],
    )


def _packed(values: Array) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()
