"""Values as shell variables: text, arrays of text, and associative arrays of text."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from typing import Any

from . import Unfit, tables
from .store import Missing, Store, text_of

# It prints each key and value with a NUL after it, and then the declaration. The host has checked
# the name.
_READ = """( set +u; builtin declare -p {0} >/dev/null 2>&1 || exit 0
    for __kpool_key in "${{!{0}[@]}}"; do
        builtin printf '%s\\0' "$__kpool_key" "${{{0}[$__kpool_key]}}"
    done
    builtin declare -p {0} ) >| {1}"""


class BashStore(Store):
    def __init__(self, ask: Callable[[str, str], Any], run: Callable[[str], None]) -> None:
        """`ask(commands, question)` is the shell's, and `run(code)` runs a cell."""
        self._ask, self._run = ask, run
        self._given: dict[str, tuple[Any, Any]] = {}  # what the shell holds, and what that was

    def get(self, name: str) -> Any:
        self._ask(_READ.format(name, shlex.quote(self.path)), ":")
        with open(self.path, "rb") as file:
            *parts, declaration = _decoded(file.read()).split("\0")
        if not declaration:
            raise Missing("variable", name)
        flags, keys, items = declaration.split()[1], parts[::2], parts[1::2]
        held: Any = items[0] if items else ""
        if "a" in flags or "A" in flags:
            held = items if "a" in flags else dict(zip(keys, items))
        if name in self._given and self._given[name][0] == held:
            return self._given[name][1]
        return int(held or 0) if flags.strip("-xr") == "i" and _is_whole(held) else held

    def set(self, values: dict[str, Any]) -> None:
        held = {name: _held(value) for name, value in values.items()}
        script = "".join(_assignment(name, each) for name, each in held.items())
        checks = (
            f"( builtin unset -n {n}; builtin unset -v {n} ) || builtin echo {n}" for n in held
        )
        if fixed := self._ask("", f"{{ :; {'; '.join(checks) or ':'}; }} 2>/dev/null"):
            raise Unfit(f"{fixed.split()[0]} is read-only in the shell; choose another name")
        self._write(script)
        self._ask(f"builtin source {shlex.quote(self.path)}", ":")
        self._given.update({name: (held[name], value) for name, value in values.items()})

    def call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if keywords:
            raise Unfit("a shell function has no keyword arguments; give them in order")
        if not self._ask("", f"builtin type -t -- {shlex.quote(name)}"):
            raise Missing("function or command", name)
        words = " ".join(_quoted(text_of(each)) for each in (name, *arguments))
        self._run(f"{words} >| {shlex.quote(self.path)}")
        with open(self.path, "rb") as file:
            return _decoded(file.read()).rstrip("\n")

    def _write(self, script: str) -> None:
        with open(self.path, "wb") as file:
            file.write(script.encode())


def _held(value: Any) -> Any:
    if isinstance(value, (list, tuple, set, frozenset)) and not isinstance(value, tables.Rows):
        return [text_of(item) for item in value]
    if isinstance(value, dict) and all(map(text_of, value)):  # a key cannot be empty
        return {text_of(key): text_of(item) for key, item in value.items()}
    return text_of(value)


def _assignment(name: str, held: Any) -> str:
    """Code that sets a variable. It unsets first, or bash could evaluate the value."""
    fresh = (
        f"__kpool_key=$(builtin declare -p {name} 2>/dev/null) || :\n"
        f"builtin unset -n {name}; builtin unset -v {name}\n"
    )
    if isinstance(held, list):
        return f"{fresh}{name}=({' '.join(map(_quoted, held))})\n"
    if isinstance(held, dict):
        each = '__kpool_key={1}; {0}["$__kpool_key"]={2}\n'
        items = (each.format(name, _quoted(key), _quoted(item)) for key, item in held.items())
        return f"{fresh}builtin declare -A {name}; {name}=()\n{''.join(items)}"
    exported = f"[[ ! $__kpool_key =~ ^declare\\ -[[:alpha:]]*x ]] || builtin export {name}"
    return f"{fresh}{name}={_quoted(held)}\n{exported}\n"


def _quoted(text: str) -> str:
    """Quote text in ASCII, so that it reads the same in any locale and with any line ends."""
    if "\0" in text:
        raise Unfit("a shell cannot hold a NUL in text; send bytes, which it gets in base64")
    try:
        data = text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise Unfit("its text has half of a surrogate pair; remove that") from None
    return "$'" + "".join(_ESCAPES[byte] for byte in data) + "'"


def _is_whole(text: str) -> bool:
    return not text or text.removeprefix("-").isdecimal()


def _decoded(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


_ESCAPES = [chr(n) if 32 <= n < 127 and chr(n) not in "\\'!" else f"\\x{n:02x}" for n in range(256)]
