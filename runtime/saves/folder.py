"""The output folder. Each file appears whole or not at all, and `run.json` says that all of them did."""

import contextlib
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from tracelang.compiler.manifest import PLOT_FORMATS, TABLE_FORMATS, SavedFile
from tracelang.errors import Span, refusal
from tracelang.runtime.saves.results import Finished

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
        _remove_staged({out / name for name in spans})


def _inside(out: Path, name: str, span: Span | None) -> Path:
    target = (out / name).parent.resolve() / Path(name).name
    if not target.is_relative_to(out.resolve()):
        raise refusal("bad_save", f"{name} leads out of {out}, through a link.", "Remove the link.", span)
    return target


def _remove_staged(targets: set[Path]) -> None:
    """What a killed run had staged for these very files."""
    for parent in {target.parent for target in targets}:
        for path in parent.glob(".*.????????.partial"):
            if parent / path.name[1:].rsplit(".", 2)[0] in targets:
                path.unlink()


def write_all(out: Path, writers: dict[str, Writer], record: dict[str, Any]) -> list[Path]:
    """Every file is staged before any is replaced, so a failure leaves the old set as it was."""
    text = json.dumps(record | {"written": [*writers, RECORD]}, indent=1) + "\n"
    staged: dict[Path, Path] = {}
    with _reported(out):
        try:
            for name, write in (writers | {RECORD: writer_of(text.encode())}).items():
                _inside(out, name, None)
                target = out / name
                target.parent.mkdir(parents=True, exist_ok=True)
                staged[target] = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
                with staged[target].open("xb") as stream:
                    write(stream)
                    stream.flush()
                    os.fsync(stream.fileno())
            for target, partial in staged.items():
                partial.replace(target)
        finally:
            for partial in staged.values():
                partial.unlink(missing_ok=True)
    return list(staged)


def writer_of(content: bytes) -> Writer:
    return lambda stream: stream.write(content)


def writer_for(file: SavedFile, finished: Finished) -> Writer:
    def write(stream: IO[bytes]) -> None:
        extension = Path(file.path).suffix.lower()
        if extension in TABLE_FORMATS:
            from tracelang.runtime.saves.tables import write_table

            write_table(file, finished, extension, stream)
        elif extension in PLOT_FORMATS:
            from tracelang.runtime.saves.plots import write_plot

            write_plot(file, finished, extension, stream)
        else:
            from tracelang.runtime.saves.tensors import write_tensors

            write_tensors(file, finished, stream)

    return write
