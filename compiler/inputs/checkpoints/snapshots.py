"""What the download cache records of the files that a commit has, apart from those that it holds.

A snapshot is the folder `snapshots/COMMIT` of a repository in the cache. Beside it, the hub's client keeps the list of
the commit's files in `trees/COMMIT.json`, and marks a file that it asked for in vain in `.no_exist/COMMIT`.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path


def not_fetched(snapshot: Path, names: Iterable[str]) -> list[str]:
    """Those that the snapshot lacks, unless the commit is known to lack them too."""
    lacking = [name for name in names if not any(map(os.path.isfile, (snapshot / name, _mark(snapshot, name))))]
    listed = listed_files(snapshot) if lacking else None
    return [name for name in lacking if listed is None or name in listed]


def listed_files(snapshot: Path) -> frozenset[str] | None:
    """All the commit's files, if the cache has their list."""
    try:
        tree = json.loads((snapshot.parent.parent / "trees" / f"{snapshot.name}.json").read_bytes())
        return frozenset(tree["files"]) if tree["format_version"] == 1 else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def mark_as_absent(snapshot: Path, names: Iterable[str]) -> None:
    with contextlib.suppress(OSError):  # a read-only cache only costs time
        for name in names:
            _mark(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
            _mark(snapshot, name).touch()


def _mark(snapshot: Path, name: str) -> Path:
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name
