"""A write's mechanism, as the value that it assigns."""

from typing import Any

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Picked, Place, Reading, RunValue, This
from tracelang.compiler.frontend.builtins import mechanisms, operators
from tracelang.compiler.frontend.features.featurizers import Keep, head_dim, width_of
from tracelang.compiler.frontend.interventions import indexing, places, reading, runs
from tracelang.compiler.json_frontend.declarations import Declarations
from tracelang.errors import refusal
from tracelang.grammar.json_format import plan as j
from tracelang.ir.nodes import Tensor


def assignments(
    declared: Declarations, run: RunValue, write: j.Write, place: Place, operand: Tensor | float | None
) -> list[runs.Assignment]:
    """One for each layer of the write's site."""
    ctx, problems, this = declared.ctx, declared.problems, This(run.prompts, 1)
    with problems.at(ctx, write.path("site")):
        targets = runs.targets(ctx, place)  # refuses a read-only site
    if write.features is not None:
        with problems.at(ctx, write.path("features")):
            place, operand = _narrowed(ctx, this, place, operand, tuple(write.features))
            targets = runs.targets(ctx, place)
    with problems.at(ctx, write.path(), of_key=True) as span:
        return [
            runs.assign(ctx, this, target, _new_value(ctx, this, target[0], write, operand), span) for target in targets
        ]


def _new_value(ctx: Context, this: This, place: Place, write: j.Write, operand: Tensor | float | None) -> Any:
    if write.mechanism == "swap":
        return operand
    current, params = reading.current(ctx, this, place), write.params or j.Params()
    scale = 1.0 if params.scale is None else params.scale
    match write.mechanism:
        case "add_scaled":
            return operators.apply_binary(ctx, "+", current, operators.apply_binary(ctx, "*", scale, operand))
        case "lerp":
            return mechanisms.lerp(ctx, current, operand, params.t)
        case "gaussian":
            return mechanisms.gaussian(ctx, current, seed=params.seed, scale=scale)
        case "clamp":
            return mechanisms.clamp(ctx, current, params.lo, params.hi)
        case "renormalize":
            return mechanisms.renormalize(ctx, current, Reading(this, place))


def _narrowed(
    ctx: Context, this: This, place: Place, operand: Tensor | float | None, features: tuple[int, ...]
) -> tuple[Place, Tensor | float | None]:
    """The place and the operand at just these features, which count from 0 in what the write would otherwise see."""
    whole = reading.current(ctx, this, places.single_layers(place)[0])
    if "feature" not in whole.type.names or head_dim(whole.type) is not None:
        remedy = "Use the site's `heads` or `units`, or a featurizer that joins the heads, such as a `subspace`."
        raise refusal("bad_address", "This site's value is not one vector of features.", remedy)
    width = width_of(whole)
    if max(features) >= width or len(set(features)) < len(features):
        remedy = f"Name each once, from 0 to {width - 1}."
        raise refusal("bad_address", f"These are not distinct features among the {width} here.", remedy)
    if isinstance(operand, Tensor) and "feature" in operand.type.names and width_of(operand) == width:
        operand = indexing.take(ctx, operand, "feature", Picked(features, False))
    labels = tuple(whole.type.dim("feature").labels[at] for at in features)
    part = Keep(labels) if place.featurizer is None else operators.some_features(place.featurizer, labels)
    return place._replace(featurizer=part), operand
