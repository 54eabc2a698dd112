"""Runs the grammar's LALR tables over a list of tokens, many times as fast as Lark's own parser would."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

TABLES_FILE = Path(__file__).with_name("tl.tables.json")
_END = "$END"

# A token's index; or a rule's name, the indices of its first and last tokens, and then each of its children.
Tree = int | tuple[Any, ...]


class Tables(NamedTuple):
    words: list[str]
    patterns: dict[str, str]
    kept: list[str]  # the kinds of token that become children
    starts: dict[str, tuple[int, int]]  # the first state and the last
    rules: list[
        tuple[str, int, str | None]
    ]  # a name, a length, and the tree's name unless the parent takes its children
    actions: list[dict[str, int]]  # by state and token: the state to shift to, or the rule to reduce by as `~index`
    gotos: list[dict[str, int]]  # by state and rule


class Unexpected(Exception):
    def __init__(self, at: int, expected: set[str]):
        self.at, self.expected = at, expected


@cache
def tables() -> Tables:
    return Tables(**json.loads(TABLES_FILE.read_bytes()))


def parse_tree(kinds: list[str], start: str) -> Tree:
    _, _, listed, starts, rules, actions, gotos = tables()
    (state, final), kept = starts[start], set(listed)
    stack: list[tuple[int, int, int]] = []  # for each symbol: the state before it, its first token and its first tree
    trees: list[Tree] = []
    for at, kind in enumerate([*kinds, _END]):
        while (action := actions[state].get(kind)) is not None and action < 0:
            rule, length, name = rules[~action]
            if length == 1 and name is None:
                state = _promoted(stack[-1][0], state, kind)
                continue
            if length > 1:
                del stack[1 - length :]
            elif not length:
                stack.append((state, at, len(trees)))
            before, first, children = stack[-1]
            state = gotos[before][rule]
            if name is not None:
                trees[children:] = ((name, first, at - 1, *trees[children:]),)
        if action is None:
            break
        stack.append((state, at, len(trees)))
        state = action
        if kind in kept:
            trees.append(at)
    if state != final:
        states = [*(before for before, _, _ in stack), state]
        raise Unexpected(at, {kind for kind in actions[state] if _would_take(states.copy(), kind)})
    return trees[0]


@cache
def _promoted(before: int, state: int, kind: str) -> int:
    """The state after all reductions that only rename a symbol. A number goes through a dozen to be an expression."""
    own = tables()
    while (action := own.actions[state].get(kind, 0)) < 0:
        rule, length, name = own.rules[~action]
        if length != 1 or name is not None:
            break
        state = own.gotos[before][rule]
    return state


def _would_take(states: list[int], kind: str) -> bool:
    own = tables()
    while (action := own.actions[states[-1]].get(kind)) is not None and action < 0:
        rule, length, _ = own.rules[~action]
        del states[len(states) - length :]
        states.append(own.gotos[states[-1]][rule])
    return action is not None
