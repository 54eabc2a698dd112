"""Nothing takes a quantized weight for the matrix that it stands for."""

import pytest
import torch
import transformers
from conftest import close
from test_checkpoints import PROMPT, copied, own_logits, run, store, stored

from tracelang.driver.executors import RunOptions
from tracelang.driver.running import run_document
from tracelang.errors import TracelangError
from tracelang.models.quantization import quantization_of

RUN = f'r = run("{PROMPT}")\n'
RESULT, DIRECTION = "r.attention_result[1]", 'unembedding("cat") * r.ln_final'
FROZEN = "unembed(r.mlp_output[1], frozen=r)"
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
HEAD_TOO = FP8 | {"modules_to_not_convert": []}


def compiled(lab, folder, body):
    return lab.compile(body, overrides=[("model.key", str(folder))])


def saving(value):
    return f'{RUN}save x={value} to "x.safetensors"'


class Scaled(torch.nn.Linear):
    """As an FP8 layer is on a GPU: its `weight` has the right shape, and lacks its scale."""

    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features, bias=False)
        self.weight_scale, self.bias = layer.weight.abs().max() / 448, layer.bias
        self.weight = torch.nn.Parameter((layer.weight / self.weight_scale).to(torch.float8_e4m3fn), False)
        layer.weight.copy_(self.weight.float() * self.weight_scale)  # so that the layer itself is the reference

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight.float() * self.weight_scale, self.bias)


def quantized_and_reference(lab):
    model, reference = (lab.on("llama").reference()[0] for _ in range(2))
    for path in ("lm_head", "model.layers.1.self_attn.o_proj"):
        model.set_submodule(path, Scaled(reference.get_submodule(path)))
    return model, reference


@pytest.mark.parametrize(
    ("settings", "head"),
    [
        (FP8, False),
        (HEAD_TOO, True),
        (FP8 | {"modules_to_not_convert": ["lm_head"]}, False),
        ({"load_in_4bit": True, "llm_int8_skip_modules": None}, False),
        ({"load_in_8bit": True, "llm_int8_skip_modules": ["vision_tower"]}, True),
        ({"quant_method": "gptq", "lm_head": False}, False),
        ({"quant_method": "gptq", "lm_head": True}, True),
        ({"quant_method": "compressed-tensors", "ignore": ["re:.*lm_head"]}, False),
        ({"quant_method": "compressed-tensors"}, True),
        ({"quant_method": "novel"}, True),
    ],
)
def test_the_head_counts_as_quantized_unless_the_config_shows_otherwise(settings, head):
    assert quantization_of({"quantization_config": settings}).head is head


@pytest.mark.parametrize("name", ["llama", "gemma3_vision"])
def test_checking_refuses_what_needs_a_quantized_weight(lab, name):
    folder = copied(lab, name, quantization_config=HEAD_TOO | {"quant_method": "fbgemm_fp8"})
    written = f'save x=(run("{PROMPT}") {{ attention_result[1, head=0] <- 0 }}).logits to "x.safetensors"'
    for body in (*map(saving, (RESULT, DIRECTION, FROZEN)), written):
        (error,) = compiled(lab, folder, body).errors
        assert (error.code, error.fields) == ("unsupported", {"quantization": "fbgemm_fp8"})
    assert compiled(lab, folder, saving("unembed(r.block_output[1])")).compiled


def test_checking_refuses_a_gradient_that_a_kernel_may_drop(lab):
    folder = copied(lab, "llama", quantization_config={"quant_method": "fbgemm_fp8"})
    fitting = 's = subspace(2)\nsave w=fit(s, minimize={}, epochs=1) to "w.safetensors"'
    through = fitting.format("entropy(run(rows.clean) { block_output[0] @ -1 via s <- 1 })")
    for body in (saving("grad(entropy(r), r.mlp_output[1])"), through):
        (error,) = compiled(lab, folder, body).errors
        assert (error.code, "gradient" in error.message, error.span.line) == ("unsupported", True, 3)
    assert compiled(lab, folder, fitting.format("norm(run(rows.clean).block_output[0] @ -1 via s)")).compiled


def test_a_quantized_head_is_applied_whole(lab):
    folder, (model, reference) = copied(lab, "llama", quantization_config=HEAD_TOO), quantized_and_reference(lab)
    body = f'{RUN}save few=r.logits[unit=[3, 5]], one=logit_diff(r, "cat", "dog") to "x.safetensors"'
    few, one = run_document(compiled(lab, folder, body).compiled, None, RunOptions(), model).finished.results
    logits, tokenizer = own_logits(folder, reference), lab.on("llama").reference()[1]
    cat, dog = tokenizer.convert_tokens_to_ids(["▁cat", "▁dog"])
    close(few.data[0], logits[:, [3, 5]])
    close(one.data[0], logits[-1, cat] - logits[-1, dog])


@pytest.mark.parametrize("value", [RESULT, DIRECTION, FROZEN, 'logit_diff(r, "cat", "dog")'])
def test_a_layer_that_the_config_does_not_mention_is_refused_or_probed(lab, value):
    (model, reference), lab = quantized_and_reference(lab), lab.on("llama")
    with pytest.raises(TracelangError, match="`Scaled`, which are quantized"):
        lab.run(saving(value), model=model)
    model.config.quantization_config = HEAD_TOO
    given, expected = (run(lab.model_folder, saving(value), model=each)["x"].tensor for each in (model, reference))
    close(given, expected, 1e-4)


def test_an_fp8_checkpoint_gives_its_own_numbers(lab):
    folder = copied(lab, "llama", quantization_config=FP8)
    tensors = stored(folder)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scale = 2.0**-8
        tensors[f"{name}_scale_inv"] = torch.full([size // 16 for size in tensors[name].shape], scale)
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    store(folder, tensors)
    assert compiled(lab, folder, saving(RESULT)).compiled  # whether it can run depends on the device
    assert compiled(lab, folder, saving(DIRECTION)).compiled

    if torch.accelerator.is_available():  # a CPU needs no asking
        config = transformers.AutoConfig.from_pretrained(folder)
        config.quantization_config["dequantize"] = True
        config.save_pretrained(folder)
    reference = lab.on("llama").reference()[0]
    for name, weight in reference.named_parameters():
        weight.copy_(tensors[name].float() * (scale if name.endswith("proj.weight") else 1))
    close(run(folder)["x"].tensor[0], own_logits(folder, reference))
    close(run(folder, saving(RESULT))["x"].tensor, run(folder, saving(RESULT), model=reference)["x"].tensor)
