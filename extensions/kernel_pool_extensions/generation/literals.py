"""Writes a value as a literal of a language, on one line, so that text never becomes code."""

import json
import keyword
import math
import re
import shlex
import unicodedata
from collections.abc import Callable
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk.project import RESERVED_IN_DENO

MAX_DEPTH = 20

_RESERVED = {
    "deno": RESERVED_IN_DENO,
    "bash": """case coproc do done elif else esac fi for function if in select then time until
        while""".split(),
}


def literal(value: Any, language: str) -> str:
    """Write JSON data as a literal. In bash a list becomes words with spaces between them."""
    _check(value, MAX_DEPTH)
    return _WRITERS[language](value)


def identifier(value: Any, language: str) -> str:
    """Check a name for use in code. In SQL any printable text will do, and is quoted."""
    if isinstance(value, str) and language == "sql" and value and value.isprintable():
        return '"' + value.replace('"', '""') + '"'
    if isinstance(value, str) and _is_name(value, language):
        return value
    raise InvalidRequest(
        f"{value!r:.80} is not a name in {language}; use letters, digits and underscores"
    )


def _is_name(text: str, language: str) -> bool:
    if language == "python":
        is_normal = unicodedata.is_normalized("NFKC", text)
        return text.isidentifier() and is_normal and not keyword.iskeyword(text)
    if language == "bash" and not text.isascii():
        return False
    return text.isidentifier() and text not in _RESERVED.get(language, ())


def _check(value: Any, depth: int) -> None:
    if depth < 0:
        raise InvalidRequest(f"a parameter is nested over {MAX_DEPTH} deep; flatten it")
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            _check(item, depth - 1)
    elif isinstance(value, str):
        if re.search("[\0\ud800-\udfff]", value):
            raise InvalidRequest(f"{value!r:.80} holds a NUL or a lone surrogate; take it out")
    elif not (isinstance(value, int | None) or (type(value) is float and math.isfinite(value))):
        raise InvalidRequest(f"a parameter cannot be {value!r:.80}; give JSON data")


def _python(value: Any) -> str:
    if isinstance(value, str):
        # Escaped, no quote can end a string or a docstring that a template has put it in.
        return '"' + "".join("\\x22" if each == '"' else repr(each)[1:-1] for each in value) + '"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_python(k)}: {_python(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_python, value))}]"
    return repr(value)


def _deno(value: Any) -> str:
    return json.dumps(value).replace("*/", "*\\/")


def _bash(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_bash, value))
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
    if text.isprintable():
        quoted = shlex.quote(text)
        # A bare word could be read as a keyword or an assignment.
        return f"'{text}'" if quoted == text and isinstance(value, str) else quoted
    spelled = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}"
        for byte in text.encode()
    )
    return f"$'{''.join(spelled)}'"


def _sql(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{identifier(key, 'sql')}: {_sql(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_sql, value))}]"
    if not isinstance(value, str):
        text = "NULL" if value is None else str(value).upper()
        return f"({text})" if text.startswith("-") else text  # after a minus, it opens a comment
    pieces = re.split(r"([\x01-\x1f\x7f-\x9f\u2028\u2029])", value)
    parts = [
        f"chr({ord(piece)})" if index % 2 else "'" + piece.replace("'", "''") + "'"
        for index, piece in enumerate(pieces)
    ]
    return parts[0] if len(parts) == 1 else f"({' || '.join(parts)})"


_WRITERS: dict[str, Callable[[Any], str]] = {
    "python": _python,
    "deno": _deno,
    "bash": _bash,
    "sql": _sql,
    "json": json.dumps,
}
