"""The checks of a graph that `grad` and `fit` share."""

from collections.abc import Iterable

from tracelang.compiler.passes.reach import seen_writes
from tracelang.ir.nodes import Backward, Fit, Node, Op, Read, Write, walk


def mixes_rows(node: Node) -> bool:
    return isinstance(node, Op) and "row" in node.op.mixes


def reached_by_gradient(root: Node, layers: int) -> set[Node]:
    def inputs(node: Node) -> Iterable[Node]:
        if isinstance(node, (Fit, Backward)):
            return ()
        if isinstance(node, Read):
            return (*seen_writes(node.run, [node.region], layers), node.run)
        if isinstance(node, Op):
            return node.inputs if node.op.has_gradient else ()
        return node.inputs if isinstance(node, Write) else ()

    return set(walk([root], inputs))
