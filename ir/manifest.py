"""What a document declares about its results: the files to write and the claims to check."""

from collections.abc import Mapping
from typing import NamedTuple

from tracelang.ir.locating import Decode
from tracelang.ir.model import Model
from tracelang.ir.program import Label, PerRow, SourceSpan
from tracelang.models.components import StoredWeight

TABLE_FORMATS = (".json", ".jsonl", ".csv", ".parquet")
PLOT_FORMATS = (".png", ".svg", ".pdf")
PAGE_FORMAT = ".html"
MOST_PANELS = 64
PLOTS = ("circuit", "scatter", "histogram")
TENSOR_FORMAT = ".safetensors"
CONTROL_FORMAT = ".gguf"
DIRECTION = "direction"  # llama.cpp adds a control vector's tensor `direction.N` to the output of block N
STAMP_PREFIX = "value."  # a safetensors header describes the tensor `x` under the key `value.x`
STATE_SUFFIX = ".state"  # the tensor `x.state` holds the state of each element of `x`

# The fields of a table, after the columns for axes and dimensions.
FIELDS = (
    "example_id",
    "metric",
    "value",
    "eligible",
    "positions",
    "reason",
    "tokens",
    "n",
    "excluded",
    "unit",
    "estimand_version",
    "produced_by",
)


class Positions(NamedTuple):
    """The token positions that a value was read at. In `rows` and `ids`, a single entry serves every row."""

    rows: PerRow
    ids: PerRow | None  # all of each row's token ids, if they are known
    ticks: tuple[int, ...]  # the first row's ids at its positions
    pending: tuple[int, int] | None = None  # under generation: the outputs that hold the positions, and the new ids
    decode: Decode | None = None  # that of the model whose tokens they are
    prompt_lengths: tuple[int, ...] = ()  # once `ids` has the generated tokens too

    def of_row(self, row: int | None) -> tuple[int, ...]:
        return self.rows[row if row is not None and len(self.rows) > 1 else 0]

    def ids_of_row(self, row: int | None) -> tuple[int, ...] | None:
        return None if self.ids is None else self.ids[row if row is not None and len(self.ids) > 1 else 0]


class Layout(NamedTuple):
    """The dimensions, labels and unit of one saved tensor."""

    dims: tuple[str, ...]
    labels: tuple[range | tuple[Label, ...], ...]
    example_ids: tuple[str, ...]
    serves_every_row: bool
    tokens: Positions | None
    keys: Positions | None
    kind: str  # "number", "bool", "integer", "text" or "label"
    categories: tuple[Label, ...]
    unit: str | None
    estimand: str | None
    rows_digest: str | None = None  # of the contents of the table's rows
    decode: Decode | None = None  # for the tokens that `top_tokens` found, if the document has several models

    @property
    def is_categorical(self) -> bool:
        """Whether the tensor holds indices into `categories`, and not the values themselves."""
        return self.kind in ("label", "text")

    def positions_along(self, dim: str) -> Positions | None:
        return self.tokens if dim == "token" else self.keys if dim == "key" else None


class SweepAxis(NamedTuple):
    """One axis of a sweep."""

    variables: tuple[str, ...]
    items: tuple[tuple[Label, ...], ...]  # each item has a label for each variable
    ticks: tuple[str, ...] | None  # for a sweep over `indices`, the token at each item


class Point(NamedTuple):
    at: tuple[int, ...]  # an index into each axis
    output: int  # an index into the program's outputs
    layout: Layout


class Series(NamedTuple):
    """A named value, at each point of its axes."""

    name: str
    axes: tuple[SweepAxis, ...]
    points: tuple[Point, ...]
    span: SourceSpan
    gaps: frozenset[tuple[int, ...]] = frozenset()  # where an axis that depends on another has no point


class Bundle(NamedTuple):
    """A saved featurizer: its header, and the output that holds each of its tensors."""

    header: dict[str, str]
    tensors: dict[str, int]
    name: str


class SavedModel(NamedTuple):
    """A checkpoint to write: a model, and the output that holds each of its edited weights."""

    model: Model
    weights: dict[StoredWeight, int]


class SavedGraphs(NamedTuple):
    """An attribution graph for each row, and the output that holds them."""

    name: str
    output: int
    example_ids: tuple[str, ...]
    ids: PerRow
    model: Model
    kept_share: float | None
    for_neuronpedia: bool


class ControlVector(NamedTuple):
    """The vectors of a series that llama.cpp is to add to the stream."""

    model_hint: str
    directions: dict[int, tuple[int, int]]  # by N: an output, and an index along its "layer" if it has that dimension


class SavedTable(NamedTuple):
    """A table's own rows, and the output that is ineligible at those which a `where` left out."""

    name: str
    records: tuple[Mapping[str, object], ...]
    output: int


class Interval(NamedTuple):
    """The names of three series of a file: a value, and the two ends of its interval."""

    value: str
    low: str
    high: str
    level: float


class Appearance(NamedTuple):
    """What a save asks of its figure."""

    xlabel: str | None = None
    ylabel: str | None = None
    width: float | None = None  # in inches


class Style(NamedTuple):
    """Asks for a file as the authors of a JSON format write it."""

    format: str
    kind: str  # the aggregation, or the kind of value
    unit: str | None = None
    is_generated: bool = False
    has_tokens: bool = False  # its indices are token ids
    ids: tuple[int, ...] = ()  # of the tokens that the document lists
    entries: str | None = None  # for a file of tensors: the JSON that lists them with their coordinates


class SavedFile(NamedTuple):
    path: str
    series: tuple[Series, ...]
    title: str | None
    eligible_only: bool
    context: int
    span: SourceSpan
    bundle: Bundle | None = None  # a file that holds a featurizer has no series
    positions: bool = True  # whether a table has `positions` and `tokens`
    checkpoint: SavedModel | None = None  # then `path` is a folder, and there are no series
    models: tuple[Model, ...] = ()  # those that its values come from, if the document has several
    plot: str | None = None  # the figure that was asked for by name
    mib: dict[str, int] | None = None  # if it is one of MIB's files: its `cfg`
    graphs: SavedGraphs | None = None  # then there are no series
    control: ControlVector | None = None
    style: Style | None = None
    table: SavedTable | None = None  # then there are no series
    intervals: tuple[Interval, ...] = ()
    appearance: Appearance = Appearance()

    @property
    def interval_ends(self) -> set[str]:
        """The names of the series that are an end of another's interval."""
        return {name for each in self.intervals for name in (each.low, each.high)}


class Claim(NamedTuple):
    """An `expect`. `sides` holds the operands of its comparison, to show when it fails."""

    condition: Series
    sides: tuple[Series, ...]


class Manifest(NamedTuple):
    files: tuple[SavedFile, ...]
    claims: tuple[Claim, ...]
