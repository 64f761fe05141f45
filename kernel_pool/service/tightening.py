"""A client may ask for less than the server's policy, and never for more."""

from typing import Any

from ..formats import requirements
from ..policy import Policy
from ..sandboxes.grants import opens_more
from .refusals import Forbidden

_LIMITS = ("timeout", "memory_mb", "cpus", "processes", "disk_mb", "output_mb")


def tightened(ours: Policy, asked: Policy, allow_packages: bool) -> Policy:
    """Fields that the client did not set are the server's."""
    changes = {name: getattr(asked, name) for name in asked.model_fields_set}
    if changes.get("sandbox") == "auto":
        del changes["sandbox"]
    for name, value in changes.items():
        if (rule := _broken_rule(ours, name, value, allow_packages)) is not None:
            raise Forbidden(
                f"this {name} would loosen the server's policy; {rule}, or start the server with it"
            )
    if "env" in changes:
        changes["env"] = {name: ours.env[name] for name in changes["env"]}
    chosen = ours.model_copy(update=changes)
    if changes.keys() & {"read", "write", "workdir"} and (path := opens_more(chosen, ours)):
        raise Forbidden(f"this policy would make {path} writable; keep it in read")
    return chosen


def _broken_rule(ours: Policy, name: str, value: Any, allow_packages: bool) -> str | None:
    have = getattr(ours, name)
    if name in _LIMITS:
        fits = have is None or (value is not None and value <= have)
        return None if fits else f"ask for {have:g} at most"
    if name == "packages" and allow_packages:
        fits = all(each in have or requirements.is_by_name(each) for each in value)
        return None if fits else "name packages of the server's index"
    if name == "env":
        fits = all(key in have and text in (None, have[key]) for key, text in value.items())
        return None if fits else f"choose among its variables ({', '.join(have) or 'none'})"
    if name == "allow_hosts" and ours.network:
        return None
    if isinstance(have, tuple):
        # Not a path below one of them, which a cell could turn into a link to anywhere.
        known = [*have, *ours.write, *filter(None, [ours.workdir])] if name == "read" else have
        fits = set(value) <= set(known)
        return None if fits else f"choose among its own ({', '.join(map(str, known)) or 'none'})"
    gives_up = name in ("network", "workdir") and not value
    return None if gives_up or value == have else "leave it out"
