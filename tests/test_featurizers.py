"""Featurizers and their files, against the formulas written directly."""

import json
from unittest import mock

import numpy as np
import oracle
import pytest
import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from conftest import close

SETUP = """
    site = block_output[1] @ -1
    clean = run(rows.clean); corrupt = run(rows.corrupt)
    x = clean.site; y = corrupt.site
    def written(place, value) = run(rows.clean) { place <- value }.site
"""


def measure(lab, definitions, **values):
    saved = ", ".join(f"{name}={value}" for name, value in values.items())
    return lab.both(f'{SETUP}\n{definitions}\nsave x, y, {saved} to "x.safetensors"')


def test_a_subspace_is_the_cayley_transform_and_leaves_the_rest(lab):
    got = measure(
        lab,
        "s = subspace(4, seed=2)",
        read="clean.site via s",
        all="written(site via s, y via s)",
        one="written(site via s[1], 0)",
        back="decode(s, x via s)",
    )
    q, x, y = oracle.cayley(oracle.normal(32, 4, seed=2)), got["x"], got["y"]
    close(q.T @ q, torch.eye(4))
    close(got["read"], x @ q)
    close(got["back"], x @ q @ q.T)
    close(got["all"], x + (y - x) @ q @ q.T)
    close(got["one"], x - x @ q[:, 1:2] @ q[:, 1:2].T)


def test_heads_are_joined_into_one_vector(lab):
    got = lab.both("""
        z = attention_z[1] @ -1; s = subspace(3)
        save z=run(rows.clean).z, out=run(rows.clean) { z via s <- 0 }.z to "x.safetensors"
    """)
    q, z = oracle.cayley(oracle.normal(32, 3)), got["z"].flatten(1)
    close(got["out"].flatten(1), z - z @ q @ q.T)


def test_pca_span_and_affine(lab):
    got = measure(
        lab,
        "p = pca(clean.block_output[1], 2); v = mean(y)",
        states="clean.block_output[1]",
        pca="x via p",
        span="written(site via span(v), 0)",
        affine="encode(affine(5, seed=1), x)",
    )
    states, x = got["states"].flatten(0, 1), got["x"]
    directions = torch.linalg.eigh(torch.cov(states[states[:, 0].isfinite()].T.double())).eigenvectors[:, [-1, -2]]
    close(got["pca"].abs(), (x.double() @ directions).abs())
    unit = F.normalize(got["y"].mean(0), dim=0)
    close(got["span"], x - (x @ unit)[:, None] * unit)
    close(got["affine"], x @ oracle.normal(32, 5, seed=1))


def save_gate(lab, theta):
    safetensors.torch.save_file({"weight": theta}, lab.folder / "g.safetensors", {"kind": "gate"})


@pytest.mark.parametrize("kept", [[], [1], [0, 2]])
def test_a_gate_over_a_subspace_keeps_any_number_and_survives_saving(family, cli, kept):
    theta = -torch.ones(3).index_fill(0, torch.tensor(kept, dtype=torch.long), -1)
    save_gate(family, theta)
    stack = 'f = subspace(3) via load("g.safetensors")'
    got = measure(family, stack, out="written(site via f, y via f)", mask="f.mask")
    q = oracle.cayley(oracle.normal(32, 3))[:, kept]
    close(got["out"], got["x"] + (got["y"] - got["x"]) @ q @ q.T)
    close(got["mask"], theta > 0)
    document = family.write(f'{SETUP}\n{stack}\nsave a=x via f to "a.json"\nsave f to "f.safetensors"')
    assert cli("run", document, "--out", family.folder / "out").status == 0
    close(measure(family, 'f = load("out/f.safetensors")', out="written(site via f, y via f)")["out"], got["out"])


