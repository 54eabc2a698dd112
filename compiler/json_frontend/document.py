"""Compiles a JSON document. All its sweep points go into one graph, so equal work is done once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.overrides import source_name
from tracelang.compiler.inputs.documents import Source, encoding_warnings
from tracelang.compiler.json_frontend.base.description import Description, Spellings
from tracelang.compiler.json_frontend.base.problems import Problems
from tracelang.compiler.json_frontend.declarations import Declarations, Memo
from tracelang.compiler.json_frontend.outline import Outline, PointOutline
from tracelang.compiler.json_frontend.readers.describing import Descriptions
from tracelang.compiler.json_frontend.readers.names import check_names, unused_writes
from tracelang.compiler.json_frontend.saves import PointOutputs, joined
from tracelang.compiler.json_frontend.site_rules import check_sites, check_uses, has_rules_for_uses
from tracelang.compiler.json_frontend.steps import Steps
from tracelang.errors import Span, TracelangError, warning
from tracelang.grammar.json_format import plan
from tracelang.grammar.json_format.formats import format_of
from tracelang.grammar.json_format.parser import Json, ParsedJson, apply_json_override, child, parse_json
from tracelang.grammar.json_format.protocol4 import Model
from tracelang.grammar.json_format.sweeps import ChoosePoints, SweepPoint, Sweeps, sweep_points
from tracelang.grammar.json_format.validation import Document, TypedPoints, shape_errors
from tracelang.grammar.json_format.vocabulary import PLAN, PROTOCOL, PROTOCOL4, STEPS
from tracelang.grammar.json_format.wrappers import with_axes_swept, with_families_expanded
from tracelang.ir.manifest import SavedFile
from tracelang.ir.model import ModelOptions

_MAX_ERRORS = 50  # a sweep can have a different error at every point
_MAX_FAILED_POINTS = 1000  # or the same error, which should be reported without trying every point

OpenModel = Callable[[ModelOptions, Span], Context]
Described = tuple[SweepPoint, Description, Spellings]


@dataclass
class JsonCompiler:
    """Compiles one document. After `compile`, either there are `errors` or the other fields hold the result."""

    open_model: OpenModel
    choose_points: ChoosePoints
    described: list[Described] | None = None  # if it is a list, each point is added to it, for `convert`
    format: str | None = None
    outputs: PointOutputs | None = None
    files: list[SavedFile] = field(default_factory=list)
    outline: Outline = field(default_factory=Outline)
    _errors: dict[tuple[Span | None, str], TracelangError] = field(default_factory=dict)
    _failing_points: dict[tuple[Span | None, str], int] = field(default_factory=dict)
    _points_tried: int = 0
    _checked_names: set[tuple[int, ...]] = field(default_factory=set)
    _shared: Memo = field(default_factory=dict)
    _to_join: list[tuple[SweepPoint, SavedFile]] = field(default_factory=list)
    _distinct_results: set[tuple[tuple[int, ...], ...]] = field(default_factory=set)

    @property
    def errors(self) -> list[TracelangError]:
        for key, error in self._errors.items():
            if self._failing_points[key] >= self._points_tried:  # an error at every point is not about the sweep
                error.fields.pop("point", None)
        return sorted(self._errors.values(), key=lambda error: error.span or ())

    def compile(self, source: Source, overrides: Sequence[tuple[str, str]]) -> None:
        try:
            parsed = parse_json(source.text, str(source.path))
            self.format = format_of(parsed)
            for name, text in overrides:
                parsed = apply_json_override(parsed, name, text, source_name(name))
            self._compile(parsed, self.format)
            if self.outputs is not None:
                for each in encoding_warnings(source, str(source.path)):
                    self.outputs.ctx.warn(each)
        except TracelangError as error:
            self._report([error, *error.others], {})

    def _opened(self, parsed: ParsedJson) -> PointOutputs:
        """Opens the model when it is first needed, so that errors which do not need it are found without it."""
        if self.outputs is None:
            options = model_options(Model.model_validate(child(parsed.value, "model")))
            self.outputs = PointOutputs(self.open_model(options, parsed.span(("model", "key"))))
        return self.outputs

    def _is_well_formed(self, parsed: ParsedJson, format_name: str) -> bool:
        errors = shape_errors(parsed.value, format_name, parsed.span)
        if errors:
            problems = Problems(SweepPoint(Sweeps(parsed), {}))
            check_names(problems, format_name, well_formed=False)
            self._report(errors + problems.errors, {})
        return not errors

    def _compile(self, written: ParsedJson, format_name: str) -> None:
        self._report(written.duplicates, {})
        if not self._is_well_formed(written, format_name):
            return
        parsed, opened = written, partial(self._opened, written)
        named: Mapping[str, Sequence[Json]] = {}
        if format_name == PROTOCOL4:
            parsed, named = with_axes_swept(parsed, lambda: opened().ctx.model.facts.layers)
        if format_name in (PROTOCOL, PROTOCOL4):
            parsed = with_families_expanded(parsed)
        if parsed.value != written.value and not self._is_well_formed(parsed, format_name):
            return
        failed, documents, descriptions = 0, TypedPoints(format_name), Descriptions(lambda: opened().ctx)
        for point in sweep_points(parsed, self.choose_points, named, format_name != PROTOCOL4):
            self._points_tried += 1
            problems = Problems(point)
            try:
                document = documents.at(point)
                self._check_names(document, problems, format_name)
                if not isinstance(document, list):
                    description = descriptions.of(document, problems)
                    # The later formats' readers leave a description unfinished after an error.
                    if format_name in (PLAN, PROTOCOL) or not problems.errors:
                        self._point(document, description, problems, opened)
            finally:  # if the model cannot be opened, the errors found before that are still reported
                if problems.errors:
                    self._report(problems.errors, point.labels)
            failed += bool(problems.errors)
            is_past_limit = any(error.fields["code"] == "limit_exceeded" for error in problems.errors)
            if len(self._errors) >= _MAX_ERRORS or failed >= _MAX_FAILED_POINTS or is_past_limit:
                return
        if self.outputs is not None and not self._errors:
            self.files += joined(self._to_join)
            self._warn(
                self.outputs.ctx, parsed.span(("steps" if format_name in (PLAN, STEPS) else "method",), of_key=True)
            )

    def _report(self, errors: list[TracelangError], labels: dict[str, str]) -> None:
        for key, error in {(each.span, each.message): each for each in errors}.items():
            if labels:
                error.fields["point"] = labels
            self._errors.setdefault(key, error)
            self._failing_points[key] = self._failing_points.get(key, 0) + 1

    def _check_names(self, document: Document | list[TracelangError], problems: Problems, format_name: str) -> None:
        if isinstance(document, list):
            check_names(problems, format_name, well_formed=False)
            problems.errors += document
        elif (names := problems.point.names_chosen()) not in self._checked_names:
            check_names(problems, format_name, well_formed=True)
            self._checked_names |= set() if problems.errors else {names}

    def _point(
        self, document: Document, description: Description, problems: Problems, opened: Callable[[], PointOutputs]
    ) -> None:
        point = problems.point
        check_sites(description, problems)
        if self._shared.get(("has rules", id(description.steps)), (True,))[0]:
            check_uses(description, problems)
        outputs = opened()
        ctx, folder = outputs.ctx, "" if self.format == PROTOCOL4 else point.folder
        declared = Declarations(ctx, problems, description, self._shared if self.described is None else {})
        declared.memo("has rules", description.steps, has_rules_for_uses, description)
        if self.described is not None:
            declared.spellings = {}
            self.described.append((point, description, declared.spellings))
        steps = Steps(declared, outputs)
        steps.compile()
        files = outputs.take_files(folder)
        if self.format == PROTOCOL4:
            self._to_join += [(point, file) for file in files]
        else:
            self.files += files
        if len(self._distinct_results) < 2:
            self._distinct_results.add(tuple(map(_contents, files)))
        for each in declared.memo("unused writes", description.steps, unused_writes, document, point):
            ctx.warn(each)
        refs = frozenset(declared.files_read)
        digests = ctx.memo(("digests", refs), _digests_of_files, ctx, refs)
        self.outline.points.append(PointOutline(point, document, description.step_names, digests, folder))
        self.outline.steps += [folder] if folder else [] if self.outline.steps else description.step_names
        self.outline.held_out_saves |= steps.held_out_saves

    def _warn(self, ctx: Context, span: Span) -> None:
        if not self.files:
            example = {
                STEPS: '"saves": ["iia"]',
                PROTOCOL4: '{"read": "x", "model": "m", "file_path": "x.safetensors"}',
            }
            save = example.get(self.format or "", '{"value": "iia", "file_path": "iia.json"}')
            ctx.warn(warning("nothing_saved", "The document saves nothing.", f"Add a save, such as `{save}`.", span))
        elif self._points_tried > 1 and len(self._distinct_results) == 1:
            message = f"All {self._points_tried} points of the sweep save the same values."
            ctx.warn(warning("constant_sweep", message, "Sweep a field that a saved value depends on.", span))


def model_options(model: plan.Model | Model) -> ModelOptions:
    attention = None if model.attn_implementation == "flash_attention_2" else model.attn_implementation
    return ModelOptions(model.key, model.revision, model.dtype, model.bos, attention)


def _digests_of_files(ctx: Context, refs: frozenset[str]) -> tuple[tuple[str, str], ...]:
    names = {ref.partition("#")[0] for ref in refs} | refs
    return tuple(sorted((ref, digest) for ref, (_, digest) in ctx.notes.files.items() if ref in names))


def _contents(file: SavedFile) -> tuple[int, ...]:
    weights = file.bundle.tensors.values() if file.bundle else ()
    return (*weights, *(point.output for series in file.series for point in series.points))
