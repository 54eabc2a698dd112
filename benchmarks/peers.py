"""Runs one workload with one peer, and prints its values and the time spent on the model."""

import itertools
import json
import sys
from pathlib import Path

import torch
import transformers
from rows import TABLES
from timing import timing
from tools import DEVICE, TOOLS, TunedLoop, at_last, rotated

DATA = Path(__file__).parents[1] / "documents/data"
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def padded(rows):
    width = max(map(len, rows))
    return tensor([row + [0] * (width - len(row)) for row in rows]), tensor([len(row) - 1 for row in rows])


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def batches(tool, points):
    return [points] if tool.batches_points else chunks(points, 1)


def ioi_patching(kind, cells):
    """`cells` are indices into (token, feature), which are patched at each layer in turn."""

    def workload(tool, tokenizer):
        rows = json.loads((DATA / "ioi.json").read_text())
        clean, last = padded([tokenizer(tokenizer.bos_token + row["clean"]).input_ids for row in rows])
        corrupt, _ = padded([tokenizer(tokenizer.bos_token + row["corrupt"]).input_ids for row in rows])
        answer, wrong = (tensor([tokenizer(row[name]).input_ids[0] for row in rows]) for name in ("answer", "wrong"))
        source, values = tool.read(clean, [(kind, layer) for layer in range(12)]), []
        edited = tool.editor(corrupt, last, range(12))
        for site, points in itertools.product(source, batches(tool, cells)):

            def edit(x, site=site, points=points):
                x = x.clone()
                for own, cell in zip(x.unflatten(0, (len(points), -1)), points):
                    own[:, *cell] = source[site][:, *cell]
                return x

            each = torch.arange(len(rows), device=DEVICE).repeat(len(points))
            logits = edited(each, site, edit)
            differences = at_last(logits, answer[each]) - at_last(logits, wrong[each])
            values += differences.reshape(len(points), -1).mean(1).tolist()
        return values

    return workload


def mixed_rows(tool, _):
    rows = sorted(TABLES["mixed"], key=lambda row: len(row["tokens"])) if tool.sorts_rows else TABLES["mixed"]
    differences = {layer: [] for layer in range(0, 30, 3)}
    for batch in chunks(rows, 50):
        edited = tool.editor(*padded([row["tokens"] for row in batch]), differences)
        answer, wrong = (tensor([row[name] for row in batch]) for name in ("answer", "wrong"))
        for layer, found in differences.items():
            logits = edited(slice(None), ("attn_out", layer), torch.zeros_like)
            found.append(at_last(logits, answer) - at_last(logits, wrong))
    return [torch.cat(found).mean().item() for found in differences.values()]


def das(tool, tokenizer):
    site, rows = ("resid_pre", 5), json.loads((DATA / "weekdays.json").read_text())

    def day(text, word):
        return len(tokenizer(text[: text.index(word) + len(word)]).input_ids) - 1

    def prepare(split):
        """The sources' activations are read once, as anyone would."""
        own = [row for row in rows if row["split"] == split]
        others = [(row["counterfactual_inputs"][0], row["counterfactual_inputs_variables"][0]["entity"]) for row in own]
        states = tool.read(padded([tokenizer(text).input_ids for text, _ in others])[0], [site])[site]
        return [
            tool.editor(*padded([tokenizer(row["input"]).input_ids for row in own]), site[1:]),
            tensor([day(row["input"], row["entity"]) for row in own]),
            at_last(states, tensor([day(*other) for other in others])),
            tensor([tokenizer(row["cf_answer"]).input_ids[0] for row in own]),
        ]

    def interchange(weight, split, batch):
        edited, basis = split[0], rotated(weight)
        days, sources, targets = (part[batch] for part in split[1:])

        def edit(x):
            where = torch.nn.functional.one_hot(days, x.shape[1])[..., None]
            return x + where * ((sources - at_last(x, days)) @ basis @ basis.T)[:, None]

        return edited(batch, site, edit), targets

    def accuracy(weight, split):
        logits, targets = interchange(weight, split, slice(None))
        return (logits.argmax(1) == targets).float().mean().item()

    train, val, test = map(prepare, ("train", "val", "test"))
    start = (torch.randn(768, 8, generator=torch.Generator().manual_seed(0)) / 768**0.5).to(DEVICE)
    weight, generator = start.clone().requires_grad_(), torch.Generator().manual_seed(0)
    optimizer, losses, watched, kept = torch.optim.AdamW([weight], lr=0.02, weight_decay=0), [], [], []
    for _ in range(8):
        total = 0
        for batch in torch.randperm(len(train[1]), generator=generator).split(16):
            with torch.enable_grad():
                loss = torch.nn.functional.cross_entropy(*interchange(weight, train, batch))
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        losses.append(total / len(train[1]))
        watched.append(accuracy(weight, val))
        kept.append(weight.detach().clone())
    return [*losses, *watched, accuracy(kept[watched.index(max(watched))], test), accuracy(start, test)]


