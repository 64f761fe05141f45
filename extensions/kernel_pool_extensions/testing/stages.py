"""The host's side of `inside/launcher.py`."""

import logging
from typing import Any, TypeVar

from kernel_pool import AsyncSession, sdk
from kernel_pool.sdk.text import inert

from .answers import Answer
from .subject import Subject

A = TypeVar("A", bound=Answer)

_log = logging.getLogger("kernel_pool")


class Stages:
    def __init__(self, session: AsyncSession, subject: Subject) -> None:
        self._session, self._subject = session, subject

    async def run(
        self, stage: str, shape: type[A], hash_seed: int, seconds: float, **more: Any
    ) -> A:
        """Importing the module may take a cell's time on top of `seconds`."""
        subject, policy = self._subject, self._session.policy
        order = {
            "stage": stage,
            "seconds": seconds,
            "module": subject.module,
            "file": subject.path,
            "source": None if subject.path else subject.text,
            "paths": subject.folders,
            "memory_mb": min(400, policy.memory_mb // 3),
            **more,
        }
        patience = seconds + (policy.timeout or 600)
        inside = await sdk.load(self._session, f"{__package__}.inside")
        try:
            answer = await inside.call(
                "launcher.run", order, hash_seed, patience, shape=shape, timeout=patience + 30
            )
        except sdk.NoAnswer as error:
            return shape(failure=str(error))
        if answer.log:
            log = sdk.mask(answer.log, sdk.secrets_of(self._session))
            _log.debug("test generation, %s: %s", stage, inert(log))
        return answer
