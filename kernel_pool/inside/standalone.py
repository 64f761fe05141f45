"""A whole session in one process tree, whose link is its standard input and output.

A container runs this, and so does a sandbox from another package. No template is shared, so the
process builds the kernel, imports the preloads and becomes the supervisor.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import tempfile
from typing import Any

from . import frames, isolation, limits, linux, loading
from .supervisor import Supervisor
from .uplink import report_failure


def main() -> None:
    link_in, link_out = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    os.write(link_out, frames.GREETING)
    gc.disable()
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the cells' programs

    def say(event: dict[str, Any]) -> None:
        os.write(link_out, frames.control(event))

    plan = _first_frame(link_in)
    request = plan["session"]
    os.environ.update(plan["env"])
    try:
        root = plan["isolation"].get("folder") or tempfile.mkdtemp(prefix="kpool-")
        confinement = isolation.Standalone({**plan["isolation"], "folder": root})
        confinement.prepare()
        loading.make_folders(root, {**plan["links"], **request["links"]}, plan["copies"])
    except OSError as error:
        sys.exit(f"cannot isolate a session: {error}")
    say({"event": "isolated", "namespaces_open": linux.can_unshare()})
    try:
        loading.move_in(root, None, {})
        kernel = loading.build(plan["kernel"])
        loading.Preloader(kernel).load(plan["modules"], request["folder"])
    except loading.Refusal as refusal:
        say({"event": "refused", "report": refusal.report})
        return
    gc.freeze()
    try:
        loading.move_in(root, request["folder"], request["env"])
        metered = plan["isolation"].get("meters")
        bounds = limits.Limits(request, limits.container_meters() if metered else [])
        Supervisor((link_in, link_out), kernel, confinement, root, request, bounds).run()
    except Exception as error:
        report_failure(link_out, f"its supervisor failed: {error!r}")
    finally:
        os._exit(0)


def _first_frame(fd: int) -> Any:
    """The host sends nothing more until the kernel is ready."""
    decoder = frames.Decoder(frames.MAX_REQUEST)
    while data := os.read(fd, 65536):
        for frame in decoder.feed(data):
            return frames.load(frame.payload)[0]
    sys.exit(0)
