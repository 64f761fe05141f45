"""Recognises a failure that the policy caused, and names what would grant it.

`explain` goes by the error's text and never asks whether a host file exists, so a client cannot use
it to learn what is there.
"""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from . import hosts, plugins, requirements
from .policy import Policy
from .result import CellError
from .sandboxes.grants import Grants

Flag = tuple[str, ...]

_NETWORK = re.compile(
    r"Network is unreachable|name resolution|Name or service not known|Could not resolve host|"
    r"failed to lookup address|dns error|fetch failed|could not fetch|Connection refused|"
    r"urlopen error|Failed to establish a new connection|requires the extension|"
    r"exists in the \w+ extension|"
    r"socket: Permission denied|connect: Permission denied|/dev/tcp/",
    re.IGNORECASE,
)
_NO_NETWORK = re.compile("Network is unreachable|name resolution|not resolve host|to resolve host")
_NO_PROGRAM = re.compile(r": ([\w.+-]+): (?:command )?not found")
_COMPLAINT = re.compile(r"[a-z/][\w/.-]*: ")
_EVERYTHING = "--network (network=True)"
_SOCKETS = re.compile(r"socket\.|\.connect\(|\.bind\(")
_URL = re.compile(r"https?://([\w.-]+(?::\d+)?)(?![\w.{$%-])")
_FILES = re.compile(
    r"No such file or directory|Permission denied|Read-only file system|No files found|"
    r"non-existent directory|Not a directory|Directory nonexistent",
)
_REFUSED_WRITE = re.compile(r"Read-only file system|Permission denied|Bad file descriptor|readonly")
_PATH = re.compile(r"""["']([^"'\n]*/[^"'\n]+)["']|: ([^:'\s]*/[^:\n]+):""")
_WRITING = re.compile(
    r"""["'][wax][bt+]?["']|\.to_\w+\(|\.save\w*\(|write|mkdir|makedirs|>\s*\S*/"""
)
_PRIVATE = re.compile(r"/run/kpool/|/\.kpool/|/kpool-\w{8}-[\w-]+/|^/(proc|dev)/")
_PRIVATE_HOME = re.compile(r"^(.*/\.kpool|/run/kpool|.*/kpool-\w{8}-[\w-]+/[^/]+)/home(?=/|$)")
_CREDENTIALS = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".config", ".password-store"),
    *(".kaggle", ".oci", ".terraform.d", ".local/share/keyrings", ".cache/huggingface/token"),
    *(".netrc", ".pgpass", ".git-credentials", ".npmrc", ".pypirc", ".databrickscfg"),
    *("/etc/ssh", "/etc/ssl/private", "/etc/shadow", "/run/secrets", "/var/run/secrets"),
)
_NO_FORK = re.compile(r"Resource temporarily unavailable|can't start new thread|EAGAIN")
_PIP = re.compile(r"; add (--with .*) \(packages=\)")


@dataclass(frozen=True)
class Denial:
    sentence: str = ""
    """To add to the result's message."""
    flags: tuple[Flag, ...] = ()
    is_certain: bool = False
    """It was the policy, whatever the host has."""


def by_branch(error: CellError, stderr: str, confinement: Mapping[str, object]) -> str:
    """For a write that only its being a branch has refused."""
    if not confinement or not _REFUSED_WRITE.search(f"{error.message[:2000]}\n{stderr[-2000:]}"):
        return ""
    if "read_only" in confinement:
        return "This branch is read-only, and can write only in its temporary folder."
    return (
        "A path of a race can change only small files below its current folder, by relative paths. "
        "Elsewhere it can only make files, with names that no other path has taken."
    )


def explain(
    error: CellError, code: str, stderr: str, policy: Policy, grants: Grants, sandbox: str
) -> Denial:
    text = f"{error.message[:2000]}\n{stderr[-2000:]}"
    if error.name in ("EOFError", "StdinNotImplementedError") and "input(" in error.traceback:
        return Denial("The cell asked for more input than it was given.")
    if error.name == "NotInstalled":
        return Denial(flags=wanted_packages(error.message))
    if found := re.fullmatch(r"No module named '(\w+)'", error.message):
        return Denial(_for_module(found[1], policy))
    variable = re.fullmatch(r"'([A-Z][A-Z0-9_]*)'", error.message)
    if variable and error.name == "KeyError" and "environ" in error.traceback:
        sentence = f"Host variables are closed: pass this one with --env {variable[1]} (env=)."
        return Denial(sentence, (("--env", variable[1]),))
    if "sqlite_scanner extension" in text:
        return Denial("Read a SQLite file with ATTACH 'file' AS name.")
    if _NO_FORK.search(text):
        return too_many_processes(policy)
    if re.search("No space left on device|File too large", text):
        return _for_disk(policy)
    if sandbox == "none":
        return Denial()
    refused = error.message == "[Errno 13] Permission denied" and _SOCKETS.search(error.traceback)
    if not policy.network and (refused or _NETWORK.search(text)):
        return _for_network(text, code, policy)
    lines = code.split("\n")
    line = lines[error.line - 1] if error.line and 0 < error.line <= len(lines) else code
    return _for_files(text, line[:2000], policy, grants) if _FILES.search(text) else Denial()


