"""What only the results can show: failed claims, non-finite values, and sweeps that made no difference."""

from collections.abc import Iterator

import numpy as np

from tracelang.errors import Diagnostic, Span, counted, name_point, warning
from tracelang.ir.manifest import Claim, Point, Series
from tracelang.ir.program import ABSENT, ELIGIBLE, NON_FINITE, REASONS
from tracelang.runtime.saves.results import Array, Cell, Finished, axis_labels, cells

_MOST_SHOWN = 5
_INDEXED = ("text", "label")
_ROUNDING = 1e-5  # of a cell's size: the same work rounds differently at another place in a batch


def findings(finished: Finished) -> list[Diagnostic]:
    manifest = finished.manifest
    saved: dict[tuple[str, object], Series] = {}
    for file in manifest.files:
        for series in file.series:  # a path with a sweep variable splits one value over several files
            known = saved.setdefault((series.name, series.span), series)
            if known.points != series.points:
                saved[series.name, series.span] = known._replace(points=(*known.points, *series.points))
    found = [each for series in saved.values() for each in _warnings(series, finished)]
    return found + [failure for claim in manifest.claims if (failure := _failure(claim, finished))]


def _warnings(series: Series, finished: Finished) -> Iterator[Diagnostic]:
    # A JSON sweep has no axes, so its points differ only in their outputs. Those that share their work count as one.
    points = list({(point.at, point.output): point for point in series.points}.values())
    results, span = [finished.results[point.output] for point in points], Span(*series.span)
    count = sum(int((part.reported_state == NON_FINITE).sum()) for result in results for part in result.parts())
    if count:
        message = f"`{series.name}` is infinite or NaN in {counted(count, 'cell')}. Tables hold null there."
        yield warning("non_finite", message, "Look for a division by zero, or an overflow in fp16.", span).diagnostic
    if len(points) > 1 and all(_equal(points[0], point, finished) for point in points[1:]):
        message = f"`{series.name}` came out the same at all {len(results)} points of its sweep."
        remedy = "Check that the sweep variables reach what is measured."
        yield warning("constant_sweep", message, remedy, span).diagnostic


def _equal(a: Point, b: Point, finished: Finished) -> bool:
    def shown(point: Point) -> Iterator[Array]:
        texts = point.layout.categories  # an index means a text only among its own point's
        for part in finished.results[point.output].parts():
            if point.layout.kind in _INDEXED:
                indices = part.data[part.state == ELIGIBLE]  # the `argmax` of a NaN is NaN
                yield np.array([texts[int(at)] if np.isfinite(at) else None for at in indices], dtype=object)
            else:
                yield np.where(part.state == ELIGIBLE, part.data, np.nan)

    def same(one: Array, other: Array) -> bool:
        if "number" in (a.layout.kind, b.layout.kind):
            return np.allclose(one, other, rtol=_ROUNDING, atol=0, equal_nan=True)
        return np.array_equal(one, other, equal_nan=one.dtype != object)

    first, second = ((point.layout.kind in _INDEXED, finished.results[point.output].data.shape) for point in (a, b))
    return first == second and all(map(same, shown(a), shown(b)))


def _failure(claim: Claim, finished: Finished) -> Diagnostic | None:
    failures: list[dict[str, object]] = []
    total = 0
    for at, point in enumerate(claim.condition.points):
        result = finished.results[point.output]
        counts = result.state == ELIGIBLE
        # An ineligible row is excused. A null that stands for all the rows is not, nor is having no rows.
        excused = (result.state != ELIGIBLE) if "row" in point.layout.dims and counts.any() else result.state == ABSENT
        failing = ~excused & ~(counts & (result.data == 1))
        total += int(failing.sum())
        if not counts.any() and not failing.any():
            total += 1
            failures.append({"at": axis_labels(claim.condition, point) | {"cells": "none"}, "sides": []})
        if failing.any() and len(failures) < _MOST_SHOWN:
            masked = result._replace(state=np.where(failing, result.state, ABSENT))
            for cell, _ in zip(cells(point.layout, masked), range(_MOST_SHOWN - len(failures))):
                where = axis_labels(claim.condition, point) | cell.labels
                where |= {} if cell.row is None else {"row": point.layout.example_ids[cell.row]}
                failures.append(
                    {"at": where, "sides": [_side(side.points[at], cell, finished) for side in claim.sides]}
                )
    if not total:
        return None
    lines = [_describe(failure) for failure in failures] + (
        [f"and {total - len(failures)} more"] if total > len(failures) else []
    )
    message = "This expectation is false" + (
        f": {lines[0]}." if total == 1 and lines[0] else "." if total == 1 else ":\n  " + "\n  ".join(lines)
    )
    remedy = "The saves were written. Look at them, then mend the experiment or the claim."
    return Diagnostic(
        "expect_failed", "error", message, remedy, Span(*claim.condition.span), {"failures": failures, "count": total}
    )


def _side(point: Point, at: Cell, finished: Finished) -> object:
    for cell in cells(point.layout, finished.results[point.output]):
        same_row = cell.row in (None, at.row) or point.layout.serves_every_row
        if same_row and all(at.labels.get(name) == label for name, label in cell.labels.items()):
            return cell.value if cell.state == ELIGIBLE else f"null ({REASONS[cell.state]})"
    return "(another cell)"


def _describe(failure: dict[str, object]) -> str:
    at, sides = failure["at"], failure["sides"]
    where = name_point(at) if isinstance(at, dict) else ""
    values = (
        [f"{side:.7g}" if isinstance(side, float) else str(side) for side in sides] if isinstance(sides, list) else []
    )
    compared = "; ".join(f"left is {left}, right is {right}" for left, right in zip(values[::2], values[1::2]))
    return ", ".join(filter(None, [f"at {where}" if where else "", compared]))
