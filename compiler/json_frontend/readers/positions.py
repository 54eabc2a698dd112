"""Translates the positions of every JSON format into terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tracelang import limits
from tracelang.compiler.json_frontend.base.description import Cells, Name, Term, call, chained
from tracelang.compiler.json_frontend.base.problems import unknown_name
from tracelang.compiler.positions.position import SliceValue
from tracelang.errors import TracelangError, listing, refusal
from tracelang.grammar.json_format import plan as j
from tracelang.grammar.json_format import protocol4 as v4
from tracelang.grammar.json_format.protocol import AnyPosition

PROMPT, CONTENT, GENERATED = (Name("constants", name) for name in ("prompt", "content", "generated"))
AFTER_CHAT_PREFIX = call("after", call("before", call("segment", "user")))
Written = int | j.Where | v4.Position

_CUTS = ("index", "span", "last", "all", "indices")
_SELECTORS = (*_CUTS, "variable", "column", "segment", "union", "intersection", "before", "after", "between")


def _bad(message: str, remedy: str) -> TracelangError:
    return refusal("bad_position", message, remedy)


def as_any(pos: Written) -> AnyPosition:
    """Gives a position all the fields of every format."""
    if isinstance(pos, int):
        return AnyPosition.model_construct(index=pos)
    return AnyPosition.model_construct(pos.model_fields_set, **vars(pos)).written_at(pos.path())


def in_generated_frame(pos: Written) -> bool:
    """Tells whether a position is in causalab-mini's generated frame, where index 0 is the prompt's last token."""
    return isinstance(pos, j.Where) and (pos.frame == "generated" or (pos.scope or j.Anchor()).segment == "eos")


def new_tokens_for(pos: Written) -> int:
    """Says how many tokens a run must generate for a position with `generated`. The last one is never consumed."""
    return pos.generated.max_new_tokens + 1 if isinstance(pos, v4.Position) and pos.generated else 0


def has_fixed_width(pos: Written) -> bool:
    if isinstance(pos, int) or pos.span is None:
        return isinstance(pos, int) or not pos.all
    start, stop = pos.span
    return not (start >= 0 > stop or start < 0 < stop)


@dataclass(frozen=True)
class Positions:
    """What a document's positions count in. `term` raises a refusal that has no span yet."""

    whole: Term  # the tokens within which a position with no scope counts
    counts_back_in_prompt: bool  # a negative index may reach tokens before `whole`
    segments: Mapping[str, Term | v4.Column] | None = None  # None stands for the turns of a conversation
    spellings: tuple[str, ...] = field(default=("index", "span", "last", "all"))  # the selectors, for a remedy

    def term(self, written: Written, role: str, is_written: bool, generates: bool) -> Term:
        pos = as_any(written)
        given = [name for name in _SELECTORS if getattr(pos, name) is not None and getattr(pos, name) is not False]
        if len(given) != 1:
            names = ", ".join(self.spellings[:-1]) + f" and {self.spellings[-1]}"
            message = f"A position has exactly one of {names}. This has {listing(given) or 'none'}."
            raise _bad(message, "Keep one." if given else 'Add one, such as `"index": -1` or `"all": true`.')
        if pos.span is not None and pos.span[0] >= pos.span[1] and not pos.span[0] >= 0 > pos.span[1]:
            raise _bad("This span is empty.", "Give `[a, b]` with a below b; b itself is not included.")
        if (pos.scope or pos.relative_to) and (given[0] not in _CUTS or (pos.scope and pos.relative_to)):
            raise _bad("Only indices are counted in a `scope`, or else `relative_to` a text.", "Remove one of them.")
        if pos.generated:
            return self._in_continuation(pos, pos.generated.max_new_tokens, given[0], is_written)
        if in_generated_frame(pos):
            _check_generated(pos, is_written, generates)
        if given[0] in _CUTS:
            return self._counted(pos, role)
        if given[0] in ("variable", "column", "segment"):
            return self._anchor(pos, role, None)
        inner = getattr(pos, given[0])
        members = list(inner) if isinstance(inner, list | tuple) else [inner]
        if any(each.generated or each.alignment for each in members):
            raise _bad("A part of a position has no `generated` or `alignment` of its own.", "Remove that.")
        terms = [self.term(each, role, is_written, False) for each in members]
        if operator := {"union": "|", "intersection": "@"}.get(given[0]):
            return chained(operator, terms)
        return call(given[0], *terms)

    def _counted(self, pos: AnyPosition, role: str) -> Term:
        if pos.relative_to:
            anchor, (start, stop) = self._anchor(pos.relative_to, role, None), pos.span or (0, 0)
            limits.LIST_LENGTH.check(stop - start)
            offsets = [pos.index] if pos.index is not None else pos.indices or range(start, stop)
            if not offsets or 0 in offsets:
                remedy = "Use 1 for the token after the text and -1 for the one before it, or count in a `scope`."
                raise _bad("`relative_to` takes indices other than 0.", remedy)
            tokens = (call("[]", call("after" if n > 0 else "before", anchor), n - (n > 0)) for n in offsets)
            return chained("|", tokens)
        frame = GENERATED if in_generated_frame(pos) else None
        within = self._anchor(pos.scope, role, frame) if pos.scope else frame
        if within is not None:
            return _cut(within, pos)
        counts_back = max(pos.indices or [(pos.span or (pos.index or 0,))[0]]) < 0
        if pos.index == -1 or (counts_back and self.counts_back_in_prompt):
            return _cut(PROMPT, pos)
        if pos.indices and min(pos.indices) < 0 and self.counts_back_in_prompt:
            tokens = (call("[]", PROMPT if index < 0 else self.whole, index) for index in pos.indices)
            return chained("|", tokens)
        return _cut(self.whole, pos)

    def _anchor(self, anchor: j.Anchor, role: str, within: Term | None) -> Term:
        column = anchor.column if isinstance(anchor, v4.Anchor) else None
        if anchor.segment is not None:
            within = self._segment(anchor.segment, role)
        if column is not None:
            within = call("text", Cells(role, column, path=anchor.path("column")), within=within)
        if anchor.variable is not None:
            within = call("var", anchor.variable, within=within)
        if within is None or within is GENERATED:
            raise _bad("This scope names nothing.", "Give it a `variable`, a `segment` or both, or remove it.")
        return within

    def _segment(self, name: str, role: str) -> Term:
        if self.segments is None:
            turn, _, nth = name.strip().removesuffix("]").partition("[")
            if nth and not nth.removeprefix("-").isdecimal():
                raise _bad(f"There is no segment `{name}`.", "Use system, user or assistant; `user[1]` is the second.")
            return call("segment", turn, nth=int(nth) if nth else None)
        if name not in self.segments:
            raise unknown_name(name, self.segments, "segment")
        own = self.segments[name]
        return call("text", Cells(role, own.column, path=own.path("column"))) if isinstance(own, v4.Column) else own

    def _in_continuation(self, pos: AnyPosition, count: int, selector: str, is_written: bool) -> Term:
        """The protocol's index j is the pass that consumes new token j, which is `generated[j + 1]`."""
        if is_written:
            raise _bad("A write cannot be in generated text.", "Give its model `writes_during_generation`.")
        in_whole = pos.relative_to is None and (pos.scope is None or vars(pos.scope) == vars(_CONTINUATION))
        if selector not in ("index", "span", "all", "variable") or not in_whole or pos.alignment:
            raise _bad("`generated` goes only with `index`, `span`, `all` or `variable`.", "Remove the rest.")
        if pos.variable:
            return call("+", call("var", pos.variable, nth=0, within=call("[]", GENERATED, SliceValue(None, count))), 1)
        if pos.index is not None and not -count <= pos.index < count:
            raise _bad(f"Only {count} tokens are generated.", "Raise `max_new_tokens`, or use a smaller index.")
        if pos.index is not None and pos.index >= 0:
            return call("[]", GENERATED, pos.index + 1)
        window = call("[]", GENERATED, SliceValue(1, count + 1))
        if pos.span:  # it is cut at the row's end
            return call("[]", window, SliceValue(pos.span[0], pos.span[1] or None))
        return _cut(window, pos)


