"""Turns `--engine` into something that executes programs."""

import sys
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Protocol

from tqdm import tqdm

from tracelang.compiler.checked import Checked
from tracelang.compiler.program import Program
from tracelang.errors import Diagnostic, refusal, warning
from tracelang.runtime.core.interpreter import Outcome, execute
from tracelang.runtime.core.schedule import planned_work
from tracelang.runtime.core.values import Refused, Value
from tracelang.runtime.engines.hooks import hooks_engine
from tracelang.runtime.engines.loading import DTYPES, budget_for, load_model, resolve_device_map
from tracelang.runtime.engines.nnterp import nnterp_engine


@dataclass(frozen=True)
class RunOptions:
    engine: str = "hooks"
    device_map: str | None = None
    batch_size: int | None = None
    timeout: float | None = None


class Executor(Protocol):
    remote: bool
    # A remote one knows these once it has executed.
    served_dtype: str
    versions: dict[str, str]  # of what only this engine uses
    warnings: list[Diagnostic]

    def execute(self, program: Program) -> Outcome:
        """The document's whole program, or a part of it. It may be called many times."""


def open_executor(checked: Checked, options: RunOptions, model: Any = None) -> Executor:
    """A `model` that is already loaded is borrowed for each program, and handed back unchanged."""
    if options.engine not in ("hooks", "nnterp", "ndif"):
        raise refusal("bad_value", f"There is no engine `{options.engine}`.", "Use hooks, nnterp or ndif.")
    if options.engine != "nnterp" and not checked.ctx.model.declared:
        raise refusal("unsupported_model", "This model's family is not declared.", "Use `--engine nnterp`.")
    if options.engine == "ndif":
        if model is not None:
            message = "The ndif engine runs the server's model, not one that is loaded here."
            raise refusal("unsupported", message, "Leave the model out, or use the hooks engine.")
        return _Remote(checked, options)
    if model is None:
        device_map = resolve_device_map(options.device_map)
        checked.checkpoint.fetch_weights()
        model = load_model(checked.checkpoint.folder, checked.checkpoint.key, checked.ctx.options.dtype, device_map)
    return _Local(checked, options, model)


class _Local:
    remote = False

    def __init__(self, checked: Checked, options: RunOptions, model: Any):
        self.model, self.decode, self.batch_size = model, checked.ctx.tokenizer.decode, options.batch_size
        self.served_dtype, self.traced = str(model.dtype), options.engine == "nnterp"
        self.versions = {name: metadata.version(name) for name in ("nnsight", "nnterp") if self.traced}
        self.warnings: list[Diagnostic] = []

    def execute(self, program: Program) -> Outcome:
        model, decode = self.model, self.decode
        lent = nnterp_engine(model, program, decode) if self.traced else hooks_engine(model, program.model, decode)
        try:
            with lent as engine:
                budget = budget_for(engine.device, self.batch_size)
                total = planned_work(program, budget)["block_tokens"] if sys.stderr.isatty() else None
                shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
                with tqdm(total=total, disable=not total, leave=False, bar_format=shape, file=sys.stderr) as bar:
                    return execute(program, engine, budget, bar)
        except Refused as refused:  # by an engine that tried the model first
            return Outcome([], [], {}, refused.args[0])


class _Remote:
    """Each program is one job. No weights are loaded here."""

    remote = True

    def __init__(self, checked: Checked, options: RunOptions):
        self.checkpoint, self.options = checked.checkpoint, options
        self.served_dtype = ""
        self.versions: dict[str, str] = {}
        self.warnings: list[Diagnostic] = []

    def execute(self, program: Program) -> Outcome:
        from tracelang.runtime.engines.ndif import Job
        from tracelang.runtime.engines.shipping import request_body

        spec, body = program.model, request_body(program, self.options.batch_size)
        # A local folder can be named only to a server that sees the same disk.
        key = spec.key if self.checkpoint.commit else str(self.checkpoint.folder.resolve())
        shape = "ndif {elapsed} {desc}"
        with tqdm(disable=not sys.stderr.isatty(), leave=False, bar_format=shape, file=sys.stderr) as line:
            reply = Job(key, spec.revision, self.options.timeout, line.set_description_str).run(body)
        self.served_dtype = reply["dtype"]
        self.versions = {f"server {name}": version for name, version in reply["versions"].items()}
        self.warnings = self._differences(spec.dtype, reply["commit"])
        outcome = Outcome(*reply["outcome"])
        return outcome._replace(results=[Value(*each) for each in outcome.results])

    def _differences(self, dtype: str, commit: str | None) -> list[Diagnostic]:
        found = []
        if self.served_dtype != str(DTYPES[dtype]):
            served = next((name for name, each in DTYPES.items() if str(each) == self.served_dtype), self.served_dtype)
            message = f"The server computed in {served}, and the document asks for {dtype}."
            found.append(warning("served_differently", message, f'Write `dtype="{served}"`, or use `--engine hooks`.'))
        if commit and self.checkpoint.commit not in (None, commit):
            message = f"The server's model is at commit {commit}, and the results name {self.checkpoint.commit}."
            found.append(warning("served_differently", message, "Check that both have the same weights and tokenizer."))
        return [each.diagnostic for each in found]
