"""What featurizers are made of."""

from typing import Any

import torch
from torch import Tensor

from tracelang.ir.program import ELIGIBLE
from tracelang.ops.engine import Engine
from tracelang.ops.values import (
    CPU,
    Value,
    arrange,
    eligible,
    in_float64,
    integers,
    merged_state,
    refuse,
    vectors,
)

_MATRIX = ("input feature", "feature")
_ROUNDING = 1e-6  # a spread below this share of the vectors' own size is what fp32 would add to equal ones


def parameter(
    engine: Engine, args: list[Value], _: int, dims: tuple[str, ...], shape: Any, spread: float, seed: int
) -> Value:
    generator = torch.Generator(CPU).manual_seed(seed)
    value = eligible(dims, (torch.randn(shape, generator=generator, device=CPU) * spread + 0.0).to(engine.device))
    if not args:
        return value
    start = arrange(args[0], dims)
    return Value(dims, value.data + start.data, merged_state([start, value]), {})


def part(_: Engine, args: list[Any], index: int) -> Value:
    """One result of a fit."""
    return args[0][index]  # type: ignore[no-any-return]


def matmul(_: Engine, args: list[Value], transposed: bool) -> Value:
    (value,), matrix = vectors(args[:1]), arrange(args[1], _MATRIX).data
    return Value(value.dims, value.data @ (matrix.T if transposed else matrix), value.state, {})


def row_norms(_: Engine, args: list[Value]) -> Value:
    return eligible(("feature",), torch.linalg.vector_norm(arrange(args[0], _MATRIX).data, dim=1))


def reshape(_: Engine, args: list[Value], dims: tuple[str, ...], shape: Any) -> Value:
    return eligible(dims, args[0].data.reshape(shape))


def join_heads(_: Engine, args: list[Value], name: str) -> Value:
    others = tuple(each for each in args[0].dims if each not in (name, "feature"))
    value = arrange(args[0], (*others, name, "feature"))
    return Value((*others, "feature"), value.data.flatten(-2), value.state.flatten(-2).amax(-1, keepdim=True), {})


def split_heads(_: Engine, args: list[Value], name: str, count: int) -> Value:
    (value,) = vectors(args)
    return Value((*value.dims[:-1], name, "feature"), value.data.unflatten(-1, (count, -1)), value.state[..., None], {})


def scatter(engine: Engine, args: list[Value], indices: tuple[int, ...], width: int) -> Value:
    (value,) = vectors(args)
    zeros = value.data.new_zeros(*value.data.shape[:-1], width)
    return Value(value.dims, zeros.index_copy(-1, integers(indices, engine.device), value.data), value.state, {})


def cayley(_: Engine, args: list[Value]) -> Value:
    """(I - A)^-1 (I + A) E, for A = W E^T - E W^T. A has rank 2k, so by Woodbury's identity the solve is that small."""
    weight = arrange(args[0], _MATRIX).data
    first = torch.eye(*weight.shape, device=weight.device)
    weight = weight * (1 - first)  # its diagonal cancels in A, and AdamW would magnify the rounding that it got
    left, right = torch.cat([weight, first], 1), torch.cat([first, -weight], 1)
    small = torch.eye(left.shape[1], device=weight.device) - right.T @ left
    solved = torch.linalg.solve_ex(small, right.T @ first).result  # I - A is never singular, so no check is awaited
    return eligible(_MATRIX, first + 2 * left @ solved)


def gate(_: Engine, args: list[Value], dims: tuple[str, ...], shape: Any) -> Value:
    """A fit hands the weight its temperature during an update, and at no other time."""
    theta, temperature = args[0].data, args[0].extras.get("temperature")
    mask = (theta > 0).float() if temperature is None else torch.sigmoid(theta / temperature)
    return eligible(dims, mask.reshape(shape))


def keep_top(_: Engine, args: list[Value], k: int, rule: str) -> Value:
    (value,) = vectors(args)
    data = value.data.unflatten(-1, (k, -1)) if rule == "groupmax" else value.data
    best = (data.abs() if rule == "signed_topk" else data).topk(1 if rule == "groupmax" else k).indices
    kept = torch.zeros_like(data).scatter(-1, best, data.gather(-1, best)).reshape(value.data.shape)
    return Value(value.dims, kept if rule == "signed_topk" else kept.relu(), value.state, {})


def eligible_vectors(value: Value) -> Tensor:
    (value,) = vectors([value])
    return in_float64(value.data[(value.state[..., 0] == ELIGIBLE).expand(value.data.shape[:-1])])


def pca(engine: Engine, args: list[Value], k: int) -> Value:
    samples = eligible_vectors(args[0])
    mean = samples.mean(0)
    return principal_directions(samples - mean, mean, len(samples), k, engine.device)


def principal_directions(deviations: Tensor, mean: Tensor, count: int, k: int, device: torch.device) -> Value:
    """`deviations` are those of `count` vectors from their mean, or any rows that have the same Gram matrix."""
    if count <= k or not bool(deviations.isfinite().all()):
        message = f"`pca` needs more than {k} vectors, all finite, and has {count}."
        raise refuse("bad_value", message, "Lower `k`, or give it more eligible rows.")
    _, spreads, directions = torch.linalg.svd(deviations, full_matrices=False)
    size = (deviations.square().sum() + count * mean.square().sum()).sqrt()
    directions = _filled_out(directions[:k][spreads[:k] > _ROUNDING * size].T, k)
    signs = directions.take_along_dim(directions.abs().argmax(0, keepdim=True), 0).sign()  # the SVD's are arbitrary
    return eligible(_MATRIX, (directions * signs).float().to(device))


def _filled_out(directions: Tensor, k: int) -> Tensor:
    """Past the data's rank, rounding alone would choose the directions. These are the same in every run."""
    width, found = directions.shape
    if found == k:
        return directions
    generator = torch.Generator(CPU).manual_seed(0)
    others = [torch.randn(width, 1, generator=generator, device=CPU, dtype=torch.float64) for _ in range(k - found)]
    basis: Tensor = torch.linalg.qr(torch.cat([directions.to(CPU), *others], 1)).Q
    return basis
