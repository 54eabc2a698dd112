"""Built-ins that make, load and apply featurizers, and `param` and `tensor`, which make plain tensors."""

import json
import math
from dataclasses import replace
from typing import Any

from tracelang import limits
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.saved_rows import SavedRows
from tracelang.compiler.frontend.base.stamps import origin_at
from tracelang.compiler.frontend.base.values import (
    Featurizer,
    Reading,
    as_featurizer,
    as_seed,
    at_least,
    is_number,
    require,
    wrong_type,
)
from tracelang.compiler.frontend.builtins.mechanisms import normalize
from tracelang.compiler.frontend.builtins.registry import builtin, dimension_names
from tracelang.compiler.frontend.features import bundles, control_vectors, sae_origins
from tracelang.compiler.frontend.features.dictionaries import Dictionary, dictionary_of
from tracelang.compiler.frontend.features.featurizers import (
    Affine,
    Basis,
    Gate,
    Pca,
    Span,
    Standardized,
    Subspace,
    as_used,
    flattened,
    width_of,
)
from tracelang.compiler.frontend.features.transcoders import from_files, from_tensors
from tracelang.compiler.frontend.interventions.adapters import model_for
from tracelang.compiler.frontend.interventions.places import single_layers
from tracelang.compiler.frontend.interventions.reading import through
from tracelang.compiler.frontend.interventions.tensors import as_numbers, binary, with_features
from tracelang.compiler.inputs.sae_training import Training
from tracelang.compiler.inputs.saes.layouts import is_bare_file, read_sae
from tracelang.compiler.inputs.tensor_files import RawTensor, TensorFile
from tracelang.compiler.inputs.transcoder_files import INPUTS
from tracelang.compiler.sweeps.swept import Labelled
from tracelang.errors import listing, refusal, suggest
from tracelang.ir.manifest import CONTROL_FORMAT, STAMP_PREFIX, STATE_SUFFIX
from tracelang.ir.model import Model
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import Ragged
from tracelang.ir.shapes import broadcast, unlabelled
from tracelang.ir.types import RAGGED_DIMS, Dim, Rows, TensorType, TokenPositions, in_order
from tracelang.ops.index import Pick
from tracelang.ops.linear import MATRIX
from tracelang.ops.pca import PrincipalDirections
from tracelang.ops.pointwise import StopGradient
from tracelang.ops.ranking import Top
from tracelang.ops.sources import Parameter, Stored


@builtin("Featurizers")
def subspace(ctx: Context, k: object, seed: object = 0, *, init: object = None) -> Featurizer:
    """A featurizer of `k` orthonormal directions, which are random until they are fitted.

    `init` is a `pca` or a subspace, whose first `k` directions it starts from. With `init="qr"`, it starts from the QR
    factor of a normal matrix.
    """
    made = Subspace(ctx.new_identity(), k=at_least(k, 1, "`k`"), seed=as_seed(seed))
    if init is None or init == "qr":
        return made if init is None else replace(made, start="qr")
    if not isinstance(init, Basis):
        raise wrong_type("`init`", 'a `pca`, a subspace or "qr"', init)
    basis = init.basis(ctx, None)
    if made.k > basis.type.shape[1]:
        message = f"`init` has {basis.type.shape[1]} directions, and `k` is {made.k}."
        raise refusal("bad_value", message, "Lower `k`, or start from a wider basis.")
    first = ctx.op(Pick(MATRIX[1], tuple(range(made.k)), False), basis)
    weights = (made.parameter(ctx, first.type),)
    return replace(made, weights=weights, start=ctx.op(StopGradient(), first), origin=init.origin)


@builtin("Featurizers")
def gate(ctx: Context, over: object = "feature", *, init: object = 0.5) -> Featurizer:
    """A trainable mask over features or heads. It is soft during `fit`, and 0 or 1 otherwise. `g.mask` is its value.

    `over="site"` makes one weight for the whole place. `init` is what the soft mask starts at.
    """
    if over not in ("feature", "head", "site"):
        raise refusal("bad_value", 'A gate is over "feature", "head" or "site".', "Use one of those.")
    if not is_number(init) or not 0 < init < 1:
        raise refusal("bad_value", "A gate's `init` is a number between 0 and 1.", "Give one such as 0.9.")
    return Gate(ctx.new_identity(), over=str(over), theta=math.log(init / (1 - init)))


