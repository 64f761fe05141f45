"""Recognises a failure that the policy caused, and names what would grant it.

It goes by the error's text and never asks whether a host file exists, so a client cannot use it to
learn what is there.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from .. import plugins
from ..formats import hosts, requirements
from ..policy import Policy
from ..result import CellError
from .grants import Grants

Flag = tuple[str, ...]

_NETWORK = re.compile(
    r"Network is unreachable|name resolution|Name or service not known|Could not resolve host|"
    r"failed to lookup address|dns error|fetch failed|could not fetch|Connection refused|"
    r"urlopen error|Failed to establish a new connection|requires the extension|"
    r"exists in the \w+ extension|"
    r"socket: Permission denied|connect: Permission denied|/dev/tcp/",
    re.IGNORECASE,
)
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
_PRIVATE_HOME = re.compile(
    r"^(.*/\.kpool|/run/kpool|.*/kpool-\w{8}-[\w-]+/[^/]+)(?:/\.family/all/\d+/\d+)?/home(?=/|$)"
)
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
    """The sentence to add to the result's message."""
    flags: tuple[Flag, ...] = ()
    is_certain: bool = False
    """The policy caused the failure, whatever files the host has."""


def by_branch(error: CellError, stderr: str, read_only: bool) -> str:
    """Explain a write that may have failed because the session is a read-only branch or a trial."""
    text = f"{error.message[:2000]}\n{stderr[-2000:]}"
    if read_only and _REFUSED_WRITE.search(text):
        return "This branch is read-only, and can write only in its temporary folder."
    if "Text file busy" in text:
        return "A race's candidate must close a large file before it opens that again to write."
    if "Too many links" in text:
        return "A race's candidate cannot both change a hard-linked file and rename or remove it."
    return ""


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
    if shortage := for_shortage(text, policy):
        return shortage
    if sandbox == "none":
        return Denial()
    refused = error.message == "[Errno 13] Permission denied" and _SOCKETS.search(error.traceback)
    if not policy.network and (refused or _NETWORK.search(text)):
        return for_network(text, code, policy)
    lines = code.split("\n")
    line = lines[error.line - 1] if error.line and 0 < error.line <= len(lines) else code
    return for_files(text, bool(_WRITING.search(line[:2000])), policy, grants)


def for_shortage(text: str, policy: Policy) -> Denial | None:
    if _NO_FORK.search(text):
        return too_many_processes(policy)
    if re.search("No space left on device|File too large", text):
        return Denial(f"The private folders hold {policy.disk_mb} MB: raise --disk (disk_mb=).")
    return None


def for_hosts(flags: tuple[Flag, ...]) -> Denial:
    remedy = f"{spelled(flags)} (allow_hosts=), or all of it with {_EVERYTHING}"
    return Denial(f"The network is closed: open {remedy}.", flags)


def too_many_processes(policy: Policy) -> Denial:
    return Denial(
        f"The session may have {policy.processes} processes and threads: "
        "raise --processes (processes=)."
    )


def by_proxy(refused: Mapping[str, str]) -> Denial:
    """Explain connections that the proxy refused. `refused` maps each host to the reason."""
    flags = tuple(("--allow-host", entry) for entry in refused)
    reasons = "; ".join(refused.values())
    return Denial(
        f"The proxy refused a request, as {reasons}: add {spelled(flags)} (allow_hosts=).", flags
    )


def wanted_packages(text: str) -> tuple[Flag, ...]:
    """The flags that would add the packages which a refused `pip install` asked for."""
    flags = []
    if found := _PIP.search(text[-2000:]):
        with contextlib.suppress(ValueError):
            for name in filter(requirements.is_by_name, shlex.split(found[1])[1::2]):
                flags.append(("--with", requirements.checked(name)))
    return tuple(flags)


def may_advise(path: str) -> bool:
    """Whether we may suggest granting this path. We never suggest a home folder, a folder above
    one, or anything to do with credentials.
    """
    home = Path.home()
    closed = [each for name in _CREDENTIALS for each in (home / name, (home / name).resolve())]
    for place in (Path(path), Path(os.path.realpath(path))):
        is_a_home = home.resolve().is_relative_to(place) or str(place.parent) in ("/home", "/Users")
        has_keys = any(place.is_relative_to(each) or each.is_relative_to(place) for each in closed)
        if is_a_home or has_keys or not set(place.parts).isdisjoint(_CREDENTIALS):
            return False
    return True


