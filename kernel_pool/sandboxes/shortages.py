"""Tells a host that has run out of a resource from a host that does not allow a sandbox.

Only the second is a reason to try the next sandbox. A shortage is temporary, and is an error.
"""

import contextlib
import errno
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..errors import KernelStartError

_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)
_NAMESPACES = "close some sandboxes, or raise the limits in /proc/sys/user"
# As glibc, musl, Python and bubblewrap word them.
_KINDS = (
    (
        "Too many open files|No file descriptors available",
        "file descriptors",
        "raise `ulimit -n`, or close some sessions",
    ),
    (
        "Resource temporarily unavailable|can't start new thread",
        "processes",
        "end some, or raise `ulimit -u` or the limit of its cgroup",
    ),
    (
        "Cannot allocate memory|Out of memory|MemoryError|failed to map segment",
        "memory",
        "free some, or raise `ulimit -v`",
    ),
    ("namespaces exceeded|Too many users", "namespaces", _NAMESPACES),
    (
        "No space left on device|[Qq]uota exceeded",
        "disk space or namespaces",
        f"make room in the temporary folder, {_NAMESPACES}",
    ),
)
_REFUSAL = re.compile(
    r"[Pp]ermission|not permitted|not implemented|[Nn]ot support|Invalid argument|Unknown option"
    r"|Read-only file system|No such (file|device)|setuid|Exec format"
)


def named_in(words: str) -> KernelStartError | None:
    """The error for the shortage that a failure's message reports, or None if it reports none."""
    for pattern, what, remedy in _KINDS:
        if re.search(pattern, words) and not ("namespaces" in what and _namespaces_are_off()):
            return KernelStartError(f"this machine is short of {what} ({words}); {remedy}")
    return None


def is_refusal(words: str) -> bool:
    """Whether a sandbox's last words say that this host does not allow it."""
    gone = "Can't find source path" in words  # a granted path was removed just then
    return bool(_REFUSAL.search(words) and not gone) or _namespaces_are_off()


def check_now() -> None:
    """Raise if a shortage keeps programs from starting. Libraries would report a missing part."""
    with named(), suppressed():
        subprocess.run(["/bin/sh", "-c", ""], capture_output=True, input=b"", check=False)


@contextlib.contextmanager
def named() -> Iterator[None]:
    """Turn an OSError that is a shortage into an error with a remedy."""
    try:
        yield
    except OSError as error:
        raise named_in(str(error)) or error from None


@contextlib.contextmanager
def suppressed(*also: int) -> Iterator[None]:
    """Ignore any OSError but a shortage. The error numbers in `also` are ignored too."""
    try:
        yield
    except OSError as error:
        if error.errno in _ERRNOS and error.errno not in also:
            raise


def _namespaces_are_off() -> bool:
    """Whether the limit on namespaces is 0, which is how some hosts forbid them."""
    for kind in ("user", "mnt", "pid", "net", "ipc", "uts"):
        with contextlib.suppress(OSError):
            if Path(f"/proc/sys/user/max_{kind}_namespaces").read_text().strip() == "0":
                return True
    return False
