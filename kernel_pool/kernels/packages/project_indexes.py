"""Refuses a package that a project or a script would take from a place that the user has not set.

A checkout may be a stranger's, so its settings choose no index. To pass over them in silence would
send a private name to the default index, where anyone may have published it.
"""

import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...errors import InvalidRequest
from ...formats import requirements
from ...inside.packages import pip_settings
from ...inside.packages.installer import normal
from ...policy import Policy
from ...sandboxes import interpreter
from . import indexes

Table = dict[str, Any]

_BLOCK = "its `# /// script` block"
_VARIABLES = {"index-url": "UV_DEFAULT_INDEX", "extra-index-url": "UV_INDEX"}
_NPM_NAME = re.compile(r"npm:/?((?:(@[\w.-]+)/)?[\w.-]+)")


def check_project(policy: Policy) -> None:
    """Check the project in the policy's folder, or else in the current one."""
    folder = _folder(policy)
    if names := _python_names(policy.packages):
        for path, table in _uv_tables(folder):
            _check_uv(policy, names, table, str(path), path.parent)
    if found := [each for each in map(_NPM_NAME.match, policy.packages) if each]:
        _check_npm(folder, found)


def check_block(policy: Policy, declared: requirements.Declared) -> None:
    """Check a script's block of requirements. `policy` already has its packages."""
    if declared.uv:
        _check_uv(policy, _python_names(policy.packages), declared.uv, _BLOCK, _folder(policy))


def _folder(policy: Policy) -> Path:
    try:
        return Path(policy.workdir or ".").absolute()
    except FileNotFoundError:  # the current folder has been removed
        return Path("/")


def _python_names(packages: Iterable[str]) -> list[str]:
    """The names of the packages that an index would be asked for."""
    named, placed = [], set()
    for each in (each for each in packages if not requirements.for_deno(each)):
        if os.path.isabs(each):
            placed.add(normal(re.split(r"-\d", os.path.basename(each))[0]))
        elif requirements.is_by_name(each):
            named.append(normal(re.split(r"[^\w.-]", each.strip())[0]))
        else:
            placed.add(normal(re.split(r"[^\w.-]", each)[0]))
    return [name for name in named if name not in placed]


def _uv_tables(folder: Path) -> Iterator[tuple[Path, Table]]:
    """uv's nearest settings at or above `folder`, and those of a workspace further up.

    A uv.toml overrides all but the `sources` of the pyproject.toml beside it.
    """
    has_nearer = False
    for up in (folder, *folder.parents):
        own, project = up / "uv.toml", up / "pyproject.toml"
        table = _toml(project, "tool", "uv")
        if has_nearer and "workspace" not in table:
            continue
        if os.path.isfile(own):
            has_nearer = True
            yield own, _toml(own)
            named = table.get("index") if isinstance(table.get("index"), list) else []
            kept = [{**each, "explicit": True} for each in named or () if isinstance(each, dict)]
            table = {"sources": table.get("sources", {}), "index": kept}
        if table:
            has_nearer = True
            yield project, table


def _toml(path: Path, *keys: str) -> Table:
    if not os.path.isfile(path):
        return {}
    text = indexes.text_of(path)
    try:
        table = tomllib.loads(text)
        for key in keys:
            table = table.get(key, {})
        return {**table}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        if keys and "tool.uv" not in text:  # such as a template, which uv passes over too
            return {}
        raise InvalidRequest(f"cannot read {path} ({error}); correct it") from None


def _check_uv(policy: Policy, names: list[str], table: Table, where: str, base: Path) -> None:
    try:
        wishes = [*_wishes(names, table, base)]
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InvalidRequest(f"cannot read uv's settings in {where} ({error!r})") from None
    if not wishes:
        return
    user = None if policy.in_image else interpreter.inspect(policy.python or sys.executable)
    known = {*map(_plain, indexes.for_python(user.prefix if user else sys.prefix).places())}
    lacking = [each for each in wishes if _plain(each[1]) not in known]
    if lacking and not (user and _are_installed(policy.packages, interpreter.distributions(user))):
        name, place, variable = lacking[0]
        place = _shown(place)
        remedy = (
            f"add it to your own settings, as with {variable}={place}"
            if variable
            else f"give its address or its wheel to --with, as in '{name} @ ADDRESS'"
        )
        raise InvalidRequest(
            f"{where} would have uv look for {name} at {place}, but a project's files may be a "
            f"stranger's and choose no index here; if you trust that place, {remedy}"
        )


