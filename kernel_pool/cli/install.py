"""`kpool install` and `kpool uninstall`."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest, did_you_mean
from ..formats.terminal import one_line
from ..jupyter import specs
from ..kernels import languages
from ..kernels.languages import BUILT_IN, IPYKERNEL, Language
from ..policy import Policy
from ..pool.pool import AsyncPool
from ..project import settings
from ..sandboxes import interpreter
from .console import reach
from .kernel import options_of
from .main import OK


def main(arguments: argparse.Namespace) -> int:
    chosen = [*dict.fromkeys(map(_language, arguments.language or ()))]
    chosen = chosen or [each for each in BUILT_IN if each is not IPYKERNEL]
    names = [specs.name_of(language, arguments.name) for language in chosen]
    options = options_of(arguments, "python")
    policy, hooks = options.read(Path.cwd(), None)
    # Its variables need only be set where Jupyter runs.
    checked = policy.model_copy(update={"env": {}})
    AsyncPool(checked, hooks=hooks, preload=options.preload)._launcher.check(checked)
    prefix = prefix_of(arguments)
    pooled = not arguments.standalone and _is_beside_jupyter(prefix)
    flags = [*_flags(arguments)]
    for name, language in zip(names, chosen, strict=True):
        # -P keeps a notebook's folder off the path of a process that is in no sandbox.
        argv = [sys.executable, "-P", "-m", "kernel_pool", "kernel", "-f", "{connection_file}"]
        argv += ["--language", language.name, *flags]
        specs.install(name, language, specs.spec(language, arguments.name, argv, pooled), prefix)

    print(one_line(f"Installed {', '.join(names)} in {specs.folder(prefix)}"))
    project = f"the notebook's project, {'read-only' if options.read_only else 'writable'}"
    for line in reach(policy, hooks, project):
        print(line)
    print(one_line(f"Settings in {settings.user_file()} add to this at each start or restart."))
    print("The project is the git root, else the folder that Jupyter was started in.")
    for warning in _warnings(policy, chosen, arguments):
        print(f"kpool: {one_line(warning)}", file=sys.stderr)
    if not pooled:
        print(
            "Each kernel starts a pool of its own. For warm starts, install kpool beside Jupyter."
        )
    return OK


def prefix_of(arguments: argparse.Namespace) -> str | None:
    if arguments.sys_prefix:
        return sys.prefix
    return arguments.prefix and os.path.abspath(os.path.expanduser(arguments.prefix))


def _warnings(
    policy: Policy, chosen: list[Language], arguments: argparse.Namespace
) -> Iterator[str]:
    for name in (each.partition("=")[0] for each in getattr(arguments, "env", ()) if "=" in each):
        yield f"the value of {name} is now in kernel.json; for a secret, use --env {name} alone"
    is_needed = any(each.dialect == "python" for each in chosen)
    if is_needed and policy.python and not (policy.packages or policy.in_image):
        found = interpreter.distributions(interpreter.inspect(policy.python))
        if not any(name.startswith("ipykernel-") for name in found):
            yield f"{policy.python} seems to have no ipykernel; install it there"


def _language(name: str) -> Language:
    if language := languages.built_in(name):
        return language
    known = [each.name for each in BUILT_IN]
    raise InvalidRequest(
        f"cannot install {name!r}{did_you_mean(name, known)}; use one of {', '.join(known)}"
    )


def _is_beside_jupyter(prefix: str | None) -> bool:
    """Whether the Jupyter that will read the kernelspecs is likely to have our provisioner."""
    if prefix and os.path.exists(f"{prefix}/bin/python"):
        return os.path.samefile(prefix, sys.prefix)
    return importlib.util.find_spec("jupyter_server") is not None


def _flags(arguments: argparse.Namespace) -> Iterator[str]:
    """The flags for a kernelspec's `argv`, with paths that mean the same from any folder."""
    for name, value in settings.checked_flags(settings.given(arguments)).items():
        flag = f"--{settings.FLAGS[name]}"
        if value is True:
            yield flag
        else:
            yield from (f"{flag}={word}" for word in _words(name, value))
    yield from (f"--preload={module}" for module in arguments.preload)
    if arguments.audit:
        yield f"--audit={os.path.abspath(os.path.expanduser(arguments.audit))}"
    yield from ["--read-only"] * arguments.read_only + ["--verbose"] * arguments.verbose


def _words(name: str, value: Any) -> list[str]:
    if name == "env":
        return [key if text is None else f"{key}={text}" for key, text in value.items()]
    if name not in Policy.model_fields or isinstance(value, tuple):
        return [*map(str, value)]
    return ["none" if value is None else str(value)]


def uninstall(arguments: argparse.Namespace) -> int:
    """Remove our kernelspecs from the named place, else from the user's and this environment's."""
    named = prefix_of(arguments)
    prefixes = [named] if named else [None, sys.prefix]
    removed = [place for prefix in prefixes for place in specs.uninstall(arguments.name, prefix)]
    for place in removed:
        print(one_line(f"Removed {place}"))
    if not removed:
        places = " or ".join(str(specs.folder(prefix)) for prefix in prefixes)
        print(one_line(f"No such kernels are in {places}"))
    if others := [name for prefix in prefixes for name in specs.installed(prefix)]:
        print(one_line(f"Still installed: {', '.join(others)}"))
    return OK
