"""The key of a pass: a digest of its code, its settings and all that is installed for it."""

import base64
import contextlib
import csv
import dataclasses
import functools
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...formats import safe_files
from ...kernels.launcher import Launcher
from ...sandboxes import interpreter
from ...sandboxes.grants import INSIDE
from ...sandboxes.interpreter import Interpreter
from ...sandboxes.variables import THREAD_COUNTS
from ...tasks import in_thread
from ..conventions import Plan
from ..job import Job
from ..options import Options, Rules
from .states import Doubt, States

FORMAT = 1
_READ_AT_START = {"IPYTHONDIR", "PYTHONSTARTUP", "PYTHONHOME", "LD_PRELOAD", "LD_LIBRARY_PATH"}
_WATCHABLE = ("auto", "bubblewrap", "process", "docker")
_NEVER_RUN = (".pyi", ".h", ".hpp", ".pxd", ".pyx", ".pyc", ".map")


class Places:
    """Gives names to the folders that may be elsewhere on another machine."""

    def __init__(self, folders: dict[str, Path | None], code: str = "") -> None:
        """A folder whose path is in `code` gets no name, since that code works only here."""
        real = {name: _real(path) for name, path in folders.items() if path}
        self._paths = {
            name: path for name, path in real.items() if path not in code and path != "/"
        }
        self._names = {path: name for name, path in reversed(self._paths.items())}
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile(
            rf"(?<![\w./-])({'|'.join(map(re.escape, longest_first))})(?![\w.-])"
        )

    def portable(self, text: str) -> str:
        return self._pattern.sub(lambda found: f"<{self._names.get(found[1], '')}>", text)

    def name_of(self, path: str) -> str:
        above = max((p for p in self._names if f"{path}/".startswith(f"{p}/")), key=len, default="")
        return f"<{self._names[above]}>{path[len(above) :]}" if above else path

    def path_of(self, name: str) -> str:
        """The path for a name that `name_of` made. Raises KeyError for an unknown folder."""
        place, _, rest = name.partition(">")
        return self._paths[place[1:]] + rest if name.startswith("<") else name


@dataclass(frozen=True)
class Key:
    digest: str
    project: str | None
    places: Places
    mounts: tuple[str, ...]
    sites: tuple[str, ...]
    """The folders of packages. Their contents are in the digest, so they need no watching."""


def why_never(job: Job) -> str | None:
    policy = job.policy
    if policy.network or policy.allow_hosts:
        return "it can reach the network"
    if policy.in_image or policy.sandbox not in _WATCHABLE:
        return "this sandbox cannot watch which files it uses"
    if unseen := sorted(_READ_AT_START.intersection(policy.env)):
        return f"{unseen[0]} takes effect before its files can be watched"
    return None


def may_preload(job: Job) -> bool:
    """Whether a cached job may use a template with libraries loaded.

    It may not if a variable names a file: a library could read that as it loads, unseen by the
    tracer.
    """
    env = {name: os.environ.get(name, "") if v is None else v for name, v in job.policy.env.items()}
    return not any(name != "PYTHONPATH" and os.path.exists(value) for name, value in env.items())


