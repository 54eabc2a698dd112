"""The engines by name, for what must not wait for torch to load."""

from tracelang.errors import refusal, suggest

ENGINES = ("hooks", "nnterp", "ndif")


def check_engine(name: str) -> None:
    if name not in ENGINES:
        raise refusal("bad_value", f"There is no engine `{name}`.", suggest(str(name), ENGINES))
