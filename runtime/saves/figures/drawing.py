"""What plots and pages draw alike: colour scales, and text that must fit."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import Colormap, Normalize

from tracelang.runtime.saves.results import Array

Colours = tuple[Colormap, Normalize]

MOST_WORDS = 600  # cells of a heatmap that still show their tokens


def colour_scale(values: Array, unit: str | None) -> Colours:
    """Diverging and centred on zero for signed values. Missing ones are grey."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    reach = max(-low, high) or 1.0
    signed = low < 0 or unit == "logit"
    colours = matplotlib.colormaps["RdBu_r" if signed else "Blues"].with_extremes(bad="0.75")
    return colours, Normalize(-reach if signed else low if high / 2 < low < high else 0, reach)


def ink_on(colour: Any) -> str:
    """The colour of text that can be read on this one."""
    return "white" if np.dot(colour[:3], (0.3, 0.59, 0.11)) < 0.52 else "black"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"
