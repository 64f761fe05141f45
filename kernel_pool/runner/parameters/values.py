"""Reads parameters' values from text, YAML and JSON, and gives each the type of its default."""

import contextlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...errors import InvalidRequest
from ...formats.text_file import read_text

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "y", "t", "1"), True),
    **dict.fromkeys(("false", "no", "off", "n", "f", "0"), False),
}
_NULLS = ("None", "null", "Null", "NULL", "~")
_NUMBER = re.compile(
    r"[+-]?((\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d+)?|\.?inf(inity)?|\.?nan)", re.ASCII
)
_WANTED = {
    "text": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "list": "a list, such as '[1, 2]'",
    "mapping": "a mapping, such as '{a: 1}'",
}
MAX_SIZE = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_TOO_DEEP = f"it is nested past {MAX_DEPTH} levels"


class Plain(str):
    """Text with no quotes around it, which may stand for a number, a boolean or a list."""


class Nothing(Plain):
    """A null in a file of parameters."""


@dataclass(frozen=True)
class Default:
    """One assignment of the cell tagged `parameters`."""

    name: str
    kind: str | None
    """A key of `_WANTED`, or None if the cell does not show the type."""
    text: str
    sample: Any = None
    """For a list or a mapping, a value whose parts have the right types."""
    form: str = ""
    """What the language needs in order to assign this name again, such as `const`."""
    annotation: str = ""
    help: str = ""


def kind_of(value: Any) -> str | None:
    kinds = {str: "text", bool: "boolean", int: "integer", float: "number", dict: "mapping"}
    return "list" if isinstance(value, list | tuple | set) else kinds.get(type(value))


def typed(value: Any, default: Default) -> Any:
    """Convert a value to its default's type. An error quotes no value, as that may be a secret."""
    try:
        return _convert(value, default.kind, default.sample)
    except ValueError:
        raise InvalidRequest(
            f"the parameter {default.name!r} must be {_WANTED[default.kind or 'text']}, like its "
            f"default {default.text[:60]}; correct the value or the default"
        ) from None


def _convert(value: Any, kind: str | None, sample: Any) -> Any:
    if isinstance(value, Nothing):
        return None
    if kind is None:
        return guess(value)
    if isinstance(value, Plain) and kind != "text" and value.strip() in _NULLS:
        return None
    if isinstance(value, str) and kind in ("list", "mapping"):
        value = parse(value)
    if kind == "list" and isinstance(value, list):
        return [_item(item, _common(sample)) for item in value]
    if kind == "mapping" and isinstance(value, dict):
        known = sample if isinstance(sample, dict) else {}
        keys = (_item(Plain(key), _common(list(known)) if known else "") for key in value)
        other = _common(list(known.values()))
        return {k: _item(v, known.get(k, other)) for k, v in zip(keys, value.values(), strict=True)}
    if not isinstance(value, str) or kind in ("list", "mapping"):
        raise ValueError
    return str(value) if kind == "text" else _scalar(value.strip().lower(), kind)


def _common(samples: Any) -> Any:
    """One sample that stands for all of a list's items, or None if their types differ."""
    kinds = {kind_of(each): each for each in samples} if kind_of(samples) == "list" else {}
    if set(kinds) == {"integer", "number"}:
        return 0.5
    return next(iter(kinds.values())) if len(kinds) == 1 else None


def _item(value: Any, sample: Any) -> Any:
    with contextlib.suppress(ValueError):  # a list may be mixed
        return _convert(value, kind_of(sample), sample)
    return guess(value)


def _scalar(word: str, kind: str) -> Any:
    if kind == "boolean":
        if word not in _BOOLEANS:
            raise ValueError
        return _BOOLEANS[word]
    if not _NUMBER.fullmatch(word):
        raise ValueError
    if kind == "integer" and re.fullmatch(r"[+-]?[\d_]+", word):
        return int(word)
    number = float(re.sub(r"\.(?=inf|nan)", "", word))
    if kind == "integer" and not (number.is_integer() and abs(number) <= 2**53):
        raise ValueError
    return int(number) if kind == "integer" else number


