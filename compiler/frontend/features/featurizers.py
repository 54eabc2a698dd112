"""Featurizers, which map an activation to features and write changed features back.

Each is built from ordinary ops, so the passes and the interpreter know nothing about them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import stack, unknown_dimension
from tracelang.compiler.frontend.base.values import Featurizer, Picked
from tracelang.compiler.frontend.interventions import indexing
from tracelang.compiler.frontend.interventions.tensors import binary, inner_product, with_features
from tracelang.compiler.positions.position import SliceValue
from tracelang.compiler.sweeps.swept import NO_POINT, Swept, point_count
from tracelang.errors import TracelangError, refusal
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import Label
from tracelang.ir.shapes import unlabelled, with_dims
from tracelang.ir.types import Dim, TensorType
from tracelang.ops.index import JoinHeads, Put, Rename, Scatter, SplitHeads
from tracelang.ops.linear import MATRIX, Cayley, GateMask, Matmul, Orthonormal
from tracelang.ops.matrices.products import IdentityMatrix
from tracelang.ops.sources import Parameter


def width_of(value: Tensor) -> int:
    return len(value.type.dim("feature"))


def head_dim(value: TensorType) -> Dim | None:
    return next((dim for dim in value.dims if dim.name in ("head", "kv_head")), None)


def flattened(ctx: Context, value: object) -> Tensor:
    """Joins the features of all the heads into one vector, head after head."""
    tensor = with_features(ctx, value, "What a featurizer takes")
    heads = head_dim(tensor.type)
    if heads is None:
        return tensor
    return ctx.op(JoinHeads(heads.name), tensor)


def shaped_like(ctx: Context, flat: Tensor, like: Tensor) -> Tensor:
    """Undoes `flattened`: splits the features into the heads that `like` has."""
    heads = head_dim(like.type)
    if heads is None or width_of(flat) == width_of(like):
        return flat
    result = with_feature_dims(flat.type, heads, like.type.dim("feature"))
    return ctx.op(SplitHeads(heads.name, len(heads)), flat, result=result)


def with_feature_dims(value: TensorType, *dims: Dim) -> TensorType:
    """Puts these dimensions in place of "feature". It keeps their labels, which an op's type rule does not know."""
    return with_dims(value, [*(dim for dim in value.dims if dim.name != "feature"), *dims])


def times(ctx: Context, value: Tensor, matrix: Tensor, transposed: bool = False) -> Tensor:
    """Multiplies each vector by a matrix, or by its transpose."""
    takes = matrix.type.shape[transposed]
    if width_of(value) != takes:
        message = f"This featurizer takes {takes} features here, and is given {width_of(value)}."
        raise refusal("shape_mismatch", message, "Use it at a place as wide as the one that it was made for.")
    return ctx.op(Matmul(transposed), value, matrix)


def change(ctx: Context, new: Tensor, old: Tensor) -> Tensor:
    """Gives `new - old`, the change that a write makes to some features."""
    extra = [name for name in new.type.names if name not in old.type.names]
    if "feature" in extra or "head" in extra:
        message = f'The value has a dimension "{extra[0]}", and the features that it is written to do not.'
        raise refusal("shape_mismatch", message, "Read it through the same featurizer, or use `encode`.")
    return binary(ctx, "-", new, old)


def no_way_back(what: str, remedy: str) -> TracelangError:
    return refusal("unsupported", f"{what} has no way back to the activation.", remedy)


@dataclass(frozen=True, eq=False)
class Trainable(Featurizer):
    """A featurizer that `fit` can train.

    Until it is fitted or loaded, `weights` is empty, and it makes weights of the right width wherever it is used.
    """

    identity: int
    weights: tuple[Tensor, ...] = ()
    k: int = 0
    seed: int = 0

    def initial(self, ctx: Context, like: TensorType) -> tuple[Tensor, ...]:
        """Makes its untrained weights, for activations of this type."""
        raise NotImplementedError

    def weights_for(self, ctx: Context, like: TensorType) -> tuple[Tensor, ...]:
        if self.weights:
            return self.weights
        weights = self.initial(ctx, like)
        ctx.notes.weights.setdefault(self.identity, {}).setdefault(weights, []).append(ctx.point)
        return weights

    def weights_by_width(self, ctx: Context) -> list[tuple[Tensor, ...]]:
        """Lists its weights at each width that it has been used at so far."""
        return [self.weights] if self.weights else list(ctx.notes.weights.get(self.identity, ()))

    def known_weights(self, ctx: Context) -> tuple[Tensor, ...]:
        """Gives its weights where no activation shows their width. It must have been used at exactly one width."""
        seen = self.weights_by_width(ctx)
        if len(seen) != 1:
            fault = "is used at several widths" if seen else "has not been used yet, so it has no width"
            raise refusal("shape_mismatch", f"This {self.kind} {fault}.", "Use it at one place, above this line.")
        return seen[0]

    def parameter(self, ctx: Context, wanted: TensorType, *start: Tensor, spread: float = 0.0) -> Tensor:
        return ctx.op(Parameter(self.identity, wanted.names, wanted.shape, spread, self.seed), *start, result=wanted)

    def random_matrix(self, ctx: Context, width: int) -> Tensor:
        return self.parameter(ctx, unlabelled(MATRIX, (width, self.k)), spread=1 / math.sqrt(width))


