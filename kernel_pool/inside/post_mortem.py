"""Reads the variables of a failure's frames, and debugs it. The host loads this into a kernel."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import linecache
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Iterator
from typing import Any

# The host shows much less of a value, and needs the rest to recognise a secret where it cuts.
TEXT = 2000
_EXCEPTIONS, _OWN_FRAMES, _OUTERMOST, _REPEATS, _LIBRARY_FRAMES = 4, 10, 3, 2, 2
_VARIABLES, _LIBRARY_VARIABLES = 20, 8
_SECONDS_EACH, _SECONDS_IN_ALL = 2, 10
_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    dict: ("{", "}"),
    set: ("{", "}"),
    frozenset: ("frozenset({", "})"),
    collections.deque: ("deque([", "])"),
    collections.defaultdict: ("defaultdict({", "})"),
    collections.OrderedDict: ("OrderedDict({", "})"),
    collections.Counter: ("Counter({", "})"),
}
_TEXTS, _SCALARS = (str, bytes, bytearray), (int, float, complex, bool, range, type(None))
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_HAVE_SHAPES = ("numpy", "pandas", "polars", "pyarrow", "scipy", "torch", "xarray")

Entry = tuple[types.FrameType, int]

_earlier: list[object] = []  # the last exception that was shown before the latest cell
_in_threads: list[BaseException] = []
_failure: list[Failure] = []
_streams = sys.stdout, sys.stderr  # a cell may fail before it has put them back


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


def watch() -> None:
    """Before the first cell: keep what `find` needs to tell which exception failed the notebook."""
    hook = threading.excepthook

    def before_cell(*_: Any) -> None:
        _earlier[:] = [getattr(sys, "last_value", None)]

    def excepthook(about: Any) -> None:
        if len(_in_threads) < 50 and not isinstance(about.exc_value, SystemExit):
            _in_threads.append(about.exc_value)
        hook(about)

    before_cell()
    _shell().events.register("pre_run_cell", before_cell)
    threading.excepthook = excepthook


def find(project: str | None, cells: list[list[int]], elsewhere: str) -> bool:
    """Choose the exception for `frames` and `debug`. Returns False in a kernel that is new.

    `cells` has the number of each cell that ran, and how many of its first lines IPython drops.
    `elsewhere` is the report's traceback, if it was a thread or a task that failed.
    """
    if not _earlier:
        return False
    error = _in_background(elsewhere) if elsewhere else getattr(sys, "last_value", None)
    _failure[:] = [Failure(None if error is _earlier[0] else error, project, cells)]
    return True


def _in_background(report: str) -> BaseException | None:
    """A pool or a task keeps its exception, but nothing lists them."""
    kept = (each for each in gc.get_objects() if issubclass(type(each), BaseException))
    named = [e for e in (*_in_threads, *kept) if f"\n{type(e).__name__}: " in report]
    for error in named:
        with contextlib.suppress(Exception):
            if error.__traceback__ and report.endswith(f": {str(error)[:2000]}"):
                return error
    return named[0] if named and "***" in report else None  # its message has been masked


def frames(careful: bool) -> list[dict[str, Any]]:
    """The frames to show. With `careful`, no `__repr__` of the user's or a library's is called."""
    return _failure[0].describe(Values(0 if careful else _SECONDS_IN_ALL))


def debug() -> None:
    import pdb

    failure = _failure[0]
    sys.stdout, sys.stderr = _streams
    # ipykernel has put its own class there, which quits at Ctrl-C.
    standard: Any = next(each for each in pdb.Pdb.__mro__ if each.__module__ == "pdb")

    class Debugger(standard):
        def get_stack(self, *_: Any) -> tuple[list[Entry], int]:
            stack = failure.stack()
            own = [n for n, (frame, _) in enumerate(stack) if failure.is_own(frame)]
            return stack, own[-1] if own else len(stack) - 1

        def format_stack_entry(self, entry: Entry, lprefix: str = ": ") -> str:
            source = _source(entry)
            return failure.place(entry) + (lprefix + source if source else "")

    debugger = Debugger(nosigint=True, readrc=False)
    debugger.reset()
    with contextlib.suppress(pdb.Restart):
        debugger.interaction(None, failure.top.__traceback__)


class Failure:
    def __init__(self, error: Any, project: str | None, cells: list[list[int]]) -> None:
        self._shell, self._project, self._cells = _shell(), f"{project}/", cells
        self._error = error
        try:
            exec(compile("raise RuntimeError", "<notebook>", "exec"), self._shell.user_ns)
        except Exception as raised:
            self.top = raised
            """Its traceback has a frame with the notebook's variables."""

    def stack(self) -> list[Entry]:
        """The exception's frames, or else one for the notebook itself."""
        return self._entries(self._error) or self._entries(self.top)

    def is_own(self, frame: types.FrameType) -> bool:
        file = frame.f_code.co_filename
        is_near = file.startswith(self._project) and "-packages/" not in file
        is_ours = str(frame.f_globals.get("__name__")).startswith("kernel_pool")
        return frame.f_globals is self._shell.user_ns or (is_near and not is_ours)

    def place(self, entry: Entry) -> str:
        code, line = entry[0].f_code, entry[1] or 0
        if code.co_filename == "<notebook>":
            return "the notebook"
        file = code.co_filename.removeprefix(self._project).rpartition("-packages/")[2]
        label = self._shell.compile.format_code_name(code.co_filename)
        if label and (count := label[1][3:-1]).isdigit() and 0 < int(count) <= len(self._cells):
            number, dropped = self._cells[int(count) - 1]
            file, line = f"cell {number}" if number else "the injected parameters", line + dropped
        return f"{file}, line {line}" + f", in {code.co_name}" * (code.co_name != "<module>")

    def describe(self, values: Values) -> list[dict[str, Any]]:
        """The notebook's and the project's frames, innermost first, and then a few libraries'."""
        own, others = [], []
        for error, relation in self._chain():
            entries = self._entries(error)[::-1]
            mine = _thinned([each for each in entries if self.is_own(each[0])])
            own += [(*each, relation) for each in mine]
            inner = itertools.takewhile(lambda each: not self.is_own(each[0]), entries)
            others += [(each, 0, relation) for each in itertools.islice(inner, _LIBRARY_FRAMES)]
        if not any(entry[0].f_locals is self._shell.user_ns for entry, *_ in own):
            own.append((self._entries(self.top)[0], 0, ""))
        used = [name for entry, *_ in own for name in entry[0].f_code.co_names]
        described, seen = [], set()
        for entry, omitted, relation in own + others:
            names = entry[0].f_locals
            owner = id(names if names is entry[0].f_globals else entry[0])
            if owner in seen:  # in an earlier exception of the chain, or as another cell's globals
                continue
            seen.add(owner)
            listed = self._names(entry[0], used)
            most = _VARIABLES if self.is_own(entry[0]) else _LIBRARY_VARIABLES
            described.append(
                {
                    "place": (self.place(entry) + relation)[:TEXT],
                    "source": _source(entry)[:TEXT],
                    "variables": [values.describe(*pair) for pair in listed[:most]],
                    "more_variables": len(listed[most:]),
                    "more_frames": omitted,
                }
            )
        return described

    def _chain(self) -> Iterator[tuple[BaseException, str]]:
        waiting, seen = [(self._error, "")], set()
        while waiting and len(seen) < _EXCEPTIONS:
            error, relation = waiting.pop(0)
            if isinstance(error, BaseException) and id(error) not in seen:
                seen.add(id(error))
                yield error, relation and f" ({relation} {type(error).__name__})"
                context = None if error.__suppress_context__ else error.__context__
                waiting += [(error.__cause__, "caused by"), (context, "while handling")]
                if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
                    members: Any = getattr(error, "exceptions", ())
                    waiting += [(each, "the group's") for each in members[:_EXCEPTIONS]]

    def _entries(self, error: Any) -> list[Entry]:
        """An exception's frames, without kpool's or those that led up to the user's code."""
        entries = [
            (frame, line)
            for frame, line in traceback.walk_tb(getattr(error, "__traceback__", None))
            if not str(frame.f_globals.get("__name__")).startswith(("kernel_pool", "_kpool"))
        ]
        return [*itertools.dropwhile(lambda each: not self.is_own(each[0]), entries)]

    def _names(self, frame: types.FrameType, used: list[str]) -> list[tuple[str, Any]]:
        """A frame's variables. Of globals, those that the failing code `used` come first, and
        then the newest.
        """
        names = {k: v for k, v in [*frame.f_locals.items()] if type(k) is str}
        if frame.f_locals is not frame.f_globals:
            return [(name, value) for name, value in names.items() if name.isidentifier()]
        hidden = self._shell.user_ns_hidden
        public = (name for name in reversed(names) if not name.startswith("_"))
        return [
            (name, names[name])
            for name in dict.fromkeys([*used, *public])
            if name in names and not issubclass(type(names[name]), _DEFINITIONS)
            if name not in hidden or hidden[name] is not names[name]
        ]


