"""Works out, from a language and a policy, everything needed to start a sandbox."""

import contextlib
import functools
import os
import re
import sys
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..inside.protocol import Build, SessionPlan
from ..policy import Policy
from ..sandboxes import interpreter, tracing
from ..sandboxes.base import CannotStart
from ..sandboxes.docker.images import FETCHED, INSIDE_IMAGE
from ..sandboxes.grants import (
    Grants,
    font_caches,
    grants_for,
    grants_in_image,
    plot_settings,
    private_links,
    sandbox_path,
)
from ..sandboxes.limits import Limits
from ..sandboxes.walking import target_of
from . import languages
from .languages import BOOT, DENO, Language
from .packages import fetching, indexes
from .packages.fetching import Added
from .proxy import Proxy

# What an interpreter reads as it starts, before it can be told anything.
_AT_START = re.compile(r"(LANG|LANGUAGE|PATH|TZ|(LC_|LD_|PYTHON|MALLOC_|GLIBC_)\w+)")


@dataclass(frozen=True)
class Blueprint:
    """Everything needed to start a sandbox, for one language and policy."""

    policy: Policy
    python: str
    boot: str
    grants: Grants
    limits: Limits
    build: Build
    links: dict[str, str]
    env: dict[str, str]
    """Variables for the session only, so they do not change how the kernel loads."""

    @property
    def folder(self) -> str | None:
        return self.policy.workdir and sandbox_path(self.policy.workdir.resolve())

    @functools.cached_property
    def links_out(self) -> list[Path]:
        """The links in a notebook's project that lead to what its sandbox lacks."""
        grants, present = self.grants, [Path(link) for link, _ in self.grants.links]

        def is_whole(link: Path) -> bool:
            first = target_of(link)
            is_there = grants.covers(sandbox_path(first)) or any(map(first.is_relative_to, present))
            return is_there and grants.covers(sandbox_path(link.resolve()))

        return [link for link in self.policy._links if not is_whole(link)]

    def new_proxy(self, shared_loopback: bool) -> Proxy | None:
        return Proxy(self.policy.allow_hosts, shared_loopback) if self.grants.proxy else None

    def session(self, hard: Collection[str], proxy: Proxy | None) -> SessionPlan:
        """The plan for a supervisor. `hard` names the limits that are already enforced."""
        return SessionPlan(
            **vars(self.limits),
            hard=sorted(hard),
            only_private=not any(writable for _, writable in self.grants.mounts),
            folder=self.folder,
            links=self.links,
            env=self.env | (proxy.exceptions() if proxy else {}),
            proxy=proxy and proxy.variables(),
            watch=self._watch() if self.links_out else None,
            protected=self._protected(),
        )

    def _protected(self) -> list[tuple[str, bool]]:
        paths = [sandbox_path(path) for path in self.grants.protected]
        inside = tuple(f"{path}/" for path in paths)
        opened = (each for each in self.grants.mounts if each[1] and each[0].startswith(inside))
        return [*((path, False) for path in paths), *opened]

    def _watch(self) -> dict[str, Any] | None:
        named = [sandbox_path(path.resolve()) for path in (*self.policy.read, *self.policy.write)]
        with contextlib.suppress(CannotStart):  # then each cell is taken to have used them
            granted = [path for path, _ in self.grants.mounts]
            return tracing.plan() | {"links_in": named, "granted": granted}
        return None

    def split_variables(self) -> tuple[dict[str, str], dict[str, str]]:
        """Split the variables into those that an interpreter reads as it starts, and the rest.

        The rest go over the link, where neither `ps` nor `docker inspect` shows them.
        """
        early = {name: value for name, value in self.grants.env if _AT_START.fullmatch(name)}
        return early, {name: value for name, value in self.grants.env if name not in early}


def on_host(
    language: Language, policy: Policy, modules: tuple[str, ...], added: Added
) -> Blueprint:
    """The blueprint for a sandbox that has the host's own system and interpreter."""
    user = interpreter.inspect(policy.python or sys.executable)
    recipe = languages.recipe(language, user.executable, policy.network, modules)
    interpreters = [user]
    if not recipe.on_user_interpreter and str(user.executable) != sys.executable:
        interpreters.append(interpreter.inspect(sys.executable))
    plan, fonts = dict(recipe.plan), font_caches()
    env, certificates = indexes.for_session(policy, user.prefix, language is DENO)
    styles = plot_settings()
    copies = {f"home/.cache/matplotlib/{path.name}": path for path in fonts}
    copies |= {f"home/.config/matplotlib/{name}": path for name, path in styles.items()}
    if styles:  # so that no template or cached pass outlives an edit
        with contextlib.suppress(OSError):
            plan["styles"] = [zlib.crc32(path.read_bytes()) for path in styles.values()]
    paths = [*recipe.paths, *copies.values(), *certificates]
    paths += filter(None, (added.python, added.deno))
    if _reaches_out(policy):
        paths.append(Path(uv := fetching.uv()))
        env["KPOOL_UV"] = uv
    grants = grants_for(policy, interpreters, paths, recipe.relayed)
    if added.stamp:  # so that no template is used whose mount is of a folder that has gone
        plan["stamp"] = added.stamp
    if added.python:
        given = dict(grants.env)
        env["PATH"] = f"{added.python}/bin:{given['PATH']}"
        env["PYTHONPATH"] = ":".join(filter(None, (given.get("PYTHONPATH"), str(added.python))))
        if recipe.on_user_interpreter:
            plan["packages"] = str(added.python)
    if added.deno and language is DENO:
        plan |= _fetched(str(added.deno), policy)
    links = private_links(policy)
    build = Build(
        plan,
        links={name: path for name, path in links.items() if name.endswith("fonts")},
        copies={name: os.fspath(path) for name, path in copies.items()},
    )
    limits = Limits.of(policy, recipe.own_tasks)
    return Blueprint(
        policy, str(interpreters[-1].executable), BOOT, grants, limits, build, links, env
    )


def in_image(language: Language, policy: Policy, modules: tuple[str, ...]) -> Blueprint:
    boot = f"{INSIDE_IMAGE}/boot.py"
    recipe = languages.recipe_in_image(language, boot, policy.network, modules)
    links = {name: path for name, path in private_links(policy).items() if "fonts" not in name}
    fetched = _fetched(FETCHED, policy) if language is DENO else {}
    env = indexes.for_session(policy, None, language is DENO)[0]
    return Blueprint(
        policy,
        "python3",
        boot,
        grants_in_image(policy, recipe.relayed),
        Limits.of(policy, recipe.own_tasks),
        Build({**recipe.plan, **fetched}, links={}, copies={}),
        links,
        env | ({"KPOOL_UV": "uv"} if _reaches_out(policy) else {}),
    )


def _fetched(folder: str, policy: Policy) -> dict[str, Any]:
    return {"fetched": folder, "imports": policy.packages, "may_fetch": _reaches_out(policy)}


def _reaches_out(policy: Policy) -> bool:
    return policy.network or bool(policy.allow_hosts)
