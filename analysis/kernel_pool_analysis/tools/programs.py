"""Runs a checker. One that is missing or fails is an error, and never an empty result."""

import contextlib
import json
import os
import subprocess
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from kernel_pool import Finding, KernelPoolError
from kernel_pool.sdk import install_command

from ..source import finding

TIMEOUT = 900
_PASSED = ("PATH", "HOME", "TMPDIR", "TEMP", "TMP", "SYSTEMROOT", "USERPROFILE", "XDG_CONFIG_HOME")

_INSTALLED = ("site-packages", "dist-packages", "node_modules")


class ToolFailed(KernelPoolError):
    def as_finding(self) -> Finding:
        return finding("tool", "tool-failed", "error", str(self))


def environment(**more: str) -> dict[str, str]:
    """A tool's environment, without variables such as PYTHONPATH that make it load code."""
    passed = {name: os.environ[name] for name in _PASSED if name in os.environ}
    folders = passed.get("PATH", "").split(os.pathsep)
    passed["PATH"] = os.pathsep.join(filter(os.path.isabs, folders))
    return {**passed, "NO_COLOR": "1", "LC_ALL": "C.UTF-8", **more}


def run(
    tool: str,
    command: Sequence[str],
    cwd: Path | str | None,
    input: str = "",
    fine: Collection[int] = (0, 1),
    complaint: str = "",
    **variables: str,
) -> str:
    """Run a tool and return its output. It has also failed if its stderr holds `complaint`."""
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env=environment(**variables),
            input=input.encode(errors="surrogateescape"),
            capture_output=True,
            timeout=TIMEOUT,
        )
    except OSError as error:
        raise ToolFailed(f"{tool} cannot start: {error.strerror}; reinstall it") from None
    except subprocess.TimeoutExpired:
        raise ToolFailed(f"{tool} took over {TIMEOUT} s; review fewer files at once") from None
    complains = complaint and complaint.encode() in done.stderr
    if complains or done.returncode not in fine or (done.returncode and not done.stdout.strip()):
        said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())[:600]
        raise ToolFailed(f"{tool} failed with status {done.returncode}: {said or 'no message'}")
    return done.stdout.decode(errors="surrogateescape")


@contextlib.contextmanager
def answer(tool: str, output: str) -> Iterator[Any]:
    """Parse a tool's JSON. Raise ToolFailed if that fails, or if the block finds it malformed."""
    try:
        yield json.loads(output)
    except (ValueError, LookupError, TypeError) as error:
        raise ToolFailed(f"{tool} gave an answer that cannot be read ({error!r:.200})") from None


def missing(tool: str) -> ToolFailed:
    return ToolFailed(f"{tool} is missing; install it: {install_command('analysis')}")


def upwards(folder: Path) -> Iterator[Path]:
    """Yield a folder and those above it, but never leave an installed package."""
    for each in (folder, *folder.parents):
        if each.name in _INSTALLED:
            return
        yield each
