"""Starts the unmodified ipykernel on the user's interpreter.

The supervisor collects descriptors 1 and 2 itself, which ipykernel's watcher thread does late and
with an echo. The rest is what follows from that, and from having no terminals or loopback.
"""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from . import own_magics, pip_magic, shell_escape

_PATIENCE = 30  # seconds


def _write_to_descriptors() -> None:
    for number, name in ((1, "stdout"), (2, "stderr")):
        stream = open(number, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)


def _end_control_thread(thread: Any) -> None:
    """At exit, ipykernel closes its output first. If its control thread is still flushing that, as
    on a busy machine, the two then wait for each other for ever.
    """
    if thread and thread.is_alive():
        thread.stop()
        thread.join(_PATIENCE)


def main() -> None:
    from ipykernel.iostream import OutStream
    from ipykernel.kernelapp import IPKernelApp

    OutStream.fileno = lambda self: 1 if self.name == "stdout" else 2
    os.register_at_fork(after_in_child=_write_to_descriptors)
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")  # about frozen modules
    shell_escape.install_if_needed()
    options = ["--IPKernelApp.capture_fd_output=False", "--HistoryManager.hist_file=:memory:"]
    app = IPKernelApp.instance()
    app.initialize([*sys.argv[1:], *options, "--log-level=CRITICAL"])
    atexit.register(_end_control_thread, app.control_thread)  # it runs before ipykernel's own
    pip_magic.register(app.shell)
    own_magics.register(app.shell)
    pip_magic.activate()
    app.start()
