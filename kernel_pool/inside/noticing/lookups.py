"""Notes the variables, paths, programs and hosts that the project's Python code does not find.

A library's lookup counts only if the project's code passed it that very name, path or address.
"""

from __future__ import annotations

import _thread
import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .notes import PLAN, Notes, without_ours
from .wrapping import when_imported, wrap

_OURS = os.path.dirname(os.path.dirname(__file__)) + "/"
_STANDARD = os.path.dirname(os.__file__) + "/"
# These do just what their caller asks, with names that they derive from its arguments.
_ON_BEHALF = {"os", "posixpath", "genericpath", "pathlib", "glob", "shutil", "configparser"}
_ON_BEHALF |= {"collections", "_collections_abc", "string"}
# To these it is all the same whether a path is there.
_INDIFFERENT = {"makedirs", "mkdir", "realpath", "_joinrealpath", "resolve", "rmtree", "which"}
_INDIFFERENT |= {"_rmtree_safe_fd_step", "expanduser", "get_terminal_size"}

current: Lookups | None = None


class Lookups:
    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self._missed: dict[str, str | None] = {}  # variables, each with its last `_asker`
        self._defaults: set[str] = set()  # those that a library has set, for lack of a value
        self._noting: set[int] = set()  # the threads whose lookups are our own, for now
        self._watch_variables()
        self._watch_paths()
        when_imported("socket", self._watch_hosts)
        when_imported("shutil", self._watch_programs)

    def is_own(self, frame: FrameType) -> bool:
        """Whether it runs a cell or a module of the project."""
        names = frame.f_globals
        is_main = names.get("__name__") == "__main__"
        if not isinstance(file := names.get("__file__"), str):
            return is_main
        is_installed = "-packages/" in file or file.startswith((_STANDARD, _OURS))
        is_near = is_main or file[:1] != "/" or file.startswith(self.notes.project)
        return is_near and not is_installed

    def caller(self) -> FrameType | None:
        """The nearest frame that is neither ours nor one that acts on behalf of its caller."""
        for frame in _frames():
            if frame.f_code.co_name in _INDIFFERENT and not self.is_own(frame):
                return None
            module = str(frame.f_globals.get("__name__")).partition(".")[0]
            is_ours = frame.f_code.co_filename.startswith(_OURS)
            if not is_ours and (module not in _ON_BEHALF or self.is_own(frame)):
                return frame
        return None

    def tell_children(self) -> None:
        """`os.environ` does not show these."""
        for name, value in self.notes.for_children(self.search_path()).items():
            os.putenv(name, value)

    def search_path(self) -> str | None:
        return self.peek("PYTHONPATH")

    def peek(self, name: str) -> str | None:
        """A variable's value, with no note."""
        value = os.environ._data.get(os.fsencode(name))  # pyright: ignore[reportAttributeAccessIssue]
        return None if value is None else os.fsdecode(value)

    def lacks(self, name: str) -> bool:
        """Whether the value of a variable, if it has one, is only a library's default."""
        return name in self._defaults or self.peek(name) is None

    def _asker(self, is_it: Callable[[Any], bool]) -> str | None:
        """`project`, or `library` if the project's code passed it an argument that `is_it`."""
        frame, called = self.caller(), None
        while frame and not self.is_own(frame):
            frame, called = frame.f_back, frame
        if frame and called:
            return "library" if any(map(is_it, _arguments(called))) else None
        return frame and "project"

    def _watch_variables(self) -> None:
        def read(name: Any) -> None:
            if type(name) is str and name.isascii() and self.lacks(name):
                self._missed[name] = self._asker(lambda each: type(each) is str and each == name)
                if self._missed[name]:
                    self.notes.add("variable", name)

        def get(real: Any, environ: Any, name: Any) -> Any:
            read(name)
            return real(environ, name)

        def put(real: Any, environ: Any, name: Any, value: Any) -> None:
            real(environ, name, value)
            frame = self.caller()
            is_own = frame is not None and self.is_own(frame)
            asker = self._missed.pop(name, "project")
            if asker is None and not is_own:
                self._defaults.add(name)  # as `load_dotenv` sets only what is missing
            else:
                self._defaults.discard(name)
            if (
                asker == "library" and not is_own
            ):  # as `monkeypatch` only looks for what to put back
                self.notes.add("overridden", name)
            if name == "PYTHONPATH":
                self.tell_children()

        class Copy(dict):
            def __missing__(self, name: Any) -> Any:
                read(name)
                raise KeyError(name)

            def get(self, name: Any, default: Any = None) -> Any:
                return self[name] if dict.__contains__(self, name) else read(name) or default

            def __reduce__(self) -> Any:
                return dict, (dict(self),)

        Copy.__name__ = Copy.__qualname__ = "dict"
        kind = type(os.environ)
        wrap(kind, "__getitem__", get)
        wrap(kind, "__setitem__", put)
        wrap(kind, "copy", lambda real, environ: Copy(real(environ)))

    def _watch_paths(self) -> None:
        def look(real: Any, /, *arguments: Any, **options: Any) -> Any:
            try:
                return real(*arguments, **options)
            except OSError as error:
                if options.get("dir_fd") is None:
                    mode = arguments[1] if arguments[1:] else options.get("mode", "")
                    self._note("write" if {*"wax+"} & {*str(mode)} else "read", error.filename)
                raise

        def list_(real: Any, /, *arguments: Any, **options: Any) -> Any:
            found = look(real, *arguments, **options)
            self._note("list", arguments[0] if arguments else options.get("path") or ".")
            return found

        def access(real: Any, /, *arguments: Any, **options: Any) -> bool:
            if not (found := real(*arguments, **options)) and arguments[1:] in ((0,), (os.R_OK,)):
                self._note("read", arguments[0])
            return found

        for name, around in (("stat", look), ("lstat", look), ("access", access)):
            _wrap_in_os(name, around)
        _wrap_in_os("listdir", list_)
        scandir = _wrap_in_os("scandir", list_)
        globber: Any = getattr(sys.modules.get("glob"), "_StringGlobber", None)
        if globber and globber.scandir is scandir.__wrapped__:  # pathlib's, in Python 3.13
            globber.scandir = scandir
        builtins.open = wrap(io, "open", look)
        if shell := sys.modules.get("IPython.core.interactiveshell"):  # which a cell's `open` calls
            shell.io_open = builtins.open  # pyright: ignore[reportAttributeAccessIssue]

    def _watch_programs(self, shutil: Any) -> None:
        def search(real: Any, cmd: Any, *rest: Any, **more: Any) -> Any:
            found = real(cmd, *rest, **more)
            if found is None and not (rest or more) and self._asker(lambda _: False):
                self.notes.add("program", str(cmd))
            return found

        wrap(shutil, "which", search)

    def _watch_hosts(self, socket: Any) -> None:
        def find(real: Any, host: Any = None, port: Any = None, *rest: Any, **more: Any) -> Any:
            try:
                return real(host, port, *rest, **more)
            except OSError:
                if type(host) is str and self._asker(
                    lambda e: type(e) is str and host in e.lower()
                ):
                    self.notes.add("host", host, str(port or ""))
                raise

        wrap(socket, "getaddrinfo", find)

    def _note(self, kind: str, named: Any) -> None:
        thread = _thread.get_ident()
        if thread in self._noting or not isinstance(named, (str, bytes, os.PathLike)):
            return
        path = os.fsdecode(named)

        def is_it(each: Any) -> bool:
            is_path = type(each) is str or type(each).__module__.startswith("pathlib")
            return is_path and str(each) == path

        self._noting.add(thread)
        try:
            if (real := self.notes.outside(path)) and self._asker(is_it):
                if kind == "list":
                    self.notes.add_listing(real, _pattern())
                else:
                    self.notes.add(kind, real)
        finally:
            self._noting.discard(thread)


def watch(plan: str) -> Lookups:
    """A second call, as in a fork, only changes where the notes go."""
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


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _arguments(frame: FrameType) -> Iterator[Any]:
    code, values = frame.f_code, frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount + bin(code.co_flags & 12).count("1")
    for value in map(values.get, code.co_varnames[:count]):
        yield value
        if type(value) in (tuple, list, dict) and len(value) < 100:  # pyright: ignore[reportArgumentType]
            yield from value.values() if type(value) is dict else value  # pyright: ignore[reportOptionalIterable]


def _pattern() -> str:
    """What `glob` is about to match the folder's names against."""
    found = (each.f_locals.get("pattern") for each in _frames() if each.f_code.co_name == "_glob1")
    return next((pattern for pattern in found if type(pattern) is str), "")