class Keys:
    def __init__(self, options: Options, launcher: Launcher, states: States) -> None:
        self._options, self._launcher, self._states = options, launcher, states
        self._environments: dict[object, tuple[dict[str, Path | None], tuple[str, ...], str]] = {}
        self._editable: dict[str, tuple[Path, ...]] = {}
        self._sites: dict[Path, str] = {}
        # Slow, so that a weak secret cannot be found by trying keys.
        self._secrets = {
            name: hashlib.scrypt(os.fsencode(value), salt=name.encode(), n=1 << 14, r=8, p=1).hex()
            for name, value in options.secrets.values.items()
        }

    async def of(self, job: Job, plan: Plan) -> Key:
        """The key of this job's pass. Raises Doubt if the job cannot be cached."""
        imported_from = self._import_folders(job)
        _check_no_start_up_code(imported_from)
        blueprint, added = await self._launcher.describe(job.language, job.policy)
        which = (job.policy.python, added.python, job.project)
        if which not in self._environments:
            self._environments[which] = await in_thread(self._environment, *which)
        folders, sites, installed = self._environments[which]
        rules = self._options.rules
        code, compared = _code_and_outputs(plan, rules)
        places = Places(folders, code)
        variables = self._variables(job, blueprint.grants.env)
        kernel = {name: value for name, value in blueprint.build.kernel.items() if name != "stamp"}
        chosen = {name: value for name, value in job.chosen.values.items() if name != "env"}
        around = [job.target.path, chosen, job.chosen.hooks, variables, blueprint.links, kernel]
        parts = [
            FORMAT,
            code,
            compared,
            bool(plan.left_out),  # a part of a notebook never stands for a whole one
            dataclasses.asdict(plan.execution),
            {**vars(rules), "sanitizers": [(p.pattern, text) for p, text in rules.sanitizers]},
            [self._options.read_only, job.label, job.policy.packages, job.declared.python],
            places.portable(json.dumps(around, default=str, ensure_ascii=False, sort_keys=True)),
            installed,
            [_importable(path) for path in imported_from],
        ]
        project = job.project and str(job.project)
        mounts = tuple(path for path, _ in blueprint.grants.mounts)
        return Key(_digest([json.dumps(parts, sort_keys=True)]), project, places, mounts, sites)

    def _variables(self, job: Job, env: Iterable[tuple[str, str]]) -> dict[str, str]:
        """The variables for the key, without the default thread counts, which vary by machine."""
        chosen = {*os.environ, *job.chosen.values.get("env", ())}
        left_out = set(THREAD_COUNTS) - chosen
        return {name: self._secrets.get(name, text) for name, text in env if name not in left_out}

    def _import_folders(self, job: Job) -> list[Path]:
        """The import folders outside the environment. A kernel reads them before it is watched."""
        name = job.policy.python or sys.executable
        if name not in self._editable:
            self._editable[name] = interpreter.inspect(name).editable
        listed = job.policy.env.get("PYTHONPATH", "")
        listed = os.environ.get("PYTHONPATH", "") if listed is None else listed
        return [*map(Path, filter(os.path.isabs, listed.split(os.pathsep))), *self._editable[name]]

    def _environment(
        self, python: str | None, added: Path | None, project: Path | None
    ) -> tuple[dict[str, Path | None], tuple[str, ...], str]:
        """An environment's named folders, its folders of packages, and a digest of what is in it.

        kpool's own environment counts too, since it holds the hooks, Deno and DuckDB.
        """
        own = interpreter.inspect(sys.executable)
        user = interpreter.inspect(python) if python else own
        folders = {
            "project": project,
            "beside": project and project.parent,
            "environment": user.prefix,
            "python": user.executable.resolve().parent.parent,
            "own environment": own.prefix,
            "added": added,
            "kpool": INSIDE.parent,
            "home": Path.home(),
        }
        sites = [*dict.fromkeys([*user.sites, *filter(None, [added]), *own.sites])]
        portable = Places(folders).portable
        for site in sites:
            if site not in self._sites:
                self._sites[site] = _digest(site_lines(site, self._states, portable))
        parts = [self._sites[site] for site in sites]
        parts += (line for each in (user, own) for line in _interpreter_lines(each, self._states))
        parts += (self._states.of(str(path)) for path in _files_below(INSIDE.parent))
        return folders, tuple(map(os.path.realpath, sites)), _digest(parts)


def _check_no_start_up_code(folders: Iterable[Path]) -> None:
    for folder in folders:
        if any(os.path.exists(folder / f"{name}customize.py") for name in ("site", "user")):
            raise Doubt(f"the start-up code in {folder} runs before its files can be watched")


def _code_and_outputs(plan: Plan, rules: Rules) -> tuple[str, list[object]]:
    """The cells to run, as JSON, and those saved outputs that decide whether they pass."""
    cells = [
        (s.number == 0, s.source, s.may_raise, s.check_output, s.mocks, s.afterwards)
        for s in plan.steps
    ]
    compares_all = rules.check_outputs or rules.expect_saved_errors
    compared = [step.saved for step in plan.steps if compares_all or step.check_output]
    return json.dumps(cells, ensure_ascii=False), [*compared]


