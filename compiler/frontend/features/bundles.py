"""Featurizers to and from safetensors bundles."""

import json
import re
from dataclasses import replace
from typing import Any

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.stamps import PLACE_KEYS, Header, mismatch, origin_at
from tracelang.compiler.frontend.base.values import Featurizer, Origin, Picked, SliceValue, is_list
from tracelang.compiler.frontend.features.dictionaries import Dictionary, dictionary_of
from tracelang.compiler.frontend.features.featurizers import (
    Affine,
    Gate,
    Keep,
    Pca,
    Span,
    Stack,
    Subspace,
    Trainable,
    matrix_type,
)
from tracelang.compiler.inputs.sae_files import Rule, SaeFile, checked_sae
from tracelang.compiler.inputs.tensor_files import RawTensor, TensorFile
from tracelang.compiler.sweeps.swept import Labelled, labelled
from tracelang.errors import TracelangError, listing, refusal
from tracelang.ir.nodes import Tensor
from tracelang.ir.types import RAGGED_DIMS, Dim, TensorType
from tracelang.ops.index import Flatten
from tracelang.ops.sources import Parameter, Stored

_WEIGHTS = {
    "subspace": ("weight",),
    "pca": ("weight",),
    "gate": ("weight",),
    "span": ("weight",),
    "affine": ("weight", "bias"),
}


def is_bundle(value: Any) -> bool:
    if not is_list(value):
        return isinstance(value, Featurizer)
    free = [isinstance(item, Tensor) and item.type.rows is None for item in value]
    return (any(map(is_bundle, value)) or (any(free) and not isinstance(value, Labelled))) and all(
        is_free or is_bundle(item) for item, is_free in zip(value, free)
    )


def _dims_of(value: Tensor) -> str:
    return json.dumps(
        {dim.name: list(dim.labels) if isinstance(dim.labels, tuple) else len(dim) for dim in value.type.dims}
    )


def _type_from(dims: dict[str, Any]) -> TensorType:
    return TensorType(
        tuple(Dim(name, range(own) if isinstance(own, int) else tuple(own)) for name, own in dims.items())
    )


def to_bundle(ctx: Context, value: Any) -> tuple[Header, dict[str, Tensor]]:
    if isinstance(value, Tensor):
        if set(value.type.names) & set(RAGGED_DIMS):
            raise refusal(
                "bad_save", "A value with tokens cannot be saved in a list.", "Save it under a name of its own."
            )
        return {"kind": "tensor", "dims": _dims_of(value)}, {"weight": value}
    if isinstance(value, Stack) or is_list(value):
        parts = [to_bundle(ctx, each) for each in (value.parts() if isinstance(value, Stack) else value)]
        header = {"kind": "list" if is_list(value) else "stack", "parts": json.dumps([own for own, _ in parts])}
        header |= {"labels": json.dumps(value.labels)} if isinstance(value, Labelled) else {}
        return header, {f"{at}.{name}": each for at, (_, own) in enumerate(parts) for name, each in own.items()}
    if isinstance(value, Keep):
        return {
            "kind": "keep",
            "index": json.dumps({"slice": value.index} if isinstance(value.index, SliceValue) else value.index),
        }, {}
    header = {"kind": value.kind, "parametrization": "cayley" if isinstance(value, Subspace) else ""}
    if isinstance(value, Dictionary):
        tensors = value.tensors
        header |= {"rule": json.dumps(value.rule._asdict()), "kept": json.dumps(value.kept)}
        header |= {} if value.context is None else {"context_size": str(value.context)}
    else:
        tensors = dict(
            zip(_WEIGHTS[value.kind], value.known_weights(ctx) if isinstance(value, Trainable) else value.weights)
        )
    first = tensors.get("weight") or tensors["W_enc"]
    if isinstance(value, Gate | Span):
        if isinstance(value, Span) and first.type.names != ("feature",):
            raise refusal("bad_save", "Only the line through one vector can be saved.", "Save the vectors themselves.")
        header |= {
            "over": getattr(value, "over", ""),
            "dims": _dims_of(first),
        }
        tensors = {"weight": ctx.op(Flatten(first.type.names), first)}
    d, k = (
        (first.type.size, first.type.size if isinstance(value, Gate) else 1)
        if isinstance(value, Gate | Span)
        else map(len, first.type.dims)
    )
    return header | {"d": str(d), "k": str(k), "featurizer_dtype": "fp32"} | _where(ctx, value), tensors


def _where(ctx: Context, value: Featurizer) -> Header:
    used = (value.origin or origin_at(list(ctx.notes.places.get(getattr(value, "identity", value), ())))).places
    first = used[0] if used else dict.fromkeys(PLACE_KEYS, "")
    site = first["component"] + (f"[{first['layer']}]" if first["layer"] else "")
    return first | {"site": site} | ({"places": json.dumps(used)} if len(used) > 1 else {})


