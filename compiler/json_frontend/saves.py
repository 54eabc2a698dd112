"""The files of a JSON document, point by point."""

from typing import Any

from tracelang.compiler.frontend.outputs import Outputs
from tracelang.compiler.ir.nodes import Tensor
from tracelang.compiler.manifest import Point, SavedFile, Series
from tracelang.errors import Span, TracelangError, refusal
from tracelang.grammar import json_plan as j
from tracelang.grammar import syntax as s


class PointOutputs(Outputs):
    """All the points share the program's outputs, and each has a folder of its own."""

    def save_one(self, save: j.Save, value: Any, site: str | None, value_span: Span, path_span: Span) -> None:
        if not isinstance(value, Tensor):
            self._save_checked(save, value, site, value_span, path_span)
            return

        def first_time() -> tuple[str, SavedFile, frozenset[str]]:
            self._save_checked(save, value, site, value_span, path_span)
            return *next(reversed(self.files.items())), frozenset(self._folders)

        # The checks see only the value's type and the paths so far, which most points have in common.
        alike = ("save", save.value, save.file_path, value_span, path_span, value.type, *self.files)
        key, file, folders = self.ctx.once(alike, first_time)
        name, axes, _, span = file.series[0]
        self.files[key] = _with(file, file.path, (Series(name, axes, (self._point((), value),), span),))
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
        files = [_moved(file, folder) if folder else file for file in self.files.values()]
        self.files.clear()
        self._folders.clear()
        return files


def _moved(file: SavedFile, folder: str) -> SavedFile:
    # The warnings about a sweep's results tell its points apart by `at`. Points that share their work count as one.
    series = [
        Series(name, axes, tuple([Point((output,), output, layout) for _, output, layout in points]), span)
        for name, axes, points, span in file.series
    ]
    return _with(file, f"{folder}/{file.path}", tuple(series))


def _with(file: SavedFile, path: str, series: tuple[Series, ...]) -> SavedFile:
    return SavedFile(path, series, *file[2:])
