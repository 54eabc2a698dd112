"""One map from characters to tokens serves prompts, ids, answers and generated text, on every kind of tokenizer."""

import json
from functools import cache

import pytest
import tokenizers
from conformance import run_on
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tracelang.compiler.inputs.checkpoints.tokenizer import Tokenizer
from tracelang.ir.locating import Row, find, matches_of, text_and_offsets, text_of

WORDS = [
    "ok",
    "é",
    "naïve",
    "猫",
    "犬",
    "鳥",
    "東京",
    "🙂",
    "👩‍🔬",
    "ภาษา",
    "भाषा",
    "\ufffd",
    "7",
    ",",
    " ",
    "  ",
    "\n",
]
STRADDLED = ["猫犬", "犬鳥", "🙂🙂", "भा", "ष猫", " 猫", "é,"]  # byte-level tokens hold a byte of both
KINDS = ["bytes", "trimmed bytes", "fallback", "prepended fallback"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=8).map("".join)


@cache
def made(kind):
    """The tokenizer, and the bytes of each token."""
    if "bytes" in kind:
        plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
        letters = {byte: chr(byte) for byte in plain}
        letters |= {byte: chr(256 + at) for at, byte in enumerate(sorted(set(range(256)) - set(plain)))}
        pairs = [(first.encode()[-1], second.encode()[0]) for first, second in STRADDLED] + [(0xE0, 0xB8), (0x9F, 0x99)]
        held = dict(enumerate([bytes([byte]) for byte in range(256)] + list(map(bytes, pairs))))
        vocabulary = {"".join(map(letters.get, own)): token for token, own in held.items()}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, [(letters[a], letters[b]) for a, b in pairs]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.post_processor = processors.ByteLevel(trim_offsets="trimmed" in kind, add_prefix_space=False)
    else:
        pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁aok東", "ok", "▁ok"]
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("o", "k"), ("▁", "ok")], byte_fallback=True))
        if "prepended" in kind:
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
        held = {at: bytes([at]) if at < 256 else each.replace("▁", " ").encode() for at, each in enumerate(pieces)}
    description = {"tokenizer": backend.to_str(), "split_special_tokens": False, "special_tokens": {}}
    return Tokenizer(description | {"chat_template": None, "generation": {}, "config": {}}), held


def by_bytes(held):
    """The text and the offsets of whole characters, counted in UTF-8."""
    text = b"".join(held).decode()
    owners, offsets, at = [at for at, character in enumerate(text) for _ in character.encode()], [], 0
    for own in held:
        offsets.append((owners[at], owners[at + len(own) - 1] + 1))
        at += len(own)
    return text, offsets


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150, deadline=None, derandomize=True)
@given(text=texts, needle=st.sampled_from([*WORDS, " 犬", "猫犬"]))
@example(text="猫犬鳥 ok", needle="猫")
@example(text="猫犬鳥", needle="犬")
@example(text="猫 犬", needle=" 犬")
def test_every_search_finds_the_tokens_that_hold_the_bytes(kind, text, needle):
    tokenizer, held = made(kind)
    (encoded,) = tokenizer.encode([text], special_tokens=False, bos=None)
    whole, offsets = by_bytes([held[token] for token in encoded.ids])
    assert text_and_offsets(encoded.ids, tokenizer.decode) == (whole, offsets)
    assert tokenizer.from_ids(encoded.ids) == (whole, (encoded.ids, tuple(offsets)))
    wanted = matches_of(whole, offsets, needle)
    if whole == text or not needle.startswith(" "):  # the text lacks a space that the tokenizer adds
        assert matches_of(text, encoded.offsets, needle) == wanted
    row = Row(1, len(encoded.ids), encoded.ids, tokenizer.decode)
    assert [find(("search", (needle, nth), ("new", None)), row) for nth in range(len(wanted))] == list(wanted)


