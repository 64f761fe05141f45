"""The parent of a sandbox. It runs outside it, on kpool's own interpreter.

It starts one command, and when that ends, the host closes our standard input, or the host dies,
it kills everything below it and removes the sandbox's folder and cgroups. bubblewrap's
`--die-with-parent` cannot do this alone: it follows a thread, and Landlock has nothing like it.
It also removes what earlier hosts left, when they were killed together with their keepers.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import select
import signal
import sys

from . import landlock, linux, owner, processes
from .job import CONTROL_FD, FIRST_FILE_FD, Job
from .workdir import folders


def main() -> None:
    # Some front ends interrupt a kernel by a signal to all its descendants. bwrap inherits this.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return
    job = Job(*json.loads(line))
    try:
        _keep(job)
    finally:
        processes.kill_descendants()
        if job.folder:
            folders.remove(job.folder)
        for parent in job.cgroups:
            owner.remove_cgroups(parent, job.name)


def _keep(job: Job) -> None:
    waits = select.poll()
    waits.register(0, select.POLLIN)
    with contextlib.suppress(OSError):
        # A fork of the host holds our input open, so watch the host itself too.
        waits.register(linux.process_handle(job.host), select.POLLIN)
    if os.getppid() != job.host:
        return
    linux.become_subreaper()
    waits.register(processes.ChildWatch().fd, select.POLLIN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # ends the wait below, through the same descriptor
    if job.folder:
        os.mkdir(job.folder, 0o700)
    if os.fork() == 0:
        _execute(job)
    os.close(job.control)
    for parent in job.temporary:
        owner.remove_left_over_folders(parent)
    for parent in job.cgroups:
        owner.remove_cgroups(parent, None)
    waits.poll()


def _execute(job: Job) -> None:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.set_wakeup_fd(-1)
        for path in job.join_files:
            with open(path, "w") as file:
                file.write("0")
        places = (0, 1) if job.on_standard_streams else (CONTROL_FD,)
        for fd in places:
            os.dup2(job.control, fd)
        if job.control not in places:
            os.close(job.control)
        for number, text in enumerate(job.files, FIRST_FILE_FD):
            fd = linux.memory_file("plan")
            os.write(fd, bytes.fromhex(text))
            os.lseek(fd, 0, os.SEEK_SET)
            os.dup2(fd, number)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if confinement := job.confinement:
            linux.drop_privileges()
            landlock.restrict_files(confinement["abi"], confinement["rules"])
            linux.load_seccomp(bytes.fromhex(confinement["seccomp"]))
        os.execvpe(job.argv[0], job.argv, job.env)
    except OSError as error:
        print(f"cannot start {job.argv[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)
