"""Turns the graph into a list of instructions, in an order that lets each activation be freed soon."""

from collections.abc import Iterable, Sequence
from typing import Any

from tracelang.compiler import program as p
from tracelang.compiler.inputs.model_facts import ModelFacts
from tracelang.compiler.ir import nodes as ir
from tracelang.compiler.ir.nodes import Backward, Fit, Node, Op, Read, Run, Tensor, walk
from tracelang.compiler.ir.types import Ragged
from tracelang.compiler.lower.cone import Cone, kept_cells, writes_within
from tracelang.compiler.lower.stages import Stage, staged


def emit(
    roots: tuple[Tensor, ...], cones: dict[Run, Cone], model: ModelFacts, in_windows: bool
) -> tuple[tuple[p.Instruction, ...], tuple[p.Output, ...]]:
    """A run with no cone becomes the model's own whole forward pass."""
    emitter = _Emitter(cones, model)
    nodes = emitter.in_order(roots)
    instructions = emitter.instructions(staged(nodes, roots, emitter.needs, emitter.cells) if in_windows else nodes)
    return instructions, tuple(p.Output(emitter.slot(root), root.type.names) for root in roots)


class _Emitter:
    def __init__(self, cones: dict[Run, Cone], model: ModelFacts):
        self.cones, self.model = cones, model
        self._slots: dict[Any, int] = {}
        self._plain: dict[Ragged, p.PerRow] = {}
        self._needs: dict[Node, tuple[Node, ...]] = {}
        self._inside: dict[Node, list[list[Node]]] = {}

    def slot(self, key: Any) -> int:
        return self._slots.setdefault(key, len(self._slots))

    def writes(self, run: Run) -> Iterable[ir.Write]:
        cone = self.cones.get(run)
        return run.writes if cone is None else writes_within(run, cone.rectangle, self.model.layers)

    def needs(self, node: Node) -> tuple[Node, ...]:
        """What must be computed before this node, leaving out what is computed inside it."""
        if not isinstance(node, Run | Fit | Backward):
            return node.inputs
        if node not in self._needs:
            found = self._run_needs(node) if isinstance(node, Run) else self._block_needs(node)
            self._needs[node] = tuple(dict.fromkeys(found))
        return self._needs[node]

    def _run_needs(self, run: Run) -> list[Node]:
        cone = self.cones.get(run)
        found: list[Node] = [cone.base] if cone and cone.base else []
        for write in self.writes(run):
            found += (
                [each for part in ir.live_part(write) for each in part.inputs]
                if ir.is_live(write.value)
                else [write.value]
            )
        found += run.inputs[-1:] if run.filtered else ()
        return [each for each in found if not ir.is_live(each)]

    def _block_needs(self, node: Fit | Backward) -> list[Node]:
        """Only what changes with the weights, or needs the traced run, is computed again for each batch."""
        if isinstance(node, Fit):
            blocks = [ir.dependants(walk([goal], self.needs), node.weights, self.needs) for goal in node.goals]
        else:
            blocks = [[node.run, *ir.dependants(walk(node.inputs[:1], self.needs), [node.run], self.needs)]]
        self._inside[node] = blocks
        inside = {each for block in blocks for each in block}
        wanted = [*node.inputs, *(need for block in blocks for each in block for need in self.needs(each))]
        return [each for each in wanted if each not in inside]

    def in_order(self, roots: tuple[Tensor, ...]) -> list[Node]:
        """Each run is followed at once by the small values that it completes, such as its metrics.

        Otherwise a second save would hold every point's activations until the first had finished its sweep.
        """
        results = set(roots)
        latest: dict[Node, int] = {}
        goals: list[list[Node]] = [[]]
        for node in walk(roots, self.needs):
            if isinstance(node, Run | Fit | Backward):
                latest[node] = len(goals)
                goals.append([node])
            else:
                latest[node] = max((latest[each] for each in node.inputs), default=0)
                if node in results or (ir.is_small(node) and latest[node]):
                    goals[latest[node]].append(node)
        return walk((node for group in goals for node in group), self.needs)

    def cells(self, node: Node) -> int:
        """Of a value, or of what a base run keeps."""
        if isinstance(node, Tensor):
            return node.type.cells
        cone = self.cones.get(node) if isinstance(node, Run) else None
        return kept_cells(cone.rectangle, cone.keep, self.model) if cone and cone.keep else 0

    def instructions(
        self, nodes: Sequence[Node | Stage], probes: Sequence[ir.Gradient] = ()
    ) -> tuple[p.Instruction, ...]:
        reads = ir.reads_by_run(node for node in nodes if isinstance(node, Read))
        gradients: dict[Node, list[ir.Gradient]] = {}
        for node in nodes:
            if isinstance(node, ir.Gradient):
                gradients.setdefault(node.inputs[0], []).append(node)
        made: list[p.Instruction] = []
        for node in nodes:
            if isinstance(node, Op):
                made.append(self.compute(node))
            elif isinstance(node, Run):
                made.append(self.forward(node, reads.get(node, []), probes if node.traced else ()))
            elif isinstance(node, Backward):
                made.append(self.differentiate(node, gradients[node]))
            elif isinstance(node, Fit):
                made.append(self.train(node))
            elif isinstance(node, Stage):
                made.append(self.windows(node))
        return tuple(made)

    def windows(self, stage: Stage) -> p.Windows:
        pooled = {self.slot(node): self.compute(node) for node in stage.pooled if isinstance(node, Op)}
        steps = list(self.instructions(stage.nodes))
        needed = {slot for step in steps for slot in step.args}
        for at, step in enumerate(steps):
            if step.out in pooled:
                steps[at] = p.Compute(step.out, "same", step.args, (), 0)
            elif isinstance(step, p.Forward) and step.out not in needed:  # it is a base only in another stage
                steps[at] = step._replace(keep=None)
        joined, saved, args = (tuple(map(self.slot, nodes)) for nodes in (stage.joined, stage.saved, stage.needs))
        cells = sum(map(self.cells, (*stage.joined, *stage.pooled)))
        return p.Windows(
            self.slot(object()),
            stage.rows,
            tuple(steps),
            joined,
            saved,
            tuple(pooled.values()),
            stage.held,
            args,
            cells,
        )

    def compute(self, op: Op) -> p.Compute:
        options = tuple(self.plain(each) if isinstance(each, Ragged) else each for each in op.options)
        return p.Compute(self.slot(op), op.name, tuple(map(self.slot, op.inputs)), options, op.type.cells)

    def forward(self, run: Run, reads: Sequence[Read], probes: Sequence[ir.Gradient]) -> p.Forward:
        cone = self.cones.get(run)
        return p.Forward(
            out=self.slot(run),
            ids=self.plain(run.ids),
            patches=tuple(map(self.patch, self.writes(run))),
            captures=tuple(map(self.capture, reads)),
            included=self.slot(run.inputs[-1]) if run.filtered else None,
            rectangle=cone.rectangle if cone else None,
            base=self.slot(cone.base) if cone and cone.base else None,
            keep=cone.keep if cone else None,
            args=tuple(map(self.slot, self.needs(run))),
            cells=sum(map(self.cells, (run, *reads))),
            generation=run.generation,
            probes=tuple(map(self.capture, probes)),
        )

    def differentiate(self, backward: Backward, gradients: list[ir.Gradient]) -> p.Differentiate:
        steps = self.instructions(self._inside[backward][0], gradients)
        forward = next(step for step in steps if isinstance(step, p.Forward))
        args, cells = tuple(map(self.slot, self.needs(backward))), sum(each.type.cells for each in gradients)
        return p.Differentiate(self.slot(backward), p.Block(steps, self.slot(backward.inputs[0])), forward, args, cells)

    def train(self, fit: Fit) -> p.Train:
        loss, *watch = (
            p.Block(self.instructions(nodes), self.slot(goal)) for nodes, goal in zip(self._inside[fit], fit.goals)
        )
        weights, args = (tuple(map(self.slot, nodes)) for nodes in (fit.weights, self.needs(fit)))
        cells = sum(weight.type.cells for weight in fit.weights)
        return p.Train(
            self.slot(fit), fit.training, weights, loss, watch[0] if watch else None, _span(fit), args, cells
        )

    def patch(self, write: ir.Write) -> p.Patch:
        part = ir.live_part(write)
        leaves = [node for node in part if isinstance(node, ir.Live)]
        return p.Patch(
            region=self.region(write.cells),
            floor=write.floor,
            value=self.slot(write.value),
            it=tuple(self.capture(node) for node in leaves if node.is_it),
            this=tuple(self.capture(node) for node in leaves if not node.is_it),
            steps=tuple(self.compute(node) for node in part if isinstance(node, Op)),
            span=_span(write),
        )

    def capture(self, node: Read | ir.Live | ir.Gradient) -> p.Capture:
        return p.Capture(self.slot(node), self.region(node.cells))

    def region(self, cells: ir.Cells) -> p.Region:
        tokens, keys = self.plain(cells.selection.tokens), cells.keys.cells if cells.keys else None
        return p.Region(
            cells.site, tokens, cells.selection.missing, cells.heads, cells.units, keys, cells.dims, cells.widths
        )

    def plain(self, rows: Ragged) -> p.PerRow:
        """One tuple for each distinct table of positions: the interpreter keys its caches on identity."""
        if rows not in self._plain:
            self._plain[rows] = tuple(rows)
        return self._plain[rows]


def _span(node: Node) -> Any:
    return node.span and tuple(node.span)
