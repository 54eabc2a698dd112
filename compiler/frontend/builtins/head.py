"""Built-ins that apply the model's final norm and head to any hidden state."""

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import masked
from tracelang.compiler.frontend.base.values import Column, Picked, Place, Reading, RunValue, require
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.interventions import answers
from tracelang.compiler.frontend.interventions.reading import read
from tracelang.compiler.frontend.interventions.tensors import is_measured, with_features
from tracelang.compiler.positions.resolve_positions import selection_of
from tracelang.errors import name_rows, refusal, warning
from tracelang.ir.nodes import Read, Tensor
from tracelang.ir.program import OUT_OF_RANGE, Region
from tracelang.ir.shapes import row_count_mismatch
from tracelang.ir.types import Dim, TensorType, TokenPositions, row_dim
from tracelang.models.components import Site
from tracelang.ops.head import FinalNorm, FrozenNorm, Head, Unembedding


@builtin("The head")
def unembed(ctx: Context, x: object, *, frozen: object = None) -> Tensor:
    """The logits for a hidden state, after the final norm, the head and any soft cap.

    With `frozen=r`, only the linear part is applied, at the scale that the norm had in run `r` at the same position.
    The results for the terms of the residual stream then sum to the logits before any soft cap, apart from a constant
    that comes from the biases.
    """
    hidden = with_features(ctx, x, "What `unembed` takes")
    if hidden.type.dim("feature").labels != range(ctx.model.d_model):
        have = len(hidden.type.dim("feature"))
        message = f"`unembed` takes all {ctx.model.d_model} features of the stream, and this has {have}."
        raise refusal("shape_mismatch", message, "Read `block_output`, or for one head, `attention_result`.")
    if frozen is None:
        return ctx.op(Head("logits", ctx.model.vocab, None), ctx.op(FinalNorm(), hidden))
    _need_weights(ctx, "`unembed` with `frozen`")
    stream = _final_stream(ctx, hidden.type, require(frozen, RunValue, "`frozen`"))
    return ctx.op(Head("linear", ctx.model.vocab, None), ctx.op(FrozenNorm(), hidden, stream))


def _need_weights(ctx: Context, what: str) -> None:
    quantization = ctx.model.quantization
    if quantization and quantization.head and quantization.on_every_device:
        instead = "A config shows that its head is not quantized by listing `lm_head` among the modules left alone."
        raise quantization.refuse(f"{what} needs the head's weights", instead)


def _final_stream(ctx: Context, hidden: TensorType, run: RunValue) -> Tensor:
    """Reads the last block's output in this run, at the positions that the hidden state came from."""
    source, prompts, last = hidden.tokens, run.prompts, ctx.model.layers - 1
    if source is not None and source.pending is not None:
        return read(ctx, Reading(run, Place("block_output", Picked((last,), True), position=source.pending.position)))
    if source is None or source.prompts is None:
        remedy = "Unembed a read that still has its rows and positions, and reduce afterwards."
        raise refusal("bad_position", "`frozen` needs the position of `x`, and it has none.", remedy)
    if len(source.positions) not in (1, len(prompts.rows)):
        raise row_count_mismatch(len(source.positions), len(prompts.rows))
    single, states = "token" not in hidden.names, dict(run.missing)

    def locate() -> tuple[Region, TensorType]:
        rows = [source.positions.of_row(row) for row in range(len(prompts.rows))]
        bad = [
            r
            for r, tokens in enumerate(rows)
            if r not in states and tokens and (max(tokens) >= len(prompts.ids[r]) or (single and len(tokens) > 1))
        ]
        if bad:
            message = f"On {name_rows(bad)}, `x` is not at positions that the frozen run has."
            remedy = "Freeze the run that `x` was read from, and reduce tokens afterwards."
            raise refusal("bad_position", message, remedy, rows=bad)
        found = selection_of((states.get(row) or tokens or OUT_OF_RANGE for row, tokens in enumerate(rows)), single)
        tokens = () if single else (Dim("token", range(found.tokens.width)),)
        dims = (row_dim(prompts.rows), *tokens, Dim("feature", range(ctx.model.d_model)))
        result = TensorType(dims, prompts.rows, TokenPositions(found.tokens, prompts), missing=found.missing)
        site, widths = Site("block_output", last), (1, ctx.model.d_model)
        return Region(site, found.tokens, found.missing, None, None, None, result.names, widths), result

    region, result = ctx.memo(("frozen", source, single, prompts, run.missing), locate)
    return masked(ctx, ctx.graph.add(Read((run.node,), ctx.span, result, region)), run.included)


@builtin("The head")
def unembedding(ctx: Context, token: object) -> Tensor:
    """A token's row of the unembedding matrix. It is the token's direction after the final norm."""
    _need_weights(ctx, "`unembedding`")
    ids = answers.target_ids(ctx, token, None, "The token of `unembedding`")
    has_space = isinstance(token, str) and token.startswith(" ")
    gets_space = not (has_space or is_measured(token) or (isinstance(token, Column) and token.exact))
    if gets_space and any(False in prompts.spacings for prompts in ctx.notes.run_prompts.values()):
        message = "`unembedding` puts a space before its token, and a metric on this document's chat prompts does not."
        ctx.warn(warning("answer_boundary", message, "Wrap the token in `exact(…)`, with the space if you mean it."))
    return ctx.op(Unembedding(ctx.model.d_model), ids)
