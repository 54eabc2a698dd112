"""One document's way through the compiler. Each phase is computed when it is first asked for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from tracelang.compiler.components import SITES
from tracelang.compiler.frontend.context import Context, ModelOptions
from tracelang.compiler.frontend.document import DocumentEvaluator, name_errors
from tracelang.compiler.frontend.model_statement import model_options
from tracelang.compiler.frontend.overrides import apply_override, source_name
from tracelang.compiler.inputs.checkpoints import Checkpoint, find_checkpoint
from tracelang.compiler.inputs.documents import Source, read_source
from tracelang.compiler.inputs.model_facts import read_model
from tracelang.compiler.ir.nodes import Gradient, Live, Node, Read, Run, Tensor, Write, walk
from tracelang.compiler.ir.verify import verify
from tracelang.compiler.json_frontend.outline import Outline, PointOutline
from tracelang.compiler.json_frontend.wording import in_json_terms
from tracelang.compiler.lints import idle_writes, saves_on_watched_rows
from tracelang.compiler.lower.cone import Cone, plan_cones, repeats
from tracelang.compiler.lower.emit import emit
from tracelang.compiler.manifest import Manifest
from tracelang.compiler.passes import optimize
from tracelang.compiler.program import ModelSpec, Program, later_steps
from tracelang.errors import Diagnostic, Span, TracelangError, refusal
from tracelang.grammar import syntax as s
from tracelang.grammar.parser import parse_document


@dataclass(frozen=True)
class Checked:
    """A document that has no errors."""

    source: Source
    overrides: dict[str, str]
    syntax: tuple[s.Document, ...]  # the document after `--set`, then its libraries
    checkpoint: Checkpoint
    ctx: Context
    roots: tuple[Tensor, ...]
    manifest: Manifest
    optimizing: bool
    outline: Outline | None = None  # of a JSON document, which has no `syntax`

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.roots)

    @cached_property
    def optimized(self) -> tuple[Tensor, ...]:
        verify(self.roots, self.roots, "the front end")
        return optimize(self.ctx.graph, self.roots, self.ctx.model) if self.optimizing else self.roots

    @cached_property
    def cones(self) -> dict[Run, Cone]:
        return plan_cones(self.ctx.graph, walk(self.optimized), self.ctx.model) if self.optimizing else {}

    @cached_property
    def program(self) -> Program:
        model, options = self.ctx.model, self.ctx.options
        sites = (node.cells.site for node in self.nodes if isinstance(node, Read | Write | Live | Gradient))
        eager = options.attn == "eager" or model.caps_scores or any(SITES[s.component].width == "key" for s in sites)
        spec = ModelSpec(options.key, options.revision, options.dtype, model.family, model.layers, eager, model.windows)
        repeated = repeats(self.nodes)
        runs = ((node, later_steps(node.generation)) for node in self.nodes if isinstance(node, Run))
        naive = model.layers * sum(
            repeated.get(run, 1) * sum(len(ids) + more for ids in run.ids if ids) for run, more in runs
        )
        return Program(spec, *emit(self.optimized, self.cones, model), naive, self.optimizing)

    @cached_property
    def warnings(self) -> list[Diagnostic]:
        found = idle_writes(self.nodes, walk(self.optimized)) + saves_on_watched_rows(
            self.nodes, self.roots, self.manifest
        )
        found = [*self.ctx.warnings.values(), *found]
        if self.outline is None:
            return found
        asked_for = self.outline.held_out_saves  # a fit's `eval` saves are on the watched rows by definition
        return [self.worded(each) for each in found if each.code != "watched_rows" or each.span not in asked_for]

    def worded(self, diagnostic: Diagnostic) -> Diagnostic:
        """In the terms of this document's format."""
        if self.outline is None:
            return diagnostic
        message, remedy = in_json_terms(diagnostic.code, diagnostic.message, diagnostic.remedy)
        return replace(diagnostic, message=message, remedy=remedy)

    def produced_at(self, point: PointOutline) -> str:
        return hashlib.sha256(ascii((self.ctx.model_identity(), point.canonical)).encode()).hexdigest()

    @cached_property
    def produced_by(self) -> str:
        """Of the experiment, not of its spelling: no comments or layout, and the model by its content."""
        if self.outline is not None:
            digests = [self.produced_at(point) for point in self.outline.points]
            return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
        options = self.ctx.options
        statements = [[each for each in document if not isinstance(each, s.Model)] for document in self.syntax]
        files = sorted((ref, digest) for ref, (_, digest) in self.ctx.notes.files.items())
        canonical = (self.ctx.model_identity(), options.dtype, options.bos, options.attn, statements, files)
        return hashlib.sha256(ascii(canonical).encode()).hexdigest()


