"""The files that the server reads. Open buffers come before the disk, and tables and models are cached."""

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from pygls.workspace import PositionCodec

from tracelang import limits
from tracelang.compiler.inputs.checkpoints.files import DESCRIPTION_FILES, Checkpoint, without_downloads
from tracelang.compiler.inputs.checkpoints.tokenizer import Tokenizer
from tracelang.compiler.inputs.documents import Source, read_source, stdlib_modules
from tracelang.compiler.inputs.tables.reader import TableFile, find_table, search_folders
from tracelang.compiler.sources import Inputs
from tracelang.errors import TracelangError
from tracelang.lsp.text import Text
from tracelang.models.facts import ModelFacts


def real(path: Path) -> Path:
    try:
        return Path(os.path.realpath(path))
    except ValueError:  # no file has such a name
        return path


def stamps(paths: Iterable[Path]) -> Hashable:
    """Gives a value that changes whenever one of the files is changed, created or removed."""
    found = []
    for path in paths:
        try:
            status = path.stat()
            found.append((path, status.st_mtime_ns, status.st_size, status.st_ino))
        except (OSError, ValueError):
            continue
    return tuple(found)


@dataclass
class Project:
    codec: PositionCodec = field(default_factory=PositionCodec)
    roots: list[Path] = field(default_factory=list)
    data_root: Path | None = None
    engine: str = "hooks"
    buffers: dict[Path, Text] = field(default_factory=dict)  # by real path

    def text(self, path: Path) -> Text | None:
        path = real(path)
        try:
            return self.buffers.get(path) or Text(path, path.as_uri(), read_source(path).text, self.codec)
        except TracelangError:
            return None

    def text_named(self, file: str) -> Text | None:
        """Finds a text by the file name that a span has."""
        in_stdlib = {f"stdlib/{name}.tl": path for name, path in stdlib_modules().items()}
        return self.text(in_stdlib.get(file, Path(file)))


class EditorInputs(Inputs):
    """The inputs of one check. It records what it reads, to tell later whether the check is out of date."""

    def __init__(self, project: Project, text: Text):
        super().__init__(project.data_root, project.engine)
        self._project, self._text = project, text
        self._seen: list[tuple[Callable[[], Hashable], Hashable]] = []

    def watch(self, probe: Callable[[], Hashable]) -> Hashable:
        self._seen.append((probe, probe()))
        return self._seen[-1][1]

    def has_changed(self) -> bool:
        return any(probe() != seen for probe, seen in self._seen)

    def source(self, path: Path) -> Source:
        buffer: Text | None = self._text
        if path != self._text.path:
            self.watch(lambda: self._project.buffers.get(real(path)) or stamps([path]))
            buffer = self._project.buffers.get(real(path))
        if buffer is None:
            return super().source(path)
        content = buffer.content.encode(errors="replace")
        limits.DOCUMENT_BYTES.check(len(content))
        return Source(path, content, content.decode("utf-8-sig"))

    def table(self, name: str, beside: Path, encoding: str | None = None) -> TableFile:
        def probe() -> Hashable:
            try:
                return stamps([find_table(name, search_folders(beside, self.data_root))])
            except TracelangError as error:
                return str(error)

        return _table(self.data_root, name, beside, encoding, self.watch(probe))

    def checkpoint(self, key: str, revision: str, beside: Path) -> Checkpoint:
        find = super().checkpoint

        def probe() -> Hashable:
            try:
                with without_downloads():
                    return _description_stamps(find(key, revision, beside))
            except TracelangError:
                return None

        self.watch(probe)
        return _HashedOnce(**vars(find(key, revision, beside)))

    def model(self, checkpoint: Checkpoint) -> tuple[ModelFacts, Tokenizer]:
        opened = _model(self.engine, checkpoint, _description_stamps(checkpoint))
        if isinstance(opened, TracelangError):
            raise opened.with_traceback(None)
        return opened


class _HashedOnce(Checkpoint):
    """A checkpoint whose identity is cached. Featurizers need it, and for a local folder it hashes gigabytes."""

    def identity(self) -> str:
        return _identity(Checkpoint(**vars(self)), stamps(sorted(self.folder.iterdir())))


def _description_stamps(checkpoint: Checkpoint) -> Hashable:
    return stamps(checkpoint.folder / name for name in DESCRIPTION_FILES)


@lru_cache(maxsize=8)
def _identity(checkpoint: Checkpoint, _stamps: Hashable) -> str:
    return checkpoint.identity()


@lru_cache(maxsize=16)
def _table(data_root: Path | None, name: str, beside: Path, encoding: str | None, _stamps: Hashable) -> TableFile:
    return Inputs(data_root).table(name, beside, encoding)


@lru_cache(maxsize=4)
def _model(engine: str, checkpoint: Checkpoint, _stamps: Hashable) -> tuple[ModelFacts, Tokenizer] | TracelangError:
    try:
        return Inputs(engine=engine).model(checkpoint)
    except TracelangError as error:  # it takes seconds to learn that a checkpoint is damaged
        return error
