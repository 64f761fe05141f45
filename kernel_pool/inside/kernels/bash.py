"""The bash kernel: one shell, fed over pipes, whose output goes straight to the supervisor."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import resource
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from .. import processes
from ..branching import Refused
from ..branching.forking import after_moves
from ..exchange.in_bash import BashStore
from ..noticing import shell_text
from ..noticing.notes import CHILDREN, PLAN, Notes
from ..protocol import Key, Paused, Setup
from .connection import Message
from .driver import Driver
from .language import CellError, LanguageKernel
from .words import completions, inspection, word_at

_PRELUDE = Path(__file__).with_name("prelude.bash").read_text()
_BASH = shutil.which("bash") or "bash"
_RESOURCES = 16  # that `ulimit` can set
_UNFINISHED = re.compile(r"unexpected (EOF|end of file)|delimited by end-of-file")
# bash keeps these for itself.
_OWN = (
    "BASH BASHPID BASH_ALIASES BASH_ARGV0 BASH_CMDS BASH_COMMAND BASH_REMATCH BASH_SUBSHELL "
    "DIRSTACK EPOCHREALTIME EPOCHSECONDS FUNCNAME GROUPS HISTCMD LINENO RANDOM SRANDOM"
)
_FIXED = re.compile(
    rb"^declare -\S+ (BASH_(ARGC|ARGV|LINENO|SOURCE|VERSINFO)|BASHOPTS|SHELLOPTS|E?UID|PPID"
    rb"|PIPESTATUS|_)(=.*)?\n",
    re.MULTILINE,
)

# In this order, so that extglob can parse the functions, and no alias is expanded in them again.
_DUMP = f"""
(
    builtin shopt -p; builtin echo 'shopt -u expand_aliases'
    for ((__kpool_n = ${{#DIRSTACK[@]}} - 1; __kpool_n > 0; __kpool_n--)); do
        builtin printf 'builtin pushd -n -- %q >/dev/null\\n' "${{DIRSTACK[__kpool_n]}}"
    done
    ((!$#)) || {{ builtin printf 'builtin set --'; builtin printf ' %q' "$@"; builtin echo; }}
    builtin unset -v {_OWN} "${{!__kpool_@}}"
    builtin declare -p; builtin declare -f; builtin umask -p
)
builtin trap -p; builtin alias -p; builtin set +o; builtin shopt -p expand_aliases
"""
_MOVED = b"[[ ${PWD-} -ef . ]] || PWD=$(builtin pwd -P)\n"


class Shell:
    """A bash process that reads commands from us. Its own standard input is not a cell's, so `read`
    cannot swallow a command.
    """

    def __init__(self, folder: str) -> None:
        """Start a shell. The running cell's text is kept in `folder`."""
        self._answers, answers = os.pipe()
        # Far above the numbers that scripts use, such as flock's 200.
        lowest = min(1013, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 8)
        fds = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest) for fd in (0, answers)]
        self._stdin, self._answer = fds
        self._options = ""  # errexit and xtrace, which are on only inside a cell
        self.cell = os.path.join(folder, "cell")
        self.process = subprocess.Popen(
            ["bash", "--norc", "--noprofile"],
            executable=_BASH,
            stdin=subprocess.PIPE,
            pass_fds=fds,
        )
        for fd in (*fds, answers):
            os.close(fd)
        self.ask(f"__kpool_cell={shlex.quote(self.cell)}\n{_PRELUDE}", ":")

    def run(self, code: str) -> tuple[int, int | None] | None:
        """The cell's status and failing line, or None if the shell ended."""
        with open(self.cell, "w", encoding="utf-8", errors="replace") as file:
            restore = f"set -{self._options}; " if self._options else ""
            file.write(restore + code.replace("\r\n", "\n") + "\n")
        # A script compares the two to learn that it is not a library. Otherwise, $0 is left
        # without a folder, for `cd "$(dirname "$0")"`.
        name = '"$__kpool_cell"' if "BASH_SOURCE" in code else "bash"
        answer = self.ask(
            f"__kpool_line= __kpool_options= __kpool_failures=0; BASH_ARGV0={name}\n"
            f'builtin source "$__kpool_cell" <&{self._stdin}\n'
            '{ __kpool_status=$?; builtin eval "$__kpool_leave; $__kpool_reset"; } 2>/dev/null',
            'builtin echo "$__kpool_status,$__kpool_line,$__kpool_options"',
        )
        if answer is None:
            return None
        status, line, options = answer.split(",")
        self._options = "".join(letter for letter in "ex" if letter in options)
        return int(status), int(line) if line else None

    def take_failures(self) -> dict[int, int]:
        """The first status other than 0 on each line, since the last call."""
        found: dict[int, int] = {}
        with contextlib.suppress(OSError), open(f"{self.cell}.failed", "rb") as file:
            os.unlink(file.name)
            for line, status in re.findall(rb"(\d{1,9}):(\d{1,3})\n", file.read(4096)):
                found.setdefault(int(line), int(status))
        return found

    def ask(self, commands: str, question: str) -> str | None:
        """Run `commands`, and return what `question` prints. None if the shell ended."""
        answer = self._ask(commands, question)
        return None if answer is None else answer.decode(errors="replace")

    def dump(self) -> tuple[bytes, str] | None:
        """The shell's state, which `restore` gives to another shell."""
        dumped = self._ask("", f"{{ {_DUMP} }} 2>/dev/null")
        return None if dumped is None else (dumped, self._options)

    def restore(self, state: tuple[bytes, str], temporary_folder: str | None) -> None:
        self._options = state[1]
        with open(self.cell, "wb") as file:
            file.write(_state_script(state[0], temporary_folder))
        if self.ask('builtin source "$__kpool_cell" 2>/dev/null </dev/null', ":") is None:
            raise Refused("a new shell could not take over its state")
        self.take_failures()

    def descriptors(self) -> list[str]:
        """The descriptors that cells have opened with `exec`."""
        folder = f"/proc/{self.process.pid}/fd"
        return [name for name in os.listdir(folder) if 2 < int(name) < min(self._stdin, 255)]

    def disown(self) -> None:
        """Let go of the shell in a fork, where it is still the original's."""
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.process.returncode = 0
        os.close(self._answers)

    def _ask(self, commands: str, question: str) -> bytes | None:
        assert self.process.stdin is not None
        text = f"{commands}\n{{ {question} || :; builtin printf '\\0'; }} >&{self._answer}\n"
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), text.encode())
        waits = select.poll()
        waits.register(self._answers, select.POLLIN)
        answer = bytearray()
        while not answer.endswith(b"\0"):
            # A background job holds the pipe open, so its end says nothing about the shell.
            if waits.poll(20) and (data := os.read(self._answers, 65536)):
                answer += data
            elif self.process.poll() is not None:
                return None
        return bytes(answer[:-1])

    def close(self) -> None:
        """Close the shell's input, which makes it run its EXIT trap."""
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
    store: BashStore
    _notes: Notes | None = None

    def exchange(self, path: str) -> None:
        self.store.serve(path)

    def run(self, code: str) -> None:
        # Bash forgets any interrupt so far. One that was meant for this cell has reached us too.
        self.process.ask('builtin eval "$__kpool_reset"', ":")
        with self._taking_notes(code):
            outcome = (0, None) if self.interrupted else self.process.run(code)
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

    @contextlib.contextmanager
    def _taking_notes(self, code: str) -> Iterator[None]:
        """Note what the cell, and the Python programs that it starts, look for in vain."""
        if plan := self.asked.get(Key.NOTES):
            self._notes = Notes(plan)
        if not (notes := self._notes):
            yield
            return
        notes.forget()
        with contextlib.suppress(OSError):  # the folder has been removed
            os.chdir(f"/proc/{self.process.process.pid}/cwd")
        shown = "PYTHONPATH" not in code  # or it must see its own value
        values = f"__kpool_children={shlex.quote(CHILDREN)} {PLAN}={shlex.quote(notes.plan)}"
        export = f"{values}; __kpool_tell_children 2> /dev/null"
        names = (self.process.ask(export * shown, "builtin compgen -v") or "").split()
        shell_text.note_lookups(shell_text.Script(code), notes, lambda name: name not in names)
        yield
        if shown and self.process.process.poll() is None:
            self.process.ask("__kpool_hide_children 2> /dev/null", ":")

    def finish_metadata(self, parent: Message, metadata: Message, reply_content: Message) -> Any:
        message, failed = "a command ended with status {}", self.process.take_failures()
        incidents = [
            {"rule": "command-failed", "message": message.format(status), "line": line}
            for line, status in (failed.items() if reply_content["status"] == "ok" else ())
        ]
        metadata = super().finish_metadata(parent, metadata, reply_content)
        return {**metadata, Key.INCIDENTS: incidents}

    def _replace_shell(self) -> int:
        status = self.process.process.returncode
        if status < 0:
            processes.die_like(status)
        self.process.close()
        self.process = Shell(os.path.dirname(self.process.cell))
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

    async def do_inspect(self, code: str, cursor_pos: int, *_: Any, **__: Any) -> Message:
        word = word_at(code, cursor_pos, r"[\w$.:/+-]")
        name = shlex.quote(word.lstrip("$"))
        about = f"builtin type -- {name} && {{ builtin help -- {name} || :; }} || "
        question = (
            f"{{ {'' if word[:1] == '$' else about}builtin declare -p -- {name}; }} 2>/dev/null"
        )
        return inspection(self.process.ask("", question) or "" if word.lstrip("$") else "")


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
        kernel, first = self.kernel, not self._connection.setup.beside
        kernel.process = Shell(tempfile.gettempdir() if first else self._connection.scratch())
        kernel.store = BashStore(lambda *words: kernel.process.ask(*words), kernel.run)

    def before_exit(self) -> None:
        if self._connection.leaves_others:
            self.kernel.process.ask("builtin trap - EXIT", ":")
        self.kernel.process.close()
        if status := self.kernel.process.process.returncode:  # from its EXIT trap
            processes.die_like(status)

    def moved(self, folder: str) -> None:
        self.kernel.process.ask(f"builtin cd -- {shlex.quote(folder)}", ":")

    def pause(self) -> Paused:
        if (state := self.kernel.process.dump()) is None:
            raise Refused("its shell has ended; run a cell to get a new one")
        self._state = state
        pid = self.kernel.process.process.pid
        self._limits = {each: resource.prlimit(pid, each) for each in range(_RESOURCES)}
        with contextlib.suppress(OSError):  # the folder has been removed
            os.chdir(os.readlink(f"/proc/{pid}/cwd"))
        opened = [f"the descriptor {fd}" for fd in self.kernel.process.descriptors()]
        return Paused(left_behind=processes.child_names(pid) + opened, own_children=[pid])

    def revive(self, setup: Setup) -> None:
        self.kernel.process.disown()
        self.kernel.process = Shell(self._connection.scratch())
        temporary = os.environ["TMPDIR"] if setup.options.read_only else None
        script = os.fsencode(after_moves(os.fsdecode(self._state[0]), setup.moves))
        self.kernel.process.restore((script, self._state[1]), temporary)
        for each, limits in self._limits.items():
            if limits != resource.getrlimit(each):
                resource.prlimit(self.kernel.process.process.pid, each, limits)


def build(plan: dict[str, Any]) -> BashDriver:
    if not os.path.isabs(_BASH):
        raise FileNotFoundError("bash is not on PATH; install it")
    return BashDriver(BashKernel)


def _state_script(dumped: bytes, temporary_folder: str | None) -> bytes:
    """The script that restores a dumped state. A read-only branch has its own TMPDIR."""
    moved = f"export TMPDIR={shlex.quote(temporary_folder)}\n" if temporary_folder else ""
    inherited = (name for name in os.environ if re.fullmatch(r"\w+", name, re.ASCII))
    cleared = f"builtin unset -v {' '.join(inherited)}\n".encode()
    return cleared + _FIXED.sub(b"", dumped) + _MOVED + os.fsencode(moved)