def by_command(output: str, code: str, policy: Policy, grants: Grants) -> Denial | None:
    """For a notebook's shell command that failed where a local run's would not have."""
    text = output[-4000:]
    if "Author identity unknown" in text and os.path.isfile(own := Path.home() / ".gitconfig"):
        return for_reading(str(own))
    if "not a git repository" in text and (found := _for_repository(grants)):
        return found
    if flags := wanted_packages(text):
        return Denial(f"Add the packages with {spelled(flags)} (packages=).", flags)
    if not policy.network and _NO_NETWORK.search(text):
        return _for_network(text, code, policy)
    if _NO_FORK.search(text) or "No space left on device" in text:
        return too_many_processes(policy) if _NO_FORK.search(text) else _for_disk(policy)
    for name in _NO_PROGRAM.findall(text):
        if denial := for_program(name, policy, grants.env):
            return denial
    return by_complaint(text, policy, grants)


def by_complaint(output: str, policy: Policy, grants: Grants) -> Denial | None:
    """For a program that said that it lacks a path which the host has, whatever its status."""
    lines = re.sub("[\u2018\u2019]", "'", output[-4000:]).splitlines()
    for line in (each for each in lines if _FILES.search(each) and _COMPLAINT.match(each)):
        is_write = re.search("cannot (create|touch|move)|failed to (access|create)", line)
        found = _for_files(line, "write" if is_write else "", policy, grants)
        if found.is_certain or any(os.path.exists(path) for _, path in found.flags):
            return found
    return None


def for_program(name: str, policy: Policy, env: Iterable[tuple[str, str]] = ()) -> Denial | None:
    """If the host has one that a notebook did not find. `env` has the sandbox's `PATH`."""
    path = None if policy._in_image or "/" in name else shutil.which(name)
    if not path or os.path.dirname(path) in dict(env).get("PATH", "").split(os.pathsep):
        return None
    folders = dict.fromkeys(map(os.path.dirname, (path, os.path.realpath(path))))
    flags = tuple(("--read", folder) for folder in folders if may_advise(folder))
    remedy = f"Open it with {spelled(flags)} (read=)." if flags else "Move it to another folder."
    return Denial(f"The program {name} is {path}, which is outside the sandbox. {remedy}", flags)


def for_hosts(flags: tuple[Flag, ...]) -> Denial:
    remedy = f"{spelled(flags)} (allow_hosts=), or all of it with {_EVERYTHING}"
    return Denial(f"The network is closed: open {remedy}.", flags)


def too_many_processes(policy: Policy) -> Denial:
    return Denial(
        f"The session may have {policy.processes} processes and threads: "
        "raise --processes (processes=)."
    )


def by_proxy(refused: Mapping[str, str]) -> Denial:
    """`refused` has the entries that the allow-list lacked, and the reason for each."""
    flags = tuple(("--allow-host", entry) for entry in refused)
    reasons = "; ".join(refused.values())
    return Denial(
        f"The proxy refused a request, as {reasons}: add {spelled(flags)} (allow_hosts=).", flags
    )


def wanted_packages(text: str) -> tuple[Flag, ...]:
    """What a `pip install` that could not run has asked for."""
    flags = []
    if found := _PIP.search(text[-2000:]):
        with contextlib.suppress(ValueError):
            for name in filter(requirements.is_by_name, shlex.split(found[1])[1::2]):
                flags.append(("--with", requirements.checked(name)))
    return tuple(flags)


def may_advise(path: str) -> bool:
    """Never a home folder or one above it, nor what holds or is among credentials."""
    home = Path.home()
    closed = [(home / name).resolve() for name in _CREDENTIALS] + [home / n for n in _CREDENTIALS]
    return not any(
        each.is_relative_to(place) or (each != home.resolve() and place.is_relative_to(each))
        for place in (Path(path), Path(os.path.realpath(path)))
        for each in (home.resolve(), *closed)
    )


def for_reading(path: str) -> Denial:
    if not may_advise(path):
        return Denial(
            "A grant of it would open credentials to the cells, so give them only what they need."
        )
    flags = (("--read", path),)
    return Denial(f"Open it with {spelled(flags)} (read=).", flags)


