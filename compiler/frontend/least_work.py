"""The least that a loop or a call must cost, so that one which is bound to pass a limit is refused before it starts.

Only what is certain counts: no branch, nothing after an `if` clause, an `and` or an `or`, and no loop whose length
cannot be told from here. Unless it is refused for another reason, evaluating it therefore costs at least this.
"""

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracelang import limits
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Builtin, Closure, is_list
from tracelang.compiler.frontend.builtins import BUILTINS, CONSTANTS
from tracelang.compiler.sweeps.swept import POINT_BYTES, Axis, Swept
from tracelang.grammar import syntax as s

Known = ChainMap[str, Any]  # a name whose value cannot be told from here is None

_ON_INTEGERS: dict[str, Callable[[int, int], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "..": range,
}


@dataclass(slots=True)
class Work:
    """Expressions evaluated, and what `limits.spend` is told."""

    steps: int = 0
    size: int = 0
    visits: int = 0

    def add(self, other: "Work", times: int = 1) -> None:
        self.steps += other.steps * times
        self.size += other.size * times
        self.visits += other.visits * times


class _Varying(NamedTuple):
    """All that is known of a value is that it has at least these axes."""

    axes: frozenset[Axis]


class LeastWork:
    def __init__(self, ctx: Context):
        self._ctx = ctx
        self._calls: dict[Closure, Work] = {}
        self._work = Work()  # of the body that is being looked at

    def of_call(self, function: Closure) -> Work:
        if function not in self._calls:
            own = function.definition
            known = _hiding(function.scope, (each.name for each in own.parameters))
            self._calls[function] = self._apart((*own.body, own.result), known)
        return self._calls[function]

    def of_round(self, pattern: s.Pattern | None, body: Iterable[s.Syntax], known: Known) -> Work:
        """`body` is a block, or the later clauses of a comprehension and then its item."""
        return self._apart(body, _hiding(known, s.names_in(pattern) if pattern else ()))

    def _apart(self, body: Iterable[s.Syntax], known: Known) -> Work:
        outer, self._work = self._work, Work()
        try:
            self._in_order(body, known)
            return self._work
        finally:
            self._work = outer

    def _in_order(self, body: Iterable[Any], known: Known) -> None:
        rest = iter(body)
        for node in rest:
            match node:
                case s.Binding():
                    value = self._value(node.value, known)
                    known.update({name.name: value if name is node.pattern else None for name in s.bound_by(node)})
                case s.Function():
                    known[node.name.name] = None
                case s.Write():
                    self._value(node.place, known)
                case s.If():
                    self._value(node.condition, known)
                case s.For():
                    self._loop(node.pattern, node.items, node.body, known)
                case s.Clause():
                    self._loop(node.pattern, node.value, rest, known)
                    return
                case _:
                    self._value(node, known)

    def _loop(self, pattern: s.Pattern | None, items: s.Expression, body: Iterable[s.Syntax], known: Known) -> None:
        value = self._value(items, known)
        if pattern is not None and (is_list(value) or isinstance(value, range)) and value:
            rounds = len(value[: limits.LIST_LENGTH.most])
            self._work.add(self.of_round(pattern, body, known), rounds)

    def _value(self, node: s.Expression, known: Known) -> Any:
        """Counts an expression, and gives its value as far as that can be told."""
        self._work.steps += 1
        match node:
            case s.Literal():
                return node.value
            case s.Name(name=name):
                if name in known:
                    return known[name]
                return CONSTANTS[name].value(self._ctx) if name in ("layers", "heads") else BUILTINS.get(name)
            case s.ListOf():
                return tuple(self._value(item, known) for item in node.items)
            case s.Chain() | s.Comparison():
                return self._operators(node, known)
            case s.Call():
                return self._call(node, known)
            case s.Unary():
                return self._lifted(node.operator, self._value(node.operand, known))
            case s.Comprehension():
                self._in_order((*node.clauses, node.item), known)
            case s.Conditional():
                self._value(node.condition, known)
            case s.Attribute():
                self._value(node.target, known)
            case s.Index():
                for each in (node.target, *(argument.value for argument in node.arguments)):
                    self._value(each, known)
        return None

    def _operators(self, node: s.Chain | s.Comparison, known: Known) -> Any:
        left = self._value(node.first, known)
        for name, operand in node.rest if isinstance(node, s.Chain) else node.rest[:1]:
            if name in ("and", "or"):
                return None
            right = self._value(operand, known)
            if name in ("in", "not in") and is_list(right):
                self._work.visits += len(right)
            if type(left) is type(right) is int and name in _ON_INTEGERS:
                left = _ON_INTEGERS[name](left, right) if left.bit_length() <= limits.INTEGER_BITS.most else None
            else:
                left = self._lifted(name, left, right)
        return left

    def _call(self, node: s.Call, known: Known) -> Any:
        function = self._value(node.function, known)
        arguments = [self._value(each.value, known) for each in node.arguments]
        if isinstance(function, Closure):
            self._work.add(self.of_call(function))
        if node.block is not None:
            self._in_order(node.block, known.new_child({"this": None}))
            return None
        is_positional = all(each.name is None for each in node.arguments)
        if function is BUILTINS["range"] and is_positional and list(map(type, arguments)) in ([int], [int, int]):
            return range(*arguments)
        return self._lifted(*arguments) if isinstance(function, Builtin) and function.lifting == "point" else None

    def _lifted(self, *operands: Any) -> _Varying | None:
        """Each operand is spread over the points of all their axes."""
        axes = frozenset(axis for each in operands if isinstance(each, Swept | _Varying) for axis in each.axes)
        if not axes:
            return None
        self._work.size += POINT_BYTES * len(operands) * math.prod(map(len, axes))
        return _Varying(axes)


def _hiding(known: Known, names: Iterable[s.Name]) -> Known:
    return known.new_child(dict.fromkeys(name.name for name in names))
