"""Compiles one experiment on one set of tables. Each run, read and value is made when it is first needed."""

from functools import reduce

from tracelang.compiler.frontend.base.values import (
    Column,
    Featurizer,
    Place,
    Reading,
    RunValue,
    Table,
    as_featurizer,
    require,
)
from tracelang.compiler.frontend.builtins.head import unembed
from tracelang.compiler.frontend.builtins.running import run
from tracelang.compiler.frontend.evaluator import AlreadyReported
from tracelang.compiler.frontend.features.featurizers import Stack
from tracelang.compiler.frontend.interventions import reading, runs
from tracelang.compiler.frontend.interventions.positions import as_position
from tracelang.compiler.frontend.interventions.prompts import as_prompts
from tracelang.compiler.frontend.interventions.tensors import as_tensor
from tracelang.compiler.json_frontend import scoring, writes
from tracelang.compiler.json_frontend.base import description as d
from tracelang.compiler.json_frontend.base.description import Name, call
from tracelang.compiler.json_frontend.base.problems import unknown_name
from tracelang.compiler.json_frontend.declarations import Declarations, column_steps
from tracelang.compiler.json_frontend.protocol_rules import check_alignment, check_writes
from tracelang.compiler.json_frontend.terms import Terms
from tracelang.compiler.positions.position import EVERY_TOKEN, Position
from tracelang.compiler.positions.resolve_positions import plan_rows
from tracelang.errors import TracelangError, refusal
from tracelang.ir.nodes import Tensor
from tracelang.ir.types import Prompts
from tracelang.models.components import SITES


