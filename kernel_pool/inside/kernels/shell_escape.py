"""`!command` for a sandbox that has no pseudo-terminals.

Landlock cannot grant a new terminal without granting the user's own, which IPython's `!` needs.
"""

from __future__ import annotations

import codecs
import os
import signal
import subprocess
import sys


def install_if_needed() -> None:
    try:
        for fd in os.openpty():
            os.close(fd)
    except OSError:
        import ipykernel.zmqshell

        ipykernel.zmqshell.system = system  # pyright: ignore[reportPrivateImportUsage]


def system(cmd: str) -> int:
    """Run a command over a pipe, and print what a terminal would have carried."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with subprocess.Popen(
        [os.environ.get("SHELL", "sh"), "-c", cmd],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as child:
        assert child.stdout is not None
        try:
            while data := os.read(child.stdout.fileno(), 65536):
                sys.stdout.write(decoder.decode(data).replace("\n", "\r\n"))
                sys.stdout.flush()
        except KeyboardInterrupt:
            os.killpg(child.pid, signal.SIGKILL)
            return -signal.SIGINT
    return 128 - child.returncode if child.returncode > 128 else child.returncode
