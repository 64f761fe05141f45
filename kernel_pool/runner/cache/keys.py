"""The key of a pass: a digest of all that is known of a run before it starts."""

import dataclasses
import functools
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...kernels.launcher import Launcher
from ...sandboxes import interpreter
from ...sandboxes.grants import INSIDE
from ...sandboxes.variables import THREAD_COUNTS
from ...tasks import in_thread
from ..conventions import Plan
from ..job import Job
from ..options import Options
from . import environment
from .states import Doubt, States

FORMAT = 1
_READ_AT_START = {"IPYTHONDIR", "PYTHONSTARTUP", "PYTHONHOME", "LD_PRELOAD", "LD_LIBRARY_PATH"}
_WATCHABLE = ("auto", "bubblewrap", "process", "docker")


class Places:
    """Names for the folders that may be elsewhere on another machine."""

    def __init__(self, folders: dict[str, Path | None], code: str = "") -> None:
        """A folder that `code` spells out gets none: that code would not work elsewhere."""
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
        """Raises KeyError."""
        place, _, rest = name.partition(">")
        return self._paths[place[1:]] + rest if name.startswith("<") else name


@dataclass(frozen=True)
class Key:
    digest: str
    project: str | None
    places: Places
    mounts: tuple[str, ...]
    sites: tuple[str, ...]
    """The folders whose contents are in the digest, so need no watching."""


def why_never(job: Job) -> str | None:
    policy = job.policy
    if policy.network or policy.allow_hosts:
        return "it can reach the network"
    if policy._in_image or policy.sandbox not in _WATCHABLE:
        return "this sandbox cannot watch which files it uses"
    if unseen := sorted(_READ_AT_START.intersection(policy.env)):
        return f"{unseen[0]} takes effect before its files can be watched"
    return None


def may_preload(job: Job) -> bool:
    """A variable can lead a library to a file as it loads, which no tracer sees in a template."""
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
        """Raises Doubt."""
        for folder in self._import_folders(job):
            if any(os.path.exists(folder / f"{name}customize.py") for name in ("site", "user")):
                raise Doubt(f"the start-up code in {folder} runs before its files can be watched")
        order, added = await self._launcher.describe(job.language, job.policy)
        which = (job.policy.python, added.python, job.project)
        if which not in self._environments:
            self._environments[which] = await in_thread(self._environment, *which)
        folders, sites, installed = self._environments[which]
        rules = self._options.rules
        cells = [
            (s.number == 0, s.source, s.may_raise, s.check_output, s.mocks, s.afterwards)
            for s in plan.steps
        ]
        compared = [
            step.saved
            for step in plan.steps
            if rules.check_outputs or rules.expect_saved_errors or step.check_output
        ]
        code = json.dumps(cells, ensure_ascii=False)
        places = Places(folders, code)
        # The default limits and thread counts go by the machine, and are left out.
        variables = {
            name: self._secrets.get(name, value)
            for name, value in order.grants.env
            if name not in THREAD_COUNTS
            or name in os.environ
            or name in job.chosen.values.get("env", ())
        }
        kernel = {name: value for name, value in order.build.kernel.items() if name != "stamp"}
        chosen = {name: value for name, value in job.chosen.values.items() if name != "env"}
        around = [job.target.path, chosen, job.chosen.hooks, variables, order.links, kernel]
        parts = [
            FORMAT,
            code,
            compared,
            dataclasses.asdict(plan.execution),
            {**vars(rules), "sanitizers": [(p.pattern, text) for p, text in rules.sanitizers]},
            [self._options.read_only, job.label, job.policy.packages, job.declared.python],
            places.portable(json.dumps(around, default=str, ensure_ascii=False, sort_keys=True)),
            installed,
            [environment.importable(path) for path in self._import_folders(job)],
        ]
        project = job.project and str(job.project)
        mounts = tuple(path for path, _ in order.grants.mounts)
        return Key(_digest([json.dumps(parts, sort_keys=True)]), project, places, mounts, sites)

    def _import_folders(self, job: Job) -> list[Path]:
        """Those outside the environment, where the kernel looked before it could be watched."""
        name = job.policy.python or sys.executable
        if name not in self._editable:
            self._editable[name] = interpreter.inspect(name).editable
        listed = job.policy.env.get("PYTHONPATH", "")
        listed = os.environ.get("PYTHONPATH", "") if listed is None else listed
        return [*map(Path, filter(os.path.isabs, listed.split(os.pathsep))), *self._editable[name]]

    def _environment(
        self, python: str | None, added: Path | None, project: Path | None
    ) -> tuple[dict[str, Path | None], tuple[str, ...], str]:
        """kpool's own counts too: it holds the hooks, Deno and DuckDB."""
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
                self._sites[site] = _digest(environment.of_site(site, self._states, portable))
        parts = [self._sites[site] for site in sites]
        parts += (
            line for each in (user, own) for line in environment.of_interpreter(each, self._states)
        )
        parts += (self._states.of(str(path)) for path in environment.files_below(INSIDE.parent))
        return folders, tuple(map(os.path.realpath, sites)), _digest(parts)


@functools.lru_cache(maxsize=64)
def _real(path: Path) -> str:
    return os.path.realpath(path)


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogatepass")).hexdigest()[:40]
