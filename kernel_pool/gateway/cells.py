"""The routes that run cells and races."""

import asyncio
import os
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from ..policy import Policy
from ..result import Output, Result
from ..service.methods import Body, Timeout, pack, unpack
from ..service.refusals import NotFound, TooLarge, within_limit
from ..service.service import Job, Service
from ..service.sessions import Hosted
from ..session.race import Race
from ..session.run import MAX_INPUT
from ..session.run import Request as CellRequest
from ..tasks import in_thread
from .guard import AnyText
from .sessions import Rich, TheService, TheSession

router = APIRouter(prefix="/api", tags=["Cells"])

_OWNER = "http"
After = Annotated[
    int | None, Query(ge=0, description="Outputs seen so far. Without it, none are sent early.")
]
Wait = Annotated[float, Query(ge=0, le=60, description="Seconds to wait for news.")]


_FOR_A_SCORE = 300  # seconds


class Execute(Body):
    code: str
    language: str | None = None
    """The default is the session's language, or else Python."""
    session: str | None = None
    """An id, or a name, which opens that session if need be. Without one, no state is kept."""
    stdin: str | None = None
    timeout: Timeout = None
    """Seconds for the cell, which may not exceed the session's limit."""
    atomic: bool = False
    """If the cell fails, put the variables back."""
    replay: bool = False
    policy: Policy | None = None
    """The fields of the server's policy to tighten."""


class NewCell(Execute):
    id: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")] | None = None
    """A handle of your choice. If you send it again, you get that cell and nothing runs."""


class CellState(Body):
    id: str
    outputs: list[Output]
    """The cell's outputs, without the first `after` of them."""
    next: int
    """The value to pass as `after` in the next call."""
    result: Result | None
    """Null while the cell runs."""


class RaceArguments(Body):
    paths: dict[str, str]
    select: str = "fastest"
    score: str | Literal[True] | None = None
    """An expression, or true to be asked for each candidate's score."""
    merge: bool | Literal["by_name"] = False
    adopt: bool = False
    timeout: Timeout = None
    replay: bool = False
    """Let a kernel that cannot fork run its cells again."""


class Score(Body):
    score: Any


@router.post("/execute", response_model=Result)
async def execute(body: Execute, request: Request, service: TheService) -> Response:
    """Run a cell, and wait for its result. A cell that fails is a result with status 200."""
    job = await _start(service, body, None)
    service.jobs.forget(_OWNER, job)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([job.task, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
    if not job.task.done():  # the client has gone
        if job.once:
            service.sessions.close(job.hosted)
        return Response(status_code=499)
    await job.wait(None)
    return _json(job.result())


@router.post("/cells", response_model=CellState)
async def start_cell(
    body: NewCell, service: TheService, after: After = None, wait: Wait = 0
) -> Response:
    """Start a cell that goes on if the connection drops."""
    job = service.jobs.get(_OWNER, body.id or "") or await _start(service, body, body.id)
    return await _state(job, after, wait)


@router.get("/cells/{id}", response_model=CellState)
async def poll_cell(id: str, service: TheService, after: After = None, wait: Wait = 0) -> Response:
    """A cell's outputs since the last call, and its result once it has one."""
    return await _state(service.jobs.find(_OWNER, id), after, wait)


@router.delete("/cells/{id}", status_code=204)
async def stop_cell(id: str, service: TheService) -> None:
    """Stop the cell, as a timeout would."""
    service.jobs.find(_OWNER, id).stop()


async def _start(service: Service, body: Execute, id: str | None) -> Job:
    if max(len(body.code), len(body.stdin or "")) > MAX_INPUT:
        raise TooLarge(f"code and stdin may have {MAX_INPUT:,} characters; put data in a file")
    once = body.session is None
    hosted = await service.sessions.open(body.language, body.session, body.policy)
    if started := service.jobs.get(_OWNER, id or ""):  # by a retry, while the session opened
        if once:
            service.sessions.close(hosted)
        return started
    request = CellRequest(body.timeout, body.stdin, None, atomic=body.atomic, replay=body.replay)
    return service.jobs.start(hosted, body.code, request, once=once, owner=_OWNER, id=id or "")


async def _state(job: Job, after: int | None, wait: float) -> Response:
    await job.wait(wait, after)
    outputs = [] if after is None else job.outputs[after:]
    state = {"id": job.id, "outputs": outputs, "next": len(job.outputs), "result": job.result()}
    return _json(CellState.model_construct(**state))


def _json(model: Any) -> Response:
    return Response(model.model_dump_json(), media_type="application/json")


@router.post("/sessions/{session}/race")
async def race(hosted: TheSession, body: RaceArguments, request: Request, rich: Rich = "") -> Any:
    """Run each cell on a branch. The answer has `winner`, `results`, `scores` and `value`.

    With `score: true` it first has `question` and a `result`, for each candidate that succeeded.
    """
    contest = _Contest(hosted, body, rich)
    return AnyText(await contest.next(request.app.state.questions))


@router.post("/sessions/{session}/race/{question}")
async def answer(hosted: TheSession, question: str, body: Score, request: Request) -> Any:
    """Give a candidate's score. The answer has the same form as the race's."""
    score = await in_thread(unpack, dict(body), ["score"], hosted.live.policy, "use the score")
    contest = _take(request, hosted, question)  # only now, so that a bad score leaves it open
    contest.score.set_result(score["score"])
    return AnyText(await contest.next(request.app.state.questions))


@router.delete("/sessions/{session}/race/{question}", status_code=204)
async def abandon_race(hosted: TheSession, question: str, request: Request) -> None:
    _take(request, hosted, question).task.cancel()


def _take(request: Request, hosted: Hosted, question: str) -> "_Contest":
    contest = request.app.state.questions.pop((hosted.live.id, question), None)
    if contest is None or contest.score.done():
        raise NotFound(f"no race is waiting for that score; one waits for {_FOR_A_SCORE} s")
    return contest


class _Contest:
    """A race whose scoring function is on the client."""

    def __init__(self, hosted: Hosted, body: RaceArguments, rich: str) -> None:
        self._hosted, self._rich = hosted, rich.split(",")
        self._loop = asyncio.get_running_loop()
        self._asking: asyncio.Queue[Result] = asyncio.Queue()
        self.score: asyncio.Future[Any] = self._loop.create_future()
        rules: dict[str, Any] = dict(body) | {
            "score": self._ask if body.score is True else body.score,
            "merge": dict if body.merge == "by_name" else body.merge,
            "timeout": within_limit(hosted.live.policy, body.timeout),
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
        scores = await in_thread(pack, {"scores": race.scores}, (), "send the scores")
        value = await in_thread(pack, {"value": race.value}, self._rich, "send the race's value")
        return {
            "winner": race.winner,
            "results": {name: each.model_dump(mode="json") for name, each in race.results.items()},
            "scores": scores["scores"],
            **value,
        }

    async def _ask(self, result: Result) -> Any:
        self.score = self._loop.create_future()
        self._asking.put_nowait(result)
        return await asyncio.wait_for(self.score, _FOR_A_SCORE)
