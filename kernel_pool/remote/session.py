"""A session of a gateway. Each method is that of `Session`, as a request."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload
from urllib.parse import quote

from ..errors import Closed, InvalidRequest, KernelPoolError
from ..formats import notebook_file
from ..policy import Policy
from ..result import Output, Result
from ..service import carrying
from ..session.race import Combine, Race, Rules, Score, Select
from ..session.run import check_cell, time_limit
from ..session.session import QUEUE_TIMEOUT
from ..session.values import Merge
from ..workdir import transfer
from ..workdir.transfer import StrPath

if TYPE_CHECKING:
    from nbformat import NotebookNode

    from .pool import RemotePool

_POLL = 20


class RemoteCheckpoint:
    def __init__(self, session: "RemoteSession", number: int, left_behind: list[str]) -> None:
        self.number, self.left_behind = number, tuple(left_behind)
        self._session = session

    def release(self) -> None:
        with contextlib.suppress(Closed):
            self._session._call("DELETE", f"/checkpoints/{self.number}")

    def __repr__(self) -> str:
        return f"<Checkpoint {self.number}>"


class RemoteSession:
    def __init__(self, pool: "RemotePool", info: dict[str, Any], policy: Policy) -> None:
        self.id: str = info["id"]
        self.name: str | None = info["name"]
        self.language: str = info["language"]
        self.read_only: bool = info["read_only"]
        self.policy = policy
        self._pool, self._wire, self._path = pool, pool._wire, f"/api/sessions/{self.id}"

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
        """If the connection drops it tries again, and the cell neither reruns nor loses output."""
        check_cell(code, stdin, on_output)
        if inspect.iscoroutinefunction(on_output):
            raise InvalidRequest("on_output must be a plain function")
        handle = os.urandom(12).hex()
        body = {"id": handle, "session": self.id, "code": code, "stdin": stdin}
        body |= {
            "timeout": self._limit(timeout),
            "atomic": bool(atomic),
            "replay": bool(replay),
        }
        after = 0 if on_output else None
        try:
            state = self._wire.insist("POST", "/api/cells", body, _POLL, after=after)
            while True:
                if on_output:
                    for output in state["outputs"]:
                        on_output(output)
                if state["result"]:
                    return Result.model_validate(state["result"])
                after = state["next"] if on_output else None
                state = self._wire.insist("GET", f"/api/cells/{handle}", None, _POLL, after=after)
        except BaseException:
            with contextlib.suppress(KernelPoolError):
                self._wire.call("DELETE", f"/api/cells/{handle}")
            raise

    def get(self, name: str) -> Any:
        return self._value(self._call("GET", f"/values/{_quoted(name)}", rich=_rich()), "get")

    def set(self, name: str, value: Any) -> None:
        body = carrying.pack(value, self._pool._rich, f"set {name!r}")
        self._call("PUT", f"/values/{_quoted(name)}", body)

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        packed = carrying.pack([[*arguments], keywords], self._pool._rich, f"call {name!r}")
        given = dict(zip(("arguments", "keywords"), packed["value"], strict=True))
        body = {"name": name, **given, "buffers": packed["buffers"]}
        return self._value(self._call("POST", "/call", body, rich=_rich()), "call")

    def fork(
        self,
        *,
        name: str | None = None,
        read_only: bool = False,
        reseed: bool = False,
        replay: bool = False,
        timeout: float | None = QUEUE_TIMEOUT,
    ) -> "RemoteSession":
        how = {"read_only": bool(read_only), "reseed": bool(reseed), "replay": bool(replay)}
        return self._pool._open(f"{self._path}/fork", {"name": name, **how}, timeout)

    def checkpoint(self, *, replay: bool = False) -> RemoteCheckpoint:
        made = self._call("POST", "/checkpoints", {"replay": bool(replay)})
        return RemoteCheckpoint(self, made["number"], made["left_behind"])

    def rollback(self, checkpoint: RemoteCheckpoint) -> None:
        if not isinstance(checkpoint, RemoteCheckpoint) or checkpoint._session.id != self.id:
            raise InvalidRequest(
                f"{checkpoint!r:.80} is not a checkpoint of this session; use its checkpoint()"
            )
        self._call("POST", "/rollback", {"checkpoint": checkpoint.number})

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
        """Functions for `score` and `merge` run here."""
        Rules(paths, select, score, merge, adopt, replay)
        body = {"paths": dict(paths), "select": select, "timeout": self._limit(timeout)}
        body |= {
            "score": callable(score) or score,
            "merge": "by_name" if callable(merge) else merge,
        }
        body |= {"adopt": bool(adopt), "replay": bool(replay)}
        answer = self._call("POST", "/race", body, rich=_rich())
        while callable(score) and "question" in answer:
            path = f"/race/{answer['question']}"
            try:
                given = score(Result.model_validate(answer["result"]))
                encoded = carrying.pack(given, (), "send the score")["value"]
            except BaseException:
                self._call("DELETE", path)
                raise
            answer = self._call("POST", path, {"score": encoded})
        results = {name: Result.model_validate(each) for name, each in answer["results"].items()}
        scores = self._value({"value": answer["scores"], "buffers": []}, "race")
        value = self._value(answer, "race")
        return Race(answer["winner"], results, scores, merge(value) if callable(merge) else value)

    def merge(
        self, other: "RemoteSession", names: Iterable[str], *, overwrite: bool = True
    ) -> Merge:
        if not (isinstance(other, RemoteSession) and isinstance(names, Iterable)):
            raise InvalidRequest("merge(other, names): other must be another session of this pool")
        listed = [names] if isinstance(names, str) else [*names]
        body = {"other": other.id, "names": listed, "overwrite": bool(overwrite)}
        merged = self._call("POST", "/merge", body)
        return Merge(merged["copied"], merged["conflicts"])

    def pin(self, pinned: bool = True) -> None:
        """A pinned session is not closed for being idle."""
        self._call("POST", "/pin", {"pinned": bool(pinned)})

    def interrupt(self) -> None:
        with contextlib.suppress(Closed):
            self._call("POST", "/interrupt")

    def restart(self) -> None:
        self._call("POST", "/restart")

    def close(self) -> None:
        with contextlib.suppress(Closed):
            self._call("DELETE", "")
        self._pool._unnamed.pop(self.id, None)

    def upload(self, source: StrPath | bytes, name: StrPath | None = None) -> str:
        """A file can be as large as the server's --max-request."""
        with transfer.opened(source, name) as (file, checked):
            data = file.read()
        return self._call("PUT", f"/files/{quote(checked, errors='replace')}", data)["name"]

    @overload
    def download(self, name: StrPath) -> bytes: ...
    @overload
    def download(self, name: StrPath, to: StrPath) -> Path: ...
    def download(self, name: StrPath, to: StrPath | None = None) -> bytes | Path:
        name = transfer.checked(name)
        with self._wire.stream(
            "GET", f"{self._path}/files/{quote(name, errors='replace')}"
        ) as answer:
            if to is None:
                return answer.read()
            with transfer.saving(name, to) as (file, target):
                file.writelines(answer.iter_bytes())
            return target

    def to_notebook(self, path: StrPath | None = None) -> "NotebookNode":
        """Only while it is open."""
        import nbformat

        with self._wire.stream("GET", f"{self._path}/notebook") as answer:
            notebook: Any = nbformat.from_dict(notebook_file.parse(answer.read()))
        if path is not None:
            notebook_file.write(notebook, Path(path).parent.resolve() / Path(path).name)
        return notebook

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        return self._wire.call(method, f"{self._path}{path}", body, **query)

    def _info(self) -> dict[str, Any]:
        """Empty once it is closed."""
        try:
            return self._call("GET", "")
        except Closed:
            return {}

    def _relatives(self, ids: Iterable[str | None]) -> "list[RemoteSession]":
        found = []
        for each in filter(None, ids):
            with contextlib.suppress(Closed):
                found.append(self._pool._wrap(self._wire.call("GET", f"/api/sessions/{each}")))
        return found

    def _limit(self, timeout: float | None) -> float | None:
        """JSON has no infinity, and the server is to refuse it if the session has a limit."""
        return time_limit(timeout, self.policy) or (self.policy.timeout and sys.float_info.max)

    def _value(self, answer: dict[str, Any], action: str) -> Any:
        return carrying.unpack(answer["value"], answer["buffers"], self.policy.memory_mb, action)


def _rich() -> str:
    return ",".join(carrying.readable())


def _quoted(name: str) -> str:
    if not isinstance(name, str):
        raise InvalidRequest(f"a name must be text, not {type(name).__name__}")
    return quote(name, safe="", errors="replace").replace(".", "%2E")
