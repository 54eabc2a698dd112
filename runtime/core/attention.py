"""Attention over flat tokens, with its interiors open to reads and writes.

Blocks see one long sequence of tokens from many rows and points, so no matrix product is spent on padding.
Only attention has to know which tokens belong together, and what came before them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tracelang.compiler.program import Site
from tracelang.runtime.core.engine import Taps


class EqualRows:
    """A batch of whole rows of one length, under the model's own mask."""

    def __init__(self, count: int, length: int):
        self.shape = (count, length)

    def bundled(self) -> None:
        return None

    def padded(self, flat: Tensor) -> Tensor:
        return flat.unflatten(0, self.shape)  # type: ignore[no-any-return]

    def flat(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)

    def keys_and_values(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.padded(key), self.padded(value)

    def visible(self, layer: int, mask: Tensor | None, device: torch.device) -> Tensor:
        count, length = self.shape
        seen = torch.ones((), dtype=torch.bool, device=device) if mask is None else mask[:, 0] == 0
        return seen.expand(count, length, length)


def attend(
    lanes: Any,
    taps: Taps,
    layer: int,
    projected: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    scaling: float,
    softcap: float | None,
    eager: bool,
    fp32_scores: bool,
) -> Tensor:
    """From queries, keys and values as transformers passes them, to z as (token, head, feature)."""
    names = ("attention_query", "attention_key", "attention_value")
    query, key, value = (
        taps.visit(Site(name, layer), each.transpose(1, 2).flatten(0, 1)) for name, each in zip(names, projected)
    )
    settings = (taps, layer, mask, scaling, softcap, eager, fp32_scores)
    bundled = None if eager or torch.is_grad_enabled() else lanes.bundled()
    z = None if bundled is None else _mixed(bundled, query, key, value, *settings)
    if z is None or not bool(z.sum(dtype=torch.float32).isfinite()):  # one lane's NaN may have spoiled its bundle
        z = _mixed(lanes, query, key, value, *settings)
    return taps.visit(Site("attention_z", layer), z)


def _mixed(
    lanes: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    taps: Taps,
    layer: int,
    mask: Tensor | None,
    scaling: float,
    softcap: float | None,
    eager: bool,
    fp32_scores: bool,
) -> Tensor:
    heads, groups = query.shape[1], query.shape[1] // key.shape[1]
    key, value = (each.transpose(1, 2) for each in lanes.keys_and_values(layer, key, value))
    visible = lanes.visible(layer, mask, query.device)  # (lane, query, key)
    count, queries, keys = visible.shape
    # The heads that share a key head become more queries of it, so that keys are never repeated.
    query = lanes.padded(query).transpose(1, 2).reshape(count, heads // groups, groups * queries, -1)
    if eager:
        scores = (query.float() @ key.float().mT if fp32_scores else query @ key.mT) * scaling
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.reshape(count, heads, queries, keys).masked_fill(~visible[:, None], -math.inf)
        scores = _visit_pattern(lanes, taps, Site("attention_scores", layer), scores, visible)
        probs = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
        probs = _visit_pattern(lanes, taps, Site("attention_probs", layer), probs, visible)
        mixed = probs.reshape(count, heads // groups, groups * queries, keys) @ value
    else:
        repeated = (visible.repeat(1, groups, 1) if groups > 1 else visible)[:, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, repeated, scale=scaling)
    z: Tensor = lanes.flat(mixed.reshape(count, heads, queries, -1).transpose(1, 2))
    return z


def _visit_pattern(lanes: Any, taps: Taps, site: Site, pattern: Tensor, visible: Tensor) -> Tensor:
    if not taps.wants(site):
        return pattern
    flat = lanes.flat(pattern.transpose(1, 2))
    visited = taps.visit(site, flat, lanes.flat(visible))
    return pattern if visited is flat else lanes.padded(visited).transpose(1, 2)
