"""Principal component analysis."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tracelang.ir.operation import Operation
from tracelang.ir.program import (
    ELIGIBLE,
)
from tracelang.ops.lazy import shapes, torch
from tracelang.ops.linear import MATRIX
from tracelang.ops.storage import NewStorage, StreamedOp
from tracelang.ops.values import (
    CPU,
    Value,
    eligible,
    every_row,
    in_float64,
    refuse,
    vectors,
)

if TYPE_CHECKING:
    from torch import Tensor

    from tracelang.ir.types import TensorType
    from tracelang.ops.engine import OpEngine

_ROUNDING = 1e-6  # a spread below this share of the vectors' own size is what fp32 would add to equal ones


class PrincipalDirections(Operation):
    """The first `k` principal directions of the eligible vectors, as a matrix. `over` is all their dimensions."""

    k: int
    over: tuple[str, ...]

    has_gradient = True
    needs_model = False
    title = "`pca`"

    @property
    def mixes(self) -> tuple[str, ...]:
        return self.over

    def type(self, x: TensorType) -> TensorType:
        return shapes.unlabelled(MATRIX, (len(x.dim("feature")), self.k))

    def run(self, engine: OpEngine, x: Value) -> Value:
        samples = _eligible_vectors(x)
        mean = samples.mean(0)
        return _directions(samples - mean, mean, len(samples), self.k, engine.device)

    def streamed(self, rows: int, new_storage: NewStorage) -> StreamedOp:
        return _StreamedDirections(self.k)


def _eligible_vectors(value: Value) -> Tensor:
    (value,) = vectors(value)
    return in_float64(value.data[(value.state[..., 0] == ELIGIBLE).expand(value.data.shape[:-1])])


def _directions(deviations: Tensor, mean: Tensor, count: int, k: int, device: torch.device) -> Value:
    """`deviations` are those of `count` vectors from their mean, or any rows that have the same Gram matrix."""
    if count <= k or not bool(deviations.isfinite().all()):
        message = f"`pca` needs more than {k} vectors, all finite, and has {count}."
        raise refuse("bad_value", message, "Lower `k`, or give it more eligible rows.")
    _, spreads, directions = torch.linalg.svd(deviations, full_matrices=False)
    size = (deviations.square().sum() + count * mean.square().sum()).sqrt()
    directions = _filled_out(directions[:k][spreads[:k] > _ROUNDING * size].T, k)
    signs = directions.take_along_dim(directions.abs().argmax(0, keepdim=True), 0).sign()  # the SVD's are arbitrary
    return eligible(MATRIX, (directions * signs).float().to(device))


def _filled_out(directions: Tensor, k: int) -> Tensor:
    """Adds fixed directions past the data's rank, where rounding alone would otherwise choose them."""
    width, found = directions.shape
    if found == k:
        return directions
    generator = torch.Generator(CPU).manual_seed(0)
    others = [torch.randn(width, 1, generator=generator, device=CPU, dtype=torch.float64) for _ in range(k - found)]
    basis: Tensor = torch.linalg.qr(torch.cat([directions.to(CPU), *others], 1)).Q
    return basis


class _StreamedDirections:
    """Keeps the triangle of a QR factorization, which is square and has the Gram matrix of all the rows so far."""

    def __init__(self, k: int):
        self.k, self.count = k, 0
        self.mean = torch.zeros((), device=CPU)
        self.deviations: list[Tensor] = []

    def add(self, value: Value, count: int) -> None:
        samples, self.device = _eligible_vectors(every_row(value, count)), value.data.device
        if not len(samples):
            self.deviations.append(samples)
            return
        mean, share = samples.mean(0), len(samples) / (self.count + len(samples))
        self.deviations += [samples - mean, (mean - self.mean)[None] * (self.count * share) ** 0.5]
        self.mean, self.count = self.mean + (mean - self.mean) * share, self.count + len(samples)
        if sum(map(len, self.deviations)) > 2 * len(mean):
            self.deviations = [torch.linalg.qr(torch.cat(self.deviations), mode="r").R]

    def value(self) -> Value:
        return _directions(torch.cat(self.deviations), self.mean, self.count, self.k, self.device)
