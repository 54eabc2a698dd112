"""Runs a checked document: loads the model, executes the program, and writes what it declares."""

import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tracelang.driver import provenance
from tracelang.driver.compiled import Checked
from tracelang.driver.executors import Executor, RunOptions, open_executor
from tracelang.driver.jobs import Computed, Served, Workers, compute_in_shares, pieces_of
from tracelang.errors import Diagnostic
from tracelang.ir.program import Program
from tracelang.ops.storage import InMemory, NewShelf
from tracelang.runtime.core.interpreter import Outcome
from tracelang.runtime.saves import folder
from tracelang.runtime.saves.cache import Cache
from tracelang.runtime.saves.disk_storage import Spool
from tracelang.runtime.saves.findings import findings
from tracelang.runtime.saves.large_tables import large_tables
from tracelang.runtime.saves.results import Finished, settled, to_results


@dataclass(frozen=True)
class Report:
    written: list[Path]
    work: dict[str, int]
    findings: list[Diagnostic]
    finished: Finished


def run_document(checked: Checked, out: Path | None, options: RunOptions, model: Any = None) -> Report:
    """With no `out`, nothing is written. A `model` that is already loaded is handed back unchanged."""
    if out is None:
        return _run(checked, None, options, model)[0]
    documents, inputs = _documents(checked), [path for path, _ in checked.ctx.notes.files.values()]
    with folder.claimed(out, checked.manifest.files, documents, [checked.source.path, *inputs]) as held:
        report, record = _run(checked, out, options, model)
        written = held.write_all(_writers(checked, documents, report.finished, record), record)
        bulky = [checked.worded(each) for each in large_tables(out, report.finished)]
    return replace(report, written=written, findings=report.findings + bulky)


def _run(checked: Checked, out: Path | None, options: RunOptions, model: Any) -> tuple[Report, dict[str, Any]]:
    """The results, and what `run.json` says of them."""
    pieces, work, served = _compute(checked, options, model, out, None)
    results, texts = to_results(pieces)
    manifest = settled(checked.manifest, results, texts)
    finished = Finished(manifest, results, checked.ctx.tokenizer.decode, provenance.stamp(checked, options))
    found, record = [checked.worded(each) for each in findings(finished)], provenance.record(checked, options, served)
    found += provenance.differences(served)
    return Report([], work, found, finished), record


def run_shard(checked: Checked, options: RunOptions, shard: tuple[int, int]) -> dict[str, int]:
    """Computes one share into the cache, and gives the work that it took."""
    return _compute(checked, options, None, options.cache, shard).work


def _compute(
    checked: Checked, options: RunOptions, model: Any, disk: Path | None, shard: tuple[int, int] | None
) -> Computed:
    new_shelf: NewShelf = InMemory if disk is None else Spool(disk).shelf
    if options.cache is None and options.ray is None:
        executor = open_executor(checked, options, model)
        outcome, served = executor.execute(checked.program, new_shelf), executor.served
        return Computed(pieces_of(outcome, checked.roots, served), outcome.work, [served])

    def open_workers() -> AbstractContextManager[Workers]:
        if options.ray is None:
            return nullcontext(_OneWorker(open_executor(checked, options, model), new_shelf))
        from tracelang.driver.cluster import cluster

        return cluster(checked, options)

    cache, context = Cache(options.cache) if options.cache else None, provenance.cache_context(checked, options)
    return compute_in_shares(checked, open_workers, cache, context, shard, new_shelf)


@dataclass
class _OneWorker:
    executor: Executor
    new_shelf: NewShelf
    count: int = 1

    def execute_all(self, programs: Iterable[Program]) -> Iterator[tuple[int, Outcome, Served]]:
        for at, program in enumerate(programs):
            yield at, self.executor.execute(program, self.new_shelf), self.executor.served


def _documents(checked: Checked) -> dict[str, bytes]:
    """The document as it was given, then under a JSON sweep, each point's own."""
    if checked.outline is None:
        return {"document.tl": checked.source.content}
    return {"document.json": checked.source.content} | {
        f"{point.folder}/document.json": (json.dumps(point.document, indent=1, ensure_ascii=False) + "\n").encode()
        for point in checked.outline.points
        if point.folder
    }


def _writers(
    checked: Checked, documents: dict[str, bytes], finished: Finished, record: dict[str, Any]
) -> dict[str, folder.Writer]:
    """In the order that they are written. Under a JSON sweep, that is folder by folder, each with its own digest."""
    points = [point for point in (checked.outline.points if checked.outline else ()) if point.folder]
    stamped = {
        point.folder: replace(finished, stamp=finished.stamp | {"produced_by": checked.produced_at(point)})
        for point in points
    }
    writers = {name: folder.writer_of(content) for name, content in documents.items()}
    for file in finished.manifest.files:
        writers[file.path] = folder.writer_for(
            file, stamped.get(file.path.partition("/")[0], finished), checked.source.text, record
        )
    order = {name: at for at, name in enumerate(stamped)}
    return dict(sorted(writers.items(), key=lambda item: order.get(item[0].partition("/")[0], -1)))
