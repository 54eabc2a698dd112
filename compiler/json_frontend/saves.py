"""The files of a JSON document, point by point."""

from typing import Any

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.outputs import Outputs
from tracelang.errors import Span, TracelangError, refusal
from tracelang.grammar import syntax as s
from tracelang.grammar.json_format import plan as j
from tracelang.ir.manifest import Point, SavedFile, Series
from tracelang.ir.nodes import Tensor


class PointOutputs(Outputs):
    """All the points share the program's outputs, and each has a folder of its own."""

    def __init__(self, ctx: Context):
        super().__init__(ctx)
        self._own: dict[str, Point] = {}  # by the key of a file that was made for another point: what it holds here

    def save_one(self, save: j.Save, value: Any, site: str | None, value_span: Span, path_span: Span) -> None:
        if not isinstance(value, Tensor):
            self._save_checked(save, value, site, value_span, path_span)
            return

        def first_time() -> tuple[str, SavedFile, frozenset[str]]:
            self._save_checked(save, value, site, value_span, path_span)
            return *next(reversed(self.files.items())), frozenset(self._folders)

        # The checks see only the value's type and the paths so far, which most points have in common.
        alike = ("save", save.value, save.file_path, value_span, path_span, value.type, *self.files)
        key, file, folders = self.ctx.memo(alike, first_time)
        self.files[key] = file
        self._own[key] = self._point((), value)
        self._folders |= folders

    def _save_checked(self, save: j.Save, value: Any, site: str | None, value_span: Span, path_span: Span) -> None:
        if "{" in save.file_path or "}" in save.file_path:
            remedy = "Use a plain path. Each sweep point is saved in a folder of its own."
            raise refusal("bad_save", "A `file_path` cannot hold braces.", remedy, path_span)
        named = s.Argument(value_span, save.value, s.Name(value_span, save.value))
        try:
            self.save(s.Save(path_span, (named,), (s.Literal(path_span, save.file_path),), ()), [value], {})
        except TracelangError as error:
            error.span = error.span or path_span
            raise
        key, file = next(reversed(self.files.items()))
        if file.bundle is not None and site is not None:
            self.files[key] = file._replace(bundle=file.bundle._replace(header=file.bundle.header | {"site": site}))

    def take_files(self, folder: str) -> list[SavedFile]:
        """Those saved since the last call, moved into this folder."""
        files = [_moved(file, self._own.pop(key, None), folder) for key, file in self.files.items()]
        self.files.clear()
        self._folders.clear()
        return files


def _moved(file: SavedFile, own: Point | None, folder: str) -> SavedFile:
    series = file.series if own is None else tuple(Series(each.name, (), (own,), each.span) for each in file.series)
    return SavedFile(f"{folder}/{file.path}" if folder else file.path, series, *file[2:])
