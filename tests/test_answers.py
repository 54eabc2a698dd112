"""What transformers said of a checkpoint, as the download cache keeps it."""

import json
from importlib import metadata
from pathlib import Path

import pytest
import tokenizers

from tracelang.compiler.inputs.checkpoints import ask_transformers
from tracelang.compiler.inputs.checkpoints.files import Checkpoint


@pytest.mark.parametrize(
    ("pair", "is_shortened"), [(("a", "b"), True), (("a ", "b"), False), (("#version", "b"), False)]
)
def test_merges_are_shortened_only_where_that_gives_the_same_tokenizer(pair, is_shortened):
    model = tokenizers.models.BPE({pair[0]: 0, pair[1]: 1, "".join(pair): 2}, [pair])
    whole = tokenizers.Tokenizer(model).to_str()
    kept = ask_transformers._quick_to_load(whole)
    assert tokenizers.Tokenizer.from_str(kept).to_str() == whole
    assert json.loads(kept)["model"]["merges"] == [" ".join(pair) if is_shortened else list(pair)]


def test_a_failed_write_leaves_nothing_in_the_cache(lab, monkeypatch):
    def full(path, _):
        path.write_text("{")
        raise OSError("No space left on device")

    checkpoint = Checkpoint("model", lab.model_folder, None)
    monkeypatch.setenv("HF_HOME", str(lab.folder / "home"))
    monkeypatch.setattr(Path, "write_bytes", full)
    assert ask_transformers.describe(checkpoint)["config"]["model_type"] == "gpt2"
    assert list((lab.folder / "home/assets/tracelang").iterdir()) == []


def test_an_answer_reads_back_the_same_and_one_cut_short_is_not_used(lab, monkeypatch):
    checkpoint = Checkpoint("model", lab.model_folder, None)
    monkeypatch.setenv("HF_HOME", str(lab.folder / "home"))
    answer = ask_transformers.describe(checkpoint)
    (path,) = (lab.folder / "home/assets/tracelang").iterdir()
    whole = path.read_bytes()
    for length in (len(whole), len(whole) - 1, whole.index(b"\n"), 0):
        path.write_bytes(whole[:length])
        assert (ask_transformers.describe(checkpoint), path.read_bytes()) == (answer, whole)


def test_the_version_in_the_question_is_the_installed_one():
    assert ask_transformers._version("transformers") == metadata.version("transformers")
