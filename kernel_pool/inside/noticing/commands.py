"""Watches the shell commands of a Python kernel: `!`, `%%sh`, `%%bash` and `os.system`."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from . import shell_text
from .lookups import Lookups
from .variables import peek
from .wrapping import when_imported, wrap

_SHELLS = ("sh", "dash", "bash")
_TRAP = """unset BASH_ENV; set -E
trap '{{ echo "$LINENO $?" >> {log}; }} 2> /dev/null' ERR
"""


class Commands:
    def __init__(self, shell: Any, lookups: Lookups) -> None:
        self.on_failure: Callable[[int, int | None], None] | None = None
        """Called with a failed command's status, and for a script with its line."""
        self._shell, self._lookups = shell, lookups
        wrap(sys.modules["ipykernel.zmqshell"], "system", self._bang)
        wrap(sys.modules["IPython.utils._process_common"], "process_handler", self._capture)
        wrap(os, "system", self._system)
        wrap(subprocess.Popen, "__init__", self._popen)
        when_imported("IPython.core.magics.script", self._watch_scripts)

    def _ended(self, status: int | None, line: int | None = None) -> None:
        if status and self.on_failure:
            self.on_failure(status, line)

    @contextlib.contextmanager
    def _running(self, text: Any) -> Iterator[shell_text.Script]:
        lookups, script = self._lookups, shell_text.Script(text if type(text) is str else "")
        shell_text.note_lookups(script, lookups.notes, lookups.variables.lacks)
        if "PYTHONPATH" not in script.text:
            yield script
            return
        value = peek("PYTHONPATH")  # it must see its own, and not the one for children
        os.unsetenv("PYTHONPATH") if value is None else os.putenv("PYTHONPATH", value)
        try:
            yield script
        finally:
            lookups.tell_children()

    def _is_called_by_the_project(self) -> bool:
        frame = self._lookups.askers.caller()
        while frame and frame.f_globals.get("__name__") == "subprocess":
            frame = frame.f_back
        return self._lookups.askers.is_own(frame)

    def _bang(self, real: Any, command: str) -> int:
        with self._running(command):
            self._ended(status := real(command))
        return status

    def _capture(self, real: Any, command: Any, read: Any, *rest: Any) -> Any:
        """Watch a command whose output is captured, as in `files = !ls`."""

        def read_and_note(process: Any) -> Any:
            output = read(process)
            self._ended(process.returncode)
            return output

        with self._running(command):
            return real(command, read_and_note, *rest)

    def _system(self, real: Any, command: Any) -> int:
        if not self._is_called_by_the_project():
            return real(command)
        with self._running(command):
            status = real(command)
        code = os.waitstatus_to_exitcode(status) if status > 0 else status
        self._ended(128 - code if code < 0 else code)
        return status

    def _popen(self, real: Any, process: Any, /, *arguments: Any, **options: Any) -> None:
        env, text = options.get("env"), ""
        command = arguments[0] if arguments else options.get("args")
        if self._is_called_by_the_project():
            text = command if options.get("shell") else _text_for_a_shell(command)
        if env is not None and "PYTHONPATH" not in str(text) and all(type(n) is str for n in env):
            whole = dict(env)
            search_path = whole.get("PYTHONPATH")
            if "PATH" in whole and isinstance(search_path, (str, type(None))):
                options["env"] = {**whole, **self._lookups.notes.for_children(search_path)}
        with self._running(text if env is None else ""):
            real(process, *arguments, **options)

    def _watch_scripts(self, module: Any) -> None:
        wrap(module.ScriptMagics, "shebang", self._script)
        table = self._shell.magics_manager.magics["cell"]
        if type(loaded := table.get("script")) is MethodType:
            table["script"] = loaded.__self__.shebang  # pyright: ignore[reportAttributeAccessIssue]

    def _script(self, real: Any, magics: Any, line: str, cell: str) -> Any:
        program, *options = line.split() or [""]
        if os.path.basename(program) not in _SHELLS:
            return real(magics, line, cell)
        with self._running(cell) as script:
            if not self.on_failure or {"--bg", "--no-raise-error"}.intersection(options):
                return real(magics, line, cell)
            with (
                tempfile.TemporaryDirectory() as folder,
                _checking(program, script, folder) as text,
            ):
                try:
                    real(magics, line, text)
                except subprocess.CalledProcessError as error:
                    error.cmd = cell.encode() if type(error.cmd) is bytes else cell
                    error.args = error.returncode, error.cmd
                    raise
                with contextlib.suppress(OSError, ValueError), open(f"{folder}/log") as log:
                    for number, status in map(str.split, log):
                        self._ended(int(status), int(number))
        return None


def _text_for_a_shell(command: Any) -> str:
    """The script that this list of arguments gives to a shell, or "" if it starts no shell."""
    words = [*map(str, command)] if isinstance(command, (list, tuple)) else []
    if len(words) < 2 or os.path.basename(words[0]) not in _SHELLS:
        return ""
    return words[2] if words[1] == "-c" and words[2:] else shlex.join(["sh", words[1]])


@contextlib.contextmanager
def _checking(program: str, script: shell_text.Script, folder: str) -> Iterator[str]:
    """The text to run, so that each failed command's line and status go in the folder's log."""
    log = f"{folder}/log"
    if program.endswith("bash") and "BASH_ENV" not in os.environ:
        with open(f"{folder}/trap", "w") as file:
            file.write(_TRAP.format(log=shlex.quote(log)))
        os.putenv("BASH_ENV", file.name)
        try:
            yield script.text
        finally:
            os.unsetenv("BASH_ENV")
        return
    text = shell_text.with_checks(script, log)
    parsed = subprocess.run([program, "-n"], input=os.fsencode(text), capture_output=True)
    yield script.text if parsed.returncode else text  # which then tells of its own syntax error
