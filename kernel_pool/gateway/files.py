"""The routes that move a session's files. A folder travels as a tar file.

Both ways go through a temporary folder, so that a slow client holds neither memory nor the session.
"""

import asyncio
import contextlib
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..errors import InvalidRequest
from ..inside.protocol import MIB
from ..service.refusals import TooLarge
from ..session.control import Control
from ..session.session import AsyncSession
from ..tasks import in_thread
from ..workdir import archives, transfer
from ..workdir.landing import Landing
from .sessions import TheSession

router = APIRouter(prefix="/api/sessions", tags=["Sessions"])

_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string"}}}}
_HEADERS = {"content-disposition": "attachment", "content-security-policy": "sandbox"}
_SILENCE = 120  # seconds

# One upload at a time for each session, which bounds what waits on the server's disk.
_turns: "weakref.WeakKeyDictionary[AsyncSession, asyncio.Lock]" = weakref.WeakKeyDictionary()


@router.put("/{session}/files/{path:path}", status_code=201, openapi_extra={"requestBody": _BYTES})
async def upload(
    hosted: TheSession,
    path: str,
    request: Request,
    folder: Annotated[bool, Query(description="The body is a tar file of the folder.")] = False,
    mode: Annotated[str, Query(pattern="^[0-7]{3}$", description="A file's, in octal.")] = "644",
) -> dict[str, str]:
    """Save the request's body as a file or a folder, of up to the session's `disk_mb`."""
    name, limit = transfer.checked_name(path), hosted.use().policy.disk_mb * MIB
    async with _turns.setdefault(hosted.live, asyncio.Lock()):
        with _temporary_folder() as temporary, transfer.explained(f"upload {name}"):
            source = temporary / "body"
            await _receive(request, source, limit, archives.MAX_OVERHEAD * folder)
            if folder:
                source = await _unpacked(source, limit)
            else:
                source.chmod(int(mode, 8) | 0o600)
            return {"name": await hosted.use().upload(source, name)}


@router.get("/{session}/files/{path:path}", response_class=Response, responses={200: _BYTES})
async def download(
    hosted: TheSession,
    path: str,
    folder: Annotated[bool, Query(description="If it is a folder, send a tar file.")] = False,
) -> Response:
    """A file, with its mode in the header `kpool-mode`, or a folder."""
    live = hosted.use()
    if not folder:
        await Control(live).refuse_folder(path)
    with contextlib.ExitStack() as cleanup:
        to = cleanup.enter_context(_temporary_folder()) / "saved"
        try:
            await live.download(path, to)
        except InvalidRequest as error:
            raise type(error)(str(error).replace(f" to {to}", "")) from None
        if stat.S_ISDIR(mode := to.lstat().st_mode):
            chunks = archives.packed(str(to), await in_thread(transfer.entries_of, str(to)))
            answer = StreamingResponse(chunks, headers=_HEADERS, media_type=archives.MEDIA_TYPE)
        else:
            headers = {**_HEADERS, "kpool-mode": f"{mode & 0o777:03o}"}
            answer = FileResponse(to, headers=headers, media_type="application/octet-stream")
        return _CleaningUp(answer, cleanup.pop_all())


async def _receive(request: Request, path: Path, limit: int, overhead: int) -> None:
    def check(size: int) -> None:
        if size > limit + overhead:
            raise TooLarge(f"the upload is over the session's {limit >> 20} MB; raise disk_mb")

    length, chunks = request.headers.get("content-length", ""), request.stream()
    check(int(length) if length.isdecimal() else 0)
    with path.open("xb") as file:
        try:
            while chunk := await asyncio.wait_for(anext(chunks, b""), _SILENCE):
                check(file.tell() + len(chunk))
                file.write(chunk)
        except (TimeoutError, ClientDisconnect):
            raise InvalidRequest("the upload stopped before its end; send it again") from None


async def _unpacked(archive: Path, limit: int) -> Path:
    folder = archive.with_name("folder")
    with archive.open("rb") as file, Landing(folder, limit, any_links=True).whole() as landing:
        await archives.unpack(file, landing)
    archive.unlink()
    return folder


@contextlib.contextmanager
def _temporary_folder() -> Iterator[Path]:
    folder = os.path.realpath(tempfile.mkdtemp(prefix="kpool-transfer-"))
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class _CleaningUp(Response):
    """Sends another response, and then cleans up, even if the client has gone."""

    def __init__(self, answer: Response, cleanup: contextlib.ExitStack) -> None:
        super().__init__()
        self._answer, self._cleanup = answer, cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._cleanup:
            await self._answer(scope, receive, send)