@pytest.mark.parametrize("kind", ["bytes", "fallback"])
@settings(max_examples=150, deadline=None, derandomize=True)
@given(parts=st.lists(st.tuples(texts, st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=3))
def test_broken_characters_harm_no_others(kind, parts):
    tokenizer, held = made(kind)
    ids = []
    for text, start, end in parts:
        ids += tokenizer.encode_continuation(text)[start : -end or None]
    text, offsets = text_and_offsets(ids, tokenizer.decode)
    assert text_of(ids, tokenizer.decode) == text
    owners = [at for at, token in enumerate(ids) for _ in held[token]]
    wanted = []
    for character in b"".join(map(held.get, ids)).decode(errors="surrogateescape"):
        size = len(character.encode(errors="surrogateescape"))
        own, owners = owners[:size], owners[size:]
        if character != "\ufffd" and not "\udc80" <= character <= "\udcff":
            wanted.append((character, sorted(set(own))))
    found = [(each, [t for t, (a, b) in enumerate(offsets) if a <= at < b]) for at, each in enumerate(text)]
    assert [each for each in found if each[0] != "\ufffd"] == wanted


def forcing(ids):
    """A run that generates these ids."""
    return f"""
        script = {list(ids)}
        said = run("the cat", generate={len(ids)}) {{ for k in 0..len(script) {{ logits[unit=script[k]] @ generated[k] <- 99 }} }}
    """


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_saved_positions_are_the_offsets_of_transformers(lab, name):
    lab, text = lab.on(name), "the cat 猫犬鳥 é🙂 no"
    _, tokenizer = lab.reference()
    encoded, prompt = tokenizer(text, return_offsets_mapping=True), len(tokenizer("the cat").input_ids)
    words = ["犬", "é", "🙂", "no"]
    got = lab.both(
        forcing(encoded.input_ids[prompt:])
        + f"""
        sweep word in {json.dumps(words)}
        save prompt=run("{text}").input_ids @ text(word), given=run(ids({encoded.input_ids})).input_ids @ text(word) to "a.json"
        save forced=run("the cat", answer="{text[8:]}").input_ids @ text(word, within=answer) to "b.json"
        save free=said.input_ids @ text(word, within=generated) to "c.json"
    """
    )
    for word in words:
        start = text.index(word)
        wanted = [at for at, (a, b) in enumerate(encoded.offset_mapping) if a < start + len(word) and b > start]
        for saved, shift in (("prompt", 0), ("given", 0), ("forced", 1), ("free", 1)):
            found = [at + shift for row in got.table(saved) if row["word"] == word for at in row["positions"]]
            assert found == wanted, (word, saved)


@pytest.mark.parametrize("engine", ["hooks", "nnterp"])
def test_text_that_is_cut_inside_a_character_keeps_the_others(lab, engine):
    lab = lab.on("llama")
    ids = lab.reference()[1].convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in "猫犬鳥".encode()[:-2]])
    saves = 'save text=said.text, has=contains(said.text, "犬"), at=said.input_ids @ text("犬", within=generated)[0] to "x.json"'
    got = run_on(lab, engine, forcing(ids) + saves)
    assert got.column("value") == ["猫犬\ufffd", 1, ids[2]]


def test_the_name_of_a_stop_token_is_not_generated_text(lab):
    got = lab.both(
        forcing([*lab.reference()[1](" a").input_ids, 1])
        + 'save part=said.input_ids @ text("s", within=generated)[0], whole=said.input_ids @ text("</s>", within=generated)[0] to "x.json"'
    )
    assert got.column("reason") == ["alignment_missing", ""]


@pytest.mark.parametrize(("text", "found"), [("I ❤️you", True), ("cafe\u0301you", False), ("I 😀you", True)])
def test_a_mark_joins_a_word_only_if_its_own_character_would(text, found):
    assert bool(matches_of(text, [(at, at + 1) for at in range(len(text))], "you")) == found
