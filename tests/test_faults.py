"""Kills, full disks, other runs, files that are in the way, and no network."""

import json
import socket
import subprocess
import sys
from unittest import mock

import pytest
from conftest import ROOT

from tracelang.compiler.inputs.checkpoints.files import find_checkpoint
from tracelang.errors import DocumentError, EngineError
from tracelang.runtime.saves import folder
from tracelang.runtime.saves.folder import UNFINISHED

NAMES = ["document.tl", "deep/b.json"]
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
with folder.claimed(out, [], dict.fromkeys(["document.tl", "deep/b.json"], b"new" * 100), []) as held:
    os.fsync, os.replace = faulty(os.fsync), faulty(os.replace)
    held.write_all(dict.fromkeys(["document.tl", "deep/b.json"], folder.writer_of(b"new" * 100)), {"produced_by": ""})
"""


def write(out, content):
    with folder.claimed(out, [], dict.fromkeys(NAMES, content), []) as held:
        held.write_all(dict.fromkeys(NAMES, folder.writer_of(content)), {"produced_by": ""})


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
    assert fault == "SIGKILL" or files_in(tmp_path) == sorted([UNFINISHED, *NAMES])
    (tmp_path / ".mine.12345678.partial").touch()
    write(tmp_path, b"again")
    assert files_in(tmp_path) == sorted([".mine.12345678.partial", *NAMES, "run.json"])


def test_a_second_run_is_refused_while_the_first_is_writing_and_harms_nothing(tmp_path):
    seen = []

    def start_another(stream):
        before = files_in(tmp_path)
        seen.append(subprocess.run([sys.executable, "-c", WRITER, tmp_path, "none", "0"], capture_output=True))
        with pytest.raises(EngineError, match="Another run is using"):
            write(tmp_path, b"in this process")
        assert files_in(tmp_path) == before
        stream.write(b"first")

    with folder.claimed(tmp_path, [], dict.fromkeys(NAMES, b"first"), []) as held:
        held.write_all({NAMES[0]: folder.writer_of(b"first"), NAMES[1]: start_another}, {"produced_by": ""})
    assert b"Another run is using" in seen[0].stderr
    assert [(tmp_path / name).read_bytes() for name in NAMES] == [b"first"] * 2
    assert files_in(tmp_path) == sorted([*NAMES, "run.json"])
    write(tmp_path, b"after it")


def test_the_folder_is_held_while_the_model_runs_and_a_failed_run_leaves_none(lab, cli):
    out, document = lab.folder / "new/out", lab.write('save x=1 to "x.json"')

    def start_another(*_):
        with pytest.raises(EngineError, match="Another run is using"):
            write(out, b"second")
        raise KeyboardInterrupt

    with mock.patch("tracelang.driver.running._compute", start_another):
        assert cli("run", document, "--out", out).status == 130
    assert not (lab.folder / "new").exists()


@pytest.mark.parametrize(
    ("name", "content"), [("document.tl", "# mine"), ("run.json", '{"written": []}'), ("run.json", "[not JSON")]
)
def test_a_users_own_file_is_not_replaced(lab, cli, monkeypatch, name, content):
    monkeypatch.chdir(lab.folder)
    (lab.folder / name).write_text(content)
    document = lab.write('save x=1 to "x.json"')
    before = files_in(lab.folder)
    done = cli("run", document, "--out", ".")
    assert done.status == 1 and f"would replace {name}" in done.err
    assert (lab.folder / name).read_text() == content and files_in(lab.folder) == before


def test_a_document_stays_the_users_own_after_it_has_run_in_its_own_folder(lab, cli):
    own = lab.write('save x=1 to "x.json"', name="document.tl")
    assert [cli("run", own, "--out", lab.folder).status for _ in range(2)] == [0, 0]
    assert "would replace" in cli("run", lab.write('save x=2 to "x.json"'), "--out", lab.folder).err
    assert "x=1" in own.read_text()


def test_a_copy_is_replaced_until_it_is_edited(tmp_path):
    def run(name, content):
        with folder.claimed(tmp_path, [], {name: content}, []) as held:
            held.write_all({name: folder.writer_of(content)}, {"produced_by": ""})
        assert (tmp_path / name).read_bytes() == content

    for at, name in enumerate(["document.tl", "document.json", "document.tl"]):
        run(name, b"%d" % at)
    for _ in range(2):
        with folder.claimed(tmp_path, [], {"document.tl": b"never finished"}, []):
            pass
    run("document.json", b"after failures")
    run("document.tl", b"after failures")
    (tmp_path / "run.json").write_text('{"produced_by": "", "written": ["document.tl", "run.json"]}')  # as 0.1.0 did
    run("document.tl", b"after an older release")
    (tmp_path / "document.tl").write_text("edited")
    with pytest.raises(EngineError, match="would replace"):
        run("document.tl", b"new")


def test_a_link_that_appears_while_the_model_runs_is_not_followed(tmp_path):
    out, outside = tmp_path / "out", tmp_path / "outside"
    out.mkdir(), outside.mkdir()
    with folder.claimed(out, [], dict.fromkeys(NAMES, b"x"), []) as held:
        (out / "deep").symlink_to(outside)
        with pytest.raises(DocumentError, match="through a link"):
            held.write_all(dict.fromkeys(NAMES, folder.writer_of(b"x")), {})
    assert files_in(outside) == []


def test_a_link_in_a_files_place_is_replaced_not_followed(tmp_path):
    (tmp_path / "out/deep").mkdir(parents=True)
    (tmp_path / "theirs").write_text("theirs")
    (tmp_path / "out/deep/b.json").symlink_to(tmp_path / "theirs")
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
