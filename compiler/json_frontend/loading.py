"""Finds the file that a JSON document names, and gives the call that loads the wanted part of it."""

import os
from pathlib import Path

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.stamps import mismatch
from tracelang.compiler.frontend.base.values import as_featurizer
from tracelang.compiler.frontend.builtins.featurizing import open_tensor_file
from tracelang.compiler.frontend.features.bundles import entries_of
from tracelang.compiler.frontend.features.dictionaries import Dictionary
from tracelang.compiler.frontend.features.featurizers import Gate, Pca, Trainable, width_of
from tracelang.compiler.inputs.saes.layouts import folder_of, layout_in
from tracelang.compiler.json_frontend.base.coordinates import chosen_entry
from tracelang.compiler.json_frontend.base.description import MATRIX, Call, Loaded, call
from tracelang.errors import refusal, suggest
from tracelang.grammar.json_format.parser import Json
from tracelang.ir.manifest import STAMP_PREFIX, STATE_SUFFIX

_SAE_ARCHIVES = (".npz", ".pt", ".pth")


def found_at(ctx: Context, file: str) -> str:
    """Gives a file's path from the document's folder. It is looked for there, and then in the working directory."""
    is_elsewhere = not os.path.exists(ctx.folder / file) and os.path.exists(file)
    return os.path.relpath(file, ctx.folder.resolve()) if is_elsewhere else file


def loading_call(ctx: Context, wanted: Loaded, coordinates: dict[str, Json]) -> Call:
    name, stated = found_at(ctx, wanted.file), dict(wanted.entry) if wanted.entry else None
    if wanted.kind == "sae" and _has_a_layout(ctx.folder / name):
        return call("sae", name)
    file = open_tensor_file(ctx, name)
    if wanted.slot is not None:
        tensors = [key for key in file.tensors if not key.endswith(STATE_SUFFIX)]
        keys = [key for key in tensors if key.partition("[")[0] == wanted.slot]
        if not keys:
            remedy = f"Name one in `entry.slot`. {suggest(wanted.slot, {key.partition('[')[0] for key in tensors})}"
            raise refusal("bad_artifact", f"{name} has no tensor `{wanted.slot}`.", remedy)
        key = chosen_entry(name, keys, stated, coordinates)
        is_matrix = len(file.tensors[key].shape) == 2 and STAMP_PREFIX + key not in file.metadata
        return call("tensor", name, key=key, dims=MATRIX if is_matrix else None)
    entries = entries_of(file)
    if wanted.holds_basis and not entries and "kind" not in file.metadata and wanted.kind in (None, "subspace"):
        basis = call("load", name, kind="pca")
        return basis if wanted.kind is None else call("subspace", wanted.k or _columns(ctx, name), init=basis)
    whole = call("load", name, kind=wanted.kind)
    key = chosen_entry(name, entries or ["weight"], stated, coordinates)
    return whole if len(entries) < 2 else call("[]", whole, key.partition("[")[2][:-1])


def _has_a_layout(path: Path) -> bool:
    """Tells an SAE in some library's own layout from a safetensors file that stands alone, whatever its name."""
    if not os.path.isfile(path):
        return os.path.isdir(path) or not path.suffix
    return path.suffix.lower() in _SAE_ARCHIVES or layout_in(folder_of(path)) is not None


def _columns(ctx: Context, name: str) -> int:
    weight = open_tensor_file(ctx, name).tensors.get("weight")
    return weight.shape[-1] if weight and weight.shape else 1


def check_loaded(wanted: Loaded, loaded: object) -> None:
    """Checks a featurizer against what the document says of it."""
    if wanted.slot is not None:
        return
    made, k = as_featurizer(loaded), wanted.k
    if isinstance(made, Dictionary):
        k = width_of(made.tensors["W_enc"])
    elif k is not None and isinstance(made, Trainable | Pca):
        k = width_of(made.weights[0]) if isinstance(made, Pca) else made.k
    if wanted.k not in (None, k):
        raise mismatch(wanted.file, {"k": (str(k), str(wanted.k))})
    if isinstance(made, Gate) and wanted.over not in (None, made.over):
        raise mismatch(wanted.file, {"group": (made.over, str(wanted.over))})
