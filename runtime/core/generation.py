"""Choosing tokens, and the keys and values that a batch keeps while it generates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tracelang.compiler.program import Generation, Keep
from tracelang.runtime.core.lanes import Kept
from tracelang.runtime.core.pointwise import seeded
from tracelang.runtime.core.schedule import Lane
from tracelang.runtime.core.values import CPU, refuse


def new_cache(lanes: Sequence[Lane], base: Kept | None, layers: int) -> Kept:
    """Our own store, filled after any writes: the model's cache would be updated before them."""
    sizes = {(lane.forward.out, lane.row): lane.stop + settings_of(lane).tokens for lane in lanes}
    cache = Kept(sizes, Keep((), tuple(range(layers))))
    if base is not None:  # the prompt's rectangle then overwrites its own part
        prompts = [lane._replace(start=0) for lane in lanes]
        ours, theirs = cache.cells(prompts), base.cells(prompts)
        for name in base.tensors:
            if name[0] != "stream":
                cache.put(name, ours, base.take(name, theirs))
    return cache


def settings_of(lane: Lane) -> Generation:
    if lane.forward.generation is None:
        raise LookupError("this forward does not generate")
    return lane.forward.generation


def choose(logits: Tensor, lanes: Sequence[Lane]) -> list[int]:
    if bool(logits.isnan().any()):
        raise refuse(
            "diverged", "The logits became NaN while generating.", "Write smaller values, or use fp32 or bf16."
        )
    chosen: list[int] = logits.argmax(-1).tolist()
    for at, lane in enumerate(lanes):
        settings = settings_of(lane)
        if settings.temperature:
            generator = seeded(
                "text", settings.seed, settings.rows[lane.row], lane.stop - len(lane.forward.ids[lane.row])
            )
            chosen[at] = _sample(logits[at].to(CPU).double(), settings, generator)
    return chosen


def _sample(logits: Tensor, settings: Generation, generator: torch.Generator) -> int:
    probabilities = ((logits - logits.max()) / settings.temperature).softmax(-1)
    if settings.top_p < 1:
        ranked, order = probabilities.sort(descending=True, stable=True)
        probabilities[order[ranked.cumsum(0) - ranked >= settings.top_p]] = 0
    # A race between tokens, which rounding in the logits almost never changes, unlike a cumulative sum.
    return int((probabilities / torch.empty_like(probabilities).exponential_(generator=generator)).argmax())


def has_ended(lane: Lane) -> bool:
    """The lane's ids include the token that was just chosen."""
    settings = settings_of(lane)
    return lane.ids[-1] in settings.stops or len(lane.ids) - len(lane.forward.ids[lane.row]) == settings.tokens
