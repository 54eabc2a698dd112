"""Checks the options of a `fit` that say how long it trains, and how it updates its weights."""

import math
from collections.abc import Sequence

from tracelang import limits
from tracelang.compiler.frontend.base.values import at_least, is_list, is_number, wrong_type
from tracelang.compiler.frontend.features.featurizers import Gate
from tracelang.errors import refusal, suggest
from tracelang.ir.nodes import Op
from tracelang.ir.program import Optimizer, Schedule
from tracelang.ops.linear import Scheduled

_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD", "rmsprop": "RMSprop"}


def _number(value: object, what: str) -> float:
    if not is_number(value):
        raise wrong_type(what, "a number", value)
    return float(value)


def _positive(value: object, what: str) -> float:
    if (number := _number(value, what)) <= 0:
        raise refusal("bad_value", f"{what} is {value}.", "Give a number above 0.")
    return number


def _below_one(value: object, what: str) -> float:
    if not 0 <= (number := _number(value, what)) < 1:
        raise refusal("bad_value", f"{what} is {value}.", "Give a number from 0 up to, but not including, 1.")
    return number


def length_of(epochs: object, updates: object, per_epoch: int) -> tuple[int, int]:
    """Gives the number of epochs and of updates."""
    if epochs is not None and updates is not None:
        raise refusal("bad_call", "A fit takes `epochs` or `updates`, not both.", "Remove one.")
    if updates is None:
        updates = per_epoch * at_least(10 if epochs is None else epochs, 1, "`epochs`")
    total = at_least(updates, 1, "`updates`")
    count = math.ceil(total / per_epoch)
    limits.LIST_LENGTH.check(count)
    return count, total


def rates_of(lr: object, weight_decay: object, count: int) -> list[tuple[float, float]]:
    """Gives each of `count` trainables its learning rate and weight decay."""

    def for_each(given: object, what: str) -> Sequence[object]:
        if not is_list(given):
            return [given] * count
        if len(given) != count:
            raise refusal("bad_value", f"{what} has {len(given)} numbers.", f"Give one, or one for each of {count}.")
        return given

    decays = (
        0.0 if each == 0 else _positive(each, "`weight_decay`") for each in for_each(weight_decay, "`weight_decay`")
    )
    return list(zip((_positive(each, "`lr`") for each in for_each(lr, "`lr`")), decays))


def optimizer_of(
    name: object, rates: tuple[tuple[float, float], ...], betas: object, momentum: object, warmup: object
) -> Optimizer:
    if not isinstance(name, str) or name not in _OPTIMIZERS:
        raise refusal("bad_value", "There is no such `optimizer`.", suggest(str(name), _OPTIMIZERS))
    options: dict[str, float | tuple[float, ...]] = {}
    if betas is not None:
        if not is_list(betas) or len(betas) != 2:
            raise wrong_type("`betas`", "a list of two numbers", betas)
        options["betas"] = tuple(_below_one(each, "Each of `betas`") for each in betas)
    if momentum is not None:
        options["momentum"] = _below_one(momentum, "`momentum`")
    if (unused := "momentum" if name.startswith("adam") else "betas") in options:
        raise refusal("bad_call", f"The optimizer `{name}` has no use for `{unused}`.", "Remove it.")
    share = None if warmup is None else _below_one(warmup, "`warmup`")
    return Optimizer(_OPTIMIZERS[name], rates, tuple(options.items()), share)


def schedule_of(start: object, end: object, share: object, shape: object) -> Schedule:
    made = Schedule(_number(start, "`start`"), _number(end, "`end`"), _positive(share, "`share`"), shape == "linear")
    if shape not in ("linear", "geometric") or _number(share, "`share`") > 1:
        raise refusal("bad_value", 'A schedule is "linear" or "geometric", over a share of 1 at most.', "Mend it.")
    if not made.is_linear and made.start * made.end <= 0:
        raise refusal("bad_value", "A geometric schedule cannot reach or cross 0.", "Give both ends the same sign.")
    return made


def temperatures_of(anneal: object, gates: Sequence[Gate]) -> dict[object, Schedule]:
    """Gives each gate its schedule, from a pair or a `schedule`, or from a list of those."""
    if anneal is not None and not gates:
        raise refusal("bad_call", "`anneal` is a gate's temperature, and no gate is fitted.", "Leave it out.")
    given = (1, 1) if anneal is None else anneal
    items = given if is_list(given) and given and not is_number(given[0]) else [given] * len(gates)
    wrong = refusal("bad_value", "`anneal` is a pair, or a pair for each gate.", "Write `anneal=(1.0, 0.05)`.")
    if len(items) != len(gates):
        raise wrong

    def one(item: object) -> Schedule:
        if isinstance(item, Op) and isinstance(item.op, Scheduled):
            _positive(min(item.op.schedule.start, item.op.schedule.end), "A temperature")
            return item.op.schedule
        if not is_list(item) or len(item) != 2:
            raise wrong
        return Schedule(_positive(item[0], "A temperature"), _positive(item[1], "A temperature"))

    return dict(zip(gates, map(one, items)))
