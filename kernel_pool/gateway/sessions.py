"""The routes of sessions: their life, their branches and their files."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from starlette.types import Receive, Scope, Send

from ..errors import InvalidRequest
from ..formats import notebook_file
from ..policy import Policy
from ..service.hosted import Hosted
from ..service.refusals import NoFile
from ..session.values import Merge
from . import models
from .context import TheService, TheSession

router = APIRouter(prefix="/api/sessions", tags=["Sessions"])

_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string"}}}}


def shown_policy(policy: Policy) -> Policy:
    return policy.model_copy(update={"env": dict.fromkeys(policy.env)})


def _info(hosted: Hosted) -> models.SessionInfo:
    live = hosted.live
    return models.SessionInfo(
        id=live.id,
        name=live.name,
        language=live.language,
        policy=shown_policy(live.policy),
        parent=live.parent and live.parent.id,
        children=[each.id for each in live.children],
        busy=hosted.busy,
        pinned=live.pinned,
        read_only=live.read_only,
        left_behind=[*live.left_behind],
    )


@router.get("")
async def list_sessions(service: TheService) -> list[models.SessionInfo]:
    """Those of every door."""
    return [*map(_info, service.sessions.all())]


@router.post("", status_code=201)
async def open_session(
    service: TheService, body: models.NewSession | None = None
) -> models.SessionInfo:
    body = body or models.NewSession()
    return _info(await service.sessions.open(body.language, body.name, body.policy))


@router.get("/{session}")
async def get_session(hosted: TheSession) -> models.SessionInfo:
    return _info(hosted)


@router.delete("/{session}", status_code=204)
async def close_session(hosted: TheSession, service: TheService) -> None:
    """End its kernel and delete its private folders."""
    await service.sessions.close(hosted)


@router.post("/{session}/interrupt", status_code=204)
async def interrupt_session(hosted: TheSession) -> None:
    hosted.interrupt()


@router.post("/{session}/restart", status_code=204)
async def restart_session(hosted: TheSession) -> None:
    """Start a new kernel. The files stay."""
    await hosted.restart()


@router.post("/{session}/pin", status_code=204)
async def pin(hosted: TheSession, body: models.Pin | None = None) -> None:
    """A pinned session is not closed for being idle."""
    await hosted.live.pin(body is None or body.pinned)


@router.post("/{session}/fork", status_code=201)
async def fork(
    hosted: TheSession, service: TheService, body: models.Fork | None = None
) -> models.SessionInfo:
    """A new session with a copy of this one's state."""
    return _info(await service.sessions.fork(hosted, **dict(body or models.Fork())))


@router.post("/{session}/checkpoints", status_code=201)
async def checkpoint(
    hosted: TheSession, body: models.Replay | None = None
) -> models.CheckpointInfo:
    made = await hosted.use().checkpoint(replay=bool(body and body.replay))
    return models.CheckpointInfo(number=made.number, left_behind=[*made.left_behind])


@router.delete("/{session}/checkpoints/{number}", status_code=204)
async def release_checkpoint(hosted: TheSession, number: int) -> None:
    hosted.live._context.checkpoints.find(number).release()


@router.post("/{session}/rollback", status_code=204)
async def rollback(hosted: TheSession, body: models.Rollback | None = None) -> None:
    await hosted.use().rollback(hosted.live._context.checkpoints.find(body and body.checkpoint))


@router.post("/{session}/merge")
async def merge(hosted: TheSession, service: TheService, body: models.Merge) -> Merge:
    """Copy variables from another session."""
    other = service.sessions.find(body.other).use()
    return await hosted.use().merge(other, body.names, overwrite=body.overwrite)


@router.get("/{session}/notebook", response_model=dict[str, Any])
async def export_notebook(hosted: TheSession) -> Response:
    """Its cells so far, with their outputs."""
    notebook = notebook_file.serialize(await hosted.live.to_notebook())
    return Response(notebook, media_type="application/json")


@router.put("/{session}/files/{path:path}", status_code=201, openapi_extra={"requestBody": _BYTES})
async def upload(hosted: TheSession, path: str, request: Request) -> dict[str, str]:
    """Put the body in the working folder."""
    return {"name": await hosted.use().upload(await request.body(), path)}


@router.get("/{session}/files/{path:path}", response_class=Response, responses={200: _BYTES})
async def download(hosted: TheSession, path: str) -> Response:
    """A file of the working folder."""
    with contextlib.ExitStack() as cleanup:
        folder = tempfile.mkdtemp(prefix="kpool-download-")
        cleanup.callback(shutil.rmtree, folder)
        try:  # through the disk, so that a slow client holds neither memory nor the session
            saved = await hosted.use().download(path, Path(folder, "file"))
        except InvalidRequest as error:
            said = str(error).replace(f" to {Path(folder, 'file')}", "")
            raise (NoFile if "No such file" in said else InvalidRequest)(said) from None
        return _Download(saved, cleanup.pop_all())


class _Download(FileResponse):
    def __init__(self, path: Path, cleanup: contextlib.ExitStack) -> None:
        headers = {"content-disposition": "attachment", "content-security-policy": "sandbox"}
        super().__init__(path, headers=headers, media_type="application/octet-stream")
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._cleanup:
            await super().__call__(scope, receive, send)
