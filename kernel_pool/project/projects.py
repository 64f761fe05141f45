"""The policy of a notebook, which works in its project."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import machine
from ..policy import Policy
from ..sandboxes import protected
from ..sandboxes.grants import check_paths
from ..sandboxes.variables import THREAD_COUNTS
from ..sandboxes.walking import entries_below, target_of
from . import settings

CELL_TIMEOUT = 600
FOR_RESULTS = ("PYTHONHASHSEED", "PYTHONWARNINGS", "SOURCE_DATE_EPOCH")
"""Variables that Python or a library reads and that change results. They hold no secret."""
_MAX_SEARCHED, _MAX_LINKS = 50_000, 100


def defaults_for(width: int) -> dict[str, Any]:
    """The default fields of `Policy` for one of `width` notebooks that share this machine."""
    memory = max(1, machine.memory_mb() * 3 // 4 // width)
    threads = str(max(1, machine.cores() // width))
    ours = width > 1 and not any(name in os.environ for name in THREAD_COUNTS)
    env = dict.fromkeys(THREAD_COUNTS, threads) if ours else {}
    env |= {name: os.environ[name] for name in FOR_RESULTS if name in os.environ}
    limits = {"timeout": CELL_TIMEOUT, "memory_mb": memory, "disk_mb": memory, "output_mb": 64}
    return {**limits, "env": env}


def links_out(folder: Path) -> list[Path]:
    """The links in a folder that lead to something outside it."""
    links = (Path(each) for each in entries_below(folder, _MAX_SEARCHED) if each.is_symlink())
    found: dict[Path, Path] = {}  # one for each place, since a folder of data may have thousands
    for link in links:
        if not (target := target_of(link)).is_relative_to(folder) and link.exists():
            found.setdefault(target.parent if len(found) > _MAX_LINKS else target, link)
    return [*found.values()]


def policy_for(
    folder: Path,
    project: Path | None,
    chosen: settings.Settings,
    defaults: dict[str, Any],
    read_only: bool,
    links_in: Callable[[Path], list[Path]] = links_out,
) -> Policy:
    """The policy that `kpool run` gives a notebook in `folder`, with its project granted.

    `defaults` are as from `defaults_for`. With no project, the notebook starts in a private folder.
    """
    if "cpus" in chosen.values:
        given = defaults.get("env", {})
        env = {name: text for name, text in given.items() if name not in THREAD_COUNTS}
        defaults = {**defaults, "env": env}
    if project is None:
        check_paths(policy := chosen.policy(**defaults))
    else:
        read_only |= project in map(Path.resolve, chosen.values.get("read", ()))
        grants = {"read" if read_only else "write": [project], "workdir": folder}
        check_paths(policy := chosen.policy(**defaults, **grants))
        policy = _pinned(policy, project)
    if policy.sandbox != "none":
        folders = dict.fromkeys(path.resolve() for path in (*policy.read, *policy.write))
        policy._links = tuple(link for each in folders for link in links_in(each))
    return policy


def _pinned(policy: Policy, project: Path) -> Policy:
    """Follow the links in the project now, before a cell can point them elsewhere."""

    def pin(paths: tuple[Path, ...]) -> list[Path]:
        passing = ([up.resolve() for up in path.parents] for path in paths)
        return [p.resolve() if project in ups else p for p, ups in zip(paths, passing, strict=True)]

    read, write = pin(policy.read), pin(policy.write)
    has_grants_inside = any(project in path.parents for path in write)
    closed = [*read, *(protected.within(project, policy.workdir) if has_grants_inside else ())]

    def adds_nothing(path: Path) -> bool:
        """Whether the project's grant covers the path. It then needs no mount of its own."""
        reopens = any(path.is_relative_to(other) for other in closed)
        return project in write and project in path.parents and not reopens

    write = [path for path in write if not adds_nothing(path)]
    return policy.model_copy(update={"read": tuple(read), "write": tuple(write)})
