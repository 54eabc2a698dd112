"""The verbs that need no document: what exists in the language, in a model and in a table."""

import json
import math
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from tracelang.cli.reply import DONE, Reply
from tracelang.driver.render import harmless, render_all
from tracelang.errors import TracelangWarning, counted, refusal, suggest
from tracelang.grammar.json_format import vocabulary as words

VOCAB_FILE = Path(__file__).with_name("vocab.json")
_WIDEST_SAMPLE = 600


def _reply(lines: list[str], **keys: Any) -> Reply:
    return Reply(DONE, harmless("\n".join(line.rstrip() for line in lines)), keys=keys)


def _warned(reply: Reply, warning: TracelangWarning | None) -> Reply:
    if warning is not None:
        reply.diagnostics, reply.remarks = [warning.diagnostic], render_all([warning.diagnostic], {})
    return reply


def schema(args: Namespace) -> Reply:
    text = words.SCHEMA_FILES[args.format].read_text(encoding="utf-8")
    return Reply(DONE, text.rstrip(), keys={"schema": json.loads(text)})


def vocab(_: Namespace) -> Reply:
    made = json.loads(VOCAB_FILE.read_bytes())
    return _reply(made["lines"], **made["keys"])


def model(args: Namespace) -> Reply:
    from tracelang.compiler.inputs.checkpoints.ask_transformers import describe
    from tracelang.compiler.inputs.checkpoints.files import find_checkpoint
    from tracelang.compiler.inputs.checkpoints.model_facts import read_model
    from tracelang.models.components import COMPONENTS
    from tracelang.models.families import FAMILIES

    checkpoint = find_checkpoint(args.key, args.revision, Path())
    facts, side = read_model(checkpoint, args.engine)[0], describe(checkpoint)["padding_side"]
    family = FAMILIES[facts.family].title
    lines = [
        f"{args.key} via {args.engine}: {counted(facts.layers, 'layer')}, padding_side={side}",
        f"{family} in {args.dtype}, with a context of {counted(facts.context, 'token')}",
    ]
    components: dict[str, dict[str, Any]] = {}
    for name, own in COMPONENTS.items():
        absent = facts.why_missing(name)
        if absent:
            components[name] = {"resolves": False, "why": f"{absent[0]}; use `{absent[1]}`"}
            lines.append(f"  {name:<22}--   {components[name]['why']}")
            continue
        heads = {"head": facts.heads, "kv_head": facts.kv_heads}.get(own.heads or "")
        each = None if own.width in (None, "key") else getattr(facts, str(own.width))
        components[name] = {"resolves": True, "width": each and each * (heads or 1), "heads": heads}
        size = f"width={components[name]['width']}" if each else "one value for each key" if heads else "no width"
        parts = f"  ({counted(heads, 'head')}{f' of {each}' if each else ''})" if heads else ""
        if own.stage == "block" and len(layers := facts.layers_with(name)) < facts.layers:
            components[name]["layers"] = layers
            parts += f"  (only at layers {', '.join(map(str, layers))})"
        lines.append(f"  {name:<22}ok   {size}{parts}")
    shape = {name: getattr(facts, name) for name in ("layers", "heads", "kv_heads", "context")}
    about = {"key": args.key, "commit": checkpoint.commit, "family": family, "engine": args.engine, "dtype": args.dtype}
    reply = _reply(lines, **about, **shape, padding_side=side, components=components)
    return _warned(reply, checkpoint.unused_revision(args.revision))


