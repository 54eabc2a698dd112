"""Drops a write at the tokens where it provably puts back what is already there.

In a causal model, two prompts that begin alike have the same cells as far as they agree. So copying a site's
cells from one to the other changes nothing there, provided that no other write, in either run, can have
reached them. The proof is from token ids: activations themselves move with a batch's shape.
"""

from functools import cache, lru_cache

from tracelang.compiler.passes.reach import NOWHERE, ends, firsts, written_tokens
from tracelang.ir.nodes import Graph, Node, OwnRead, Read, Roots, Run, Write
from tracelang.ir.program import Ragged, Region
from tracelang.models.components import order
from tracelang.models.facts import ModelFacts

Floor = tuple[int, ...]  # a token for each row


def drop_noop_writes(graph: Graph, roots: Roots, model: ModelFacts) -> Roots:
    @cache  # the runs of a sweep often share most of their writes
    def trimmed(write: Write, ids: Ragged, changed: Floor) -> tuple[Write | None, Floor]:
        """What is left of a write, and for each row, the first token that it or an earlier one has changed."""
        first_token, tokens = _unchanged_below(write, ids, changed), write.region.tokens
        if first_token is not None and (left := _share_left(tokens, first_token)) != "all":
            if left == "none":
                return None, changed
            write = graph.add(Write(write.inputs, write.span, write.region, first_token))
        return write, _least(changed, firsts(written_tokens(write)))

    def on_run(run: Run, _: Node) -> Node:
        # Under `grad`, even a write that changes no value cuts the gradient.
        if not run.causal or not run.inputs or run.traced:
            return run
        kept, changed = [], (NOWHERE,) * len(run.ids)
        for write in run.writes:
            left, changed = trimmed(write, run.ids, changed)
            if left is not None:
                kept.append(left)
        return run.with_writes(kept)

    return graph.rewrite(roots, {Run: on_run})


def _unchanged_below(write: Write, ids: Ragged, changed: Floor) -> Floor | None:
    source, target = write.value, write.region
    if isinstance(source, OwnRead) and source.is_it and source.region == target:
        return (NOWHERE,) * len(ids)
    if not isinstance(source, Read) or _but_for_tokens(source.region) != _but_for_tokens(target):
        return None
    donor = source.run
    if not donor.causal or len(donor.ids) not in (1, len(ids)):
        return None
    first_token = _least(changed, _alike(ids, donor.ids, target.tokens, source.region.tokens))
    for other in donor.writes:
        if order(other.region.site) <= order(target.site):
            first_token = _least(first_token, firsts(written_tokens(other)) * (len(ids) // len(donor.ids)))
    return first_token


def _but_for_tokens(region: Region) -> tuple[object, ...]:
    site, _, _, *rest = region
    return site, rest


@lru_cache(maxsize=1024)
def _least(first: Floor, second: Floor) -> Floor:
    return tuple(map(min, first, second))


@lru_cache(maxsize=1024)
def _share_left(tokens: Ragged, first_token: Floor) -> str:
    """Whether "all", "some" or "none" of these tokens are at or above the floor."""
    if all(low >= end for low, end in zip(first_token, ends(tokens))):
        return "none"
    return "some" if any(low > first for low, first in zip(first_token, firsts(tokens))) else "all"


@lru_cache(maxsize=4096)
def _alike(ids: Ragged, other_ids: Ragged, tokens: Ragged, other_tokens: Ragged) -> tuple[int, ...]:
    """Per row, how far the two prompts agree; 0 if the copy moves cells to other token indices."""

    def agreement(row: int) -> int:
        mine, theirs = ids[row], other_ids.of_row(row)
        if tokens[row] != other_tokens.of_row(row):
            return 0
        return next((at for at, (a, b) in enumerate(zip(mine, theirs)) if a != b), min(len(mine), len(theirs)))

    return tuple(map(agreement, range(len(ids))))
