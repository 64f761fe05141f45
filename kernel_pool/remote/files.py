"""Streams files and folders to and from a gateway's session. `base` is that session's route."""

import re
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from urllib.parse import quote

from ..inside.protocol import Entry
from ..workdir import archives, transfer
from ..workdir.landing import check_size
from ..workdir.transfer import StrPath
from .connection import Connection


async def upload(
    http: Connection, base: str, source: StrPath | bytes, name: StrPath | None, limit: int
) -> str:
    async with transfer.opened(source, name) as sent:
        top = sent.entries[0]
        check_size(top.size, limit)
        if sent.folder:
            chunks, query = archives.packed(sent.folder, sent.entries), {"folder": True}
        else:
            chunks, query = sent.chunks(top), {"mode": f"{top.mode & 0o777:03o}"}
        return (await http.call("PUT", _route(base, sent.name), _flowing(chunks), **query))["name"]


async def download(http: Connection, base: str, name: StrPath) -> bytes:
    with transfer.explained(f"download {(name := transfer.checked_name(name))}"):
        async with http.stream("GET", _route(base, name)) as answer:
            return await answer.aread()


async def download_to(http: Connection, base: str, name: StrPath, to: StrPath, limit: int) -> Path:
    """The server is trusted no more than its sandbox is."""
    with transfer.explained(f"download {(name := transfer.checked_name(name))}"):
        route = _route(base, name)
    async with http.stream("GET", route, folder=True) as answer:
        is_folder = answer.headers.get("content-type") == archives.MEDIA_TYPE
        with transfer.saving(name, to, limit, is_folder) as (landing, target):
            if is_folder:
                beside = target if target.is_dir() else target.parent
                with tempfile.TemporaryFile(dir=beside) as tar:
                    async for data in answer.aiter_bytes():
                        check_size(tar.tell() - archives.MAX_OVERHEAD, limit)
                        tar.write(data)
                    tar.seek(0)
                    await archives.unpack(tar, landing)
            else:
                mode = re.fullmatch("[0-7]{3}", answer.headers.get("kpool-mode", ""))
                landing.add(Entry("", "file", int(mode[0], 8) if mode else 0o644))
                async for data in answer.aiter_bytes():
                    landing.write(data)
    return target


def _route(base: str, name: str) -> str:
    """Dots are escaped too, or `.` would be dropped from the address."""
    return f"{base}/files/{quote(name).replace('.', '%2E').replace('/', '%2F', name[0] == '/')}"


async def _flowing(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk
