"""Loads an extension's own code into a Python kernel, and calls it.

The code is sent as text and imported from memory, so the kernel's Python needs no kpool.
`inside/sdk/` is the other side.
"""

import functools
import hashlib
import importlib.util
import io
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

from pydantic import TypeAdapter, ValidationError

from ..errors import InvalidRequest, KernelPoolError
from ..formats.text_file import read_text
from ..inside import sdk as inside
from ..result import Output
from ..sandboxes.grants import sandbox_path
from ..workdir import transfer
from .run import OWN_TIMEOUT, time_limit
from .session import AsyncSession

T = TypeVar("T")

_MAX_ANSWER = 64 << 20
_SDK = "_kpool_sdk"  # a cell that imports `kernel_pool` must get its own copy, or none
_IN_KERNEL = f"__import__('sys').modules[{_SDK!r}]"
_IMPORTS_THE_SDK = re.compile(r"(?m)^([ \t]*from )kernel_pool\.sdk\.inside(?= import )")


class NoAnswer(KernelPoolError):
    """Loaded code failed in the kernel, or its answer did not have the shape that was asked for."""


@dataclass(frozen=True, eq=False)
class _Package:
    name: str
    """The package's name in a kernel."""
    sources: dict[str, str]
    """The source of each module, by its name. That of a package `p` is under `p.__init__`."""


class LoadedCode:
    """A package or a module in a session's kernel. `load` makes it."""

    def __init__(self, session: AsyncSession, package: _Package) -> None:
        self._session, self._package = session, package

    @overload
    async def call(
        self, function: str, *arguments: Any, shape: type[T], timeout: float | None = ...
    ) -> T: ...
    @overload
    async def call(
        self, function: str, *arguments: Any, shape: Any = None, timeout: float | None = ...
    ) -> Any: ...
    async def call(
        self, function: str, *arguments: Any, shape: Any = None, timeout: float | None = OWN_TIMEOUT
    ) -> Any:
        """Call a function, such as `"module.function"`. If it fails, this raises `NoAnswer`.

        The arguments travel as JSON, and a `Path` as the sandbox spells it. With a `shape`, which
        is a pydantic model or any type, the function's answer is checked against it and returned.
        The limits on output do not apply to the answer, and no hook sees or masks it.
        """
        limit = time_limit(timeout, self._session.policy)
        try:
            sent = self._full_name(function), json.dumps(arguments, default=_as_json)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"the arguments of {function} must fit JSON: {error}") from None
        async with self._session._turn():
            await self._install()
            outputs = await self._run(f"{_IN_KERNEL}.call{(*sent, shape is not None)!r}", limit)
            if shape is None:
                return None
            answer = _answer_in(outputs) or await self._fetch_answer()
        try:
            return _checker(shape).validate_json(answer)
        except ValidationError:
            raise NoAnswer(f"the answer of {function} is malformed") from None

    def expression(self, name: str) -> str:
        """Python source for a name such as `"module.function"`, to use in a cell of the session.

        Use it for a call whose output matters, or whose arguments are the kernel's own objects.
        """
        return f"{_IN_KERNEL}.find({self._full_name(name)!r})"

    def _full_name(self, name: str) -> str:
        return f"{self._package.name}.{name}"

    async def _install(self) -> None:
        """Send the packages that the kernel lacks. Its `memory` lists those that it has."""
        state, sources = self._session._state, {}
        await state.ready()
        known = {*state.main.memory.get(_SDK, ())}
        for package in (_find(inside.__name__), self._package):
            sources |= {} if package.name in known else package.sources
        if sources:
            names = {"name": _SDK, "sources": sources}
            await self._run(f"__import__('builtins').exec({inside.INSTALL!r}, {names!r})")
            state.main.memory[_SDK] = (*known, _SDK, self._package.name)

    async def _fetch_answer(self) -> bytes:
        """Get the last answer as a file, to which the limits on output do not apply."""
        kernel, answer = await self._session._state.ready(), io.BytesIO()
        try:
            path = await transfer.send(kernel, io.BytesIO())
            await self._run(f"{_IN_KERNEL}.save_answer({path!r})")
            await transfer.fetch(kernel, "", answer, _MAX_ANSWER, "ask for less at once")
        except OSError as error:
            raise NoAnswer(error.strerror) from None
        return answer.getvalue()

    async def _run(self, code: str, timeout: float | None = OWN_TIMEOUT) -> list[Output]:
        cell = self._session._context.internal_cell(timeout)
        await cell.execute(code)
        if cell.outcome.status != "ok" or cell.outcome.state_lost:
            raise NoAnswer(cell.outcome.message[:300])
        return cell.log.outputs()


async def load(session: AsyncSession, code: str | os.PathLike[str]) -> LoadedCode:
    """Load a package or a module of the host, by its dotted name or its `Path`, into the kernel.

    It defines no name of the user's. Forks have it too, so loading it there costs nothing, and
    `call` loads it again if the kernel was replaced. It must run on the kernel's Python, and import
    its own modules relatively. Of kpool it may use only `from kernel_pool.sdk.inside import ...`.
    """
    if not isinstance(session, AsyncSession):
        raise InvalidRequest(f"load takes an AsyncSession, not {type(session).__name__}")
    if session._state.main.language.dialect != "python":
        raise InvalidRequest(f"code can be loaded into a Python session, not {session.language}")
    loaded = LoadedCode(session, _find(code))
    async with session._turn():
        await loaded._install()
    return loaded


@functools.cache
def _find(code: str | os.PathLike[str]) -> _Package:
    path = Path(_path_of_module(code) if isinstance(code, str) else code).resolve()
    if path.is_dir():
        files = {".".join(f.relative_to(path).with_suffix("").parts): f for f in path.rglob("*.py")}
    else:
        files = {"": path} if path.suffix == ".py" and path.is_file() else {}
    if not files:
        raise InvalidRequest(f"{path} has no Python code; give a package's folder or a .py file")
    name = f"_kpool_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    if path == Path(inside.__file__).resolve().parent:
        name = _SDK
    sources = {f"{name}.__init__": ""} if path.is_dir() else {}
    for module, file in sorted(files.items()):
        text = read_text(file, python=True)
        sources[f"{name}.{module}".rstrip(".")] = _IMPORTS_THE_SDK.sub(rf"\1{_SDK}", text)
    return _Package(name, sources)


def _path_of_module(name: str) -> str:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if not (spec and spec.origin and spec.has_location):
        raise InvalidRequest(f"there is no module {name!r}; give a dotted name, or a Path")
    return os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin


def _answer_in(outputs: list[Output]) -> str | None:
    """The answer that came as an output, unless it was long or a limit on output has cut it."""
    shown = (each["data"].get(inside.ANSWER_TYPE) for each in outputs if "data" in each)
    return next((text for text in shown if isinstance(text, str) and text.endswith("\n")), None)


def _as_json(value: object) -> str:
    if isinstance(value, Path):
        return sandbox_path(value)
    raise TypeError(f"{type(value).__name__} is not a JSON type")


@functools.lru_cache(256)
def _checker(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)
