"""Operations on what a run generated. A text is held as its index in the engine's `texts`."""

from typing import Any

import torch

from tracelang.ir.locating import Row, find, text_of
from tracelang.ir.program import ABSENT, ELIGIBLE, OUT_OF_RANGE
from tracelang.ops.engine import Engine
from tracelang.ops.values import Value, align, arrange, merged_state, refuse, squeezed


def _rows(tokens: Value) -> tuple[list[list[int]], torch.Tensor]:
    """Each row's ids, and its state."""
    _, data, state, _ = arrange(tokens, ("row", "token"))
    state = state.expand(data.shape)
    return [
        [int(token) for token, own in zip(*row) if own == ELIGIBLE] for row in zip(data.tolist(), state.tolist())
    ], state[:, 0]


def text(engine: Engine, args: list[Value], stops: tuple[int, ...]) -> Value:
    rows, state = _rows(args[0])
    first = len(engine.texts)
    engine.texts.extend(text_of([token for token in row if token not in stops], engine.decode) for row in rows)
    return Value(("row",), torch.arange(first, len(engine.texts), dtype=torch.float32, device=engine.device), state, {})


def text_test(engine: Engine, args: list[Value], name: str, needles: tuple[str | None, ...], exact: bool) -> Value:
    both = align(args)
    texts, which = torch.broadcast_tensors(both[0].data, both[1].data)

    def holds(text: str, needle: str) -> bool:
        return needle in text if name == "contains" else (text if exact else text.lstrip()).startswith(needle)

    found = [
        holds(engine.texts[int(at)], needles[int(own)] or "")
        for at, own in zip(texts.flatten().tolist(), which.flatten().tolist())
    ]
    return Value(
        both[0].dims, torch.tensor(found, device=engine.device).float().reshape(texts.shape), merged_state(both), {}
    )


def locate(
    engine: Engine, args: list[Value], plans: Any, within: Any, prompts: Any, stops: Any, width: int | None
) -> Value:
    """Each row's positions now that its end is known; or with `within`, their places among those tokens."""
    rows, row_states = _rows(args[0])
    data, states, size = [], [], width or 1
    for at, (new, state) in enumerate(zip(rows, row_states.tolist())):
        row = Row(prompts[at], prompts[at] + len(new) - 1, new, engine.decode, bool(new) and new[-1] in stops)
        found = state or find(plans[at], row)
        if within is not None and not isinstance(found, int):
            among = find(within[at], row)
            found = (
                among
                if isinstance(among, int)
                else tuple(among.index(each) for each in found if each in among) or OUT_OF_RANGE
            )
        own = [found] if isinstance(found, int) else [ELIGIBLE] * len(found)
        data.append([*(() if isinstance(found, int) else found), *[0] * size][:size])
        states.append([*own, *[ABSENT] * size][:size])
    state_tensor = torch.tensor(states, dtype=torch.int8, device=engine.device)
    value = Value(("row", "token"), torch.tensor(data, dtype=torch.float32, device=engine.device), state_tensor, {})
    return value if width else squeezed(value, "token")


def same_lengths(_: Engine, args: list[Value], span: Any) -> Value:
    """The first operand, once each row is seen to have as many tokens in all of them."""
    counts = []
    for value in align(args, ("row", "token")):
        state = value.state.expand(*value.state.shape[:-1], value.data.shape[-1])
        state = state.reshape(-1, *state.shape[-2:])
        counts.append((state != ABSENT).any(0).sum(-1) * (state == ELIGIBLE).any(0).any(-1))
    table = torch.stack(torch.broadcast_tensors(*counts))
    rows = ((table != table.amax(0)).any(0) & (table > 0).all(0)).nonzero()[:, 0].tolist()
    if rows:
        message = f"Tokens pair in order, and after generation their counts differ on rows {rows}."
        raise refuse(
            "shape_mismatch",
            message,
            'Take one token, such as `generated[0]`, or reduce `over="token"`.',
            span,
            rows=rows,
        )
    return args[0]