def as_used(ctx: Context, value: object) -> object:
    """Resolves a trainable whose width varies over a sweep, to a copy at each point with that point's weights.

    Any other value is returned as it is.
    """
    if not isinstance(value, Trainable) or value.weights:
        return value
    uses = ctx.notes.weights.get(value.identity, {})
    if len(uses) < 2:
        return value
    axes = max((axes for points in uses.values() for axes, _ in points), key=len)
    found = {(at, weights) for weights, points in uses.items() for own, at in points if own == axes}
    by_point = dict(found)
    if not axes or len(by_point) < len(found):
        return value
    sized = {weights: replace(value, weights=weights) for weights in uses}
    return Swept(axes, [sized[by_point[at]] if at in by_point else NO_POINT for at in range(point_count(axes))])


class Projection(Featurizer):
    """An orthogonal projection. The gradient at its features is therefore the projection of the gradient."""

    def pull_back(self, ctx: Context, x: Tensor, gradient: Tensor) -> Tensor:
        return self.encode(ctx, gradient)


class Basis(Projection):
    """A featurizer whose features are the coordinates along some orthonormal directions."""

    def basis(self, ctx: Context, like: TensorType | None) -> Tensor:
        raise NotImplementedError

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        flat = flattened(ctx, x)
        return times(ctx, flat, self.basis(ctx, flat.type))

    def decode(self, ctx: Context, features: Tensor) -> Tensor:
        return times(ctx, features, self.basis(ctx, None), transposed=True)

    def write(self, ctx: Context, x: Tensor, new: Tensor) -> Tensor:
        basis = self.basis(ctx, flattened(ctx, x).type)
        step = times(ctx, change(ctx, new, self.encode(ctx, x)), basis, transposed=True)
        return binary(ctx, "+", x, shaped_like(ctx, step, x))


@dataclass(frozen=True, eq=False)
class Subspace(Trainable, Basis):
    """With a `start`, its weight begins at 0 and rotates that basis. "qr" stands for a random one."""

    kind = "subspace"
    start: Tensor | Literal["qr"] | None = None

    def initial(self, ctx: Context, like: TensorType) -> tuple[Tensor, ...]:
        width = len(like.dim("feature"))
        if self.k > width:
            message = f"There are no {self.k} directions in {width} features."
            raise refusal("bad_value", message, f"Ask for {width} at most.")
        if self.start is None:
            return (self.random_matrix(ctx, width),)
        return (self.parameter(ctx, unlabelled(MATRIX, (width, self.k))),)

    def basis(self, ctx: Context, like: TensorType | None) -> Tensor:
        (weight,) = self.known_weights(ctx) if like is None else self.weights_for(ctx, like)
        if self.start is None:
            return ctx.op(Cayley(), weight)
        if self.start != "qr":
            return ctx.op(Cayley(), weight, self.start)
        normal = ctx.op(Parameter(0, MATRIX, weight.type.shape, 1.0, self.seed))
        return ctx.op(Cayley(), weight, ctx.op(Orthonormal(), normal))


@dataclass(frozen=True, eq=False)
class Pca(Basis):
    kind = "pca"
    weights: tuple[Tensor, ...]

    def basis(self, ctx: Context, like: TensorType | None) -> Tensor:
        return self.weights[0]


