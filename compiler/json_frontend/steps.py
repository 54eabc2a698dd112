"""Compiles a description's steps in order."""

from functools import reduce

from tracelang.compiler.frontend.base.values import Featurizer
from tracelang.compiler.frontend.builtins.fitting import fit
from tracelang.compiler.frontend.evaluator import AlreadyReported
from tracelang.compiler.frontend.features.featurizers import Trainable
from tracelang.compiler.frontend.interventions.tensors import binary
from tracelang.compiler.json_frontend.base import description as d
from tracelang.compiler.json_frontend.declarations import Declarations
from tracelang.compiler.json_frontend.experiment import Experiment
from tracelang.compiler.json_frontend.saves import PointOutputs
from tracelang.errors import Span, refusal


class Steps:
    def __init__(self, declared: Declarations, outputs: PointOutputs):
        self.held_out_saves: set[Span] = set()
        self._declared, self._outputs = declared, outputs
        self._ctx, self._problems = declared.ctx, declared.problems
        self._held_out: set[d.Term] = set()  # the outputs that were computed on rows that a fit watched

    def compile(self) -> None:
        ctx, declared, attempt = self._ctx, self._declared, self._problems.attempt
        description = declared.description
        self._problems.attempt_each(ctx, {name: site.source for name, site in description.sites.items()}, declared.site)
        for name, featurizer in description.featurizers.items():
            with attempt(ctx, featurizer.source.path()):
                declared.featurizer(name)
        for step in description.steps:
            with attempt(ctx, step.source.path(), of_key=True):
                if isinstance(step, d.Observe):
                    self._observe(step)
                else:
                    self._fit(step)
            for name in step.outputs if isinstance(step, d.Observe) else ():
                declared.outputs.setdefault(name, None)

    def _experiment(self, scope: d.Scope) -> Experiment:
        experiment = Experiment(self._declared, scope)
        experiment.check_everything()
        return experiment

    def _observe(self, step: d.Observe) -> None:
        experiment, made = self._experiment(step.scope), dict[str, object].fromkeys(step.outputs)
        for name, term in step.outputs.items():
            with self._problems.attempt(self._ctx, step.source.path("outputs", name), of_key=True):
                made[name] = experiment.value(term)
        self._declared.outputs |= made
        self._held_out.update(d.Name("outputs", name) for name in made if step.is_held_out)
        for save in step.saves:
            with self._problems.attempt(self._ctx, save.path) as span:
                values = [self._savable(name, experiment.value(term)) for name, term in save.values.items()]
                self._outputs.save_one(
                    save, values, self._site_of(save), span, self._problems.point.span(save.file_field)
                )
                if step.is_held_out or (self._held_out and not self._held_out.isdisjoint(save.values.values())):
                    self.held_out_saves.add(span)

    def _site_of(self, save: d.Save) -> str | None:
        """Gives the site for a saved featurizer's header: the one that the save has, or where it is first used."""
        term = next(iter(save.values.values()))
        if save.site or not isinstance(term, d.Name) or term.table not in ("featurizers", "fitted"):
            return save.site
        return next((use.site for use in self._declared.uses.get(term.name, ())), None)

    def _savable(self, name: str, value: object) -> object:
        if isinstance(value, Trainable) and not value.weights_by_width(self._ctx):
            if self._problems.errors:
                raise AlreadyReported
            message = f"No earlier step uses `{name}`, so it has no width yet."
            raise refusal("step_order", message, "Save it after a step that reads or writes through it.")
        return value

    def _fit(self, step: d.Fit) -> None:
        ctx, problems, reported = self._ctx, self._problems, len(self._problems.errors)
        training, terms = self._experiment(step.scope), []
        members = {name.name: self._trainable(name) for name in step.trained}
        # An earlier error may have left a gate without a width, so its mask is not asked for then.
        for term in step.objective if not problems.errors else ():
            with problems.attempt(ctx, step.source.path("objective")):
                terms.append(training.tensor(term))
        watched = step.watch and self._experiment(step.watch[0]).value(step.watch[1])
        problems.skip_if_refused(step.source)
        if len(problems.errors) > reported or len(terms) < len(step.objective):
            raise AlreadyReported
        loss = reduce(lambda total, term: binary(ctx, "+", total, term), terms)
        options = {key: training.value(own) for key, own in step.options}
        self._declared.trained.update(
            zip(members, fit(ctx, tuple(members.values()), minimize=loss, watch=watched, **options))
        )

    def _trainable(self, name: d.Name) -> object:
        if name.name not in self._declared.description.featurizers:
            raise AlreadyReported
        member = self._declared.featurizer(name.name)
        if isinstance(member, Featurizer) and not isinstance(member, Trainable):
            message, span = (
                f"`{name.name}` is a `{member.kind}`, which cannot be trained.",
                self._problems.point.span(name.path or ()),
            )
            raise refusal("wrong_type", message, "Name a `subspace` or a `gate`.", span)
        return member
