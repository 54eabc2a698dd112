"""Names each value by all that goes into it, so that equal work has one name in every document and process."""

import hashlib
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

from tracelang.compiler.ir.nodes import Node, walk
from tracelang.compiler.ir.types import TensorType


class Digests:
    """`context` is whatever else the values depend on: the model, its dtype, the code."""

    def __init__(self, roots: Iterable[Node], context: Any):
        self._known: dict[int, tuple[Any, bytes]] = {}  # by id, with the object, so that the id is not reused
        self._context = self._of(context)
        for node in walk(roots):  # from the leaves up, so that nothing recurses deeply
            self._of(node)

    def __getitem__(self, node: Node) -> str:
        return hashlib.sha256(self._context + self._of(node)).hexdigest()

    def _of(self, item: Any) -> bytes:
        if item is None or isinstance(item, bool | int | float | str | range):
            return ascii(item).encode() + b","
        if id(item) not in self._known:
            self._known[id(item)] = (item, b"#" + hashlib.sha256(self._content(item)).digest())
        return self._known[id(item)][1]

    def _content(self, item: Any) -> bytes:
        if isinstance(item, bytes):
            return b"bytes" + item
        parts: Iterable[Any]
        if isinstance(item, Node):
            parts = (*item.inputs, None, *item.key())
        elif isinstance(item, TensorType):  # its labels and positions describe the numbers, and do not change them
            parts = (*item.names, *(len(dim) for dim in item.dims), item.kind)
        elif is_dataclass(item):
            parts = (getattr(item, each.name) for each in fields(item))
        elif isinstance(item, tuple):
            parts = item
        else:
            raise TypeError(f"a {type(item).__name__} has no digest")
        return b"".join(map(self._of, (type(item).__name__, *parts)))