@dataclass(frozen=True, eq=False)
class Span(Projection):
    """A featurizer whose one feature is the coordinate along a vector. The vector may differ by row or by head."""

    kind = "span"
    weights: tuple[Tensor, ...]  # the vector, scaled to length 1

    def at_layer(self, ctx: Context, layer: Picked | None) -> Featurizer:
        if layer is None or "layer" not in self.weights[0].type.names:
            return self
        return Span((indexing.pick(ctx, self.weights[0], "layer", layer.indices[0]),))

    def _along(self, ctx: Context, x: Tensor) -> Tensor:
        unit = self.weights[0]
        x = x if width_of(with_features(ctx, x, "What `span` takes")) == width_of(unit) else flattened(ctx, x)
        return inner_product(ctx, x, unit)

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        return stack(ctx, [self._along(ctx, x)], Dim("feature", range(1)))

    def decode(self, ctx: Context, features: Tensor) -> Tensor:
        if width_of(features) != 1:
            raise refusal("shape_mismatch", "A line has one feature.", "Give it one.")
        return binary(ctx, "*", indexing.take(ctx, features, "feature", Picked((0,), True)), self.weights[0])

    def write(self, ctx: Context, x: Tensor, new: Tensor) -> Tensor:
        return binary(ctx, "+", x, shaped_like(ctx, self.decode(ctx, change(ctx, new, self.encode(ctx, x))), x))


@dataclass(frozen=True, eq=False)
class Affine(Trainable):
    kind = "affine"
    start: str = "random"

    def initial(self, ctx: Context, like: TensorType) -> tuple[Tensor, ...]:
        width, bias = len(like.dim("feature")), self.parameter(ctx, unlabelled(("feature",), (self.k,)))
        if self.start == "random":
            return self.random_matrix(ctx, width), bias
        if self.start == "identity" and width != self.k:
            message = f"An identity keeps its input's {width} features, and this map gives {self.k}."
            raise refusal("shape_mismatch", message, f'Write `affine({width}, init="identity")`.')
        wanted, renaming = unlabelled(MATRIX, (width, self.k)), Rename((("input", MATRIX[0]),), ())
        start = [ctx.op(renaming, ctx.op(IdentityMatrix(width)))] if self.start == "identity" else []
        return self.parameter(ctx, wanted, *start), bias

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        flat = flattened(ctx, x)
        weight, bias = self.weights_for(ctx, flat.type)
        return binary(ctx, "+", times(ctx, flat, weight), bias)

    def decode(self, ctx: Context, features: Tensor) -> Tensor:
        raise no_way_back("An affine map", "Write its output through a subspace: `p via s <- encode(a, this.p)`.")

    def write(self, ctx: Context, x: Tensor, new: Tensor) -> Tensor:
        return self.decode(ctx, new)

    def pull_back(self, ctx: Context, x: Tensor, gradient: Tensor) -> Tensor:
        return self.decode(ctx, gradient)


@dataclass(frozen=True, eq=False)
class Gate(Trainable):
    """A mask. Its features are the activation itself, and a write changes only the elements that the mask keeps."""

    kind = "gate"
    over: str = "feature"
    theta: float = 0.0  # what each weight starts at

    def _dims(self, like: TensorType) -> tuple[Dim, ...]:
        heads = head_dim(like)
        if self.over == "site":
            return ()
        if (heads is None) if self.over == "head" else ("feature" not in like.names):
            raise unknown_dimension(self.over, like)
        return tuple(dim for dim in like.dims if dim == heads or dim.name == self.over)

    def initial(self, ctx: Context, like: TensorType) -> tuple[Tensor, ...]:
        start = [ctx.constant(TensorType(), [self.theta])] if self.theta else []
        return (self.parameter(ctx, TensorType(self._dims(like)), *start),)

    def mask(self, ctx: Context, like: TensorType | None) -> Tensor:
        if like is None and self.over == "head" and not self.weights and self.identity not in ctx.notes.weights:
            like = TensorType((Dim("head", range(ctx.model.facts.heads)),))
        (theta,) = self.known_weights(ctx) if like is None else self.weights_for(ctx, like)
        # A loaded gate may be flat and unlabelled, so the mask takes the dimensions of the activation.
        result = theta.type if like is None else TensorType(self._dims(like))
        if result.size != theta.type.size:
            message = f"This gate has {theta.type.size} entries, and is given {result.size}."
            raise refusal("shape_mismatch", message, "Use it at a place like the one that it was fitted at.")
        return ctx.op(GateMask(result.names, result.shape), theta, result=result)

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        self.mask(ctx, x.type)  # for its checks, and so that the gate learns its width
        return x

    def decode(self, ctx: Context, features: Tensor) -> Tensor:
        return features

    def write(self, ctx: Context, x: Tensor, new: Tensor) -> Tensor:
        return binary(ctx, "+", x, self.pull_back(ctx, x, change(ctx, new, x)))

    def pull_back(self, ctx: Context, x: Tensor, gradient: Tensor) -> Tensor:
        return binary(ctx, "*", gradient, self.mask(ctx, x.type))


