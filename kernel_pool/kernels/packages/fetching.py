"""Fetches a policy's packages ahead, in a sandbox, into folders that sessions mount read-only.

Wheels and Deno's imports need none of a package's code, so they are fetched with the network and
the user's index settings. A source distribution is built in a second sandbox, which has no
password, no shared cache, and only the public hosts and the index.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import shlex
import sys
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...errors import InvalidRequest, KernelStartError
from ...formats import requirements
from ...inside import owner
from ...inside.workdir import folders
from ...machine import cache_folder
from ...policy import Policy
from ...sandboxes import interpreter
from ...tasks import Tasks, in_thread
from ..languages import BOOT, deno_program
from ..stamps import Stamps
from . import indexes, project_indexes

log = logging.getLogger("kernel_pool")

TIMEOUT = 1800
_KEPT = 256
_NEEDS_A_BUILD = re.compile(r"no usable wheels|[Bb]uilding (from )?source|is disabled")

Run = Callable[[Policy, str], Awaitable[str | None]]
"""Runs a bash script under a policy. If that fails, it returns the end of what was printed."""


@dataclass(frozen=True)
class Added:
    python: Path | None = None
    """The folder with the packages that the environment lacks, for the front of `sys.path`."""
    deno: Path | None = None
    """The folder with Deno's imports, laid out as a DENO_DIR."""
    stamp: tuple[int, ...] = ()
    """Changes if one of the two folders is removed or made again."""

    def restamped(self) -> "Added":
        folders = (path for path in (self.python, self.deno) if path and path.exists())
        return replace(self, stamp=tuple(path.stat().st_ctime_ns for path in folders))


def uv() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        raise KernelStartError(
            f"uv is missing; install it: {sys.executable} -m pip install uv"
        ) from None


