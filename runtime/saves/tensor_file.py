"""Writes safetensors piece by piece. The library needs each tensor whole, and orders its header at random."""

import json
import math
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np

from tracelang.runtime.saves.disk_storage import Array, chunks

DTYPES: dict[str, Any] = {"I64": np.dtype("<i8"), "F32": np.dtype("<f4"), "I8": np.dtype("i1")}  # widest first


class Streamed(NamedTuple):
    """A tensor, as its pieces in order."""

    dtype: Any
    shape: tuple[int, ...]
    pieces: Iterable[Array]


def streamed(array: Array) -> Streamed:
    return Streamed(array.dtype, array.shape, (array[index] for index in chunks(array)))


def write_safetensors(tensors: dict[str, Streamed], metadata: dict[str, str], stream: IO[bytes]) -> None:
    codes = {dtype: code for code, dtype in DTYPES.items()}
    # Wider numbers come first, so that each tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        dtype, shape, _ = tensors[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries, sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    stream.writelines([len(header).to_bytes(8, "little"), header])
    stream.writelines(piece.tobytes() for name in names for piece in tensors[name].pieces)
