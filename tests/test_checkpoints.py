"""A checkpoint gives the numbers that transformers gives for it, or a refusal that names the cause."""

import hashlib
import json
import os
import shutil
import time
from unittest import mock

import json_documents
import oracle
import pytest
import safetensors.torch
import torch
import transformers
from conftest import close
from test_python import refused

import tracelang
from tracelang.compiler.inputs.checkpoints import ask_transformers
from tracelang.compiler.inputs.checkpoints.files import Checkpoint
from tracelang.driver.compilation import compile_document
from tracelang.errors import TracelangWarning

PROMPT = "the big dog met Eve then sat on it"
LOGITS = f'save x=run("{PROMPT}").logits to "x.safetensors"'
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]


def copied(lab, name, **fields):
    folder = shutil.copytree(lab.on(name).model_folder, lab.folder / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return folder


def stored(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def store(folder, tensors):
    tensors = {name: each.clone() for name, each in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def run(folder, body=LOGITS, **options):
    return tracelang.run(f'model "{folder}"\n{body}', **options)


def own_logits(folder, model=None):
    model = model or transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids
    return oracle.logits(model.requires_grad_(False), ids)


@pytest.mark.parametrize("name", ["mistral", "phi3", "llama"])
def test_layer_types_count_just_where_transformers_reads_them(lab, name):
    folder = copied(lab, name, layer_types=MIXED, sliding_window=3, head_dim=8)
    close(run(folder)["x"].tensor[0], own_logits(folder))


@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "MistralForCausalLM"])
def test_a_loaded_mistral_has_the_windows_of_its_own_class(lab, kind):
    folder = copied(lab, "mistral", layer_types=MIXED, head_dim=8)
    model, tokenizer = getattr(transformers, kind).from_pretrained(folder), lab.on("mistral").reference()[1]
    close(run(folder, model=model, tokenizer=tokenizer)["x"].tensor[0], own_logits(folder, model))


def test_a_config_that_is_not_causal_is_run_whole(lab):
    folder = copied(lab, "llama", is_causal=False)
    assert (own_logits(folder) - own_logits(lab.on("llama").model_folder)).abs().max() > 0.1
    close(run(folder)["x"].tensor[0], own_logits(folder))


def test_a_revision_of_a_folder_is_warned_of(lab):
    with pytest.warns(TracelangWarning, match="is a folder, so revision `step1000` is not used"):
        results = tracelang.run(f'model "{lab.model_folder}" revision="step1000"\n{LOGITS}')
    close(results["x"].tensor[0], own_logits(lab.model_folder))
    assert lab.compiled(LOGITS, 'revision="main"').warnings == []
    assert lab.compiled(LOGITS, overrides=[("model.revision", "a")]).warnings[0].fields == {"revision": "a"}
    plan = json_documents.PLAN | {"model": {"key": str(lab.model_folder), "revision": "step1000"}}
    (lab.folder / "doc.json").write_text(json.dumps(plan))
    assert [each.code for each in compile_document(lab.folder / "doc.json").diagnostics] == ["unused_binding"]
    assert tracelang.run(f'model "a/b" revision="step1000"\n{LOGITS}', model=lab.reference()[0]).warnings == []


def test_so_it_is_by_the_commands_that_describe_a_model(lab, cli):
    for command in (("model", lab.model_folder), ("tokens", lab.model_folder, "a")):
        done = cli(*command, "--revision", "step1000")
        assert (done.status, "revision `step1000` is not used" in done.err) == (0, True)
        assert cli(*command).err == ""


@pytest.mark.parametrize(
    ("name", "fields", "extra", "unused"),
    [
        ("llama", {"num_hidden_layers": 2}, None, "model.layers.2.mlp.up_proj.weight"),
        ("gpt2", {"n_layer": 2}, None, "transformer.h.2.ln_1.weight"),
        ("llama", {"attention_bias": False}, None, "model.layers.0.self_attn.q_proj.bias"),
        ("opt", {"_remove_final_layer_norm": True}, None, "model.decoder.final_layer_norm.weight"),
        ("llama", {}, (), "model.layers.0.mlp.up_proj.weight_scale"),
        ("llama", {"quantization_config": {"quant_method": "novel"}}, (), "model.layers.0.mlp.up_proj.weight_scale"),
        ("llama", {}, (8,), "model.layers.1.self_attn.q_norm.weight"),
        ("llama", {}, (512,), "lm_head.bias"),
        ("llama", {}, (2, 32), "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"),
        ("gpt2", {}, (512, 32), "lm_head.decoder.weight"),
    ],
)
def test_a_tensor_of_the_language_model_that_would_be_ignored_is_refused(lab, name, fields, extra, unused):
    folder = copied(lab, name, **fields)
    if extra is not None:
        store(folder, stored(folder) | {unused: torch.full(extra, 0.5)})
    error = refused("bad_checkpoint", run, folder)
    assert unused in error.fields["unused"]
    assert error.fields["unused"][0] in error.message


def test_so_is_one_whose_name_starts_at_the_trunk(lab):
    folder = copied(lab, "gpt2", n_layer=2)
    store(folder, {name.removeprefix("transformer."): each for name, each in stored(folder).items()})
    assert "h.2." in refused("bad_checkpoint", run, folder).message


LEFTOVERS = {
    "gpt2": "transformer.h.0.attn.bias transformer.h.0.attn.masked_bias multiple_choice_head.summary.weight",
    "gpt_neox": "gpt_neox.layers.0.attention.masked_bias gpt_neox.layers.0.attention.rotary_emb.inv_freq",
    "gptj": "transformer.h.0.attn.bias transformer.h.0.attn.embed_positions",
    "llama": "v_head.summary.weight score.weight vision_tower.encoder.weight model.vision_tower.encoder.weight "
    "model.mm_projector.0.weight model.image_newline model.layers.0.self_attn.k_scale model.mtp_layers.0.fc.weight "
    "model.layers.0.self_attn.rotary_emb.cos_cached model.layers.3.eh_proj.weight",
    "gemma3_vision": "vision_tower.vision_model.head.probe",
}


@pytest.mark.parametrize("name", LEFTOVERS)
def test_leftovers_that_change_no_number_are_no_obstacle(lab, name):
    folder = copied(lab, name, num_nextn_predict_layers=1)
    tensors = stored(folder) | {each: torch.ones(2) for each in LEFTOVERS[name].split()}
    if name == "gpt2":
        tensors |= dict.fromkeys(["lm_head.weight", "lm_head.decoder.weight"], tensors["transformer.wte.weight"])
    if name == "llama":
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(48)
    store(folder, tensors)
    close(run(folder)["x"].tensor[0], own_logits(lab.on(name).model_folder))


def test_a_head_of_its_own_is_used_though_the_config_ties_it(lab):
    folder = copied(lab, "llama", tie_word_embeddings=True)
    close(run(folder)["x"].tensor[0], own_logits(lab.on("llama").model_folder))


def test_a_missing_shard_is_named(lab):
    folder = copied(lab, "gpt2")
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "lacks model-2.safetensors" in refused("bad_checkpoint", run, folder).message


def test_a_tokenizer_that_needs_converting_names_the_libraries(lab, monkeypatch):
    folder = copied(lab, "llama")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(b"pieces")
    monkeypatch.setattr(ask_transformers, "_is_installed", lambda module: module == "google.protobuf")
    error = refused("bad_checkpoint", run, folder)
    assert "tokenizer.model and no tokenizer.json" in error.message
    assert "pip install sentencepiece tiktoken" in error.fields["remedy"]


@pytest.fixture
def hashed(lab, monkeypatch):
    """A folder, and a function that gives the names of the files read for its identity, once that is seen to be right."""
    folder = copied(lab, "gpt2")
    monkeypatch.setenv("HF_HOME", str(lab.folder / "home"))

    def read_for_identity(seconds_later=10):
        now = (folder / "model.safetensors").stat().st_ctime_ns + seconds_later * 10**9
        with (
            mock.patch.object(hashlib, "file_digest", wraps=hashlib.file_digest) as spy,
            mock.patch.object(time, "time_ns", return_value=now),
        ):
            identity = Checkpoint("model", folder, None).identity()
        names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
        names += ["chat_template.jinja", "model.safetensors"]
        whole = b"".join(name.encode() + hashlib.sha256((folder / name).read_bytes()).digest() for name in names)
        assert identity == hashlib.sha256(whole).hexdigest()
        return [os.path.basename(call.args[0].name) for call in spy.call_args_list]

    return folder, read_for_identity


def test_weights_are_hashed_once_and_again_after_any_change(hashed):
    folder, read_for_identity = hashed
    path = folder / "model.safetensors"
    assert path.name in read_for_identity()
    assert read_for_identity() == []
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # in place, with the same size and mtime
        path.write_bytes(path.read_bytes()[:-4] + b"\0" * 4)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_for_identity() == [path.name]
    assert read_for_identity() == []


def test_a_digest_is_not_trusted_if_the_file_is_just_written_or_the_record_is_cut_short(lab, hashed):
    _, read_for_identity = hashed
    assert all("model.safetensors" in read_for_identity(seconds) for seconds in (0, 0, 10))
    for record in (lab.folder / "home/assets/tracelang/digests").iterdir():
        record.write_bytes(record.read_bytes()[:-1])
    assert "model.safetensors" in read_for_identity()
    shutil.rmtree(lab.folder / "home")
    (lab.folder / "home").touch()  # so that nothing can be kept
    assert "model.safetensors" in read_for_identity()
