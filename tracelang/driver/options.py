"""The options of a run. This module does not import torch, so the command line can check them at once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tracelang.errors import refusal, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ENGINES = ("hooks", "nnterp", "ndif")

LoadedModels = dict[Hashable, "PreTrainedModel"]


@dataclass(frozen=True)
class RunOptions:
    engine: str = "hooks"
    device_map: str | None = None
    batch_size: int | None = None
    timeout: float | None = None
    cache: Path | None = None
    ray: str | None = None
    workers: int | None = None
    kept: LoadedModels | None = None  # holds the last model that was loaded, for a caller who will run again


def check_engine(name: str) -> None:
    if name not in ENGINES:
        raise refusal("bad_value", f"There is no engine `{name}`.", suggest(str(name), ENGINES))
