"""Unembeds only the tokens that are read, and only the vocabulary columns that a metric needs.

Sound because the head treats each token, and each column, alone. A run that writes to the head's own
output keeps its head. Single columns are taken from the head's weights, so a quantized head is always applied whole.
"""

from dataclasses import replace
from functools import lru_cache

from tracelang.ir.nodes import Graph, Node, Op, Read, Roots, Tensor
from tracelang.ir.program import Region
from tracelang.ir.types import Dim, TensorType
from tracelang.models.components import NO_LAYER, SITES, Site
from tracelang.models.facts import ModelFacts

_HEAD = [name for name, component in SITES.items() if component.role == "head"]
# Logits of more cells than this are made inside the metric, a few tokens at a time, and never held whole.
_MOST_HELD = 1 << 24


def narrow_head(graph: Graph, roots: Roots, model: ModelFacts) -> Roots:
    def on_read(read: Read, _: Node) -> Node:
        return _head_of_stream(graph, read, model) if read.region.site.component in _HEAD else read

    def on_op(op: Op, _: Node) -> Node:
        if op.name == "metric":
            return _narrow_metric(op, model)
        if (
            op.name in ("pick_tokens", "mask")
            and _whole_head(head := op.operands[0])
            and "feature" not in op.operands[1].type.names
        ):
            stream = _stream_type(op.type, model.d_model)
            picked = graph.add(replace(op, inputs=(head.inputs[0], op.inputs[1]), type=stream))
            return replace(head, inputs=(picked,), type=op.type)
        return op

    return graph.rewrite(roots, {Read: on_read, Op: on_op})


def _head_of_stream(graph: Graph, read: Read, model: ModelFacts) -> Node:
    run, region = read.run, read.region
    probed = run.traced is not None and run.traced[1]
    if probed or "feature" not in region.dims or any(write.region.site.component in _HEAD for write in run.writes):
        return read
    if region.units is not None and not _has_columns(model):
        return read
    stream = graph.add(Read((run,), read.span, _stream_type(read.type, model.d_model), _normed(region, model.d_model)))
    return Op((stream,), read.span, read.type, "head", (region.site.component, region.units))


@lru_cache(maxsize=1024)
def _normed(logits: Region, d_model: int) -> Region:
    return logits._replace(site=Site("ln_final", NO_LAYER), units=None, widths=(1, d_model))


@lru_cache(maxsize=1024)
def _stream_type(logits: TensorType, d_model: int) -> TensorType:
    return replace(
        logits, dims=tuple(Dim("feature", range(d_model)) if d.name == "feature" else d for d in logits.dims)
    )


def _has_columns(model: ModelFacts) -> bool:
    return model.quantization is None or not model.quantization.head


def _narrow_metric(metric: Op, model: ModelFacts) -> Op:
    logits = metric.operands[0]
    if metric.options[0] == "token_logit" and _has_columns(model) and (head := _whole_head(logits)):
        return Op((*logits.inputs, *metric.inputs[1:]), metric.span, metric.type, "head_column", (head,))
    parts = [_whole_head(each) for each in metric.operands]
    if any(part and each.type.size > _MOST_HELD for each, part in zip(metric.operands, parts)):
        hidden = tuple(each.inputs[0] if part else each for each, part in zip(metric.operands, parts))
        return replace(metric, inputs=hidden, name="head_metric", options=(*metric.options, tuple(parts)))
    return metric


def _whole_head(node: Tensor) -> str | None:
    return node.options[0] if isinstance(node, Op) and node.name == "head" and node.options[1] is None else None
