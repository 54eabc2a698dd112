"""The slots of a program, for all rows or for some."""

from typing import Any

from tracelang.runtime.core.values import Value, integers, select, size_of


class Frame:
    """A frame inside another sees the outer values cut to its own rows. `places` are those rows in the outer."""

    def __init__(self, outer: "Frame | None" = None, places: list[int] | None = None):
        self.values: dict[int, Any] = {}
        self.outer = outer
        self.places = places
        above = outer.rows if outer is not None else None
        self.rows: list[int] | None = (
            above if places is None else places if above is None else [above[at] for at in places]
        )

    def get(self, slot: int) -> Any:
        if slot in self.values or self.outer is None:
            return self.values[slot]
        value = self.outer.get(slot)
        if self.places is not None and isinstance(value, Value) and "row" in value.dims and size_of(value, "row") > 1:
            value = self.values[slot] = select(value, "row", integers(self.places))
        return value