@builtin("Featurizers")
def top_gate(ctx: Context, g: object, k: object) -> Featurizer:
    """A fitted or loaded gate, with exactly its `k` largest weights open. Ties go to the earliest."""
    if not isinstance(g, Gate) or not g.weights:
        raise wrong_type("What `top_gate` takes", "a gate that was fitted or loaded", g)
    (theta,), count = g.weights, at_least(k, 0, "`k`")
    if count > theta.type.size:
        raise refusal("bad_value", f"This gate has {theta.type.size} weights, and `k` is {count}.", "Lower `k`.")
    is_open = ctx.op(Top(count, theta.type.names), theta)
    return replace(g, identity=ctx.new_identity(), weights=(binary(ctx, "-", is_open, 0.5),))


@builtin("Featurizers")
def standardize(ctx: Context, mean: object, std: object) -> Featurizer:
    """A featurizer whose features are `(x - mean) / std`."""
    return Standardized((flattened(ctx, mean), flattened(ctx, std)))


@builtin("Featurizers")
def affine(ctx: Context, k: object, seed: object = 0, *, init: object = "random") -> Featurizer:
    """A trainable linear map to `k` features, with a bias. It can be read through, but not written through.

    Its matrix starts as `init`: "random", "zero" or "identity".
    """
    if init not in ("random", "zero", "identity"):
        raise refusal("bad_value", 'An affine map\'s `init` is "random", "zero" or "identity".', "Use one of those.")
    k = at_least(k, 1, "`k`")
    limits.LIST_LENGTH.check(k)
    return Affine(ctx.new_identity(), k=k, seed=as_seed(seed), start=str(init))


