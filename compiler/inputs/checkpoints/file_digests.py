"""Remembers the SHA-256 of each large file, so that a folder's weights are read for it only once."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

_DIGEST_BYTES = 32
_SECOND_NS = 10**9


def file_digest(path: Path, store: Path) -> bytes:
    """`store` has one record for each path, which holds while the file has the same size, inode, mtime and ctime."""
    record = store / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    with path.open("rb") as file:
        now, status = time.time_ns(), os.fstat(file.fileno())
        stamp = _stamp(status)
        with contextlib.suppress(OSError):
            kept = record.read_bytes()
            if kept[:-_DIGEST_BYTES] == stamp:
                return kept[-_DIGEST_BYTES:]
        digest = hashlib.file_digest(file, "sha256").digest()
        if _is_at_rest(status, now) and _stamp(os.fstat(file.fileno())) == stamp:
            with contextlib.suppress(OSError):  # a read-only cache only costs time
                store.mkdir(parents=True, exist_ok=True)
                record.write_bytes(stamp + digest)  # one that is cut short matches no stamp
    return digest


def _stamp(status: os.stat_result) -> bytes:
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}\n".encode()


def _is_at_rest(status: os.stat_result, now: int) -> bool:
    """A second write in the same tick of the file system's clock would leave no mark. Some tick every two seconds."""
    tick = _SECOND_NS // 20 if status.st_ctime_ns % _SECOND_NS else 2 * _SECOND_NS
    return now - status.st_ctime_ns > tick
