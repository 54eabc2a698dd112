"""Saves featurizers as bundles, and loads them again.

A bundle is a safetensors file whose header says what kind of featurizer it holds, and where that was made.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.stamps import PLACE_KEYS, Header, mismatch, origin_at
from tracelang.compiler.frontend.base.values import Featurizer, Origin, Picked, as_featurizer, is_list
from tracelang.compiler.frontend.features.dictionaries import Dictionary, dictionary_of
from tracelang.compiler.frontend.features.featurizers import (
    Affine,
    Chosen,
    Gate,
    Keep,
    Pca,
    Span,
    Stack,
    Standardized,
    Subspace,
    Trainable,
)
from tracelang.compiler.frontend.features.transcoders import Transcoder, checked
from tracelang.compiler.inputs.sae_files import Rule, SaeFile, checked_sae
from tracelang.compiler.inputs.tensor_files import RawTensor, TensorFile
from tracelang.compiler.positions.position import SliceValue
from tracelang.compiler.sweeps.swept import Labelled, labelled
from tracelang.errors import TracelangError, listing, refusal
from tracelang.ir.model import Model
from tracelang.ir.nodes import Tensor
from tracelang.ir.shapes import unlabelled
from tracelang.ir.types import RAGGED_DIMS, Dim, TensorType
from tracelang.ops.circuits.transcoders import AXES
from tracelang.ops.index import Flatten
from tracelang.ops.linear import MATRIX
from tracelang.ops.sources import Parameter, Stored

Bundled: TypeAlias = "Featurizer | Tensor | tuple[Bundled, ...]"
Contents = tuple[Header, dict[str, Tensor]]


def is_bundle(value: object) -> bool:
    """Says whether a value is saved as a bundle: a featurizer, or a list of featurizers and tensors without rows.

    A named list of tensors alone is not one, since it is saved as several values.
    """
    if not isinstance(value, tuple) or not is_list(value):
        return isinstance(value, Featurizer)
    others = [item for item in value if not (isinstance(item, Tensor) and item.type.rows is None)]
    if not others:
        return bool(value) and not isinstance(value, Labelled)
    return all(map(is_bundle, others))


def to_bundle(ctx: Context, value: object) -> Contents:
    """Gives the header and the tensors to save, for a value that `is_bundle` accepts or for one of its items."""
    if isinstance(value, Tensor):
        if set(value.type.names) & set(RAGGED_DIMS):
            remedy = "Save it under a name of its own."
            raise refusal("bad_save", "A value with tokens cannot be saved in a list.", remedy)
        return {"kind": "tensor", "dims": _dims_of(value)}, {"weight": value}
    if isinstance(value, Stack):
        return _of_parts(ctx, "stack", value.parts())
    if isinstance(value, tuple):
        return _of_parts(ctx, "list", value)
    if isinstance(value, Chosen):
        remedy = "Save the whole featurizer, and the index under a name of its own."
        raise refusal("bad_save", "A featurizer that picks by a measured index cannot be saved.", remedy)
    if isinstance(value, Keep):
        index = {"slice": value.index} if isinstance(value.index, SliceValue) else value.index
        return {"kind": "keep", "index": json.dumps(index)}, {}
    featurizer = as_featurizer(value)
    fields, tensors = _of_featurizer(ctx, featurizer)
    header = {"kind": featurizer.kind, "parametrization": "cayley" if isinstance(featurizer, Subspace) else ""}
    return header | fields | {"featurizer_dtype": "fp32"} | _place_fields(ctx, featurizer), tensors


def _of_parts(ctx: Context, kind: str, items: Sequence[object]) -> Contents:
    parts = [to_bundle(ctx, item) for item in items]
    header = {"kind": kind, "parts": json.dumps([own for own, _ in parts])}
    if isinstance(items, Labelled):
        header["labels"] = json.dumps(items.labels)
    return header, {f"{at}.{name}": tensor for at, (_, tensors) in enumerate(parts) for name, tensor in tensors.items()}


def _of_featurizer(ctx: Context, featurizer: Featurizer) -> Contents:
    """Gives a featurizer's tensors, and the header fields that depend on its kind."""
    if isinstance(featurizer, Dictionary):
        fields = {"rule": json.dumps(featurizer.rule._asdict()), "kept": json.dumps(featurizer.kept)}
        if isinstance(featurizer, Transcoder):
            if featurizer.is_in_file or featurizer.is_cross_layer:
                raise refusal("bad_save", "A transcoder that comes from files is not saved again.", "Copy its files.")
            fields["input"] = featurizer.input
        if featurizer.context is not None:
            fields["context_size"] = str(featurizer.context)
        return fields | _size_fields(*featurizer.tensors["W_enc"].type.shape), featurizer.tensors
    if isinstance(featurizer, Subspace) and featurizer.start is not None:
        basis = featurizer.basis(ctx, None)
        return _size_fields(*basis.type.shape) | {"stored": "basis"}, {"weight": basis}
    if isinstance(featurizer, Standardized):
        if any(each.type.names != ("feature",) for each in featurizer.weights):
            raise refusal("bad_save", "Only one vector of means and one of deviations can be saved.", "Reduce them.")
        return {}, dict(zip(("mu", "sigma"), featurizer.weights))
    if isinstance(featurizer, Trainable):
        weights = featurizer.known_weights(ctx)
    elif isinstance(featurizer, Pca | Span):
        weights = featurizer.weights
    else:
        raise TypeError(f"a {featurizer.kind} has no form as a bundle")
    weight = weights[0]
    if isinstance(featurizer, Gate):
        over, k = featurizer.over, weight.type.size
    elif isinstance(featurizer, Span):
        if weight.type.names != ("feature",):
            raise refusal("bad_save", "Only the line through one vector can be saved.", "Save the vectors themselves.")
        over, k = "", 1
    else:
        return _size_fields(*weight.type.shape), dict(zip(("weight", "bias"), weights))
    fields = {"over": over, "dims": _dims_of(weight)} | _size_fields(weight.type.size, k)
    return fields, {"weight": ctx.op(Flatten(weight.type.names), weight)}