def for_writing(file: str) -> Denial:
    if may_advise(folder := os.path.dirname(file)):
        flags = (("--write", folder),)
        return Denial(f"Grant its folder with {spelled(flags)} (write=).", flags)
    if may_advise(file):
        flags = (("--write", file),)
        remedy = f"create it, and grant that one file with {spelled(flags)} (write=)"
        return Denial(f"Save it in the project, or {remedy}.", flags)
    return Denial("It is among credentials, so save it in another place.")


def spelled(flags: tuple[Flag, ...]) -> str:
    return shlex.join(word for flag in flags for word in flag)


def _for_repository(grants: Grants) -> Denial | None:
    """A worktree's or a submodule's is outside its folder, and a Dask worker's is empty."""
    for path in (each for each in grants.protected if each.name == ".git"):
        with contextlib.suppress(OSError, ValueError):
            if path.is_file():
                named = (path.parent / path.read_text().removeprefix("gitdir:").strip()).resolve()
                return for_reading(
                    str(next((up for up in named.parents if up.name == ".git"), named))
                )
            if not any(path.iterdir()):
                return Denial("The repository is not sent to Dask's workers; run this one locally.")
    return None


def _for_disk(policy: Policy) -> Denial:
    return Denial(f"The private folders hold {policy.disk_mb} MB: raise --disk (disk_mb=).")


def _for_module(name: str, policy: Policy) -> str:
    if not policy.python and (command := plugins.command_for_own_extra(name)):
        return f"Install it: {command}"
    if "PYTHONPATH" in os.environ and "PYTHONPATH" not in policy.env:
        return "If it is on PYTHONPATH, add --env PYTHONPATH, and --read for those folders."
    return "If a package has it, add that with --with (packages=)."


def _for_network(text: str, code: str, policy: Policy) -> Denial:
    found = re.search(r"could not fetch ((?:npm|jsr):\S+)", text)
    if found and requirements.for_deno(found[1]):
        flags = (("--with", found[1]),)
        return Denial(f"The network is closed: fetch it ahead with {spelled(flags)}.", flags)
    # With an allow-list, the proxy has said what it refused, and this did not go through it.
    named = [] if policy.allow_hosts else [*_hosts_in(text)] or [*_hosts_in(code[:100_000])]
    if flags := tuple(("--allow-host", host) for host in dict.fromkeys(named))[:8]:
        return for_hosts(flags)
    return Denial(f"The network is closed: open it with {_EVERYTHING}.", (("--network",),))


def _hosts_in(text: str) -> Iterator[str]:
    for place in _URL.findall(text):
        with contextlib.suppress(ValueError):
            host, port = hosts.split(place)
            yield hosts.join(host, port)
            if host == "localhost":
                yield hosts.join("127.0.0.1", port)


def _for_protected(path: Path) -> Denial:
    """It has no flag, since none is to be offered for copying."""
    return Denial(
        f"Programs outside the sandbox run {path} unasked, so it is read-only. If you trust the "
        f"cells with that, grant it by name: --write {shlex.quote(str(path))}.",
        is_certain=True,
    )


def _for_files(text: str, line: str, policy: Policy, grants: Grants) -> Denial:
    refused = "Read-only" in text or "Permission denied" in text
    for quoted, bare in _PATH.findall(text):
        path = os.path.normpath(os.path.join(policy.workdir or "", quoted or bare))
        if not os.path.isabs(path) or "\0" in path:
            continue
        if in_home := _PRIVATE_HOME.match(path):
            path = f"{Path.home()}{path[in_home.end() :]}"
        # A link that the cell can see may lead to a place that it cannot.
        access = grants.access(os.path.realpath(path)) if grants.covers(path) else None
        if (not in_home and _PRIVATE.search(path)) or access:
            continue
        if access is False and refused and re.search(r"/(site|dist)-packages\b", path):
            return Denial("The environment is read-only: add packages with --with (packages=).")
        if refused and (top := next(filter(Path(path).is_relative_to, grants.protected), None)):
            return _for_protected(top)
        is_folder = "non-existent directory" in text
        if access is None and not (is_folder or "Read-only" in text or _WRITING.search(line)):
            advice = for_reading(path)
        elif access is None or refused:
            advice = for_writing(f"{path}/file" if is_folder and may_advise(path) else path)
        else:
            continue
        state = "outside the sandbox" if access is None else "read-only here"
        return Denial(f"That path is {state}. {advice.sentence}", advice.flags)
    named = (
        top
        for top in grants.protected
        if re.search(rf"[ '\u2018]{re.escape(top.name)}[:'\u2019]", text)
    )
    if refused and (top := next(named, None)):
        return _for_protected(top)
    if refused:
        return Denial("If the sandbox denied it, grant the folder with --write (write=).")
    if policy.workdir is None:
        return Denial("The working folder is private: grant host files with --read or --workdir.")
    return Denial()
