"""A session's private folders: its working folder, its home and its temporary files."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator

FAMILY = ".family/all"
"""The folder, in the first kernel's root, that holds the snapshots and the branches' folders."""
_MAX_SEED = 8 << 20


def make_private(root: str, links: dict[str, str]) -> None:
    """Create the folders, and `links` (relative path: target) to what the policy grants."""
    for name in ("work", "home", "tmp"):
        os.makedirs(f"{root}/{name}", mode=0o700, exist_ok=True)
    for name, target in sorted(links.items()):
        link = f"{root}/{name}"
        # A link below another link would be made in the user's own folder.
        if not any(name.startswith(f"{other}/") for other in links):
            os.makedirs(os.path.dirname(link), exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.symlink(target, link)


def make_family(root: str) -> str:
    """The folder above it cannot be listed, so that no cell comes upon it by a search."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(os.path.dirname(f"{root}/{FAMILY}"), 0o300)
    os.makedirs(f"{root}/{FAMILY}", 0o700, exist_ok=True)
    return f"{root}/{FAMILY}"


def list_private(root: str) -> list[str]:
    """What is at the top of the temporary folder, and of the home but for settings and caches."""
    found = []
    for folder in ("tmp", "home"):
        with contextlib.suppress(OSError):
            names = os.listdir(f"{root}/{folder}")
            found += [f"{folder}/{name}" for name in names if folder == "tmp" or name[0] != "."]
    return found[:1000]


def read_seed(home: str) -> dict[str, bytes | None]:
    """What imports left in the template's home, such as the font cache. None is a folder."""
    seed: dict[str, bytes | None] = {}
    room = _MAX_SEED
    for folder, _, names in os.walk(home):
        seed[os.path.relpath(folder, home)] = None
        for path in (os.path.join(folder, name) for name in names):
            info = os.lstat(path)
            if stat.S_ISREG(info.st_mode) and info.st_size <= room:
                room -= info.st_size
                with open(path, "rb") as file:
                    seed[os.path.relpath(path, home)] = file.read()
    return seed


def write_seed(home: str, seed: dict[str, bytes | None]) -> None:
    os.makedirs(home, mode=0o700, exist_ok=True)
    for name, content in seed.items():
        with contextlib.suppress(OSError):  # it is only a cache
            if content is None:
                os.mkdir(f"{home}/{name}")
            else:
                with open(f"{home}/{name}", "xb", buffering=0) as file:
                    file.write(content)


def sizes(root: str) -> Iterator[tuple[int, str]]:
    """(bytes on disk, path) of each entry below `root`, on its file system, following no link."""
    device = os.lstat(root).st_dev
    pending = [root]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    info = entry.stat(follow_symlinks=False)
                    if info.st_dev != device:  # a grant that is mounted here
                        continue
                    if stat.S_ISDIR(info.st_mode):
                        is_family = entry.name == os.path.dirname(FAMILY)
                        pending.append(
                            f"{entry.path}/{os.path.basename(FAMILY)}" if is_family else entry.path
                        )
                    yield info.st_blocks * 512, entry.path


def shrink(roots: list[str], room: int, may_remove: Callable[[str], bool]) -> list[str]:
    """Remove the largest files until the rest fit in `room`. Their writers must be dead."""
    files = sorted(entry for root in roots for entry in sizes(root))
    total = sum(size for size, _ in files)
    files, removed = [each for each in files if may_remove(each[1])], []
    room += (total - sum(size for size, _ in files)) // 2  # what must stay leaves less to share out
    while files and total > room:
        size, path = files.pop()
        with contextlib.suppress(OSError):
            os.unlink(path)
            total -= size
            removed.append(os.path.basename(path))
    return removed


def remove(path: str) -> None:
    """Remove a tree of any depth and any modes, following no link. Its writers must be dead."""
    stack = [path]
    moved = 0
    while stack:
        folder = stack[-1]
        try:
            os.chmod(folder, 0o700)
            with os.scandir(folder) as listing:
                entries = list(listing)
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    os.unlink(entry.path)
                elif len(entry.path) < len(path) + 2048:
                    stack.append(entry.path)
                else:  # lift it to the top, before its path grows too long to name
                    moved += 1
                    os.chmod(entry.path, 0o700)
                    os.rename(entry.path, f"{path}/.deep-{os.getpid()}-{moved}")
            if not entries:
                os.rmdir(stack.pop())
        except OSError:
            return
