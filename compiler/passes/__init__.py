"""The optimizer. Each pass is exact apart from rounding, and states a condition on the graph alone.

Equal work is shared, and what no save needs is dropped, before any pass runs: equal nodes are one node, and
only those that a result reaches are ever visited.
"""

from collections.abc import Callable

from tracelang.compiler.inputs.model_facts import ModelFacts
from tracelang.compiler.ir.nodes import Graph, Node, Tensor
from tracelang.compiler.ir.verify import verify
from tracelang.compiler.passes.drop_noop_writes import drop_noop_writes
from tracelang.compiler.passes.drop_unseen_writes import drop_unseen_writes
from tracelang.compiler.passes.narrow_head import narrow_head

Roots = tuple[Tensor, ...]

PASSES: tuple[Callable[[Graph, Roots, ModelFacts], Roots], ...] = (drop_noop_writes, drop_unseen_writes, narrow_head)


def optimize(graph: Graph, roots: Roots, model: ModelFacts, optimizing: bool) -> Roots:
    sound: set[Node] = set()
    verify(roots, roots, "the front end", sound)
    for rewrite in PASSES if optimizing else ():
        before, roots = roots, rewrite(graph, roots, model)
        verify(roots, before, rewrite.__name__, sound)
    return roots
