"""The environment variables of a sandbox."""

import getpass
import math
import os
from collections.abc import Callable
from pathlib import Path

from ..errors import InvalidRequest
from ..policy import Policy
from .interpreter import Interpreter

THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
CERTIFICATES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
)
# These describe the machine, and hold no secret.
_INHERITED = (
    *("CI", "LANG", "LANGUAGE", "TZ", "LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
    *THREAD_COUNTS,
    *CERTIFICATES,
)


def variables(
    policy: Policy, interpreter: Interpreter, visible: Callable[[str], bool]
) -> dict[str, str]:
    host = os.environ
    env = {"LANG": "C.UTF-8", "USER": _user(), "LOGNAME": _user()}
    env |= {name: host[name] for name in host if name in _INHERITED or name.startswith("LC_")}
    if dict(interpreter.variables).get("CONDA_PREFIX"):
        # Activation scripts point libraries at their data: GDAL_DATA, PROJ_DATA, JAVA_HOME.
        inside = f"{interpreter.prefix}/"
        env |= {name: host[name] for name in host if host[name].startswith(inside)}
        env = {name: value for name, value in env.items() if name not in ("_", "PWD", "OLDPWD")}
    env |= interpreter.variables

    folders = [str(interpreter.executable.parent), *os.get_exec_path(), "/usr/bin", "/bin"]
    usable = (path for path in dict.fromkeys(folders) if Path(path).is_absolute() and visible(path))
    env["PATH"] = os.pathsep.join(usable)
    if (shell := host.get("SHELL")) and visible(shell):
        env["SHELL"] = shell
    return _with_policy(env, policy)


def image_variables(policy: Policy) -> dict[str, str]:
    """The variables in a user's image, which has its own `PATH` and may lack the host's locale."""
    env = {"LANG": "C.UTF-8", "USER": _user(), "LOGNAME": _user()}
    env |= {name: os.environ[name] for name in ("CI", "TZ") if name in os.environ}
    return _with_policy(env, policy)


def _with_policy(env: dict[str, str], policy: Policy) -> dict[str, str]:
    host = os.environ
    # Each library starts a thread for each core, and threads count as processes.
    threads = min(math.ceil(policy.cpus or policy.processes), policy.processes // 4)
    if policy.cpus or threads < (os.cpu_count() or 1):
        env.update(dict.fromkeys(THREAD_COUNTS, str(max(1, threads))))
    for name, value in policy.env.items():
        if value is None and name not in host:
            raise InvalidRequest(f"{name} is not set here; set it, or write --env {name}=VALUE")
        env[name] = host[name] if value is None else value
    return {name: value for name, value in env.items() if name not in policy.unset}


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):
        return "user"
