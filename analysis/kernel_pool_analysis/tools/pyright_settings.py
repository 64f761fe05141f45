"""A project's own settings for pyright, in `pyrightconfig.json` or `pyproject.toml`."""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernel_pool.sdk.project import PathPatterns
from kernel_pool.sdk.text import read_text

from ..documents import Document
from ..folders import upwards
from . import programs

_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/|,(?=\s*[]}])', re.DOTALL)


def find(folder: Path) -> Path | None:
    for each in upwards(folder):
        for path in (each / "pyrightconfig.json", each / "pyproject.toml"):
            if os.path.isfile(path) and _table(path) is not None:
                return path
    return None


def included(documents: Sequence[Document], settings: Path) -> list[Document]:
    """Those that the settings cover. pyright would apply its `exclude` to files only."""
    table = _table(settings) or {}

    def matches(key: str, document: Document) -> bool:
        assert document.path
        listed = [os.path.normpath(each).replace(os.sep, "/") for each in _list(table, key)]
        patterns = PathPatterns(["*" if each == "." else f"/{each}" for each in listed])
        return patterns.covers(Path(os.path.relpath(document.path, settings.parent)))

    chosen = [each for each in documents if not table.get("include") or matches("include", each)]
    return [each for each in chosen if not (matches("exclude", each) or matches("ignore", each))]


def check_include(settings: Path) -> None:
    for name in _list(_table(settings) or {}, "include"):
        if "*" not in name and not os.path.exists(settings.parent / name):
            problem = f"pyright is to include {name}, which does not exist"
            raise programs.ToolFailed(f"{problem}; correct {settings}")


def extending(path: Path, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Settings for a folder of ours that build on the project's."""
    ours = dict(defaults)
    table, folder = _table(path) or {}, path.parent
    # Their file is not the one that pyright starts from, so what it assumes of the root is said.
    paths = [folder, *(folder / each for each in _list(table, "extraPaths")), folder / "src"]
    ours |= {"extends": str(path), "extraPaths": [*map(str, paths)]}
    if "stubPath" not in table and (folder / "typings").is_dir():
        ours["stubPath"] = str(folder / "typings")
    if "pythonVersion" in table:
        del ours["pythonVersion"]
    venvs = folder / str(table.get("venvPath", "."))
    if "venv" in table and (venvs / str(table["venv"])).is_dir():
        ours |= {"venvPath": str(venvs), "venv": table["venv"]}
    return ours


def _table(path: Path) -> Mapping[str, Any] | None:
    """If it is broken, pyright is left to say so."""
    try:
        text = read_text(path)
        if path.suffix == ".toml":
            return tomllib.loads(text).get("tool", {}).get("pyright")
        for _ in range(2):  # a comment may stand between a comma and its bracket
            text = _COMMENT.sub(lambda found: found[1] or "", text)
        return dict(json.loads(text))
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        return {}


def _list(table: Mapping[str, Any], key: str) -> list[str]:
    return [*map(str, listed)] if isinstance(listed := table.get(key), list) else []
