"""Built-ins that compute the usual values to write: interpolation, clamping, noise and shuffled rows."""

from dataclasses import replace
from typing import Any

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.groups import grouping
from tracelang.compiler.frontend.base.shapes import masked, unknown_dimension
from tracelang.compiler.frontend.base.values import as_seed, is_number
from tracelang.compiler.frontend.builtins.operators import apply_binary
from tracelang.compiler.frontend.builtins.pointwise import norm
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.interventions.tensors import as_numbers, as_tensor, binary
from tracelang.errors import refusal
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import FILTERED
from tracelang.ir.shapes import present_rows, shared_positions
from tracelang.ir.types import RAGGED_DIMS, TensorType, merge_missing
from tracelang.ops.groups import Shuffle
from tracelang.ops.sources import Noise


@builtin("Mechanisms")
def lerp(ctx: Context, a: Any, b: Any, t: Any) -> Any:
    """(1 - t) * a + t * b."""
    rest = apply_binary(ctx, "-", 1, t)
    return apply_binary(ctx, "+", apply_binary(ctx, "*", a, rest), apply_binary(ctx, "*", b, t))


@builtin("Mechanisms")
def clamp(ctx: Context, x: Any, lo: Any = None, hi: Any = None) -> Any:
    """`x`, kept within one bound or both."""
    if lo is None and hi is None:
        raise refusal("bad_call", "`clamp` has no bound.", "Give `lo=`, `hi=` or both.")
    if is_number(lo) and is_number(hi) and lo > hi:
        raise refusal("bad_value", f"`lo` is {lo}, above `hi`, which is {hi}.", "Swap them.")
    for name, pick, bound in (("max", max, lo), ("min", min, hi)):
        if bound is not None:
            x = pick(x, bound) if is_number(x) and is_number(bound) else binary(ctx, name, x, bound)
    return x


@builtin("Mechanisms")
def gaussian(ctx: Context, x: Any, *, seed: Any, scale: Any = 1) -> Tensor:
    """`x` plus normal noise. A row's noise depends only on the seed and the row's index."""
    value = as_numbers(ctx, x, "What `gaussian` takes")
    noise = ctx.memo(("noise", value.type, as_seed(seed)), lambda: _noise(ctx, value.type, seed))
    return binary(ctx, "+", value, binary(ctx, "*", noise, scale))


def _noise(ctx: Context, like: TensorType, seed: int) -> Tensor:
    indices = like.rows.indices if like.rows is not None else (0,)
    dims = [dim for dim in like.dims if dim.name != "row"]
    # Each row draws just its own cells, so that a longer row beside it cannot shift its noise.
    shapes = tuple(
        tuple(len(like.anchor(d.name).positions.of_row(row)) if d.name in RAGGED_DIMS else len(d) for d in dims)
        for row in range(len(indices))
    )
    result = TensorType(like.dims, like.rows, like.tokens, like.keys, like.missing)
    return ctx.op(Noise(like.names, like.shape, seed, indices, shapes), result=result)


@builtin("Mechanisms")
def renormalize(ctx: Context, x: Any, like: Any) -> Tensor:
    """`x`, scaled to the length of `like`."""
    return binary(ctx, "*", x, binary(ctx, "/", norm(ctx, like), norm(ctx, x)))


@builtin("Mechanisms")
def shuffle(ctx: Context, x: Any, *, seed: Any, by: Any = None) -> Tensor:
    """The eligible rows, permuted within each group so that none stays. A group of one becomes ineligible."""
    value = as_tensor(ctx, x, "What `shuffle` takes")
    own = value.type
    if own.rows is None:
        raise unknown_dimension("row", own)
    groups, ungrouped, included = grouping(ctx, by, own.rows)
    present = set(present_rows(own))
    members = [[row for row in group if row in present] for group in groups]
    for name in set(RAGGED_DIMS) & set(own.names):
        for group in members:
            shared_positions(name, own.anchor(name), group)
    alone = tuple((group[0], FILTERED) for group in members if len(group) == 1)
    value = masked(ctx, value, included)
    result = replace(value.type, missing=merge_missing(own.missing, ungrouped, alone))
    return ctx.op(Shuffle(as_seed(seed), groups, ungrouped), value, result=result)
