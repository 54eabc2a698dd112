"""The plan-shaped JSON format, at one sweep point. The docstrings are the schema's descriptions."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from tracelang.grammar.json_format.parser import FieldPath

Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Indices = Annotated[list[int], Field(min_length=1)]
Names = Annotated[list[str], Field(min_length=1)]
Objective = Annotated[list[tuple[float, str]], Field(min_length=1)]
MechanismName = Literal["swap", "add_scaled", "lerp", "gaussian", "clamp", "renormalize"]

_NOWHERE: tuple[FieldPath, dict[str, FieldPath]] = ((), {})
_SCALARS = frozenset({str, int, float, bool, type(None), tuple})


class Part(BaseModel):
    """An object of a document, which knows where it and its fields were written."""

    model_config = ConfigDict(extra="forbid", defer_build=True)
    __slots__ = ("_written",)  # pydantic's private attributes are too slow to read at every sweep point

    def path(self, *steps: str | int) -> FieldPath:
        own, moved = getattr(self, "_written", _NOWHERE)
        if moved and steps and steps[0] in moved:
            own, steps = moved[str(steps[0])], steps[1:]
        return own + steps

    def written_at(self, path: FieldPath, /, **moved: FieldPath) -> Self:
        object.__setattr__(self, "_written", (path, moved))
        return self

    def with_fields(self, changed: dict[str, Any]) -> Self:
        """A copy, written at the same place. `model_copy` takes five times as long, at each point of a sweep."""
        copy, assign = object.__new__(type(self)), object.__setattr__
        assign(copy, "__dict__", self.__dict__ | changed)
        assign(copy, "__pydantic_fields_set__", self.__pydantic_fields_set__)
        assign(copy, "__pydantic_extra__", None)
        assign(copy, "__pydantic_private__", None)
        assign(copy, "_written", getattr(self, "_written", _NOWHERE))
        return copy


def record_paths(value: Any, path: FieldPath = ()) -> None:
    if type(value) not in (dict, list):
        value = vars(value.written_at(path))
    for step, child in value.items() if isinstance(value, dict) else enumerate(value):
        if type(child) not in _SCALARS:
            record_paths(child, (*path, step))


class Header(Part):
    """Notes for people. They do not change `produced_by`."""

    description: str | None = None


class Model(Part):
    """The checkpoint."""

    key: Text
    """A hub key, or a local folder."""
    revision: Text = "main"
    """A branch, tag or commit."""
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """What the weights are loaded as. Metrics are always in fp32."""
    attn_implementation: Literal["eager", "sdpa"] | None = None
    """Left out, whatever the sites need."""
    bos: bool | None = None
    """True for exactly one BOS token, false for none. Left out, whatever the tokenizer does."""


class Role(Part):
    """One prompt of each row."""

    field: Text
    """Its path in a row, such as `counterfactual_inputs[0]`."""


class Site(Part):
    """A component of the model, and which part of it."""

    component: str
    """One of those that `tracelang vocab` lists."""
    layers: int | Indices | None = None
    """A layer, or a band of them. Negative ones count from the end."""
    heads: int | Indices | None = None
    """Left out, every head."""
    units: int | Indices | None = None
    """Indices along the component's width. Left out, all of them."""


class Featurizer(Part):
    """A map from an activation to features. One name is used at one site."""

    kind: Literal["subspace", "pca", "gate", "sae", "linear"]
    k: Count | None = None
    """How many features. With `file_path`, it is checked against the file."""
    parametrization: Literal["cayley"] | None = None
    """How a subspace is kept orthonormal."""
    seed: Seed | None = None
    """Where a subspace starts. Left out, the seed of the step that fits it, or 0."""
    file_path: Text | None = None
    """Its weights, relative to the document. Required for `pca`, `sae` and `linear`."""


class Anchor(Part):
    """The stretch of a row that a position counts in."""

    variable: Text | None = None
    """The tokens that overlap this variable's value."""
    segment: Annotated[str, Field(pattern=r"^((system|user|assistant)(\[-?[0-9]{1,9}\])?|eos)$")] | None = None
    """A chat turn (`system`, `user`, `assistant`; `user[1]` is the second), or `eos`, where generation stopped."""


class Where(Part):
    """A position: exactly one of `index`, `span`, `last` and `all`."""

    index: int | None = None
    """One token. -1 is the last."""
    span: tuple[int, int] | None = None
    """The tokens from the first number up to, and not including, the second."""
    last: Count | None = None
    """This many tokens, at the end."""
    all: bool = False
    """Every token."""
    scope: Anchor | None = None
    frame: Literal["prompt", "generated"] = "prompt"
    """In `generated`, index k is the position whose logits give the k-th new token."""


class Read(Part):
    """The value at a site, in one model on one role's prompts."""

    site: str
    pos: int | Where
    input: str
    """A role."""
    model: str = "original"
    """One of `models`, or `original`, which has no writes."""
    featurizer: str = "identity"
    view: Literal["raw", "logits"] = "raw"
    """`logits` sends the residual stream through the final norm and the head."""


class Reference(Part):
    """An output of an earlier step."""

    ref: str


