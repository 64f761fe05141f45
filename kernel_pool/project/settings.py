"""The command line's settings: flags, then `KPOOL_*`, then the project's file, then the user's."""

import logging
import os
import re
import sys
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .. import machine, plugins
from ..errors import InvalidRequest, did_you_mean, first_problem
from ..formats import requirements
from ..formats.text_file import read_text
from ..policy import Policy
from ..sandboxes import protected

log = logging.getLogger("kernel_pool")

FLAGS = {
    **{name: name.replace("_", "-") for name in Policy.model_fields},
    "allow_hosts": "allow-host",
    "packages": "with",
    "memory_mb": "memory",
    "disk_mb": "disk",
    "output_mb": "max-output",
    "hooks": "hook",
}
"""Each setting's flag. A setting may be spelled either way."""
_BY_SPELLING = {
    spelling: name for name, flag in FLAGS.items() for spelling in (name, flag.replace("-", "_"))
}
_LISTS = ("read", "write", "env", "unset", "allow_hosts", "packages", "hooks")
_LIMITS = ("timeout", "memory_mb", "cpus", "processes", "disk_mb", "output_mb")


@dataclass(frozen=True)
class Settings:
    """What the flags, the variables and the files of settings ask for, merged."""

    values: dict[str, Any]
    """The fields of `Policy` that somebody set."""
    hooks: list[str]
    python_is_active: bool = False
    """Whether `python` is the active environment, because nobody named one."""

    def policy(self, **defaults: Any) -> Policy:
        """Make the policy. The settings override `defaults`, except that grants add up."""
        return Policy(**_merge(defaults, self.values))


def load(flags: Mapping[str, Any], project: Path | None) -> Settings:
    """Merge the settings of all sources. `flags` has the given flags, by their settings' names."""
    layers = [
        from_user_file(),
        _from_project(project) if project else {},
        _checked(_from_variables(), lambda name: f"KPOOL_{FLAGS[name].upper().replace('-', '_')}"),
        checked_flags(flags),
    ]
    values: dict[str, Any] = {}
    for layer in layers:
        values = _merge(values, layer)
    if active := "python" not in values and active_environment():
        values["python"] = active
    hooks = list(dict.fromkeys(values.pop("hooks", ())))
    return Settings(values, hooks, bool(active))


def load_settings(arguments: object, project: Path | None) -> Settings:
    """Merge a command's parsed policy flags with `KPOOL_*` and the project's and user's files."""
    return load(given(arguments), project)


def given(arguments: object) -> dict[str, Any]:
    """The policy flags among a command's parsed arguments."""
    return {name: value for name, value in vars(arguments).items() if name in FLAGS}


def checked_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return _checked(flags, lambda name: f"--{FLAGS[name]}")


def user_file() -> Path:
    """The path of the user's own settings, whether or not the file exists."""
    return machine.config_folder() / "config.toml"


def from_user_file() -> dict[str, Any]:
    table = read_toml(user_file())
    table.pop("model", None)  # the extensions read it, and from this file alone
    return _from_table(table, user_file())


def find_project(folder: Path) -> Path | None:
    """The root of the project that holds this real folder, or None if that would be a home.

    It is the git root, else the current folder if that holds `folder`, else `folder` itself.
    """
    home = Path.home().resolve()
    roots = [path for path in (folder, *folder.parents) if os.path.lexists(path / ".git")]
    for candidate in (*roots[:1], Path.cwd(), folder):
        if folder.is_relative_to(candidate) and not home.is_relative_to(candidate):
            return candidate
    return None


def active_environment() -> str | None:
    """The activated virtual or conda environment, unless kpool itself runs in it."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if (prefix := os.environ.get(name)) and os.path.exists(f"{prefix}/bin/python"):
            return None if os.path.samefile(prefix, sys.prefix) else prefix
    return None


def _merge(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sources. Grants add up, and the upper one decides between `env` and `unset`."""
    lower = dict(lower)
    if "env" in lower:
        unset = upper.get("unset", ())
        lower["env"] = {name: text for name, text in lower["env"].items() if name not in unset}
    if "unset" in lower:
        lower["unset"] = [name for name in lower["unset"] if name not in upper.get("env", ())]
    merged = {**lower, **upper}
    for name in set(_LISTS) & set(lower) & set(upper):
        merged[name] = lower[name] | upper[name] if name == "env" else [*lower[name], *upper[name]]
    return merged