_CONTINUATION = v4.Anchor.model_construct(segment="continuation")


def _cut(within: Term, pos: AnyPosition) -> Term:
    if pos.all:
        return within
    if pos.index is not None or pos.indices:
        return call("[]", within, tuple(pos.indices) if pos.indices else pos.index or 0)
    start, stop = pos.span or (-(pos.last or 0), 0)
    if not has_fixed_width(pos):
        return call("[]", within, SliceValue(start, stop))
    # The indices are listed, because a slice would silently give a short row fewer tokens.
    limits.LIST_LENGTH.check(stop - start)
    return call("[]", within, start if stop - start == 1 else tuple(range(start, stop)))


def _check_generated(pos: AnyPosition, is_written: bool, generates: bool) -> None:
    scope = pos.scope or j.Anchor()
    if not generates:
        remedy = "Give the intervention a `decode`, or use it in a step that generates."
        raise _bad("This position is in generated text, and nothing is generated.", remedy)
    if scope.segment == "eos" and (scope.variable or ("frame" in pos.model_fields_set and pos.frame == "prompt")):
        raise _bad("`eos` is one position of the generated frame.", "Give it no `variable`, and no other `frame`.")
    if scope.segment not in (None, "eos"):
        raise _bad("A chat turn is part of the prompt, not of the generated frame.", "Remove `frame`, or `segment`.")
    if is_written and (pos.scope is not None or not (pos.all or (pos.index is not None and pos.index >= 0))):
        message = "This position is known only once generation has ended, and a write cannot wait for that."
        raise _bad(message, "Use an `index` of 0 or more, or `all`, with no `scope`.")
