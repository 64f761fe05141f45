"""Turns a file's bytes into text, and changed text back into bytes of the same encoding."""

import codecs
import io
import json
import re
import tokenize
from pathlib import Path

_MARKED = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def read_text(
    source: Path | bytes, *, python: bool = False, errors: str = "strict", keep_ends: bool = False
) -> str:
    """The text of a file or of its bytes, in UTF-8 or UTF-16, without its byte-order mark.

    With `python`, a coding line is obeyed. Every line end becomes `\\n` unless `keep_ends`.
    `errors` is as for `bytes.decode`. Raises OSError, and UnicodeError for what is not text.
    """
    data = source if isinstance(source, bytes) else source.read_bytes()
    try:
        text = data.decode(encoding_of(data, python), errors)
    except (SyntaxError, LookupError) as error:  # from the coding line
        raise UnicodeError(str(error)) from None
    return text if keep_ends else re.sub(r"\r\n?", "\n", text)


def encode_like(original: bytes, text: str, *, python: bool = False) -> bytes:
    """The text in the encoding of `original`, with its byte-order mark. Raises UnicodeError."""
    encoding = encoding_of(original, python)
    if encoding == "utf-16":  # whose codec would write this machine's byte order
        return original[:2] + text.encode(_MARKED[original[:2]])
    return text.encode(encoding)


def encoding_of(start: bytes, python: bool = False) -> str:
    """The codec for a file that starts so, by its byte-order mark or the zeros of UTF-16."""
    encoding = json.detect_encoding(start)
    if python and encoding == "utf-8":
        return tokenize.detect_encoding(io.BytesIO(start).readline)[0]
    return encoding
