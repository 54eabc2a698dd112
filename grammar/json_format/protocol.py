"""Defines the protocol JSON format, version 3, without sweeps. The docstrings become the schema's descriptions."""

from typing import Literal

from pydantic import Field

from tracelang.grammar.json_format import plan
from tracelang.grammar.json_format.plan import Count, Names, Objective, Part, Seed, Text


class Header(plan.Header):
    """Notes for people. They do not change `produced_by`."""

    protocol_version: Literal["3", 3] = "3"


class Data(plan.Role):
    """A role: its table, and where its prompt is in a row."""

    dataset: Text
    """The table, as `name` or `name#split`."""


class Do(Part):
    """Exactly one mechanism, with its operand: a read's name, a number, or null where it takes none."""

    swap: str | float | None = None
    add_scaled: str | float | None = None
    lerp: str | float | None = None
    gaussian: None = None
    clamp: None = None
    renormalize: None = None


class Write(plan.Target):
    """A change to the value at a site."""

    do: Do


class Steps(Part):
    """How long to train."""

    epochs: Count


class Batch(Part):
    """The number of rows in each update."""

    pairs: Count


class Every(Part):
    """The held-out rows are scored after every epoch."""

    epochs: Literal[1]


class Precision(Part):
    """Features and losses are always in fp32."""

    feature: Literal["fp32"] = "fp32"
    loss: Literal["fp32"] = "fp32"


class Evaluation(Part):
    """The held-out rows that `early_stop` watches."""

    split: Text
    """The table that every role uses, as `name` or `name#split`."""
    metrics: Names
    every: Every | None = None


class Train(Part):
    """Trains featurizers, before anything is scored."""

    objective: Objective
    """Pairs of a weight and a metric or `<gate>.mask`. The weighted sum of their means is minimized."""
    params: Names
    """The subspaces and gates to train."""
    optimizer: plan.Optimizer
    steps: Steps
    batch: Batch
    seed: Seed = 0
    early_stop: plan.EarlyStop | None = None
    precision: Literal["fp32"] | Precision | None = None
    eval: Evaluation | None = None


class Save(plan.Save):
    """A file of a metric, a read or a featurizer. `model`, `input` and `site` must agree with its declaration."""

    model: str | None = None
    input: str | None = None
    site: str | None = None


class Method(Part):
    """One experiment."""

    sites: dict[str, plan.Site]
    featurizers: dict[str, plan.Featurizer] = Field(default={})
    reads: dict[str, plan.Read]
    writes: dict[str, Write] = Field(default={})
    intervened_models: dict[str, plan.IntervenedModel] = Field(default={})
    metrics: dict[str, plan.Metric] = Field(default={})
    train: Train | None = None
    save: list[Save] = Field(default=[])


class Protocol(Part):
    """A Tracelang experiment in the protocol format, version 3."""

    schema_url: str | None = Field(default=None, alias="$schema")
    header: Header | None = None
    model: plan.Model
    data: dict[str, Data]
    method: Method
