"""Finds the `.tl` files of a project."""

import os
from collections.abc import Iterator
from pathlib import Path


def documents_under(folder: Path) -> Iterator[Path]:
    """Leaves out what is not the user's to change: hidden folders, installed packages, and the record of a run."""
    for parent, folders, files in os.walk(folder):
        if Path(parent) != folder and not {"run.json", "pyvenv.cfg"}.isdisjoint(files):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "node_modules")
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(".tl") and not name.startswith("."))
