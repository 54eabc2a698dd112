"""Kills, full disks and no network."""

import json
import socket
import subprocess
import sys
from unittest import mock

import pytest
from conftest import ROOT

from tracelang.compiler.inputs.checkpoints import find_checkpoint
from tracelang.errors import DocumentError
from tracelang.runtime.saves import folder

NAMES = ["a.json", "deep/b.json"]
WRITER = """
import os, resource, signal, sys
from pathlib import Path
from tracelang.runtime.saves import folder

out, fault, countdown = Path(sys.argv[1]), sys.argv[2], [int(sys.argv[3])]

def faulty(real):
    def call(*arguments):
        countdown[0] -= 1
        if countdown[0] == 0 and fault == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        elif countdown[0] == 0:
            os.kill(os.getpid(), getattr(signal, fault))
        return real(*arguments)
    return call

signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync, os.replace = faulty(os.fsync), faulty(os.replace)
folder.prepare(out, [], ["a.json", "deep/b.json"], [])
folder.write_all(out, dict.fromkeys(["a.json", "deep/b.json"], folder.writer_of(b"new" * 100)), {})
"""


def write(out, content):
    folder.prepare(out, [], NAMES, [])
    folder.write_all(out, dict.fromkeys(NAMES, folder.writer_of(content)), {})


def files_in(out):
    return sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())


# Three files are staged, then three are renamed.
@pytest.mark.parametrize(("fault", "step"), [*(("SIGKILL", at) for at in (1, 4, 5, 6)), ("SIGINT", 2), ("SIGINT", 5), ("full", 1), ("full", 2)])  # fmt: skip
def test_each_file_is_old_or_new_and_there_is_no_record(tmp_path, fault, step):
    write(tmp_path, b"old")
    done = subprocess.run([sys.executable, "-c", WRITER, tmp_path, fault, str(step)], capture_output=True, text=True)
    assert done.returncode != 0
    assert fault != "full" or "Free some space" in done.stderr
    assert {(tmp_path / name).read_bytes() for name in NAMES} <= {b"old", b"new" * 100}
    assert not (tmp_path / "run.json").exists()
    assert fault == "SIGKILL" or files_in(tmp_path) == NAMES
    (tmp_path / ".mine.12345678.partial").touch()
    write(tmp_path, b"again")
    assert files_in(tmp_path) == [".mine.12345678.partial", *NAMES, "run.json"]


def test_a_link_that_appears_while_the_model_runs_is_not_followed(tmp_path):
    out, outside = tmp_path / "out", tmp_path / "outside"
    out.mkdir(), outside.mkdir()
    folder.prepare(out, [], NAMES, [])
    (out / "deep").symlink_to(outside)
    with pytest.raises(DocumentError, match="through a link"):
        folder.write_all(out, dict.fromkeys(NAMES, folder.writer_of(b"x")), {})
    assert files_in(outside) == []


def test_a_link_in_a_files_place_is_replaced_not_followed(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "theirs").write_text("theirs")
    (tmp_path / "out/a.json").symlink_to(tmp_path / "theirs")
    write(tmp_path / "out", b"ours")
    assert (tmp_path / "theirs").read_text() == "theirs"


def test_a_swept_value_cannot_leave_the_folder(lab, cli):
    values = json.dumps(["..", "../up", str(lab.folder / "absolute"), "a\\..\\..\\b", "~"])
    done = cli(
        "run",
        lab.write(f'sweep v in {values}\nsave x=(1 if v == "~" else 2) to "{{v}}/x.json"'),
        "--out",
        lab.folder / "a/out",
    )
    assert done.status == 0
    assert len(list(lab.folder.rglob("x.json"))) == len(list(lab.folder.glob("a/out/*/x.json"))) == 5


def test_a_cached_model_needs_no_network(cli, tmp_path):
    key, document = "openai-community/gpt2", ROOT / "documents/logit_lens.tl"
    find_checkpoint(key, "main", tmp_path).fetch_weights()
    commands = [("model", key), ("tokens", key, "a"), ("validate", document), ("explain", document)]
    with mock.patch.object(socket, "getaddrinfo") as asked, mock.patch.object(socket.socket, "connect") as dialled:
        assert [cli(*each).status for each in (*commands, ("run", document, "--out", tmp_path))] == [0] * 5
    assert not asked.called
    assert not dialled.called
