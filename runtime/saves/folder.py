"""The output folder, held by one run at a time. Each file appears whole or not at all, and `run.json` comes last."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import filelock

from tracelang.errors import Span, refusal
from tracelang.ir.manifest import PAGE_FORMAT, PLOT_FORMATS, TABLE_FORMATS, SavedFile
from tracelang.runtime.saves.copies import RECORD, UNFINISHED, digest, earlier_copies, not_from_a_run, note_of
from tracelang.runtime.saves.results import Finished
from tracelang.runtime.saves.staging import remove_staged, staging

LOCK = ".tracelang-lock"
Writer = Callable[[IO[bytes]], object]


@contextlib.contextmanager
def _reported(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Free some space, or choose another `--out` that you can write to."
        raise refusal("output_failed", f"Cannot write to {out}: {error.strerror or error}.", remedy) from error


@dataclass(frozen=True)
class Folder:
    """An output folder that this run holds."""

    path: Path
    copies: dict[str, str]  # by name: the digest of each document that a later run may replace
    left_alone: str | None  # the document, if it is there already: it may be the file that the user is editing

    def write_all(self, writers: dict[str, Writer], record: dict[str, Any]) -> list[Path]:
        names = [*writers, RECORD]
        text = json.dumps(record | {"written": names, "copies": self.copies}, indent=1) + "\n"
        wanted = {name: each for name, each in writers.items() if name != self.left_alone}
        with _reported(self.path):
            _write(self.path, wanted | {RECORD: writer_of(text.encode())})
            (self.path / UNFINISHED).unlink(missing_ok=True)
        return [self.path / name for name in names]


@contextlib.contextmanager
def claimed(
    out: Path, files: Iterable[SavedFile], documents: dict[str, bytes], inputs: Iterable[Path]
) -> Iterator[Folder]:
    """Refuses now what would only fail after the model had run, and takes away the mark of a finished run."""
    spans = {file.path: Span(*file.span) for file in files} | dict.fromkeys([*documents, RECORD])
    name, content = next(iter(documents.items()))
    with contextlib.ExitStack() as held:
        with _reported(out):
            _check_targets(out, spans, {path.resolve() for path in inputs} - {out.resolve() / name})
            held.enter_context(_locked(out))
            earlier = earlier_copies(out)
            is_theirs = name not in earlier and (out / name).exists()
            is_there = (out / name).exists() and (out / name).read_bytes() == content
            if is_theirs and not is_there:
                raise not_from_a_run(out / name)
            copies = earlier if is_theirs else earlier | {name: digest(content)}
            remove_staged({out / each for each in (*spans, UNFINISHED)})
            if earlier:
                _write(out, {UNFINISHED: writer_of(note_of(earlier, copies))})
            (out / RECORD).unlink(missing_ok=True)
        yield Folder(out, dict(sorted(copies.items())), name if is_there else None)


@contextlib.contextmanager
def _locked(out: Path) -> Iterator[None]:
    """The system frees the lock however the process ends. A run that wrote nothing leaves no new folder."""
    new = [folder for folder in (out, *out.parents) if not folder.exists()]
    out.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(out / LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        remedy = "Wait until it ends, or choose another `--out`."
        raise refusal("output_failed", f"Another run is using {out}.", remedy) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # on Windows it is open, and goes as it is released
            (out / LOCK).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for folder in new:
                folder.rmdir()


def _check_targets(out: Path, spans: dict[str, Span | None], inputs: set[Path]) -> None:
    for name, span in spans.items():
        target = _inside(out, name, span)
        if target in inputs:
            raise refusal("bad_save", f"{name} is one of this document's inputs.", "Save under another name.", span)
        nearest = next(folder for folder in target.parents if folder.exists())
        if (target.is_dir() and not target.is_symlink()) or not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise OSError(f"{target if target.is_dir() else nearest} is in the way, or is read-only")


def _inside(out: Path, name: str, span: Span | None) -> Path:
    target = (out / name).parent.resolve() / Path(name).name
    if not target.is_relative_to(out.resolve()):
        raise refusal("bad_save", f"{name} leads out of {out}, through a link.", "Remove the link.", span)
    return target


def _write(out: Path, writers: dict[str, Writer]) -> None:
    with staging() as stage:
        for name, write in writers.items():
            _inside(out, name, None)
            with stage.open(out / name) as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())


def writer_of(content: bytes) -> Writer:
    return lambda stream: stream.write(content)


def writer_for(file: SavedFile, finished: Finished, document: str, record: dict[str, Any]) -> Writer:
    """A page also shows the document's text, and what `run.json` records."""

    def write(stream: IO[bytes]) -> None:
        extension = Path(file.path).suffix.lower()
        if extension in TABLE_FORMATS:
            from tracelang.runtime.saves.tables import write_table

            write_table(file, finished, extension, stream)
        elif extension in PLOT_FORMATS:
            from tracelang.runtime.saves.figures.plots import write_plot

            write_plot(file, finished, extension, stream)
        elif extension == PAGE_FORMAT:
            from tracelang.runtime.saves.figures.pages import write_page

            write_page(file, finished, document, record, stream)
        else:
            from tracelang.runtime.saves.tensors import write_tensors

            write_tensors(file, finished, stream)

    return write
