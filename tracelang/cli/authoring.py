"""The verbs for writing documents: the formatter and the language server."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tracelang.cli.reply import DONE, REFUSED, Reply
from tracelang.driver.render import harmless, render_all
from tracelang.errors import Diagnostic, TracelangError, counted, refusal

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
    """Whole or not at all. The file keeps its permissions, the links to it, and Windows line ends."""
    import shutil
    import tempfile

    from tracelang.compiler.inputs.text import decode

    target = source.path.resolve()
    newline = "\r\n" if "\r\n" in decode(source.content) else "\n"
    try:
        target.open("r+b").close()  # replacing a read-only file would succeed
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

    # The protocol's own rule: an exit that no `shutdown` came before has the status 1.
    sys.exit(DONE if serve() else REFUSED)
