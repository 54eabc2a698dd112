"""The output folder. Each file appears whole or not at all, and `run.json` says that all of them did."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from tracelang.compiler.manifest import PAGE_FORMAT, PLOT_FORMATS, TABLE_FORMATS, SavedFile
from tracelang.errors import Span, refusal
from tracelang.runtime.saves.results import Finished
from tracelang.runtime.saves.staging import remove_staged, staging

RECORD = "run.json"
Writer = Callable[[IO[bytes]], object]


@contextlib.contextmanager
def _reported(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Free some space, or choose another `--out` that you can write to."
        raise refusal("output_failed", f"Cannot write to {out}: {error.strerror or error}.", remedy) from error


def prepare(out: Path, files: Iterable[SavedFile], documents: Sequence[str], inputs: Iterable[Path]) -> None:
    """Refuses now what would only fail after the model had run, and takes away the mark of a finished run."""
    with _reported(out):
        read = {path.resolve() for path in inputs}
        spans = {file.path: Span(*file.span) for file in files} | dict.fromkeys([*documents, RECORD])
        for name, span in spans.items():
            target = _inside(out, name, span)
            if target in read and name != documents[0]:  # which is written back as it is
                raise refusal("bad_save", f"{name} is one of this document's inputs.", "Save under another name.", span)
            nearest = next(folder for folder in target.parents if folder.exists())
            if (target.is_dir() and not target.is_symlink()) or not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise OSError(f"{target if target.is_dir() else nearest} is in the way, or is read-only")
        (out / RECORD).unlink(missing_ok=True)
        remove_staged({out / name for name in spans})


def _inside(out: Path, name: str, span: Span | None) -> Path:
    target = (out / name).parent.resolve() / Path(name).name
    if not target.is_relative_to(out.resolve()):
        raise refusal("bad_save", f"{name} leads out of {out}, through a link.", "Remove the link.", span)
    return target


def write_all(out: Path, writers: dict[str, Writer], record: dict[str, Any]) -> list[Path]:
    text = json.dumps(record | {"written": [*writers, RECORD]}, indent=1) + "\n"
    with _reported(out), staging() as stage:
        for name, write in (writers | {RECORD: writer_of(text.encode())}).items():
            _inside(out, name, None)
            with stage.open(out / name) as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
    return list(stage.partials)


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
            from tracelang.runtime.saves.plots import write_plot

            write_plot(file, finished, extension, stream)
        elif extension == PAGE_FORMAT:
            from tracelang.runtime.saves.pages import write_page

            write_page(file, finished, document, record, stream)
        else:
            from tracelang.runtime.saves.tensors import write_tensors

            write_tensors(file, finished, stream)

    return write
