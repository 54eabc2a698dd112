"""The verbs for writing documents: `new`, `fmt` and `lsp`."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tracelang.cli.reply import DONE, REFUSED, Reply
from tracelang.driver.render import harmless, render_all
from tracelang.errors import Diagnostic, TracelangError, counted, refusal, suggest

FOLDER = Path(__file__).parents[1] / "starters"


def new(args: Namespace) -> Reply:
    """Copies a starter document and its table here, or lists the starters."""
    about = {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(FOLDER.glob("*.tl"))
    }
    if args.name is None:
        return Reply(DONE, "\n".join(f"{name:<10}{line}" for name, line in about.items()), keys={"starters": about})
    if args.name not in about:
        raise refusal("unknown_name", f"There is no starter `{args.name}`.", suggest(args.name, about), known=[*about])
    written: list[Path] = []
    try:
        for name in (f"{args.name}.tl", f"{args.name}.csv"):
            with Path(name).open("xb") as file:
                written.append(Path(name))
                file.write((FOLDER / name).read_bytes())
    except OSError as error:
        for path in written:
            path.unlink()
        remedy = "Run this in an empty folder that you can write to. No file is ever replaced."
        raise refusal("output_failed", f"Cannot write {name}: {error.strerror}.", remedy) from error
    next_step = f"Next: tracelang run {written[0]} --out out"
    return Reply(DONE, "\n".join(map(str, written)), next_step, keys={"written": list(map(str, written))})


if TYPE_CHECKING:
    from tracelang.compiler.inputs.documents import Source


def fmt(args: Namespace) -> Reply:
    from tracelang.compiler.inputs.documents import encoding_warnings, read_source
    from tracelang.grammar.formatter import format_document
    from tracelang.grammar.recovery import recover_document

    changed, lines, texts, tidy = [], [], {}, 0
    diagnostics: list[Diagnostic] = []
    for path in dict.fromkeys(_files(args.paths)):
        try:
            source = read_source(path)
            texts[str(path)] = source.text
            if path.suffix.lower() == ".json":
                lines.append(f"left {path} alone: only .tl is formatted")
            elif errors := recover_document(source.text, str(path)).errors:
                diagnostics += [error.diagnostic for error in errors]
            elif (formatted := format_document(source.text, str(path))) == source.text:
                tidy += 1
            else:
                if not args.check:
                    diagnostics += [doubt.diagnostic for doubt in encoding_warnings(source, str(path))]
                    _rewrite(source, formatted)
                changed.append(str(path))
                lines.append(f"{'would format' if args.check else 'formatted'} {path}")
        except TracelangError as error:
            if args.traceback:
                raise
            diagnostics.append(error.diagnostic)
    if tidy or not (lines or diagnostics):
        lines.append(f"{counted(tidy, 'file')} already formatted")
    is_refused = any(each.severity == "error" for each in diagnostics)
    status = REFUSED if is_refused or (args.check and changed) else DONE
    return Reply(status, harmless("\n".join(lines)), render_all(diagnostics, texts), diagnostics, {"changed": changed})


def _files(paths: list[Path]) -> Iterator[Path]:
    from tracelang.compiler.inputs.documents import documents_under

    for path in paths:
        yield from documents_under(path) if os.path.isdir(path) else [path]


def _rewrite(source: "Source", text: str) -> None:
    """Replaces a file atomically. It keeps its permissions, the symbolic links to it, and Windows line ends."""
    import shutil
    import tempfile

    from tracelang.compiler.inputs.text import decode

    target = source.path.resolve()
    newline = "\r\n" if "\r\n" in decode(source.content) else "\n"
    try:
        target.open("r+b").close()  # fails for a read-only file, which `replace` would overwrite
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fmt-") as folder:
            staged = Path(folder, target.name)
            with staged.open("w", encoding="utf-8", newline=newline) as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(target, staged)
            staged.replace(target)
    except OSError as error:
        message = f"Cannot write {source.path}: {error.strerror or error}. It is left as it was."
        raise refusal("output_failed", message, "Free some space, or make it and its folder writable.") from error


def lsp(_: Namespace) -> Reply:
    from tracelang.lsp.server import serve

    # The protocol asks for the status 1 if the client left without sending `shutdown`.
    sys.exit(DONE if serve() else REFUSED)
