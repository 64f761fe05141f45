"""Runs our own code in a Python kernel, unseen by hooks and the notebook, and reads its data."""

import io
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ..inside.protocol import MIB
from ..session.loading import NoAnswer
from ..session.session import AsyncSession
from ..workdir import transfer

SHELL = "__import__('IPython').get_ipython()"
_MAX_SIZE = 64 * MIB
# A lone surrogate, as from a file's name that is not UTF-8, would have all the data refused.
_SAVE = (
    "with open(path, 'w', encoding='utf-8', errors='replace') as file: "
    "__import__('json').dump(data, file, ensure_ascii=False)"
)

Shape = TypeVar("Shape", bound=BaseModel)


async def tell(session: AsyncSession, code: str) -> None:
    """The code must define no name."""
    async with session._turn():
        outcome = await session._context.run_internal(code)
    if outcome.status != "ok":
        raise NoAnswer(outcome.message[:300])


async def ask(session: AsyncSession, expression: str, shape: type[Shape]) -> Shape:
    """Its value, as JSON in the kernel's value file, to which the limits on output do not apply."""
    kernel, data = await session._state.ready(), io.BytesIO()
    try:
        path = await transfer.send(kernel, "", io.BytesIO())
        await tell(session, f"exec({_SAVE!r}, {{'path': {path!r}, 'data': {expression}}})")
        await transfer.fetch(kernel, "", data, _MAX_SIZE, "measure less at once")
        return shape.model_validate_json(data.getvalue())
    except OSError as error:
        raise NoAnswer(error.strerror) from None
    except ValidationError:
        raise NoAnswer("its data arrived malformed") from None
