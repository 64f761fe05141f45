"""Recognises a failure that the policy caused, and names what would grant it.

It goes by the error's text and never asks whether a host file exists, so a cell cannot use it to
learn what is there.
"""

import os
import re
import shlex

from . import plugins
from .policy import Policy
from .result import CellError
from .sandboxes.grants import Grants

_NETWORK = re.compile(
    r"Network is unreachable|name resolution|Name or service not known|Could not resolve host|"
    r"failed to lookup address|dns error|fetch failed|could not fetch|Connection refused|"
    r"urlopen error|Failed to establish a new connection|requires the extension|"
    r"exists in the \w+ extension|"
    r"socket: Permission denied|connect: Permission denied|/dev/tcp/",
    re.IGNORECASE,
)
_SOCKETS = re.compile(r"socket\.|\.connect\(|\.bind\(")
_FILES = re.compile(
    r"No such file or directory|Permission denied|Read-only file system|No files found|"
    r"non-existent directory",
)
_PATH = re.compile(r"""["']([^"'\n]*/[^"'\n]+)["']|: ([^:'\s]*/[^:\n]+):""")
_PRIVATE = re.compile(r"/run/kpool/|/kpool-\w{10}/|^/(proc|dev)/")


def remedy(error: CellError, stderr: str, policy: Policy, grants: Grants, sandbox: str) -> str:
    """A sentence to add to the result's message, or nothing."""
    text = f"{error.message[:2000]}\n{stderr[-2000:]}"
    if error.name in ("EOFError", "StdinNotImplementedError") and "input(" in error.traceback:
        return "The cell asked for more input than it was given."
    if found := re.fullmatch(r"No module named '(\w+)'", error.message):
        command = None if policy.python else plugins.command_for_own_extra(found[1])
        if command:
            return f"Install it: {command}"
        if "PYTHONPATH" in os.environ and "PYTHONPATH" not in policy.env:
            return "If it is on PYTHONPATH, add --env PYTHONPATH, and --read for those folders."
    variable = re.fullmatch(r"'([A-Z][A-Z0-9_]*)'", error.message)
    if variable and error.name == "KeyError" and "environ" in error.traceback:
        return f"Host variables are closed: pass this one with --env {variable[1]} (env=)."
    if "sqlite_scanner extension" in text:
        return "Read a SQLite file with ATTACH 'file' AS name."
    if sandbox == "none":
        return ""
    if "No space left on device" in text and sandbox == "bubblewrap":
        return f"The private folders hold {policy.disk_mb} MB: raise --disk (disk_mb=)."
    refused = error.message == "[Errno 13] Permission denied" and _SOCKETS.search(error.traceback)
    if not policy.network and (refused or _NETWORK.search(text)):
        return "The network is closed: open it with --network (network=True)."
    return _file_remedy(text, policy, grants) if _FILES.search(text) else ""


def _file_remedy(text: str, policy: Policy, grants: Grants) -> str:
    for quoted, bare in _PATH.findall(text):
        path = os.path.normpath(os.path.join(policy.workdir or "", quoted or bare))
        if not os.path.isabs(path) or "\0" in path:
            continue
        # A link that the cell can see may lead to a place that it cannot.
        access = grants.access(os.path.realpath(path)) if grants.covers(path) else None
        if _PRIVATE.search(path) or access:
            continue
        if access is None:
            flags = f"--read {shlex.quote(path)} (read=), or --write on its folder (write=)"
            return f"That path is outside the sandbox: grant it with {flags}."
        if "Read-only" in text or "Permission denied" in text:
            folder = shlex.quote(os.path.dirname(path))
            return f"That path is read-only here: grant it with --write {folder} (write=)."
    if "Read-only" in text or "Permission denied" in text:
        return "If the sandbox denied it, grant the folder with --write (write=)."
    if policy.workdir is None:
        return "The working folder is private: grant host files with --read or --workdir."
    return ""
