"""Problems that only the results reveal: failed claims, non-finite values, constant sweeps and bloated tables."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

import numpy as np

from tracelang.errors import Diagnostic, Span, counted, name_point, warning
from tracelang.ir.manifest import Claim, Point, Positions, SavedFile, Series
from tracelang.ir.program import ABSENT, ELIGIBLE, NON_FINITE, REASONS, Label
from tracelang.runtime.saves.disk_storage import Array
from tracelang.runtime.saves.results import Element, Finished, axis_labels, elements
from tracelang.runtime.saves.tables import has_line, quoted_tokens

_MOST_SHOWN = 5
_ROUNDING = 1e-5  # a relative tolerance: the same work rounds differently elsewhere in a batch
_LARGE_TABLE = 250_000  # bytes
_TEXT_FORMATS = (".csv", ".json", ".jsonl")  # Parquet compresses what repeats


class _Failure(TypedDict):
    """One element at which a claim is false."""

    at: dict[str, Label]
    sides: list[Label]  # the left and the right side of each comparison


def findings(finished: Finished) -> list[Diagnostic]:
    manifest = finished.manifest
    saved: dict[tuple[str, object], Series] = {}
    for file in manifest.files:
        for series in file.series:  # a path with a sweep variable splits one value over several files
            known = saved.setdefault((series.name, series.span), series)
            if known.points != series.points:
                saved[series.name, series.span] = known._replace(points=(*known.points, *series.points))
    ends = {name for file in manifest.files for name in file.interval_ends}
    found = [each for series in saved.values() for each in _warnings(series, finished, series.name in ends)]
    return found + [failure for claim in manifest.claims if (failure := _failure(claim, finished))]


def _warnings(series: Series, finished: Finished, is_end: bool) -> Iterator[Diagnostic]:
    # A JSON sweep has no axes, so its points differ only in their outputs. Those that share their work count as one.
    points = list({(point.at, point.output): point for point in series.points}.values())
    results, span = [finished.results[point.output] for point in points], Span(*series.span)
    count = sum(int((part.reported_state == NON_FINITE).sum()) for result in results for part in result.parts())
    if count:
        message = f"`{series.name}` is infinite or NaN in {counted(count, 'cell')}. Tables hold null there."
        remedy = "Look for a division by zero, an overflow in fp16, or a statistic of values that are all the same."
        if is_end:
            remedy = "Some resamples have no value, as with `auroc` on rows of one class. Add rows of the rare kind."
        yield warning("non_finite", message, remedy, span).diagnostic
    # An end of an interval may stay at 0 or 1 while its value moves.
    if not is_end and len(points) > 1 and all(_equal(points[0], point, finished) for point in points[1:]):
        message = f"`{series.name}` came out the same at all {len(results)} points of its sweep."
        remedy = "Check that the sweep variables reach what is measured."
        yield warning("constant_sweep", message, remedy, span).diagnostic


def _equal(a: Point, b: Point, finished: Finished) -> bool:
    def shown(point: Point) -> Iterator[Array]:
        texts = point.layout.categories  # each point has its own, so compare texts and not indices
        for part in finished.results[point.output].parts():
            if point.layout.is_categorical:
                indices = part.data[part.state == ELIGIBLE]  # the `argmax` of a NaN is NaN
                yield np.array([texts[int(at)] if np.isfinite(at) else None for at in indices], dtype=object)
            else:
                yield np.where(part.state == ELIGIBLE, part.data, np.nan)

    def same(one: Array, other: Array) -> bool:
        if "number" in (a.layout.kind, b.layout.kind):
            return np.allclose(one, other, rtol=_ROUNDING, atol=0, equal_nan=True)
        return np.array_equal(one, other, equal_nan=one.dtype != object)

    first, second = ((point.layout.is_categorical, finished.results[point.output].data.shape) for point in (a, b))
    return first == second and all(map(same, shown(a), shown(b)))


def _failure(claim: Claim, finished: Finished) -> Diagnostic | None:
    failures: list[_Failure] = []
    total = 0
    for at, point in enumerate(claim.condition.points):
        result = finished.results[point.output]
        counts = result.state == ELIGIBLE
        # An ineligible row does not fail the claim, unless no row is eligible. A null after a reduction does.
        excused = (result.state != ELIGIBLE) if "row" in point.layout.dims and counts.any() else result.state == ABSENT
        failing = ~excused & ~(counts & (result.data == 1))
        total += int(failing.sum())
        if not counts.any() and not failing.any():
            total += 1
            failures.append({"at": axis_labels(claim.condition, point) | {"cells": "none"}, "sides": []})
        if failing.any() and len(failures) < _MOST_SHOWN:
            masked = result._replace(state=np.where(failing, result.state, ABSENT))
            for element, _ in zip(elements(point.layout, masked), range(_MOST_SHOWN - len(failures))):
                where = axis_labels(claim.condition, point) | element.labels
                where |= {} if element.row is None else {"row": point.layout.example_ids[element.row]}
                failures.append(
                    {"at": where, "sides": [_side(side.points[at], element, finished) for side in claim.sides]}
                )
    if not total:
        return None
    lines = [_describe(failure) for failure in failures]
    if total > len(failures):
        lines.append(f"and {total - len(failures)} more")
    if total > 1:
        message = "\n  ".join(["This expectation is false:", *lines])
    else:
        message = f"This expectation is false: {lines[0]}." if lines[0] else "This expectation is false."
    remedy = "The saves were written. Look at them, then mend the experiment or the claim."
    return Diagnostic(
        "expect_failed", "error", message, remedy, Span(*claim.condition.span), {"failures": failures, "count": total}
    )


def _side(point: Point, at: Element, finished: Finished) -> Label:
    for element in elements(point.layout, finished.results[point.output]):
        same_row = element.row in (None, at.row) or point.layout.serves_every_row
        if same_row and all(at.labels.get(name) == label for name, label in element.labels.items()):
            return element.value if element.state == ELIGIBLE else f"null ({REASONS[element.state]})"
    return "(another cell)"


def _describe(failure: _Failure) -> str:
    where = name_point(failure["at"])
    values = [f"{side:.7g}" if isinstance(side, float) else str(side) for side in failure["sides"]]
    compared = "; ".join(f"left is {left}, right is {right}" for left, right in zip(values[::2], values[1::2]))
    return ", ".join(filter(None, [f"at {where}" if where else "", compared]))


def large_tables(out: Path, finished: Finished) -> list[Diagnostic]:
    """Warns of each large table that mostly repeats its prompts, at most once for each path in the document."""
    found: dict[Span, Diagnostic] = {}
    for file in finished.manifest.files:
        span = Span(*file.span)
        if span in found or not file.positions or not file.path.lower().endswith(_TEXT_FORMATS):
            continue
        size = (out / file.path).stat().st_size
        if size > _LARGE_TABLE and 2 * (repeated := _repeated_bytes(file, finished)) > size:
            message = (
                f"{file.path} has {size / 1e6:,.1f} MB, and {repeated / size:.0%} of it is `positions` and `tokens`."
            )
            remedy = "Add `positions=false` to the save, to leave those two out."
            found[span] = warning("large_table", message, remedy, span).diagnostic
    return list(found.values())


def _repeated_bytes(file: SavedFile, finished: Finished) -> int:
    """Counts the bytes of `positions` and `tokens` on the lines that list all of their row's positions."""
    by_id: dict[int, Positions] = {}  # hashing a `Positions` would walk every prompt
    lines = Counter[tuple[int, int]]()  # by that id and the row
    for _, output, layout in (point for series in file.series for point in series.points):
        if layout.tokens is None or "token" in layout.dims or "row" not in layout.dims:
            continue
        by_id[id(layout.tokens)], result = layout.tokens, finished.results[output]
        counts = has_line(file, result).sum(tuple(at for at, dim in enumerate(layout.dims) if dim != "row"))
        lines.update({(id(layout.tokens), row): count for row, count in enumerate(counts.tolist())})
    total = 0
    for (key, row), count in lines.items():
        positions = by_id[key].of_row(row)
        text = str(list(positions)) + quoted_tokens(by_id[key], row, positions, finished)
        total += count * len(text.encode(errors="backslashreplace"))
    return total
