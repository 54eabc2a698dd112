"""Holds large values on disk until a later stage or a writer needs them, so that memory does not grow with them."""

import math
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import EllipsisType
from typing import IO, TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from tracelang.errors import refusal

if TYPE_CHECKING:
    from torch import Tensor

Array = NDArray[Any]
Index = tuple[int | slice | EllipsisType, ...]

_CHUNK_ELEMENTS = 1 << 20
_MOST_IN_MEMORY = 1 << 25  # bytes, in all results together
_SEGMENT_BYTES = 1 << 30


class DiskStorage:
    """Provides storage for results: in memory at first, and then in temporary files.

    The files are in the folder `near`, or in its nearest parent that exists. They have no names, so the system removes
    them however the process ends.
    """

    def __init__(self, near: Path):
        self.folder = next(folder for folder in (near.absolute(), *near.absolute().parents) if folder.is_dir())
        self.in_memory = 0
        self.segment: _Segment | None = None
        self.mappings: WeakSet[_Mapping] = WeakSet()

    def storage(self, shape: tuple[int, ...], axis: int, dtype: str) -> "_ArrayStorage":
        size = -(-math.prod(shape) * np.dtype(dtype).itemsize // 8) * 8  # so that the next is aligned
        if self.in_memory + size <= _MOST_IN_MEMORY:
            self.in_memory += size
            return _ArrayStorage(np.empty(shape, dtype), axis, None, 0)
        if self.segment is None or self.segment.used + size > len(self.segment.mapping):
            self.segment = _Segment(self.folder, max(size, _SEGMENT_BYTES))
            self.segment.mapping.siblings = self.mappings
            self.mappings.add(self.segment.mapping)
        offset, self.segment.used = self.segment.used, self.segment.used + size
        return _ArrayStorage(np.ndarray(shape, dtype, self.segment.mapping, offset), axis, self.segment, offset)


class _Mapping(mmap.mmap):
    siblings: "WeakSet[_Mapping]"  # released together, since a result's states and data may be in different files


class _Segment:
    """A sparse file that several results share.

    It is read through a mapping but written as a file, because writing to a mapping on a full disk kills the process.
    """

    def __init__(self, folder: Path, size: int):
        self.folder, self.used = folder, 0
        try:
            self.file: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self.file.truncate(size)
            self.mapping = _Mapping(self.file.fileno(), size, access=mmap.ACCESS_READ)
        except OSError as error:
            raise self._refusal(error) from error

    def write(self, offset: int, part: Array) -> None:
        try:
            self.file.seek(offset)
            self.file.write(np.ascontiguousarray(part).data)
            self.file.flush()
        except OSError as error:
            raise self._refusal(error) from error

    def _refusal(self, error: OSError) -> Exception:
        remedy = "Free some space, or choose another `--out`. Large results need twice their size while the run lasts."
        return refusal("output_failed", f"Cannot hold results in {self.folder}: {error.strerror or error}.", remedy)


class _ArrayStorage:
    """The `Storage` for one array, which is in memory if it has no segment."""

    def __init__(self, array: Array, axis: int, segment: _Segment | None, offset: int):
        self.array, self.axis, self.segment, self.offset = array, axis, segment, offset

    def put(self, first: int, part: "Tensor") -> None:
        numbers = part.numpy().astype(self.array.dtype, copy=False)
        for before in np.ndindex(self.array.shape[: self.axis]):
            if self.segment is None:
                self.array[before][first : first + len(numbers[before])] = numbers[before]
            else:
                start = sum(at * stride for at, stride in zip((*before, first), self.array.strides))
                self.segment.write(self.offset + start, numbers[before])

    def whole(self) -> Array:
        return self.array

    def take(self, places: "Tensor") -> Array:
        taken = self.array[(slice(None),) * self.axis + (places.numpy(),)]
        _release(self.array)
        return taken


def chunks(array: Array, shape: tuple[int, ...] | None = None) -> Iterator[Index]:
    """Yields indices that cover an array, or a larger `shape`, a few megabytes at a time.

    If the array is mapped from a file, its memory is released after each chunk.
    """
    shape = shape or array.shape
    if math.prod(shape) <= _CHUNK_ELEMENTS:
        yield (...,)
        _release(array)
        return
    axis = next(at for at in range(len(shape)) if math.prod(shape[at + 1 :]) <= _CHUNK_ELEMENTS)
    step = _CHUNK_ELEMENTS // math.prod(shape[axis + 1 :])
    for before in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*(slice(at, at + 1) for at in before), slice(start, start + step))
            _release(array)


def _release(array: object) -> None:
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        for mapping in array.siblings if isinstance(array, _Mapping) else (array,):
            mapping.madvise(mmap.MADV_DONTNEED)
