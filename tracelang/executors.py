"""Turns `--engine` into something that executes programs."""

import sys
from dataclasses import dataclass
from typing import Any, Protocol

from tqdm import tqdm

from tracelang.compiler.checked import Checked
from tracelang.compiler.program import Program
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


class Executor(Protocol):
    remote: bool
    served_dtype: str  # a remote one knows it once it has executed

    def execute(self, program: Program) -> Outcome:
        """The document's whole program, or a part of it. It may be called many times."""


def open_executor(checked: Checked, options: RunOptions, model: Any = None) -> Executor:
    """A `model` that is already loaded is borrowed for each program, and handed back unchanged."""
    if model is None:
        device_map = resolve_device_map(options.device_map)
        checked.checkpoint.fetch_weights()
        model = load_model(checked.checkpoint.folder, checked.checkpoint.key, checked.ctx.options.dtype, device_map)
    return _Local(checked, options, model)


class _Local:
    remote = False

    def __init__(self, checked: Checked, options: RunOptions, model: Any):
        self.model, self.decode, self.batch_size = model, checked.ctx.tokenizer.decode, options.batch_size
        self.served_dtype = str(model.dtype)

    def execute(self, program: Program) -> Outcome:
        with hooks_engine(self.model, program.model, self.decode) as engine:
            budget = budget_for(engine.device, self.batch_size)
            total = planned_work(program, budget)["block_tokens"] if sys.stderr.isatty() else None
            shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
            with tqdm(total=total, disable=not total, leave=False, bar_format=shape, file=sys.stderr) as bar:
                return execute(program, engine, budget, bar)
