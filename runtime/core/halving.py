"""Runs a batch in halves if it does not fit in memory."""

from collections.abc import Callable

from tracelang.ir.program import later_steps
from tracelang.runtime.core.schedule import Lane

# Every library that can fail to get memory says so in its own words.
_SIGNS = ("out of memory", "can't allocate memory", "_alloc_failed", "invalid buffer size")


def is_out_of_memory(error: BaseException) -> bool:
    said = any(sign in str(error).lower() for sign in _SIGNS)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and said)


class Halving:
    """Remembers the size that failed, so that later batches of about that size are halved without being tried."""

    def __init__(self) -> None:
        self.most_tokens = float("inf")

    def run(self, lanes: list[Lane], work: Callable[[list[Lane]], None]) -> None:
        tokens = sum(lane.stop - lane.start + later_steps(lane.forward.generation) for lane in lanes)
        if tokens <= self.most_tokens or len(lanes) == 1:
            try:
                return work(lanes)
            except (MemoryError, RuntimeError) as error:
                if len(lanes) == 1 or not is_out_of_memory(error):
                    raise
            self.most_tokens = 0.75 * tokens
        # Outside the handler, whose traceback would keep the failed batch's tensors alive.
        self.run(lanes[: len(lanes) // 2], work)
        self.run(lanes[len(lanes) // 2 :], work)
