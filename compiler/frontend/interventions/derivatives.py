"""Questions about a graph that `grad` and `fit` share: what depends on a value, and what a gradient reaches."""

from collections.abc import Iterable

from tracelang.compiler.frontend.interventions.tensors import COMPARISONS
from tracelang.compiler.passes.reach import seen_writes
from tracelang.ir.nodes import Backward, Fit, Node, Op, Read, Write, walk

_FLAT_OPS = ("top", "argmax", "passes", "row_status", "locate", "text", "text_test", "pca")
_FLAT_OPTIONS = (*COMPARISONS, "and", "or", "not", "//", "match", "rank")


def mixes_rows(node: Node) -> bool:
    if not isinstance(node, Op):
        return False
    if node.name in ("reduce", "top"):
        is_across = "row" in node.options[1]
    elif node.name in ("pick", "argmax"):
        is_across = node.options[0] == "row"
    else:
        is_across = node.name in ("reduce_groups", "shuffle", "pca")
    return is_across and any("row" in each.type.names for each in node.operands if hasattr(each, "type"))


def reached_by_gradient(root: Node, layers: int) -> set[Node]:
    def inputs(node: Node) -> Iterable[Node]:
        if isinstance(node, (Fit, Backward)):
            return ()
        if isinstance(node, Read):
            return (*seen_writes(node.run, [node.region], layers), node.run)
        if isinstance(node, Op):
            flat = node.name in ("unary", "binary", "metric") and node.options[0] in _FLAT_OPTIONS
            return () if flat or node.name in _FLAT_OPS else node.inputs[:1] if node.name == "mask" else node.inputs
        return node.inputs if isinstance(node, Write) else ()

    return set(walk([root], inputs))
