"""Notes the variables, paths, programs and hosts that the project's Python code does not find.

A library's lookup counts only if the project's code passed it that very name, path or address.
"""

from __future__ import annotations

import _thread
import builtins
import os
import sys
from typing import Any

from .askers import Askers, frames
from .notes import PLAN, Notes, without_ours
from .variables import Variables, peek
from .wrapping import when_imported, wrap

_SAVERS = ("to_", "save", "write", "dump")

current: Lookups | None = None


class Lookups:
    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.askers = Askers(notes.project)
        self.variables = Variables(
            self.askers, lambda *words: self.notes.add(*words), self.tell_children
        )
        self._noting: set[int] = set()  # the threads whose lookups are our own, for now
        self._watch_paths()
        when_imported("socket", self._watch_hosts)
        when_imported("shutil", self._watch_programs)
        when_imported("tempfile", self._watch_temporary_files)
        for package in ("joblib.externals.loky", "loky"):
            when_imported(f"{package}.backend.fork_exec", self._watch_workers)

    def tell_children(self) -> None:
        """Set the variables that make children take notes, unseen by `os.environ`."""
        for name, value in self.notes.for_children(peek("PYTHONPATH")).items():
            os.putenv(name, value)

    def _watch_temporary_files(self, tempfile: Any) -> None:
        """Note temporary files with unusual names. The supervisor knows the usual ones."""

        def make(real: Any, /, *arguments: Any, **options: Any) -> Any:
            made = real(*arguments, **options)
            name = os.path.basename(os.fsdecode(made[1] if type(made) is tuple else made))
            if not name.startswith("tmp"):
                self.notes.add("temporary", name)
            return made

        wrap(tempfile, "_mkstemp_inner", make)
        wrap(tempfile, "mkdtemp", make)

    def _watch_workers(self, module: Any) -> None:
        """Pass our variables to joblib's workers, which get only those of `os.environ`."""

        def start(real: Any, command: Any, fds: Any, env: Any = None) -> Any:
            return real(
                command, fds, {**self.notes.for_children(peek("PYTHONPATH")), **(env or {})}
            )

        wrap(module, "fork_exec", start)

    def _watch_paths(self) -> None:
        def look(real: Any, /, *arguments: Any, **options: Any) -> Any:
            try:
                return real(*arguments, **options)
            except OSError as error:
                if options.get("dir_fd") is None:
                    mode = arguments[1] if arguments[1:] else options.get("mode", "")
                    self._note("write" if {*"wax+"} & {*str(mode)} else "read", error.filename)
                raise

        def open_(real: Any, /, *arguments: Any, **options: Any) -> Any:
            opened = look(real, *arguments, **options)
            mode = arguments[1] if arguments[1:] else options.get("mode", "")
            if "+" in mode and "a" in mode and arguments:  # it will read what was there
                self._note("append", arguments[0])
            return opened

        def list_(real: Any, /, *arguments: Any, **options: Any) -> Any:
            found = look(real, *arguments, **options)
            self._note("list", arguments[0] if arguments else options.get("path") or ".")
            return found

        def access(real: Any, /, *arguments: Any, **options: Any) -> bool:
            if not (found := real(*arguments, **options)) and arguments[1:] in ((0,), (os.R_OK,)):
                self._note("read", arguments[0])
            return found

        watched = {
            "stat": look,
            "lstat": look,
            "access": access,
            "listdir": list_,
            "scandir": list_,
        }
        made = {name: _wrap_in_os(name, around) for name, around in watched.items()}
        # `io.open` stays, or a function that holds the real one could not be pickled.
        opener = wrap(builtins, "open", open_)
        if shell := sys.modules.get("IPython.core.interactiveshell"):  # which a cell's `open` calls
            shell.io_open = opener  # pyright: ignore[reportAttributeAccessIssue]
        when_imported("pathlib", lambda module: wrap(module.Path, "open", open_))
        # Some versions of pathlib have taken hold of the real functions.
        for module, holder in (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber")):
            kind = getattr(sys.modules.get(module), holder, None)
            for name, function in made.items():
                if getattr(kind, name, None) is function.__wrapped__:
                    setattr(kind, name, function)

    def _watch_programs(self, shutil: Any) -> None:
        def search(real: Any, cmd: Any, *rest: Any, **more: Any) -> Any:
            found = real(cmd, *rest, **more)
            if found is None and not (rest or more) and self.askers.project_asks(lambda _: False):
                self.notes.add("program", str(cmd))
            return found

        wrap(shutil, "which", search)

    def _watch_hosts(self, socket: Any) -> None:
        def find(real: Any, host: Any = None, port: Any = None, *rest: Any, **more: Any) -> Any:
            try:
                return real(host, port, *rest, **more)
            except OSError:
                asks = self.askers.project_asks
                if type(host) is str and asks(lambda each: type(each) is str and host in each):
                    self.notes.add("host", host, str(port or ""))
                raise

        wrap(socket, "getaddrinfo", find)

    def _note(self, kind: str, named: Any) -> None:
        thread = _thread.get_ident()
        if thread in self._noting or not isinstance(named, (str, bytes, os.PathLike)):
            return
        path, below = os.fsdecode(named), []

        def is_it(each: Any) -> bool:
            """Whether an argument names the path, or something missing below it."""
            if type(each) is not str and not type(each).__module__.startswith("pathlib"):
                return False
            passed = os.path.expanduser(str(each)[:4096].partition("\0")[0])
            if kind == "read" and passed.startswith(f"{path}/"):
                below.append(passed[len(path) :])
            return passed == path or bool(below)

        self._noting.add(thread)
        try:
            if self.askers.project_asks(is_it) and (real := self.notes.outside(path)):
                if kind == "list":
                    self.notes.add_listing(real, _pattern())
                elif below and any(e.f_code.co_name.startswith(_SAVERS) for e in frames()):
                    self.notes.add("write", real + below[0])  # as pandas first checks the folder
                else:
                    self.notes.add(kind, real)
        finally:
            self._noting.discard(thread)


def watch(plan: str) -> Lookups:
    """Start noting lookups. A second call, as in a fork, only changes where the notes go."""
    global current
    current = current or Lookups(Notes(plan))
    current.notes = Notes(plan)
    current.tell_children()
    return current


def watch_in_child() -> None:
    plan, search_path = os.environ.pop(PLAN), without_ours(os.environ.pop("PYTHONPATH"))
    if search_path is not None:
        os.environ["PYTHONPATH"] = search_path
    watch(plan)


def _wrap_in_os(name: str, around: Any) -> Any:
    made = wrap(os, name, around)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if made.__wrapped__ in able:
            able.add(made)
    if made.__wrapped__ in os.supports_effective_ids:
        os.supports_effective_ids.add(made)
    return made


def _pattern() -> str:
    """What `glob` is about to match the folder's names against."""
    found = (each.f_locals.get("pattern") for each in frames() if each.f_code.co_name == "_glob1")
    return next((pattern for pattern in found if type(pattern) is str), "")
