"""Values in an IPython kernel, ours or the unmodified one."""

from __future__ import annotations

import builtins
import functools
import hashlib
import inspect
import io
import marshal
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

from .. import protocol
from . import Unfit, tables, value_file
from .store import Missing, Store
from .value_file import ValueFile


def code_for(path: str) -> str:
    """A cell that answers the value file at `path`, and defines no name."""
    store = f"__import__('importlib').import_module({__name__!r}).STORE"
    waits = isinstance(value_file.order_in(path), protocol.AwaitResult)
    return f"await {store}.finish({path!r})" if waits else f"{store}.serve({path!r})"


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


class PythonStore(Store):
    _pending: Any = None

    def table(self, table: tables.Parquet | tables.Rows) -> Any:
        return tables.unpack(table, sys.maxsize)

    def answer(self, request: ValueFile) -> ValueFile:
        if isinstance(order := request.header, protocol.DigestValues):
            return _digests(order.names)
        if not isinstance(order, protocol.DescribePython):
            return super().answer(request)
        known, name = _shell().magics_manager, order.magic
        magic = known.magics["cell"].get(name)
        origin = getattr(magic, "spec", None) or getattr(magic, "__module__", "")
        origin = known.lazy_magics.get(name) if magic is None else str(origin)
        is_theirs = origin is not None and not origin.startswith("IPython.core.magics")
        kinds, variables = tables.classes() if name == "sql" else (), _shell().user_ns.copy()
        frames = [key for key, value in variables.items() if issubclass(type(value), kinds)]
        frames = [key for key in frames if isinstance(key, str)]
        return ValueFile(protocol.PythonFacts(tables.readable(), is_theirs, frames))

    def get(self, name: str) -> Any:
        if name not in (variables := _shell().user_ns):
            raise Missing("variable", name, variables)
        return variables[name]

    def set(self, values: dict[str, Any]) -> None:
        _shell().push(values)

    def call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        first, *rest = name.split(".")
        known = {**vars(builtins), **_shell().user_ns}
        if first not in known:
            raise Missing("function", first, known)
        result = functools.reduce(getattr, rest, known[first])(*arguments, **keywords)
        if not inspect.isawaitable(result):
            return result
        # In a cell of its own: one that awaits cannot be interrupted while it blocks.
        self._pending = result
        return ValueFile(protocol.MustAwait())

    async def finish(self, path: str) -> None:
        pending, self._pending = self._pending, None
        result = await pending
        self.reply(path, lambda: self.pack({"result": result}))

    def pickler(self, value: Any) -> bytes:  # pyright: ignore[reportIncompatibleVariableOverride]
        try:
            _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        except Exception as error:
            raise Unfit(f"it cannot be pickled ({str(error)[:200]})") from None
        return buffer.getvalue()

    def unpickler(self, data: bytes) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        try:
            return pickle.loads(data)
        except Exception as error:
            raise Unfit(f"it cannot be unpickled ({str(error)[:200]}); define its class") from None


def _digests(names: Sequence[str]) -> ValueFile:
    variables, digests, numbered = _shell().user_ns, {}, []
    for name in (each for each in names if each in variables):
        is_table = isinstance(value := variables[name], tables.classes())
        try:
            packed = value_file.pack({"": value}, ["parquet"] + ["array"] * (not is_table))
            digests[name] = hashlib.sha256(packed.dump()).hexdigest()
        except Unfit:
            digests[name] = ""
        if is_table and tables.has_numbers_for_labels(value):
            numbered.append(name)
    return ValueFile(protocol.Digests(digests, numbered))


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Pickle a cell's function as code. By name, it would arrive as the receiver's function."""
        if isinstance(obj, types.ModuleType):
            return __import__("importlib").import_module, (obj.__name__,)
        if type(obj) is not types.FunctionType or obj.__globals__ is not _shell().user_global_ns:
            return NotImplemented
        cells = [cell.cell_contents for cell in obj.__closure__ or ()]
        defaults = obj.__defaults__, obj.__kwdefaults__
        return _function, (marshal.dumps(obj.__code__), obj.__qualname__, defaults, cells)


def _function(code: bytes, name: str, defaults: Any, cells: list[Any]) -> Any:
    closure = tuple(map(types.CellType, cells))
    made = types.FunctionType(marshal.loads(code), _shell().user_global_ns, None, None, closure)
    made.__qualname__, (made.__defaults__, made.__kwdefaults__) = name, defaults
    return made


STORE = PythonStore()
