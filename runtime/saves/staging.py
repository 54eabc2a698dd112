"""Files that appear whole or not at all: each is written beside its place, and then renamed."""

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
    """No file is replaced until all are written, so a failure leaves the old set as it was."""
    stage = Stage()
    try:
        yield stage
        for target, partial in stage.partials.items():
            partial.replace(target)
    finally:
        for partial in stage.partials.values():
            partial.unlink(missing_ok=True)


def remove_staged(targets: set[Path]) -> None:
    """What a killed run had staged for these very files."""
    for parent in {target.parent for target in targets}:
        for path in parent.glob(".*.????????.partial"):
            if parent / path.name[1:].rsplit(".", 2)[0] in targets:
                path.unlink()
