"""Drops a write at the tokens where it provably puts back what is already there.

In a causal model, two prompts that begin alike have the same cells as far as they agree. So copying a site's
cells from one to the other changes nothing there, provided that no other write, in either run, can have
reached them. The proof is from token ids: activations themselves move with a batch's shape.
"""

from dataclasses import replace
from functools import lru_cache

from tracelang.compiler.components import order
from tracelang.compiler.inputs.model_facts import ModelFacts
from tracelang.compiler.ir.nodes import Graph, Live, Node, Read, Run, Tensor, Write
from tracelang.compiler.ir.types import Ragged
from tracelang.compiler.passes.reach import NOWHERE, ends, firsts, written_tokens


def drop_noop_writes(graph: Graph, roots: tuple[Tensor, ...], model: ModelFacts) -> tuple[Tensor, ...]:
    def rule(node: Node, _: Node) -> Node:
        # Under `grad`, even a write that changes no value cuts the gradient.
        if not isinstance(node, Run) or not node.causal or not node.inputs or node.traced:
            return node
        kept = []
        changed = (NOWHERE,) * len(node.ids)  # per row, the first token that an earlier write has changed
        for write in node.writes:
            floor = _unchanged_below(write, node, changed)
            if floor is not None:
                tokens = write.cells.selection.tokens
                if all(low >= end for low, end in zip(floor, ends(tokens))):
                    continue
                if any(low > first for low, first in zip(floor, firsts(tokens))):
                    write = graph.add(replace(write, floor=floor))
            kept.append(write)
            changed = tuple(map(min, changed, firsts(written_tokens(write))))
        return node.with_writes(kept)

    return graph.rewrite(roots, rule)


def _unchanged_below(write: Write, run: Run, changed: tuple[int, ...]) -> tuple[int, ...] | None:
    source, target = write.value, write.cells
    if isinstance(source, Live) and source.is_it and source.cells == target:
        return (NOWHERE,) * len(run.ids)
    if not isinstance(source, Read) or not source.run.causal or len(source.run.ids) not in (1, len(run.ids)):
        return None
    if source.cells._replace(selection=target.selection) != target:
        return None
    floor = map(min, changed, _alike(run.ids, source.run.ids, target.selection.tokens, source.cells.selection.tokens))
    for other in source.run.writes:
        if order(other.cells.site) <= order(target.site):
            floor = map(min, floor, firsts(written_tokens(other)) * (len(run.ids) // len(source.run.ids)))
    return tuple(floor)


@lru_cache(maxsize=4096)
def _alike(ids: Ragged, other_ids: Ragged, tokens: Ragged, other_tokens: Ragged) -> tuple[int, ...]:
    """Per row, how far the two prompts agree; 0 if the copy moves cells to other token indices."""

    def agreement(row: int) -> int:
        mine, theirs = ids[row], other_ids.of_row(row)
        if tokens[row] != other_tokens.of_row(row):
            return 0
        return next((at for at, (a, b) in enumerate(zip(mine, theirs)) if a != b), min(len(mine), len(theirs)))

    return tuple(map(agreement, range(len(ids))))
