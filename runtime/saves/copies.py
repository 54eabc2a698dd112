"""Tells the `run.json` and the copies of documents that runs wrote from a user's own files of those names."""

import hashlib
import json
from pathlib import Path

from tracelang.errors import TracelangError, refusal

RECORD = "run.json"
UNFINISHED = ".tracelang-unfinished"  # remembers the copies while there is no `run.json`
_COPIES = ("document.tl", "document.json")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def earlier_copies(out: Path) -> dict[str, str]:
    """The digest of each document here that is still as a run wrote it. It refuses a `run.json` that no run wrote."""
    present = {name: digest((out / name).read_bytes()) for name in _COPIES if (out / name).is_file()}
    if not (out / RECORD).exists():
        known = (out / UNFINISHED).read_text(encoding="ascii", errors="replace") if (out / UNFINISHED).exists() else ""
        return {name: own for name, own in present.items() if f"{name} {own}" in known.splitlines()}
    try:
        record = json.loads((out / RECORD).read_bytes())
    except (ValueError, RecursionError):
        record = None
    match record:
        case {"produced_by": str(), "written": list(), "copies": dict(copies)}:
            return {name: own for name, own in present.items() if copies.get(name) == own}
        case {"produced_by": str(), "written": list(written)}:  # 0.1.0 recorded no digests
            return {name: own for name, own in present.items() if name in written}
    raise not_from_a_run(out / RECORD)


def note_of(*copies: dict[str, str]) -> bytes:
    """What `UNFINISHED` holds."""
    return "".join(f"{name} {own}\n" for each in copies for name, own in each.items()).encode()


def not_from_a_run(path: Path) -> TracelangError:
    message = f"This run would replace {path}, which is not as an earlier run wrote it."
    return refusal("output_failed", message, "Choose another `--out`, or rename or remove that file.")
