"""Runs `python -m kernel_pool` as a fork of a process that has done its imports.

They take most of a short command's time. A fork still has its own process id, streams, variables
and folder, and ends as any interpreter does.
"""

import contextlib
import gc
import importlib
import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

IMPORTS = [
    *(f"kernel_pool.cli.{name}" for name in ("main", "exec", "run", "papermill")),
    *(f"kernel_pool.runner.reports.{name}" for name in ("junit", "page")),
    "docker",
    "jupyter_client.kernelspec",
    "nbclient",
    "nbformat",
    "pyseccomp",
]
# An interpreter reads these as it starts, so a fork cannot be given others.
AT_START = re.compile(r"LANG|TZ|(LC_|LD_|PYTHON)\w+")
MAX_REQUEST = 1 << 17


def at_start(env):
    return {name: value for name, value in env.items() if AT_START.fullmatch(name)}


class ForkServer:
    """It runs one command at a time, within its `with` block."""

    def __init__(self):
        self._variables = None
        self._turn = threading.Lock()

    def __enter__(self):
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # the forks keep its stream objects, which must suit pipes
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for pytest to handle
            )
        self._variables = at_start(os.environ)
        return self

    def __exit__(self, *_):
        self._variables = None
        with self._link:
            self._link.shutdown(socket.SHUT_RDWR)  # a fork of ours may hold it too
        self._process.communicate()

    def can_run(self, env):
        return at_start(env) == self._variables and not self._turn.locked()

    def run(self, words, cwd, env, input):
        request = json.dumps([words, os.path.abspath(cwd or "."), env]).encode()
        (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        with self._turn, ThreadPoolExecutor() as threads:
            texts = [threads.submit(read, fd) for fd in (out, err)]
            threads.submit(write, feed, input)
            try:
                socket.send_fds(self._link, [request], [stdin, stdout, stderr])
            finally:
                for fd in (stdin, stdout, stderr):
                    os.close(fd)
            code = self._wait()
        return subprocess.CompletedProcess(words, code, *(text.result() for text in texts))

    def _wait(self):
        pid = self._hear()
        try:
            return self._hear()
        except BaseException:  # such as the test's timeout
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            self._hear()
            raise

    def _hear(self):
        answer = self._link.recv(32)
        assert answer, f"the fork server has ended: {self._process.stderr.read().decode()}"
        return int(answer)


def read(fd):
    with open(fd) as pipe:
        return pipe.read()


def write(fd, text):
    with contextlib.suppress(BrokenPipeError), open(fd, "w") as pipe:
        pipe.write(text)


def serve(link):
    """Returns only in a fork, with its request and its standard streams."""
    while True:
        request, streams, _, _ = socket.recv_fds(link, MAX_REQUEST, 3)
        if not request:
            sys.exit()
        if not (pid := os.fork()):
            return json.loads(request), streams
        for fd in streams:
            os.close(fd)
        link.send(b"%d" % pid)
        link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def main():
    for name in IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    with socket.socket(fileno=int(sys.argv[1])) as link:
        (words, cwd, env), streams = serve(link)
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.argv[1:] = words
    runpy.run_module("kernel_pool", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
