"""The code lens on each save, and the explanation that it opens."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lsprotocol import types

from tracelang.driver.compiled import CompiledDocument
from tracelang.driver.explain import explain
from tracelang.driver.render import render_all
from tracelang.errors import Span, counted
from tracelang.grammar import syntax as s
from tracelang.ir.manifest import SavedFile
from tracelang.lsp.analysis import Analysis
from tracelang.lsp.text import encloses
from tracelang.runtime.core.schedule import Budget, planned_work

EXPLAIN = "tracelang.explainDocument"


def lens_makers(analysis: Analysis) -> list[Callable[[], types.CodeLens]]:
    """Gives a function for each save that makes its lens. Each is slow, so the server may stop between them."""
    compiled = analysis.compilation.compiled
    if compiled is None:
        return []
    statements = [each.span for document in compiled.syntax[:1] for each in document if isinstance(each, s.Save)]
    found: dict[Span, list[SavedFile]] = {}
    for file in compiled.manifest.files:
        span = Span(*file.span)
        found.setdefault(next((each for each in statements if encloses(each, span)), span), []).append(file)
    return [partial(_lens, analysis, compiled, span, files) for span, files in found.items()]


def _lens(analysis: Analysis, compiled: CompiledDocument, span: Span, files: list[SavedFile]) -> types.CodeLens:
    """Makes the lens for one save. It shows the work of that save alone, though saves share the runs that they can."""
    outputs = {point.output for file in files for series in file.series for point in series.points}
    needed = frozenset(outputs.union(*(file.bundle.tensors.values() for file in files if file.bundle)))
    if needed not in analysis.work:
        alone = replace(compiled, roots=tuple(compiled.roots[at] for at in sorted(needed)))
        analysis.work[needed] = planned_work(alone.program, Budget())
    work = analysis.work[needed]
    title = f"{counted(work['block_tokens'], 'block token')} in {counted(work['model_calls'], 'model call')}"
    command = types.Command(
        f"{_points(analysis, compiled, span, files)} · {title}", EXPLAIN, arguments=[analysis.text.uri]
    )
    return types.CodeLens(analysis.text.range(span), command)


def _points(analysis: Analysis, compiled: CompiledDocument, span: Span, files: list[SavedFile]) -> str:
    sampler = analysis.seen.sampler
    if compiled.outline is not None:
        checked_here, whole = len(files), sampler.points
    else:
        # A path with a placeholder makes a file for each item, and its series lacks that axis.
        by_path: dict[tuple[object, str], int] = {}
        for file in files:
            for name, count in [(each.name, len(each.points)) for each in file.series] or [("", 1)]:
                by_path[file.span, name] = by_path.get((file.span, name), 0) + count
        saved = [
            each.value.span
            for own in compiled.syntax[0]
            if isinstance(own, s.Save) and own.span == span
            for each in own.values
        ]
        axes = [getattr(analysis.seen.values.get(each), "axes", ()) for each in saved]
        checked_here = max(by_path.values())
        whole = max(math.prod(sampler.size_of(axis.shown.variables) for axis in own) for own in axes)
    if sampler.is_sample and checked_here < whole:
        return f"a sample of {checked_here:,} of {whole:,} points"
    return counted(checked_here, "point")


def explanation(analysis: Analysis) -> str:
    compilation = analysis.compilation
    if compilation.compiled is None:
        return render_all(compilation.errors, compilation.texts)
    text, notice = explain(compilation.compiled, compilation.texts).text, analysis.sample_notice
    return f"{notice} `tracelang explain` covers them all.\n\n{text}" if notice else text
