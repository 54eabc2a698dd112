"""Groups the work on a large table into stages, each of which takes the rows through a window at a time.

An op that mixes rows ends a stage: what needs its result goes in a later one. Small values are carried from one stage
to the next. So are a run's activations, up to a limit; past that, a later stage computes them again.

For `x = r.block_output[6]` and `save norm(x - mean(x))`:

    before: run, read, mean, subtract, norm
    after:  in windows (run, read, streamed mean); in windows (subtract, norm)
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tracelang.ir.nodes import (
    Backward,
    Fit,
    Gradient,
    Node,
    Op,
    Read,
    Run,
    Tensor,
    dependants,
    is_small,
    of_kind,
    walk,
)

Needs = Callable[[Node], Iterable[Node]]

# A table is left whole if its values never hold more numbers than this at once.
MOST_WHOLE = 1 << 25
# Activations of up to this many numbers in all wait for a later stage, on disk if need be.
MOST_CARRIED = 1 << 28


@dataclass
class Stage:
    rows: int
    nodes: list[Node] = field(default_factory=list)  # computed in each window
    joined: list[Node] = field(default_factory=list)  # put together again, for later work
    saved: list[Node] = field(default_factory=list)  # results that nothing else needs
    streamed: list[Node] = field(default_factory=list)  # ops that mix rows
    needs: list[Node] = field(default_factory=list)
    held: int = 0  # the most numbers at once, were the window all the rows


def window_rows(
    nodes: Sequence[Node], roots: Sequence[Tensor], needs: Needs, size: Callable[[Node], int]
) -> Sequence[Node | Stage]:
    """Replaces the nodes of large tables by stages. `nodes` are in running order, and `size` measures a value."""
    sizes = dict(zip(nodes, map(size, nodes)))
    if sum(sizes.values()) <= MOST_WHOLE:
        return nodes
    size = sizes.__getitem__
    windowed = _windowed(nodes, needs, size)
    if not windowed:
        return nodes
    streamable = (node for node in of_kind(nodes, Op) if node.op.can_stream())
    streamed: dict[Node, int] = {
        node: windowed[each] for node in streamable for each in node.inputs if each in windowed
    }
    inside = windowed | streamed
    level: dict[Node, int] = {}
    joined: set[Node] = set()
    # Rounding could choose other tokens a second time, so what comes from a generation is never computed again.
    generating = [node for node in windowed if isinstance(node, Run) and node.generation]
    generated = set(dependants(filter(windowed.__contains__, nodes), generating, needs))
    for node in nodes:
        barriers = {need: need in streamed or (need in windowed and node not in inside) for need in needs(node)}
        level[node] = max((level[need] + barrier for need, barrier in barriers.items()), default=0)
        joined.update(
            need
            for need in barriers
            if need in windowed
            and (node not in inside or (level[need] < level[node] and (is_small(need) or need in generated)))
        )
    results, place = set(roots), {node: at for at, node in enumerate(nodes)}

    def make_stages() -> dict[tuple[int, int], Stage]:
        stages: dict[tuple[int, int], Stage] = {}
        for node in nodes:
            if node in streamed or (node in windowed and (node in joined or node in results)):
                stage = stages.setdefault((level[node], inside[node]), Stage(inside[node]))
                (stage.streamed if node in streamed else stage.joined if node in joined else stage.saved).append(node)
        for (number, _), stage in stages.items():

            def is_own(node: Node, number: int = number) -> bool:
                return node in windowed and (node not in joined or level[node] == number)

            members = walk([*stage.joined, *stage.saved, *stage.streamed], lambda node: filter(is_own, needs(node)))
            stage.nodes = sorted(members, key=place.__getitem__)
            stage.needs = list(dict.fromkeys(need for node in stage.nodes for need in needs(node) if not is_own(need)))
            stage.held = _most_held([*filter(windowed.__contains__, stage.needs), *stage.nodes], needs, size)
        return stages

    stages = make_stages()
    if carried := _worth_carrying(stages, level, needs, size):
        joined.update(carried)
        stages = make_stages()
    whole = [node for node in nodes if node not in inside]
    return _in_order([node for node in whole if node in results or is_small(node)], stages, level, needs)


def _worth_carrying(
    stages: dict[tuple[int, int], Stage], level: dict[Node, int], needs: Needs, size: Callable[[Node], int]
) -> list[Node]:
    """Chooses what later stages take from a run that several compute: its reads, and its cache if it is their base."""
    computing = Counter(run for stage in stages.values() for run in of_kind(stage.nodes, Run))
    taken: dict[Node, dict[Node, None]] = defaultdict(dict)
    for (number, _), stage in stages.items():
        own = set(stage.nodes)
        for node in stage.nodes:
            for run in of_kind(needs(node), Run):
                if run in own and computing[run] > 1 and level[run] < number:
                    taken[run][node if isinstance(node, Read) else run] = None
    carried: list[Node] = []
    room = MOST_CARRIED
    for wanted in taken.values():
        if (numbers := sum(map(size, wanted))) <= room:
            carried += wanted
            room -= numbers
    return carried


def _in_order(
    goals: list[Node], stages: dict[tuple[int, int], Stage], level: dict[Node, int], needs: Needs
) -> list[Node | Stage]:
    """Orders the stages and the other nodes, level by level. A large value is computed only once it is needed."""
    ordered: list[Node | Stage] = []
    done: set[Node] = set()

    def compute(wanted: Iterable[Node]) -> None:
        missing = walk((n for n in wanted if n not in done), lambda node: (n for n in needs(node) if n not in done))
        ordered.extend(missing)
        done.update(missing)

    for number in range(max(level.values()) + 1):
        compute(goal for goal in goals if level[goal] == number)
        for stage in (stage for (own, _), stage in stages.items() if own == number):
            compute(stage.needs)
            ordered.append(stage)
            done.update(stage.joined, stage.streamed)
    return ordered


def _windowed(nodes: Sequence[Node], needs: Needs, size: Callable[[Node], int]) -> dict[Node, int]:
    """Chooses the nodes to compute a window at a time, and gives each one's number of rows."""
    # A fit draws its batches from all the rows of its base runs.
    bases = {need for fit in of_kind(nodes, Fit) for need in needs(fit) if isinstance(need, Run)}
    whole = bases | {read for read in of_kind(nodes if bases else (), Read) if read.run in bases}
    by_rows: dict[int, list[Node]] = defaultdict(list)
    for node in itertools.filterfalse(whole.__contains__, nodes):
        by_rows[_separate_rows(node)].append(node)
    return {
        node: rows
        for rows, own in by_rows.items()
        if rows > 1 and _most_held(own, needs, size) > MOST_WHOLE
        for node in own
    }


def _separate_rows(node: Node) -> int:
    """Gives a node's number of rows if each can be computed without the others, and otherwise 0."""
    if isinstance(node, Op):
        return 0 if node.op.whole_table or "row" in node.op.mixes else node.type.row_count
    if isinstance(node, Run):
        return len(node.ids)
    return len(node.run.ids) if isinstance(node, (Read, Gradient, Backward)) else 0


def _most_held(nodes: Sequence[Node], needs: Needs, size: Callable[[Node], int]) -> int:
    """Finds the most numbers that are held at once, by walking back from each value's last use to its node."""
    unused = set(nodes)
    with_maker: dict[Node, int] = defaultdict(int)  # all of a run's reads come at once
    held = most = 0
    for node in reversed(nodes):
        for each in (node, *needs(node)):
            if each in unused:
                unused.remove(each)
                held += size(each)
        if held > most:
            most = held
        if type(node) in (Read, Gradient):
            with_maker[node.inputs[0]] += size(node)
        else:
            held -= size(node) + with_maker.pop(node, 0)
    return most
