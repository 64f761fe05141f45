"""Decides which of the things that cells could not find a local run would have found."""

import contextlib
import fnmatch
import itertools
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..formats import hosts
from ..policy import Policy
from ..sandboxes import denials
from ..sandboxes.denials import Denial
from ..sandboxes.grants import Grants
from ..sandboxes.walking import target_of
from .caller import Caller, is_within

Lookup = Sequence[str]
"""One of these, with the host's paths:

- `variable NAME`, `program NAME`, `host NAME PORT`, `read PATH`, `write PATH` or `append PATH`
- `prefix START NAME...`, for the variables whose names start so, with those that the sandbox had
- `list FOLDER PATTERN NAMES`, with slashes between the names that the sandbox had
- `link LINK`, for a link that a call followed out of the grants
- `unwatched LINK`, for one that a call may have followed
"""

_NO_NETWORK = re.compile("Network is unreachable|name resolution|not resolve host|to resolve host")
_NO_PROGRAM = re.compile(r": ([\w.+-]+): (?:command )?not found")
_COMPLAINT = re.compile(r"[a-z/][\w/.-]*: ")
_OF_A_WRITE = re.compile("cannot (create|touch|move)|failed to (access|create)")
_ABLE = {"--read": os.R_OK, "--write": os.W_OK}

# Every shell sets these anew, or every session has its own.
_NOT_PASSED_ON = ("_", "PWD", "OLDPWD", "SHLVL", "HOME", "TMPDIR")
_MAX_LISTED = 100_000


def among(lookups: Iterable[Lookup], caller: Caller, policy: Policy) -> Iterator[Denial]:
    told: list[str] = []
    for kind, name, *more in lookups:
        if not any(is_within(name, each) for each in told):
            if kind == "variable":
                found = _for_variable(name, caller, policy)
            elif kind == "prefix":
                names = sorted(e for e in caller.variables - {*more} if e.startswith(name))
                found = next(filter(None, (_for_variable(e, caller, policy) for e in names)), None)
            elif kind == "program":
                found = for_program(name, policy)
            elif kind == "host":
                found = _for_host(name, "".join(more), policy)
            else:
                found = _for_path(kind, name, more)
            if found:
                told += [name, *(flag[1] for flag in found.flags)]
                yield found


def _for_variable(name: str, caller: Caller, policy: Policy) -> Denial | None:
    if name not in caller.variables or name in (*policy.env, *policy.unset, *_NOT_PASSED_ON):
        return None
    spelled = shlex.quote(name)
    return Denial(
        f"The notebook asked for the variable {name}, which you have and its sandbox has not. "
        f"Pass it with --env {spelled}, or confirm with --unset {spelled} that it is to be absent.",
        (("--env", name),),
    )


def for_program(name: str, policy: Policy, search_path: str = "") -> Denial | None:
    """A denial if the host has a program that a notebook did not find on its `search_path`."""
    path = None if policy.in_image or "/" in name else shutil.which(name)
    if not path or os.path.dirname(path) in search_path.split(os.pathsep):
        return None
    folders = dict.fromkeys(map(os.path.dirname, (path, os.path.realpath(path))))
    flags = tuple(("--read", folder) for folder in folders if denials.may_advise(folder))
    remedy = f"Open it with {denials.spelled(flags)} (read=)" if flags else "Move it elsewhere"
    return Denial(f"The program {name} is {path}, which is outside the sandbox. {remedy}.", flags)


def _for_host(name: str, port: str, policy: Policy) -> Denial | None:
    """A denial for a network address. We do not resolve it, as a name can carry data out."""
    if policy.network or policy.sandbox == "none" or name.endswith((".invalid", ".test")):
        return None
    with contextlib.suppress(ValueError):
        entry = hosts.join(*hosts.split(name if port in ("", "80", "443") else f"{name}:{port}"))
        advice = denials.for_hosts((("--allow-host", entry),))
        if policy.allow_hosts:  # and yet it did not go through the proxy
            advice = Denial("Its client needs --network (network=True).", (("--network",),))
        return Denial(f"The notebook tried to reach {entry}. {advice.sentence}", advice.flags)
    return None


def _for_path(kind: str, path: str, more: list[str]) -> Denial | None:
    if kind in ("link", "unwatched") and os.path.exists(path):
        advice = denials.for_reading(target := str(target_of(Path(path))))
        said = f"The link {path} leads to {target}"
        if kind == "unwatched":
            said = f"This sandbox cannot tell whether cells use a link. {said}"
    elif kind == "write" and os.access(_itself_or_folder(path), os.W_OK):
        said, advice = f"The notebook tried to write {path}", denials.for_writing(path)
    elif kind == "append" and os.path.isfile(path):
        said, advice = f"The notebook meant to add to {path}", denials.for_writing(path)
    elif kind == "read" and os.access(path, os.R_OK):
        said, advice = f"The notebook looked for {path}", denials.for_reading(path)
    elif kind == "list" and len(more) == 2 and (hidden := _first_unseen(path, *more)):
        advice = denials.for_reading(path if denials.may_advise(path) else hidden)
        said = f"The notebook listed {path} and did not see {hidden}"
    else:
        return None
    return Denial(f"{said}, which is outside the sandbox. {advice.sentence}", advice.flags)


def _itself_or_folder(path: str) -> str:
    return path if os.path.exists(path) else os.path.dirname(path)


def _first_unseen(folder: str, pattern: str, names: str) -> str | None:
    """The first host file in `folder` that matches `pattern` and is not among the `names` seen.

    Other programs' files in the temporary folder count only if there is a pattern.
    """
    if not pattern and folder in ("/tmp", tempfile.gettempdir()):
        return None
    seen = set(names.split("/"))
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _MAX_LISTED):
            is_shown = entry.name[0] != "." or pattern[:1] == "."
            if is_shown and entry.name not in seen and fnmatch.fnmatch(entry.name, pattern or "*"):
                return entry.path
    return None


# The rest recognises, by its output, a shell command that failed only because of the sandbox.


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
    missing = (for_program(e, policy, search_path) for e in _NO_PROGRAM.findall(output))
    found = denials.for_shortage(output, policy) or next(filter(None, missing), None)
    return found or by_complaint(output, policy, grants)


def by_complaint(output: str, policy: Policy, grants: Grants) -> Denial | None:
    """Explain a program's complaint that it lacks a path which the host has."""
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
