"""The built-ins that make and apply featurizers and free parameters."""

import math
from dataclasses import replace
from typing import Any

from tracelang import limits
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.stamps import origin_at
from tracelang.compiler.frontend.base.values import Featurizer, Reading, as_featurizer, as_seed, at_least, require
from tracelang.compiler.frontend.builtins.files import open_tensor_file, tensor
from tracelang.compiler.frontend.builtins.pointwise import normalize
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.features import bundles, sae_origins
from tracelang.compiler.frontend.features.dictionaries import Dictionary, dictionary_of
from tracelang.compiler.frontend.features.featurizers import (
    Affine,
    Gate,
    Pca,
    Span,
    Subspace,
    as_used,
    flattened,
    width_of,
)
from tracelang.compiler.frontend.interventions.places import single_layers
from tracelang.compiler.frontend.interventions.reading import through
from tracelang.compiler.frontend.interventions.tensors import as_numbers, with_features
from tracelang.compiler.inputs.sae_files import find_sae, read_sae
from tracelang.compiler.inputs.sae_training import Training
from tracelang.errors import refusal
from tracelang.ir.nodes import Tensor
from tracelang.ir.shapes import broadcast
from tracelang.ir.types import RAGGED_DIMS, Dim, TensorType, in_order
from tracelang.ops.pca import PrincipalDirections
from tracelang.ops.sources import Parameter


@builtin("Featurizers")
def subspace(ctx: Context, k: Any, seed: Any = 0) -> Featurizer:
    """`k` orthonormal directions, random until they are fitted."""
    return Subspace(ctx.new_identity(), k=at_least(k, 1, "`k`"), seed=as_seed(seed))


@builtin("Featurizers")
def gate(ctx: Context, over: Any = "feature") -> Featurizer:
    """A mask over features or heads: soft while it is fitted, and hard otherwise. `g.mask` is its value."""
    if over not in ("feature", "head"):
        raise refusal("bad_value", 'A gate is over "feature" or "head".', "Use one of the two.")
    return Gate(ctx.new_identity(), over=over)


@builtin("Featurizers")
def affine(ctx: Context, k: Any, seed: Any = 0) -> Featurizer:
    """A trainable map to `k` features, with a bias."""
    limits.LIST_LENGTH.check(at_least(k, 1, "`k`"))
    return Affine(ctx.new_identity(), k=k, seed=as_seed(seed))


