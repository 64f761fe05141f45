"""Reads parameters from YAML and JSON, keeping each scalar as it was written."""

import json
from collections.abc import Iterable
from typing import Any

from ...errors import InvalidRequest
from ...formats.text_file import read_text
from .values import Nothing, Plain

MAX_SIZE = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_TOO_DEEP = f"it is nested past {MAX_DEPTH} levels"


def read_file(path: str) -> str:
    """A small file that the command line names, which may be a pipe."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SIZE + 1)
        if len(data) > MAX_SIZE:
            raise InvalidRequest(f"{path} is over {MAX_SIZE >> 20} MB; make it smaller")
        return read_text(data)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}; correct the path") from None
    except UnicodeError:
        raise InvalidRequest(f"{path} is not in UTF-8; save it so") from None


def read(path: str) -> dict[str, Any]:
    text = read_file(path)
    try:
        values = parse(text)
    except ValueError as error:
        raise InvalidRequest(f"cannot read {path} as YAML or JSON: {error}; correct it") from None
    if not isinstance(values, dict | Nothing):
        raise InvalidRequest(f"{path} holds no mapping; write a line of `name: value` for each")
    return values if isinstance(values, dict) else {}


def parse(text: str) -> Any:
    """Raises ValueError."""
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
    """As papermill reads it: with the types of YAML 1.1, but dates left as text."""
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
