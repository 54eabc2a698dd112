"""Warns of a large table that is mostly its prompts, repeated on every line."""

from collections import Counter
from pathlib import Path

from tracelang.errors import Diagnostic, Span, warning
from tracelang.ir.manifest import Positions, SavedFile
from tracelang.ir.program import ABSENT, ELIGIBLE
from tracelang.runtime.saves.results import Finished, of_row
from tracelang.runtime.saves.tables import ids_of, quoted_tokens

_LARGE = 250_000  # bytes
_TEXT_FORMATS = (".csv", ".json", ".jsonl")  # Parquet compresses what repeats


def large_tables(out: Path, finished: Finished) -> list[Diagnostic]:
    """Of the files that were written, with at most one warning for each path in the document."""
    found: dict[Span, Diagnostic] = {}
    for file in finished.manifest.files:
        span = Span(*file.span)
        if span in found or not file.positions or not file.path.lower().endswith(_TEXT_FORMATS):
            continue
        size = (out / file.path).stat().st_size
        if size > _LARGE and 2 * (repeated := _repeated_bytes(file, finished)) > size:
            message = (
                f"{file.path} has {size / 1e6:,.1f} MB, and {repeated / size:.0%} of it is `positions` and `tokens`."
            )
            remedy = "Add `positions=false` to the save, to leave those two out."
            found[span] = warning("large_table", message, remedy, span).diagnostic
    return list(found.values())


def _repeated_bytes(file: SavedFile, finished: Finished) -> int:
    """In the two columns, on the lines that stand for all of their row's positions."""
    anchors: dict[int, Positions] = {}  # by id, since hashing one would walk every prompt
    lines = Counter[tuple[int, int]]()  # by anchor and row
    for _, output, layout in (point for series in file.series for point in series.points):
        if layout.tokens is None or "token" in layout.dims or "row" not in layout.dims:
            continue
        anchors[id(layout.tokens)], result = layout.tokens, finished.results[output]
        kept = result.reported_state == ELIGIBLE if file.eligible_only else result.state != ABSENT
        counts = kept.sum(tuple(at for at, dim in enumerate(layout.dims) if dim != "row"))
        lines.update({(id(layout.tokens), row): count for row, count in enumerate(counts.tolist())})
    total = 0
    for (key, row), count in lines.items():
        positions = of_row(anchors[key], row)
        text = str(list(positions)) + quoted_tokens(ids_of(anchors[key], row), positions, finished)
        total += count * len(text.encode(errors="backslashreplace"))
    return total
