"""Holds large values on disk until a later stage or a writer needs them, so that memory does not grow with them."""

import math
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tracelang.errors import refusal

Array = NDArray[Any]

_CHUNK_CELLS = 1 << 20
_MOST_IN_MEMORY = 1 << 23  # numbers, in all results together
_SEGMENT_BYTES = 1 << 30


class Spool:
    """Nameless files in or above a folder, which the system removes however the process ends."""

    def __init__(self, near: Path):
        self.folder = next(folder for folder in (near.absolute(), *near.absolute().parents) if folder.is_dir())
        self.in_memory = 0
        self.segment: _Segment | None = None

    def shelf(self, shape: tuple[int, ...], axis: int) -> "_Shelf":
        cells = math.prod(shape)
        if self.in_memory + cells <= _MOST_IN_MEMORY:
            self.in_memory += cells
            return _Shelf(np.empty(shape, np.float32), axis, None, 0)
        if self.segment is None or self.segment.used + 4 * cells > len(self.segment.mapping):
            self.segment = _Segment(self.folder, max(4 * cells, _SEGMENT_BYTES))
        offset, self.segment.used = self.segment.used, self.segment.used + 4 * cells
        return _Shelf(np.ndarray(shape, np.float32, self.segment.mapping, offset), axis, self.segment, offset)


class _Segment:
    """A sparse file that several results share. It is written as a file, since a full disk would kill a mapping."""

    def __init__(self, folder: Path, size: int):
        self.folder, self.used = folder, 0
        try:
            self.file: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self.file.truncate(size)
            self.mapping = mmap.mmap(self.file.fileno(), size, access=mmap.ACCESS_READ)
        except OSError as error:
            raise self._refusal(error) from error

    def write(self, offset: int, part: Array) -> None:
        try:
            self.file.seek(offset)
            self.file.write(np.ascontiguousarray(part, np.float32).data)
            self.file.flush()
        except OSError as error:
            raise self._refusal(error) from error

    def _refusal(self, error: OSError) -> Exception:
        remedy = "Free some space, or choose another `--out`. Large results need twice their size while the run lasts."
        return refusal("output_failed", f"Cannot hold results in {self.folder}: {error.strerror or error}.", remedy)


class _Shelf:
    def __init__(self, array: Array, axis: int, segment: _Segment | None, offset: int):
        self.array, self.axis, self.segment, self.offset = array, axis, segment, offset

    def put(self, first: int, part: Any) -> None:
        numbers = part.numpy()
        for before in np.ndindex(self.array.shape[: self.axis]):
            if self.segment is None:
                self.array[before][first : first + len(numbers[before])] = numbers[before]
            else:
                start = sum(at * stride for at, stride in zip((*before, first), self.array.strides))
                self.segment.write(self.offset + start, numbers[before])

    def whole(self) -> Array:
        return self.array

    def take(self, places: Any) -> Array:
        taken = self.array[(slice(None),) * self.axis + (places.numpy(),)]
        _release(self.array)
        return taken


def chunks(array: Array, shape: tuple[int, ...] | None = None) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array, or a larger shape, a few megabytes at a time. What a file gave is then let go."""
    shape = shape or array.shape
    if math.prod(shape) <= _CHUNK_CELLS:
        yield (...,)
        _release(array)
        return
    axis = next(at for at in range(len(shape)) if math.prod(shape[at + 1 :]) <= _CHUNK_CELLS)
    step = _CHUNK_CELLS // math.prod(shape[axis + 1 :])
    for before in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*(slice(at, at + 1) for at in before), slice(start, start + step))
            _release(array)


def _release(array: Any) -> None:
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)
