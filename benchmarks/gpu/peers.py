"""Runs the workloads with one peer. Every peer takes all the points of one layer in one batch."""

import sys
from functools import partial

import torch
from gpu.clock import report, timed
from gpu.shapes import DIFFERING_TOKEN, LENGTH, pairs
from tools import DEVICE, NNsight, TransformerLens, TunedLoop, at_last, rotated


def columns(count):
    rows = pairs(count)
    return [torch.tensor([row[name] for row in rows], device=DEVICE) for name in rows[0]]


def editor(tool, tokens, layers):
    return tool.editor(tokens, torch.full((len(tokens),), LENGTH - 1, device=DEVICE), layers)


def patching(tool, config, kind, masks):
    """`masks` is by (point, token, feature), and says what each point of a layer takes from the clean run."""
    (clean, corrupt, answer, wrong), layers = columns(32), range(config.num_hidden_layers)
    source, edited = tool.read(clean, [(kind, layer) for layer in layers]), editor(tool, corrupt, layers)
    rows, values = torch.arange(len(clean), device=DEVICE).repeat(len(masks)), []
    for site in source:

        def edit(x, site=site):
            return torch.where(masks[:, None], source[site], x.unflatten(0, (len(masks), -1))).flatten(0, 1)

        logits = edited(rows, site, edit).float()
        values.append((at_last(logits, answer[rows]) - at_last(logits, wrong[rows])).reshape(len(masks), -1).mean(1))
    return torch.cat(values).tolist()


def head_sweep(tool, config):
    heads = torch.eye(config.num_attention_heads, dtype=torch.bool, device=DEVICE)
    return patching(tool, config, "z", heads.repeat_interleave(config.hidden_size // len(heads), 1)[:, None])


def residual_sweep(tool, config):
    return patching(tool, config, "resid_pre", torch.eye(LENGTH, dtype=torch.bool, device=DEVICE)[:, :, None])


def attribution(tool, config):
    (clean, corrupt, answer, wrong), seen = columns(256), {}
    source = tool.read(clean, [("z", layer) for layer in range(config.num_hidden_layers)])
    keep = [(site, lambda x, site=site: seen.setdefault(site, x.clone().requires_grad_())) for site in source]
    with torch.enable_grad():
        logits = tool.last_logits(corrupt, torch.full_like(answer, LENGTH - 1), keep).float()
        gradients = torch.autograd.grad((at_last(logits, answer) - at_last(logits, wrong)).sum(), list(seen.values()))
    effects = [gradient.float() * (source[site].float() - seen[site]) for site, gradient in zip(seen, gradients)]
    by_head = [each.unflatten(-1, (config.num_attention_heads, -1)).sum((1, 3)).mean(0) for each in effects]
    return torch.cat(by_head).tolist()


def das(tool, config):
    (clean, corrupt, answer, _), width = columns(256), config.hidden_size
    site = ("resid_pre", config.num_hidden_layers // 2 + 1)
    source, edited = tool.read(clean, [site])[site][:, DIFFERING_TOKEN].float(), editor(tool, corrupt, site[1:])
    start = torch.randn(width, 8, generator=torch.Generator().manual_seed(0)) / width**0.5
    weight, generator, losses = start.to(DEVICE).requires_grad_(), torch.Generator().manual_seed(0), []
    optimizer = torch.optim.AdamW([weight], lr=0.02, weight_decay=0)
    for _ in range(4):
        for rows in torch.randperm(len(clean), generator=generator).to(DEVICE).split(64):

            def edit(x, rows=rows):
                x, own, basis = x.clone(), x[:, DIFFERING_TOKEN].float(), rotated(weight)
                x[:, DIFFERING_TOKEN] = own + (source[rows] - own) @ basis @ basis.T
                return x

            with torch.enable_grad():
                logits = edited(rows, site, edit).float()
                loss = torch.nn.functional.cross_entropy(logits, answer[rows])
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses).reshape(4, -1).mean(1).tolist()


def steering(tool, config):
    (clean, corrupt, _, _), replies = columns(8), []
    sites = [("resid_post", at * config.num_hidden_layers // 12) for at in range(12)]
    toward, away = tool.read(clean, sites), tool.read(corrupt, sites)
    strengths = torch.tensor([-2, -1, 0.5, 1, 2], device=DEVICE).repeat_interleave(len(clean))
    prompts = corrupt.repeat(5, 1)
    for site in sites:
        step = strengths[:, None, None] * (toward[site][:, -1].float() - away[site][:, -1]).mean(0)

        def edit(x, step=step):
            moved = x + step
            return (moved * x.float().norm(dim=-1, keepdim=True) / moved.norm(dim=-1, keepdim=True)).to(x.dtype)

        replies.append(tool.generate(prompts, torch.ones_like(prompts), site, edit, 32)[:, LENGTH:])
    return torch.cat(replies).flatten().tolist()


WORKLOADS = {each.__name__: each for each in (head_sweep, residual_sweep, attribution, das, steering)}
PEERS = {"tuned_loop": TunedLoop, "nnsight": NNsight, "transformer_lens": TransformerLens}


def measure(model, folder, workloads, repeats):
    config, tool = model.config, PEERS[sys.argv[1]](str(folder / "model"), model)
    with torch.no_grad():
        return {name: timed(partial(WORKLOADS[name], tool, config), repeats) for name in workloads}


if __name__ == "__main__":
    report(measure)
