"""The tags, comments and metadata that nbclient, nbmake and nbval give a meaning."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidRequest
from ..formats.notebook_file import Notebook
from ..kernels import languages
from ..kernels.languages import PYTHON, Language

_MARKER = re.compile(r"^[ \t]*(?:#+|//|--)[ \t]*((?:NBVAL|PYTEST_VALIDATE)_\w+)[ \t\r]*$", re.M)
_CHECKS = {
    "nbval-check-output": True,
    "nbval-ignore-output": False,
    "pytest-validate-ignore-output": False,
}


@dataclass
class Step:
    """A code cell of a notebook, with what its tags and metadata ask for."""

    number: int
    """The cell's place among all the cells of the file, from 1. The injected cell has 0."""
    cell: dict[str, Any]
    may_raise: bool = False
    check_output: bool | None = None
    mocks: dict[str, Any] = field(default_factory=dict)
    afterwards: str = ""
    hidden: str = ""
    """Code that sets the secret parameters. It runs after the cell, and is never saved."""
    saved: list[dict[str, Any]] | None = None
    """The outputs that the cell was saved with, or None if it had never been run."""

    @property
    def source(self) -> str:
        return self.cell["source"].replace("\r\n", "\n")

    def clear(self) -> None:
        """Remove what an earlier run left."""
        self.cell.update(outputs=[], execution_count=None)
        for name in ("execution", "kpool"):
            self.cell["metadata"].pop(name, None)

    def raised_before(self, name: str) -> bool:
        return any(output.get("ename") == name for output in self.saved or ())


@dataclass(frozen=True)
class Execution:
    """A notebook's `metadata.execution`."""

    timeout: float | None = None
    allow_errors: bool = False


@dataclass
class Plan:
    """A notebook that is ready to run."""

    notebook: Notebook
    steps: list[Step]
    execution: Execution = field(default_factory=Execution)
    stamp: object = None
    """The status of the notebook's file when it was read, by which an edit is noticed."""
    is_kept: bool = False
    """Whether the outputs will be saved."""
    left_out: list[Step] = field(default_factory=list)
    """The steps that `until` and `skip_tags` took out of `steps`. They have no outputs."""


def steps(notebook: Notebook, *, only_nbclient: bool = False) -> list[Step]:
    found = []
    for number, cell in enumerate(notebook["cells"], 1):
        if cell["cell_type"] != "code" or not cell["source"].strip():
            continue
        marks = [tag for tag in cell["metadata"].get("tags", ()) if isinstance(tag, str)]
        if only_nbclient:
            marks = [mark for mark in marks if not mark.startswith("nbval")]
        else:  # last, since a comment overrides a tag
            marks += [word.lower().replace("_", "-") for word in _MARKER.findall(cell["source"])]
        if {"skip-execution", "nbval-skip"}.isdisjoint(marks):
            step = Step(
                number, cell, not {"raises-exception", "nbval-raises-exception"}.isdisjoint(marks)
            )
            if not only_nbclient:
                step.check_output = next((_CHECKS[m] for m in marks[::-1] if m in _CHECKS), None)
                step.mocks, step.afterwards = _nbmake(cell["metadata"], number)
            if cell["outputs"] or cell["execution_count"] is not None:
                step.saved = cell["outputs"]
            found.append(step)
    return found


def execution(notebook: Notebook) -> Execution:
    table = _table(notebook["metadata"], "execution")
    timeout, allowed = table.get("timeout"), table.get("allow_errors") or False
    if type(timeout) not in (int, float, type(None)) or type(allowed) is not bool:
        raise InvalidRequest(
            "its metadata.execution is wrong; give timeout a number, and allow_errors true or false"
        )
    if "timeout" in table and not (timeout and timeout > 0):
        timeout = math.inf
    return Execution(timeout, allowed)


def language_of(notebook: Notebook, in_image: bool) -> tuple[Language, str | None]:
    """The language to run a notebook in, and a notice if that is not the kernel that it names."""
    spec, info = (_table(notebook["metadata"], key) for key in ("kernelspec", "language_info"))
    name = str(spec.get("name") or "")
    if language := languages.built_in(name):
        return language, None
    declared = str(spec.get("language") or info.get("name") or "")
    language = languages.built_in(declared)
    if language is None and name and (in_image or name.lower() in languages.kernelspecs()):
        return languages.resolve(name, in_image), None
    if language is None and declared and not (language := _installed_for(declared)):
        raise InvalidRequest(
            f"its kernel {name or declared!r} is not installed; install it, or use -k"
        )
    language = language or PYTHON
    named = f"names the kernel {name!r}" if name else "names no kernel"
    return language, f"{named}, so it runs on {language.name}"


def _installed_for(language: str) -> Language | None:
    for name, found in sorted(languages.kernelspecs().items()):
        if str(found["spec"].get("language")).lower() == language.lower():
            return languages.resolve(name)
    return None


def _nbmake(metadata: dict[str, Any], number: int) -> tuple[dict[str, Any], str]:
    table = _table(metadata, "nbmake")
    mocks, lines = table.get("mock") or {}, table.get("post_cell_execute") or []
    lines = [lines] if isinstance(lines, str) else lines
    if not (isinstance(mocks, dict) and isinstance(lines, list) and set(map(type, lines)) <= {str}):
        raise InvalidRequest(
            f"cell {number}'s metadata.nbmake is wrong; "
            "give mock a mapping, and post_cell_execute a list of lines"
        )
    return mocks, "\n".join(lines)


def _table(metadata: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := metadata.get(key), dict) else {}
