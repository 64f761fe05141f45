"""The routes that carry values: variables, calls and races."""

import asyncio
import os
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from ..errors import InvalidRequest
from ..result import Result
from ..service import carrying
from ..service.hosted import Hosted
from ..service.jobs import within_limit
from ..service.refusals import NotFound
from ..session.race import Race
from ..tasks import in_thread
from . import models
from .context import TheSession
from .guard import AnyText

router = APIRouter(prefix="/api/sessions/{session}", tags=["Values"])

_FOR_A_SCORE = 300  # seconds
Rich = Annotated[str, Query(description="What the client can read of `array,parquet`.")]


@router.get("/values/{name:path}", response_model=models.Value)
async def get_value(hosted: TheSession, name: str, rich: Rich = "") -> Any:
    return AnyText(await _packed(await hosted.use().get(name), rich, f"get {name!r}"))


@router.put("/values/{name:path}", status_code=204)
async def set_value(hosted: TheSession, name: str, body: models.Value) -> None:
    value = await _unpacked(hosted, body.value, body.buffers, f"set {name!r}")
    await hosted.use().set(name, value)


@router.post("/call", response_model=models.Value)
async def call(hosted: TheSession, body: models.Call, rich: Rich = "") -> Any:
    """Call a function of the session."""
    action = f"call {body.name!r}"
    given = [body.arguments, body.keywords]
    arguments, keywords = await _unpacked(hosted, given, body.buffers, action)
    named = isinstance(keywords, dict) and all(isinstance(key, str) for key in keywords)
    if not (isinstance(arguments, list) and named):
        raise InvalidRequest(f"cannot {action}: arguments is a list, and keywords an object")
    value = await hosted.use().call(body.name, *arguments, **keywords)
    return AnyText(await _packed(value, rich, action))


@router.post("/race")
async def race(hosted: TheSession, body: models.Race, request: Request, rich: Rich = "") -> Any:
    """Run each path on a branch. The answer has `winner`, `results`, `scores` and `value`.

    With `score: true` it first has `question` and a `result`, for each path that succeeded.
    """
    contest = _Contest(hosted, body, rich)
    return AnyText(await contest.next(request.app.state.questions))


@router.post("/race/{question}")
async def answer(hosted: TheSession, question: str, body: models.Score, request: Request) -> Any:
    """Give a path's score. The answer is as for the race."""
    score = await _unpacked(hosted, body.score, [], "use the score")
    contest = _take(request, hosted, question)  # only now, so that a bad score leaves it open
    contest.score.set_result(score)
    return AnyText(await contest.next(request.app.state.questions))


@router.delete("/race/{question}", status_code=204)
async def abandon_race(hosted: TheSession, question: str, request: Request) -> None:
    _take(request, hosted, question).task.cancel()


def _take(request: Request, hosted: Hosted, question: str) -> "_Contest":
    contest = request.app.state.questions.pop((hosted.live.id, question), None)
    if contest is None or contest.score.done():
        raise NotFound(f"no race is waiting for that score; one waits for {_FOR_A_SCORE} s")
    return contest


class _Contest:
    """A race whose scoring function is on the client."""

    def __init__(self, hosted: Hosted, body: models.Race, rich: str) -> None:
        self._hosted, self._rich = hosted, rich
        self._loop = asyncio.get_running_loop()
        self._asking: asyncio.Queue[Result] = asyncio.Queue()
        self.score: asyncio.Future[Any] = self._loop.create_future()
        rules: dict[str, Any] = dict(body) | {
            "score": self._ask if body.score is True else body.score,
            "merge": dict if body.merge == "by_name" else body.merge,
            "timeout": within_limit(hosted, body.timeout),
        }
        self.task: asyncio.Task[Race] = asyncio.create_task(hosted.use().race(**rules))
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def next(self, questions: dict[tuple[str, str], "_Contest"]) -> dict[str, Any]:
        asking = asyncio.ensure_future(self._asking.get())
        await asyncio.wait([self.task, asking], return_when=asyncio.FIRST_COMPLETED)
        if asking.done():
            questions[key := (self._hosted.live.id, os.urandom(8).hex())] = self
            self.task.add_done_callback(lambda _: questions.pop(key, None))
            return {"question": key[1], "result": asking.result().model_dump(mode="json")}
        asking.cancel()
        race = self.task.result()
        return {
            "winner": race.winner,
            "results": {name: each.model_dump(mode="json") for name, each in race.results.items()},
            "scores": (await _packed(race.scores, "", "send the scores"))["value"],
            **await _packed(race.value, self._rich, "send the race's value"),
        }

    async def _ask(self, result: Result) -> Any:
        self.score = self._loop.create_future()
        self._asking.put_nowait(result)
        return await asyncio.wait_for(self.score, _FOR_A_SCORE)


async def _packed(value: Any, rich: str, action: str) -> dict[str, Any]:
    return await in_thread(carrying.pack, value, rich.split(","), action)


async def _unpacked(hosted: Hosted, value: Any, buffers: list[str], action: str) -> Any:
    return await in_thread(carrying.unpack, value, buffers, hosted.live.policy.memory_mb, action)
