"""ruff, as a command for files and as a server for cells."""

import functools
import json
import os
import threading
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernel_pool import Finding
from kernel_pool.hooks import Edit, Fix
from kernel_pool.sdk.text import read_text

from ..documents import Document
from ..source import Severity, Source
from . import programs
from .language_server import LanguageServer
from .programs import upwards

# A project's settings may ask for fixes, and a review changes no file.
_CHECK = ["check", "--no-cache", "--no-fix", "--no-fix-only", "--output-format", "json"]
_AT_ONCE = 24_000  # characters of paths, which Windows has room for
_NOT_FOR_CELLS = ["F704", "PLE1142"]  # a kernel lets `await` stand at the top

FAULTS = (
    "F E9 E711 E712 E721 E722 W605 PLE PLW0129 PLW0133 PLW0177 PLW0711 PLW1501 B002 "
    "B004 B006 B012 B015 B016 B018 B021 B022 B023 B025 B029 B030 B032 B033 B035"
).split()
STYLE = "E401 E501 E701 E702 E713 E714 E731 E741 N801 N802 D101 D103".split()
NEVER = ["F405", "PLE0604", "PLE0605"]
"""Rules that mostly give false alarms: after `import *`, and on a computed `__all__`."""
LINE_LENGTH = 120
TARGET = "py314"

SECURITY: dict[str, Severity] = {
    **dict.fromkeys(["S102", "S307", "S506", "S602", "S605", "S608"], "error"),
    **dict.fromkeys("S103 S201 S202 S301 S302 S304 S305 S306 S312 S323 S501".split(), "warning"),
    **dict.fromkeys("S502 S503 S505 S507 S609 S610 S611 S612 S701".split(), "warning"),
    **dict.fromkeys(["S303", "S314", "S324"], "info"),
}
"""The security rules, without those that report every `assert`, `random` or `subprocess.run`."""

_ERRORS = ("invalid-syntax", "E9", "F404", "F407", "F50", "F52", "F62", "F7", "F82", "PLE")
_LESSER = ("F403", "F504", "F522", "F523", "F541", "PLE25", "E711", "E712", "E721")
_CATEGORIES = {
    "syntax": ("invalid-syntax", "E9", "F404", "F407", "F62", "F7"),
    "dead-code": ("F401", "F811", "F841", "F842", "ARG", "ERA", "B018"),
    "complexity": ("C90", "PLR09"),
    "documentation": ("D1", "D2", "D3", "D4", "DOC"),
    "types": ("ANN",),
    "correctness": ("F5", "F6", "F8", "B0", "B9", "PLE", "PLW", "ASYNC", "E722", "W605"),
}


def program() -> str:
    try:
        from ruff import find_ruff_bin

        return str(find_ruff_bin())
    except (ImportError, FileNotFoundError):
        raise programs.missing("ruff") from None


@functools.lru_cache(maxsize=4096)
def settings_for(folder: Path) -> Path | None:
    """The settings file that ruff would find from this folder."""
    names = (".ruff.toml", "ruff.toml", "pyproject.toml")
    paths = (each / name for each in upwards(folder) for name in names)
    return next((path for path in paths if os.path.isfile(path) and _table(path) is not None), None)


def wanted(paths: Sequence[Path]) -> set[Path]:
    """The files below these that the project's settings do not exclude."""
    command = [program(), "check", "--no-cache", "--no-respect-gitignore", "--show-files", "--"]
    listed = (programs.run("ruff", [*command, *some], None) for some in _batches(paths))
    return {Path(line) for text in listed for line in text.splitlines()}


def check_files(documents: Sequence[Document], follow: bool) -> list[Finding]:
    """Lint UTF-8 files, which ruff reads itself. With `follow`, their project's settings apply."""
    groups: dict[Path | None, dict[Path, Source]] = defaultdict(dict)
    for each in documents:
        assert each.path
        groups[settings_for(each.path.parent) if follow else None][each.path] = each.sources[0]
    found = []
    for settings, sources in groups.items():
        for some in _batches([*sources]):
            command = [program(), *_CHECK, *_choice(settings), "--", *some]
            with programs.answer("ruff", programs.run("ruff", command, None)) as items:
                for item in items:
                    found += sources[Path(item["filename"])]._located([_finding(item, settings)])
    return found


def check_sources(sources: Sequence[Source], path: Path | None, follow: bool) -> list[Finding]:
    """Lint the text of one file, or cells that share a namespace."""
    settings = settings_for(path.parent) if path and follow else None
    text, flags = sources[0].code, _choice(settings)
    name = str(path or "cell.ipynb")
    if sources[0].is_cell:
        empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        cells = [{**empty, "source": each.code} for each in sources]
        text = json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells})
        flags += ["--extend-select", "F821"]  # the checks of notebooks are built on it
        name = f"{os.path.splitext(name)[0]}.ipynb"
    command = [program(), *_CHECK, *flags, f"--stdin-filename={name}", "-"]
    with programs.answer("ruff", programs.run("ruff", command, None, text)) as items:
        pairs = [(sources[(item.get("cell") or 1) - 1], item) for item in items]
        return [f for source, item in pairs for f in source._located([_finding(item, settings)])]


def check_despite_comments(code: str) -> list[Finding]:
    """Check syntax and security, and ignore `noqa` comments."""
    flags = ["--isolated", "--ignore-noqa", f"--target-version={TARGET}"]
    command = [program(), *_CHECK, *flags, "--select", ",".join(SECURITY), "-"]
    with programs.answer("ruff", programs.run("ruff", command, None, code)) as items:
        return [_finding(item, None) for item in items]