@builtin("Featurizers")
def pca(ctx: Context, x: Any, k: Any) -> Featurizer:
    """The `k` principal directions of all the eligible vectors in `x`. Encoding does not subtract their mean.

    If they vary in fewer than `k` directions, the rest are fixed random ones at right angles, which mean nothing.
    """
    flat = flattened(ctx, x)
    most = min(width_of(flat), flat.type.size // width_of(flat) - 1)
    if at_least(k, 1, "`k`") > most:
        raise refusal(
            "bad_value", f"These vectors vary in at most {most} directions, not {k}.", "Lower `k`, or add rows."
        )
    basis = ctx.op(PrincipalDirections(k, flat.type.names), flat)
    return Pca((basis,), origin=origin_at(list(single_layers(x.place))) if isinstance(x, Reading) else None)


@builtin("Featurizers")
def span(ctx: Context, v: Any) -> Featurizer:
    """The line through a vector."""
    return Span((normalize(ctx, flattened(ctx, v)),))


@builtin("Featurizers")
def sae(ctx: Context, path: Any, *, center: Any = None) -> Featurizer:
    """A sparse autoencoder, from a folder, a bundle, or "owner/repository/folder" on the hub.

    `center=true` removes each token's mean first. Left out, it follows the SAE's config.
    """
    found = ctx.memo(("sae path", require(path, str, "A path")), lambda: find_sae(path, ctx.folder))

    def read() -> tuple[Dictionary, Training]:
        if found.suffix.lower() == ".safetensors" and found.name not in ("sae.safetensors", "sae_weights.safetensors"):
            return bundles.from_bundle(ctx, path, open_tensor_file(ctx, path), "sae"), Training()
        file = read_sae(found)
        ctx.notes.files[path] = (file.path, file.digest)
        return sae_origins.as_trained(ctx, path, dictionary_of(ctx, file), file.training), file.training

    made, training = ctx.memo(("sae", path), read)
    sae_origins.warn_of_doubts(ctx, path, training, center is None and made.rule.normalize != "layer_norm")
    return made if center is None else replace(made, rule=made.rule._replace(center=require(center, bool, "`center`")))


@builtin("Featurizers")
def linear(ctx: Context, path: Any) -> Any:
    """An encoder and decoder pair from a safetensors file: `(x - b_dec) W_enc + b_enc`, and `h W_dec + b_dec`."""
    return ctx.memo(("linear", path), lambda: bundles.from_bundle(ctx, path, open_tensor_file(ctx, path), "linear"))


@builtin("Featurizers")
def load(ctx: Context, path: Any) -> Any:
    """What `save` wrote to a safetensors file: a featurizer, a list of them, or a tensor."""
    file = open_tensor_file(ctx, path)
    return (
        ctx.memo(("load", path), lambda: bundles.from_bundle(ctx, path, file))
        if "kind" in file.metadata
        else tensor(ctx, path)
    )


@builtin("Featurizers")
def encode(ctx: Context, f: Any, x: Any) -> Tensor:
    """The features of `x`. Unlike `via`, this does not ask where `f` was made."""
    return through(
        ctx, as_featurizer(f), as_numbers(ctx, x, "What `encode` takes"), x.place if isinstance(x, Reading) else None
    )


@builtin("Featurizers", "whole")
def decode(ctx: Context, f: Any, h: Any) -> Any:
    """The activation that some features stand for."""
    features = ctx.map_points(ctx.span, as_numbers, h, "What `decode` takes")  # first, since a read gives `f` its width
    return ctx.map_points(ctx.span, _decode, as_used(ctx, f), features)


def _decode(ctx: Context, f: Any, h: Tensor) -> Tensor:
    single = getattr(getattr(f, "kept", None), "single", False)
    return as_featurizer(f).decode(ctx, (as_numbers if single else with_features)(ctx, h, "What `decode` takes"))


@builtin("Featurizers")
def param(ctx: Context, *sizes: Any, init: Any = 0, seed: Any = None, dims: Any = None) -> Tensor:
    """A free trainable tensor. `dims` names its dimensions, of which the last is "feature" by default.

    It starts at `init`, plus normal noise of variance 1 / its last size if `seed` is given.
    """
    default = [*(f"dim{at}" for at in range(len(sizes) - 1)), "feature"][: len(sizes)]
    names = (
        default if dims is None else [require(each, str, "Each of `dims`") for each in require(dims, tuple, "`dims`")]
    )
    if len(set(names)) != len(sizes) or len(names) != len(sizes) or {"row", *RAGGED_DIMS} & set(names):
        raise refusal(
            "bad_value",
            "`dims` needs a different name for each size.",
            'Use names other than "row", "token" and "key".',
        )
    result = TensorType(in_order([Dim(name, range(at_least(size, 1, "A size"))) for name, size in zip(names, sizes)]))
    limits.PARAMETERS.check(math.prod(sizes))
    start = as_numbers(ctx, init, "`init`")
    if start.type.live or broadcast(result, start.type).dims != result.dims:
        raise refusal("shape_mismatch", "`init` has a dimension that the parameter lacks.", "Reduce it first.")
    spread = 0.0 if seed is None else 1 / math.sqrt(sizes[-1] if sizes else 1)
    return ctx.op(
        Parameter(ctx.new_identity(), result.names, result.shape, spread, as_seed(seed or 0)), start, result=result
    )
