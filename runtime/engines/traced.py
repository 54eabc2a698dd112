"""An engine that stops a forward pass through nnsight's tracing. Import nnsight through `bridge` first."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tracelang.models.families import Family
from tracelang.ops.values import Refused, refuse
from tracelang.runtime.engines.sites import Decode, Hook, SiteEngine, edited_output


class TracedEngine(SiteEngine):
    """`root` is nnsight's envoy of the whole model."""

    def __init__(self, root: Any, family: Family, eager: bool, decode: Decode):
        self.root = root
        self.envoys = {envoy._module: envoy for envoy in root.modules()}
        self.operations: dict[Any, Any] = {}
        super().__init__(root._module, family, eager, decode)

    def call(self, module: Any, args: Sequence[Any], options: dict[str, Any], stops: list[Hook]) -> Any:
        counts, output = self.root.interleaver.counts, []
        places = {f"{self.envoys[stop.module].path}.input" for stop in stops}
        before = {place: counts.get(place, 0) for place in places}
        # The call itself is the trace's input, so that nnsight neither pads its arguments nor moves them.
        with self.envoys[self.embedding].trace(partial(module, *args, **options), fn=operator.call) as tracer:
            self.follow(stops)
            output.append(tracer.result)
        for place in places:  # a trace sees only a module's first call
            if counts[place] != before[place] + 1:
                raise _misfired(place.removesuffix(".input"), f"{counts[place] - before[place]} times")
        return output.pop()

    def _through(self, module: Any, hidden: Tensor) -> Tensor:
        """A write's value may need the head in the middle of a trace, which must not take that call for the model's."""
        interleaver = self.root.interleaver
        tracing, interleaver.interleaving = interleaver.interleaving, False
        try:
            return super()._through(module, hidden)
        finally:
            interleaver.interleaving = tracing

    def open_attention(self, stops: list[Hook]) -> None:
        """nnsight can open a module's source only before the module is entered."""
        for stop in stops:
            if stop.side == "attention" and stop.module not in self.operations:
                self.operations[stop.module] = _attention_call(self.envoys[stop.module])

    def follow(self, stops: list[Hook]) -> None:
        """Inside a trace: waits at each stop in turn."""
        self.open_attention(stops)
        for stop in stops:
            envoy = self.envoys[stop.module]
            try:
                if stop.side == "input":
                    envoy.input = stop.edit(envoy.input)
                elif stop.side == "output":
                    envoy.output = edited_output(stop, envoy.output)
                else:
                    args, options = self.operations[stop.module].inputs
                    self.operations[stop.module].skip(stop.edit(*args[1:], **options))
            except Exception as error:
                if type(error).__name__ != "OutOfOrderError":
                    raise
                raise _misfired(envoy.path, "out of order, or not at all,") from None


def _attention_call(envoy: Any) -> Any:
    """The first operation of this name binds the function, and the last calls it."""
    source = envoy.source
    names = [name for name in source.names if name.startswith("attention_interface_")]
    if not names:
        raise _misfired(f"{envoy.path}.attention_interface", "0 times")
    return getattr(source, names[-1])


def _misfired(path: str, how: str) -> Refused:
    message = f"`{path.partition('.')[2]}` ran {how} in one forward pass."
    return refuse("site_misfired", message, "Use the model as transformers defines it, with no wrapper.")