def _source(entry: Entry) -> str:
    return linecache.getline(entry[0].f_code.co_filename, entry[1] or 0).strip()


def _thinned(entries: list[Entry]) -> list[tuple[Entry, int]]:
    """The frames worth showing, each with the number that are left out after it."""
    kept = []
    for _, same in itertools.groupby(range(len(entries)), lambda n: entries[n][0].f_code):
        *calls, first_call = same
        kept += [*calls[:_REPEATS], first_call]
    if len(kept) > _OWN_FRAMES:
        del kept[_OWN_FRAMES - _OUTERMOST : -_OUTERMOST]
    return [(entries[n], after - n - 1) for n, after in zip(kept, [*kept[1:], len(entries)])]


class _TooSlow(BaseException):
    pass


class Values:
    """Spells values. A text is only ever cut at its end, so that the host can find a secret."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._slow: set[type] = set()

    def describe(self, name: str, value: Any) -> tuple[str, str, str]:
        """The name, the start of the value's `repr`, and its type and size."""
        text, kind = "", type(value)
        with contextlib.suppress(RuntimeError):  # a thread is changing it, or it is too deep
            for piece in self._pieces(value, ()):
                if len(text := text + piece) >= TEXT:
                    break
        size = ""
        if kind in _BRACKETS or kind in _TEXTS:
            size = f" of length {len(value):,}"
        elif str(kind.__module__).partition(".")[0] in _HAVE_SHAPES and self._may_call(kind):
            with contextlib.suppress(Exception, _TooSlow), _time_limit():
                size = f" of shape {tuple(map(int, value.shape))}"
        return name[:TEXT], text[:TEXT], f"{kind.__name__}{size}"[:TEXT]

    def _pieces(self, value: Any, within: tuple[int, ...]) -> Iterator[str]:
        kind = type(value)
        if kind in _TEXTS:
            yield repr(value[:TEXT])
        elif kind is int and value.bit_length() > TEXT:
            yield f"<int of {value.bit_length():,} bits>"
        elif kind in _SCALARS:
            with contextlib.suppress(ValueError):  # a range whose ends have too many digits
                yield repr(value)
        elif kind not in _BRACKETS:
            yield self._repr(value)
        elif id(value) in within:
            yield "..."
        elif kind is set and not value:
            yield "set()"
        else:
            yield _BRACKETS[kind][0]
            yield from self._items(value, (*within, id(value)))
            yield "," * (kind is tuple and len(value) == 1) + _BRACKETS[kind][1]

    def _items(self, items: Any, within: tuple[int, ...]) -> Iterator[str]:
        is_mapping = isinstance(items, dict)
        for index, item in enumerate(items.items() if is_mapping else items):
            yield ", " * bool(index)
            if is_mapping:
                key, item = item
                yield from self._pieces(key, within)
                yield ": "
            yield from self._pieces(item, within)

    def _may_call(self, kind: type) -> bool:
        return kind not in self._slow and time.monotonic() < self._deadline

    def _repr(self, value: Any) -> str:
        kind = type(value)
        if not self._may_call(kind):
            return f"<{kind.__name__}>"
        try:
            with _time_limit():
                return str.__str__(repr(value))[:TEXT]
        except _TooSlow:
            self._slow.add(kind)
            return f"<{kind.__name__}, whose repr takes too long>"
        except (Exception, SystemExit) as error:
            return f"<{kind.__name__}, whose repr raised {type(error).__name__}>"


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise _TooSlow

    before = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, _SECONDS_EACH)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before or signal.SIG_DFL)
