"""Checks what every pass must preserve. A failure here is a fault of ours, never of the document."""

from collections.abc import Sequence
from itertools import filterfalse

from tracelang.compiler.components import order
from tracelang.compiler.ir.nodes import Node, Op, Read, Run, Tensor, Write, is_live, live_reads, walk
from tracelang.errors import refusal


def verify(roots: Sequence[Tensor], before: Sequence[Tensor], stage: str, sound: set[Node]) -> None:
    """Nodes never change, so those in `sound` are not looked at again. The others are added to it."""
    unseen = walk(filterfalse(sound.__contains__, roots), lambda node: filterfalse(sound.__contains__, node.inputs))
    faults = list(filter(None, map(_fault, unseen)))
    sound.update(unseen)
    if any(new.type is not old.type and new.type.dims != old.type.dims for new, old in zip(roots, before, strict=True)):
        faults.append("a result's dimensions changed")
    if any(map(is_live, roots)):
        faults.append("a result needs `it` or `this`")
    if faults:
        message = f"After `{stage}`, {faults[0]}."
        raise refusal("internal_error", message, "Please report this. `--no-optimize` may avoid it.")


def _fault(node: Node) -> str | None:
    if isinstance(node, Run):
        sites = [order(write.cells.site) for write in node.writes]
        if sites != sorted(sites) or any(len(w.cells.selection.tokens) != len(node.ids) for w in node.writes):
            return "a run's writes are out of order, or for other rows"
    elif isinstance(node, Write):
        if not set(node.value.type.names) <= set(node.cells.dims):
            return "a write's value has a dimension that its place lacks"
        if any(order(cells.site) > order(node.cells.site) for cells in live_reads(node)):
            return "a write reads a later site"
    elif isinstance(node, Read):
        if node.type.names != node.cells.dims or len(node.cells.selection.tokens) != len(node.run.ids):
            return "a read does not fit its run"
    elif isinstance(node, Op) and not node.type.live and any(map(is_live, node.inputs)):
        return f"`{node.name}` hides that it needs `it` or `this`"
    return None