def _checked(layer: Mapping[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    """One source's values, as `Policy` holds them. `spell` names a setting as that source does."""
    values = dict(layer)
    hooks = values.pop("hooks", [])
    if not isinstance(hooks, list) or not all(isinstance(hook, str) for hook in hooks):
        raise InvalidRequest(f"{spell('hooks')} is {hooks!r}; give a list of names")
    if str(values.get("timeout", "")).lower() in ("none", "inf"):
        values["timeout"] = None
    try:
        policy = Policy(**values)
    except ValidationError as error:
        name, value, remedy = first_problem(error)
        shown = "" if name == "env" else f" cannot be {value!r}"
        raise InvalidRequest(f"{spell(name)}{shown}: {remedy}") from None
    return {**{name: getattr(policy, name) for name in values}, "hooks": hooks}


def _from_variables() -> dict[str, Any]:
    values: dict[str, Any] = {}
    for spelling, name in _BY_SPELLING.items():
        if text := os.environ.get(f"KPOOL_{spelling.upper()}"):
            # The commas in `pandas[a,b]>=2,<3` part no packages.
            separator = r",(?!\s*[<>=!~]|[^[]*\])" if name == "packages" else ","
            parts = re.split(os.pathsep if name in ("read", "write") else separator, text)
            values[name] = [part for part in parts if part] if name in _LISTS else text
    return values


def _from_project(project: Path) -> dict[str, Any]:
    """The project's settings, less those that grant anything outside it.

    A checkout may be a stranger's, and a cell can write to it.
    """
    path = project / "pyproject.toml"
    values = _from_table(read_toml(path, "tool").get("kpool", {}), path)

    def inside(path: Path, closed: Sequence[Path] = ()) -> bool:
        real = path.resolve()
        reopens = ".git" in real.parts or any(real.is_relative_to(each) for each in closed)
        return real.is_relative_to(project) and not reopens

    def harmless(name: str, value: Any) -> bool:
        if name == "read":
            return all(map(inside, value))
        if name == "write":
            return all(inside(each, protected.within(project, each)) for each in value)
        if name == "unset":
            return True
        if name == "packages":  # as a script's own block may
            return all(map(requirements.is_by_name, value))
        return name in _LIMITS or not value or (name, value) == ("sandbox", "bubblewrap")

    if refused := [name for name, value in values.items() if not harmless(name, value)]:
        log.warning(
            "kpool: ignoring %s in %s: a project cannot grant access; "
            "use a flag or your own settings",
            ", ".join(refused),
            path,
        )
    return {name: value for name, value in values.items() if name not in refused}


def _from_table(table: Any, path: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InvalidRequest(f"kpool's settings in {path} are not a table; write [tool.kpool]")
    values = {}
    for key, value in table.items():
        name = _BY_SPELLING.get(key.replace("-", "_"))
        if name is None and isinstance(value, dict) and _is_a_plugin(key):
            continue  # the table is its own
        if key == "model":
            log.warning("kpool: ignoring model in %s: only your own settings can name one", path)
            continue
        if name is None:
            raise InvalidRequest(
                f"unknown setting {key!r} in {path}{did_you_mean(key, FLAGS)}; remove it"
            )
        if name in _LISTS and isinstance(value, str):
            value = [value]
        if name in ("read", "write") and isinstance(value, list):
            value = [_beside(path, item) for item in value]
        elif name == "packages" and isinstance(value, list):
            value = [_beside(path, item) if _is_file(path, item) else item for item in value]
        elif name == "workdir" or (name == "python" and "/" in str(value)):
            value = _beside(path, value)
        values[name] = value
    return _checked(values, lambda name: f"{name} in {path}")


def _is_a_plugin(name: str) -> bool:
    return name in plugins.names(plugins.COMMANDS) or name in plugins.names(plugins.HOOKS)


def _beside(file: Path, path: Any) -> Any:
    return str(file.parent / os.path.expanduser(path)) if path and isinstance(path, str) else path


def _is_file(file: Path, item: Any) -> bool:
    return isinstance(item, str) and "." in item and os.path.isfile(_beside(file, item))


def read_toml(path: Path, *keys: str) -> dict[str, Any]:
    """A TOML file's top table, or the one that `keys` lead to. Raises InvalidRequest.

    It is empty if there is no such file or table.
    """
    try:
        table = tomllib.loads(read_text(path)) if os.path.isfile(path) else {}
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"cannot read {path} ({error}); correct it") from None
    for key in keys:
        table = inner if isinstance(inner := table.get(key), dict) else {}
    return table
