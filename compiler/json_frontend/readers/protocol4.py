"""Reads version 4 of causalab's protocol: its data, models, reads, writes and saves."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath

from tracelang.compiler.json_frontend.base import description as d
from tracelang.compiler.json_frontend.base.description import IT, REFUSED, Name, Term, call
from tracelang.compiler.json_frontend.readers import shared
from tracelang.compiler.json_frontend.readers.aggregations import Aggregations, Measured
from tracelang.compiler.json_frontend.readers.parameters import Parameters
from tracelang.compiler.json_frontend.readers.positions import (
    AFTER_CHAT_PREFIX,
    GENERATED,
    PROMPT,
    Positions,
    new_tokens_for,
)
from tracelang.compiler.json_frontend.readers.shared import Reader
from tracelang.compiler.json_frontend.readers.training import Training
from tracelang.errors import listing
from tracelang.grammar.json_format import protocol4 as v4
from tracelang.grammar.json_format.parser import FieldPath
from tracelang.grammar.json_format.vocabulary import BASE, PROTOCOL4
from tracelang.ir.manifest import Style

_RENAMED = {"attention_value_states": "attention_value", "attention_value": "attention_premix"}
# causalab divides experts and linear attention into other places than Tracelang does.
_UNSUPPORTED = re.compile(r"(router|routed|expert|shared_expert|delta|deltanet)_\w+|attention_gate")
_ADDITIVE = ("add_scaled", "gaussian")
_SELECTORS = ("index", "span", "all", "variable", "column", "segment", "indices", "union", "intersection")


def positions_of(document: v4.Protocol4) -> Positions:
    """An index counts the BOS token of plain text, and starts after a chat's prefix."""
    given = document.method.segments or v4.Segments()
    turns = ["user", "assistant_prefix", *["system"] * bool(given.system)] if given.frame else []
    segments: dict[str, Term | v4.Column] = {**{name: call("segment", name) for name in turns}, **given.declare}
    spellings = (*_SELECTORS, "before", "after", "between")
    return Positions(AFTER_CHAT_PREFIX if given.frame else PROMPT, True, segments, spellings)


