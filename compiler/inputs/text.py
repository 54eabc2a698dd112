"""Bytes to text, as editors and spreadsheets save it."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(content: bytes) -> str:
    """Raises ValueError, with the cause in a user's words, where the encoding cannot be told."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), None)
    if encoding is None and len(content) > 1 and 0 in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        text = content.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        # Valid multi-byte UTF-8 beside the bad byte means damage or a mix, not Windows-1252.
        if encoding or not content.decode("utf-8", "ignore").isascii():
            raise ValueError(f"line {line} is not in the same encoding as the rest") from None
        try:
            text = content.decode("cp1252")
        except UnicodeDecodeError:
            raise ValueError(f"line {line} is neither UTF-8 nor Windows-1252") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} has a NUL character, so it is not plain text")
    return text


def with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
