"""Starts and ends the keeper process, and with it a sandbox and all that is in it."""

import asyncio
import contextlib
import errno
import json
import os
import socket
import subprocess
import sys

from ..inside.job import FIRST_FILE_FD, Job
from ..inside.workdir import folders
from ..machine import cache_folder
from ..sandboxes import cgroups
from ..sandboxes.base import CannotStart, Plan, temporary_folder
from .languages import BOOT

_LOG_KEPT = 4096
_KILL_AFTER = 10


class Keeper:
    def __init__(self, plan: Plan, name: str, join_files: list[str], kind: int) -> None:
        """Start the plan's command. `control` is a socket of this `kind` that leads to it.

        The command joins the cgroup of the `join_files`. When it ends, the cgroups whose names
        begin with `name` are removed.
        """
        if plan.files and 0 < os.sysconf("SC_OPEN_MAX") < (need := FIRST_FILE_FD + len(plan.files)):
            raise OSError(errno.EMFILE, f"Too many open files: the sandbox needs at least {need}")
        self._folder = plan.folder
        self._log = b""
        self._loop = asyncio.get_running_loop()
        parents = [str(parent.path) for parent in cgroups.parents()]
        temporary = [temporary_folder(), str(cache_folder() / "packages")]
        self.control, theirs = socket.socketpair(type=kind)
        job = Job(
            host=os.getpid(),
            control=theirs.fileno(),
            argv=plan.argv,
            env=plan.env,
            folder=plan.folder,
            files=[content.hex() for content in plan.files],
            confinement=plan.confinement,
            on_standard_streams=kind == socket.SOCK_STREAM,
            name=name,
            join_files=join_files,
            cgroups=parents,
            temporary=temporary,
        )
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", BOOT, "keeper"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    bufsize=0,
                    cwd="/",
                    env={
                        name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ
                    },
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the host to handle
                )
        except OSError as error:
            self.control.close()
            raise CannotStart(str(error)) from None
        assert self._process.stdin is not None and self._process.stdout is not None
        self._lifeline, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        self._loop.add_reader(self._output, self._read_log)
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(json.dumps(job).encode() + b"\n")

    @property
    def last_words(self) -> str:
        """The last line that the sandbox's own programs printed."""
        if not self._output.closed:
            self._read_log()
        lines = self._log.decode(errors="replace").strip().splitlines()
        return lines[-1][:500] if lines else "it ended without a word"

    async def close(self) -> None:
        """Returns when every process is gone and the folder is removed."""
        self._lifeline.close()
        self._process.terminate()
        deadline = self._loop.time() + _KILL_AFTER
        while self._process.poll() is None:
            if self._loop.time() > deadline:
                self._process.kill()
            await asyncio.sleep(0.002)
        if not self._output.closed:
            self._read_log()
            self._loop.remove_reader(self._output)
            self._output.close()
        if self._folder and self._process.returncode:  # it was killed before it could
            folders.remove(self._folder)

    def _read_log(self) -> None:
        data = self._output.read(65536)
        if data:
            self._log = (self._log + data)[-_LOG_KEPT:]
        elif data is not None:
            self._loop.remove_reader(self._output)
