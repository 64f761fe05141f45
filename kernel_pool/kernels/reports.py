"""What a sandbox says as it builds a kernel, and the error that this means."""

from pydantic import BaseModel, ConfigDict

from ..errors import InvalidRequest, KernelStartError

_KERNELS_NEED = ("ipykernel", "jupyter_client", "zmq", "tornado", "duckdb", "deno")


class UntestedIpykernel(Exception):
    """The text is its version."""


class Report(BaseModel):
    model_config = ConfigDict(defer_build=True)

    event: str
    names: frozenset[str] = frozenset()
    """The top-level modules that its preloads looked for."""
    noisy: bool = False
    """Its preloads printed something."""
    uncompiled: str | None = None
    """The folder of its packages, if they have no bytecode. A sandbox cannot save any."""
    error: str = ""
    message: str = ""
    missing: str | None = None
    module: str | None = None


def refusal(report: Report, python: str) -> Exception:
    """`python` is a path on the host, or a bare name in an image."""
    if report.event == "untested":
        return UntestedIpykernel(report.message[:40])
    in_image = "/" not in python
    where = "the image" if in_image else python
    problem = f"{report.error[:100]}: {report.message[:500]}"
    if report.module:
        return InvalidRequest(
            f"cannot preload {report.module[:200]} ({problem}); install it for {where}, "
            "or take it out of preload"
        )
    if in_image and report.missing in _KERNELS_NEED:
        return KernelStartError(
            f"the image has no {report.missing}; add the kernels with `kpool image build --base`"
        )
    if report.missing == "ipykernel":
        return KernelStartError(
            f"{python} has no ipykernel; install it ({python} -m pip install ipykernel), "
            "or name another interpreter with --python"
        )
    return KernelStartError(f"the kernel did not start on {where}: {problem}")
