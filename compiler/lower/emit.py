"""Turns the graph into a list of instructions, in an order that lets each activation be freed soon."""

from collections.abc import Iterable
from typing import Any

from tracelang.compiler import program as p
from tracelang.compiler.inputs.model_facts import ModelFacts
from tracelang.compiler.ir.nodes import (
    Cells,
    Live,
    Node,
    Op,
    Read,
    Run,
    Tensor,
    Write,
    is_live,
    live_part,
    reads_by_run,
    walk,
)
from tracelang.compiler.ir.types import Ragged
from tracelang.compiler.lower.cone import Cone, kept_cells, writes_within


def emit(
    roots: tuple[Tensor, ...], cones: dict[Run, Cone], model: ModelFacts
) -> tuple[tuple[p.Instruction, ...], tuple[p.Output, ...]]:
    """A run with no cone becomes the model's own whole forward pass."""
    emitter = _Emitter(reads_by_run(walk(roots)), cones, model)
    instructions = tuple(
        emitter.forward(node) if isinstance(node, Run) else emitter.compute(node)
        for node in emitter.in_order(roots)
        if isinstance(node, Run | Op)
    )
    return instructions, tuple(p.Output(emitter.slot(root), root.type.names) for root in roots)


class _Emitter:
    def __init__(self, reads: dict[Run, list[Read]], cones: dict[Run, Cone], model: ModelFacts):
        self.reads, self.cones, self.model = reads, cones, model
        self._slots: dict[Any, int] = {}
        self._plain: dict[Ragged, p.PerRow] = {}
        self._needs: dict[Run, tuple[Node, ...]] = {}

    def slot(self, key: Any) -> int:
        return self._slots.setdefault(key, len(self._slots))

    def writes(self, run: Run) -> Iterable[Write]:
        cone = self.cones.get(run)
        return run.writes if cone is None else writes_within(run, cone.rectangle, self.model.layers)

    def needs(self, node: Node) -> tuple[Node, ...]:
        """What must be computed before this node. The live part of a write is computed inside its run."""
        if not isinstance(node, Run):
            return node.inputs
        if node not in self._needs:
            cone = self.cones.get(node)
            found: list[Node] = [cone.base] if cone and cone.base else []
            for write in self.writes(node):
                found += [each for part in live_part(write) for each in part.inputs] or [write.value]
            found += node.inputs[-1:] if node.filtered else ()
            self._needs[node] = tuple(dict.fromkeys(each for each in found if not is_live(each)))
        return self._needs[node]

    def in_order(self, roots: tuple[Tensor, ...]) -> list[Node]:
        """Each run is followed at once by the small values that it completes, such as its metrics.

        Otherwise a second save would hold every point's activations until the first had finished its sweep.
        """
        results = set(roots)
        latest: dict[Node, int] = {}
        goals: list[list[Node]] = [[]]
        for node in walk(roots, self.needs):
            if isinstance(node, Run):
                latest[node] = len(goals)
                goals.append([node])
            else:
                latest[node] = max((latest[each] for each in node.inputs), default=0)
                small = isinstance(node, Tensor) and "feature" not in node.type.names and "key" not in node.type.names
                if node in results or (small and latest[node]):
                    goals[latest[node]].append(node)
        return walk((node for group in goals for node in group), self.needs)

    def compute(self, op: Op) -> p.Compute:
        options = tuple(self.plain(each) if isinstance(each, Ragged) else each for each in op.options)
        return p.Compute(self.slot(op), op.name, tuple(map(self.slot, op.inputs)), options, op.type.cells)

    def forward(self, run: Run) -> p.Forward:
        cone, reads = self.cones.get(run), self.reads.get(run, [])
        keep = cone.keep if cone else None
        return p.Forward(
            out=self.slot(run),
            ids=self.plain(run.ids),
            patches=tuple(map(self.patch, self.writes(run))),
            captures=tuple(p.Capture(self.slot(read), self.region(read.cells)) for read in reads),
            included=self.slot(run.inputs[-1]) if run.filtered else None,
            rectangle=cone.rectangle if cone else None,
            base=self.slot(cone.base) if cone and cone.base else None,
            keep=keep,
            args=tuple(map(self.slot, self.needs(run))),
            cells=sum(read.type.cells for read in reads)
            + (kept_cells(cone.rectangle, keep, self.model) if cone and keep else 0),
        )

    def patch(self, write: Write) -> p.Patch:
        part = live_part(write)
        leaves = [
            p.Capture(self.slot(node), self.region(node.cells))
            for node in part
            if isinstance(node, Live) and not node.is_it
        ]
        return p.Patch(
            region=self.region(write.cells),
            floor=write.floor,
            value=self.slot(write.value),
            it=tuple(
                p.Capture(self.slot(node), self.region(node.cells))
                for node in part
                if isinstance(node, Live) and node.is_it
            ),
            this=tuple(leaves),
            steps=tuple(self.compute(node) for node in part if isinstance(node, Op)),
            span=write.span and tuple(write.span),  # type: ignore[arg-type]
        )

    def region(self, cells: Cells) -> p.Region:
        selection, keys = cells.selection, cells.keys.cells if cells.keys else None
        return p.Region(
            cells.site,
            self.plain(selection.tokens),
            selection.missing,
            cells.heads,
            cells.units,
            keys,
            cells.dims,
            cells.widths,
        )

    def plain(self, rows: Ragged) -> p.PerRow:
        """One tuple for each distinct table of positions: the interpreter keys its caches on identity."""
        if rows not in self._plain:
            self._plain[rows] = tuple(rows)
        return self._plain[rows]