def _size_fields(width: int, features: int) -> Header:
    return {"d": str(width), "k": str(features)}


def _place_fields(ctx: Context, featurizer: Featurizer) -> Header:
    """Describes where a featurizer was made, or failing that, where it has been used."""
    key = featurizer.identity if isinstance(featurizer, Trainable) else featurizer
    places = (featurizer.origin or origin_at(list(ctx.notes.places.get(key, ())))).places
    first = places[0] if places else dict.fromkeys(PLACE_KEYS, "")
    fields = first | {"site": first["component"] + (f"[{first['layer']}]" if first["layer"] else "")}
    if len(places) > 1:
        fields["places"] = json.dumps(places)
    return fields


def _dims_of(value: Tensor) -> str:
    """Writes a value's dimensions as JSON. Each has its labels, or its size if it is only numbered."""
    return json.dumps({dim.name: dim.labels if isinstance(dim.labels, tuple) else len(dim) for dim in value.type.dims})


def _type_from(dims: dict[str, int | list[str]]) -> TensorType:
    labels = {name: range(own) if isinstance(own, int) else tuple(own) for name, own in dims.items()}
    return TensorType(tuple(map(Dim, labels, labels.values())))


def from_bundle(ctx: Context, model: Model, path: str, file: TensorFile, kind: str | None = None) -> Bundled:
    """Loads a bundle. If a `kind` is given, the header must agree, and a file with no header is taken for that kind."""
    with _checked_header(model, path, file, kind) as header:
        entries = entries_of(file)
        if not entries:
            return _read(ctx, model, path, file, header, file.tensors)
        made = []
        for key, fields in entries.items():
            own = {"kind": "gate" if key.startswith("theta") else "subspace"} | header | fields | {"stored": "basis"}
            own["over"] = own.get("over") or own.get("group", "")
            made.append(_read(ctx, model, path, file, own, {"weight": file.tensors[key]}))
        return made[0] if len(made) == 1 else labelled(made, (key.partition("[")[2][:-1] for key in entries))


