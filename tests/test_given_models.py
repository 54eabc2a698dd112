"""A model or a tokenizer that the caller has loaded gives its own numbers, or a refusal."""

import copy
import json

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from conftest import ROWS, close, padded
from test_components import place, present
from test_python import refused

import tracelang
from tracelang.runtime.engines.loading import DTYPES

LOGITS = 'save x=run(data("rows").clean).logits to "x.safetensors"'


def loaded(lab, **options):
    """As a user has it: trainable, with the default attention."""
    return transformers.AutoModelForCausalLM.from_pretrained(lab.model_folder, **options)


def run(body, **options):
    return tracelang.run(body, tables={"rows": ROWS} if "rows" in body else None, **options)


def adapted(model, config):
    """With every trainable weight moved, since an adapter starts out doing nothing."""
    torch.manual_seed(0)  # peft draws its starting weights from the global generator
    model, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.15 * torch.randn(weight.shape, generator=generator))
    return model.train()


def with_lora(model, **options):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # or merging would change both
    model.config.tie_word_embeddings = False
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    names = [name for name, module in model.named_modules() if isinstance(module, kinds) or module is model.get_input_embeddings()]  # fmt: skip
    return adapted(model, peft.LoraConfig(r=2, lora_alpha=4, lora_dropout=0.5, target_modules=names, **options))


def merged(model):
    plain = copy.deepcopy(model).merge_and_unload().eval().requires_grad_(False)
    plain.set_attn_implementation("eager")
    return plain


def state_of(model):
    modules = [
        (name, id(module), module.training, len(module._forward_hooks), len(module._forward_pre_hooks), sorted(vars(module)))
        for name, module in model.named_modules()
    ]  # fmt: skip
    weights = [(name, each.requires_grad, each.grad, each.tolist()) for name, each in model.named_parameters()]
    return modules, weights, model.config._attn_implementation, model.config.to_dict(), torch.get_rng_state().tolist()


def own_logits(model, tokenizer):
    with torch.no_grad():
        return padded([model(torch.tensor([tokenizer(row["clean"]).input_ids])).logits[0].float() for row in ROWS])


ADAPTERS = {
    "gpt2": with_lora,
    "gemma2": with_lora,
    "llama": lambda model: with_lora(model, use_dora=True),
    "opt_post_norm": with_lora,
    "qwen3": lambda model: adapted(
        model, peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head", "model.norm"])
    ),
    "mistral": lambda model: adapted(
        model, peft.IA3Config(target_modules=["o_proj", "down_proj", "lm_head"], feedforward_modules=["down_proj"])
    ),
}


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings)")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_unmerged_adapter_is_in_every_component(lab, name):
    lab = lab.on(name)
    model, names = ADAPTERS[name](loaded(lab)), present(lab)
    reference, (base, tokenizer), before = merged(model), lab.reference(), state_of(model)
    reads = ", ".join(f"{each}=r.{place(each)}" for each in names)
    body = f"""
        rows = data("rows"); r = run(rows.clean)
        save {reads}, logits=r.logits, results=r.attention_result[1] to "x.safetensors"
        ablated = run(rows.clean) {{ attention_result[1, head=2] <- 0 }}
        save narrow=logit_diff(r, rows.answer, rows.wrong), ablated=ablated.logits to "y.safetensors"
        save direction=unembedding(rows.answer), slope=grad(logit_diff(r, rows.answer, rows.wrong), r.mlp_output[1]) to "z.safetensors"
    """
    got = {key: value.tensor for key, value in run(body, model=model).items()}
    assert state_of(model) == before

    direct = oracle.Direct(lab, ROWS)
    direct.model = reference
    for each in names:
        close(got[each].where(got[each] > -torch.inf, torch.nan), padded(direct.read(direct.clean, each, 1)), 1e-4)
    close(got["logits"], own_logits(model.eval(), tokenizer), 1e-4)
    assert (got["logits"] - own_logits(base, tokenizer)).nan_to_num().abs().max() > 0.1
    close(got["narrow"], direct.differences(), 1e-4)

    projection = oracle._module_site(reference, "attention_premix", 1)[0]
    matrix = projection.weight if name == "gpt2" else projection.weight.T
    if name == "gemma2":  # a norm follows its projection
        close(got["results"].sum(2), got["attention_output"], 1e-4)
    else:
        close(got["results"], torch.einsum("rthf,hfd->rthd", got["attention_z"], matrix.reshape(4, -1, 32)), 1e-4)
        zeroed = ("attention_z", 1, oracle.put((slice(None), 2), torch.zeros_like))
        close(got["ablated"], padded([oracle.logits(reference, ids, zeroed) for ids in direct.clean]), 1e-4)
    directions = reference.lm_head.weight[direct.answer]
    close(got["direction"], directions @ reference.model.decoder.project_out.weight if "opt" in name else directions, 1e-4)  # fmt: skip
    nudge = torch.zeros(len(direct.clean[0]), 32, requires_grad=True)
    direct.difference(0, ("mlp_output", 1, lambda x: x + nudge)).backward()
    close(got["slope"][0, : len(nudge)], nudge.grad, 1e-4)


