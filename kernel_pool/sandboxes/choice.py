"""Which sandboxes there are, and which of them a policy tries."""

import functools
import sys

from .. import plugins
from ..errors import InvalidRequest, SandboxUnavailable, did_you_mean
from ..policy import Policy
from . import docker
from .base import ForkingSandbox, Sandbox, Unconfined

FORKING = ("bubblewrap", "process", "none")
BUILT_IN = ("bubblewrap", "process", "docker", "none")


def names() -> list[str]:
    return [*BUILT_IN, *sorted(plugins.names(plugins.SANDBOXES) - {"auto", *BUILT_IN})]


def candidates(policy: Policy) -> tuple[str, ...]:
    """The names of the sandboxes that the policy allows, in the order to try them."""
    name = policy.sandbox
    if name not in ("auto", *BUILT_IN) and name not in (known := names()):
        raise InvalidRequest(
            f"unknown sandbox {name!r}{did_you_mean(name, known)}; use auto, {', '.join(known)}"
        )
    if policy.image or policy.oci_runtime:
        if name not in ("auto", "docker"):
            flag = "--image" if policy.image else "--oci-runtime"
            raise InvalidRequest(f"{flag} is for the docker sandbox, not {name}; leave one out")
        return ("docker",)
    if sys.platform == "linux":
        return ("bubblewrap", "process", "docker") if name == "auto" else (name,)
    if name not in ("auto", "docker"):
        raise SandboxUnavailable(f"the {name} sandbox needs Linux; use --sandbox docker")
    return ("docker",)


@functools.cache
def forking(name: str) -> ForkingSandbox:
    """The built-in sandbox of this name. Its module is imported late, as it loads only on Linux."""
    from .bubblewrap import Bubblewrap
    from .process import Process

    return {box.name: box for box in (Bubblewrap(), Process(), Unconfined())}[name]


@functools.cache
def registered(name: str) -> Sandbox:
    found = plugins.load(plugins.SANDBOXES, name, "sandbox")
    sandbox = found() if isinstance(found, type) else found
    if not isinstance(sandbox, Sandbox):
        raise InvalidRequest(
            f"the sandbox {name!r} lacks command, unenforced or remedy; update its package"
        )
    return sandbox


def remedy(name: str) -> str:
    if name == "docker":
        return docker.REMEDY
    return (forking(name) if name in FORKING else registered(name)).remedy


def unavailable(refusals: dict[str, str]) -> SandboxUnavailable:
    """The error for a host where no sandbox starts. Each reason comes with a remedy."""
    reasons = (
        f"{name}: {why}"
        + (
            ""
            if "; " in why or (name == "docker" and "engine: " not in why)
            else f" ({remedy(name)})"
        )
        for name, why in refusals.items()
    )
    return SandboxUnavailable(
        f"no sandbox works here, so nothing ran. {'; '.join(reasons)}. See `kpool doctor`",
        refusals,
    )
