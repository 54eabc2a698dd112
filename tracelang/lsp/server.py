"""The language server itself, which routes each request of the protocol to the module that answers it."""

import asyncio
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from lsprotocol import types
from pygls import uris
from pygls.exceptions import JsonRpcException, PyglsError
from pygls.lsp.server import LanguageServer

from tracelang import __version__
from tracelang.compiler.inputs.text import with_plain_line_ends
from tracelang.errors import TracelangError
from tracelang.grammar.formatter import format_document
from tracelang.grammar.json_format.formatter import format_json
from tracelang.lsp import completion, diagnostics, hover, json_features, lenses, symbols
from tracelang.lsp.analysis import Analysis, Checker, OpenDocument
from tracelang.lsp.json_outline import is_experiment
from tracelang.lsp.project import Project, real
from tracelang.lsp.text import Text

T = TypeVar("T")

_SECONDS_BEFORE_LENSES = 0.25  # counting the work takes as long as a check, and must not delay the next one


class _AtCursor(Protocol):
    text_document: types.TextDocumentIdentifier
    position: types.Position


class Server(LanguageServer):
    def __init__(self) -> None:
        # Ask for whole texts, because pygls misplaces a partial change after a character such as U+2028.
        super().__init__("tracelang", __version__, text_document_sync_kind=types.TextDocumentSyncKind.Full)
        self.project = Project()
        self.checker = Checker(self.project, self._publish)
        self.shows_explanations = False  # whether the client opens the text that the explain command returns
        self.was_shut_down = False

    def _publish(self, document: OpenDocument, analysis: Analysis) -> None:
        found = diagnostics.published(self.project, analysis)
        self.text_document_publish_diagnostics(
            types.PublishDiagnosticsParams(document.text.uri, found, document.version)
        )
        workspace = self.client_capabilities.workspace
        inputs_changed = document.analysis is not None and document.analysis.text is document.text
        if inputs_changed and workspace and workspace.code_lens and workspace.code_lens.refresh_support:
            self.workspace_code_lens_refresh(None)

    def path_of(self, uri: str) -> Path:
        """Gives a buffer's path. One that was never saved is placed in the workspace's folder."""
        on_disk = uris.to_fs_path(uri) if uri.startswith("file:") else None
        return Path(on_disk) if on_disk else next(iter(self.project.roots), Path.cwd()) / uri.replace("/", "_")

    def check(self, uri: str, version: int) -> None:
        buffer = self.workspace.get_text_document(uri)
        text = Text(self.path_of(uri), uri, with_plain_line_ends(buffer.source), self.project.codec)
        is_json = text.is_json or (buffer.language_id or "").startswith("json")
        if not is_json or uri in self.checker.documents or is_experiment(text):
            self.project.buffers[real(text.path)] = text
            self.checker.update(text, version)

    def text_of(self, identifier: types.TextDocumentIdentifier) -> Text | None:
        document = self.checker.documents.get(identifier.uri)
        return document.text if document else None

    async def at_cursor(
        self, params: _AtCursor, in_tl: Callable[..., T], in_json: Callable[..., T], *more: object
    ) -> T | None:
        """Answers a request from the newest check, with the function for the document's syntax."""
        analysis = await self.checker.current(params.text_document.uri)
        if analysis is None:
            return None
        answer = in_json if analysis.text.is_json else in_tl
        return await self.checker.on_thread(
            answer, self.project, analysis, analysis.text.cursor(params.position), *more
        )

    def report_server_error(self, error: Exception, source: type[PyglsError] | type[JsonRpcException]) -> None:
        if getattr(error, "code", None) != types.LSPErrorCodes.RequestFailed.value:  # the reply itself says why
            super().report_server_error(error, source)


server = Server()


@server.feature(types.INITIALIZE)
def initialize(ls: Server, params: types.InitializeParams) -> None:
    options = params.initialization_options if isinstance(params.initialization_options, dict) else {}
    folders = [folder.uri for folder in params.workspace_folders or ()] or [params.root_uri or ""]
    ls.project.roots = [ls.path_of(uri) for uri in folders if uri.startswith("file:")]
    ls.project.codec = ls.workspace.position_codec
    ls.project.engine = str(options.get("engine") or ls.project.engine)
    if options.get("dataRoot"):
        ls.project.data_root = next(iter(ls.project.roots), Path.cwd()) / Path(str(options["dataRoot"])).expanduser()
    ls.shows_explanations = bool(options.get("showsExplanations"))


@server.feature(types.SHUTDOWN)
def shutdown(ls: Server, _: None) -> None:
    ls.was_shut_down = True


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def opened_or_changed(ls: Server, params: types.DidChangeTextDocumentParams) -> None:
    ls.check(params.text_document.uri, params.text_document.version)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def closed(ls: Server, params: types.DidCloseTextDocumentParams) -> None:
    if document := ls.checker.documents.pop(params.text_document.uri, None):
        ls.project.buffers.pop(real(document.text.path), None)
        ls.text_document_publish_diagnostics(types.PublishDiagnosticsParams(document.text.uri, []))


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=[".", '"']))
async def complete(ls: Server, params: types.CompletionParams) -> list[types.CompletionItem] | None:
    return await ls.at_cursor(params, completion.complete, json_features.complete)


