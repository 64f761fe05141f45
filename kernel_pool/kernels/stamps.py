"""Tells when something that a blueprint, a template or a kernel was made from has changed."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InvalidRequest
from ..sandboxes import interpreter
from ..sandboxes.grants import host_path, sandbox_path
from .packages import indexes

if TYPE_CHECKING:
    from .blueprints import Blueprint

StrPath = str | Path

_UNKNOWN = (-1,)


class Stamps:
    """A snapshot of some paths, to tell later whether one has changed. They need not exist."""

    def __init__(
        self,
        places: Iterable[StrPath] = (),
        contents: Iterable[StrPath] = (),
        read_since: int | None = None,
    ) -> None:
        """Look at the paths now.

        `places` change when they are made, removed or replaced, and `contents` also when they are
        edited. A file that was edited after `read_since` may have been read before that, so it
        counts as changed.
        """
        self._seen = {(path, False): _stamp(path, False) for path in map(str, places)}
        for path in map(str, contents):
            self._seen[path, True] = _stamp(path, True)
            if read_since is not None and read_since <= _changed_at(path) <= time.time_ns():
                self._seen[path, True] = _UNKNOWN

    def changed(self) -> str | None:
        """The first path that has changed, if any has."""
        for key, stamp in self._seen.items():
            if _stamp(*key) != stamp:
                return key[0]
        return None


def _stamp(path: str, with_content: bool) -> tuple[int, ...] | None:
    try:
        info = os.stat(path)
    except (OSError, ValueError):
        return None
    if with_content:
        return info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns
    return info.st_dev, info.st_ino


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except (OSError, ValueError):
        return 0


@dataclass(frozen=True)
class Basis:
    """A blueprint, and the state of the host that it was worked out from."""

    blueprint: "Blueprint"
    shared: Stamps
    """What every blueprint with these grants depends on."""
    named: Stamps
    """The paths that the policy names, and the settings by which it gets packages."""
    held: Stamps
    """The granted paths whose replacement on the host a running sandbox would not see."""
    targets: dict[Path, Path]
    """The real path of each grant."""
    variables: dict[str, str | None]
    """The host's values of the variables that the policy passes on."""
    sources: Stamps | None = None
    """The files of the modules that a kernel has preloaded."""
    image: str | None = None
    """The id of a container's image."""

    @classmethod
    def of(cls, blueprint: "Blueprint", began: int, on_host: bool) -> "Basis":
        """Stamp what the blueprint depends on. `began` is when the work on it started, in ns."""
        policy, grants = blueprint.policy, blueprint.grants
        mounts = [host_path(path) for path, *_ in grants.mounts]
        files = [path for path in grants.depends_on if os.path.isfile(path)]
        places = [*mounts, *(path for path, _ in grants.links), *grants.depends_on]
        inputs: list[StrPath] = [*filter(os.path.isabs, policy.packages)]
        for name in {blueprint.python, policy.python or blueprint.python} if on_host else ():
            places.append(str((found := interpreter.inspect(name)).executable))
            files += map(str, found.sites)
            if policy.packages or policy.network or policy.allow_hosts:
                inputs += indexes.files(found.prefix)
        named = [*policy.read, *policy.write, *filter(None, [policy.workdir])]
        held = [
            path
            for path in named
            if str(path.resolve()) in mounts or not grants.covers(sandbox_path(path))
        ]
        return cls(
            blueprint,
            Stamps(places, files, began),
            Stamps(named, inputs),
            Stamps(held),
            {path: path.resolve() for path in named},
            {name: os.environ.get(name) for name, text in policy.env.items() if text is None},
        )

    def with_sources(self, sources: Stamps) -> "Basis":
        return replace(self, sources=sources)

    @property
    def is_current(self) -> bool:
        return not (
            self.shared.changed()
            or self.named.changed()
            or (self.sources and self.sources.changed())
            or any(os.environ.get(name) != value for name, value in self.variables.items())
        )

    def check_links(self) -> None:
        """Refuse a grant that now leads elsewhere, by a link that a cell could have made."""
        grants = self.blueprint.grants
        for path, target in self.targets.items():
            if (now := path.resolve()) == target or grants.access(sandbox_path(now)):
                continue
            for link in _links_to(path):
                if grants.access(sandbox_path(link)):
                    raise InvalidRequest(
                        f"{path} now leads to {now}, by a link that a session could have made; "
                        f"if you made it, grant {now} by that name"
                    )


def _links_to(path: Path) -> set[Path]:
    """The symbolic links on the way to a path, by their real places."""
    found: set[Path] = set()
    pending = [path]
    while pending:
        for step in ((last := pending.pop()), *last.parents):
            if step.is_symlink() and (link := step.parent.resolve() / step.name) not in found:
                found.add(link)
                pending.append(link.parent / link.readlink())
    return found
