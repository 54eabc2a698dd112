"""Values at each token, as the prompt's own text in colour."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_hex

from tracelang.ir.locating import text_and_offsets
from tracelang.ir.manifest import Positions, Series
from tracelang.ir.program import ABSENT, ELIGIBLE, REASONS
from tracelang.runtime.saves.figures.drawing import Colours, ink_on
from tracelang.runtime.saves.figures.grids import positions_of
from tracelang.runtime.saves.results import Finished, axis_labels, of_row


class Token(NamedTuple):
    text: str
    position: int
    value: float | str | None = None  # a reason if it is ineligible; None if it was not measured
    word: str = ""  # what `top_tokens` found there
    colour: str = ""
    ink: str = ""


class Passage(NamedTuple):
    caption: str
    tokens: list[Token]


def passages(series: Series, finished: Finished, dim: str, colours: Colours) -> Iterator[Passage]:
    """Row by row, one for each point and each item of the other dimensions."""
    palette, norm = colours
    first = series.points[0].layout
    for row in range(len(first.example_ids)) if "row" in first.dims else (None,):
        for point in series.points:
            layout, result = point.layout, finished.results[point.output]
            positions = positions_of(layout, dim)
            if positions is None:
                continue
            places, texts = of_row(positions, row), _texts(positions, row, finished.decode)
            others = [at for at, name in enumerate(layout.dims) if name not in ("row", dim)]
            for picked in np.ndindex(*(result.data.shape[at] for at in others)):
                chosen = dict(zip(others, picked))
                index = tuple(
                    chosen.get(at, row if name == "row" else slice(None)) for at, name in enumerate(layout.dims)
                )
                values, found = result.data[index], result.extras.get("token")
                shades = palette(norm(np.ma.masked_invalid(values)))
                tokens = {place: Token(text, place) for place, text in texts.items()}
                for at, (place, state) in enumerate(zip(places, result.state[index].tolist())):
                    text = texts.get(place, f" ({place})")
                    if state == ELIGIBLE:
                        word = "" if found is None else finished.decode([int(found[index][at])])
                        shade = shades[at]
                        tokens[place] = Token(text, place, float(values[at]), word, to_hex(shade), ink_on(shade))
                    elif state != ABSENT:
                        tokens[place] = Token(text, place, REASONS[state])
                labels = {} if row is None or len(layout.example_ids) == 1 else {"row": layout.example_ids[row]}
                named = axis_labels(series, point) | {layout.dims[at]: layout.labels[at][chosen[at]] for at in others}
                yield Passage(", ".join(f"{k} {v}" for k, v in (labels | named).items()), list(tokens.values()))


def _texts(positions: Positions, row: int | None, decode: Callable[[Sequence[int]], str]) -> dict[int, str]:
    """By position: the row's whole text, or after a mean over rows, the first row's at the positions that were kept."""
    if positions.ids is None:
        return dict(zip(of_row(positions, row), _pieces(positions.ticks, decode)))
    return dict(enumerate(_pieces(positions.ids[row or 0 if len(positions.ids) > 1 else 0], decode)))


def _pieces(ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> list[str]:
    """A character whose bytes lie in several tokens is shown in the last of them."""
    text, offsets = text_and_offsets(ids, decode)
    starts = [start for start, _ in offsets]
    return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)])]