def mood_directions(tool, tokenizer, sites):
    moods = [
        "I love this, it is wonderful",
        "What a happy, lovely day",
        "I hate this, it is terrible",
        "What a sad, awful day",
    ]
    tokens, last = padded(tokenizer(moods).input_ids)
    states = {site: at_last(x, last) for site, x in tool.read(tokens, sites).items()}
    return {site: (own[:2] - own[2:]).mean(0) for site, own in states.items()}


def steered_replies(tool, tokenizer, prompts, sites, all_strengths, count):
    """`prompts` is the tokenizer's output, padded on the left."""
    directions, replies = mood_directions(tool, tokenizer, sites), []
    for site, strengths in itertools.product(sites, batches(tool, all_strengths)):
        tokens, mask = (prompts[name].to(DEVICE).repeat(len(strengths), 1) for name in ("input_ids", "attention_mask"))
        step = tensor(strengths).repeat_interleave(len(prompts.input_ids))[:, None, None] * directions[site]

        def edit(x, step=step):
            return (x + step) * x.norm(dim=-1, keepdim=True) / (x + step).norm(dim=-1, keepdim=True)

        replies += tokenizer.batch_decode(tool.generate(tokens, mask, site, edit, count)[:, -count:])
    return replies


def steering(tool, tokenizer):
    chats = [[{"role": "user", "content": text}] for text in ("How was your week?", "Describe the weather today.")]
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return steered_replies(tool, tokenizer, prompts, [("resid_post", 14)], [-0.5, 0, 0.5], 20)


def steering_sweep(tool, tokenizer):
    prompts = tokenizer(["I went to the park and", "The thing about my job is"], return_tensors="pt")
    sites = [("resid_post", layer) for layer in range(12)]
    return steered_replies(tool, tokenizer, prompts, sites, [-1, -0.5, 0.25, 0.5, 1], 32)


def plain_forward(tool, _):
    site = ("resid_post", 11)
    return tool.read(tensor([row["tokens"] for row in TABLES["even"]]), [site])[site].norm(dim=-1).flatten().tolist()


HEADS = [slice(64 * head, 64 * head + 64) for head in range(12)]
WORKLOADS = {
    "ioi_heads": (GPT2, ioi_patching("z", [(slice(None), head) for head in HEADS])),
    "ioi_residual": (GPT2, ioi_patching("resid_pre", [(token,) for token in range(15)])),
    "last_token_heads": (GPT2, ioi_patching("z", [(-1, head) for head in HEADS])),
    "mixed_rows": (SMOLLM, mixed_rows),
    "das": (GPT2, das),
    "steering": (SMOLLM, steering),
    "steering_sweep": (GPT2, steering_sweep),
    "plain_forward": (GPT2, plain_forward),
}


def count_products(model, found):
    """Adds the arithmetic of each linear layer to `found`. An input that needs a gradient costs a second product."""

    def count(module, args):
        found["flops"] += 2 * args[0].shape[:-1].numel() * module.weight.numel() * (1 + args[0].requires_grad)

    for module in model.modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D):
            module.register_forward_pre_hook(count)


if __name__ == "__main__":
    key, run = WORKLOADS[sys.argv[1]]
    arguments = TOOLS[sys.argv[2]](key), transformers.AutoTokenizer.from_pretrained(key)
    found = {"compute": 0.0, "flops": 0}
    if isinstance(arguments[0], TunedLoop):
        count_products(arguments[0].model, found)
    with torch.no_grad(), timing(arguments[0].model, found):
        found["values"] = run(*arguments)
    print(json.dumps(found))