def test_every_family_can_be_handed_in(any_model):
    model, tokenizer = any_model.reference()
    got = run('save x=run("the cat saw Ann").logits to "x.safetensors"', model=loaded(any_model))["x"].tensor
    close(got[0], oracle.logits(model, tokenizer("the cat saw Ann").input_ids))


def test_a_fit_and_a_failure_leave_the_model_as_it_was(lab):
    model = with_lora(loaded(lab.on("llama")))
    model.activation_checkpointing_enable()
    model.enable_input_require_grads()
    before = state_of(model)
    body = """
        rows = data("rows"); space = subspace(2)
        r = run(rows.clean) { attention_result[1, head=0] @ -1 via space <- 1 }
        save w=fit(space, minimize=cross_entropy(r, rows.answer) / scale, epochs=2) to "w.safetensors"
    """
    assert run("scale = 1" + body, model=model)["w"].tensor.shape == (32, 2)
    refused("diverged", run, "scale = 0" + body, model=model)
    assert state_of(model) == before


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_model_runs_in_its_own_dtype(lab, dtype):
    lab = lab.on("llama")
    model, tokenizer = lab.reference(dtype=DTYPES[dtype])
    model = with_lora(model).eval()
    # One row a call, as in the reference: half precision rounds differently in a batch.
    results = run(f'model "{lab.model_folder}" attn="eager"\n{LOGITS}', model=model, optimize=False, batch_size=1)
    assert results.provenance["model_dtype"] == dtype and model.dtype == DTYPES[dtype]
    close(results["x"].tensor, own_logits(model, tokenizer))
    refused("bad_override", run, LOGITS, model=model, set={"model.dtype": "fp32"})


def test_provenance_follows_the_weights_and_not_the_name(lab):
    lab = lab.on("llama")
    document, model = f'model "{lab.model_folder}"\n{LOGITS}', loaded(lab)

    def identity(**options):
        stamp = run(document, **options).provenance
        return stamp["model_revision"], stamp["produced_by"]

    seen = [identity(), identity(model=model)]
    model(torch.tensor([[1, 2]]), output_hidden_states=True)
    assert identity(model=model.train()) == identity(model=loaded(lab)) == seen[1]
    model.model.norm.weight.data[0] += 1e-3  # through `data`, which torch does not track
    seen.append(identity(model=model))
    model = with_lora(model)
    seen.append(identity(model=model))
    with model.disable_adapter():
        seen.append(identity(model=model))
    assert identity(model=model) == seen[3]
    model.lm_head.scale_layer(2)
    seen.append(identity(model=model))
    assert len({digest for pair in seen for digest in pair}) == 2 * len(seen)

    run(document, out=lab.folder / "out", model=model)
    record = json.loads((lab.folder / "out/run.json").read_text())
    assert record["model"] == {"key": "PeftModel in memory", "revision": "", "commit": seen[-1][0]}
    assert "model   PeftModel in memory" in tracelang.explain(document, tables={"rows": ROWS}, model=model).text


def test_the_cache_never_serves_another_models_results(lab):
    lab = lab.on("llama")
    document, (model, tokenizer) = f'model "{lab.model_folder}"\n{LOGITS}', lab.reference()
    stored = run(document, cache=lab.folder / "cache")["x"].tensor
    model.lm_head.weight.mul_(2)
    first, again = (run(document, model=model, cache=lab.folder / "cache") for _ in range(2))
    close(first["x"].tensor, 2 * stored)
    close(again["x"].tensor, own_logits(model, tokenizer))
    assert first.work["block_tokens"] > again.work["block_tokens"] == 0


