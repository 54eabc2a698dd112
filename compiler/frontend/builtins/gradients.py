"""`grad`."""

from dataclasses import replace
from typing import Any

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import masked, stack
from tracelang.compiler.frontend.base.values import Place, Reading, RunValue, wrong_type
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.interventions import places, reading
from tracelang.compiler.frontend.interventions.derivatives import mixes_rows, reached_by_gradient
from tracelang.compiler.frontend.interventions.runs import finish_run, for_each_row, repeated_region
from tracelang.compiler.frontend.interventions.tensors import as_numbers
from tracelang.errors import refusal
from tracelang.ir.nodes import Backward, Fit, Gradient, Node, Read, Run, Tensor, walk
from tracelang.ir.shapes import row_count_mismatch
from tracelang.ir.types import Dim
from tracelang.models.components import SITES


@builtin("Gradients")
def grad(ctx: Context, metric: Any, place: Any) -> Tensor:
    """The derivative of each row's metric at a place of a run, such as `r.attention_z[3]`, after any write there."""
    value = as_numbers(ctx, metric, "The metric of `grad`")
    if (
        not isinstance(place, Reading)
        or not isinstance(place.source, RunValue)
        or SITES[place.place.component].role == "ids"
    ):
        raise wrong_type("Where `grad` is taken", "an activation of a run, such as `r.block_output[3]`", place)
    read, layers, rows = place.source, place.place.layers, value.type.rows
    run = read
    if read.prompts.rows.broadcasts and rows is not None and not rows.broadcasts:  # each row has a gradient of its own
        run = finish_run(ctx, for_each_row(ctx, read, rows), ())
    at_head = SITES[place.place.component].role == "head"
    backward = ctx.memo(("backward", value, run.node, at_head), lambda: _backward(ctx, value, read.node, run, at_head))
    parts = [_at(ctx, backward, run, each) for each in places.single_layers(place.place)]
    result = parts[0] if layers is None or layers.single else stack(ctx, parts, Dim("layer", layers.indices))
    return masked(ctx, result, value if value.type.missing or value.type.filters else None)


def _at(ctx: Context, backward: Backward, run: RunValue, place: Place) -> Tensor:
    raw = place._replace(featurizer=None)
    region, result = places.locate(ctx, raw, run.prompts, run.missing)
    gradient = ctx.graph.add(Gradient((backward,), ctx.span, result, region))
    if place.featurizer is None:
        return gradient
    reading.read(ctx, Reading(run, place))  # for its checks
    return place.featurizer.at_layer(ctx, place.layers).pull_back(ctx, reading.read(ctx, Reading(run, raw)), gradient)


def _backward(ctx: Context, metric: Tensor, original: Run, run: RunValue, at_head: bool) -> Backward:
    """The metric again, on a copy of the run that is its own, so that no other use of the run can share or cut it."""
    if run.node.generation is not None:
        raise refusal("no_gradient", "No gradient passes through generation.", "Force the text with `answer=`.")
    traced = ctx.graph.add(replace(run.node, traced=(metric, at_head)))
    ctx.notes.run_prompts.setdefault(traced, run.prompts)
    ctx.notes.run_names.setdefault(traced, f"{ctx.notes.run_names.get(run.node, 'a run')}, for its gradient")
    copies: dict[Node, Node] = {original: traced}
    for node in walk([metric], lambda each: () if isinstance(each, Run | Backward | Fit) else each.inputs):
        if not isinstance(node, Run | Backward | Fit) and any(each in copies for each in node.inputs):
            if mixes_rows(node):
                remedy = "Differentiate each row's metric, and take the mean of the gradients afterwards."
                raise refusal(
                    "batch_dependent", "`grad` needs a metric of each row alone, and this one mixes rows.", remedy
                )
            copy = replace(node, inputs=tuple(copies.get(each, each) for each in node.inputs))
            if isinstance(copy, Read) and len(original.ids) < len(traced.ids):
                copy = replace(copy, region=repeated_region(copy.region, len(traced.ids)))
            copies[node] = ctx.graph.add(copy)
    if metric.type.names != ("row",) or metric.type.rows is None or metric.type.live:
        has = ", ".join(f'"{name}"' for name in metric.type.names) or "none"
        raise refusal(
            "shape_mismatch",
            f"`grad` needs one number for each row. The metric's dimensions are: {has}.",
            "Reduce the others.",
        )
    if len(metric.type.rows) != len(run.prompts.rows):
        raise row_count_mismatch(len(metric.type.rows), len(run.prompts.rows))
    if metric not in copies or traced not in reached_by_gradient(copies[metric], ctx.model.layers):
        remedy = "Use a smooth metric of that same run, such as `logit_diff`; `match`, `rank` and comparisons are flat."
        raise refusal("no_gradient", "No gradient reaches this run from the metric.", remedy)
    return ctx.graph.add(Backward((copies[metric], traced), ctx.span))