class Packages:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._tasks = Tasks()
        self._provided: dict[tuple[object, ...], tuple[asyncio.Task[Added], Stamps]] = {}

    async def provide(self, policy: Policy) -> Added:
        """Fetch the policy's packages once. A cancelled caller does not disturb the others."""
        if not policy.packages:
            return Added()
        project_indexes.check_project(policy)
        key = (policy.python, policy.packages, policy.sandbox)
        task, stamps = self._provided.get(key, (None, Stamps()))
        if task is None or (task.done() and (stamps.changed() or not _still_there(task))):
            if len(self._provided) >= _KEPT:
                self._provided.clear()
            user = interpreter.inspect(policy.python or sys.executable)
            wheels = filter(os.path.isabs, policy.packages)
            stamps = Stamps((), [*user.sites, *wheels, *indexes.files(user.prefix)])
            task = self._tasks.start(self._provide(policy))
            self._provided[key] = task, stamps
        await asyncio.wait([task])
        if task.cancelled():
            raise KernelStartError("the pool closed while its packages were being fetched")
        return task.result()

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()

    async def _provide(self, policy: Policy) -> Added:
        owner.remove_left_over_folders(str(cache_folder() / "packages"))
        deno = sorted(filter(requirements.for_deno, set(policy.packages)))
        python = sorted(set(policy.packages) - set(deno))
        try:
            async with asyncio.timeout(TIMEOUT):
                return Added(
                    await self._for_python(policy, python) if python else None,
                    await self._for_deno(policy, deno) if deno else None,
                ).restamped()
        except TimeoutError:
            raise KernelStartError(f"fetching the packages took over {TIMEOUT} s") from None

    async def _for_python(self, policy: Policy, wanted: list[str]) -> Path:
        user = interpreter.inspect(policy.python or sys.executable)
        installed = interpreter.distributions(user)
        index = indexes.for_python(user.prefix)
        files = [Path(name) for name in wanted if os.path.isabs(name)]
        stamps = [(info.st_size, info.st_mtime_ns) for info in map(Path.stat, files)]
        choices = (index.public_variables, index.public_config)
        folder = _folder("python", str(user.executable), installed, wanted, stamps, choices)
        if folder.exists():
            return folder
        log.warning("kpool: fetching %s", indexes.without_passwords(", ".join(wanted)))
        if not any(name.startswith("ipykernel-") for name in installed):
            wanted = [*wanted, "ipykernel"]
        read = [Path(uv()), *files, *index.readable()]

        async def attempt(cache: Path, *flags: str, **grants: Any) -> str | None:
            with _staged(folder) as (target, keep):
                cache.mkdir(parents=True, exist_ok=True)
                command = [str(user.executable), BOOT, "packages.installer", uv(), str(target)]
                command += ["--cache-dir", str(cache), "--compile-bytecode", *flags, "--", *wanted]
                sandbox = _fetching(policy, write=[target, cache], **grants)
                if (problem := await self._run(sandbox, shlex.join(command))) is None:
                    keep()
                return problem

        logins, private = index.logins()
        trusting = {"env": index.variables | logins, "read": [*read, *private]}
        problem = await attempt(cache_folder() / "uv", "--no-build", network=True, **trusting)
        if problem and _NEEDS_A_BUILD.search(problem) and not index.has_token():
            # The same indexes, or a public package could take the place of a private one.
            with _staged(folder) as (scratch, _):
                (scratch / "uv.toml").write_text(index.public_config, encoding="utf-8")
                problem = await attempt(
                    scratch,
                    allow_hosts=["*", *await in_thread(index.addresses)],
                    oci_runtime=policy.oci_runtime,
                    env={**index.public_variables, "UV_CONFIG_FILE": str(scratch / "uv.toml")},
                    read=read,
                )
        if problem:
            raise _failure(wanted, problem)
        return folder

    async def _for_deno(self, policy: Policy, wanted: list[str]) -> Path:
        deno = deno_program()
        folder = _folder("deno", deno, os.stat(deno).st_size, wanted, indexes.for_deno())
        if folder.exists():
            return folder
        log.warning("kpool: fetching %s", ", ".join(wanted))
        npm, read = indexes.npm_settings(), [deno]
        passed = indexes.proxies() | indexes.for_deno()
        passed |= {"NO_COLOR": "1", "DENO_TLS_CA_STORE": "mozilla,system"}
        if os.path.isfile(cert := os.path.abspath(os.path.expanduser(npm.pop("cafile", "")))):
            passed["DENO_CERT"] = cert
            read.append(cert)
        passed["KPOOL_NPMRC"] = indexes.as_npmrc(npm)
        # Without --allow-scripts, Deno runs nothing of a package's.
        script = (
            f'printf %s "$KPOOL_NPMRC" > ~/.npmrc; {shlex.join([deno, "cache", "-q", *wanted])}'
        )
        with _staged(folder) as (target, keep):
            env = passed | {"DENO_DIR": str(target)}
            sandbox = _fetching(policy, network=True, read=read, write=[target], env=env)
            if problem := await self._run(sandbox, script):
                raise _failure(wanted, problem)
            keep()
        return folder


def _still_there(task: asyncio.Task[Added]) -> bool:
    return not (task.cancelled() or task.exception()) and task.result() == task.result().restamped()


def _fetching(policy: Policy, **grants: Any) -> Policy:
    roomy = {"memory_mb": 16384, "disk_mb": 16384, "processes": 4096, "output_mb": 0.1}
    return Policy(sandbox=policy.sandbox, python=policy.python, **roomy, **grants)


def _folder(kind: str, *contents: object) -> Path:
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()[:24]
    return cache_folder() / "packages" / f"{kind}-{digest}"


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """A folder to fill, and a call that gives it the name `folder`.

    The sandbox is granted that folder and not its parent, so it cannot put a link in its place.
    """
    staging = folder.with_name(owner.new_name())
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise InvalidRequest(
            f"cannot keep packages in {folder.parent}: {error.strerror}; set XDG_CACHE_HOME"
        ) from None

    def keep() -> None:
        try:
            staging.rename(folder)
        except OSError:
            if not folder.exists():  # or another process has just made the same
                raise

    try:
        yield staging, keep
    finally:
        folders.remove(str(staging))


def _failure(wanted: list[str], printed: str) -> InvalidRequest:
    reason = re.sub(r"[\s×╰─▶├│]+", " ", printed).strip()  # noqa: RUF001
    return InvalidRequest(
        indexes.without_passwords(f"cannot fetch {', '.join(wanted)}: {reason[-600:].rstrip('.')}")
        + "; check the names and versions, and that this machine can reach its index"
    )
