"""Reads safetensors files as bytes, without torch."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors

from tracelang.errors import refusal

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}


class RawTensor(NamedTuple):
    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True, eq=False)
class TensorFile:
    path: Path
    digest: str
    metadata: dict[str, str]
    tensors: dict[str, RawTensor]


def read_tensor_file(path: Path) -> TensorFile:
    try:
        with path.open("rb") as file:
            content = file.read(path.stat().st_size)  # a device has no size, and may have no end
    except (OSError, ValueError):
        remedy = "Check the path; it is relative to the document."
        raise refusal("artifact_not_found", f"Cannot open {path}.", remedy) from None
    try:
        entries = safetensors.deserialize(content)
        tensors = {
            name: RawTensor(_DTYPES[entry["dtype"]], tuple(entry["shape"]), bytes(entry["data"]))
            for name, entry in sorted(entries, key=lambda pair: pair[0])
        }
    except (safetensors.SafetensorError, KeyError):
        message = f"{path.name} is not a whole safetensors file of ordinary numbers."
        raise refusal("bad_artifact", message, "Save it again with `safetensors.torch.save_file`.") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return TensorFile(path, hashlib.sha256(content).hexdigest(), header.get("__metadata__") or {}, tensors)
