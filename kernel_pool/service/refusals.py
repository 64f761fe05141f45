"""What a server refuses, and how its errors travel over HTTP.

A client may ask for less than the server's policy gives, and never for more.
"""

from typing import Any

from .. import errors
from ..errors import CallFailed, Closed, InvalidRequest, KernelPoolError, PoolBusy
from ..formats import requirements
from ..policy import Policy
from ..result import Result
from ..sandboxes.grants import opens_more
from ..session.run import time_limit
from ..workdir.transfer import NoFile

_LIMITS = ("timeout", "memory_mb", "cpus", "processes", "disk_mb", "output_mb")


class Unauthorized(InvalidRequest):
    """The token is missing or wrong."""


class Forbidden(InvalidRequest):
    """The request asks for more than the server gives."""


class TooLarge(InvalidRequest):
    """The request is over a limit of size."""


class NotFound(Closed):
    """The server has no such session, cell or kernel."""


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
    """The error as a JSON object. Jupyter's clients show its `message`."""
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


def narrowed(ours: Policy, asked: Policy, allow_packages: bool) -> Policy:
    """The server's policy with the fields that the client has set. None may loosen it."""
    changes = {name: getattr(asked, name) for name in asked.model_fields_set}
    if changes.get("sandbox") == "auto":
        del changes["sandbox"]
    for name, value in changes.items():
        if remedy := _remedy(ours, name, value, allow_packages):
            problem = f"this {name} would loosen the server's policy"
            raise Forbidden(f"{problem}; {remedy}, or start the server with it")
    if "env" in changes:
        changes["env"] = {name: ours.env[name] for name in changes["env"]}
    chosen = ours.model_copy(update=changes)
    if changes.keys() & {"read", "write", "workdir"} and (path := opens_more(chosen, ours)):
        raise Forbidden(f"this policy would make {path} writable; keep it in read")
    return chosen


def within_limit(policy: Policy, timeout: float | None) -> float | None:
    """The seconds that a client's cell may take. It cannot ask for more than the session has."""
    most = policy.timeout
    if most and timeout and timeout > most:
        raise Forbidden(f"this timeout would loosen the session's policy; ask for {most:g} at most")
    return time_limit(timeout, policy)


def _remedy(ours: Policy, name: str, value: Any, allow_packages: bool) -> str | None:
    """What the client must do about a field that would loosen the policy. None if it would not."""
    have = getattr(ours, name)
    if name in _LIMITS:
        fits = have is None or (value is not None and value <= have)
        return None if fits else f"ask for {have:g} at most"
    if name == "packages" and allow_packages:
        fits = all(each in have or requirements.is_by_name(each) for each in value)
        return None if fits else "name packages of the server's index"
    if isinstance(have, tuple) or name == "env":
        return _remedy_for_grants(ours, name, value)
    gives_up = name in ("network", "workdir") and not value
    return None if gives_up or value == have else "leave it out"


def _remedy_for_grants(ours: Policy, name: str, value: Any) -> str | None:
    """The same, for a field that lists what is granted. The client may choose among the entries."""
    have = getattr(ours, name)
    if name == "env":
        fits = all(key in have and text in (None, have[key]) for key, text in value.items())
        return None if fits else f"choose among its variables ({', '.join(have) or 'none'})"
    if name == "allow_hosts" and ours.network:
        return None
    # Not a path below one of them, which a cell could turn into a link to anywhere.
    known = [*have, *ours.write, *filter(None, [ours.workdir])] if name == "read" else have
    fits = set(value) <= set(known)
    return None if fits else f"choose among its own ({', '.join(map(str, known)) or 'none'})"
