"""The cache of results. Each is one safetensors file, named by the digest of its inputs."""

import errno
import hashlib
import json
import mmap
import os
from pathlib import Path

import numpy as np

from tracelang.errors import refusal
from tracelang.runtime.saves.disk_storage import Array, chunks
from tracelang.runtime.saves.results import CachedResult
from tracelang.runtime.saves.staging import staging
from tracelang.runtime.saves.tensors import DTYPES, streamed, write_safetensors

FORMAT = 1
_LEAST_MAPPED = 1 << 22  # bytes; smaller entries are read whole, since each mapping holds a file descriptor


class Cache:
    """A cache folder. It needs no lock: entries appear whole, and two with the same name have the same content."""

    def __init__(self, folder: Path):
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._refusal(error) from error

    def _path(self, digest: str) -> Path:
        return self.folder / digest[:2] / f"{digest}.safetensors"

    def get(self, digest: str) -> CachedResult | None:
        """Reads an entry, or returns None if it is missing or damaged."""
        try:
            return read_entry(self._path(digest))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                remedy = "Raise `ulimit -n`: each large result keeps a file open."
                raise refusal("output_failed", f"Cannot read {self.folder}: too many open files.", remedy) from error
            return None

    def put(self, digest: str, result: CachedResult) -> None:
        about = json.dumps({"format": FORMAT, "dims": result.dims, "texts": result.texts, "served": result.served})
        metadata = {"about": about, "checksum": _checksum(digest, about, result.arrays)}
        try:
            with staging() as stage, stage.open(self._path(digest)) as stream:
                write_safetensors({name: streamed(each) for name, each in result.arrays.items()}, metadata, stream)
        except OSError as error:
            raise self._refusal(error) from error

    def _refusal(self, error: OSError) -> Exception:
        remedy = "Free some space, or choose another `--cache` that you can write to. What it holds is kept."
        return refusal("output_failed", f"Cannot write to {self.folder}: {error.strerror or error}.", remedy)


def read_entry(path: Path) -> CachedResult:
    with path.open("rb") as file:
        large = os.fstat(file.fileno()).st_size >= _LEAST_MAPPED
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if large else file.read()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : min(start, len(content))])
    metadata = header.pop("__metadata__")
    arrays = {
        name: np.ndarray(entry["shape"], DTYPES[entry["dtype"]], content, start + entry["data_offsets"][0])
        for name, entry in header.items()
    }
    about = json.loads(metadata["about"])
    if about["format"] != FORMAT or metadata["checksum"] != _checksum(path.stem, metadata["about"], arrays):
        raise ValueError("the entry is damaged")
    return CachedResult(tuple(about["dims"]), arrays, tuple(about["texts"]), about["served"])


def _checksum(digest: str, about: str, arrays: dict[str, Array]) -> str:
    checksum = hashlib.sha256(f"{digest}{about}".encode())
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name}{array.dtype.str}{array.shape}".encode())
        for index in chunks(array):
            checksum.update(array[index].tobytes())
    return checksum.hexdigest()
