"""Runs a `fit`, by AdamW over batches of rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tracelang.ir.program import ABSENT, ELIGIBLE, Block, Train, Training
from tracelang.ops.values import CPU, Value, eligible, refuse
from tracelang.runtime.core.frames import Frame

Evaluate = Callable[[Block, Frame], Value]


def train(fit: Train, outer: Frame, evaluate: Evaluate, report: Callable[[str], None]) -> list[Value]:
    training = fit.training
    starts: list[Value] = [outer.get(slot) for slot in fit.weights]
    weights = [start.data.clone().requires_grad_() for start in starts]
    optimizer = torch.optim.AdamW(weights, lr=training.lr, weight_decay=training.weight_decay)
    generator = torch.Generator(CPU).manual_seed(training.seed)

    def frame_with(rows: list[int] | None, progress: float | None) -> Frame:
        frame = Frame(outer, rows)
        for slot, start, weight, ends in zip(fit.weights, starts, weights, training.temperatures):
            soft = {} if ends is None or progress is None else {"temperature": _between(ends, progress, weight)}
            frame.values[slot] = Value(start.dims, weight, start.state, soft)
        return frame

    losses: list[float] = []
    watched: list[float] = []
    best, kept = 0, weights
    for epoch in range(training.epochs):
        batches, total, count = _batches(training, generator), 0.0, 0
        for at, rows in enumerate(batches):
            progress = (epoch * len(batches) + at) / max(training.epochs * len(batches) - 1, 1)
            with torch.enable_grad():
                loss = evaluate(fit.loss, frame_with(rows, progress))
                if int(loss.state) == ELIGIBLE:
                    _update(fit, optimizer, weights, loss.data, epoch)
                    total, count = total + loss.data.item() * len(rows or [0]), count + len(rows or [0])
                    report(f"epoch {epoch + 1}/{training.epochs}, loss {total / count:.4g}")
        if not count:
            raise refuse("bad_value", "No row of `minimize` is eligible.", "Loosen its `where`.", fit.span)
        losses.append(total / count)
        if fit.watch is not None:
            watched.append(_watched(fit, evaluate(fit.watch, frame_with(None, None))))
            if not epoch or (watched[-1] > watched[best] if training.maximize else watched[-1] < watched[best]):
                best, kept = epoch, [weight.detach().clone() for weight in weights]
            if epoch - best == training.patience:
                break
    trained = [eligible(start.dims, weight.detach()) for start, weight in zip(starts, kept)]
    return [*trained, *(_curve(values, training.epochs, weights[0].device) for values in (losses, watched))]


def _between(ends: tuple[float, float], progress: float, weight: Tensor) -> Tensor:
    return weight.new_full((1,) * weight.dim(), ends[0] * (ends[1] / ends[0]) ** progress)


def _batches(training: Training, generator: torch.Generator) -> list[list[int] | None]:
    if training.rows is None:
        return [None]
    rows = [training.rows[at] for at in torch.randperm(len(training.rows), generator=generator, device=CPU).tolist()]
    return [rows[start : start + training.pairs] for start in range(0, len(rows), training.pairs)]


def _update(fit: Train, optimizer: torch.optim.Optimizer, weights: list[Tensor], loss: Tensor, epoch: int) -> None:
    optimizer.zero_grad()
    if loss.requires_grad:
        loss.backward()
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if not gradients:
        remedy = "Check that what is written comes before what is read, on every row."
        raise refuse("no_gradient", "No gradient reached the trainables from a batch's loss.", remedy, fit.span)
    if not all(bool(each.isfinite().all()) for each in (loss, *gradients)):
        message = f"In epoch {epoch}, the loss or its gradient became infinite or NaN."
        raise refuse("diverged", message, "Lower `lr`, avoid fp16, and look for a division by zero.", fit.span)
    optimizer.step()


def _watched(fit: Train, value: Value) -> float:
    if int(value.state) != ELIGIBLE or math.isnan(value.data.item()):
        raise refuse(
            "bad_value", "`watch` is null or NaN, so no epoch is the best.", "Give it eligible rows.", fit.span
        )
    return value.data.item()


def _curve(values: list[float], epochs: int, device: torch.device) -> Value:
    left = epochs - len(values)
    state = torch.tensor([ELIGIBLE] * len(values) + [ABSENT] * left, dtype=torch.int8, device=device)
    return Value(("epoch",), torch.tensor(values + [0.0] * left, device=device), state, {})
