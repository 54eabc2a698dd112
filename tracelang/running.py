"""Runs a checked document: loads the model, executes the program, and writes what it declares."""

import hashlib
import json
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import tracelang
from tracelang import compiler, grammar, runtime, stdlib
from tracelang.compiler.checked import Checked
from tracelang.errors import Diagnostic, Span, refusal
from tracelang.executors import Executor, RunOptions, open_executor
from tracelang.runtime.saves import folder
from tracelang.runtime.saves.findings import findings
from tracelang.runtime.saves.results import Finished, settled, to_result

_VERSIONS = ("tracelang", "torch", "transformers", "tokenizers", "safetensors", "pydantic")


@dataclass(frozen=True)
class Report:
    written: list[Path]
    work: dict[str, int]
    findings: list[Diagnostic]
    finished: Finished


def run_document(checked: Checked, out: Path | None, options: RunOptions, model: Any = None) -> Report:
    """With no `out`, nothing is written. A `model` that is already loaded is handed back unchanged."""
    documents = _documents(checked)
    if out is not None:
        inputs = [path for path, _ in checked.ctx.notes.files.values()]
        folder.prepare(out, checked.manifest.files, list(documents), [checked.source.path, *inputs])
    executor = open_executor(checked, options, model)
    finished, work = compute(checked, executor, options)
    found, record = [checked.worded(each) for each in findings(finished)], _record(checked, options, executor)
    written = [] if out is None else folder.write_all(out, _writers(checked, documents, finished), record)
    return Report(written, work, found, finished)


def _documents(checked: Checked) -> dict[str, bytes]:
    """The document as it was given, then under a JSON sweep, each point's own."""
    if checked.outline is None:
        return {"document.tl": checked.source.content}
    return {"document.json": checked.source.content} | {
        f"{point.folder}/document.json": (json.dumps(point.document, indent=1, ensure_ascii=False) + "\n").encode()
        for point in checked.outline.points
        if point.folder
    }


def _writers(checked: Checked, documents: dict[str, bytes], finished: Finished) -> dict[str, folder.Writer]:
    """In the order that they are written. Under a JSON sweep, that is folder by folder, each with its own digest."""
    points = [point for point in (checked.outline.points if checked.outline else ()) if point.folder]
    stamped = {
        point.folder: replace(finished, stamp=finished.stamp | {"produced_by": checked.produced_at(point)})
        for point in points
    }
    writers = {name: folder.writer_of(content) for name, content in documents.items()}
    for file in finished.manifest.files:
        writers[file.path] = folder.writer_for(file, stamped.get(file.path.partition("/")[0], finished))
    order = {name: at for at, name in enumerate(stamped)}
    return dict(sorted(writers.items(), key=lambda item: order.get(item[0].partition("/")[0], -1)))


def compute(checked: Checked, executor: Executor, options: RunOptions) -> tuple[Finished, dict[str, int]]:
    program = checked.program
    outcome = executor.execute(program)
    if outcome.refusal is not None:
        parts = dict(outcome.refusal)
        span = parts.pop("span")
        raise refusal(span=span and Span(*span), **parts)
    stamp = {
        "produced_by": checked.produced_by,
        "model_key": _portable(checked.checkpoint.key),
        "model_revision": checked.ctx.model_identity(),
        "model_dtype": program.model.dtype,
        "engine": options.engine,
    }
    results = [to_result(value) for value in outcome.results]
    return Finished(
        settled(checked.manifest, results, outcome.texts), results, checked.ctx.tokenizer.decode, stamp
    ), outcome.work


def _portable(path: str) -> str:
    """A record holds no absolute path, so that it is the same on every machine."""
    bare = path.strip('"')
    return f"…/{Path(bare).name}" if Path(bare).is_absolute() else path


def _record(checked: Checked, options: RunOptions, executor: Executor) -> dict[str, Any]:
    return {
        "engine": options.engine,
        "remote": executor.remote,
        "batch_size": options.batch_size,
        "optimized": checked.optimizing,
        "versions": {name: metadata.version(name) for name in _VERSIONS},
        "tracelang": code_digest(),
        "served_dtype": executor.served_dtype,
        "model": {
            "key": _portable(checked.checkpoint.key),
            "revision": checked.ctx.options.revision,
            "commit": checked.ctx.model_identity(),
        },
        "tables": {_portable(ref): digest for ref, (_, digest) in sorted(checked.ctx.notes.files.items())},
        "set": {name: _portable(text) for name, text in checked.overrides.items()},
        "produced_by": checked.produced_by,
    }


def code_digest() -> str:
    """The same for a checkout and for an installed wheel."""
    roots = {
        f"{package.__name__.rpartition('.')[2]}/": Path(package.__path__[0])
        for package in (compiler, grammar, runtime, stdlib)
    }
    files = {
        prefix + path.relative_to(root).as_posix(): path
        for prefix, root in (roots | {"": Path(tracelang.__path__[0])}).items()
        for path in root.rglob("*")
        if path.suffix in (".py", ".lark", ".tl", ".json")
    }
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + hashlib.sha256(files[name].read_bytes()).digest())
    return digest.hexdigest()
