"""Drops the writes that no read can see, and sends a read that sees none to the unpatched run.

A write can change only cells that the model computes after it, at its own token or, once attention has
come between, at a later one. What a kept write reads through `it` or `this` counts as a read.
"""

from collections import Counter
from dataclasses import replace

from tracelang.compiler.inputs.model_facts import ModelFacts
from tracelang.compiler.ir.nodes import Graph, Node, Read, Run, Tensor, reads_by_run, walk
from tracelang.compiler.passes.reach import reaches, seen_writes


def drop_unseen_writes(graph: Graph, roots: tuple[Tensor, ...], model: ModelFacts) -> tuple[Tensor, ...]:
    reads = reads_by_run(walk(roots))
    runs_on = Counter(run.ids for run in reads)

    def rule(node: Node, original: Node) -> Node:
        if isinstance(node, Run) and isinstance(original, Run) and node.inputs and node.traced is None:
            return node.with_writes(seen_writes(node, [read.cells for read in reads[original]], model.layers))
        # With no other run on these prompts, the unpatched one would only be one more to compute.
        if isinstance(node, Read) and node.run.inputs and runs_on[node.run.ids] > 1:
            run = node.run
            unseen = not any(reaches(write, node.cells, model.layers, run.causal) for write in run.writes)
            if unseen and run.traced is None and run.generation is None:
                return replace(node, inputs=(graph.add(run.with_writes(())),))
        return node

    return graph.rewrite(roots, rule)