@dataclass
class Compilation:
    """`checked` is None exactly when there are errors. `texts` holds each source that a span can name."""

    checked: Checked | None = None
    errors: list[Diagnostic] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    first_error: TracelangError | None = None
    format: str | None = None  # "tl", "plan-shaped" or "protocol", once that can be told

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return self.checked.warnings if self.checked else self.errors


def compile_document(
    path: Path, *, overrides: Sequence[tuple[str, str]] = (), data_root: Path | None = None, optimizing: bool = True
) -> Compilation:
    compilation = Compilation(texts={source_name(name): text for name, text in overrides})
    try:
        source = read_source(path)
        compilation.texts[str(path)] = source.text
        if path.suffix.lower() == ".json" or source.text.lstrip().startswith("{"):
            return _compile_json(source, compilation.texts, overrides, data_root, optimizing)
        compilation.format = "tl"
        document = parse_document(source.text, str(path))
        for name, text in overrides:
            document = apply_override(document, name, text)
    except TracelangError as error:
        return replace(compilation, errors=[error.diagnostic], first_error=error)
    try:
        checkpoint, ctx = _open_model(*model_options(document, str(path)), path, data_root)
    except TracelangError as error:
        return replace(compilation, errors=[error.diagnostic, *name_errors(document)], first_error=error)
    evaluator = DocumentEvaluator(ctx, compilation.texts)
    evaluator.evaluate(document, source)
    compilation.errors, compilation.first_error = evaluator.errors, evaluator.first_error
    if not compilation.errors:
        outputs = evaluator.outputs
        manifest = Manifest(tuple(outputs.files.values()), tuple(outputs.claims))
        syntax = (document, *evaluator.libraries)
        compilation.checked = Checked(
            source, dict(overrides), syntax, checkpoint, ctx, tuple(outputs.roots), manifest, optimizing
        )
    return compilation


def _compile_json(
    source: Source,
    texts: dict[str, str],
    overrides: Sequence[tuple[str, str]],
    data_root: Path | None,
    optimizing: bool,
) -> Compilation:
    from tracelang.compiler.json_frontend.document import JsonCompiler  # pydantic and jsonschema are slow to import

    opened: list[Checkpoint] = []

    def open_model(options: ModelOptions, span: Span) -> Context:
        checkpoint, ctx = _open_model(options, span, source.path, data_root)
        opened.append(checkpoint)
        return ctx

    compiler = JsonCompiler(open_model)
    compiler.compile(source, overrides)
    errors, outputs = compiler.errors, compiler.outputs
    for error in errors:
        error.message, error.fields["remedy"] = in_json_terms(
            error.fields["code"], error.message, error.fields["remedy"]
        )
    if errors or outputs is None:
        return Compilation(None, [error.diagnostic for error in errors], texts, errors[0], compiler.format)
    roots, manifest = tuple(outputs.roots), Manifest(tuple(compiler.files), ())
    checked = Checked(
        source, dict(overrides), (), opened[0], outputs.ctx, roots, manifest, optimizing, compiler.outline
    )
    return Compilation(checked, [], texts, None, compiler.format)


def _open_model(options: ModelOptions, span: Span, path: Path, data_root: Path | None) -> tuple[Checkpoint, Context]:
    try:
        checkpoint = find_checkpoint(options.key, options.revision, path.parent)
        model, tokenizer = read_model(checkpoint)
        if model.caps_scores and options.attn == "sdpa":
            raise refusal(
                "needs_eager", "This model caps its attention scores, and SDPA cannot.", 'Remove `attn="sdpa"`.'
            )
    except TracelangError as error:
        error.span = span
        raise
    return checkpoint, Context(options, model, tokenizer, cache(checkpoint.identity), path.parent, data_root)
