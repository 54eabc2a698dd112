"""Writes files so that they appear whole or not at all: under a temporary name first, and then renamed."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


class Stage:
    def __init__(self) -> None:
        self.partials: dict[Path, Path] = {}

    def open(self, target: Path) -> IO[bytes]:
        target.parent.mkdir(parents=True, exist_ok=True)
        self.partials[target] = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
        return self.partials[target].open("xb")


@contextmanager
def staging() -> Iterator[Stage]:
    """Renames the staged files only once all are written, so that a failure leaves the old ones as they were."""
    stage = Stage()
    try:
        yield stage
        for target, partial in stage.partials.items():
            partial.replace(target)
    finally:
        for partial in stage.partials.values():
            partial.unlink(missing_ok=True)


def remove_staged(targets: set[Path]) -> None:
    """Removes the temporary files that a killed run left for these targets."""
    for parent in {target.parent for target in targets}:
        for path in parent.glob(".*.????????.partial"):
            if parent / path.name[1:].rsplit(".", 2)[0] in targets:
                path.unlink()
