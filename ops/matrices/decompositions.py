"""The ops that take a whole matrix at a time. All but `Diagonal` need each of its elements to be eligible."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from tracelang.ir.operation import Operation
from tracelang.ir.program import ELIGIBLE, SINGULAR
from tracelang.ops.lazy import shapes, torch
from tracelang.ops.matrices.products import Product, matrix_product
from tracelang.ops.values import Value, align, in_float64, merged_state, seeded

if TYPE_CHECKING:
    from torch import Tensor

    from tracelang.ir.types import TensorType
    from tracelang.ops.engine import OpEngine

EIGENVALUE_PART, EIGENVALUE_PARTS = "eigenvalue part", ("real", "imag", "abs")
_MATRIX = ("input", "feature")
_MOST_CONDITION = 2.0**23  # past this condition number, rounding a matrix to fp32 can change its solution entirely
_POWER_ITERATIONS = 8


class _Matrices(NamedTuple):
    """Matrices that are safe to decompose. Each tensor ends in two axes, for "input" and "feature"."""

    others: tuple[str, ...]  # the dimensions before those
    factors: list[Tensor]  # the identity stands in for a matrix that is ineligible or not finite
    state: Tensor
    is_finite: Tensor

    def result(self, dims: tuple[str, str], data: Tensor) -> Value:
        return Value(
            (*self.others, *dims), data.to(self.state.device).masked_fill(~self.is_finite, math.nan), self.state, {}
        )


def _matrices(*operands: Value) -> _Matrices:
    aligned = align(operands, _MATRIX)
    states = [each._replace(state=each.state.amax((-2, -1), keepdim=True)) for each in aligned]
    factors, is_finite = [], torch.ones((), dtype=torch.bool, device=aligned[0].data.device)
    for _, data, state, _ in states:
        own = data.isfinite().flatten(-2).all(-1)[..., None, None]
        factors.append(torch.where(own & (state == ELIGIBLE), data, torch.eye(*data.shape[-2:], device=data.device)))
        is_finite = is_finite & own
    return _Matrices(aligned[0].dims[:-2], factors, merged_state(states), is_finite)


def _with_rank(matrix: TensorType, count: int, **more: int) -> TensorType:
    added = shapes.unlabelled(("rank", *more), (count, *more.values()))
    return shapes.broadcast(shapes.without(matrix, _MATRIX), added)


class Diagonal(Operation):
    """The diagonal of a square matrix, as a vector."""

    mixes = _MATRIX
    has_gradient = True
    needs_model, whole_table, stackable = False, False, True

    def type(self, matrix: TensorType) -> TensorType:
        return shapes.without(matrix, ("input",))

    def run(self, engine: OpEngine, matrix: Value) -> Value:
        ((dims, data, state, _),) = align([matrix], _MATRIX)
        state = state.expand(*state.shape[:-2], *data.shape[-2:])
        return Value((*dims[:-2], "feature"), data.diagonal(0, -2, -1).clone(), state.diagonal(0, -2, -1), {})


class Solve(Operation):
    """The `x` whose product with a square matrix is `y`. It is worked out in float64."""

    mixes = _MATRIX
    has_gradient = True
    needs_model = whole_table = False

    def type(self, matrix: TensorType, y: TensorType) -> TensorType:
        return shapes.with_some_ineligible(Product().type(y, shapes.renamed(matrix, shapes.TRANSPOSING)))

    def run(self, engine: OpEngine, matrix: Value, y: Value) -> Value:
        matrices = _matrices(matrix)
        wide = in_float64(matrices.factors[0])
        inverse = torch.linalg.inv_ex(wide).inverse
        is_regular = _largest_singular_value(wide) * _largest_singular_value(inverse) < _MOST_CONDITION
        if wide.requires_grad:  # an infinite inverse would turn the others' gradient into NaN
            identity = torch.eye(wide.shape[-1], dtype=wide.dtype, device=wide.device)
            inverse = torch.linalg.inv_ex(torch.where(is_regular, wide, identity)).inverse
        inverse = inverse.masked_fill(~is_regular, 0.0).masked_fill(~matrices.is_finite.to(wide.device), math.nan)
        state = matrices.state.masked_fill((matrices.state == ELIGIBLE) & ~is_regular.to(y.data.device), SINGULAR)
        x = matrix_product(y._replace(data=in_float64(y.data)), Value((*matrices.others, *_MATRIX), inverse, state, {}))
        return x._replace(data=x.data.float().to(y.data.device))


def _largest_singular_value(matrices: Tensor) -> Tensor:
    """Estimates it from below, by power iteration. It is NaN for a matrix of zeros, or one that is not finite."""
    matrices = matrices.detach()
    vector = torch.randn(matrices.shape[-1], 1, generator=seeded("solve"), device="cpu").to(matrices)
    for _ in range(_POWER_ITERATIONS):
        vector = matrices.mT @ (matrices @ vector)
        vector = vector / torch.linalg.vector_norm(vector, dim=-2, keepdim=True)
    largest: Tensor = torch.linalg.vector_norm(matrices @ vector, dim=-2, keepdim=True)
    return largest


class Eigenvalues(Operation):
    """The real part, imaginary part and absolute value of each eigenvalue. The largest in absolute value is first."""

    mixes = _MATRIX
    has_gradient = True
    needs_model = whole_table = False

    def type(self, matrix: TensorType) -> TensorType:
        return _with_rank(matrix, len(matrix.dim("input")), **{EIGENVALUE_PART: len(EIGENVALUE_PARTS)})

    def run(self, engine: OpEngine, matrix: Value) -> Value:
        matrices = _matrices(matrix)
        found = torch.linalg.eigvals(in_float64(matrices.factors[0]))
        parts = torch.stack([found.real, found.imag, found.abs()], -2).float()
        for key in (1, 0, 2):  # equal absolute values go by the real part, and then by the imaginary one
            parts = parts.take_along_dim(parts[..., key, None, :].argsort(dim=-1, descending=True, stable=True), -1)
        return matrices.result((EIGENVALUE_PART, "rank"), parts)


class SingularValues(Operation):
    """The `k` largest singular values of one matrix, or of the product of two, which is never made."""

    k: int

    mixes = _MATRIX
    has_gradient = True
    needs_model = whole_table = False

    def type(self, *factors: TensorType) -> TensorType:
        return _with_rank(_product_type(factors), self.k)

    def run(self, engine: OpEngine, *factors: Value) -> Value:
        matrices = _matrices(*factors)
        values = torch.linalg.svdvals(_core(matrices.factors)[1])[..., None, : self.k].float()
        dims, data, state, _ = matrices.result(("feature", "rank"), values)
        return Value((*dims[:-2], "rank"), data[..., 0, :], state[..., 0, :], {})


class SingularVectors(Operation):
    """The vectors that go with `SingularValues`. Along "feature", each left vector is followed by its right one."""

    k: int

    mixes = _MATRIX
    has_gradient = True
    needs_model = whole_table = False

    def type(self, *factors: TensorType) -> TensorType:
        matrix = _product_type(factors)
        return _with_rank(matrix, self.k, feature=len(matrix.dim("input")) + len(matrix.dim("feature")))

    def run(self, engine: OpEngine, *factors: Value) -> Value:
        matrices = _matrices(*factors)
        bases, core = _core(matrices.factors)
        u, _, vh = torch.linalg.svd(core, full_matrices=False)
        left, right = (each[..., : self.k].float().to(matrices.state.device) for each in (u, vh.mT))
        if bases:
            left, right = bases[0] @ left, bases[1] @ right
        signs = left.detach().take_along_dim(left.abs().argmax(-2, keepdim=True), -2).sign()  # the SVD's are arbitrary
        return matrices.result(("feature", "rank"), torch.cat([left, right], -2) * signs)


def _product_type(factors: tuple[TensorType, ...]) -> TensorType:
    return factors[0] if len(factors) == 1 else Product().type(*factors)


def _core(factors: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Gives orthonormal bases for both sides of a product, and the small matrix that it is in those, in float64."""
    if len(factors) == 1:
        return [], in_float64(factors[0])
    left, right = torch.linalg.qr(factors[0]), torch.linalg.qr(factors[1].mT)
    return [left.Q, right.Q], in_float64(left.R) @ in_float64(right.R).mT