@functools.lru_cache(maxsize=64)
def _real(path: Path) -> str:
    return os.path.realpath(path)


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogatepass")).hexdigest()[:40]


def _interpreter_lines(interpreter: Interpreter, states: States) -> Iterator[str]:
    program = interpreter.executable.resolve()
    base = program.parent.parent
    for path in (program, *sorted(base.glob("lib/libpython3*.so.*")), Path("/etc/os-release")):
        yield states.of(os.path.realpath(path))
    yield from sorted(path.name for path in interpreter.prefix.glob("conda-meta/*.json"))


def site_lines(site: Path, states: States, portable: Callable[[str], str]) -> Iterator[str]:
    """Lines that change whenever something in this folder of packages does.

    Installers record a digest of each file, so only the files that were edited since are read.
    """
    owned = {"__pycache__", "bin"}  # scripts name their interpreter's path
    names = sorted(os.listdir(site))
    for name in names:
        if name.endswith(".dist-info"):
            with contextlib.suppress(OSError, csv.Error):
                yield from _of_distribution(site, name, owned, states, portable)
    for name in names:
        if name not in owned:
            for path in _files_below(site / name):
                yield f"{path.relative_to(site)} {_content(path, states, portable)}"


def _importable(folder: Path) -> list[str]:
    """The names in a folder on `sys.path` that could replace a module, or add one."""
    with contextlib.suppress(OSError):
        return [
            name
            for name in sorted(os.listdir(folder))
            if name.endswith((".py", ".so", "-info"))
            or os.path.exists(f"{folder}/{name}/__init__.py")
        ]
    return []


def _files_below(top: Path) -> Iterator[Path]:
    if not top.is_dir():
        yield top
    for folder, folders, files in os.walk(top):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (Path(folder, name) for name in sorted(files))


def _of_distribution(
    site: Path, name: str, owned: set[str], states: States, portable: Callable[[str], str]
) -> Iterator[str]:
    with safe_files.open_regular(Path(os.path.realpath(site / name / "RECORD"))) as file:
        installed = os.fstat(file.fileno()).st_mtime_ns
        rows = csv.reader(file.read().decode(errors="replace").splitlines())
    own = (f"{name}/", "../", "bin/")  # these name the place of the install
    rows = [row for row in rows if len(row) == 3 and row[1] and not row[0].startswith(own)]
    owned.update((name, *(row[0].partition("/")[0] for row in rows)))
    for row in rows:
        if "/" not in row[0] and _names_places(row[0]):
            row[1:] = _content(site / row[0], states, portable), ""
    yield "\n".join([name, *sorted(map(",".join, rows))])
    prefix = f"{site}/"
    for path, digest, size in rows:
        if size and not path.endswith(_NEVER_RUN) and "/tests/" not in path:
            try:
                info = os.stat(prefix + path)
                if info.st_mtime_ns > installed or str(info.st_size) != size:
                    yield from _unless_intact(site / path, digest, states)
            except OSError:
                yield f"{path} is missing"


def _unless_intact(path: Path, recorded: str, states: States) -> Iterator[str]:
    state = states.of(os.path.realpath(path))
    with contextlib.suppress(ValueError):
        if state.endswith(base64.urlsafe_b64decode(f"{recorded.partition('=')[2]}==").hex()[:32]):
            return
    yield state


def _names_places(name: str) -> bool:
    return name.endswith((".pth", ".egg-link")) or name.startswith("__editable__")


def _content(path: Path, states: States, portable: Callable[[str], str]) -> str:
    if _names_places(path.name):
        with contextlib.suppress(OSError), safe_files.open_regular(path.resolve()) as file:
            text = portable(file.read(1 << 20).decode(errors="replace"))
            return hashlib.sha256(text.encode()).hexdigest()
    return states.of(os.path.realpath(path))