def _wishes(names: Iterable[str], table: Table, base: Path) -> Iterator[tuple[str, str, str]]:
    """Each name with a place where uv would look for it, and the variable that adds that place."""
    sources = {normal(name): each for name, each in table.get("sources", {}).items()}
    by_name = {each.get("name"): each for each in table.get("index", ())}
    general = [*_places(table | table.get("pip", {}), base)]
    for name in names:
        listed = sources.get(name, [])
        chosen = [*filter(_applies, listed if isinstance(listed, list) else [listed])]
        for source in chosen:
            if index := by_name.get(source.get("index", "")):
                alone = {"index": [{**index, "explicit": False}]}
                yield from ((name, *each) for each in _places(alone, base))
            else:
                keys = (key for key in ("git", "url", "path", "index") if key in source)
                yield name, str(source.get(next(keys, ""), "its workspace")), ""
        yield from ((name, *each) for each in general if not chosen)


def _places(table: Table, base: Path) -> Iterator[tuple[str, str]]:
    """The places in uv's settings, but for the public index, where no name is private."""
    settings = indexes.from_uv(table, base)
    for key in indexes.PLACES:
        for place in settings.get(key, "").split():
            if not pip_settings.is_public(place):
                yield place, _VARIABLES.get(key, "UV_FIND_LINKS")


def _applies(source: Table) -> bool:
    from packaging.markers import Marker

    return "marker" not in source or Marker(source["marker"]).evaluate()


def _are_installed(packages: Iterable[str], installed: list[str]) -> bool:
    """Whether all are installed. If one is missing, uv may ask an index about all of them."""
    from packaging.requirements import Requirement

    pairs = [each.rpartition(".")[0].split("-")[:2] for each in installed]
    versions = {normal(pair[0]): pair[-1] for pair in pairs}

    def is_there(text: str) -> bool:
        wanted = Requirement(text)
        version = None if wanted.extras else versions.get(normal(wanted.name))
        return version is not None and wanted.specifier.contains(version, prereleases=True)

    python = (each for each in (*packages, "ipykernel") if not requirements.for_deno(each))
    return all(requirements.is_by_name(each) and is_there(each) for each in python)


def _check_npm(folder: Path, wanted: list[re.Match[str]]) -> None:
    files = (up / ".npmrc" for up in (folder, *folder.parents) if up != Path.home())
    if not (path := next(filter(os.path.isfile, files), None)):
        return
    ours, theirs = indexes.npm_settings(), indexes.npm_settings(path)
    for name, scope in (each.groups() for each in wanted):
        key = f"{scope}:registry" if f"{scope}:registry" in theirs else "registry"
        place, own = theirs.get(key, ""), ours.get(key, ours.get("registry", ""))
        if _plain(place) != _plain(own) and not _is_public_registry(place):
            # What the file takes from variables may be a secret.
            raise InvalidRequest(
                f"{path} would have Deno look for {name} on a registry that your own settings "
                "lack, but a project's files may be a stranger's and choose no registry here; if "
                f"you trust it, copy the line `{key}=` to ~/.npmrc"
            )


def _is_public_registry(address: str) -> bool:
    return bool(re.match(r"https?://registry\.(npmjs|yarnpkg)\.(org|com)(/|$)", address))


def _plain(place: str) -> str:
    return pip_settings.local_path(place) or indexes.without_passwords(place).rstrip("/")


def _shown(place: str) -> str:
    text = indexes.without_passwords(place).partition("?")[0][:200]
    return "".join(filter(str.isprintable, text))
