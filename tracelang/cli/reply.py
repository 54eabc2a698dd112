"""The reply that every verb returns, and the exit statuses."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tracelang.driver.render import render_all
from tracelang.errors import Diagnostic

DONE, REFUSED, EXPECT_FAILED, INTERRUPTED = 0, 1, 3, 130  # argparse exits with 2 on bad usage


@dataclass
class Reply:
    """A verb's output. `result` goes to stdout and `remarks` to stderr. `keys` are what the verb adds to `--json`."""

    status: int
    result: str = ""
    remarks: str = ""
    diagnostics: list[Diagnostic] = field(default_factory=list)
    keys: Mapping[str, object] = field(default_factory=dict)

    def to_json(self) -> dict[str, object]:
        text = "\n".join(filter(None, [self.result, self.remarks])) if self.status == REFUSED else self.result
        return {
            "ok": self.status == DONE,
            "text": text,
            **self.keys,
            "diagnostics": [d.to_json() for d in self.diagnostics],
        }


def refused(diagnostics: list[Diagnostic], texts: dict[str, str]) -> Reply:
    return Reply(REFUSED, remarks=render_all(diagnostics, texts), diagnostics=diagnostics)