def test_a_reloaded_rotation_is_the_trained_one(family, cli):
    score = "def loss(s) = cross_entropy(run(rows.clean) { site via s <- corrupt.site via s }, rows.answer)\n"
    document = family.write(
        f'{SETUP}\n{score}start = subspace(2)\nt = fit(start, minimize=loss(start), epochs=2, lr=0.1)\nsave t to "t.safetensors"\nsave score=loss(t) to "s.json"'
    )
    assert cli("run", document, "--out", family.folder / "out").status == 0
    got = measure(
        family,
        score + 't = load("out/t.safetensors")',
        score="loss(t)",
        untrained="loss(subspace(2))",
        features="x via t",
    )
    close(got["score"], [row["value"] for row in json.loads((family.folder / "out/s.json").read_text())])
    assert not torch.allclose(got["score"], got["untrained"])
    with safetensors.safe_open(family.folder / "out/t.safetensors", "pt") as file:
        header = file.metadata()
        close(got["features"], got["x"] @ oracle.cayley(file.get_tensor("weight")))
    keys = "kind k d parametrization site component layer heads units model_key model_revision model_dtype featurizer_dtype produced_by engine"
    assert set(header) == set(keys.split())
    assert [header[key] for key in ("kind", "k", "d", "component", "layer")] == [
        "subspace",
        "2",
        "32",
        "block_output",
        "1",
    ]


def test_a_bundle_is_refused_anywhere_else(lab, cli):
    document = lab.write("""
        sweep layer in [0, 1]
        p = pca(run(rows.clean).attention_z[layer, head=[0, 1]], 2)
        save p to "{layer}.safetensors", "all.safetensors"
    """)
    assert cli("run", document, "--out", lab.folder / "out").status == 0

    def differing(place, featurizer='load("out/1.safetensors")', on=lab):
        errors = on.compile(f'save x=run("the cat").{place} via {featurizer} to "x.json"').errors
        return [key for error in errors for key in error.fields["keys"]]

    assert (
        differing("attention_z[1, head=[0, 1]]")
        == differing("attention_z[0, head=[0, 1]]", 'load("out/all.safetensors")["layer=0"]')
        == []
    )
    assert differing("attention_query[0, head=[0, 1]]") == ["component", "layer"]
    assert differing("attention_z[1, head=[2, 3]]") == ["heads"]
    assert differing("attention_z[1, head=[0, 1]]", on=lab.on("llama")) == ["model_key", "model_revision"]


M = 64
W = {
    name: oracle.normal(*shape, seed=seed) * 3
    for seed, (name, shape) in enumerate(
        {
            "W_enc": (32, M),
            "W_dec": (M, 32),
            "b_dec": (32,),
            "b_enc": (M,),
            "b_gate": (M,),
            "b_mag": (M,),
            "r_mag": (M,),
        }.items()
    )
}
W |= {"threshold": torch.full((M,), 0.4), "scaling_factor": torch.linspace(0.5, 2, M)}
NORMS = W["W_dec"].norm(dim=1)


def before(x):
    return (x - W["b_dec"]) @ W["W_enc"] + W["b_enc"]


def best(scores, k, by=lambda p: p):
    return scores * (by(scores) >= by(scores).topk(k).values[..., -1:])


def saelens(*extra, **config):
    def write(folder):
        names = ["W_enc", "W_dec", "b_dec", *(extra if "b_gate" in extra else ["b_enc", *extra])]
        safetensors.torch.save_file({name: W[name] for name in names}, folder / "sae_weights.safetensors")
        (folder / "cfg.json").write_text(json.dumps(config))

    return write


def sparsify(**config):
    def write(folder):
        tensors = {
            "encoder.weight": W["W_enc"].T.contiguous(),
            "encoder.bias": W["b_enc"],
            "W_dec": W["W_dec"],
            "b_dec": W["b_dec"],
        }
        safetensors.torch.save_file(tensors, folder / "sae.safetensors")
        (folder / "cfg.json").write_text(json.dumps(config))

    return write


def gemma_scope(folder):
    np.savez(
        folder / "params.npz", **{name: W[name].numpy() for name in ("W_enc", "W_dec", "b_enc", "b_dec", "threshold")}
    )


def centred(x):
    return x - x.mean(-1, keepdim=True)


