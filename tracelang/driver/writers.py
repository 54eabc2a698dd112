"""Chooses the writer for a saved file by its extension."""

from collections.abc import Mapping
from functools import partial
from pathlib import PurePosixPath

from tracelang.ir.manifest import PAGE_FORMAT, PLOT_FORMATS, TABLE_FORMATS, SavedFile
from tracelang.runtime.saves.folder import Writer
from tracelang.runtime.saves.results import Finished
from tracelang.runtime.saves.tables import write_table
from tracelang.runtime.saves.tensors import write_tensors


def writer_for(file: SavedFile, finished: Finished, document: str, record: Mapping[str, object]) -> Writer:
    """Returns the file's writer. Only a page uses the `document`'s text and the `record` for `run.json`."""
    extension = PurePosixPath(file.path).suffix.lower()
    if extension in TABLE_FORMATS:
        return partial(write_table, file, finished, extension)
    if extension in PLOT_FORMATS:
        from tracelang.runtime.saves.figures.plots import write_plot  # Matplotlib is slow to import

        return partial(write_plot, file, finished, extension)
    if extension == PAGE_FORMAT:
        from tracelang.runtime.saves.figures.pages import write_page

        return partial(write_page, file, finished, document, record)
    return partial(write_tensors, file, finished)
