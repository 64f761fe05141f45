"""A file, a notebook or a piece of code, taken apart into sources."""

import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernel_pool import Finding, InvalidRequest
from kernel_pool.sdk import Secret, find_secrets, mask, project
from kernel_pool.sdk.project import language_named, open_regular, read_notebook
from kernel_pool.sdk.text import read_text

from . import magics
from .source import MAX_SIZE, Source, finding, is_python, normalize

ENDINGS = {**project.ENDINGS, ".ipynb": "python"}
_CELL = re.compile(r"^# ?%%", re.MULTILINE)


@dataclass(eq=False)
class Document:
    language: str
    file: str | None = None
    """The file's name as findings show it."""
    path: Path | None = None
    texts: dict[int | None, str] = field(default_factory=dict)
    """The text as the user wrote it, by cell. A plain file has the one key None."""
    sources: list[Source] = field(default_factory=list)
    parts: dict[int | None, magics.Parts] = field(default_factory=dict)
    """The parts of each cell. It is empty for a plain file."""
    notebook: dict[str, Any] | None = None
    is_utf8: bool = True
    problems: list[Finding] = field(default_factory=list)
    """Findings that say why all or some of the document cannot be checked."""

    @property
    def own(self) -> list[Source]:
        """The sources that share the kernel's namespace, unlike the body of `%%bash`."""
        return [each.sources[0] for each in self.parts.values()] or self.sources

    def add_cell(self, number: int | None, code: str, known: Any = (), **about: Any) -> None:
        if len(code) > MAX_SIZE:
            self.refuse(f"it is over {MAX_SIZE >> 20} MB, so it is not checked; split it", number)
            return
        parts = magics.split(code, self.language, known, file=self.file, cell=number, **about)
        self.texts[number] = normalize(code)
        if self.take(parts.sources):
            self.parts[number] = parts

    def take(self, sources: list[Source]) -> bool:
        """Add the sources, unless one exceeds the parser's limits and would crash ruff."""
        for each in (each for each in sources if each.language == "python"):
            if isinstance(error := each._parsed, SyntaxError) and not error.lineno:
                self.refuse(error.msg, each.cell)
                return False
        self.sources += sources
        return True

    def refuse(self, why: str, cell: int | None = None) -> None:
        self.problems.append(
            finding("syntax", "unreadable", "error", why, file=self.file, cell=cell)
        )

    def line(self, about: Finding) -> str:
        """The user's line that a finding is about, without its secrets."""
        lines = self._lines.get(about.cell, ())
        return lines[about.line - 1] if about.line and about.line <= len(lines) else ""

    @functools.cached_property
    def found_secrets(self) -> dict[int | None, list[Secret]]:
        in_shell = {each.cell for each in self.sources if each.language == "bash"}
        return {
            cell: find_secrets(text, bare=cell in in_shell) for cell, text in self.texts.items()
        }

    def mask(self, text: str) -> str:
        """Mask this document's secrets in a text, where they may no longer look like secrets."""
        return mask(text, self._secret_values)

    @functools.cached_property
    def _secret_values(self) -> tuple[str, ...]:
        found = self.found_secrets.items()
        values = (self.texts[cell][each.start : each.end] for cell, some in found for each in some)
        return (*dict.fromkeys(value for value in values if len(value) >= 4),)

    @functools.cached_property
    def _lines(self) -> dict[int | None, list[str]]:
        found = self.found_secrets
        return {
            cell: mask(text, found=found[cell], by_shape=False).split("\n")
            for cell, text in self.texts.items()
        }


def read(path: Path, file: str, dialect: str = "duckdb") -> Document:
    """Read a file or a notebook. A failure becomes one of the document's `problems`."""
    document = Document(ENDINGS[path.suffix.lower()], file, path)
    try:
        real = Path(os.path.realpath(path))
        if path.suffix.lower() == ".ipynb":
            _read_notebook(document, read_notebook(real), dialect)
        else:
            data = _bytes(real)
            text = _decode(data, document.language)
            document.is_utf8 = text.encode(errors="replace") in (data, data[3:])
            document.texts[None] = text = normalize(text)
            if document.language == "python" and _CELL.search(text) and not is_python(text):
                document.add_cell(None, text)  # a notebook as a script, with magics
            else:
                document.take([Source(text, document.language, file, dialect=dialect)])
    except InvalidRequest as error:
        document.refuse(str(error))
    return document


def _bytes(path: Path) -> bytes:
    try:
        with open_regular(path) as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_SIZE:
                raise InvalidRequest(f"it is over {MAX_SIZE >> 20} MB; split it, or exclude it")
            return file.read(size)
    except OSError as error:
        raise InvalidRequest(f"it cannot be read: {error.strerror}; fix or exclude it") from None


def _decode(data: bytes, language: str) -> str:
    try:
        text = read_text(data, python=language == "python", keep_ends=True)
    except UnicodeError as error:
        raise InvalidRequest(f"it cannot be decoded ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise InvalidRequest("it is not text; exclude it")
    return text


def _read_notebook(document: Document, notebook: dict[str, Any], dialect: str) -> None:
    tables = (notebook["metadata"].get(key) for key in ("kernelspec", "language_info"))
    spec, info = (table if isinstance(table, dict) else {} for table in tables)
    named = [
        str(each) for each in (spec.get("name"), spec.get("language"), info.get("name")) if each
    ]
    language = next(filter(None, map(language_named, named)), None)
    document.notebook = notebook
    if language is None and (declared := spec.get("language") or info.get("name")):
        message = f"its language is {declared!s:.40}, so it is checked only for secrets"
        document.problems.append(
            finding("syntax", "not-checked", "info", message, file=document.file)
        )
        document.language = "other"
    else:
        document.language = language or "python"
    for number, cell in enumerate(notebook["cells"], 1):
        if cell["cell_type"] == "code" and document.language != "other" and cell["source"].strip():
            document.add_cell(number, cell["source"], dialect=dialect)
        else:
            document.texts[number] = normalize(cell["source"])