def from_bundle(ctx: Context, path: str, file: TensorFile, kind: str | None = None) -> Any:
    """`kind` is what the document takes it for; a file with no header is believed to be that."""
    header = ({"kind": kind} if kind else {}) | file.metadata
    if kind not in (None, header["kind"]):
        raise mismatch(path, {"kind": (header["kind"], str(kind))})
    _check_model(ctx, path, header)
    try:
        return _read(ctx, path, file, header, file.tensors)
    except TracelangError:
        raise
    except (KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        message = f"{path} is not a whole `{header['kind']}` bundle: {listing(error.args)} is missing or damaged."
        raise refusal("bad_artifact", message, "Save it again.") from None


def _check_model(ctx: Context, path: str, header: Header) -> None:
    """By commit or content where the stamp has one, so that a model may be renamed or moved."""
    key, revision = header.get("model_key", ctx.options.key), header.get("model_revision", "")
    exact = re.fullmatch(r"[0-9a-f]{40,64}", revision)
    if revision == ctx.model_identity() if exact else key == ctx.options.key:
        return
    pairs = {
        "model_key": (key, ctx.options.key),
        "model_revision": (revision, ctx.model_identity() if exact else revision),
    }
    raise mismatch(path, {name: pair for name, pair in pairs.items() if pair[0] != pair[1]})


def _read(ctx: Context, path: str, file: TensorFile, header: Header, tensors: dict[str, RawTensor]) -> Any:
    kind = header["kind"]
    if kind in ("list", "stack"):
        parts = [
            _read(
                ctx,
                path,
                file,
                own,
                {name.partition(".")[2]: raw for name, raw in tensors.items() if name.startswith(f"{at}.")},
            )
            for at, own in enumerate(json.loads(header["parts"]))
        ]
        while kind == "stack" and len(parts) > 1:
            parts[:2] = [Stack(parts[0], parts[1])]
        return (
            parts[0]
            if kind == "stack"
            else labelled(parts, json.loads(header["labels"]))
            if "labels" in header
            else tuple(parts)
        )
    if kind == "tensor":
        result, raw = _type_from(json.loads(header["dims"])), tensors["weight"]
        if raw.shape != tuple(map(len, result.dims)):
            raise ValueError("its shape")
        return _own_copy(ctx, ctx.op(Stored(result.names, *raw, None), result=result))
    if kind == "keep":
        index = json.loads(header["index"])
        return Keep(
            SliceValue(*index["slice"])
            if isinstance(index, dict)
            else tuple(index)
            if isinstance(index, list)
            else index
        )
    stamp = {key: _normal(key, header.get(key, "")) for key in PLACE_KEYS}
    origin = Origin(
        path, tuple(json.loads(header["places"])) if "places" in header else (stamp,) if stamp["component"] else ()
    )
    if kind in ("sae", "linear"):
        rule = Rule(**json.loads(header["rule"])) if "rule" in header else Rule("relu" if kind == "sae" else "identity")
        kept = json.loads(header.get("kept", "null"))
        made = dictionary_of(ctx, checked_sae(SaeFile(file.path, file.digest, rule, tensors)))
        context = int(header["context_size"]) if "context_size" in header else None
        return replace(made, origin=origin, kept=kept and Picked(tuple(kept[0]), kept[1]), context=context)
    return replace(_plain(ctx, header, tensors), origin=origin)


def _normal(key: str, text: str) -> str:
    """Other tools write a list of heads, or the lack of one, in their own ways."""
    numbers = [int(each) for each in re.findall(r"\d+", text)]
    return (
        text
        if key == "component"
        else ""
        if not numbers
        else str(numbers[0])
        if key == "layer"
        else json.dumps(numbers)
    )


def _own_copy(ctx: Context, stored: Tensor) -> Tensor:
    """Equal bytes are one node, but two trainables that start alike must still be fitted apart."""
    own = stored.type
    return ctx.op(Parameter(ctx.new_identity(), own.names, own.shape, 0.0, 0), stored, result=own)


def _plain(ctx: Context, header: Header, tensors: dict[str, RawTensor]) -> Featurizer:
    kind, weight = header["kind"], tensors["weight"]

    def stored(raw: RawTensor, result: TensorType) -> Tensor:
        shape = tuple(map(len, result.dims))
        if len(raw.shape) == 2 != len(shape) or result.size != raw.shape[0] * (
            raw.shape[1] if len(raw.shape) == 2 else 1
        ):
            raise ValueError("its shape")
        return _own_copy(ctx, ctx.op(Stored(result.names, raw.dtype, shape, raw.data, None), result=result))

    if kind in ("gate", "span"):
        sizes = json.loads(header.get("dims", "null")) or {"feature": weight.shape[0]}
        vector = stored(weight, _type_from(sizes))
        return (
            Span((vector,))
            if kind == "span"
            else Gate(ctx.new_identity(), (vector,), over=header.get("over") or "feature")
        )
    if header.get("parametrization") not in (None, "", "None", "cayley"):
        raise ValueError("its parametrization")
    matrix, k = stored(weight, matrix_type(*weight.shape)), weight.shape[1]
    if kind == "affine":
        return Affine(ctx.new_identity(), (matrix, stored(tensors["bias"], TensorType(matrix.type.dims[1:]))), k)
    return {"pca": Pca((matrix,)), "subspace": Subspace(ctx.new_identity(), (matrix,), k)}[kind]
