"""Functions of elements and of vectors, and the usual values to write: interpolation, clamping, noise and shuffles."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from tracelang.compiler.frontend.base.columns import grouping
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import masked, unknown_dimension
from tracelang.compiler.frontend.base.values import as_seed, is_list
from tracelang.compiler.frontend.builtins.operators import apply_binary
from tracelang.compiler.frontend.builtins.registry import builtin, items_of
from tracelang.compiler.frontend.interventions import tensors
from tracelang.compiler.frontend.interventions.tensors import (
    as_numbers,
    as_tensor,
    binary,
    inner_product,
    with_features,
)
from tracelang.errors import refusal
from tracelang.ir.nodes import Op, Tensor
from tracelang.ir.program import FILTERED
from tracelang.ir.shapes import present_rows, shared_positions
from tracelang.ir.types import BUILTIN_DIMS, RAGGED_DIMS, TensorType, merge_missing
from tracelang.ops.groups import Shuffle
from tracelang.ops.linear import Norm, Softmax
from tracelang.ops.matrices.products import Contract
from tracelang.ops.sources import Noise


def _declare(name: str, on_constant: Callable[[float], float], meaning: str) -> None:
    def apply(ctx: Context, x: object) -> Tensor | float:
        if not isinstance(x, int | float):
            return tensors.unary(ctx, name, x)
        try:
            return on_constant(x)
        except (ValueError, OverflowError):
            raise refusal("bad_value", f"{name}({x}) is not a finite number.", "Give it another value.") from None

    apply.__doc__ = meaning
    builtin("Pointwise", name=name)(apply)


_declare("abs", abs, "The absolute value.")
_declare("exp", math.exp, "e to the power of `x`.")
_declare("log", math.log, "The natural logarithm.")
_declare("sqrt", math.sqrt, "The square root.")
_declare("relu", lambda x: max(x, 0), "`x` where it is positive, else 0.")
_declare("sigmoid", lambda x: (1 + math.tanh(x / 2)) / 2, "The logistic function, 1 / (1 + exp(-x)).")


@builtin('Along "feature"')
def norm(ctx: Context, x: object) -> Tensor:
    """The Euclidean length of each vector."""
    return ctx.op(Norm(), with_features(ctx, x, "What `norm` takes"))


@builtin('Along "feature"')
def dot(ctx: Context, a: object, b: object, *, over: object = "feature") -> Tensor:
    """The inner product of two vectors, or the sum of products over another dimension or a list of them.

    Over anything but "feature" alone, it equals `sum(a * b, over=…)`, and so skips ineligible elements.
    """
    first, second = (as_numbers(ctx, side, "What `dot` takes") for side in (a, b))
    given = items_of(over) if is_list(over) else (over,)
    wanted = [name for name in given if isinstance(name, str)]
    if len(wanted) < len(given):
        remedy = "Put a dimension's name in quotes. For a sweep variable, write `sum(a * b, over=…)`."
        raise refusal("wrong_type", "`dot` sums over dimensions, and this is not the name of one.", remedy)
    if is_list(over):
        present = {*first.type.names, *second.type.names}
        wanted = [name for name in wanted if name in present or name not in BUILTIN_DIMS]
    for name, side in itertools.product(wanted, (first, second)):
        if name not in side.type.names:
            raise unknown_dimension(name, side.type)
    if set(wanted) == {"feature"}:
        return inner_product(ctx, first, second)
    product = binary(ctx, "*", first, second)  # which checks that they pair
    if not wanted or not isinstance(product, Op):
        return product
    names = product.type.names
    contract = Contract(tuple(name for name in names if name in wanted), tuple(n for n in names if n not in wanted))
    return ctx.op(contract, *product.operands)


@builtin('Along "feature"')
def cosine(ctx: Context, a: object, b: object) -> Tensor:
    """The cosine of the angle between two vectors."""
    return binary(ctx, "/", dot(ctx, a, b), binary(ctx, "*", norm(ctx, a), norm(ctx, b)))


@builtin('Along "feature"')
def normalize(ctx: Context, x: object) -> Tensor:
    """`x`, with each vector scaled to length 1."""
    return binary(ctx, "/", x, norm(ctx, x))


@builtin('Along "feature"')
def softmax(ctx: Context, x: object) -> Tensor:
    """Probabilities from logits."""
    return ctx.op(Softmax(logarithm=False), with_features(ctx, x, "What `softmax` takes"))


@builtin('Along "feature"')
def log_softmax(ctx: Context, x: object) -> Tensor:
    """Log-probabilities from logits."""
    return ctx.op(Softmax(logarithm=True), with_features(ctx, x, "What `log_softmax` takes"))


@builtin("Mechanisms")
def lerp(ctx: Context, a: object, b: object, t: object) -> object:
    """The linear interpolation (1 - t) * a + t * b."""
    rest = apply_binary(ctx, "-", 1, t)
    return apply_binary(ctx, "+", apply_binary(ctx, "*", a, rest), apply_binary(ctx, "*", b, t))


@builtin("Mechanisms")
def clamp(ctx: Context, x: object, lo: object = None, hi: object = None) -> object:
    """`x`, with each element limited to at least `lo` and at most `hi`. One of the bounds may be left out."""
    if lo is None and hi is None:
        raise refusal("bad_call", "`clamp` has no bound.", "Give `lo=`, `hi=` or both.")
    if isinstance(lo, int | float) and isinstance(hi, int | float) and lo > hi:
        raise refusal("bad_value", f"`lo` is {lo}, above `hi`, which is {hi}.", "Swap them.")
    for name, pick, bound in (("max", max, lo), ("min", min, hi)):
        if isinstance(x, int | float) and isinstance(bound, int | float):
            x = pick(x, bound)
        elif bound is not None:
            x = binary(ctx, name, x, bound)
    return x


@builtin("Mechanisms")
def gaussian(ctx: Context, x: object, *, seed: object, scale: object = 1) -> Tensor:
    """`x` plus normal noise with standard deviation `scale`.

    A row's noise depends only on the seed and the row's index.
    """
    value = as_numbers(ctx, x, "What `gaussian` takes")
    noise = ctx.memo(("noise", value.type, as_seed(seed)), _noise, ctx, value.type, as_seed(seed))
    return binary(ctx, "+", value, binary(ctx, "*", noise, scale))


def _noise(ctx: Context, like: TensorType, seed: int) -> Tensor:
    indices = like.rows.indices if like.rows is not None else (0,)
    dims = [dim for dim in like.dims if dim.name != "row"]
    # Each row draws noise for its own tokens only, so the lengths of other rows cannot change it.
    shapes = tuple(
        tuple(
            len(like.positions_along(d.name).positions.of_row(row)) if d.name in RAGGED_DIMS else len(d) for d in dims
        )
        for row in range(len(indices))
    )
    result = TensorType(like.dims, like.rows, like.tokens, like.keys, like.missing)
    return ctx.op(Noise(like.names, like.shape, seed, indices, shapes), result=result)


@builtin("Mechanisms")
def renormalize(ctx: Context, x: object, like: object) -> Tensor:
    """`x`, with each vector scaled to the length that it has in `like`."""
    return binary(ctx, "*", x, binary(ctx, "/", norm(ctx, like), norm(ctx, x)))


@builtin("Mechanisms")
def shuffle(ctx: Context, x: object, *, seed: object, by: object = None) -> Tensor:
    """`x` with its eligible rows permuted, so that no row keeps its own value.

    With `by=column`, rows move only within their group. A row that is alone in its group becomes ineligible.
    """
    value = as_tensor(ctx, x, "What `shuffle` takes")
    own = value.type
    if own.rows is None:
        raise unknown_dimension("row", own)
    groups, ungrouped, included = grouping(ctx, by, own.rows)
    present = set(present_rows(own))
    members = [[row for row in group if row in present] for group in groups]
    for name in set(RAGGED_DIMS) & set(own.names):
        for group in members:
            shared_positions(name, own.positions_along(name), group)
    alone = tuple((group[0], FILTERED) for group in members if len(group) == 1)
    value = masked(ctx, value, included)
    result = replace(value.type, missing=merge_missing(own.missing, ungrouped, alone))
    return ctx.op(Shuffle(as_seed(seed), groups, ungrouped), value, result=result)
