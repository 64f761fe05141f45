"""What a repository is made of: its languages, its technologies and its dependencies."""

import ast
import configparser
import contextlib
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from pydantic import BaseModel, ConfigDict

from kernel_pool import InvalidRequest

from .. import worktree
from ..edits.source import parse
from ..texts import MAX_SIZE, Saved, plain

_LANGUAGES = {
    ending: name.strip()
    for each in (
        "Python: py pyi pyx; Jupyter: ipynb; JavaScript: js mjs cjs jsx; Shell: sh bash; SQL: sql; "
        "TypeScript: ts mts cts tsx; R: r rmd; Julia: jl; Rust: rs; Go: go; C: c h; C#: cs; "
        "C++: cc cpp cxx hpp; Java: java; Kotlin: kt; Scala: scala; Swift: swift; Ruby: rb; "
        "PHP: php; Lua: lua; HTML: html htm; CSS: css scss; Markdown: md; Fortran: f f90"
    ).split(";")
    for name, endings in [each.split(":")]
    for ending in endings.split()
}
_BY_FILE = {
    "Docker": r"Dockerfile[\w.-]*|(docker-)?compose\.ya?ml",
    "GitHub Actions": r"\.github/workflows/.*",
    "GitLab CI": r"\.gitlab-ci\.yml",
    "Make": r"Makefile",
    "CMake": r"CMakeLists\.txt",
    "uv": r"uv\.lock",
    "Poetry": r"poetry\.lock",
    "conda": r"environment\.ya?ml",
    "tox": r"tox\.ini",
    "pytest": r"conftest\.py|pytest\.ini",
    "pre-commit": r"\.pre-commit-config\.yaml",
    "Node.js": r"package\.json",
    "Deno": r"deno\.jsonc?",
    "Cargo": r"Cargo\.toml",
    "Maven": r"pom\.xml",
    "Gradle": r"build\.gradle(\.kts)?",
    "Terraform": r".*\.tf",
    "Helm": r"Chart\.yaml",
    "dbt": r"dbt_project\.yml",
}
_BY_PACKAGE = {
    each.lower(): each
    for each in (
        "Django Flask FastAPI Streamlit SQLAlchemy Celery NumPy SciPy pandas Polars DuckDB Dask "
        "PySpark Matplotlib scikit-learn TensorFlow JAX Transformers pytest Sphinx MkDocs React "
        "Vue Svelte Express Vite Jest Vitest"
    ).split()
} | {"torch": "PyTorch", "next": "Next.js"}
_MOST_MANIFESTS = 500

Found = Iterator[tuple[str, str, str]]
"""Each dependency's name, version and group."""
REQUIREMENTS = re.compile(r"(^|/)([\w.-]*requirements[\w.-]*|requirements/[\w.-]+)\.(txt|in)$")
LINE = re.compile(r"(?m)^[ \t]*([A-Za-z0-9][^#\\\n]*?)(?=[ \t]*(?:\s#|\\|\s--|$))")


class Dependency(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    version: str
    """As it is written, such as `>=2`. Empty if any will do."""
    group: str
    """The extra or the group. It is empty for a dependency that is always needed."""
    ecosystem: str
    file: str


class Description(BaseModel):
    model_config = ConfigDict(frozen=True)

    root: str
    branch: str | None
    commit: str | None
    files: int
    languages: dict[str, int]
    """The number of files in each language, most first."""
    technologies: list[str]
    dependencies: list[Dependency]
    unreadable: list[str]
    """Files that should declare dependencies, but are malformed."""

    def __str__(self) -> str:
        by_file: dict[str, list[str]] = {}
        for each in self.dependencies:
            place = f"{each.file} [{each.group}]" if each.group else each.file
            by_file.setdefault(place, []).append(f"{each.name} {each.version}".strip())
        rows = {
            "Languages": [f"{name} ({count})" for name, count in self.languages.items()],
            "Technologies": self.technologies,
            **by_file,
            "Cannot be read": self.unreadable,
        }
        at = f"{self.branch or 'no branch'}, at {(self.commit or 'no commit')[:10]}"
        lines = (f"{name}: {', '.join(items)}" for name, items in rows.items() if items)
        return "\n".join([f"{self.root}: {self.files:,} files on {at}", *lines])


def describe(
    root: Path, names: Sequence[str], branch: str | None, commit: str | None
) -> Description:
    found, unreadable = [], []
    for name in [*filter(reader_of, names)][:_MOST_MANIFESTS]:
        try:
            file = worktree.read(root, name, MAX_SIZE)
            found += declared(name, plain(Saved.of(file.data, name).text)) if file else ()
        except (InvalidRequest, ValueError):
            unreadable.append(name)
    languages = Counter(_LANGUAGES.get(PurePosixPath(each).suffix[1:].lower()) for each in names)
    listing = "\n".join(names)
    used = {name for name, file in _BY_FILE.items() if re.search(rf"(?m)(^|/)({file})$", listing)}
    used |= {_BY_PACKAGE[e.name.lower()] for e in found if e.name.lower() in _BY_PACKAGE}
    return Description(
        root=str(root),
        branch=branch,
        commit=commit,
        files=len(names),
        languages={name: count for name, count in languages.most_common() if name},
        technologies=sorted(used, key=str.lower),
        dependencies=found,
        unreadable=unreadable,
    )


def reader_of(name: str) -> tuple[str, Callable[[str], Found]] | None:
    if REQUIREMENTS.search(name):
        return "python", lambda text: _python(LINE.findall(text))
    return _READERS.get(PurePosixPath(name).name)


def declared(name: str, text: str) -> list[Dependency]:
    """The dependencies that a file declares. It is never run. Raises ValueError if malformed."""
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