def tokens(args: Namespace) -> Reply:
    from tracelang.compiler.inputs.checkpoints.ask_transformers import describe
    from tracelang.compiler.inputs.checkpoints.files import find_checkpoint
    from tracelang.compiler.inputs.checkpoints.tokenizer import Tokenizer

    checkpoint = find_checkpoint(args.key, args.revision, Path())
    tokenizer = Tokenizer(describe(checkpoint))

    def cut(text: str) -> dict[str, Any]:
        """As an answer is: after other text."""
        ids = tokenizer.encode_continuation(text)
        is_one = len(ids) == 1 and not tokenizer.is_unknown(ids[0], text)
        return {"one_token": is_one, "ids": list(ids), "pieces": [tokenizer.piece(token) for token in ids]}

    def shown(own: dict[str, Any]) -> str:
        return f"{counted(len(own['ids']), 'token'):<10}{' '.join(map(repr, own['pieces']))}"

    texts, lines = {}, []
    for text in dict.fromkeys(args.texts):
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise refusal("bad_value", f"{text!a} is not valid text.", "Type it in UTF-8.")
        own = texts[text] = cut(text)
        lines.append(f"{text!r:<23} {shown(own)}{'' if own['one_token'] else '  <- not one token'}")
        if text and not text.startswith(" "):  # what a metric scores, unless it is told to be exact
            own["space_prefixed"] = cut(f" {text}")
            lines.append(f"{'  after a space':<23} {shown(own['space_prefixed'])}")
    return _warned(_reply(lines, texts=texts), checkpoint.unused_revision(args.revision))


def data(args: Namespace) -> Reply:
    from tracelang.compiler.frontend.base.columns import as_text, follow, is_empty, keys_of
    from tracelang.compiler.inputs.tables.reader import NAME_THE_ENCODING, find_table, read_table, search_folders
    from tracelang.compiler.inputs.text import assumed_encoding

    def split_of(cell: Any) -> str | None:
        try:
            return None if is_empty(cell) else as_text(cell).strip()
        except ValueError:  # such as a list, or a date in a sheet
            return None

    name, has_split, wanted = args.ref.partition("#")
    file = read_table(find_table(name, search_folders(Path(), args.data_root)), args.encoding)
    labels = [split_of(cell) for cell in follow(file.records, ("split",)) or [None] * len(file.records)]
    rows = [row for row, label in zip(file.records, labels) if not has_split or label == wanted]
    splits = Counter(label for label in labels if label is not None)
    if not rows:
        remedy = suggest(wanted, splits) if splits else "Give the table a `split` column, or leave the `#…` out."
        raise refusal("unknown_column", f"`{name}` has no split `{wanted}`.", remedy, known=sorted(splits))
    splits = Counter({wanted: len(rows)}) if has_split else splits
    columns = sorted(keys_of(rows))
    blank = Counter(key for key in columns for row in rows if is_empty(row.get(key)) or not str(row[key]).strip(" "))
    sample = _as_json(rows[0])
    shown = json.dumps(sample, ensure_ascii=False, sort_keys=True)
    lines = [f"{args.ref}: {counted(len(rows), 'row')}", f"  columns: {', '.join(columns)}"]
    for title, counts in (("empty:", blank), ("splits:", splits)):
        if counts:
            lines.append(f"  {title:<9}" + ", ".join(f"{key} ({counted(n, 'row')})" for key, n in counts.items()))
    lines.append(f"  sample:  {shown[:_WIDEST_SAMPLE]}{'…' * (len(shown) > _WIDEST_SAMPLE)}")
    reply = _reply(
        lines, path=str(file.path), rows=len(rows), columns=columns, empty=blank, splits=splits, sample=sample
    )
    if file.is_encoding_assumed:
        reply.diagnostics.append(assumed_encoding(file.path.name, NAME_THE_ENCODING).diagnostic)
        reply.remarks = render_all(reply.diagnostics, {})
    return reply


def _as_json(cell: Any) -> Any:
    """Parquet has dates, bytes and infinities, and JSON does not."""
    if isinstance(cell, dict):
        return {str(key): _as_json(each) for key, each in cell.items()}
    if isinstance(cell, list | tuple):
        return [_as_json(each) for each in cell]
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None
    return cell if cell is None or isinstance(cell, str | int) else str(cell)
