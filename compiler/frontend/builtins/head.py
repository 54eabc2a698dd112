"""The model's final norm and head, applied to any hidden state."""

from typing import Any

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import masked
from tracelang.compiler.frontend.base.values import Picked, Place, Reading, RunValue, require
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.interventions import answers
from tracelang.compiler.frontend.interventions.positions import selection_of
from tracelang.compiler.frontend.interventions.reading import read
from tracelang.compiler.frontend.interventions.tensors import is_measured, with_features
from tracelang.errors import name_rows, refusal, warning
from tracelang.ir.nodes import Read, Tensor
from tracelang.ir.program import OUT_OF_RANGE, Region
from tracelang.ir.shapes import row_count_mismatch
from tracelang.ir.types import Dim, TensorType, TokenPositions, row_dim
from tracelang.models.components import Site
from tracelang.ops.head import FinalNorm, FrozenNorm, Head, Unembedding


@builtin("The head")
def unembed(ctx: Context, x: Any, *, frozen: Any = None) -> Tensor:
    """Logits from a hidden state: the final norm, the head and any soft cap.

    With `frozen=r`, only the linear part, at the scale that the norm had in run `r` at the same position.
    Contributions to the stream then sum to the logits before any soft cap, less the biases' constant.
    """
    hidden = with_features(ctx, x, "What `unembed` takes")
    if hidden.type.dim("feature").labels != range(ctx.model.d_model):
        have = len(hidden.type.dim("feature"))
        message = f"`unembed` takes all {ctx.model.d_model} features of the stream, and this has {have}."
        raise refusal("shape_mismatch", message, "Read `block_output`, or for one head, `attention_result`.")
    if frozen is None:
        normed = ctx.op(FinalNorm(), hidden)
    else:
        _need_weights(ctx, "`unembed` with `frozen`")
        stream = _final_stream(ctx, hidden.type, require(frozen, RunValue, "`frozen`"))
        normed = ctx.op(FrozenNorm(), hidden, stream)
    part = "logits" if frozen is None else "linear"
    return ctx.op(Head(part, ctx.model.vocab, None), normed)


def _need_weights(ctx: Context, what: str) -> None:
    quantization = ctx.model.quantization
    if quantization and quantization.head and quantization.on_every_device:
        instead = "A config shows that its head is not quantized by listing `lm_head` among the modules left alone."
        raise quantization.refuse(f"{what} needs the head's weights", instead)


def _final_stream(ctx: Context, hidden: TensorType, run: RunValue) -> Tensor:
    """The last block's output in this run, at the positions that the hidden state came from."""
    anchor, prompts = hidden.tokens, run.prompts
    if anchor is not None and anchor.pending is not None:
        return read(
            ctx,
            Reading(
                run, Place("block_output", Picked((ctx.model.layers - 1,), True), position=anchor.pending.position)
            ),
        )
    if anchor is None or anchor.prompts is None:
        remedy = "Unembed a read that still has its rows and positions, and reduce afterwards."
        raise refusal("bad_position", "`frozen` needs the position of `x`, and it has none.", remedy)
    if len(anchor.positions) not in (1, len(prompts.rows)):
        raise row_count_mismatch(len(anchor.positions), len(prompts.rows))
    single, states = "token" not in hidden.names, dict(run.missing)

    def place() -> tuple[Region, TensorType]:
        rows = [anchor.positions.of_row(row) for row in range(len(prompts.rows))]
        bad = [
            r
            for r, tokens in enumerate(rows)
            if r not in states and tokens and (max(tokens) >= len(prompts.ids[r]) or (single and len(tokens) > 1))
        ]
        if bad:
            message = f"On {name_rows(bad)}, `x` is not at positions that the frozen run has."
            raise refusal(
                "bad_position",
                message,
                "Freeze the run that `x` was read from, and reduce tokens afterwards.",
                rows=bad,
            )
        selection = selection_of((states.get(row) or tokens or OUT_OF_RANGE for row, tokens in enumerate(rows)), single)
        tokens = () if single else (Dim("token", range(selection.tokens.width)),)
        dims = (row_dim(prompts.rows), *tokens, Dim("feature", range(ctx.model.d_model)))
        result = TensorType(dims, prompts.rows, TokenPositions(selection.tokens, prompts), missing=selection.missing)
        return Region(
            Site("block_output", ctx.model.layers - 1),
            selection.tokens,
            selection.missing,
            None,
            None,
            None,
            result.names,
            (1, ctx.model.d_model),
        ), result

    region, result = ctx.memo(("frozen", anchor, single, prompts, run.missing), place)
    return masked(ctx, ctx.graph.add(Read((run.node,), ctx.span, result, region)), run.included)


@builtin("The head")
def unembedding(ctx: Context, token: Any) -> Tensor:
    """A token's row of the head's matrix: its direction after the final norm."""
    _need_weights(ctx, "`unembedding`")
    ids = answers.target_ids(ctx, token, None, "The token of `unembedding`")
    typed = not isinstance(token, str) or not token.startswith(" ")
    if (
        typed
        and not getattr(token, "exact", False)
        and not is_measured(token)
        and any(False in p.spacings for p in ctx.notes.run_prompts.values())
    ):
        message = "`unembedding` puts a space before its token, and a metric on this document's chat prompts does not."
        ctx.warn(warning("answer_boundary", message, "Wrap the token in `exact(…)`, with the space if you mean it."))
    return ctx.op(Unembedding(ctx.model.d_model), ids)
