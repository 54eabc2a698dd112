"""Decodes text files, in the encodings that editors and spreadsheets use."""

import codecs
import json

from tracelang.errors import Span, TracelangWarning, refusal, warning

ASSUMED = "Windows-1252"  # for a file that is not Unicode, and whose encoding nobody named
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class EncodingError(ValueError):
    """Bytes that cannot be decoded. The message gives the cause, in words for the user."""


def encoding_of(content: bytes) -> str:
    """Returns the Unicode encoding that the first bytes show, or `ASSUMED` if the bytes are not Unicode."""
    encoding = json.detect_encoding(content)
    # Multi-byte UTF-8 beside a bad byte means damage or a mix, which `decode` refuses.
    is_legacy = encoding == "utf-8" and not content.isascii() and content.decode(encoding, "ignore").isascii()
    return ASSUMED if is_legacy else encoding


def decode(content: bytes, encoding: str | None = None) -> str:
    encoding = encoding or encoding_of(content)
    if content.startswith(_MARKS) and not codecs.lookup(encoding).name.startswith("utf"):
        raise EncodingError(f"it starts with a byte-order mark, so it is Unicode and not {encoding}")
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise EncodingError(f"line {line} is not valid {encoding.removesuffix('-sig')}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise EncodingError(f"line {line} has a NUL character, so it is not plain text")
    return text


def check_encoding(name: str) -> None:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        remedy = "Use Python's name for it, such as cp1251, mac_roman, shift_jis or gbk."
        raise refusal("bad_value", f"There is no text encoding {name!r}.", remedy) from None


def assumed_encoding(file: str, remedy: str, span: Span | None = None) -> TracelangWarning:
    message = f"{file} is not Unicode, and was read as {ASSUMED}. In any other encoding, its text is garbled."
    return warning("assumed_encoding", message, remedy, span, encoding=ASSUMED)


def with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