class Params(Part):
    """A mechanism's numbers."""

    scale: float | None = None
    """For `add_scaled` and `gaussian`. Left out, 1."""
    t: float | None = None
    """For `lerp`: the operand's share."""
    seed: Seed | None = None
    """For `gaussian`."""
    lo: float | None = None
    """For `clamp`."""
    hi: float | None = None
    """For `clamp`."""


class Target(Part):
    site: str
    pos: int | Where
    featurizer: str = "identity"
    features: Annotated[list[Seed], Field(min_length=1)] | None = None
    """The features to change. Left out, all of them."""
    params: Params | None = None


class Write(Target):
    """A change to the value at a site."""

    mechanism: MechanismName
    operand: str | float | Reference | None = None
    """A read's name, an earlier output, or a number."""


class IntervenedModel(Part):
    """The model on one role's prompts, with some writes."""

    input: str
    """A role."""
    writes: list[str] = Field(default=[])
    """Those at one site apply in this order."""


class Scored(Part):
    of: str
    """A read of logits, one position wide."""
    token_form: Literal["space_prefixed", "exact"] = "space_prefixed"
    """Whether an answer is scored as a word after a space, or as typed."""


class Match(Scored):
    """1 where the likeliest token is the one in the column `expected`, else 0."""

    kind: Literal["match"]
    expected: Text


class LogitDiff(Scored):
    """The logit of the token in column `a`, less that of the one in column `b`."""

    kind: Literal["logit_diff"]
    a: Text
    b: Text


class CrossEntropy(Scored):
    """Minus the log-probability of the token in the column `target`."""

    kind: Literal["cross_entropy"]
    target: Text


class TokenLogit(Scored):
    """The logit of the token in the column `token`."""

    kind: Literal["token_logit"]
    token: Text


class TokenProb(Scored):
    """The probability of the token in the column `token`."""

    kind: Literal["token_prob"]
    token: Text


Metric = Annotated[Match | LogitDiff | CrossEntropy | TokenLogit | TokenProb, Field(discriminator="kind")]


class Intervention(Part):
    """An experiment, apart from the rows that it runs on."""

    reads: dict[str, Read] = Field(default={})
    writes: dict[str, Write] = Field(default={})
    models: dict[str, IntervenedModel] = Field(default={})
    metrics: dict[str, Metric] = Field(default={})
    decode: Seed = 0
    """How many tokens to generate, greedily. Their ids are `<model>.generated`."""


class Save(Part):
    """A file to write."""

    value: str
    """Something that this step produces."""
    file_path: Text
    """Relative to `--out`. The extension chooses the format."""


class Output(Part):
    """A read that is kept, to be saved or used by later steps."""

    read: str
    reduce: Literal["none", "mean", "pca"] = "none"
    k: Count | None = None
    """For `pca`: how many directions."""


class Observe(Part):
    """Runs an intervention on some rows."""

    kind: Literal["observe"]
    intervention: str | None = None
    """May be left out when there is only one."""
    rows: dict[str, Text]
    """A table's ref for every role."""
    outputs: dict[str, str | Output] = Field(default={})
    saves: list[Save] = Field(default=[])


class Optimizer(Part):
    """How weights are updated."""

    name: Literal["adamw"] = "adamw"
    lr: Positive
    weight_decay: Annotated[float, Field(ge=0)] = 0.0


class EarlyStop(Part):
    """Keeps the epoch at which a metric was best on the `eval` rows."""

    metric: str
    mode: Literal["min", "max"] | None = None
    """Left out, `min` for `cross_entropy` and `max` for the rest."""
    patience: Count | None = None
    """How many epochs may pass without a better one. Left out, every epoch runs."""


class Evaluation(Part):
    """Held-out rows, and what to save of the trained result on them."""

    rows: dict[str, Text]
    saves: list[Save] = Field(default=[])


class Anneal(Part):
    """A gate's temperature, which moves geometrically."""

    start: Positive
    end: Positive


class Fit(Part):
    """Trains featurizers. Later steps use the trained ones."""

    kind: Literal["fit"]
    intervention: str | None = None
    """May be left out when there is only one."""
    rows: dict[str, Text]
    """A table's ref for every role."""
    params: Names
    """The subspaces and gates to train."""
    objective: Objective
    """Pairs of a weight and a metric or `<gate>.mask`. The weighted sum of their means is minimized."""
    epochs: Count
    pairs: Count
    """Rows in each update."""
    seed: Seed = 0
    optimizer: Optimizer
    early_stop: EarlyStop | None = None
    eval: Evaluation | None = None
    anneal: dict[str, Anneal] = Field(default={})
    """By gate."""
    saves: list[Save] = Field(default=[])
    """Of `train/loss` and `train/eval`, by epoch."""


class Weights(Part):
    """Makes featurizers available to save, as they are at this step."""

    kind: Literal["weights"]
    names: Names
    saves: list[Save] = Field(default=[])


Step = Annotated[Observe | Fit | Weights, Field(discriminator="kind")]


class Plan(Part):
    """A Tracelang experiment in the plan-shaped format."""

    schema_url: str | None = Field(default=None, alias="$schema")
    header: Header | None = None
    model: Model
    roles: dict[str, Role]
    sites: dict[str, Site] = Field(default={})
    featurizers: dict[str, Featurizer] = Field(default={})
    interventions: dict[str, Intervention]
    steps: Annotated[dict[str, Step], Field(min_length=1)]
    """They run in this order."""
