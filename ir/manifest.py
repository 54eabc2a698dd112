"""What a document declares about its results: the files to write and the claims to check. Plain data."""

from typing import NamedTuple

from tracelang.ir.program import Label, PerRow, SourceSpan

TABLE_FORMATS = (".json", ".jsonl", ".csv", ".parquet")
PLOT_FORMATS = (".png", ".svg")
PAGE_FORMAT = ".html"
MOST_PANELS = 64
TENSOR_FORMAT = ".safetensors"
STAMP_PREFIX = "value."  # in a safetensors header, before a tensor's name: the key of its description
STATE_SUFFIX = ".state"  # after a tensor's name: the tensor of its cells' states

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
    """Where each row's tokens are, and that row's token ids, if they are known."""

    rows: PerRow
    ids: PerRow | None
    ticks: tuple[int, ...]  # the first row's ids at its positions
    pending: tuple[int, int] | None = None  # under generation: the outputs that hold the positions, and the new ids


class Layout(NamedTuple):
    """How to read one tensor."""

    dims: tuple[str, ...]
    labels: tuple[range | tuple[Label, ...], ...]
    example_ids: tuple[str, ...]
    serves_every_row: bool
    tokens: Positions | None
    keys: Positions | None
    kind: str  # "number", "bool", "integer", or "text" or "label": an index into `categories`
    categories: tuple[Label, ...]
    unit: str | None
    estimand: str | None
    rows_digest: str | None = None  # of the contents of the table's rows


class SweepAxis(NamedTuple):
    """`variables` and `items` pair up; `ticks` are the tokens that `indices` labels its items with."""

    variables: tuple[str, ...]
    items: tuple[tuple[Label, ...], ...]
    ticks: tuple[str, ...] | None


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
    """A featurizer: its header, and the output that holds each of its tensors."""

    header: dict[str, str]
    tensors: dict[str, int]
    name: str


class SavedFile(NamedTuple):
    path: str
    series: tuple[Series, ...]
    title: str | None
    eligible_only: bool
    context: int
    span: SourceSpan
    bundle: Bundle | None = None  # and then there are no series
    positions: bool = True  # whether a table has `positions` and `tokens`


class Claim(NamedTuple):
    """An `expect`. `sides` holds the operands of its comparison, to show when it fails."""

    condition: Series
    sides: tuple[Series, ...]


class Manifest(NamedTuple):
    files: tuple[SavedFile, ...]
    claims: tuple[Claim, ...]
