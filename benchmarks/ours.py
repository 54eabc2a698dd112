"""Runs one workload as `tracelang run` does, and prints its values and the time spent on the model."""

import json
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from rows import TABLES

from tracelang import executors
from tracelang.cli.main import main

HERE = Path(__file__).parent
DOCUMENTS = HERE.parent / "documents"
COMMANDS = {
    "ioi_heads": [DOCUMENTS / "ioi_heads.tl"],
    "ioi_residual": [DOCUMENTS / "ioi_residual.tl"],
    "last_token_heads": [DOCUMENTS / "ioi_heads.tl", "--set", "site=attention_z[layer, head=head] @ -1"],
    "mixed_rows": [HERE / "documents/mixed_rows.tl"],
    "das": [DOCUMENTS / "das.tl"],
    "steering": [DOCUMENTS / "steering.tl"],
    "plain_forward": [HERE / "documents/plain_forward.tl"],
}


def values_in(out):
    if (out / "values.safetensors").exists():
        import safetensors.torch

        return safetensors.torch.load_file(out / "values.safetensors")["value"].norm(dim=-1).flatten().tolist()
    tables = sorted(path for path in out.glob("*.json") if path.name != "run.json")
    if tables:
        return [row["value"] for row in json.loads(tables[0].read_text())]
    import csv

    rows = [row for path in sorted(out.glob("*.csv")) for row in csv.DictReader(path.read_text().splitlines(True))]
    return [row["value"] if row["metric"] == "reply" else float(row["value"]) for row in rows]


def measure(workload, folder):
    seconds = []

    def timed(*args, execute=executors.execute):
        start = time.perf_counter()
        outcome = execute(*args)
        seconds.append(time.perf_counter() - start)
        return outcome

    arguments = [*COMMANDS[workload], "--out", folder / "out"]
    if HERE in arguments[0].parents:
        for name, rows in TABLES.items():
            (folder / f"{name}.json").write_text(json.dumps(rows))
        arguments += ["--data-root", folder]
    with mock.patch.object(executors, "execute", timed):
        if main(["run", *map(str, arguments)]):
            raise SystemExit(1)
    return {"compute": sum(seconds), "values": values_in(folder / "out")}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(sys.argv[1], Path(scratch))))
