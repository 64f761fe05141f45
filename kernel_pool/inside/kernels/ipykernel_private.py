"""Every use of a private member of ipykernel or IPython is in this module.

ipykernel's classes expect ZeroMQ sockets and several threads. What follows lets them run with
neither. To support another version, widen `_TESTED` and run the differential test on it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ipykernel._version import __version__, version_info
from ipykernel.iostream import OutStream

from . import UntestedVersion
from .connection import is_terse
from .streams import LinkSession, LinkStream, Parent, parent_of

_TESTED = ((6, 29), (7, 4))
_VERSION: Any = version_info[:2]

# Version 7.4 answers widget messages while a cell is awaiting; earlier ones make them wait.
CONCURRENT_COMMS = _VERSION >= (7, 4)


def require_tested_version() -> None:
    if not _TESTED[0] <= _VERSION <= _TESTED[1]:
        raise UntestedVersion(__version__)


def import_without_debugger() -> None:
    """Import ipykernel without debugpy, which needs threads and sockets, and is slow to import."""
    modules: Any = sys.modules
    modules["debugpy"] = None
    try:
        import ipykernel.debugger  # noqa: F401
    finally:
        del modules["debugpy"]


class Stream(LinkStream, OutStream):  # pyright: ignore[reportIncompatibleVariableOverride, reportIncompatibleMethodOverride]
    """Libraries recognise a notebook by this base class, though none of its code runs."""

    def __init__(self, session: LinkSession, name: str) -> None:
        LinkStream.__init__(self, session, name)
        # Version 6 fills these in to keep a thread's output under the cell that started it.
        self._thread_to_parent: dict[Any, Any] = {}
        self._thread_to_parent_header: dict[Any, Any] = {}

    def thread_parent(self) -> Parent:
        thread = threading.get_ident()
        for _ in range(len(self._thread_to_parent)):
            thread = self._thread_to_parent.get(thread, thread)
        header = self._thread_to_parent_header.get(thread)
        return parent_of(header) if header else super().thread_parent()


def adapt(
    kernel: Any, ask: Callable[[str, Any, bool], str], abort_queued: Callable[[], None]
) -> None:
    """Route a kernel's prompts and aborts to its driver."""
    kernel._execute_sleep = 0  # it lets ZeroMQ's output overtake the reply
    kernel._abort_queues = lambda *_: abort_queued()
    kernel._input_request = lambda prompt, ident, parent, password=False: ask(
        prompt, parent, password
    )
    echo = kernel._publish_execute_input
    kernel._publish_execute_input = lambda code, parent, count: (
        is_terse(parent) or echo(code, parent, count)
    )
    if _VERSION >= (7, 0):
        # An awaiting cell can be interrupted only on the thread that this names.
        kernel.shell_channel_thread = SimpleNamespace(parent_thread=threading.main_thread())


def self_pipe(loop: Any) -> tuple[int, int]:
    """The sockets by which other threads wake an asyncio loop."""
    return loop._ssock.fileno(), loop._csock.fileno()


def has_work(loop: Any) -> bool:
    """Whether an asyncio loop has a timer or a callback waiting."""
    return any(not each.cancelled() for each in (*loop._scheduled, *loop._ready))


def raise_in(task: Any, error: Exception) -> None:
    """Raise an error where a task, or the task that it awaits, is waiting."""
    while hasattr(task, "_fut_waiter"):
        task = task._fut_waiter
    if task and not task.done():
        task.set_exception(error)


def forget_background_scripts(shell: Any) -> None:
    """In a copy, the processes of `%%bash --bg` are the original's to end."""
    if magics := dict.get(shell.magics_manager.registry, "ScriptMagics"):  # that loads nothing
        magics.bg_processes = []


def forget_printed_text(shell: Any) -> None:
    """Stop IPython 9 from keeping all that is printed, without bound, for `%notebook`."""

    @contextlib.contextmanager
    def no_copy(channel: str) -> Iterator[None]:
        yield

    if hasattr(shell, "_tee"):
        shell._tee = no_copy


