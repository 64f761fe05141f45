"""What a repository is made of: its languages, its technologies and its dependencies."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ConfigDict

from kernel_pool import InvalidRequest

from .. import worktree
from ..texts import MAX_SIZE, Saved, plain
from .declared import Dependency, declared, reader_of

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


class Description(BaseModel):
    model_config = ConfigDict(frozen=True)

    root: str
    branch: str | None
    commit: str | None
    files: int
    languages: dict[str, int]
    """The number of files in each, most first."""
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
