"""The files in a writable folder that the host runs unasked, such as git's hooks and `.envrc`.

A sandbox mounts them read-only. Where it cannot, the host notices a change to one.
"""

import contextlib
import os
import subprocess
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

NAMES = (
    *(".git", ".husky", ".pre-commit-config.yaml", "lefthook.yml", ".envrc"),
    *(".vscode", ".devcontainer", ".github", ".gitlab-ci.yml", ".circleci"),
)
# The rest of a repository is data, which changes with every commit and fetch.
_RUN_BY_GIT = ("config", "config.worktree", "commondir", "hooks")
_GIT_TIMEOUT = 10
_MAX_ENTRIES = 10_000

Marks = dict[str, tuple[int, ...]]


def within(folder: Path, workdir: Path | None = None) -> list[Path]:
    """The protected paths in each folder from this one down to `workdir`, existing or not."""
    if not folder.is_dir():
        return []
    folder = folder.resolve()
    start = workdir.resolve() if workdir else folder
    places = [folder, *(up for up in (start, *start.parents) if folder in up.parents)]
    found = [place / name for place in places for name in NAMES] + [*_named_by_git(folder)]
    found += [path.resolve() for path in found if path.is_symlink()]
    return [path for path in dict.fromkeys(found) if folder in path.parents]


def marks(paths: Iterable[str], granted: Collection[str]) -> Marks:
    """The status of each file at or below these paths, except the `granted` ones."""
    present = filter(os.path.lexists, paths)
    return {file: mark for path in present for file, mark in _marks(path, granted).items()}


def _marks(top: str, granted: Collection[str]) -> Marks:
    """The status of the files below a path. In a very large folder, only of those near its top."""
    found: Marks = {}
    pending = deque([top])
    while pending and len(found) < _MAX_ENTRIES:
        if (path := pending.popleft()) in granted:
            continue
        with contextlib.suppress(OSError):
            if os.path.isdir(path) and not os.path.islink(path):
                is_git = os.path.basename(path) == ".git"
                names = _RUN_BY_GIT if is_git else sorted(os.listdir(path))
                pending += [os.path.join(path, name) for name in names if _may_run(name)]
            else:
                info = os.lstat(path)
                found[path] = info.st_ino, info.st_size, info.st_ctime_ns
    return found


def holder(path: str, among: Iterable[str]) -> Path:
    """The deepest path in `among` that is `path` or a folder above it."""
    return Path(max((each for each in among if Path(path).is_relative_to(each)), key=len))


def _git_settings(folder: Path) -> Iterator[tuple[Path, str, str]]:
    """(file, key, value) of each setting that git has in a repository's top folder."""
    command = ["git", "-c", "safe.directory=*", "config", "--list", "--show-origin", "--null"]
    env = {name: value for name, value in os.environ.items() if name != "GIT_DIR"}
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):  # with no git, no hook runs
        said = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, timeout=_GIT_TIMEOUT
        )
        parts = os.fsdecode(said.stdout).split("\0")
        for origin, setting in zip(parts[::2], parts[1::2], strict=False):
            if origin.startswith("file:"):
                key, _, value = setting.partition("\n")
                yield folder / origin.removeprefix("file:"), key, value


def _may_run(name: str) -> bool:
    return name != "__pycache__" and not name.endswith(".sample")


def _named_by_git(folder: Path) -> Iterator[Path]:
    """The hooks' folder, what its links lead to, and the settings that `.git/config` includes."""
    top = next((up for up in (folder, *folder.parents) if os.path.lexists(up / ".git")), None)
    if top is None:
        return
    hooks = top / ".git" / "hooks"
    for file, key, value in _git_settings(top):
        if key == "core.hookspath" and value:
            yield (hooks := Path(os.path.normpath(top / os.path.expanduser(value))))
        elif key.startswith("include") and key.endswith(".path"):
            yield Path(os.path.normpath(file.parent / os.path.expanduser(value)))
        elif key.startswith("submodule.") and key.endswith(".url"):
            yield Path(os.path.normpath(top / key[len("submodule.") : -len(".url")] / ".git"))
    with contextlib.suppress(OSError):
        yield from (hook.resolve() for hook in hooks.iterdir() if hook.is_symlink())
