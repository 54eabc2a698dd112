"""Remembers which trials a checkpoint has passed, as empty files in the model download cache."""

import contextlib
import hashlib
import os
from functools import cached_property
from pathlib import Path

from tracelang.compiler.inputs.checkpoints.files import assets_folder
from tracelang.driver.provenance import code_digest, library_versions


class Verdicts:
    """A verdict holds for one checkpoint, under one version of our code and of the libraries."""

    def __init__(self, model_identity: str):
        self.model_identity = model_identity
        self.passed: set[Path] = set()

    @cached_property
    def context(self) -> object:
        """It is found where the model runs, which may be another machine."""
        return self.model_identity, code_digest(), library_versions()

    def _path(self, trial: object) -> Path:
        name = hashlib.sha256(ascii((self.context, trial)).encode()).hexdigest()
        return assets_folder() / "trials" / name

    def has_passed(self, trial: object) -> bool:
        return self._path(trial) in self.passed or os.path.isfile(self._path(trial))

    def note_passed(self, trial: object) -> None:
        path = self._path(trial)
        self.passed.add(path)
        with contextlib.suppress(OSError):  # a read-only cache only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