class _Server:
    """The process's one ruff server. It caches answers, since several hooks ask about a cell."""

    def __init__(self) -> None:
        self._server: LanguageServer | None = None
        self._owner = 0
        self._lock = threading.Lock()
        self.check = functools.lru_cache(maxsize=16)(self._check)

    def close(self) -> None:
        self.check.cache_clear()
        if self._server and self._owner == os.getpid():
            self._server.close()

    def _check(self, code: str) -> Sequence[Finding]:
        with self._lock:
            if self._server is None or self._owner != os.getpid():
                rules = {"select": [*FAULTS, *SECURITY], "ignore": [*NEVER, *_NOT_FOR_CELLS]}
                lines = [f"lint.{key} = {json.dumps(value)}" for key, value in rules.items()]
                files = {"ruff.toml": "\n".join([f'target-version = "{TARGET}"', *lines])}
                self._server = LanguageServer("ruff", [program(), "server"], {}, files)
                self._owner = os.getpid()
        return [_diagnostic(item) for item in self._server.diagnose(code)]


SERVER = _Server()


def _choice(settings: Path | None) -> list[str]:
    if settings is None:
        rules = ["--select", ",".join([*FAULTS, *STYLE, *SECURITY]), "--ignore", ",".join(NEVER)]
        return ["--isolated", f"--target-version={TARGET}", f"--line-length={LINE_LENGTH}", *rules]
    ignored = tuple(_ignored(settings))  # a flag would override the file
    added = [rule for rule in SECURITY if not rule.startswith(ignored)]
    return ["--extend-select", ",".join(added)] if added else []


def _ignored(settings: Path, depth: int = 0) -> Iterator[str]:
    table = _table(settings) or {}
    for section in (table, table.get("lint")):
        for key in ("ignore", "extend-ignore") if isinstance(section, dict) else ():
            listed = section.get(key) if section else None
            yield from map(str, listed) if isinstance(listed, list) else ()
    if isinstance(base := table.get("extend"), str) and depth < 8:
        yield from _ignored(settings.parent / os.path.expanduser(base), depth + 1)


def _table(path: Path) -> Mapping[str, Any] | None:
    """ruff's table in a settings file. A broken file is left for ruff to report."""
    try:
        whole = tomllib.loads(read_text(path)) if os.path.isfile(path) else {}
        return whole.get("tool", {}).get("ruff") if path.name == "pyproject.toml" else whole
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}


def _batches(paths: Sequence[Path]) -> Iterator[list[str]]:
    batch, size = [], 0
    for name in map(str, paths):
        batch.append(name)
        if (size := size + len(name) + 3) > _AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _finding(item: dict[str, Any], settings: Path | None) -> Finding:
    fix = None
    if offered := item.get("fix"):
        spans = ((e["location"], e["end_location"], e["content"]) for e in offered["edits"])
        edits = [_edit(a["row"], a["column"], b["row"], b["column"], text) for a, b, text in spans]
        is_safe = offered["applicability"] == "safe"
        fix = Fix(message=offered["message"] or item["message"], edits=edits, safe=is_safe)
    rule, at = item["code"] or item.get("name") or "invalid-syntax", item["location"]
    return as_finding(rule, item["message"], at["row"], at["column"], fix, bool(settings))


def _diagnostic(item: dict[str, Any]) -> Finding:
    def place(position: dict[str, int]) -> tuple[int, int]:
        return position["line"] + 1, position["character"] + 1

    fix, data = None, item.get("data") or {}
    if data.get("edits"):
        spans = ((e["range"]["start"], e["range"]["end"], e["newText"]) for e in data["edits"])
        edits = [_edit(*place(start), *place(end), text) for start, end, text in spans]
        fix = Fix(message=data["title"], edits=edits, safe=bool(data.get("is_preferred")))
    rule, message = item.get("code") or "invalid-syntax", item["message"].partition("\n")[0]
    return as_finding(rule, message, *place(item["range"]["start"]), fix, False)


def _edit(line: int, column: int, end_line: int, end_column: int, text: str) -> Edit:
    text = text.replace("\r\n", "\n")
    return Edit(line=line, column=column, end_line=end_line, end_column=end_column, text=text)


def as_finding(
    rule: str, message: str, line: int, column: int, fix: Fix | None, chosen: bool
) -> Finding:
    """Give ruff's report a category and a severity. A rule that was `chosen` at least warns."""
    severity: Severity
    if rule[0] == "S" and rule[1:].isdigit():
        category, severity = "security", SECURITY.get(rule, "warning")
        if "seems safe" in message:  # the command is written out, and our bash rules have read it
            severity = "info"
    else:
        matching = (name for name, prefixes in _CATEGORIES.items() if rule.startswith(prefixes))
        category, is_lesser = next(matching, "style"), rule.startswith(_LESSER)
        severity = "error" if rule.startswith(_ERRORS) and not is_lesser else "warning"
        if not chosen and (rule in STYLE or rule in ("F403", "F541", "B023")):
            severity = "info"
    rule = "syntax-error" if rule == "invalid-syntax" else rule
    about = {"line": line, "column": column, "category": category, "fix": fix}
    return Finding(rule=rule, message=message, severity=severity, **about)
