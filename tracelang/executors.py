"""Turns `--engine` into something that executes programs."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from tracelang.compiler.checked import Checked
from tracelang.compiler.inputs.checkpoints import Checkpoint
from tracelang.compiler.program import Program
from tracelang.runtime.core.gathering import InMemory, NewShelf
from tracelang.runtime.core.interpreter import Outcome, execute
from tracelang.runtime.core.schedule import planned_work
from tracelang.runtime.engines.hooks import hooks_engine
from tracelang.runtime.engines.loading import budget_for, load_model, resolve_device_map


@dataclass(frozen=True)
class RunOptions:
    engine: str = "hooks"
    device_map: str | None = None
    batch_size: int | None = None
    timeout: float | None = None
    cache: Path | None = None
    ray: str | None = None
    workers: int | None = None


class Executor(Protocol):
    served_dtype: str  # a remote one knows it once it has executed

    def execute(self, program: Program, new_shelf: NewShelf = InMemory) -> Outcome:
        """The document's whole program, or a part of it. It may be called many times."""


def open_executor(checked: Checked, options: RunOptions, model: Any = None) -> Executor:
    """A `model` that is already loaded is borrowed for each program, and handed back unchanged."""
    if model is None:
        model = load_for(checked.checkpoint, checked.ctx.options.dtype, options)
    return LocalExecutor(checked.ctx.tokenizer.decode, options, model)


def load_for(checkpoint: Checkpoint, dtype: str, options: RunOptions) -> Any:
    device_map = resolve_device_map(options.device_map)
    checkpoint.fetch_weights()
    return load_model(checkpoint.folder, checkpoint.key, dtype, device_map)


class LocalExecutor:
    def __init__(self, decode: Callable[[Sequence[int]], str], options: RunOptions, model: Any):
        self.model, self.decode, self.batch_size = model, decode, options.batch_size
        self.served_dtype = str(model.dtype)

    def execute(self, program: Program, new_shelf: NewShelf = InMemory) -> Outcome:
        with hooks_engine(self.model, program.model, self.decode) as engine:
            budget = budget_for(engine.device, self.batch_size)
            total = planned_work(program, budget)["block_tokens"] if sys.stderr.isatty() else None
            shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
            with tqdm(total=total, disable=not total, leave=False, bar_format=shape, file=sys.stderr) as bar:
                return execute(program, engine, budget, bar, new_shelf)
