"""Adds packages to a Python session that is running, and has no network."""

import tarfile
import tempfile
from pathlib import Path
from typing import IO

from ..errors import InvalidRequest, KernelStartError
from ..formats import requirements
from ..inside import boot
from ..policy import Policy
from ..tasks import in_thread
from ..workdir import transfer
from .hosted import Hosted
from .sessions import Sessions
from .tightening import tightened


async def add_packages(sessions: Sessions, hosted: Hosted, asked: Policy) -> None:
    """They are fetched as for a new session, and copied to where `%pip` would put them."""
    live = hosted.use()
    policy = tightened(live.policy, asked, sessions.allow_packages)
    new = set(policy.packages) - set(live.policy.packages) - hosted.added
    if not new:
        return
    main = live._state.main
    if not main.kernel.forked_python or policy._in_image or any(map(requirements.for_deno, new)):
        raise InvalidRequest(
            "only Python packages can join a Python session that is open; name a new session"
        )
    wanted = (*policy.packages, *sorted(hosted.added - set(policy.packages)))
    launcher = sessions.pool._launcher
    _, added = await launcher.describe(
        main.language, policy.model_copy(update={"packages": wanted})
    )
    assert added.python is not None
    with tempfile.TemporaryFile() as archive:
        await in_thread(_pack, added.python, archive)
        async with live._turn():
            try:
                path = await transfer.send(await live._state.ready(), "", archive)
            except OSError as error:
                raise KernelStartError(_failed(error.strerror)) from None
            module = f"__import__('sys').modules['{boot.NAME}.kernels.pip_magic']"
            done = await live._context.run_internal(f"{module}.adopt({path!r})", policy.timeout)
    if done.status != "ok":
        raise KernelStartError(_failed(done.message))
    hosted.added |= new


def _pack(folder: Path, archive: IO[bytes]) -> None:
    """A build may have left links. They are stored as links, and not followed."""
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder, ".")
    archive.seek(0)


def _failed(why: str | None) -> str:
    return f"the packages could not be copied in ({why}); name a new session, which needs no copy"
