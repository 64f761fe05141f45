"""The errors of a server, and how every error travels over HTTP."""

from typing import Any

from .. import errors
from ..errors import CallFailed, Closed, InvalidRequest, KernelPoolError, PoolBusy
from ..result import Result


class Unauthorized(InvalidRequest):
    """The token is missing or wrong."""


class Forbidden(InvalidRequest):
    """It asks for more than the server gives."""


class TooLarge(InvalidRequest):
    pass


class NotFound(Closed):
    pass


class NoFile(InvalidRequest):
    pass


class Draining(Closed):
    """The server is stopping."""


_STATUS: dict[type, int] = {
    Unauthorized: 401,
    Forbidden: 403,
    NoFile: 404,
    TooLarge: 413,
    InvalidRequest: 400,
    Draining: 503,
    Closed: 404,
    errors.CannotFork: 409,
    CallFailed: 422,
    PoolBusy: 429,
    KernelPoolError: 500,
}


def status_of(error: KernelPoolError) -> int:
    return next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)


def body_of(error: KernelPoolError) -> dict[str, Any]:
    """Jupyter's clients show `message`."""
    public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    body: dict[str, Any] = {"error": public.__name__, "message": str(error)}
    if isinstance(error, CallFailed):
        body["result"] = error.result.model_dump(mode="json")
    return body


def error_of(body: dict[str, Any]) -> KernelPoolError:
    name, message = body["error"], body["message"]
    if name == "CallFailed":
        return CallFailed(message, Result.model_validate(body["result"]))
    kind = getattr(errors, name, None)
    known = isinstance(kind, type) and issubclass(kind, KernelPoolError)
    return kind(message) if kind and known else KernelPoolError(message)
