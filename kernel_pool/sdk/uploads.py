"""Puts many files in a session at once."""

import tempfile
from pathlib import Path

from ..errors import InvalidRequest
from ..inside import unpacking
from ..session.loading import NoAnswer, load
from ..session.session import AsyncSession
from ..tasks import in_thread
from ..workdir.copies import Entries, pack
from ..workdir.transfer import checked
from .sessions import Details

_UNPACK_TIMEOUT = 600


async def upload_files(session: AsyncSession, entries: Entries, to: str) -> None:
    """Put the entries in `to`, a new folder in the working folder of a Python session."""
    if Details(session).dialect != "python":
        raise InvalidRequest(f"upload_files needs a Python session, not {session.language}")
    folder = checked(to)
    with tempfile.TemporaryDirectory(prefix="kpool-") as temporary:
        await in_thread(pack, entries, archive := Path(temporary, "kpool-files.tar"))
        uploaded = await session.upload(archive)
    try:
        loaded = await load(session, unpacking.__name__)
        await loaded.call("unpack", uploaded, folder, timeout=_UNPACK_TIMEOUT)
    except NoAnswer as error:
        raise InvalidRequest(f"cannot upload the files to {to}: {error}") from None
