"""The nnterp engine: nnterp's standardized model, read and written through nnsight's tracing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers import PreTrainedModel

from tracelang.ir.program import Program
from tracelang.models.families import FAMILIES, UNDECLARED
from tracelang.runtime.engines.bridge import standardized
from tracelang.runtime.engines.hooks import kernels_for, our_attention
from tracelang.runtime.engines.sites import Decode, borrowed
from tracelang.runtime.engines.traced import TracedEngine
from tracelang.runtime.engines.undeclared import UndeclaredEngine, unsupported


@contextmanager
def nnterp_engine(model: PreTrainedModel, program: Program, decode: Decode) -> Iterator[TracedEngine]:
    """Borrows a model for an engine, and restores it afterwards, even after an error."""
    spec, family = program.model, FAMILIES[program.model.family]
    with ExitStack() as stack:
        # A trace skips the attention function, but needs the whole mask that goes with ours.
        stack.enter_context(borrowed(model, None if family is UNDECLARED else our_attention()))
        if program.fuse:  # before nnsight wraps the model, since it keeps each module's `forward` as it finds it
            stack.enter_context(kernels_for(model))
        try:
            root = stack.enter_context(standardized(model))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise unsupported(model, "nnterp finds no blocks", "Use a language model that nnterp supports.") from error
        if family is not UNDECLARED:
            yield TracedEngine(root, family, spec.eager, decode)
            return
        if spec.eager:
            model.set_attn_implementation("eager")
        engine = UndeclaredEngine(root, decode)
        engine.verify(spec.layers, resumes=program.fuse)
        yield engine
