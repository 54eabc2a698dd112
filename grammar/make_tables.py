"""Has Lark make the LALR tables of tl.lark. `make docs` writes them, so that no start has to wait for Lark."""

import json
import re
from pathlib import Path
from typing import Any

from lark import Lark
from lark.parsers.lalr_analysis import Shift

_STARTS = ["document", "lone_expression"]


def tables_text() -> str:
    lark = Lark(
        Path(__file__).with_name("tl.lark").read_text(encoding="utf-8"), parser="lalr", lexer="basic", start=_STARTS
    )
    table = lark.parse_interactive("", _STARTS[0]).parser_state.parse_conf.parse_table
    words = {each.name: each.pattern.value for each in lark.terminals if each.pattern.type == "str"}
    patterns = {each.name: each.pattern.value for each in lark.terminals if each.name not in words}
    states = {table.start_states[start]: at for at, start in enumerate(_STARTS)}
    rules: dict[tuple[str, int, str | None], int] = {}
    actions, gotos = [], []
    order = list(states)
    for state in order:  # Lark's own numbers differ from run to run
        own: dict[str, int] = {}
        for symbol, (action, target) in sorted(table.states[state].items(), key=lambda entry: entry[0]):
            if action is not Shift:
                own[symbol] = ~rules.setdefault(_rule(target), len(rules))
                continue
            if target not in states:
                order.append(target)
            own[symbol] = states.setdefault(target, len(states))
        actions.append({words.get(symbol, symbol): to for symbol, to in own.items() if symbol.isupper()})
        gotos.append({symbol: to for symbol, to in own.items() if not symbol.isupper()})
    kept = {each.name for rule in lark.rules for each in rule.expansion if not getattr(each, "filter_out", True)}
    fields = {
        "words": sorted(words.values()),
        "patterns": {name: re.sub(r"(?<!\\)\((?!\?)", "(?:", own) for name, own in sorted(patterns.items())},
        "kept": sorted(words.get(name, name) for name in kept),
        "starts": {start: [states[table.start_states[start]], states[table.end_states[start]]] for start in _STARTS},
        "rules": list(rules),
        "actions": actions,
        "gotos": gotos,
    }
    lines = (f'"{name}":{json.dumps(own, separators=(",", ":"))}' for name, own in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _rule(rule: Any) -> tuple[str, int, str | None]:
    name, length = str(rule.origin.name), len(rule.expansion)
    is_inlined = name.startswith("_") or (rule.options.expand1 and length == 1 and not rule.alias)
    return name, length, None if is_inlined else str(rule.alias or name)
