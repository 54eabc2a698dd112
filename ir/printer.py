"""The IR as text, one node a line. For tests of passes, and for debugging."""

from collections.abc import Sequence

from tracelang.ir.nodes import Node, Op, OwnRead, Read, Run, Tensor, Write, walk
from tracelang.ir.program import Region
from tracelang.models.components import describe


def print_graph(roots: Sequence[Tensor]) -> str:
    names: dict[Node, str] = {}
    lines = []
    for node in walk(roots):
        names[node] = f"%{len(names)}"
        inputs = "".join(f" {names[each]}" for each in node.inputs)
        dims = f" : ({', '.join(f'{d.name} {len(d)}' for d in node.type.dims)})" if isinstance(node, Tensor) else ""
        lines.append(f"{names[node]} = {_head(node)}{inputs}{dims}")
    return "\n".join(lines)


def _head(node: Node) -> str:
    if isinstance(node, Op):
        return " ".join([node.name, *(option for option in node.options if isinstance(option, str))])
    if isinstance(node, OwnRead):
        return f"{'it' if node.is_it else 'this'} {_region(node.region)}"
    if isinstance(node, Write):
        return f"write {_region(node.region)}" + (f" from {list(node.first_token)}" if node.first_token else "")
    return f"read {_region(node.region)}" if isinstance(node, Read) else "run" if isinstance(node, Run) else "?"


def _region(region: Region) -> str:
    heads = f" heads {list(region.heads)}" if region.heads else ""
    return f"{describe(region.site)}{heads} @ {list(region.tokens[0])}"
