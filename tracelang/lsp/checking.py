"""When documents are checked: at each edit, and when something that they read has changed."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tracelang.lsp.analysis import Analysis, Superseded, analyse
from tracelang.lsp.project import Project
from tracelang.lsp.text import Text

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.5
_NEW_OBJECTS_WHEN_IDLE, _NEW_OBJECTS_WHEN_BUSY = 20_000, 2_000_000  # before garbage is collected


@dataclass
class OpenDocument:
    text: Text
    version: int
    check: "asyncio.Task[None] | None" = None
    analysis: Analysis | None = None  # the latest that was finished, which may be of an older text


class Checker:
    """The compiler runs on one thread of its own, so the server goes on listening, and a newer edit can stop it."""

    def __init__(self, project: Project, publish: Callable[[OpenDocument, Analysis], None]):
        self.documents: dict[str, OpenDocument] = {}
        self._project, self._publish = project, publish
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._watching: asyncio.Task[None] | None = None

    async def on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def update(self, text: Text, version: int) -> None:
        previous = self.documents.get(text.uri)
        document = self.documents[text.uri] = OpenDocument(
            text, version, analysis=previous.analysis if previous else None
        )
        document.check = asyncio.create_task(self._check(document))
        if self._watching is None:
            self._watching = asyncio.create_task(self._watch())
            # A graph is many small objects that all stay alive, so collecting during a check only costs time.
            gc.freeze()
            gc.set_threshold(_NEW_OBJECTS_WHEN_BUSY)

    async def _check(self, document: OpenDocument) -> None:
        def is_stale() -> bool:
            return self.documents.get(document.text.uri) is not document

        try:
            analysis = await self.on_thread(analyse, self._project, document.text, document.analysis, is_stale)
        except Superseded:
            return
        if not is_stale():
            self._publish(document, analysis)
            document.analysis = analysis

    async def current(self, uri: str) -> Analysis | None:
        """The check of the newest text, once it is done. None for a file that is not one of ours."""
        while (document := self.documents.get(uri)) and document.check:
            await asyncio.shield(document.check)  # cancelling a request must not cancel the check
            if self.documents.get(uri) is document:
                return document.analysis
        return None

    async def _watch(self) -> None:
        """By looking, since not every editor reports changes, and none reports those outside its workspace."""
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            is_idle = all(each.check and each.check.done() for each in self.documents.values())
            if is_idle and gc.get_count()[0] > _NEW_OBJECTS_WHEN_IDLE:
                gc.collect()
            for uri, document in list(self.documents.items()):
                if document.check and document.check.done() and document.analysis:
                    changed = await asyncio.to_thread(document.analysis.inputs.has_changed)
                    if changed and self.documents.get(uri) is document:
                        self.update(document.text, document.version)

    def stop(self) -> None:
        self.documents.clear()
        self._thread.shutdown(wait=False, cancel_futures=True)