@server.feature(types.TEXT_DOCUMENT_SIGNATURE_HELP, types.SignatureHelpOptions(trigger_characters=["(", ",", "=", "{"]))
def signature_help(ls: Server, params: types.SignatureHelpParams) -> types.SignatureHelp | None:
    text = ls.text_of(params.text_document)
    if text is None:
        return None
    cursor = text.cursor(params.position)
    if text.is_json:
        return json_features.signature_help(text, cursor)
    return completion.signature_help(ls.project, text, cursor)


@server.feature(types.TEXT_DOCUMENT_HOVER)
async def hover_at(ls: Server, params: types.HoverParams) -> types.Hover | None:
    return await ls.at_cursor(params, hover.hover, json_features.hover)


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
async def definition(ls: Server, params: types.DefinitionParams) -> types.Location | None:
    return await ls.at_cursor(params, symbols.definition, json_features.definition)


@server.feature(types.TEXT_DOCUMENT_REFERENCES)
async def references(ls: Server, params: types.ReferenceParams) -> list[types.Location] | None:
    return await ls.at_cursor(params, symbols.references, json_features.references, params.context.include_declaration)


@server.feature(types.TEXT_DOCUMENT_PREPARE_RENAME)
async def prepare_rename(ls: Server, params: types.PrepareRenameParams) -> types.Range | None:
    return await ls.at_cursor(
        params,
        lambda project, analysis, cursor: analysis.text.range(symbols.renamable(project, analysis, cursor).span),
        lambda _, analysis, cursor: analysis.text.range(json_features.renamable(analysis.text, cursor)[0].inner),
    )


@server.feature(types.TEXT_DOCUMENT_RENAME)
async def rename(ls: Server, params: types.RenameParams) -> types.WorkspaceEdit | None:
    return await ls.at_cursor(params, symbols.rename, json_features.rename, params.new_name)


@server.feature(types.TEXT_DOCUMENT_DOCUMENT_SYMBOL)
def document_symbols(ls: Server, params: types.DocumentSymbolParams) -> list[types.DocumentSymbol] | None:
    text = ls.text_of(params.text_document)
    return (json_features if text.is_json else symbols).document_symbols(text) if text else None


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def formatting(ls: Server, params: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    text = ls.text_of(params.text_document)
    if text is None:
        return None
    try:
        formatted = (format_json if text.is_json else format_document)(text.content, str(text.path))
    except TracelangError as error:
        if error.fields["code"] == "internal_error":
            raise symbols.cannot(error.message) from error
        return None  # the syntax error is underlined already, and many editors format at each save
    if "\r\n" in ls.workspace.get_text_document(text.uri).source and formatted != text.content:
        formatted = formatted.replace("\n", "\r\n")
    return [] if formatted == text.content else [types.TextEdit(text.range(text.whole), formatted)]


@server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([types.CodeActionKind.QuickFix]))
async def code_actions(ls: Server, params: types.CodeActionParams) -> list[types.CodeAction] | None:
    analysis = await ls.checker.current(params.text_document.uri)
    return diagnostics.quick_fixes(ls.project, analysis, params.range) if analysis else None


@server.feature(types.TEXT_DOCUMENT_CODE_LENS)
async def code_lenses(ls: Server, params: types.CodeLensParams) -> list[types.CodeLens] | None:
    uri = params.text_document.uri
    while analysis := await ls.checker.current(uri):
        await asyncio.sleep(_SECONDS_BEFORE_LENSES)
        found = []
        for make_lens in lenses.lens_makers(analysis):
            if ls.text_of(params.text_document) is not analysis.text:
                break
            found.append(await ls.checker.on_thread(make_lens))
        if ls.text_of(params.text_document) is analysis.text:
            return found
    return None


@server.command(lenses.EXPLAIN)
async def explain(ls: Server, uri: str) -> str:
    analysis = await ls.checker.current(uri)
    if analysis is None:
        raise symbols.cannot("This is not an open Tracelang document.")
    text = await ls.checker.on_thread(lenses.explanation, analysis)
    if not ls.shows_explanations:
        ls.window_show_message(types.ShowMessageParams(types.MessageType.Info, text))
    return text


def serve() -> bool:
    """Serves until the client leaves. Returns whether the client asked for a shutdown first."""
    logging.getLogger("pygls").setLevel(logging.ERROR)
    channel, sys.stdout = sys.stdout.buffer, sys.stderr  # a stray `print` would break the protocol
    try:
        server.start_io(stdout=channel)
    finally:
        server.checker.stop()
    return server.was_shut_down
