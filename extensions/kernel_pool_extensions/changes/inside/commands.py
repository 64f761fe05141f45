"""Runs commands on a copy of a project, and looks at its files. `top` is the copy's folder."""

from __future__ import annotations

import glob
import importlib.util
import os
import subprocess
import sys

_exit_codes: list[int] = []


def prepare(top: str, root: str, packages: list[str]) -> None:
    """Have commands import the copy, even if the project in `root` is installed."""
    top = os.path.abspath(top)
    found = [top, os.path.join(top, "src")]
    found += [top + each[len(root) :] for each in sys.path if f"{each}/".startswith(f"{root}/")]
    for package in packages:
        folder, name = os.path.split(os.path.join(top, package))
        if name not in getattr(sys, "stdlib_module_names", ()) and _is_installed(name):
            found.append(folder)
    path = [*dict.fromkeys(filter(os.path.isdir, found)), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", NO_COLOR="1")
    os.environ.pop("MPLBACKEND", None)  # the kernel's is for notebooks


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def run(top: str, command: str) -> None:
    """Run a shell command, whose output is the cell's. `exit_code` then says how it ended."""
    words = ["/bin/sh", "-ec", command]
    code = subprocess.call(words, cwd=top, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT)
    _exit_codes.append(code)


def exit_code() -> int:
    return _exit_codes.pop()


def stamps(top: str, names: list[str]) -> dict[str, list[int]]:
    """A stamp for each file that exists. Any change alters it, since ctime cannot be set back."""
    found = {}
    for name in names:
        if os.path.lexists(path := os.path.join(top, name)):
            status = os.lstat(path)
            found[name] = [status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size]
    return found


def matches(top: str, pattern: str) -> dict[str, int]:
    """The mode of each file that the pattern matches, or that is in a folder which it matches."""
    paths = glob.glob(os.path.join(glob.escape(top), pattern), recursive=True)
    for folder in [*filter(os.path.isdir, paths)]:
        paths += [os.path.join(up, name) for up, _, names in os.walk(folder) for name in names]
    files = sorted(filter(os.path.isfile, set(paths)))
    return {os.path.relpath(each, top): os.stat(each).st_mode for each in files}
