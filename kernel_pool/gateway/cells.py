"""The routes that run cells."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from ..result import Result
from ..service.jobs import Job
from ..service.refusals import TooLarge
from ..service.running import Service
from ..session.run import MAX_INPUT
from ..session.run import Request as CellRequest
from . import models
from .context import TheService

router = APIRouter(prefix="/api", tags=["Cells"])

_OWNER = "http"
After = Annotated[
    int | None, Query(ge=0, description="Outputs seen so far. Without it, none are sent early.")
]
Wait = Annotated[float, Query(ge=0, le=60, description="Seconds to wait for news.")]


@router.post("/execute", response_model=Result)
async def execute(body: models.Execute, request: Request, service: TheService) -> Response:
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


@router.post("/cells", response_model=models.CellState)
async def start_cell(
    body: models.NewCell, service: TheService, after: After = None, wait: Wait = 0
) -> Response:
    """Start a cell that goes on if the connection drops."""
    job = service.jobs.get(_OWNER, body.id or "") or await _start(service, body, body.id)
    return await _state(job, after, wait)


@router.get("/cells/{id}", response_model=models.CellState)
async def poll_cell(id: str, service: TheService, after: After = None, wait: Wait = 0) -> Response:
    """Its outputs since the last call, and its result once it has one."""
    return await _state(service.jobs.find(_OWNER, id), after, wait)


@router.delete("/cells/{id}", status_code=204)
async def stop_cell(id: str, service: TheService) -> None:
    """Stop it, as at a timeout."""
    service.jobs.find(_OWNER, id).stop()


async def _start(service: Service, body: models.Execute, id: str | None) -> Job:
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
    return _json(models.CellState.model_construct(**state))


def _json(model: Any) -> Response:
    return Response(model.model_dump_json(), media_type="application/json")