def entries_of(file: TensorFile) -> dict[str, Header]:
    """Lists a file's featurizer weights, if it has causalab's table of them. A sweep adds `[k=8]` to a name."""
    try:
        entries = json.loads(file.metadata.get("entries", "{}")) or ({"theta": {}} if "theta" in file.tensors else {})
        return {key: dict(own) for key, own in entries.items() if key.partition("[")[0] in ("weight", "theta")}
    except (ValueError, TypeError, AttributeError):
        raise refusal("bad_artifact", f"The `entries` of {file.path.name} are damaged.", "Save it again.") from None


def dictionary_from_bundle(ctx: Context, model: Model, path: str, file: TensorFile, kind: str) -> Dictionary:
    """Loads a bundle whose kind must be "sae" or "linear"."""
    with _checked_header(model, path, file, kind) as header:
        return _read_dictionary(ctx, model, path, file, header, file.tensors)


@contextmanager
def _checked_header(model: Model, path: str, file: TensorFile, kind: str | None) -> Iterator[Header]:
    """Checks a bundle's kind and model, and turns any fault in reading the rest of it into a refusal."""
    header = ({"kind": kind} if kind else {}) | file.metadata
    if kind not in (None, header.get("kind")):
        raise mismatch(path, {"kind": (header["kind"], str(kind))})
    _check_model(model, path, header)
    try:
        yield header
    except TracelangError:
        raise
    except (KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        named = header.get("kind", "featurizer")
        message = f"{path} is not a whole `{named}` bundle: {listing(error.args)} is missing or damaged."
        raise refusal("bad_artifact", message, "Save it again.") from None


def _check_model(model: Model, path: str, header: Header) -> None:
    """Compares models by commit or content hash if the header has one, so a model can be renamed or moved.

    A featurizer that was made from several models lists them all, and may be used with any.
    """
    key, revision = header.get("model_key", model.options.key), header.get("model_revision", "")
    differing = {} if key == model.options.key else {"model_key": (key, model.options.key)}
    if identities := [each for each in revision.split(", ") if re.fullmatch(r"[0-9a-f]{40,64}", each)]:
        if model.identity in identities:
            return
        differing["model_revision"] = (revision, model.identity)
    if differing:
        raise mismatch(path, differing)


def _read(
    ctx: Context, model: Model, path: str, file: TensorFile, header: Header, tensors: dict[str, RawTensor]
) -> Bundled:
    kind = header["kind"]
    if kind in ("list", "stack"):
        headers = json.loads(header["parts"])
        parts = [_read(ctx, model, path, file, own, _tensors_of_part(tensors, at)) for at, own in enumerate(headers)]
        if kind == "stack":
            return reduce(Stack, map(as_featurizer, parts))
        return labelled(parts, json.loads(header["labels"])) if "labels" in header else tuple(parts)
    if kind == "tensor":
        return _weight(ctx, tensors["weight"], _type_from(json.loads(header["dims"])))
    if kind == "keep":
        index = json.loads(header["index"])
        if isinstance(index, dict):
            return Keep(SliceValue(*index["slice"]))
        return Keep(tuple(index) if isinstance(index, list) else index)
    if kind == "standardize":
        vectors = (
            ctx.op(Stored(("feature",), *tensors[name], None))
            for name in ("mu", "sigma")
            if len(tensors[name].shape) == 1
        )
        mean, std = vectors
        return Standardized((mean, std), origin=_origin(model, path, header))
    if kind == "transcoder":
        return _read_transcoder(ctx, model, path, header, tensors)
    if kind in ("sae", "linear"):
        return _read_dictionary(ctx, model, path, file, header, tensors)
    return replace(_read_weighted(ctx, header, tensors), origin=_origin(model, path, header))


def _tensors_of_part(tensors: dict[str, RawTensor], index: int) -> dict[str, RawTensor]:
    return {name.partition(".")[2]: raw for name, raw in tensors.items() if name.startswith(f"{index}.")}


def _read_dictionary(
    ctx: Context, model: Model, path: str, file: TensorFile, header: Header, tensors: dict[str, RawTensor]
) -> Dictionary:
    default = Rule("relu" if header["kind"] == "sae" else "identity")
    rule, transposed = _rule_in(header) if "rule" in header else (default, frozenset[str]())
    kept = json.loads(header.get("kept", "null"))
    return replace(
        dictionary_of(ctx, checked_sae(SaeFile(file.path, file.digest, rule, tensors, transposed=transposed))),
        origin=_origin(model, path, header),
        kept=kept and Picked(tuple(kept[0]), kept[1]),
        context=int(header["context_size"]) if "context_size" in header else None,
    )


def _rule_in(header: Header) -> tuple[Rule, frozenset[str]]:
    """Returns a header's rule, and the matrices that it says are transposed, as a rule of release 0.1.0 could."""
    fields = json.loads(header["rule"])
    transposed = frozenset({"W_enc"} if fields.pop("transposed", False) else ())
    return Rule(**fields), transposed


def _read_transcoder(
    ctx: Context, model: Model, path: str, header: Header, tensors: dict[str, RawTensor]
) -> Transcoder:
    stored = {name: ctx.op(Stored(AXES[-len(raw.shape) :], *raw, None)) for name, raw in tensors.items()}
    rule, kept = _rule_in(header)[0], json.loads(header["kept"])
    made = Transcoder(
        rule,
        stored,
        kept and Picked(tuple(kept[0]), kept[1]),
        model=model,
        layer=int(header["layer"]),
        input=header["input"],
    )
    return checked(made, path, "artifact_mismatch")


def _read_weighted(ctx: Context, header: Header, tensors: dict[str, RawTensor]) -> Featurizer:
    """Reads one of the featurizers that have a tensor called `weight`."""
    kind, raw = header["kind"], tensors["weight"]
    if kind in ("gate", "span"):
        over = header.get("over") or "feature"
        dims = json.loads(header.get("dims", "null")) or ({} if over == "site" else {over: raw.shape[0]})
        vector = _weight(ctx, raw, _type_from(dims), may_be_flat=True)
        if kind == "span":
            return Span((vector,))
        return Gate(ctx.new_identity(), (vector,), over=over)
    if header.get("parametrization") not in (None, "", "None", "cayley"):
        raise ValueError("its parametrization")
    if len(raw.shape) != 2:
        raise ValueError("its shape")
    matrix, k = _weight(ctx, raw, unlabelled(MATRIX, raw.shape)), raw.shape[1]
    if kind == "pca":
        return Pca((matrix,))
    if kind == "subspace" and header.get("stored") == "basis":
        made = Subspace(ctx.new_identity(), k=k, start=matrix)
        return replace(made, weights=(made.parameter(ctx, matrix.type),))
    if kind == "subspace":
        return Subspace(ctx.new_identity(), (matrix,), k)
    if kind == "affine":
        return Affine(ctx.new_identity(), (matrix, _weight(ctx, tensors["bias"], unlabelled(("feature",), (k,)))), k)
    raise KeyError(kind)


def _weight(ctx: Context, raw: RawTensor, wanted: TensorType, may_be_flat: bool = False) -> Tensor:
    """Makes a stored tensor a parameter. Two with equal bytes would otherwise be one node, and be fitted as one."""
    if raw.shape != wanted.shape and not (may_be_flat and raw.shape == (wanted.size,)):
        raise ValueError("its shape")
    stored = ctx.op(Stored(wanted.names, raw.dtype, wanted.shape, raw.data, None), result=wanted)
    return ctx.op(Parameter(ctx.new_identity(), wanted.names, wanted.shape, 0.0, 0), stored, result=wanted)


def _origin(model: Model, path: str, header: Header) -> Origin:
    if "places" in header:
        return Origin(path, tuple(json.loads(header["places"])), model)
    place = {key: _normalized(key, header.get(key, "")) for key in PLACE_KEYS}
    return Origin(path, (place,) if place["component"] else (), model)


def _normalized(key: str, text: str) -> str:
    """Rewrites one field of a place in our own form. Other tools write lists of heads, and "none", in other ways."""
    if key == "component":
        return text
    numbers = [int(each) for each in re.findall(r"\d+", text)]
    if not numbers:
        return ""
    return str(numbers[0]) if key == "layer" else json.dumps(numbers)
