"""Runs a document share by share, for `--cache`, `--shard` and `--ray`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from tqdm import tqdm

from tracelang.compiler.lower.split_jobs import Pieces, with_held
from tracelang.driver.compiled import CompiledDocument
from tracelang.errors import Span, refusal
from tracelang.ir.digests import Digests
from tracelang.ir.nodes import Node, Tensor
from tracelang.ir.program import ELIGIBLE, Program
from tracelang.ops.engine import Engine
from tracelang.ops.storage import NewStorage
from tracelang.ops.values import Value
from tracelang.runtime.core.interpreter import Outcome, execute
from tracelang.runtime.core.schedule import Budget
from tracelang.runtime.saves.cache import Cache
from tracelang.runtime.saves.results import CachedResult

Served = dict[str, Any]


class Workers(Protocol):
    count: int

    def execute_all(self, programs: Iterable[Program]) -> Iterator[tuple[int, Outcome, Served]]:
        """Each program's place in the list and what came of it, as each one finishes."""


class Computed(NamedTuple):
    pieces: list[CachedResult]  # one for each of the document's results; none from a shard
    work: dict[str, int]
    served: list[Served]


def pieces_of(outcome: Outcome, roots: Sequence[Tensor], served: Served) -> list[CachedResult]:
    """Raises the outcome's refusal, if it has one."""
    if outcome.refusal is not None:
        parts = dict(outcome.refusal)
        span = parts.pop("span")
        raise refusal(span=span and Span(*span), **parts)
    return [_piece(value, root, outcome.texts, served) for value, root in zip(outcome.results, roots, strict=True)]


def _piece(value: Value, root: Tensor, texts: Sequence[str], served: Served) -> CachedResult:
    arrays = {
        name: np.asarray(each) for name, each in {"data": value.data, "state": value.state, **value.extras}.items()
    }
    if root.type.kind != "text":
        return CachedResult(value.dims, arrays, (), served)
    # Numbered in the order of its own cells, which does not depend on what else was generated, or when.
    data, counts = arrays["data"], np.broadcast_to(arrays["state"] == ELIGIBLE, arrays["data"].shape)
    arrays["data"] = np.zeros_like(data)
    arrays["data"][counts] = np.arange(counts.sum())
    return CachedResult(value.dims, arrays, tuple(texts[int(at)] for at in data[counts]), served)


def compute_in_shares(
    compiled: CompiledDocument,
    open_workers: Callable[[], AbstractContextManager[Workers]],
    cache: Cache | None,
    context: Any,
    shard: tuple[int, int] | None,
    new_storage: NewStorage,
) -> Computed:
    """No model is loaded unless a piece is missing. `context` is what, besides the graph, the results depend on."""
    plan, held = Pieces(compiled.roots), dict[Node, CachedResult]()
    digests = Digests(compiled.roots if cache else (), context)
    constants: dict[Node, Callable[[], Any]] = {}
    work = {"model_calls": 0, "block_tokens": 0, "naive_block_tokens": compiled.naive_block_tokens}

    def hold(node: Node, piece: CachedResult | None) -> bool:
        if piece is not None:
            held[node], constants[node] = piece, partial(_as_options, piece)
        return piece is not None

    def program_for(roots: Sequence[Tensor]) -> Program:
        return compiled.program_for(with_held(roots, constants))

    wanted = compiled.roots if shard is None else plan.of_shard(*shard)
    missing = plan.missing(wanted, lambda node: hold(node, cache.get(digests[node]) if cache else None))
    if missing:
        with open_workers() as workers:
            for shares in plan.rounds(missing, workers.count):
                for at, outcome, served in workers.execute_all(map(program_for, shares)):
                    for node, piece in zip(shares[at], pieces_of(outcome, shares[at], served)):
                        hold(node, piece)
                        if cache is not None:
                            cache.put(digests[node], piece)
                    for name in ("model_calls", "block_tokens"):
                        work[name] += outcome.work[name]
    served_by = list({repr(piece.served): piece.served for piece in held.values()}.values())
    if shard is not None:
        return Computed([], work, served_by)
    rest = [root for root in dict.fromkeys(compiled.roots) if root not in held]
    engine = cast(Engine, _NoModel(compiled.ctx.tokenizer.decode))
    outcome = execute(program_for(rest), engine, Budget(), tqdm(disable=True), new_storage)
    held.update(zip(rest, pieces_of(outcome, rest, {})))
    return Computed([held[root] for root in compiled.roots], work, served_by)


def _as_options(piece: CachedResult) -> tuple[Any, ...]:
    return piece.dims, tuple((name, a.dtype.name, a.shape, a.tobytes()) for name, a in piece.arrays.items())


class _NoModel:
    """As much of an engine as arithmetic on finished pieces asks for."""

    device = torch.device("cpu")
    faster_kernels = nullcontext

    def __init__(self, decode: Callable[[Sequence[int]], str]):
        self.decode, self.texts = decode, list[str]()
