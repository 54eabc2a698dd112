"""Runs one workload with one peer, and prints its values and the time spent on the model."""

import json
import sys
from pathlib import Path

import torch
import transformers
from rows import TABLES
from timing import timing
from tools import DEVICE, TOOLS, at_last

DATA = Path(__file__).parents[1] / "documents/data"
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def padded(rows):
    width = max(map(len, rows))
    return tensor([row + [0] * (width - len(row)) for row in rows]), tensor([len(row) - 1 for row in rows])


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def ioi_patching(kind, cells):
    """`cells` are indices into (token, feature), which are patched at each layer in turn."""

    def workload(tool, tokenizer):
        rows = json.loads((DATA / "ioi.json").read_text())
        clean, last = padded([tokenizer(tokenizer.bos_token + row["clean"]).input_ids for row in rows])
        corrupt, _ = padded([tokenizer(tokenizer.bos_token + row["corrupt"]).input_ids for row in rows])
        answer, wrong = (tensor([tokenizer(row[name]).input_ids[0] for row in rows]) for name in ("answer", "wrong"))
        source, values = tool.read(clean, [(kind, layer) for layer in range(12)]), []
        for points in chunks([((kind, layer), cell) for layer in range(12) for cell in cells], tool.points_at_once):

            def edit(x, site, points=points):
                x = x.clone()
                for own, (where, cell) in zip(x.unflatten(0, (len(points), -1)), points):
                    if where == site:
                        own[:, *cell] = source[site][:, *cell]
                return x

            count = len(points)
            edits = [(site, lambda x, site=site, edit=edit: edit(x, site)) for site in dict(points)]
            logits = tool.last_logits(corrupt.repeat(count, 1), last.repeat(count), edits)
            differences = at_last(logits, answer.repeat(count)) - at_last(logits, wrong.repeat(count))
            values += differences.reshape(count, -1).mean(1).tolist()
        return values

    return workload


def mixed_rows(tool, _):
    rows = sorted(TABLES["mixed"], key=lambda row: len(row["tokens"])) if tool.sorts_rows else TABLES["mixed"]
    values = []
    for layer in range(0, 30, 3):
        differences = []
        for batch in chunks(rows, 50):
            logits = tool.last_logits(
                *padded([row["tokens"] for row in batch]), [(("attn_out", layer), torch.zeros_like)]
            )
            answer, wrong = (tensor([row[name] for row in batch]) for name in ("answer", "wrong"))
            differences.append(at_last(logits, answer) - at_last(logits, wrong))
        values.append(torch.cat(differences).mean().item())
    return values


def das(tool, tokenizer):
    site, rows = ("resid_post", 4), json.loads((DATA / "weekdays.json").read_text())

    def day(text, word):
        return len(tokenizer(text[: text.index(word) + len(word)]).input_ids) - 1

    def prepare(split):
        """The sources' activations are read once, as anyone would."""
        own = [row for row in rows if row["split"] == split]
        others = [(row["counterfactual_inputs"][0], row["counterfactual_inputs_variables"][0]["entity"]) for row in own]
        states = tool.read(padded([tokenizer(text).input_ids for text, _ in others])[0], [site])[site]
        return [
            *padded([tokenizer(row["input"]).input_ids for row in own]),
            tensor([day(row["input"], row["entity"]) for row in own]),
            at_last(states, tensor([day(*other) for other in others])),
            tensor([tokenizer(row["cf_answer"]).input_ids[0] for row in own]),
        ]

    def interchange(weight, tokens, last, days, sources, targets):
        identity = torch.eye(768, device=DEVICE)
        skew = weight @ identity[:8] - identity[:, :8] @ weight.T
        basis = torch.linalg.solve(identity - skew, (identity + skew)[:, :8])
        where = torch.nn.functional.one_hot(days, tokens.shape[1])[..., None]
        edits = [(site, lambda x: x + where * ((sources - at_last(x, days)) @ basis @ basis.T)[:, None])]
        return tool.last_logits(tokens, last, edits), targets

    def accuracy(weight, split):
        logits, targets = interchange(weight, *split)
        return (logits.argmax(1) == targets).float().mean().item()

    train, val, test = map(prepare, ("train", "val", "test"))
    start = (torch.randn(768, 8, generator=torch.Generator().manual_seed(0)) / 768**0.5).to(DEVICE)
    weight, generator = start.clone().requires_grad_(), torch.Generator().manual_seed(0)
    optimizer, losses, watched, kept = torch.optim.AdamW([weight], lr=0.02, weight_decay=0), [], [], []
    for _ in range(8):
        total = 0
        for batch in torch.randperm(len(train[0]), generator=generator).split(16):
            with torch.enable_grad():
                loss = torch.nn.functional.cross_entropy(*interchange(weight, *(part[batch] for part in train)))
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        losses.append(total / len(train[0]))
        watched.append(accuracy(weight, val))
        kept.append(weight.detach().clone())
    return [*losses, *watched, accuracy(kept[watched.index(max(watched))], test), accuracy(start, test)]


def steering(tool, tokenizer):
    site, replies = ("resid_post", 14), []
    moods = [
        "I love this, it is wonderful",
        "What a happy, lovely day",
        "I hate this, it is terrible",
        "What a sad, awful day",
    ]
    tokens, last = padded(tokenizer(moods).input_ids)
    states = at_last(tool.read(tokens, [site])[site], last)
    direction = (states[:2] - states[2:]).mean(0)
    chats = [[{"role": "user", "content": text}] for text in ("How was your week?", "Describe the weather today.")]
    tokenizer.padding_side = "left"
    for strengths in chunks([-0.5, 0, 0.5], tool.points_at_once):
        batch = tokenizer.apply_chat_template(
            chats * len(strengths), add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(DEVICE)
        step = tensor(strengths).repeat_interleave(2)[:, None, None] * direction

        def edit(x, step=step):
            return (x + step) * x.norm(dim=-1, keepdim=True) / (x + step).norm(dim=-1, keepdim=True)

        output = tool.generate(batch.input_ids, batch.attention_mask, site, edit, 20)
        replies += tokenizer.batch_decode(output[:, -20:])
    return replies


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
    "plain_forward": (GPT2, plain_forward),
}

if __name__ == "__main__":
    key, run = WORKLOADS[sys.argv[1]]
    arguments = TOOLS[sys.argv[2]](key), transformers.AutoTokenizer.from_pretrained(key)
    found = {"compute": 0.0}
    with torch.no_grad(), timing(arguments[0].model, found):
        found["values"] = run(*arguments)
    print(json.dumps(found))
