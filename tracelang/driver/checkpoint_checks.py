"""Checks of a checkpoint that depend on what the whole document does with it."""

from collections.abc import Iterator, Sequence

from tracelang.compiler.inputs.checkpoints.files import GENERATION_CONFIG
from tracelang.compiler.inputs.checkpoints.hub import listed_files
from tracelang.driver.compiled import CompiledDocument
from tracelang.errors import Span, TracelangError, TracelangWarning, listing, warning
from tracelang.ir.nodes import Backward, Fit, Node, Op, Run, dependants, of_kind, walk
from tracelang.ops.head import Head

_FETCH = "Run `tracelang validate` on the document once while the hub can be reached."


def missing_files(compiled: CompiledDocument, model_span: Span) -> Iterator[TracelangWarning]:
    """Warns of checkpoint files that could not be fetched.

    If the commit's list of files is not cached either, it warns only of the files that most models have.
    """
    checkpoint = compiled.checkpoint
    lacking = checkpoint.not_fetched()
    if not lacking:
        return
    expected = listed_files(checkpoint.folder) or ("tokenizer.json", "tokenizer_config.json")
    if tokenizer_files := [name for name in lacking if name in expected and name != GENERATION_CONFIG]:
        message = f"The download cache lacks {listing(tokenizer_files)} of `{checkpoint.key}`, so tokens may differ."
        yield warning("incomplete_checkpoint", message, _FETCH, model_span, files=tokenizer_files)
    generating = [run for run in of_kind(compiled.nodes, Run) if run.generation is not None]
    if generating and GENERATION_CONFIG in lacking:
        message = (
            f"The download cache has no {GENERATION_CONFIG} for `{checkpoint.key}`. "
            "If the hub has one, generation may run past a stop token that it lists."
        )
        yield warning("incomplete_checkpoint", message, _FETCH, generating[0].span, files=[GENERATION_CONFIG])


def lost_gradient(compiled: CompiledDocument) -> TracelangError | None:
    """Returns a refusal if a gradient would have to pass through quantized layers with no backward pass."""
    quantization = compiled.ctx.model.quantization
    if quantization is None or quantization.differentiable:
        return None
    for node in of_kind(compiled.nodes, Backward, Fit):
        if isinstance(node, Backward) or (isinstance(node, Fit) and _trains_through_model(node, quantization.head)):
            error = quantization.refuse("This needs a gradient through layers that may have no backward pass")
            error.span = node.span
            return error
    return None


def _trains_through_model(fit: Fit, counts_head: bool) -> bool:
    """Tells whether a fit's gradient passes through the model. That of a probe on a finished run does not."""
    trained: Sequence[Node] = dependants(walk(fit.goals), fit.weights)
    return any(
        isinstance(each, Run) or (counts_head and isinstance(each, Op) and isinstance(each.op, Head))
        for each in trained
    )