@builtin("Featurizers")
def pca(ctx: Context, x: object, k: object) -> Featurizer:
    """A featurizer of the first `k` principal directions of the eligible vectors in `x`.

    Encoding does not subtract their mean. If they vary in fewer than `k` directions, the remaining directions are
    orthogonal but arbitrary, and mean nothing.
    """
    flat, k = flattened(ctx, x), at_least(k, 1, "`k`")
    most = min(width_of(flat), flat.type.size // width_of(flat) - 1)
    if k > most:
        message = f"These vectors vary in at most {most} directions, not {k}."
        raise refusal("bad_value", message, "Lower `k`, or add rows.")
    basis = ctx.op(PrincipalDirections(k, flat.type.names), flat)
    return Pca((basis,), origin=origin_at(list(single_layers(x.place))) if isinstance(x, Reading) else None)


@builtin("Featurizers")
def span(ctx: Context, v: object) -> Featurizer:
    """A featurizer with one feature: the coordinate along the direction of `v`."""
    return Span((normalize(ctx, flattened(ctx, v)),))


@builtin("Featurizers")
def sae(ctx: Context, path: object, id: object = None, *, center: object = None, model: object = None) -> Featurizer:
    """A sparse autoencoder, from a folder, a file, or "owner/repository/folder" on the hub.

    With `id`, `path` is the name of one of SAELens's releases, and the SAE is corrected as SAELens corrects it.
    `center=true` first subtracts from each token's vector the mean of its elements. By default, the SAE's config
    decides. `model` is the one that it is for, if that is not the statement's.
    """
    path, base = require(path, str, "A path"), model_for(ctx, model).base
    sae_id, release = None if id is None else require(id, str, "An SAE's id"), None
    if sae_id is None or "/" in path:  # as in SAELens, a repository and a folder may stand for a release and an id
        path = path if sae_id is None else f"{path.rstrip('/')}/{sae_id}"
        found = ctx.memo(("sae path", path), ctx.inputs.sae_path, path, ctx.folder)
    else:
        found, release = ctx.memo(("sae release", path, sae_id), ctx.inputs.sae_release, path, sae_id)
        path = f"{path}:{sae_id}"

    def read() -> tuple[Dictionary, Training]:
        if release is None and is_bare_file(found):
            return _dictionary_in(ctx, base, path, "sae"), Training()
        file = read_sae(found, release)
        ctx.notes.files[path] = (file.path, file.digest)
        return sae_origins.as_trained(base, path, dictionary_of(ctx, file), file.training), file.training

    made, training = ctx.memo(("sae", base, path), read)
    sae_origins.warn_of_doubts(ctx, base, path, training, center is None and made.rule.normalize != "layer_norm")
    return made if center is None else replace(made, rule=made.rule._replace(center=require(center, bool, "`center`")))


@builtin("Featurizers")
def transcoder(
    ctx: Context, source: object, *, layer: object = None, input: object = None, k: object = None, model: object = None
) -> Featurizer | tuple[Featurizer, ...]:
    """A transcoder from a file, a folder or the hub, or for a set's folder, a list of them by layer.

    `layer` and `input` say what its files do not. `source` may instead be a named list of `W_enc`, `b_enc`, `W_dec`,
    `b_dec`, and perhaps `W_skip` or `threshold`. Then `k` keeps only that many features at each token.
    """
    base = model_for(ctx, model).base
    at = None if layer is None else at_least(layer, 0, "`layer`")
    if input is not None and require(input, str, "`input`") not in INPUTS:
        raise refusal("bad_value", f"A transcoder cannot read {input!r}.", f"Give one of: {listing(INPUTS)}.")
    if isinstance(source, Labelled) and at is not None:
        tensors = {name: as_numbers(ctx, each, f"`{name}`") for name, each in zip(source.labels, source)}
        return from_tensors(base, tensors, at, str(input or "mlp_input"), 0 if k is None else at_least(k, 1, "`k`"))
    if not isinstance(source, str) or k is not None:
        message = "`transcoder` takes a path, or a named list of tensors with `layer=` and perhaps `k=`."
        raise refusal("bad_call", message, 'Write `transcoder("folder")`, or `transcoder(named(W_enc=…, …), layer=3)`.')
    files = ctx.memo(("transcoder files", source, base), ctx.inputs.transcoders, source, ctx.folder, base.facts.layers)
    sae_origins.warn_of_doubts(ctx, base, source, Training(model=files.model), False)
    return ctx.memo(("transcoder", source, base, at, input), from_files, ctx, base, source, files, at, input)


@builtin("Featurizers")
def linear(ctx: Context, path: object, *, model: object = None) -> Featurizer:
    """A linear encoder and decoder from a safetensors file: `(x - b_dec) W_enc + b_enc`, and `h W_dec + b_dec`."""
    base = model_for(ctx, model).base
    return ctx.memo(("linear", base, path), _dictionary_in, ctx, base, require(path, str, "A path"), "linear")


def _dictionary_in(ctx: Context, model: Model, path: str, kind: str) -> Dictionary:
    return bundles.dictionary_from_bundle(ctx, model, path, open_tensor_file(ctx, path), kind)


@builtin("Featurizers")
def load(ctx: Context, path: object, *, kind: object = None, model: object = None) -> bundles.Bundled:
    """What `save` wrote to a safetensors file: a featurizer, a list of them, or a tensor. Or a control vector.

    A featurizer must have been made on `model`, which by default is the statement's. `kind` is what it must be, and
    what a file with no header is taken for.
    """
    file, wanted = open_tensor_file(ctx, path), None if kind is None else require(kind, str, "`kind`")
    if wanted is None and "kind" not in file.metadata and not bundles.entries_of(file):
        return tensor(ctx, path)
    base = model_for(ctx, model).base
    return ctx.memo(("load", base, path, wanted), bundles.from_bundle, ctx, base, path, file, wanted)


@builtin("Featurizers")
def encode(ctx: Context, f: object, x: object) -> Tensor:
    """The features of `x` under the featurizer `f`. Unlike `via`, it does not check where `f` was made."""
    place = x.place if isinstance(x, Reading) else None
    return through(ctx, as_featurizer(f), as_numbers(ctx, x, "What `encode` takes"), place)


@builtin("Featurizers", "whole")
def decode(ctx: Context, f: object, h: object) -> object:
    """The activation that the featurizer `f` reconstructs from the features `h`."""
    # `h` is evaluated first, because reading it through `f` may be what gives `f` its width.
    features = ctx.map_points(ctx.span, as_numbers, h, "What `decode` takes")
    return ctx.map_points(ctx.span, _decode, as_used(ctx, f), features)


def _decode(ctx: Context, f: object, h: Tensor) -> Tensor:
    is_one_latent = isinstance(f, Dictionary) and f.is_one_latent
    return as_featurizer(f).decode(ctx, h if is_one_latent else with_features(ctx, h, "What `decode` takes"))


@builtin("Featurizers")
def param(ctx: Context, *sizes: object, init: object = 0, seed: object = None, dims: object = None) -> Tensor:
    """A trainable tensor of these sizes. `dims` names its dimensions; by default the last is "feature".

    It starts at `init`. If `seed` is given, normal noise is added, with a variance of 1 over the last size.
    """
    default = (*(f"dim{at}" for at in range(len(sizes) - 1)), "feature")[: len(sizes)]
    names = default if dims is None else dimension_names(dims)
    if len(set(names)) != len(sizes) or len(names) != len(sizes) or {"row", *RAGGED_DIMS} & set(names):
        remedy = 'Use names other than "row", "token" and "key".'
        raise refusal("bad_value", "`dims` needs a different name for each size.", remedy)
    shape = tuple(at_least(size, 1, "A size") for size in sizes)
    limits.PARAMETERS.check(math.prod(shape))
    wanted, start = unlabelled(names, shape), as_numbers(ctx, init, "`init`")
    if start.type.live or broadcast(wanted, start.type).dims != wanted.dims:
        raise refusal("shape_mismatch", "`init` has a dimension that the parameter lacks.", "Reduce it first.")
    spread = 0.0 if seed is None else 1 / math.sqrt(shape[-1] if shape else 1)
    return ctx.op(Parameter(ctx.new_identity(), wanted.names, wanted.shape, spread, as_seed(seed or 0)), start)


def open_tensor_file(ctx: Context, path: object) -> TensorFile:
    name = require(path, str, "A path")
    file = ctx.memo(("tensor file", name), lambda: ctx.inputs.tensor_file(ctx.folder / name))
    ctx.notes.files[name] = (file.path, file.digest)
    if file.path.suffix.lower() == CONTROL_FORMAT:
        control_vectors.warn_of_another_model(ctx, name, file)
    return file


@builtin("Files")
def tensor(ctx: Context, path: object, *, key: object = None, dims: object = None) -> Tensor:
    """A tensor from a safetensors file, whose path is relative to the document.

    `key` chooses among several tensors. `dims` names the dimensions of a tensor that `save` did not write.
    A `.gguf` file is a control vector. It has a dimension "layer", for the blocks whose output it is added to.
    """
    file = open_tensor_file(ctx, path)
    keys = [name for name in file.tensors if not name.endswith(STATE_SUFFIX)]
    if key is None and len(keys) != 1:
        raise refusal("bad_artifact", f"{path} holds {len(keys)} tensors.", f"Choose one with `key=`: {listing(keys)}.")
    name = keys[0] if key is None else require(key, str, "`key`")
    if name not in keys:
        raise refusal("bad_artifact", f"{path} has no tensor `{name}`.", suggest(name, keys), known=keys)
    names = None if dims is None else dimension_names(dims)
    return ctx.memo(("tensor", file, name, names), _load, ctx, file, name, names)


def _load(ctx: Context, file: TensorFile, name: str, given: tuple[str, ...] | None) -> Tensor:
    raw, states = file.tensors[name], file.tensors.get(name + STATE_SUFFIX)
    try:
        stamp = json.loads(file.metadata.get(STAMP_PREFIX + name, "{}")) if given is None else {}
        names = tuple(stamp.get("dims", given if given is not None else ("feature",)[: len(raw.shape)]))
        result = _type_of(raw, names, stamp | {"ineligible": states is not None}, file.path.name)
        if states is not None and (states.shape != raw.shape or states.dtype != "int8"):
            raise ValueError(name)
    except (ValueError, KeyError, TypeError, AttributeError):
        message = f"`{name}` has shape {list(raw.shape)}, and its dimensions are not known, or do not fit it."
        raise refusal("bad_artifact", message, 'Name each once, as in `dims=["layer", "feature"]`.') from None
    ctx.has_saved_rows |= isinstance(result.rows, SavedRows)
    return ctx.op(Stored(names, *raw, states.data if states else None), result=result)


def _type_of(raw: RawTensor, names: tuple[str, ...], stamp: dict[str, Any], file: str) -> TensorType:
    """Rebuilds a type from `stamp`, the JSON that `save` puts in the header. Raises ValueError if it does not fit."""
    has_own_rows = "example_ids" in stamp
    labels, sizes = dict(stamp.get("labels", {})), dict(zip(names, raw.shape))
    # Where the sweep points have different labels, the dimension cannot take them, so its items are numbered.
    for key in stamp.get("by_point", [{}])[0]:
        if key in sizes:
            labels[key] = [f"#{at}" for at in range(sizes[key])]
        elif key == "example_ids":
            stamp = stamp | {key: [f"#{at}" for at in range(sizes["row"])]}
    dims = [
        Dim(name, tuple(labels[name]) if name in labels else range(size))
        for name, size in zip(names, raw.shape, strict=True)
    ]
    if len(set(names)) < len(names) or tuple(map(len, dims)) != raw.shape or 0 in raw.shape:
        raise ValueError(names)
    rows = Rows.numbered(range(sizes["row"]), stamp.get("serves_every_row", False)) if "row" in sizes else None
    if rows is not None and "example_ids" in stamp:
        fields = (tuple(stamp["example_ids"]), rows.indices, rows.contents, rows.broadcasts)
        if len(fields[0]) != len(rows):
            raise ValueError(names)
        rows = SavedRows(*fields, file, stamp.get("rows_digest")) if has_own_rows else Rows(*fields)
    tokens, keys = (
        TokenPositions(Ragged(map(tuple, stamp.get(f"{name}_positions", [range(sizes[name])]))), None)
        if name in sizes
        else None
        for name in RAGGED_DIMS
    )
    filters = frozenset({"cells"} if stamp.get("ineligible") else ())
    kind, categories = stamp.get("kind", "number"), tuple(stamp.get("categories", ()))
    return TensorType(in_order(dims), rows, tokens, keys, filters=filters, kind=kind, categories=categories)
