"""`tensor`, which reads a tensor and its dimensions from a safetensors file."""

import json
from typing import Any

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.saved_rows import SavedRows
from tracelang.compiler.frontend.base.values import require
from tracelang.compiler.frontend.builtins.registry import builtin, dimension_names
from tracelang.compiler.inputs.tensor_files import RawTensor, TensorFile, read_tensor_file
from tracelang.errors import listing, refusal, suggest
from tracelang.ir.manifest import STAMP_PREFIX, STATE_SUFFIX
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import Ragged
from tracelang.ir.types import RAGGED_DIMS, Dim, Rows, TensorType, TokenPositions, in_order
from tracelang.ops.sources import Stored


def open_tensor_file(ctx: Context, path: object) -> TensorFile:
    name = require(path, str, "A path")
    file = ctx.memo(("tensor file", name), lambda: read_tensor_file(ctx.folder / name))
    ctx.notes.files[name] = (file.path, file.digest)
    return file


@builtin("Files")
def tensor(ctx: Context, path: object, *, key: object = None, dims: object = None) -> Tensor:
    """A tensor from a safetensors file, whose path is relative to the document.

    `key` chooses among several tensors. `dims` names the dimensions of a tensor that `save` did not write.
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
