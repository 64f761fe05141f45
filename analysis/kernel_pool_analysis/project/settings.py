"""`[tool.kpool.review]`: the gates, and what to leave out."""

import os
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernel_pool import InvalidRequest
from kernel_pool.sdk import did_you_mean, first_problem
from kernel_pool.sdk.project import read_toml

from ..tools.programs import upwards


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    fail_on: Literal["error", "warning", "info", "never"] = "error"
    max_warnings: int | None = Field(None, ge=0)
    max_complexity: int | None = Field(None, ge=1)
    min_maintainability: float | None = Field(None, ge=0, le=100)
    max_duplicated: float | None = Field(None, ge=0, le=100)
    min_documented: float | None = Field(None, ge=0, le=100)
    baseline: str | None = None
    exclude: list[str] = []
    ignore: list[str] = []
    per_file_ignore: dict[str, list[str]] = {}
    layers: list[str] = []
    sql_dialect: str = "duckdb"
    types: bool = True


def find_root(paths: Sequence[Path]) -> Path:
    """The nearest folder above all the paths that has review settings, or else is a project."""
    try:
        common = Path(os.path.commonpath([p if p.is_dir() else p.parent for p in paths]))
    except ValueError:
        raise InvalidRequest("the paths are on different drives; review them separately") from None
    projects = []
    for folder in upwards(common):
        if os.path.isfile(folder / "pyproject.toml") or os.path.lexists(folder / ".git"):
            projects.append(folder)
        if os.path.lexists(folder / ".git"):
            break
    ours = (each for each in projects if "review" in _kpool_table(each))
    return next(ours, projects[0] if projects else common)


def _kpool_table(root: Path) -> dict[str, Any]:
    return read_toml(root / "pyproject.toml", "tool", "kpool")


def load(root: Path | None, given: Mapping[str, Any]) -> Settings:
    """Read the project's settings. Those `given` replace them, except that lists add up."""
    ours = _kpool_table(root) if root else {}
    where = f" in [tool.kpool.review] of {root}{os.sep}pyproject.toml"
    for key in (key for key in ours if key.replace("-", "_") in Settings.model_fields):
        raise InvalidRequest(f"{key} is in [tool.kpool]; move it to [tool.kpool.review]")
    for key in (key for key in get_close_matches("review", ours) if key != "review"):
        if isinstance(ours[key], dict):
            raise InvalidRequest(f"unknown table [tool.kpool.{key}]; write [tool.kpool.review]")
    if not isinstance(table := ours.get("review", {}), dict):
        raise InvalidRequest("review in [tool.kpool] is not a table; write [tool.kpool.review]")
    theirs, flags = _checked(table, where), _checked(given, "")
    if root and theirs.get("baseline"):
        theirs["baseline"] = str(root / theirs["baseline"])
    lists = {
        key: theirs[key] + flags[key]
        for key in ("exclude", "ignore")
        if key in theirs and key in flags
    }
    return Settings(**theirs | flags | lists)


def _checked(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for key in (key for key in values if key not in Settings.model_fields):
        hint = did_you_mean(key, Settings.model_fields)
        raise InvalidRequest(f"unknown setting {key!r}{where}{hint}; remove it")
    try:
        dialect = Settings(**values).sql_dialect
    except ValidationError as error:
        name, value, remedy = first_problem(error)
        raise InvalidRequest(f"{name}{where} cannot be {value!r:.80}: {remedy}") from None
    if dialect != "duckdb":
        from sqlglot import Dialects

        if dialect not in (known := [each.value for each in Dialects if each.value]):
            raise InvalidRequest(
                f"sql_dialect{where} cannot be {dialect!r:.80}: use one of {', '.join(known)}"
            )
    return values