def test_a_tokenizer_is_used_as_it_is_now(lab):
    model, tokenizer = lab.reference()
    body = f'model "{lab.model_folder}"\nsave x=run("the <new>").input_ids, y=run(chat("a")).input_ids to "x.json"'
    stored = run(body).provenance
    tokenizer("the cat", truncation=True, max_length=1)
    assert run(body, tokenizer=tokenizer).provenance == stored
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "yes {{ messages[0].content }} no"
    tokenizer.add_bos_token = True
    results = run(body, tokenizer=tokenizer)
    assert results["x"].tensor[0].tolist() == tokenizer("the <new>").input_ids
    assert results["y"].tensor[0].tolist() == tokenizer("yes a no", add_special_tokens=False).input_ids
    assert results.provenance["model_revision"] != stored["model_revision"]

    tokenizer.add_tokens([f"<{at}>" for at in range(tiny.VOCAB)])
    body = 'save x=run("the <500>").logits to "x.safetensors"'
    refused("bad_tokenizer", run, body, model=model, tokenizer=tokenizer)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert "tokenizer=" in refused("bad_tokenizer", run, body, model=model).fields["remedy"]
    got = run(body, model=model, tokenizer=tokenizer)["x"].tensor[0]
    close(got, oracle.logits(model, tokenizer("the <500>").input_ids))

    class Shouting(type(tokenizer)):
        def __call__(self, text):
            return super().__call__(text.upper())

    refused("bad_tokenizer", run, body, model=model, tokenizer=Shouting.from_pretrained(lab.model_folder))


def test_the_tokenizer_comes_from_the_model_before_the_document(lab):
    model, tokenizer = lab.on("llama").reference()
    results = run(f'model "{lab.model_folder}"\n{LOGITS}', model=model)
    close(results["x"].tensor, own_logits(model, tokenizer))
    model.config.name_or_path = ""
    refused("bad_tokenizer", run, f'model "{lab.model_folder}"\n{LOGITS}', model=model)
    refused("bad_tokenizer", run, LOGITS, model=model)
    close(run(f'model "{lab.on("llama").model_folder}"\n{LOGITS}', model=model)["x"].tensor, results["x"].tensor)


def offloaded(model):
    import accelerate

    return accelerate.cpu_offload(model, execution_device="cpu")


def left_by_a_trainer(model):
    model._original_forward = model.forward
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, compiled, offloaded, left_by_a_trainer])
def test_wrappers_that_change_no_weight(lab, wrap):
    lab = lab.on("llama")
    close(run(LOGITS, model=wrap(loaded(lab)))["x"].tensor, own_logits(*lab.reference()))


class Mixing(torch.nn.Module):
    def __init__(self, inner, mix):
        super().__init__()
        self.inner, self.mix = inner, mix
        self.weight = getattr(inner, "weight", None)

    def forward(self, x):
        return self.mix(self.inner(x))


def wrapping(path, mix):
    return lambda model: model.set_submodule(path, Mixing(model.get_submodule(path), mix))


def scaling_its_logits(model):
    class Scaled(type(model)):
        def forward(self, **options):
            output = super().forward(**options)
            output.logits *= 1.01
            return output

    model.__class__ = Scaled


def prompted(kind, **options):
    return lambda model: peft.get_peft_model(model, kind(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (prompted(peft.PromptTuningConfig, num_virtual_tokens=2), "adds tokens"),
        (prompted(peft.PrefixTuningConfig, num_virtual_tokens=2), "adds tokens"),
        (prompted(peft.LoraConfig, alora_invocation_tokens=[5]), "according to the others"),
        (lambda model: model.model.layers[1].register_forward_hook(lambda *_: None), "forward hook"),
        (lambda model: setattr(model.lm_head, "forward", lambda x: x), "has been replaced"),
        (lambda model: model.model.layers.pop(1), "its 2 blocks"),
        (lambda model: setattr(model.config, "vocab_size", 500), "embeds 512 tokens"),
        (lambda model: model.double(), "float64"),
        (lambda model: model.to("meta"), "meta device"),
        (wrapping("model.layers.0.mlp", lambda x: x), "not transformers' own"),
        (wrapping("lm_head", torch.tanh), "not a linear map"),
        (wrapping("model.norm", lambda x: 2 * x), "not the norm"),
        (wrapping("model.layers.0.mlp.up_proj", lambda x: x.cumsum(1)), "does not give the logits"),
        (scaling_its_logits, "does not give the logits"),
    ],
)
def test_what_cannot_be_right_is_refused(lab, change, cause):
    lab = lab.on("llama")
    model = loaded(lab)
    changed = change(model)
    model = changed if isinstance(changed, peft.PeftModel) else model
    assert cause in refused("unsupported_model", run, LOGITS, model=model).message


def test_what_cannot_apply_to_a_loaded_model_is_refused(lab):
    model = loaded(lab)
    refused("unsupported", run, LOGITS, model=model, engine="ndif")
    refused("bad_device", run, LOGITS, model=model, device_map="cpu")
    refused("wrong_type", run, LOGITS, model=model.transformer)
