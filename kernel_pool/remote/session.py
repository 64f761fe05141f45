"""`RemoteSession`: a session of a gateway, with the methods of `Session`."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast, overload
from urllib.parse import quote

from ..errors import Closed, InvalidRequest, KernelPoolError
from ..formats import notebook_file
from ..policy import Policy
from ..result import Output, Result
from ..service.methods import CheckpointInfo, Method, pack, readable, timeout_to_send, unpack
from ..session.race import Combine, Race, Rules, Score, Select
from ..session.run import check_cell
from ..session.session import QUEUE_TIMEOUT, AsyncSession
from ..session.values import Merge
from ..workdir import transfer
from ..workdir.transfer import StrPath

if TYPE_CHECKING:
    from nbformat import NotebookNode

    from ..runner.in_session import Run
    from .pool import RemotePool

T = TypeVar("T")
P = ParamSpec("P")

_POLL = 20  # seconds that one request waits for news of a cell


class RemoteCheckpoint:
    def __init__(self, session: "RemoteSession", info: CheckpointInfo) -> None:
        self.number, self.left_behind = info.number, tuple(info.left_behind)
        self._session, self._session_id = session, session.id

    def release(self) -> None:
        with contextlib.suppress(Closed):
            self._session._call("DELETE", f"/checkpoints/{self.number}")

    def __repr__(self) -> str:
        return f"<Checkpoint {self.number}>"


def _remote(
    function: Callable[Concatenate[AsyncSession, P], Awaitable[T]],
) -> Callable[Concatenate["RemoteSession", P], T]:
    """A method of `AsyncSession` as a request. `service/methods.py` says how it travels."""
    method = Method(function)

    @functools.wraps(function)
    def call(self: "RemoteSession", /, *arguments: P.args, **keywords: P.kwargs) -> Any:
        given = method.signature.bind(*arguments, **keywords).arguments
        path, body = method.request(self, given, self._pool._rich)
        if method.opens_session:
            return self._pool._open(
                f"{self._path}/{path}", body, given.get("timeout", QUEUE_TIMEOUT)
            )
        rich = _rich() if method.returns is Any else None
        result = method.result(self._call(method.verb, f"/{path}", body, rich=rich), self.policy)
        return RemoteCheckpoint(self, result) if isinstance(result, CheckpointInfo) else result

    return call


class RemoteSession:
    def __init__(self, pool: "RemotePool", info: dict[str, Any], policy: Policy) -> None:
        self.id: str = info["id"]
        self.name: str | None = info["name"]
        self.language: str = info["language"]
        self.read_only: bool = info["read_only"]
        self.policy = policy
        self._pool, self._http, self._path = pool, pool._http, f"/api/sessions/{self.id}"

    get = _remote(AsyncSession.get)
    set = _remote(AsyncSession.set)
    call = _remote(AsyncSession.call)
    fork = cast(Callable[..., "RemoteSession"], _remote(AsyncSession.fork))
    checkpoint = _remote(AsyncSession.checkpoint)
    rollback = _remote(AsyncSession.rollback)
    undo = _remote(AsyncSession.undo)
    merge: Callable[..., Merge] = _remote(AsyncSession.merge)
    pin = _remote(AsyncSession.pin)
    restart = _remote(AsyncSession.restart)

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
    def parent(self) -> "RemoteSession | None":
        return next(iter(self._relatives([self._info().get("parent")])), None)

    @property
    def children(self) -> "list[RemoteSession]":
        return self._relatives(self._info().get("children", ()))

    def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str | None = None,
        on_output: Callable[[Output], object] | None = None,
        atomic: bool = False,
        replay: bool = False,
    ) -> Result:
        """Run a cell. If the connection drops, the cell neither runs twice nor loses output."""
        check_cell(code, stdin, on_output)
        if inspect.iscoroutinefunction(on_output):
            raise InvalidRequest("on_output must be a plain function")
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
        after = 0 if on_output else None
        try:
            state = self._http.call_with_retries("POST", "/api/cells", body, _POLL, after=after)
            while True:
                if on_output:
                    for output in state["outputs"]:
                        on_output(output)
                if state["result"]:
                    return Result.model_validate(state["result"])
                after = state["next"] if on_output else None
                state = self._http.call_with_retries(
                    "GET", f"/api/cells/{handle}", None, _POLL, after=after
                )
        except BaseException:
            with contextlib.suppress(KernelPoolError):
                self._http.call("DELETE", f"/api/cells/{handle}")
            raise

    def run_notebook(
        self,
        notebook: "StrPath | Mapping[str, Any]",
        *,
        until: int | str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> "Run":
        """As `Session.run_notebook`. A path is read on this machine, and the cells run there."""
        import nbformat

        from ..runner.in_session import Run, place_of, read

        body = {"notebook": read(notebook), "until": until, "parameters": parameters}
        body |= place_of(notebook, self.policy)._asdict()
        answer = self._call("POST", "/run_notebook", body)
        answer["notebook"] = nbformat.from_dict(answer["notebook"])
        return Run(**{each.name: answer[each.name] for each in dataclasses.fields(Run)})

    def race(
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
        """As `Session.race`. Functions for `score` and `merge` run in this process."""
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
        answer = self._call("POST", "/race", body, rich=_rich())
        while callable(score) and "question" in answer:
            path = f"/race/{answer['question']}"
            try:
                given = score(Result.model_validate(answer["result"]))
                encoded = pack({"score": given}, (), "send the score")["score"]
            except BaseException:
                self._call("DELETE", path)
                raise
            answer = self._call("POST", path, {"score": encoded})
        results = {name: Result.model_validate(each) for name, each in answer["results"].items()}
        scores, value = unpack(answer, ["scores", "value"], self.policy, "race").values()
        return Race(answer["winner"], results, scores, merge(value) if callable(merge) else value)

    def interrupt(self) -> None:
        with contextlib.suppress(Closed):
            self._call("POST", "/interrupt")

    def close(self) -> None:
        with contextlib.suppress(Closed):
            self._call("DELETE", "")
        self._pool._unnamed.pop(self.id, None)

    def upload(self, source: StrPath | bytes, name: StrPath | None = None) -> str:
        """As `Session.upload`, for a file that fits in the server's --max-request."""
        with transfer.opened(source, name) as (file, checked):
            data = file.read()
        return self._call("PUT", f"/files/{quote(checked, errors='replace')}", data)["name"]

    @overload
    def download(self, name: StrPath) -> bytes: ...
    @overload
    def download(self, name: StrPath, to: StrPath) -> Path: ...
    def download(self, name: StrPath, to: StrPath | None = None) -> bytes | Path:
        name = transfer.checked(name)
        with self._http.stream(
            "GET", f"{self._path}/files/{quote(name, errors='replace')}"
        ) as answer:
            if to is None:
                return answer.read()
            with transfer.saving(name, to) as (file, target):
                file.writelines(answer.iter_bytes())
            return target

    def to_notebook(self, path: StrPath | None = None) -> "NotebookNode":
        """As `Session.to_notebook`, but only while the session is open."""
        import nbformat

        with self._http.stream("GET", f"{self._path}/notebook") as answer:
            notebook: Any = nbformat.from_dict(notebook_file.parse(answer.read()))
        if path is not None:
            notebook_file.write(notebook, Path(path).parent.resolve() / Path(path).name)
        return notebook

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        return self._http.call(method, f"{self._path}{path}", body, **query)

    def _info(self) -> dict[str, Any]:
        """The server's description of the session, which is empty once it is closed."""
        try:
            return self._call("GET", "")
        except Closed:
            return {}

    def _relatives(self, ids: Iterable[str | None]) -> "list[RemoteSession]":
        found = []
        for each in filter(None, ids):
            with contextlib.suppress(Closed):
                found.append(self._pool._wrap(self._http.call("GET", f"/api/sessions/{each}")))
        return found


def _rich() -> str:
    return ",".join(readable())
