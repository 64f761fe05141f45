"""The names of languages, and what runs each."""

import os
import re
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest, KernelStartError, did_you_mean
from ..sandboxes import interpreter
from ..sandboxes.grants import INSIDE

BOOT = str(INSIDE / "boot.py")
_RELAY = {"module": "relay", "env": {}, "interrupt_mode": "signal", "exit_grace": 1.5}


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
    """The language's usual way to stop ends the process, so exit code 0 is no crash."""

    @property
    def dialect(self) -> str:
        """The language of the cells, whichever kernel runs them."""
        return self.name if self.name == "deno" else self.kernelspec[2].lower()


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
_OUR_SPEC = re.compile(rf"kpool-(?:.+-)?({'|'.join(each.name for each in BUILT_IN)})")

# The first of each language is the one to write.
ENDINGS = {
    ".py": "python",
    **dict.fromkeys((".ts", ".mts", ".cts", ".tsx", ".js", ".mjs", ".cjs", ".jsx"), "deno"),
    **dict.fromkeys((".sh", ".bash"), "bash"),
    ".sql": "sql",
}
RESERVED_IN_DENO = """await break case catch class const continue debugger default delete do else
enum export extends false finally for function if import in instanceof let new null return static
super switch this throw true try typeof undefined var void while with yield""".split()


@dataclass(frozen=True)
class Recipe:
    """How a template builds a language's kernel."""

    plan: dict[str, Any]
    """The plan for the module of `inside/kernels` that `plan["module"]` names."""
    on_user_interpreter: bool = False
    relayed: bool = False
    paths: list[Path] = field(default_factory=list)

    @property
    def own_tasks(self) -> int:
        """The processes and threads that the kernel needs besides its first."""
        cores = os.cpu_count() or 1
        return (
            32 + 2 * cores
            if self.relayed
            else {"bash": 1, "sql": 4 + cores}.get(self.plan["module"], 0)
        )


def built_in(name: str) -> Language | None:
    """The built-in language with this name or alias, or that a kernelspec of ours runs."""
    name = name.strip().lower()
    return _BY_NAME.get(ours[1] if (ours := _OUR_SPEC.fullmatch(name)) else name)


def of_file(name: str) -> str | None:
    return ENDINGS.get(Path(name).suffix.lower())


def resolve(name: str, in_image: bool = False) -> Language:
    """The language with this name. In an image, any name may be one of its kernelspecs."""
    if not isinstance(name, str):
        raise InvalidRequest(f"the language must be a name, not {type(name).__name__}")
    if language := built_in(name):
        return language
    if in_image:
        return Language(name.lower(), name, kernelspec=(name.lower(), name, name))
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
    return {name: spec for name, spec in found.items() if not built_in(name)}


def recipe(language: Language, python: Path, network: bool, preload: tuple[str, ...]) -> Recipe:
    if language not in BUILT_IN:
        return _kernelspec_recipe(language, python)
    deno = deno_program() if language is DENO else ""
    found = _own_recipe(language, [str(python), BOOT], deno, network, preload)
    return replace(found, paths=[Path(deno)]) if deno else found


def recipe_in_image(
    language: Language, boot: str, network: bool, preload: tuple[str, ...]
) -> Recipe:
    if language not in BUILT_IN:
        return Recipe(_RELAY | {"kernelspec": language.name}, relayed=True)
    return _own_recipe(language, ["python3", boot], "deno", network, preload)


def _own_recipe(
    language: Language, boot: list[str], deno: str, network: bool, preload: tuple[str, ...]
) -> Recipe:
    if language is PYTHON:
        return Recipe({"module": "python"}, on_user_interpreter=True)
    if language is IPYKERNEL:
        argv = [*boot, "kernels.stock_launcher", "-f", "{connection_file}"]
        stock = {"module": "stock", "argv": argv, "preload": preload, "exit_grace": None}
        return Recipe(_RELAY | stock, relayed=True)
    if language is DENO:
        plan = {
            "module": "deno",
            "argv": [deno, "jupyter", "--kernel", "--conn", "{connection_file}"],
            "env": {
                "NO_COLOR": "1",
                "DENO_NO_UPDATE_CHECK": "1",
                "DENO_TLS_CA_STORE": "mozilla,system",
            },
            "interrupt_mode": "message",
            "exit_grace": 0,
        }
        return Recipe(_RELAY | plan, relayed=True)
    return Recipe({"module": language.name, "network": network})


def deno_program() -> str:
    try:
        from deno import find_deno_bin

        return find_deno_bin()
    except (ImportError, FileNotFoundError):
        raise KernelStartError(
            f"Deno is missing; install it: {sys.executable} -m pip install deno"
        ) from None


def _kernelspec_recipe(language: Language, python: Path) -> Recipe:
    found = kernelspecs()[resolve(language.name).name]
    spec, folder = found["spec"], found["resource_dir"]
    argv = [part.replace("{resource_dir}", folder) for part in spec["argv"]] or [""]
    program = str(python) if argv[0] in ("python", "python3") else shutil.which(argv[0])
    if program is None:
        raise KernelStartError(
            f"the kernelspec {language.name!r} runs {argv[0]!r}, which is missing; "
            f"install it or correct {folder}/kernel.json"
        )
    real = Path(program).resolve()
    # Debian keeps part of R, Julia and the like in /etc.
    paths = [Path(folder), Path(os.path.abspath(program)), Path("/etc", Path(program).name)]
    paths += (Path(part) for part in argv[1:] if os.path.isabs(part) and os.path.isfile(part))
    paths += [prefix for prefix in real.parents[:-1] if (prefix / "conda-meta").is_dir()][:1]
    if Path(program).name.startswith("python"):
        paths += interpreter.inspect(program).installed
    plan = {
        "argv": [program, *argv[1:]],
        "env": spec["env"],
        "interrupt_mode": spec["interrupt_mode"],
    }
    if spec.get("language") == "python":  # another kernel may never end by itself
        plan["exit_grace"] = None
    return Recipe(_RELAY | plan, relayed=True, paths=paths)
