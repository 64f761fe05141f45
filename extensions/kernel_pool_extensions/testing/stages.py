"""The host's side of `inside/launcher.py`."""

import functools
import logging
from pathlib import Path
from typing import Any, TypeVar

from kernel_pool import AsyncSession, sdk
from kernel_pool.runner import probes
from kernel_pool.sandboxes.grants import INSIDE
from kernel_pool.sdk.project import sandbox_path
from kernel_pool.sdk.text import inert

from .answers import Answer
from .subject import Subject

A = TypeVar("A", bound=Answer)

_LAUNCHER = f"{probes.SHELL}.kpool_testing"
_log = logging.getLogger("kernel_pool")


@functools.cache
def _modules() -> dict[str, str]:
    paths = [*sorted(Path(__file__).with_name("inside").glob("*.py")), INSIDE / "sdk/arcs.py"]
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


class Stages:
    def __init__(self, session: AsyncSession, subject: Subject) -> None:
        self._session, self._subject = session, subject

    async def install(self) -> None:
        source = None if self._subject.path else self._subject.text
        code = "exec(modules['launcher']); shell.kpool_testing = Launcher(modules, source)"
        names = f"{{'shell': {probes.SHELL}, 'modules': {_modules()!r}, 'source': {source!r}}}"
        await probes.tell(self._session, f"exec({code!r}, {names})")

    async def run(
        self, stage: str, shape: type[A], hash_seed: int, seconds: float, **more: Any
    ) -> A:
        """Importing the module may take a cell's time on top of `seconds`."""
        subject, policy = self._subject, self._session.policy
        order = {
            "stage": stage,
            "seconds": seconds,
            "module": subject.module,
            "file": subject.path and sandbox_path(subject.path),
            "paths": [sandbox_path(folder) for folder in subject.folders],
            "memory_mb": min(400, policy.memory_mb // 3),
            **more,
        }
        patience = seconds + (policy.timeout or 600)
        code = f"{_LAUNCHER}.run{(order, hash_seed, patience)!r}"
        result = await sdk.run_hidden(self._session, code, timeout=patience + 30)
        if result.stderr:
            _log.debug("test generation, %s: %s", stage, inert(result.stderr))
        if not result.ok:
            return shape(failure=result.message[:500])
        try:
            return await probes.ask(self._session, f"{_LAUNCHER}.answer", shape)
        except probes.NoAnswer as error:
            return shape(failure=str(error))
