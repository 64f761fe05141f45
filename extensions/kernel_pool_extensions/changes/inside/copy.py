"""Unpacks a copy of a project, runs commands in it, and says how its tests came out."""

from __future__ import annotations

import glob
import importlib.util
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from typing import Any

_PLUGIN = """
import json, os
_path, _outcomes = os.environ.pop("KPOOL_OUTCOMES", None), {}
def pytest_runtest_logreport(report):
    if report.failed or report.skipped or getattr(report, "when", "") == "call":
        if _outcomes.get(report.nodeid, [""])[0] != "failed":
            lines = report.longreprtext.strip().splitlines()
            errors = [line[1:].strip() for line in lines if line[:2] == "E "]
            why = " ".join(errors[:2] or lines[-1:])
            _outcomes[report.nodeid] = [report.outcome, why[:1000] * report.failed]
pytest_collectreport = pytest_runtest_logreport
def pytest_sessionfinish():
    if _path:
        with open(_path, "w") as file:
            json.dump(_outcomes, file)
"""

_state: dict[str, Any] = {}


def unpack(archive: str, root: str, links: list[str], starts: list[str]) -> None:
    """`links` are granted paths in the `root`. Imports may begin in the folders `starts`."""
    top = os.path.abspath("project")
    os.mkdir(top)
    with tarfile.open(archive) as packed:
        packed.extraction_filter = lambda member, _: member  # the host made it
        packed.extractall(top)
    os.remove(archive)
    for name in links:
        if not os.path.lexists(place := os.path.join(top, name)):
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.symlink(os.path.join(root, name), place)
    ours = tempfile.mkdtemp()
    with open(os.path.join(ours, "kpool_outcomes.py"), "w") as file:
        file.write(_PLUGIN)
    _state.update(top=top, ours=ours, path=[*_import_path(top, root, starts), ours])


def _import_path(top: str, root: str, starts: list[str]) -> list[str]:
    """So that the copy is imported, and not the project as it is installed."""
    found = [os.path.join(top, "src")]
    for each in sys.path:
        if (each + os.sep).startswith(root + os.sep):
            found.append(top + each[len(root) :])
    for package in starts:
        folder, name = os.path.split(os.path.join(top, package))
        if name not in getattr(sys, "stdlib_module_names", ()) and _is_installed(name):
            found.append(folder)
    return list(dict.fromkeys([top, *filter(os.path.isdir, found)]))


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def run(command: str | None, arguments: list[str], watched: list[str]) -> None:
    """A shell command, or else pytest with the arguments."""
    outcomes = os.path.join(_state["ours"], "outcomes.json")
    env = dict(os.environ, KPOOL_OUTCOMES=outcomes, PYTHONDONTWRITEBYTECODE="1", NO_COLOR="1")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*_state["path"], env.get("PYTHONPATH")]))
    env.pop("MPLBACKEND", None)  # the kernel's is for notebooks
    words = [sys.executable, "-m", "pytest", "-q", "-p", "kpool_outcomes", "--tb=short"]
    words += ["--continue-on-collection-errors", *arguments]
    before = _stamps(watched)
    code = subprocess.call(
        ["/bin/sh", "-ec", command] if command else words,
        cwd=_state["top"],
        env=env,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
    )
    touched = [name for name, stamp in _stamps(watched).items() if stamp != before[name]]
    _state["ran"] = {"code": code, "touched": touched}
    if os.path.exists(outcomes):
        with open(outcomes) as file:
            _state["ran"]["tests"] = json.load(file)


def ran() -> dict[str, Any]:
    return _state.pop("ran")


def _stamps(names: list[str]) -> dict[str, object]:
    """No process can set the time of a file's last change back."""
    found: dict[str, object] = {}
    for name in names:
        try:
            status = os.lstat(os.path.join(_state["top"], name))
            found[name] = status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size
        except OSError:
            found[name] = None
    return found


def outputs(patterns: list[str]) -> dict[str, Any]:
    """For each pattern, the names and modes of the files that it matches, or that are below."""
    top, found = _state["top"], {}
    for pattern in patterns:
        paths = glob.glob(os.path.join(glob.escape(top), pattern), recursive=True)
        for folder in [*filter(os.path.isdir, paths)]:
            paths += [os.path.join(up, name) for up, _, names in os.walk(folder) for name in names]
        files = sorted(each for each in set(paths) if os.path.isfile(each))
        found[pattern] = [(os.path.relpath(each, top), os.stat(each).st_mode) for each in files]
    return {"files": found}