NEW = {"metadata": {"sae_lens_version": "6.1.0", "hook_name": "blocks.2.hook_resid_pre"}}
# How to write it; its latents; and what a latent's decoder row is multiplied by.
SAES = {
    "standard": (saelens(architecture="standard", **NEW), lambda x: before(x).relu(), lambda x: 1),
    "no b_dec": (saelens(apply_b_dec_to_input=False), lambda x: before(x + W["b_dec"]).relu(), lambda x: 1),
    "jumprelu": (saelens("threshold", architecture="jumprelu"), lambda x: before(x) * (before(x) > 0.4), lambda x: 1),
    "topk": (saelens(architecture="topk", k=9), lambda x: best(before(x), 9).relu(), lambda x: 1),
    "rescaled topk": (saelens(architecture="topk", k=9, rescale_acts_by_decoder_norm=True), lambda x: best(before(x) * NORMS, 9).relu(), lambda x: 1 / NORMS),
    "abstopk": (saelens(architecture="abstopk", k=9), lambda x: best(before(x), 9, torch.abs), lambda x: 1),
    "rescaled abstopk": (saelens(architecture="abstopk", k=9, rescale_acts_by_decoder_norm=True), lambda x: best(before(x) * NORMS, 9, torch.abs), lambda x: 1 / NORMS),
    "old topk": (saelens(architecture="standard", activation_fn_str="topk", activation_fn_kwargs={"k": 5}), lambda x: best(before(x), 5).relu(), lambda x: 1),
    "tanh": (saelens("scaling_factor", activation_fn="tanh-relu", normalize_activations=None), lambda x: before(x).relu().tanh(), lambda x: W["scaling_factor"]),
    "gated": (
        saelens("b_gate", "b_mag", "r_mag", architecture="gated"),
        lambda x: ((before(x) - W["b_enc"]) * W["r_mag"].exp() + W["b_mag"]).relu() * (before(x) - W["b_enc"] + W["b_gate"] > 0),
        lambda x: 1,
    ),
    "constant norm": (saelens(normalize_activations="constant_norm_rescale"), lambda x: before(F.normalize(x, dim=-1) * 32**0.5).relu(), lambda x: x.norm(dim=-1, keepdim=True) / 32**0.5),
    "layer norm": (saelens(normalize_activations="layer_norm"), lambda x: before(centred(x) / (x.std(-1, keepdim=True) + 1e-5)).relu(), lambda x: x.std(-1, keepdim=True)),
    "centred": (saelens(model_from_pretrained_kwargs={"center_writing_weights": True}), lambda x: before(centred(x)).relu(), lambda x: 1),
    "sparsify": (sparsify(k=7), lambda x: best(before(x).relu(), 7), lambda x: 1),
    "groupmax": (sparsify(k=8, activation="groupmax"), lambda x: best(before(x).relu().unflatten(-1, (8, 8)), 1).flatten(-2), lambda x: 1),
    "signed": (sparsify(k=7, signed=True), lambda x: best(before(x), 7, torch.abs), lambda x: 1),
    "gemma scope": (gemma_scope, lambda x: (p := before(x + W["b_dec"])) * (p > 0.4), lambda x: 1),
}  # fmt: skip


def with_sae(lab, write, name="sae"):
    (lab.folder / name).mkdir(parents=True)
    write(lab.folder / name)
    return f'f = sae("{name}")'


@pytest.mark.parametrize("name", SAES)
def test_sae_layouts_and_rules(lab, cli, name):
    write, latents, weight = SAES[name]
    line = with_sae(lab, write)
    got = measure(
        lab,
        line,
        read="clean.site via f",
        some="x via f[[9, 3]]",
        swapped="written(site via f, y via f)",
        one="written(site via f[3], 2)",
    )
    x, y = got["x"], got["y"]
    close(got["read"], latents(x))
    close(got["some"], latents(x)[:, [9, 3]])
    close(got["swapped"], x + ((latents(y) - latents(x)) * weight(x)) @ W["W_dec"])
    close(got["one"], x + ((2 - latents(x)) * weight(x))[:, 3:4] * W["W_dec"][3])
    assert cli("run", lab.write(f'{line}\nsave f to "f.safetensors"'), "--out", lab.folder / "out").status == 0
    close(measure(lab, 'f = load("out/f.safetensors")', read="x via f")["read"], got["read"])


def test_writing_an_saes_own_features_back_changes_nothing(family):
    line = with_sae(family, SAES["jumprelu"][0])
    got = measure(family, line, same="written(site via f, x via f)")
    close(got["same"], got["x"])


