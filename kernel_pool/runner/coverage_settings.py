"""Reads which files a project wants measured from its settings for coverage.py.

The settings are only read. No plugin that they name is loaded, and none of them enters a sandbox.
"""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import coverage
from coverage.files import GlobMatcher

from ..errors import InvalidRequest
from ..formats.text_file import read_text

_SECTIONS = {
    ".coveragerc": "",
    ".coveragerc.toml": "",
    "setup.cfg": r"^\[coverage:",
    "tox.ini": r"^\[coverage:",
    "pyproject.toml": r"^\[tool\.coverage\b",
}
_MODULE = re.compile(r"[^.#~!$@%^&*()+=,]+\.py")  # the rest are editors' files to coverage.py


class CoverageSettings:
    """The settings for coverage.py in a project's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = _find(folder)
        try:
            with warnings.catch_warnings(action="ignore"):  # they would quote the file
                self._read = coverage.Coverage(config_file=self._file or False)
            self._omit = self._matcher("run:omit")
            self._include = self._matcher("run:include")
            self._unreported = self._matcher("report:omit")
            self._reported = self._matcher("report:include")
        except (coverage.CoverageException, ValueError, TypeError) as error:
            raise InvalidRequest(f"cannot use {self._file} ({error}); correct it") from None
        options = "run:source", "run:source_pkgs", "run:source_dirs"
        names = [name for option in options for name in self.listed(option)]
        self._sources = [path for name in names for path in self._places(name)]

    def listed(self, option: str) -> list[str]:
        value = self._read.get_option(option)
        return [str(each) for each in value] if isinstance(value, list) else []

    @property
    def relative_files(self) -> bool:
        return bool(self._read.get_option("run:relative_files"))

    @property
    def data_file(self) -> str:
        """The data file's name. Settings may name only a new file in the project, or old data."""
        if name := os.environ.get("COVERAGE_FILE"):
            return name
        name = str(self._read.get_option("run:data_file"))
        path = (self.folder / name).resolve()
        if name == ".coverage":
            return name
        is_own = path.is_relative_to(self.folder) and ".git" not in path.parts
        if is_own and (not path.exists() or _is_coverage_data(path)):
            return name
        raise InvalidRequest(
            f"{self._file} names {name} as the data file, which must be a new file in the project "
            "or old coverage data; correct it, or set COVERAGE_FILE"
        )

    def wants(self, path: Path) -> bool:
        if self._omit and self._omit.match(str(path)):
            return False
        if self._sources:
            return any(path.is_relative_to(source) for source in self._sources)
        return not self._include or self._include.match(str(path))

    def reports(self, path: Path) -> bool:
        """Whether `coverage report` would count this file, under its own `omit` and `include`."""
        if self._unreported and self._unreported.match(str(path)):
            return False
        return self.wants(path) and (not self._reported or self._reported.match(str(path)))

    def expected(self) -> Iterator[Path]:
        """The modules under `source`, which count even if nothing imports them."""
        for source in self._sources:
            found = [source]
            for folder, below, names in os.walk(source):
                below[:] = [name for name in below if Path(folder, name, "__init__.py").exists()]
                found += [Path(folder, name) for name in names]
            for path in found:
                if _MODULE.fullmatch(path.name) and self.wants(path):
                    yield from [path] if path.resolve() == path and path.is_file() else []

    def _places(self, name: str) -> list[Path]:
        """Where a name in `source` is, if anywhere. It may be a folder, a package or a module."""
        module = name.replace(".", "/").lstrip("/")
        spellings = [name, *(f"{up}{module}{end}" for up in ("", "src/") for end in ("", ".py"))]
        paths = ((self.folder / each).resolve() for each in spellings if each)
        return [path for path in paths if path.is_relative_to(self.folder) and path.exists()][:1]

    def _matcher(self, option: str) -> GlobMatcher | None:
        patterns = self.listed(option)
        rooted = [os.path.normpath(self.folder / each) for each in patterns if each[:1] not in "*?"]
        return GlobMatcher([*patterns, *rooted], option) if patterns else None


def _is_coverage_data(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return start.startswith(b"SQLite format") and b"coverage_schema" in start


def _find(folder: Path) -> str | None:
    for name, section in _SECTIONS.items():
        path = folder / name
        if path.is_file() and re.search(section, read_text(path, errors="replace"), re.MULTILINE):
            return str(path)
    return None
