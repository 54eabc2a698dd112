"""Functions of each element of a value, and functions of each vector along "feature"."""

import math
from collections.abc import Callable

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.interventions import tensors
from tracelang.compiler.frontend.interventions.tensors import binary, inner_product, with_features
from tracelang.errors import refusal
from tracelang.ir.nodes import Tensor
from tracelang.ops.linear import Norm, Softmax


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
def dot(ctx: Context, a: object, b: object) -> Tensor:
    """The inner product of two vectors."""
    first, second = (with_features(ctx, side, "What `dot` takes") for side in (a, b))
    return inner_product(ctx, first, second)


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
