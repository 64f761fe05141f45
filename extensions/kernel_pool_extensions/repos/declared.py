"""Reads the dependencies that a project's files declare. None of those files is run."""

import ast
import configparser
import contextlib
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from pydantic import BaseModel, ConfigDict

from ..edits.source import parse

Found = Iterator[tuple[str, str, str]]
"""Names, versions and groups."""
REQUIREMENTS = re.compile(r"(^|/)([\w.-]*requirements[\w.-]*|requirements/[\w.-]+)\.(txt|in)$")
LINE = re.compile(r"(?m)^[ \t]*([A-Za-z0-9][^#\\\n]*?)(?=[ \t]*(?:\s#|\\|\s--|$))")


class Dependency(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    version: str
    """As it is written, such as `>=2`. Empty if any will do."""
    group: str
    """Empty for those that are always needed."""
    ecosystem: str
    file: str


def reader_of(name: str) -> tuple[str, Callable[[str], Found]] | None:
    if REQUIREMENTS.search(name):
        return "python", lambda text: _python(LINE.findall(text))
    return _READERS.get(PurePosixPath(name).name)


def declared(name: str, text: str) -> list[Dependency]:
    """Raises ValueError if the file is malformed."""
    ecosystem, read = reader_of(name) or ("", lambda _: iter(()))
    try:
        return [
            Dependency(name=each, version=version, group=group, ecosystem=ecosystem, file=name)
            for each, version, group in read(text)
        ]
    except (TypeError, AttributeError, RecursionError, configparser.Error, yaml.YAMLError) as error:
        raise ValueError(type(error).__name__) from None


def lists_in(pyproject: Any) -> dict[str, Any]:
    """The lists of requirements in a pyproject.toml, by their groups."""
    project = pyproject.get("project", {})
    main = {"": project["dependencies"]} if "dependencies" in project else {}
    return {
        **main,
        **project.get("optional-dependencies", {}),
        **pyproject.get("dependency-groups", {}),
    }


def requirement(text: object) -> Requirement | None:
    with contextlib.suppress(InvalidRequirement):
        return Requirement(text) if isinstance(text, str) else None
    return None


def _python(texts: Iterable[object], group: str = "") -> Found:
    return ((each.name, str(each.specifier), group) for each in map(requirement, texts) if each)


def _tables(tables: Iterable[tuple[str, Any]]) -> Found:
    for group, table in tables:
        for name, value in table.items():
            version = value.get("version", "") if isinstance(value, dict) else value
            yield name, version if isinstance(version, str) and version != "*" else "", group


def _pyproject(text: str) -> Found:
    found = tomllib.loads(text)
    for group, texts in lists_in(found).items():
        yield from _python(texts, group)
    poetry = found.get("tool", {}).get("poetry", {})
    groups = {"": poetry, **poetry.get("group", {})}
    tables = ((name, each.get("dependencies", {})) for name, each in groups.items())
    yield from (each for each in _tables(tables) if each[0] != "python")


def _setup_cfg(text: str) -> Found:
    (parser := configparser.ConfigParser(interpolation=None)).read_string(text)
    return _python(LINE.findall(parser.get("options", "install_requires", fallback="")))


def _setup_py(text: str) -> Found:
    for node in ast.walk(parse(text)):
        if isinstance(node, ast.keyword) and node.arg == "install_requires":
            yield from _python(getattr(e, "value", None) for e in getattr(node.value, "elts", ()))


def _conda(text: str) -> Found:
    for each in yaml.safe_load(text).get("dependencies", ()):
        if isinstance(each, dict):
            yield from _python(each.get("pip", ()), "pip")
        elif found := re.fullmatch(r"(?:\S+::)?([\w.-]+) *(.*)", each):
            yield found[1], found[2], ""


def _sections(load: Callable[[str], Any], **groups: str) -> Callable[[str], Found]:
    def read(text: str) -> Found:
        found = load(text)
        return _tables((group.strip("_"), found.get(key, {})) for group, key in groups.items())

    return read


def _go(text: str) -> Found:
    found = re.findall(r"(?m)^(?:require)?[ \t]+([\w./~-]+) (v\S+)[ \t]*$", text)
    return ((name, version, "") for name, version in found)


_READERS: dict[str, tuple[str, Callable[[str], Found]]] = {
    "pyproject.toml": ("python", _pyproject),
    "setup.cfg": ("python", _setup_cfg),
    "setup.py": ("python", _setup_py),
    "Pipfile": ("python", _sections(tomllib.loads, _="packages", dev="dev-packages")),
    "environment.yml": ("conda", _conda),
    "environment.yaml": ("conda", _conda),
    "package.json": ("npm", _sections(json.loads, _="dependencies", dev="devDependencies")),
    "deno.json": ("deno", _sections(json.loads, _="imports")),
    "Cargo.toml": ("cargo", _sections(tomllib.loads, _="dependencies", dev="dev-dependencies")),
    "go.mod": ("go", _go),
}