def for_reading(path: str) -> Denial:
    if not may_advise(path):
        return Denial(
            "No grant is suggested, since it could open credentials to the cells. If they must "
            "have a file there, name it yourself with --read."
        )
    flags = (("--read", path),)
    return Denial(f"Open it with {spelled(flags)} (read=).", flags)


def for_writing(file: str) -> Denial:
    if may_advise(folder := os.path.dirname(file)):
        flags = (("--write", folder),)
        return Denial(f"Grant its folder, which must exist, with {spelled(flags)} (write=).", flags)
    if may_advise(file):
        flags = (("--write", file),)
        return Denial(
            "Save it in the project, or in a folder of its own that you grant. If it is written "
            f"in place, you can also create it and grant it alone, with {spelled(flags)} (write=).",
            flags,
        )
    return Denial("It is among credentials, so save it in another place.")


def spelled(flags: tuple[Flag, ...]) -> str:
    return shlex.join(word for flag in flags for word in flag)


def _for_module(name: str, policy: Policy) -> str:
    if not policy.python and (command := plugins.command_for_own_extra(name)):
        return f"Install it: {command}"
    if "PYTHONPATH" in os.environ and "PYTHONPATH" not in policy.env:
        return "If it is on PYTHONPATH, add --env PYTHONPATH, and --read for those folders."
    return "If a package has it, add that with --with (packages=)."


def for_network(text: str, code: str, policy: Policy) -> Denial:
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
    """Explain a write to a protected file. No flag comes with it, so that none is copied unread."""
    return Denial(
        f"Programs outside the sandbox run {path} unasked, so it is read-only. If you trust the "
        f"cells with that, grant it by name: --write {shlex.quote(str(path))}.",
        is_certain=True,
    )


def for_files(text: str, is_write: bool, policy: Policy, grants: Grants) -> Denial:
    if not _FILES.search(text):
        return Denial()
    refused = "Read-only" in text or "Permission denied" in text
    for path in _paths_in(text, policy):
        # A link that the cell can see may lead to a place that it cannot.
        access = grants.access(os.path.realpath(path)) if grants.covers(path) else None
        if access is None or (refused and not access):
            return _for_path(path, text, is_write or access is False, grants)
    words = set(re.split(r"[\s:'\"]+", text))
    if refused and (top := next((e for e in grants.protected if e.name in words), None)):
        return _for_protected(top)
    if refused:
        return Denial("If the sandbox denied it, grant the folder with --write (write=).")
    if policy.workdir is None:
        return Denial("The working folder is private: grant host files with --read or --workdir.")
    return Denial()


def _paths_in(text: str, policy: Policy) -> Iterator[str]:
    """The paths that an error mentions, as the host spells them."""
    for quoted, bare in _PATH.findall(text):
        path = os.path.normpath(os.path.join(policy.workdir or "", quoted or bare))
        if "\0" in path or not os.path.isabs(path):
            continue
        if in_home := _PRIVATE_HOME.match(path):
            yield f"{Path.home()}{path[in_home.end() :]}"
        elif not _PRIVATE.search(path):
            yield path


def _for_path(path: str, text: str, is_write: bool, grants: Grants) -> Denial:
    """Explain a path that is read-only, or that no grant covers."""
    is_granted = grants.covers(path) and grants.covers(os.path.realpath(path))
    if is_granted and re.search(r"/(site|dist)-packages\b", path):
        return Denial("The environment is read-only: add packages with --with (packages=).")
    if is_granted and (top := next(filter(Path(path).is_relative_to, grants.protected), None)):
        return _for_protected(top)
    if "non-existent directory" in text:
        advice = for_writing(f"{path}/file" if may_advise(path) else path)
    else:
        advice = for_writing(path) if is_write or "Read-only" in text else for_reading(path)
    state = "read-only here" if is_granted else "outside the sandbox"
    return Denial(f"That path is {state}. {advice.sentence}", advice.flags)