@dataclass
class Protocol4Reader(Reader):
    document: v4.Protocol4
    _experiment: d.Experiment = field(default_factory=lambda: d.Experiment("method"))
    _sites: dict[str, d.Site] = field(default_factory=dict)

    def read(self) -> d.Description:
        method, experiment = self.document.method, self._experiment
        self._roles = self._read_roles()
        self._parameters = Parameters(self, method)
        self._aggregations = Aggregations(self, self._measured)
        self._sites.update({name: self._site(site) for name, site in method.sites.items()})
        self._listings = Counter(name for model in method.intervened_models.values() for name in model.reads)
        experiment.pair = tuple(map(self._prompts, list(self._roles)[:2]))
        for name, model in method.intervened_models.items():
            self._model(name, model)
        scope = d.Scope("method", experiment, self._tables(None))
        steps: list[d.Observe | d.Fit] = []
        training = Training(self, self._parameters, self._measure)
        if method.train:
            held_out = d.Scope("held out", experiment, self._tables(method.train.eval)) if method.train.eval else None
            steps += training.steps(method.train, scope, held_out)
        saves = [made for save in method.save if (made := self._save(save, training))]
        self._parameters.check_saved({save.value for save in method.save})
        steps.append(d.Observe(scope, method, saves=saves))
        names = ("fit", "observe") if method.train else ("observe",)
        return d.Description(self._sites, self._parameters.declared, tuple(steps), names, shares_featurizers=True)

    # Data

    def _read_roles(self) -> dict[str, v4.Role]:
        data, segments = self.document.data, self.document.method.segments
        roles: dict[str, v4.Role] = {BASE: data.base or data}
        if data.base or data.counterfactual:
            self.check_fields(data, "`data` with roles", ["base"], v4.Role.model_fields)
        if isinstance(data.counterfactual, list):
            roles |= {f"counterfactual[{at}]": each for at, each in enumerate(data.counterfactual)}
        elif data.counterfactual:
            roles["counterfactual"] = data.counterfactual
        for name, role in roles.items():
            by_table = ["dataset", "field"]
            self.check_fields(
                role,
                "role with `inputs`" if role.inputs else "role",
                *([], by_table) if role.inputs else (by_table, []),
            )
            self.check_fields(role, "`base`", [], ["shuffle"] * (name == BASE))
        if segments and not segments.frame:
            self.check_fields(segments, "`segments` with no `frame`", [], ["system"])
        return roles

    def _tables(self, held_out: v4.Evaluation | None) -> dict[str, Term]:
        tables: dict[str, Term] = {}
        for name, role in self._roles.items():
            table = call("data", role.dataset or "", at=role.path("dataset"))
            table = call("table", input=tuple(role.inputs), at=role.path("inputs")) if role.inputs else table
            table = call("data", held_out.split, at=held_out.path("split")) if held_out else table
            tables[name] = call("shuffled", table, role.shuffle.seed) if role.shuffle else table
        return tables

    def _prompts(self, name: str) -> Term:
        role, segments = self._roles[name], self.document.method.segments
        cells = d.Cells(name, role.field or "input", path=role.path("field"))
        if not segments or not segments.frame:
            return cells
        system = d.Cells(name, segments.system.column, path=segments.system.path("column")) if segments.system else None
        return call("chat", cells, system=system, at=segments.path("frame"))

    # Addresses

    def _site(self, site: v4.Site) -> d.Site:
        component, layers = _RENAMED.get(site.component, site.component), site.layers
        if _UNSUPPORTED.fullmatch(component):
            message = f"Tracelang does not support causalab's component `{component}`."
            remedy = "In a `.tl` document, use Tracelang's own places for experts and linear attention."
            self.refuse(site.path("component"), "unsupported", message, remedy)
        else:
            self.check_component(site, component)
        if isinstance(layers, list) and layers != sorted(set(layers)):
            self.refuse(site.path("layers"), "bad_address", "`layers` must increase.", "Sort them, and name each once.")
        chosen = layers if not isinstance(layers, list) else layers[0] if len(layers) == 1 else tuple(layers)
        return d.Site(
            component, chosen, site.head, None, site.with_fields({}).written_at(site.path(), heads=site.path("head"))
        )

    def _position(self, address: v4.Address) -> int | v4.Position:
        pos, named = address.pos, self.document.method.positions
        if isinstance(pos, str) and pos != "all":
            pos = named[pos] if self.is_known(pos, named, "position", address.path("pos")) else -1
        return v4.Position(all=True) if isinstance(pos, str) else pos

    def _access(self, address: v4.Address) -> shared.AccessFields:
        self.is_known(address.site, self._sites, "site", address.path("site"))
        pos, source = (
            self._position(address),
            address.with_fields({}).written_at(address.path(), features=address.path("dims")),
        )
        alignment = None if isinstance(pos, int) else pos.alignment
        return {
            "site": address.site,
            "source": source,
            "featurizers": self._parameters.chain(address),
            "alignment": alignment,
        }

    # Models

    def _model(self, name: str, model: v4.IntervenedModel) -> None:
        method, role = self.document.method, model.input
        if not self.is_known(role, self._roles, "role", model.path("input")):
            return
        reads = {each: method.reads[each] for each in self._listed(model, "reads", method.reads)}
        count = max((new_tokens_for(self._position(read)) for read in reads.values()), default=0)
        if model.writes_during_generation and not count:
            message = "`writes_during_generation` is set, and no read of this model is in generated text."
            self.refuse(model.path("writes_during_generation"), "bad_value", message, "Remove it, or add such a read.")
        writes = [
            self._write(each, method.writes[each], model) for each in self._listed(model, "writes", method.writes)
        ]
        # An absolute write goes first. `renormalize` goes last, since before the others it would do nothing.
        writes.sort(key=lambda write: 2 if write.restores_norm else not write.is_absolute)
        options = (("generate", count),) if count else ()
        self._experiment.runs[name] = d.Run(f"{name} on {role}", self._prompts(role), options, tuple(writes), model)
        for each, read in reads.items():
            position = self.position(read, self._position(read), role, False, True)
            features = tuple(read.dims) if read.dims else None
            made = d.Read(**self._access(read), position=position, features=features, run=name)
            self._experiment.reads[self._key(each, name)] = made

    def _listed(self, model: v4.IntervenedModel, table: str, declared: Iterable[str]) -> list[str]:
        names, known = [str(each) for each in getattr(model, table)], list(declared)
        if len(set(names)) < len(names):
            self.refuse(model.path(table), "duplicate_name", f"`{table}` names one twice.", "Name each once.")
        return [name for at, name in enumerate(names) if self.is_known(name, known, table[:-1], model.path(table, at))]

    def _key(self, read: str, model: str) -> str:
        return read if self._listings[read] == 1 else f"{model}_{read}"

    def _bound(self, given: str | v4.BoundRead, path: FieldPath) -> tuple[str, str] | None:
        """Gives the read and the model that a reference means."""
        method = self.document.method
        read, model = (given, None) if isinstance(given, str) else (given.read, given.model)
        if not self.is_known(read, method.reads, "read", path):
            return None
        models = [name for name, own in method.intervened_models.items() if read in own.reads]
        if model in models or (model is None and len(models) == 1):
            return read, model or models[0]
        message = f"The read `{read}` is listed by {listing(f'`{each}`' for each in models) or 'no model'}."
        self.refuse(path, "unknown_name", message, 'Name a model that lists it, as in `{"read": …, "model": …}`.')
        return None

    def _measured(self, given: str | v4.BoundRead, path: FieldPath) -> Measured | None:
        bound = self._bound(given, path)
        if bound is None:
            return None
        read, key = self.document.method.reads[bound[0]], self._key(*bound)
        site, chain = self._sites.get(read.site), self._parameters.chain(read)
        component = site.component if site else ""
        is_logits = component in ("lm_head", "logits") and not chain and not read.dims
        ids: Callable[[], Term] | None = partial(self._ids, key) if new_tokens_for(self._position(read)) else None
        return Measured(self._parameters.masked(Name("reads", key), chain), component, is_logits, ids)

    def _ids(self, key: str) -> Term:
        """Adds a read of the tokens at another read's position."""
        read, name = self._experiment.reads.get(key), f"{key}_ids"
        if read is None:
            return REFUSED
        self._sites["input_ids"] = d.Site("input_ids", None, None, None, read.source, is_named=False)
        self._experiment.reads[name] = replace(read, site="input_ids", featurizers=(), features=None)
        return Name("reads", name)

    # Writes

    def _write(self, name: str, write: v4.Write, model: v4.IntervenedModel) -> d.Write:
        given = [key for key, own in vars(write.do).items() if own is not None]
        value = self._new_value(write, given[0]) if self.has_one_mechanism(write, given) else REFUSED
        position: Term | None = self.position(write, self._position(write), model.input, True, False)
        if model.writes_during_generation:
            position = self._at_each_step(write, position, value)
        return d.Write(
            **self._access(write),
            position=position,
            features=tuple(write.dims) if write.dims else None,
            name=name,
            value=value,
            is_absolute=not given or given[0] not in _ADDITIVE,
            needs_equal_rows=write.ragged is None or write.ragged.policy == "refuse",
            needs_earlier_operands=True,
        )

    def _at_each_step(self, write: v4.Write, position: Term | None, value: Term) -> Term | None:
        takes_read = any(isinstance(each, Name) and each.table == "reads" for each in d.nodes_in(value))
        if takes_read or write.do.gaussian or position not in (call("[]", PROMPT, -1), self.positions.whole):
            message = "A write that is repeated during generation is at `all` or -1, and takes no read or noise."
            return self.refuse(write.path(), "bad_position", message, "Use a number or one of `params`.", of_key=True)
        if position == self.positions.whole:
            return None if position == PROMPT else call("|", self.positions.whole, GENERATED)
        return GENERATED

    def _new_value(self, write: v4.Write, mechanism: str) -> Term:
        inside, path = getattr(write.do, mechanism), write.path("do", mechanism)
        chain = self._parameters.chain(write)
        given = inside.op if isinstance(inside, v4.Scaled) else inside if mechanism == "swap" else None
        operand, read_through = (None, None) if given is None else self._operand(given, path, chain)
        if self._parameters.is_gated(chain) and read_through != chain and operand != 0:
            message = "Tracelang writes through a gate only 0, or what was read through the same featurizers."
            return self.refuse(path, "unsupported", message, "Give the operand's read this `featurizer` too.")
        if isinstance(inside, v4.Affine):
            # A has a row for each result.
            matrix = call("transpose", self._parameters.tensor(inside.A, inside.path("A")))
            return call("+", call("matmul", IT, matrix), self._parameters.tensor(inside.b, inside.path("b")))
        params = (
            {key: own for key, own in vars(inside).items() if own is not None and key != "axis"}
            if isinstance(inside, v4.Gaussian | v4.Clamp)
            else {}
        )
        if isinstance(inside, v4.Scaled):
            alpha = self._operand(inside.alpha, inside.path("alpha"), ())[0]
            params = {"t" if mechanism == "lerp" else "scale": alpha}
        return shared.new_value(mechanism, REFUSED if operand is None else operand, params)

    def _operand(
        self, given: v4.Operand, path: FieldPath, chain: tuple[str, ...]
    ) -> tuple[Term, tuple[str, ...] | None]:
        """Gives an operand of a write through `chain`, and if it is a read, that read's own featurizers."""
        method = self.document.method
        if isinstance(given, int | float):
            return given, None
        if (
            isinstance(given, str)
            and given not in method.reads
            and given.partition(".")[0] in self._parameters.declared
        ):
            return self._parameters.tensor(given, path), None
        bound = self._bound(given, path)
        if bound is None:
            return REFUSED, chain
        own, read = self._parameters.chain(method.reads[bound[0]]), Name("reads", self._key(*bound))
        return read if own == chain else self._parameters.masked(read, own), own  # a write's own gate masks it

    # Saves

    def _read_of(self, given: v4.Measure) -> Measured | None:
        if not self.check_fields(given, "entry", ["read", "model"], []):
            return None
        return self._measured(v4.BoundRead(read=str(given.read), model=str(given.model)), given.path("read"))

    def _measure(self, name: str, given: v4.Measure) -> tuple[dict[str, Term], Style] | None:
        """Adds the parts of an aggregation to the experiment's values, and gives their names."""
        read = self._read_of(given)
        if not self.check_fields(given, "entry", ["aggregation"], []) or not (read and given.aggregation):
            return None
        parts, style = self._aggregations.of(given.aggregation, read)
        names: dict[str, Term] = {}
        for part, term in parts.items():
            key = f"{name}_{part}" if part else name
            while key in self._experiment.values and self._experiment.values[key].term != term:
                key += "_"
            self._experiment.values[key] = d.Value(term, given.aggregation, is_checked=False)
            names[part] = Name("values", key)
        return names, style

    def _save(self, save: v4.Save, training: Training) -> d.Save | None:
        stem, paths = PurePosixPath(save.file_path).stem, (save.path(), save.path("file_path"))
        others = {*v4.Save.model_fields} - {"file_path"}
        if save.value is not None:
            self.check_fields(save, "save of a `value`", [], sorted(others - {"value", "site"}))
            return self._parameters.save(save, save.value, paths)
        if save.train is None and save.aggregation is None:
            self.check_fields(save, "save of a read", [], ["site"])
            read, name = self._read_of(save), str(save.read)
            value = read and _reduced(read.value, save.reduce)
            return (
                None if value is None else d.Save({name: value}, save.file_path, *paths, style=Style(PROTOCOL4, "read"))
            )
        own = {"read", "model", "aggregation"} if save.train is None else {"train"}
        self.check_fields(save, "save of an aggregation", [], sorted(others - own))
        if save.train is None:
            measured = self._measure(stem, save)
        else:
            measured = training.named.get(save.train)
            self.is_known(save.train, training.named, "named term or `eval` aggregation", save.path("train"))
        if measured is None:
            return None
        values = {f"{stem}.{part}" if part else stem: term for part, term in measured[0].items()}
        return d.Save(values, save.file_path, *paths, style=measured[1])


def _reduced(read: Term, how: str | None) -> Term:
    if how is None:
        return read
    over = ("row", "token")
    if how == "median":
        return call("quantile", read, 0.5, over=over, method="lower")
    return call("sum", call("+", call("*", 0, read), 1), over=over) if how == "count" else call(how, read, over=over)
