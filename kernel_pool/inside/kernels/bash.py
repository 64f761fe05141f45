"""The bash kernel: one shell, fed over pipes, whose output goes straight to the supervisor."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any, ClassVar

from .. import processes
from .connection import Message
from .driver import Driver
from .language import CellError, LanguageKernel, completions

_PRELUDE = Path(__file__).with_name("prelude.bash").read_text()
_BASH = shutil.which("bash") or "bash"
_UNFINISHED = re.compile(r"unexpected (EOF|end of file)|delimited by end-of-file")


class Shell:
    """A bash process that reads commands from us. Its own descriptors 0 and 2 are not a cell's,
    so `read` cannot swallow a command and `set -x` does not trace ours.
    """

    def __init__(self) -> None:
        self._answers, answers = os.pipe()
        # Far above the numbers that scripts use.
        fds = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 200) for fd in (0, 2, answers)]
        self._stdin, self._stderr, self._answer = fds
        self.cell = os.path.join(tempfile.gettempdir(), "cell")
        self.process = subprocess.Popen(
            ["bash", "--norc", "--noprofile"],
            executable=_BASH,
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=fds,
        )
        for fd in (*fds, answers):
            os.close(fd)
        self.ask(f"__kpool_cell={shlex.quote(self.cell)}\n{_PRELUDE}", ":")

    def run(self, code: str) -> tuple[int, int | None] | None:
        """The cell's status and failing line, or None if the shell ended."""
        with open(self.cell, "w", encoding="utf-8", errors="replace") as file:
            file.write(code.replace("\r\n", "\n") + "\n")
        answer = self.ask(
            'builtin eval "$__kpool_resume"; __kpool_line=\n'
            f'builtin source "$__kpool_cell" <&{self._stdin} 2>&{self._stderr}\n'
            '__kpool_status=$?; builtin eval "$__kpool_resume"',
            'builtin echo "$__kpool_status" "$__kpool_line"',
        )
        if answer is None:
            return None
        status, *line = map(int, answer.split())
        return status, line[0] if line else None

    def ask(self, commands: str, question: str) -> str | None:
        """Run `commands`, and return what `question` prints. None if the shell ended."""
        assert self.process.stdin is not None
        text = f"{commands}\n{{ {question} || :; builtin printf '\\0'; }} >&{self._answer}\n"
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), text.encode())
        waits = select.poll()
        waits.register(self._answers, select.POLLIN)
        answer = b""
        while not answer.endswith(b"\0"):
            # A background job holds the pipe open, so its end says nothing about the shell.
            if waits.poll(20) and (data := os.read(self._answers, 65536)):
                answer += data
            elif self.process.poll() is not None:
                return None
        return answer[:-1].decode(errors="replace")

    def close(self) -> None:
        """End of input makes the shell run its EXIT trap."""
        self.process.communicate()
        os.close(self._answers)


class BashKernel(LanguageKernel):
    banner = "bash"
    language_info: ClassVar[Message] = {  # pyright: ignore[reportIncompatibleVariableOverride]
        "name": "bash",
        "mimetype": "text/x-sh",
        "file_extension": ".sh",
        "codemirror_mode": "shell",
    }
    process: Shell

    def run(self, code: str) -> None:
        outcome = self.process.run(code)
        status, line = outcome or (self._replace_shell(), None)
        if self.interrupted:
            self.facts["exit_code"] = 128 + signal.SIGINT
            raise CellError("KeyboardInterrupt", "the cell was interrupted")
        self.facts["exit_code"] = status
        if status == 2 and (found := re.search(r"line (\d+): (.*)", _syntax_problem(code))):
            last = len(code.splitlines())
            raise CellError("SyntaxError", found[2], min(int(found[1]), last))
        if status:
            raise CellError("ExitStatus", f"the cell ended with status {status}", line)

    def _replace_shell(self) -> int:
        status = self.process.process.returncode
        if status < 0:
            processes.die_like(status)
        self.process.close()
        self.process = Shell()
        self.facts["state_lost"] = True
        return status

    async def do_is_complete(self, code: str) -> Message:
        problem = _syntax_problem(code)
        if _UNFINISHED.search(problem) or (len(code) - len(code.rstrip("\\"))) % 2:
            return {"status": "incomplete", "indent": ""}
        return {"status": "invalid" if problem else "complete"}

    async def do_complete(self, code: str, cursor_pos: int) -> Message:
        before = code[:cursor_pos]
        word = re.split(r"[\s;|&()<>=\"'`]", before)[-1]
        if variable := re.search(r"\$\{?(\w*)$", word):
            word, kinds = variable[1], "-v"
        elif "/" not in word and re.search(r"(^|[\n;|&(`])\s*$", before[: len(before) - len(word)]):
            kinds = "-c"
        else:
            kinds = "-f"
        found = self.process.ask("", f"builtin compgen {kinds} -- {shlex.quote(word)}") or ""
        names = (name for name in found.splitlines() if not name.startswith("__kpool"))
        return completions(names, cursor_pos - len(word), cursor_pos)


def _syntax_problem(code: str) -> str:
    check = subprocess.run(
        [_BASH, "-n", "-O", "extglob"],
        input=code.encode(errors="replace"),
        capture_output=True,
        env={"LC_ALL": "C"},
    )
    return check.stderr.decode(errors="replace")


class BashDriver(Driver):
    starts_children = True

    def after_fork(self) -> None:
        self.kernel.process = Shell()

    def before_exit(self) -> None:
        self.kernel.process.close()


def build(plan: dict[str, Any]) -> BashDriver:
    if not os.path.isabs(_BASH):
        raise FileNotFoundError("bash is not on PATH; install it")
    return BashDriver(BashKernel)