@pytest.mark.parametrize("optimizing", [True, False])
def test_decoding_an_saes_features(family, optimizing):
    # These weights multiply the rounding in `x` tenfold, so each path is held to PyTorch on its own `x`.
    line = with_sae(family, SAES["jumprelu"][0])
    got = family.run(f'{SETUP}\n{line}\nsave x, decoded=decode(f, x via f) to "x.safetensors"', optimizing=optimizing)
    close(got["decoded"], SAES["jumprelu"][1](got["x"]) @ W["W_dec"] + W["b_dec"])


def test_center_and_linear_pairs(lab):
    line = with_sae(lab, SAES["standard"][0]).replace(")", ", center=true)")
    got = measure(lab, line + '; g = linear("sae/sae_weights.safetensors")', a="x via f", b="x via g")
    close(got["a"], before(centred(got["x"])).relu())
    close(got["b"], before(got["x"]))


def test_latents_keep_their_indices_in_a_table(lab):
    got = lab.run(
        with_sae(lab, SAES["standard"][0]) + '\nsave x=run("the").block_output[1] @ 0 via f[[9, 3]] to "x.json"'
    )
    assert got.column("feature") == [9, 3]


@pytest.mark.parametrize(
    "write",
    [
        saelens(architecture="transcoder"),
        saelens(activation_fn_str="gelu"),
        saelens(normalize_activations="expected_average_only_in"),
        saelens(normalize_activations=True),
        saelens(reshape_activations="other"),
        saelens(architecture="jumprelu"),
        saelens("threshold"),
        saelens(architecture="topk"),
        sparsify(k=7, transcode=True),
        sparsify(k=7, activation="groupmax"),
    ],
)
def test_an_sae_that_is_not_understood_is_refused(lab, write):
    assert lab.refusal(with_sae(lab, write)).code == "bad_artifact"


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (saelens(**NEW), "a"),
        (sparsify(k=7), "layers.1"),
        (gemma_scope, "gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_9"),
    ],
)
def test_an_sae_is_held_to_its_site(lab, write, name):
    line = with_sae(lab, write, name)
    assert lab.compiled(f'{line}\nsave x=run("the").block_output[1] via f to "x.json"')
    assert lab.refusal(f'{line}\nsave x=run("the").block_output[0] via f to "x.json"').code == "artifact_mismatch"


def test_an_sae_from_the_hub_fetches_only_its_own_folder(lab):
    with_sae(lab, SAES["topk"][0], "snapshot/blocks.2")
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(lab.folder / "snapshot")) as download:
        got = measure(lab, 'f = sae("someone/saes/blocks.2")', read="x via f")
    close(got["read"], SAES["topk"][1](got["x"]))
    assert download.call_args.args == ("someone/saes",)
    assert all(pattern.startswith("blocks.2/") for pattern in download.call_args.kwargs["allow_patterns"])


def test_over_a_band_this_and_a_direction_pair_by_layer(lab):
    got = lab.both("""
        v = mean(run(rows.corrupt).mlp_output[0..2] @ -1)
        band = run(rows.clean) { mlp_output[0..2] via span(v) <- norm(this.mlp_input[0..2]) }
        each = run(rows.clean) { for l in 0..2 { mlp_output[l] via span(v[layer=l]) <- norm(this.mlp_input[l]) } }
        save a=entropy(band), b=entropy(each), plain=entropy(run(rows.clean)) to "x.json"
    """)
    close(got["a"], got["b"])
    assert not torch.allclose(got["a"], got["plain"])


def test_an_sae_of_an_unknown_hook_fits_no_place(lab):
    line = with_sae(lab, saelens(hook_name="blocks.0.attn.hook_q"))
    assert lab.refusal(f'{line}\nsave x=run("the").block_output[0] via f to "x.json"').code == "artifact_mismatch"


def test_a_featurizer_is_saved_under_any_case_and_warns_of_an_unknown_option(lab, cli):
    used = "f = subspace(2)\nsave x=run(rows.clean).block_output[0] via f to"
    document = lab.write(f'{used} "x.json"\nsave f to "f.SAFETENSORS" titel="a"')
    done = cli("run", document, "--out", lab.folder / "out", "--json").json
    assert [each["message"] for each in done["diagnostics"]] == ["`save` has no option `titel`."]
    loaded = 'f = load("out/f.SAFETENSORS")\nsave x=run(rows.clean).block_output[0] via f to'
    close(lab.run(f'{loaded} "x.json"')["x"], lab.run(f'{used} "x.json"')["x"])