def guess(value: Any) -> Any:
    """Convert a value that has no default. Text becomes a number only if none of it is lost."""
    if isinstance(value, list):
        return [guess(item) for item in value]
    if isinstance(value, dict):
        return {str(key): guess(item) for key, item in value.items()}
    if not isinstance(value, Plain):
        return value
    if isinstance(value, Nothing) or value in _NULLS:
        return None
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    with contextlib.suppress(ValueError):
        if str(int(value)) == value:
            return int(value)
    with contextlib.suppress(ValueError):
        exponent = re.fullmatch(r"-?\d(\.\d+)?[eE][+-]?\d\d?", value)
        if math.isfinite(number := float(value)) and (repr(number) == value or exponent):
            return number
    return str(value)


def read_file(path: str) -> str:
    """Read a small text file that the command line names. It may be a pipe."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SIZE + 1)
        if len(data) > MAX_SIZE:
            raise InvalidRequest(f"{path} is over {MAX_SIZE >> 20} MB; make it smaller")
        return read_text(data)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}; correct the path") from None
    except UnicodeError:
        raise InvalidRequest(f"{path} is not in UTF-8; save it as UTF-8") from None


def read_parameters(path: str) -> dict[str, Any]:
    text = read_file(path)
    try:
        values = parse(text)
    except ValueError as error:
        raise InvalidRequest(f"cannot read {path} as YAML or JSON: {error}; correct it") from None
    if not isinstance(values, dict | Nothing):
        raise InvalidRequest(f"{path} holds no mapping; write a line of `name: value` for each")
    return values if isinstance(values, dict) else {}


def parse(text: str) -> Any:
    """Read JSON or YAML, and keep each scalar as it was written. Raises ValueError."""
    try:
        try:  # first, because YAML refuses the tabs and surrogate pairs of some JSON
            raw = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), Plain)
            return _from_json(json.loads(text, object_pairs_hook=_mapping, **raw), 0)  # pyright: ignore[reportArgumentType]
        except json.JSONDecodeError:
            return _from_yaml(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _mapping(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it sets {key!r} twice")
        found[key] = value
    return found


def _from_json(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, list):
        return [_from_json(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: _from_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, bool):
        return Plain(json.dumps(value))
    return Nothing() if value is None else value


def _from_yaml(text: str) -> Any:
    import yaml

    room = MAX_VALUES

    def convert(node: Any, depth: int) -> Any:
        nonlocal room
        if (room := room - 1) < 0:  # aliases can make a short file endless
            raise ValueError(f"it has over {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise ValueError(f"line {node.start_mark.line + 1} has a tag, and only data is read")
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            own = _mapping(
                (str(convert(key, depth + 1)), convert(item, depth + 1)) for key, item in node.value
            )
            merged = own.pop("<<", [])
            bases = merged if isinstance(merged, list) else [merged]
            return {key: item for base in [*bases[::-1], own] for key, item in dict(base).items()}
        if node.tag.endswith(":null"):
            return Nothing()
        quoted = node.style or text.startswith("!!str", node.start_mark.index)
        return node.value if quoted else Plain(node.value)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise ValueError(f"line {mark.line + 1}: {problem}" if mark else problem) from None
    return Nothing() if root is None else convert(root, 0)


def as_yaml_types(text: str, origin: str) -> dict[str, Any]:
    """Read parameters as papermill does: with the types of YAML 1.1, but dates left as text."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_date(self, node: Any) -> Any:
            return self.construct_scalar(node)

    Loader.add_constructor("tag:yaml.org,2002:timestamp", Loader.construct_date)
    try:
        parse(text)  # for its limits
        try:
            values = yaml.load(text, Loader)  # a SafeLoader # kpool: ignore[S506]
        except yaml.YAMLError:
            values = json.loads(text)
    except ValueError as error:
        raise InvalidRequest(f"cannot read {origin} as YAML or JSON: {error}; correct it") from None
    if not isinstance(values or {}, dict):
        raise InvalidRequest(f"{origin} holds no mapping; write `name: value` for each")
    return values or {}
