"""`AsyncRemoteSession`: a session of a gateway, with the methods of `AsyncSession`."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, overload

from ..errors import Closed, InvalidRequest, KernelPoolError
from ..formats import notebook_file
from ..policy import Policy
from ..result import Result
from ..service.methods import CheckpointInfo, Method, pack, readable, timeout_to_send, unpack
from ..session.race import Combine, Race, Rules, Score, Select, called
from ..session.run import OnOutput, check_cell
from ..session.session import QUEUE_TIMEOUT, AsyncSession
from ..workdir.transfer import StrPath
from . import files

if TYPE_CHECKING:
    from nbformat import NotebookNode

    from ..runner.in_session import Run
    from .pool import AsyncRemotePool

T = TypeVar("T")
P = ParamSpec("P")

_POLL = 20  # seconds that one request waits for news of a cell


class RemoteCheckpoint:
    def __init__(self, session: "AsyncRemoteSession", info: CheckpointInfo) -> None:
        self.number, self.left_behind = info.number, tuple(info.left_behind)
        self._session, self._session_id = session, session.id

    def release(self) -> None:
        with contextlib.suppress(Closed):
            self._session._call_now("DELETE", f"/checkpoints/{self.number}")

    def __repr__(self) -> str:
        return f"<Checkpoint {self.number}>"


def _remote(
    function: Callable[Concatenate[AsyncSession, P], Awaitable[T]], *, at_once: bool = False
) -> Callable[Concatenate["AsyncRemoteSession", P], Coroutine[Any, Any, T]]:
    """A method of `AsyncSession` as a request. `service/methods.py` says how it travels.

    It waits for the session's earlier calls, unless it is to act `at_once`.
    """
    method = Method(function)

    @functools.wraps(function)
    async def call(self: "AsyncRemoteSession", /, *arguments: P.args, **keywords: P.kwargs) -> Any:
        given = method.signature.bind(*arguments, **keywords).arguments
        path, body = method.request(self, given, self._pool._rich)
        rich = _rich() if method.returns is Any else None
        async with contextlib.nullcontext() if at_once else self._turn():
            if method.opens_session:
                timeout = given.get("timeout", QUEUE_TIMEOUT)
                return await self._pool._open(f"{self._path}/{path}", body, timeout)
            answer = await self._call(method.verb, f"/{path}", body, rich=rich)
        result = method.result(answer, self.policy)
        return RemoteCheckpoint(self, result) if isinstance(result, CheckpointInfo) else result

    return call


class AsyncRemoteSession:
    def __init__(self, pool: "AsyncRemotePool", info: dict[str, Any], policy: Policy) -> None:
        self.id: str = info["id"]
        self.name: str | None = info["name"]
        self.language: str = info["language"]
        self.read_only: bool = info["read_only"]
        self.policy = policy
        self._pool, self._http, self._path = pool, pool._http, f"/api/sessions/{self.id}"
        self._max_size = policy.disk_mb << 20
        self._lock = asyncio.Lock()
        self._holder: asyncio.Task[Any] | None = None

    get = _remote(AsyncSession.get)
    set = _remote(AsyncSession.set)
    call = _remote(AsyncSession.call)
    fork = _remote(AsyncSession.fork)
    checkpoint = _remote(AsyncSession.checkpoint)
    rollback = _remote(AsyncSession.rollback)
    undo = _remote(AsyncSession.undo)
    merge = _remote(AsyncSession.merge)
    list_files = _remote(AsyncSession.list_files)
    remove = _remote(AsyncSession.remove)
    pin = _remote(AsyncSession.pin, at_once=True)
    restart = _remote(AsyncSession.restart, at_once=True)

    @property
    def closed(self) -> bool:
        return not self._info()

    @property
    def pinned(self) -> bool:
        return self._info().get("pinned", False)

    @property
    def left_behind(self) -> tuple[str, ...]:
        return tuple(self._info().get("left_behind", ()))

    @property
    def parent(self) -> "AsyncRemoteSession | None":
        return next(iter(self._relatives([self._info().get("parent")])), None)

    @property
    def children(self) -> "list[AsyncRemoteSession]":
        return self._relatives(self._info().get("children", ()))

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str | None = None,
        on_output: OnOutput | None = None,
        atomic: bool = False,
        replay: bool = False,
    ) -> Result:
        """Run a cell. If the connection drops, the cell neither runs twice nor loses output."""
        check_cell(code, stdin, on_output)
        handle = os.urandom(12).hex()
        body = {
            "id": handle,
            "session": self.id,
            "code": code,
            "stdin": stdin,
            "timeout": timeout_to_send(timeout, self.policy),
            "atomic": bool(atomic),
            "replay": bool(replay),
        }
        async with self._turn():
            try:
                return await self._follow(body, on_output)
            except BaseException:
                with contextlib.suppress(KernelPoolError):
                    await self._http.call("DELETE", f"/api/cells/{handle}")
                raise

    async def _follow(self, body: dict[str, Any], on_output: OnOutput | None) -> Result:
        ask, after = self._http.call_with_retries, 0 if on_output else None
        state = await ask("POST", "/api/cells", body, _POLL, after=after)
        while True:
            for output in state["outputs"] if on_output else ():
                if on_output and inspect.isawaitable(done := on_output(output)):
                    await done
            if state["result"]:
                return Result.model_validate(state["result"])
            after = state["next"] if on_output else None
            state = await ask("GET", f"/api/cells/{body['id']}", None, _POLL, after=after)

    async def run_notebook(
        self,
        notebook: "StrPath | Mapping[str, Any]",
        *,
        until: int | str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> "Run":
        """As `AsyncSession.run_notebook`. A path is read here, and the cells run on the server."""
        import nbformat

        from ..runner.in_session import Run, place_of, read

        body = {"notebook": read(notebook), "until": until, "parameters": parameters}
        body |= place_of(notebook, self.policy)._asdict()
        async with self._turn():
            answer = await self._call("POST", "/run_notebook", body)
        answer["notebook"] = nbformat.from_dict(answer["notebook"])
        return Run(**{each.name: answer[each.name] for each in dataclasses.fields(Run)})

    async def race(
        self,
        paths: Mapping[str, str],
        *,
        select: Select = "fastest",
        score: Score | None = None,
        merge: Combine = False,
        adopt: bool = False,
        timeout: float | None = None,
        replay: bool = False,
    ) -> Race:
        """As `AsyncSession.race`. Functions for `score` and `merge` run in this process."""
        Rules(paths, select, score, merge, adopt, replay)
        body = {
            "paths": dict(paths),
            "select": select,
            "score": callable(score) or score,
            "merge": "by_name" if callable(merge) else merge,
            "adopt": bool(adopt),
            "timeout": timeout_to_send(timeout, self.policy),
            "replay": bool(replay),
        }
        async with self._turn():
            answer = await self._call("POST", "/race", body, rich=_rich())
            while callable(score) and "question" in answer:
                path = f"/race/{answer['question']}"
                try:
                    given = await called(score, Result.model_validate(answer["result"]))
                    encoded = pack({"score": given}, (), "send the score")["score"]
                except BaseException:
                    await self._call("DELETE", path)
                    raise
                answer = await self._call("POST", path, {"score": encoded})
        results = {name: Result.model_validate(each) for name, each in answer["results"].items()}
        scores, value = unpack(answer, ["scores", "value"], self.policy, "race").values()
        value = await called(merge, value) if callable(merge) else value
        return Race(answer["winner"], results, scores, value)

    async def interrupt(self) -> None:
        with contextlib.suppress(Closed):
            await self._call("POST", "/interrupt")

    async def close(self) -> None:
        with contextlib.suppress(Closed):
            await self._call("DELETE", "")
        self._pool._unnamed.pop(self.id, None)

    async def upload(self, source: StrPath | bytes, name: StrPath | None = None) -> str:
        """As `AsyncSession.upload`, for what fits in the session's `disk_mb`."""
        async with self._turn():
            return await files.upload(self._http, self._path, source, name, self._max_size)

    @overload
    async def download(self, name: StrPath) -> bytes: ...
    @overload
    async def download(self, name: StrPath, to: StrPath) -> Path: ...
    async def download(self, name: StrPath, to: StrPath | None = None) -> bytes | Path:
        async with self._turn():
            if to is None:
                return await files.download(self._http, self._path, name)
            return await files.download_to(self._http, self._path, name, to, self._max_size)

    async def to_notebook(self, path: StrPath | None = None) -> "NotebookNode":
        """As `AsyncSession.to_notebook`, but only while the session is open."""
        import nbformat

        async with self._http.stream("GET", f"{self._path}/notebook") as answer:
            notebook: Any = nbformat.from_dict(notebook_file.parse(await answer.aread()))
        if path is not None:
            notebook_file.write(notebook, Path(path).parent.resolve() / Path(path).name)
        return notebook

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Wait for the earlier calls, since requests may reach the server in any order."""
        if self._holder is asyncio.current_task():
            raise InvalidRequest("on_output cannot wait for its own session; call it afterwards")
        async with self._lock:
            self._holder = asyncio.current_task()
            try:
                yield
            finally:
                self._holder = None

    async def _call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        return await self._http.call(method, f"{self._path}{path}", body, **query)

    def _call_now(self, method: str, path: str) -> Any:
        return self._http.call_now(method, f"{self._path}{path}")

    def _info(self) -> dict[str, Any]:
        """The server's description of the session, which is empty once it is closed."""
        try:
            return self._call_now("GET", "")
        except Closed:
            return {}

    def _relatives(self, ids: Iterable[str | None]) -> "list[AsyncRemoteSession]":
        found = []
        for each in filter(None, ids):
            with contextlib.suppress(Closed):
                found.append(self._pool._wrap(self._http.call_now("GET", f"/api/sessions/{each}")))
        return found


def _rich() -> str:
    return ",".join(readable())