@dataclass(frozen=True, eq=False)
class Standardized(Featurizer):
    """A featurizer whose features are (x - mean) / std."""

    kind = "standardize"
    weights: tuple[Tensor, ...]  # the mean and the standard deviation

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        return binary(ctx, "/", binary(ctx, "-", flattened(ctx, x), self.weights[0]), self.weights[1])

    def decode(self, ctx: Context, features: Tensor) -> Tensor:
        return binary(ctx, "+", binary(ctx, "*", features, self.weights[1]), self.weights[0])

    def write(self, ctx: Context, x: Tensor, new: Tensor) -> Tensor:
        step = binary(ctx, "*", change(ctx, new, self.encode(ctx, x)), self.weights[1])
        return binary(ctx, "+", x, shaped_like(ctx, step, x))

    def pull_back(self, ctx: Context, x: Tensor, gradient: Tensor) -> Tensor:
        return binary(ctx, "*", flattened(ctx, gradient), self.weights[1])


@dataclass(frozen=True, eq=False)
class Keep(Projection):
    """A featurizer that picks some features by their labels, as `f[3]` does."""

    kind = "keep"
    index: int | tuple[Label, ...] | SliceValue

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        return indexing.pick(ctx, x, "feature", self.index)

    def decode(self, ctx: Context, features: Tensor) -> Tensor:
        raise no_way_back("A part of a featurizer", "Decode all of its features, or write through the part.")

    def write(self, ctx: Context, x: Tensor, new: Tensor) -> Tensor:
        step = change(ctx, new, self.encode(ctx, x))
        features = x.type.dim("feature")
        scatter = Scatter(indexing.by_label(features, self.index).indices, len(features))
        return binary(ctx, "+", x, ctx.op(scatter, step, result=with_feature_dims(step.type, features)))


@dataclass(frozen=True, eq=False)
class Chosen(Projection):
    """A featurizer that picks heads or features by a measured index, as `attention_z[9, head=best]` does."""

    kind = "choice"
    name: str
    index: Tensor

    def at_layer(self, ctx: Context, layer: Picked | None) -> Featurizer:
        if layer is None or "layer" not in self.index.type.names:
            return self
        return Chosen(self.name, indexing.pick(ctx, self.index, "layer", layer.indices[0]))

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        return indexing.pick(ctx, x, self.name, self.index)

    def decode(self, ctx: Context, features: Tensor) -> Tensor:
        raise no_way_back("A part of a featurizer", "Decode all of its features, or write through the part.")

    def write(self, ctx: Context, x: Tensor, new: Tensor) -> Tensor:
        chosen = self.encode(ctx, x).type
        if extra := [name for name in new.type.names if name not in chosen.names]:
            message = f'The value has a dimension "{extra[0]}", and what the index chooses does not.'
            raise refusal("shape_mismatch", message, "Read it with the same index, or reduce that dimension.")
        if extra := [name for name in self.index.type.names if name not in (*x.type.names, "rank")]:
            message = f'The index has a dimension "{extra[0]}", and the place that is written does not.'
            raise refusal("shape_mismatch", message, "Pick one item of the index, or reduce it along that dimension.")
        if "rank" in x.type.names and "rank" in self.index.type.names:
            message = 'A write can take only one measured index that has a "rank".'
            raise refusal("unsupported", message, "Write to the whole place, and multiply by `top(…)`.")
        return ctx.op(Put(self.name, indexing.labels_for(x, self.name, self.index)), x, self.index, new)


@dataclass(frozen=True, eq=False)
class Stack(Featurizer):
    """Two featurizers in sequence, written `outer via inner`. `inner` is applied to the features of `outer`."""

    kind = "stack"
    outer: Featurizer
    inner: Featurizer

    def parts(self) -> list[Featurizer]:
        return [*self.outer.parts(), *self.inner.parts()]

    def at_layer(self, ctx: Context, layer: Picked | None) -> Featurizer:
        return Stack(self.outer.at_layer(ctx, layer), self.inner.at_layer(ctx, layer))

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        return self.inner.encode(ctx, self.outer.encode(ctx, x))

    def decode(self, ctx: Context, features: Tensor) -> Tensor:
        return self.outer.decode(ctx, self.inner.decode(ctx, features))

    def write(self, ctx: Context, x: Tensor, new: Tensor) -> Tensor:
        return self.outer.write(ctx, x, self.inner.write(ctx, self.outer.encode(ctx, x), new))

    def pull_back(self, ctx: Context, x: Tensor, gradient: Tensor) -> Tensor:
        return self.inner.pull_back(ctx, self.outer.encode(ctx, x), self.outer.pull_back(ctx, x, gradient))
