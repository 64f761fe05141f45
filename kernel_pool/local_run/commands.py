"""Recognises by its output a shell command that failed where a local run's would not have."""

import contextlib
import os
import re
from pathlib import Path

from ..policy import Policy
from ..sandboxes import denials
from ..sandboxes.denials import Denial
from ..sandboxes.grants import Grants
from . import withheld
from .caller import is_within

_NO_NETWORK = re.compile("Network is unreachable|name resolution|not resolve host|to resolve host")
_NO_PROGRAM = re.compile(r": ([\w.+-]+): (?:command )?not found")
_COMPLAINT = re.compile(r"[a-z/][\w/.-]*: ")
_OF_A_WRITE = re.compile("cannot (create|touch|move)|failed to (access|create)")
_ABLE = {"--read": os.R_OK, "--write": os.W_OK}


def by_failure(output: str, code: str, policy: Policy, grants: Grants) -> Denial | None:
    """Explain a cell in which a command ended with a status other than 0."""
    if "Author identity unknown" in output and os.path.isfile(own := Path.home() / ".gitconfig"):
        return denials.for_reading(str(own))
    if "not a git repository" in output and (found := _for_repository(grants)):
        return found
    if flags := denials.wanted_packages(output):
        return Denial(f"Add the packages with {denials.spelled(flags)} (packages=).", flags)
    if not policy.network and _NO_NETWORK.search(output):
        return denials.for_network(output, code, policy)
    search_path = dict(grants.env).get("PATH", "")
    missing = (withheld.for_program(e, policy, search_path) for e in _NO_PROGRAM.findall(output))
    found = denials.for_shortage(output, policy) or next(filter(None, missing), None)
    return found or by_complaint(output, policy, grants)


def by_complaint(output: str, policy: Policy, grants: Grants) -> Denial | None:
    """Explain a program's complaint that it lacks a path which the host has, whatever its status."""
    for line in filter(_COMPLAINT.match, re.sub("[\u2018\u2019]", "'", output).splitlines()):
        found = denials.for_files(line, bool(_OF_A_WRITE.search(line)), policy, grants)
        # What the user has made read-only is meant to refuse.
        asked = (
            each for each in found.flags if not any(is_within(each[1], p) for p in policy.read)
        )
        if found.is_certain or any(os.access(path, _ABLE[flag]) for flag, path in asked):
            return found
    return None


def _for_repository(grants: Grants) -> Denial | None:
    """Explain a missing git repository. A worktree's or a submodule's lies outside the granted
    folder, and a Dask worker has none.
    """
    for path in (each for each in grants.protected if each.name == ".git"):
        with contextlib.suppress(OSError, ValueError):
            if path.is_file():
                named = (path.parent / path.read_text().removeprefix("gitdir:").strip()).resolve()
                whole = next((up for up in named.parents if up.name == ".git"), named)
                return denials.for_reading(str(whole))
            if not any(path.iterdir()):
                return Denial("The repository is not sent to Dask's workers; run this one locally.")
    return None
