"""Reads the options of the `model` statement."""

from typing import Any

from tracelang.compiler.frontend.base.context import ModelOptions
from tracelang.errors import Span, refusal, suggest
from tracelang.grammar import syntax as s

CHOICES: dict[str, tuple[str | bool, ...] | None] = {
    "revision": None,
    "dtype": ("fp32", "bf16", "fp16"),
    "bos": (True, False),
    "attn": ("eager", "sdpa"),
}


def model_options(document: s.Document, file: str) -> tuple[ModelOptions, Span]:
    statements = [statement for statement in document if isinstance(statement, s.Model)]
    if not statements:
        remedy = 'Start it with a line such as `model "openai-community/gpt2"`.'
        raise refusal("bad_model_statement", "The document names no model.", remedy, Span(file, 1, 1, 1, 2))
    if len(statements) > 1:
        remedy = "Keep one. To compare models, run it again with `--set model.key=…`."
        raise refusal("bad_model_statement", "A document has one model.", remedy, statements[1].span)
    options = {str(option.name): _option(option) for option in statements[0].options}
    return ModelOptions(statements[0].key, **options), statements[0].span


def _option(option: s.Argument) -> Any:
    name, value = str(option.name), option.value.value if isinstance(option.value, s.Literal) else None
    if name not in CHOICES:
        raise refusal("bad_model_statement", f"`model` has no option `{name}`.", suggest(name, CHOICES), option.span)
    choices = CHOICES[name]
    if isinstance(value, str) if choices is None else type(value) is type(choices[0]) and value in choices:
        return value
    written = [f'"{each}"' if isinstance(each, str) else str(each).lower() for each in choices or ()]
    remedy = f"Write {' or '.join(written) or 'a string in quotes'}."
    raise refusal("bad_model_statement", f"`{name}` cannot be this.", remedy, option.value.span)
