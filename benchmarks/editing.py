"""How long the language server takes from an edit to its diagnostics, for each document in documents/."""

import asyncio
import statistics
import sys
import time
from pathlib import Path

import psutil
from lsprotocol import types
from pytest_lsp import ClientServerConfig, LanguageClient

EDITS = 9


async def milliseconds(client: LanguageClient, server: psutil.Process, path: Path) -> tuple[float, float]:
    """The median on the clock, and the mean of the server's CPU time. Each edit moves every line."""
    text, uri, waits = path.read_text(encoding="utf-8"), path.as_uri(), []
    client.text_document_did_open(types.DidOpenTextDocumentParams(types.TextDocumentItem(uri, "tracelang", 0, text)))
    await client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    cpu = sum(server.cpu_times()[:2])
    for version in range(1, EDITS + 1):
        changes = [types.TextDocumentContentChangeWholeDocument("\n" * version + text)]
        start = time.perf_counter()
        client.text_document_did_change(
            types.DidChangeTextDocumentParams(types.VersionedTextDocumentIdentifier(version, uri), changes)
        )
        await client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        waits.append(time.perf_counter() - start)
    if client.diagnostics[uri]:
        raise SystemExit(f"{path.name} was not checked in full: {client.diagnostics[uri][0].message}")
    return 1000 * statistics.median(waits), 1000 * (sum(server.cpu_times()[:2]) - cpu) / EDITS


async def main() -> None:
    client = await ClientServerConfig([sys.executable, "-m", "tracelang", "lsp"]).start()
    try:
        await client.initialize_session(types.InitializeParams(types.ClientCapabilities()))
        (server,) = psutil.Process().children()
        for path in sorted((Path(__file__).resolve().parents[1] / "documents").glob("*.*")):
            if path.suffix in (".tl", ".json"):
                wall, cpu = await milliseconds(client, server, path)
                print(f"{path.name:<26}{wall:5.0f} ms{cpu:7.0f} ms of CPU")
    finally:
        await client.shutdown_session()
        await client.stop()


if __name__ == "__main__":
    asyncio.run(main())
