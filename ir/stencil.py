"""Repeats a few operations on another operand, without the checks that its type has already passed."""

from tracelang.ir.nodes import Graph, Node, Tensor, dependants, walk


class Stencil:
    """The way from `operand` to `result`. Whatever made it must have looked at nothing of the operand but its type."""

    def __init__(self, operand: Tensor, result: Tensor):
        self._operand, self._result = operand, result
        self._steps = dependants(walk([result], lambda node: () if node is operand else node.inputs), [operand])

    def on(self, graph: Graph, operand: Tensor) -> Tensor:
        """The result for another operand of the same type."""
        made: dict[Node, Node] = {self._operand: operand}
        for step in self._steps:
            made[step] = graph.add(step.on(tuple(map(made.get, step.inputs, step.inputs))))
        return made[self._result]  # type: ignore[return-value]
