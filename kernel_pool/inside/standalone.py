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

from . import isolation, linux, loading, protocol
from .supervisor import limits
from .supervisor.loop import Supervisor
from .supervisor.uplink import report_failure


def main() -> None:
    link_in, link_out = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    os.write(link_out, protocol.GREETING)
    gc.disable()
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the cells' programs

    start = _first_order(link_in)
    plan, build = start.session, start.build
    os.environ.update(start.env)
    try:
        root = start.isolation.get("folder") or tempfile.mkdtemp(prefix="kpool-")
        confinement = isolation.Standalone({**start.isolation, "folder": root})
        confinement.prepare()
        loading.make_folders(root, {**build.links, **plan.links}, build.copies)
    except OSError as error:
        sys.exit(f"cannot isolate a session: {error}")
    os.write(link_out, protocol.control(protocol.Isolated(linux.can_unshare())))
    try:
        loading.move_in(root, None, {})
        kernel = loading.build(build.kernel)
        loading.Preloader(kernel).load(start.modules, plan.folder)
    except loading.Refusal as refusal:
        os.write(link_out, protocol.control(refusal.event))
        return
    gc.freeze()
    try:
        loading.move_in(root, plan.folder, plan.env)
        metered = start.isolation.get("meters")
        bounds = limits.Limits(plan, limits.container_meters() if metered else [])
        Supervisor((link_in, link_out), kernel, confinement, root, plan, bounds).run()
    except Exception as error:
        report_failure(link_out, f"its supervisor failed: {error!r}")
    finally:
        os._exit(0)


def _first_order(fd: int) -> protocol.StartAlone:
    """Read the first order. The host sends nothing more until the kernel is ready."""
    decoder = protocol.Decoder(protocol.MAX_REQUEST)
    while data := os.read(fd, 65536):
        for frame in decoder.feed(data):
            return protocol.unpack(frame.payload)[0]
    sys.exit(0)