def remember_signatures() -> None:
    """Cache ipykernel's inspection of `run_cell`, which is a fifteenth of a small cell's time."""
    import ipykernel.ipkernel

    module: Any = ipykernel.ipkernel
    if accepts := getattr(module, "_accepts_parameters", None):
        known = functools.lru_cache(maxsize=8)(accepts)
        module._accepts_parameters = lambda method, names: (
            known(method, tuple(names)) if inspect.ismethod(method) else accepts(method, names)
        )


def call_before_code(shell: Any, callback: Callable[[], None]) -> None:
    """Call `callback` after IPython's own callbacks, with no frame of ours in tracebacks."""
    run = shell.run_ast_nodes

    def run_ast_nodes(*arguments: Any, **options: Any) -> Any:
        callback()
        return run(*arguments, **options)

    shell.run_ast_nodes = run_ast_nodes


def complete(kernel: Any, code: str) -> None:
    """Complete code with no event loop, which the public method needs in some versions."""
    kernel._experimental_do_complete(code, len(code))


def skip_plain_cells(shell: Any) -> None:
    """Skip IPython's search for magics, which tokenizes twice, in cells that plainly have none."""
    manager = shell.input_transformer_manager
    transform, standard = manager.do_token_transforms, [*manager.token_transformers]
    special = re.compile(r"[%!?\0]|^[^\w\n]")  # an indent too, which the tokenizer may refuse

    def do_token_transforms(lines: list[str]) -> list[str]:
        is_plain = manager.token_transformers == standard and not any(map(special.search, lines))
        return lines if is_plain else transform(lines)

    manager.do_token_transforms = do_token_transforms
    # It also compiles each twice to find an `await`, and tokenizes it again to find a semicolon.
    should_run_async, is_quiet = shell.should_run_async, shell.displayhook.quiet
    may_be_last = re.compile(r";[\s\\]*(#|$)")

    def may_await(raw_cell: str, **options: Any) -> bool:
        code = options.get("transformed_cell") or "await"
        return ("await" in code or "async" in code) and should_run_async(raw_cell, **options)

    def quiet() -> bool:
        code = "".join(shell.history_manager.input_hist_parsed[-1:])
        return bool(may_be_last.search(code)) and is_quiet()

    shell.should_run_async, shell.displayhook.quiet = may_await, quiet


def skip_rich_forms_of_scalars(shell: Any) -> None:
    """Skip the dozen rich formatters that IPython asks in vain about each number."""
    whole = shell.display_formatter
    format_, standard = whole.format, dict(whole.formatters)
    others = [each for mime, each in standard.items() if mime != "text/plain"]
    others += [whole.ipython_display_formatter, whole.mimebundle_formatter]
    scalars = {int, float, bool, str}
    kinds = {*scalars, object}

    def is_silent(formatter: Any) -> bool:
        known = formatter._trait_values
        return not (
            known.get("singleton_printers")
            or not kinds.isdisjoint(known.get("type_printers", ()))
            or any(module == "builtins" for module, _ in known.get("deferred_printers", ()))
        )

    def format(value: Any, include: Any = None, exclude: Any = None) -> Any:
        is_plain = type(value) in scalars and not (include or exclude)
        is_plain = is_plain and whole.formatters == standard and all(map(is_silent, others))
        if is_plain and isinstance(text := standard["text/plain"](value), str):
            return {"text/plain": text}, {}
        return format_(value, include, exclude)

    whole.format = format


def move_shell(shell: Any, old_home: str) -> None:
    """Point a forked shell at its own working folder and home."""
    shell.starting_dir = os.getcwd()
    history = shell.history_manager.dir_hist
    history[:] = [type(history[0])(os.getcwd())]
    home = os.environ["HOME"]
    if home != old_home:
        shell.home_dir = home
        if jedi := sys.modules.get("jedi"):
            jedi.settings.cache_directory = jedi.settings.cache_directory.replace(old_home, home, 1)
        shell.ipython_dir = shell.ipython_dir.replace(old_home, home, 1)
        location = shell.profile_dir.location.replace(old_home, home, 1)
        shell.profile_dir = type(shell.profile_dir)(location=location)
        if getattr(shell, "_db", True) is not None:
            shell.db = type(shell.db)(os.path.join(location, "db"))
