"""The names of languages, and what runs each."""

import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest, KernelStartError, did_you_mean
from ..sandboxes import interpreter
from ..sandboxes.grants import INSIDE

BOOT = str(INSIDE / "boot.py")


@dataclass(frozen=True)
class Language:
    name: str
    description: str
    aliases: tuple[str, ...] = ()
    kernelspec: tuple[str, str, str] = ("python3", "Python 3", "python")
    """The name, display name and language to save in a notebook."""
    interrupt_may_stall: bool = False
    """An interrupt cannot stop every cell, so one that goes unanswered ends the kernel."""
    exit_ends_kernel: bool = False
    """Its ordinary way to stop a program ends the process, so code 0 is no crash."""


PYTHON = Language("python", "IPython, forked from a template", ("py", "python3"))
DENO = Language(
    "deno",
    "JavaScript and TypeScript on Deno",
    ("javascript", "js", "typescript", "ts"),
    ("deno", "Deno", "typescript"),
    interrupt_may_stall=True,
    exit_ends_kernel=True,
)
BASH = Language("bash", "bash", ("sh",), ("bash", "Bash", "bash"))
SQL = Language("sql", "SQL on DuckDB", ("duckdb",), ("sql", "SQL", "sql"))
IPYKERNEL = Language("ipykernel", "the unmodified Python kernel")
BUILT_IN = (PYTHON, DENO, BASH, SQL, IPYKERNEL)
_BY_NAME = {name: each for each in BUILT_IN for name in (each.name, *each.aliases)}


@dataclass(frozen=True)
class Recipe:
    """How a template builds a language's kernel."""

    plan: dict[str, Any]
    """Read by the module of `inside/kernels` that it names."""
    on_user_interpreter: bool = False
    relayed: bool = False
    paths: list[Path] = field(default_factory=list)


def built_in(name: str) -> Language | None:
    return _BY_NAME.get(name.strip().lower())


def resolve(name: str) -> Language:
    if not isinstance(name, str):
        raise InvalidRequest(f"the language must be a name, not {type(name).__name__}")
    if language := built_in(name):
        return language
    specs = kernelspecs()
    if spec := specs.get(name.lower()):
        saved = (name.lower(), spec["spec"]["display_name"], spec["spec"]["language"])
        return Language(name.lower(), saved[1], kernelspec=saved)
    raise InvalidRequest(
        f"unknown language {name!r}{did_you_mean(name, [*_BY_NAME, *specs])}; "
        "use python, deno, bash or sql, or see `kpool languages`"
    )


def kernelspecs() -> dict[str, Any]:
    """The installed Jupyter kernelspecs whose names we do not take."""
    from jupyter_client.kernelspec import KernelSpecManager

    found = KernelSpecManager(ensure_native_kernel=False).get_all_specs()
    return {name: spec for name, spec in found.items() if name not in _BY_NAME}


def recipe(language: Language, python: Path, network: bool, preload: tuple[str, ...]) -> Recipe:
    if language is PYTHON:
        return Recipe({"module": "python"}, on_user_interpreter=True)
    if language in (BASH, SQL):
        return Recipe({"module": language.name, "network": network})
    relay = {"module": "relay", "env": {}, "interrupt_mode": "signal", "exit_grace": 1.5}
    if language is IPYKERNEL:
        argv = [str(python), BOOT, "kernels.stock_launcher", "-f", "{connection_file}"]
        return Recipe(relay | {"module": "stock", "argv": argv, "preload": preload}, relayed=True)
    if language is DENO:
        deno = _deno()
        plan = {
            "module": "deno",
            "argv": [deno, "jupyter", "--kernel", "--conn", "{connection_file}"],
            "env": {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1"},
            "interrupt_mode": "message",
            "exit_grace": 0,
        }
        return Recipe(relay | plan, relayed=True, paths=[Path(deno)])
    return _kernelspec_recipe(language, python, relay)


def _deno() -> str:
    try:
        from deno import find_deno_bin

        return find_deno_bin()
    except (ImportError, FileNotFoundError):
        raise KernelStartError(
            f"Deno is missing; install it: {sys.executable} -m pip install deno"
        ) from None


def _kernelspec_recipe(language: Language, python: Path, relay: dict[str, Any]) -> Recipe:
    found = kernelspecs()[language.name]
    spec, folder = found["spec"], found["resource_dir"]
    argv = [part.replace("{resource_dir}", folder) for part in spec["argv"]] or [""]
    program = str(python) if argv[0] in ("python", "python3") else shutil.which(argv[0])
    if program is None:
        raise KernelStartError(
            f"the kernelspec {language.name!r} runs {argv[0]!r}, which is missing; "
            f"install it or correct {folder}/kernel.json"
        )
    paths = [Path(folder), Path(os.path.abspath(program))]
    if Path(program).name.startswith("python"):
        paths += interpreter.inspect(program).installed
    if "ipykernel_launcher" in argv:
        argv.append("--IPKernelApp.capture_fd_output=False")  # the supervisor does that
    plan = {
        "argv": [program, *argv[1:]],
        "env": spec["env"],
        "interrupt_mode": spec["interrupt_mode"],
    }
    return Recipe(relay | plan, relayed=True, paths=paths)