class Experiment(Terms):
    def __init__(self, declared: Declarations, scope: d.Scope):
        super().__init__(declared.ctx, declared.problems)
        self.declared, self._title, self._described = declared, scope.title, scope.experiment
        self._tables = declared.memo("tables", scope, self._open_tables, scope)
        self._table_key = tuple(self._tables.values())
        declared.files_read.update(table.name for table in self._table_key)
        self._building: list[str] = []
        # Checks, operands and saves ask for the same values, so each is kept once it is made.
        self._runs: dict[str, RunValue] = {}
        self._readings: dict[str, Reading] = {}
        self._reads: dict[str, Tensor] = {}
        self._values: dict[str, object] = {}

    def _open_tables(self, scope: d.Scope) -> dict[str, Table]:
        tables = {}
        for role, term in scope.tables.items():
            with self.problems.attempt(self.ctx, getattr(term, "path", None) or ("data",)):
                tables[role] = require(self.value(term), Table, "A table")
        return tables

    def check_everything(self) -> None:
        """Compiles every run, read and value, so that a mistake is reported even where no save needs it."""
        ctx, described, attempt_each = self.ctx, self._described, self.problems.attempt_each
        attempt_each(ctx, {name: own.source for name, own in described.runs.items() if own.is_checked}, self._run)
        attempt_each(ctx, {name: own.source for name, own in described.reads.items()}, self._read)
        attempt_each(ctx, {name: own.source for name, own in described.values.items() if own.is_checked}, self._value)
        for value in described.values.values() if self.problems.errors else ():
            for cells in d.nodes_in(value.term):  # these can be checked even where the read was refused
                if isinstance(cells, d.Cells):
                    with self.problems.attempt(ctx, value.source.path()):
                        self.value(cells)

    def named(self, name: Name) -> object:
        match name.table:
            case "roles":
                return self._table(name.name)
            case "runs":
                return self._run(name.name)
            case "reads":
                return self._read(name.name)
            case "places":
                read = self._described.reads[name.name]
                is_raw = read.view == "raw" and not read.featurizers
                return self._reading(name.name) if is_raw else self._read(name.name)
            case "values":
                return self._value(name.name)
            case "outputs":
                return self._output(name.name)
        return self.declared.named(name)

    def special(self, node: d.Node) -> object:
        match node:
            case d.Cells():
                return self.value(self.declared.spell(node, self._cells(node)))
            case d.Scores():
                self._check_logits(node)
                return scoring.at_one_token(self.declared, node, self.tensor(node.of))
            case d.Answers():
                scores = self.tensor(node.scores)
                return self.declared.memo((self._table_key, scores.type), node, self._answers, node, scores)
            case d.Total():
                names = self.tensor(node.of).type.names
                total = call(node.kind, node.of, over=None if names == ("row",) else names) if names else node.of
                return self.value(self.declared.spell(node, total))
            case d.Masked():
                gate = Name("featurizers", node.gate)  # `encode` changes nothing, but tells the gate its width
                masked = call("*", call("encode", gate, node.of), call(".", gate, "mask"))
                return self.value(self.declared.spell(node, masked))
        return self.declared.special(node)

    def tensor(self, term: d.Term) -> Tensor:
        return as_tensor(self.ctx, self.value(term), "This")

    # Tables

    def _table(self, role: str) -> Table:
        if role not in self._tables:
            raise AlreadyReported
        return self._tables[role]

    def _cells(self, cells: d.Cells) -> d.Term:
        table = self._table(cells.role)
        steps = self.ctx.memo(("column", table, cells.column), column_steps, table, cells.column)
        return d.chained("[]", [Name("roles", cells.role), *steps])

    def _answers(self, answers: d.Answers, scores: Tensor) -> object:
        column = self.value(answers.cells)
        assert isinstance(column, Column)
        spelled = self.value(self.declared.spell(answers, scoring.in_form(answers, column, scores)))
        return scoring.checked_answers(self.ctx, answers, spelled, scores)

    # Runs

    def _run(self, name: str) -> RunValue:
        if name not in self._runs:
            described = self._described.runs[name]
            self.problems.skip_if_refused(described.source)
            made = self.declared.memo(self._table_key, described, self._started, described)
            if described.writes:
                made = self._with_writes(made, name, described)
            self.ctx.notes.run_names.setdefault(made.node, f"{described.title} ({made.prompts.column.table.name})")
            self._runs[name] = made
        return self._runs[name]

    def _started(self, described: d.Run) -> RunValue:
        ctx, options = self.ctx, dict(described.options)
        with self.problems.at(ctx, getattr(described.prompts, "path", None) or described.source.path()):
            prompts = self.value(described.prompts)
            return ctx.memo(("started", prompts, described.options), lambda: run(ctx, prompts, **options))

    def _with_writes(self, started: RunValue, name: str, described: d.Run) -> RunValue:
        with self.problems.at(self.ctx, described.source.path(), of_key=True):
            if name in self._building:
                raise self._cycle(self._building[self._building.index(name) :])
            self._building.append(name)
            try:
                made = []
                for write in described.writes:
                    self.problems.skip_if_refused(write.source)
                    made.append(writes.assignments(self.declared, self, started, write, self._place(write, started)))
            finally:
                self._building.pop()
            check_writes(self.declared, self._described, described, started, made)
            return runs.finish_run(self.ctx, started, tuple(each for own in made for each in own))

    def _cycle(self, names: list[str]) -> TracelangError:
        """Words the refusal of a cycle. The message is the same whichever model the cycle was entered from."""
        at = names.index(min(names))
        message = f"The model `{names[at]}` needs a read of itself: {' → '.join([*names[at:], *names[: at + 1]])}."
        span = self.problems.point.span(self._described.runs[names[at]].source.path(), of_key=True)
        return refusal("recursion", message, "Take that operand from another model, such as `original`.", span)

    def _output(self, name: str) -> object:
        outputs = self.declared.outputs
        if name not in outputs:
            known = [
                each for step in self.declared.description.steps if isinstance(step, d.Observe) for each in step.outputs
            ]
            if name not in known:
                raise unknown_name(name, known, "output")
            message = f"The step `{self._title}` needs the output `{name}`, which no earlier step makes."
            raise refusal("step_order", message, "Make it in an earlier step, with an intervention of its own.")
        if outputs[name] is None:
            raise AlreadyReported
        return outputs[name]

    def _place(self, access: d.Access, source: RunValue) -> Place:
        chain = [as_featurizer(self.declared.featurizer(name)) for name in access.featurizers]
        featurizer: Featurizer | None = reduce(Stack, chain) if chain else None
        site, prompts = self.declared.site(access.site), source.prompts
        return site.at(
            self.declared.memo((prompts, self._table_key), access, self._position, access, prompts), featurizer
        )

    def _position(self, access: d.Access, prompts: Prompts) -> Position:
        """Returns the position of a read or write, after checking it against the prompts."""
        ctx = self.ctx
        with self.problems.at(ctx, access.source.path("pos")):
            position = EVERY_TOKEN if access.position is None else as_position(self.value(access.position))
            plan_rows(ctx.positions, position, prompts)
            if access.alignment:
                pair = [as_prompts(ctx, self.value(each), "A role", ctx.model) for each in self._described.pair]
                check_alignment(ctx, access.alignment, position, pair)
            return position

    # Values

    def _reading(self, name: str) -> Reading:
        if name not in self._readings:
            read = self._described.reads[name]
            self.problems.skip_if_refused(read.source)
            source = self._run(read.run)
            place = self._place(read, source)
            if read.features is not None:
                with self.problems.at(self.ctx, read.source.path("features")):
                    whole = reading.read(self.ctx, Reading(source, place))
                    place = writes.with_features(self.declared, read, place, whole, read.features)
            self._readings[name] = Reading(source, place)
        return self._readings[name]

    def _read(self, name: str) -> Tensor:
        if name not in self._reads:
            read, place = self._described.reads[name], self._reading(name)
            with self.problems.at(self.ctx, read.source.path(), of_key=True):
                self._reads[name] = (unembed if read.view == "logits" else reading.read)(self.ctx, place)
        return self._reads[name]

    def _value(self, name: str) -> object:
        if name not in self._values:
            described = self._described.values[name]
            self.problems.skip_if_refused(described.source)
            with self.problems.at(self.ctx, described.source.path(), of_key=True):
                self._values[name] = self.value(described.term)
        return self._values[name]

    def _check_logits(self, scores: d.Scores) -> None:
        if not scores.needs_logits or not isinstance(scores.of, Name) or scores.of.table != "reads":
            return
        place, is_raw = self._reading(scores.of.name).place, self._described.reads[scores.of.name].view == "raw"
        if is_raw and (SITES[place.component].role != "head" or place.units or place.featurizer):
            remedy = 'Read all of `lm_head` or `logits`, or the residual stream with `"view": "logits"`.'
            raise refusal(
                "shape_mismatch", f"A metric scores logits, and `{scores.of.name}` reads something else.", remedy
            )
