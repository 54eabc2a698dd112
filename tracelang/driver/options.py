"""The options of a run. This module does not import torch, so the command line can check them at once."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tracelang.driver.pool import KeptResults, ModelPool
from tracelang.errors import Diagnostic, refusal, suggest

ENGINES = ("hooks", "nnterp", "ndif")


@dataclass(frozen=True)
class RunOptions:
    engine: str = "hooks"
    device_map: str | None = None
    batch_size: int | None = None
    timeout: float | None = None
    cache: Path | None = None
    ray: str | None = None
    workers: int | None = None
    gpus_per_worker: int | None = None
    pool: ModelPool | None = None  # for a caller who will run again
    kept: KeptResults | None = None  # likewise
    warn: Callable[[Diagnostic], None] | None = None  # takes warnings about loading, before the long wait for results


def check_engine(name: str) -> None:
    if name not in ENGINES:
        raise refusal("bad_value", f"There is no engine `{name}`.", suggest(str(name), ENGINES))
