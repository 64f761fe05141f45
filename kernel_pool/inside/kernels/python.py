"""The Python kernel: ipykernel's `IPythonKernel`, set up as its application would set it up."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from IPython.core.application import BaseIPythonApplication

from ..branching import libraries
from ..linux import libc
from ..noticing import in_ipython, incidents  # noqa: F401  (or each notebook would import them)
from ..protocol import Key, Paused, Setup
from . import ipykernel_private as private
from . import own_magics, pip_magic, seeds, shell_escape, values
from .connection import Message
from .driver import Driver
from .language import request_metadata

_C_STDOUT = ctypes.c_void_p.in_dll(libc, "stdout")


class PythonKernel(IPythonKernel):
    """Adds the value, the failing line and the exit code to a reply's metadata."""

    shell: Any
    outcome: Any = None
    has_background_work: Callable[[], bool]

    async def do_execute(self, *arguments: Any, **options: Any) -> Any:
        self.outcome = None
        if path := request_metadata(self).get(Key.VALUE_FILE):
            from ..exchange import in_python

            options["code"] = in_python.code_for(path)
        with contextlib.suppress(OSError, ValueError):
            if stdin := sys.__stdin__:  # drop what the last cell read ahead
                stdin.seek(0, os.SEEK_END)
                stdin.seek(0)
        try:
            return await super().do_execute(*arguments, **options)
        finally:
            # What is left in these buffers would otherwise turn up under a later cell.
            libc.fflush(_C_STDOUT)
            for stream in (sys.__stdout__, sys.__stderr__):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()  # pyright: ignore[reportOptionalMemberAccess]

    def watch_seeds(self) -> None:
        """Note which generators are seeded, so that a sweep's forks can call `unseeded.renew`."""
        self.unseeded = seeds.Unseeded()

    def note_outcome(self, outcome: Any) -> None:
        self.outcome = outcome

    def finish_metadata(self, parent: Message, metadata: Message, reply_content: Message) -> Any:
        outcome, self.outcome = self.outcome, None
        if outcome is not None:
            error = outcome.error_before_exec or outcome.error_in_exec
            facts = metadata[Key.FACTS] = {"value": values.plain(outcome.result)}
            if error is not None:
                facts["line"] = self._line(error, outcome)
            if isinstance(error, SystemExit):
                facts["exit_code"] = values.exit_code(error.code)
        if Key.BACKGROUND in parent["metadata"]:
            metadata.setdefault(Key.FACTS, {})["background"] = self.has_background_work()
        return super().finish_metadata(parent, metadata, reply_content)

    def _line(self, error: BaseException, outcome: Any) -> int | None:
        """The deepest line of this cell on the way to the error."""
        code = outcome.info.raw_cell
        if error is outcome.error_before_exec:
            line = getattr(error, "lineno", None)
        else:
            cell = self.shell.compile.get_code_name(code, code, 0)
            walk = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in walk if frame.f_code.co_filename == cell]
            line = lines[-1] if lines else None
        # IPython drops leading blank lines before it compiles.
        blank = code[: len(code) - len(code.lstrip())].count("\n")
        return line + blank if isinstance(line, int) else None


class PythonDriver(Driver):
    sure_to_start = calls_before_code = True

    def __init__(self) -> None:
        sys.argv = ["ipykernel_launcher"]
        # The application is never started. Libraries look for it, and it reads the settings.
        app: Any = IPKernelApp.instance()
        BaseIPythonApplication.initialize(app, ["--HistoryManager.hist_file=:memory:"])
        app.config.IPKernelApp.connection_file = ""  # tqdm and others look for this section
        app.init_pdb()
        super().__init__(PythonKernel, parent=app, profile_dir=app.profile_dir, user_ns=None)
        app.kernel = self.kernel
        app.session = self.kernel.session
        app.patch_io()
        app.init_path()
        app.init_shell()
        app.init_gui_pylab()
        app.init_extensions()
        app.init_code()
        shell = self.kernel.shell
        shell.events.register("post_run_cell", self.kernel.note_outcome)
        private.forget_printed_text(shell)
        private.remember_signatures()
        private.skip_plain_cells(shell)
        private.skip_rich_forms_of_scalars(shell)
        private.call_before_code(shell, self.before_code)
        shell_escape.install_if_needed()
        pip_magic.register(shell)
        own_magics.register(shell)
        self.kernel.has_background_work = self.has_background_work
        self._home = os.environ["HOME"]
        # What the first cell would import or compile, each fork gets for nothing.
        for turn in range(16):
            shell.run_cell("pass" if turn % 2 else "if 1:\n pass", silent=True)
            shell.display_formatter.format([1, "a"])
            shell.display_formatter.format(turn)
            self.kernel.session.msg("status", {})

    def _handle(self, message: Message) -> Any:
        if names := message["metadata"].get(Key.MAGICS):
            own_magics.add_those_of_packages(self.kernel.shell, names)
        return super()._handle(message)

    def preload(self, module: str) -> None:
        with self.kernel.shell.builtin_trap:  # pandas picks its defaults by `get_ipython()`
            super().preload(module)

    def rehearse_failure(self) -> None:
        shell = self.kernel.shell
        try:
            exec(compile(code := "int('x')", shell.compile.cache(code), "exec"), {})
        except ValueError:
            with contextlib.suppress(Exception):
                shell.InteractiveTB.structured_traceback(*sys.exc_info())
        shell.InteractiveTB.tb = None

    def rehearse_completion(self) -> None:
        for code in ("''.upp", "pri"):
            with contextlib.suppress(Exception):
                private.complete(self.kernel, code)

    def after_fork(self) -> None:
        _renew_process_state()
        pip_magic.activate()
        private.move_shell(self.kernel.shell, self._home)
        self._home = os.environ["HOME"]

    def before_exit(self) -> None:
        alone = not self._connection.leaves_others
        if alone:
            with contextlib.suppress(Exception):  # a worker waits for a process that is lost
                incidents.finish_pools()
            atexit._run_exitfuncs()  # pyright: ignore[reportAttributeAccessIssue]
        libraries.flush_files()
        if alone:
            gc.collect()
        libc.fflush(None)

    def pause(self) -> Paused:
        libc.fflush(None)
        return libraries.before_fork()

    def revive(self, setup: Setup) -> None:
        libraries.in_copy()
        private.forget_background_scripts(self.kernel.shell)
        if setup.moves:
            private.move_shell(self.kernel.shell, self._home)
            self._home = os.environ["HOME"]
        if setup.options.reseed:
            seeds.renew_all()


def build(plan: dict[str, Any]) -> PythonDriver:
    private.require_tested_version()
    private.import_without_debugger()
    return PythonDriver()


def _renew_process_state() -> None:
    """Give a fork of the template the state of its own that a new process would have."""
    # The standard library reseeds `random` and its temporary names by itself.
    tempfile.tempdir = None
    sys.path_importer_cache.pop(os.getcwd(), None)
    seeds.renew_libraries()
    if symbols := sys.modules.get("sympy.core.symbol"):  # or two sessions' dummies would be equal
        symbols.Dummy._base_dummy_index = 10**6 + int.from_bytes(os.urandom(4), "big") % (8 * 10**6)
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)
