"""`[tool.kpool.pipeline.NAME]`: the steps, and what each asks to be granted."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernel_pool import InvalidRequest, Policy
from kernel_pool.sdk import did_you_mean, first_problem
from kernel_pool.sdk.project import is_by_name, read_toml

from ..repos.git import TOKEN_VARIABLES

MAX_STEPS = 100
_BUILT_IN = ("review", "tests", "notebooks")
_SPELLINGS = {"with": "packages", "allow_host": "allow_hosts", "secret": "secrets"}
_LISTS = ("paths", "outputs", "secrets", "packages", "allow_hosts", "read", "write", "env")
_HOST_ONLY = (*TOKEN_VARIABLES, "KPOOL_MODEL_KEY")
_GIT_FILES = ("~/.git-credentials", "~/.config/git/credentials", "~/.config/gh")
_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class Step(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    name: str
    uses: Literal["review", "tests", "notebooks"] | None = None
    run: Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")] | None = None
    paths: list[str] = []
    outputs: list[str] = []
    timeout: Annotated[float, Field(gt=0)] | None = None
    packages: list[str] = []
    secrets: list[_Variable] = []
    env: list[str] = []
    network: bool = False
    allow_hosts: list[str] = []
    read: list[str] = []
    write: list[str] = []

    @property
    def grants(self) -> list[str]:
        """What the step asks to be granted, in words. The user must approve these."""
        named = {
            "the secret": self.secrets,
            "the variable": self.env,
            "the host": self.allow_hosts,
            "to read": self.read,
            "to write": self.write,
            "the package": [each for each in self.packages if not is_by_name(each)],
        }
        found = [f"{what} {each}" for what, items in named.items() for each in items]
        return ["the whole network"] * self.network + found

    @property
    def does(self) -> str:
        return self.run or shlex.join([str(self.uses), *self.paths])

    def policy(self, base: Policy) -> Policy:
        """The step's policy. It has the limits and the Python of `base`, but none of its grants."""
        kept = {name: value for name, value in base.env.items() if name.endswith("_NUM_THREADS")}
        own = {name: getattr(self, name) for name in ("network", "allow_hosts", "read", "write")}
        own |= {"timeout": self.timeout or base.timeout, "workdir": None}
        own |= {"packages": [*base.packages, *self.packages]}
        own |= {"env": kept | Policy(env=[*self.env, *self.secrets]).env}  # pyright: ignore
        return Policy(**dict(base) | own)


def load(folder: Path, root: Path, only: Sequence[str] = ()) -> list[Step]:
    """The steps in the pyproject.toml of `folder`, in order. Granted paths start at `root`."""
    tables = read_toml(folder / "pyproject.toml", "tool", "kpool").get("pipeline")
    if not (isinstance(tables, dict) and 0 < len(tables) <= MAX_STEPS):
        raise InvalidRequest(
            f"{root / 'pyproject.toml'} has no pipeline of 1 to {MAX_STEPS} steps; "
            "add tables such as [tool.kpool.pipeline.tests]"
        )
    only = [only] if isinstance(only, str) else [*only]
    for name in (each for each in only if each not in tables):
        hint = did_you_mean(str(name), tables)
        raise InvalidRequest(f"there is no step {name!r}{hint}; name one of {', '.join(tables)}")
    steps = [_step(name, table, root) for name, table in tables.items()]
    return [each for each in steps if each.name in only or not only]


def check_grants(step: Step, root: Path) -> None:
    """Refuse grants that cannot be given, or that would show git's or kpool's credentials."""
    policy = step.policy(Policy())
    tokens = {os.environ.get(name) for name in _HOST_ONLY} - {None, ""}
    for name, value in policy.env.items():
        if name in _HOST_ONLY or (value is None and os.environ.get(name) in tokens):
            raise InvalidRequest(
                f"the step {step.name} asks for {name}, which is kpool's own credential and stays "
                "on the host; give the step a token of its own"
            )
    closed = [(root / ".git").resolve(), *(Path(each).expanduser() for each in _GIT_FILES)]
    for path in (each.resolve() for each in (*policy.read, *policy.write)):
        if not os.path.exists(path):
            raise InvalidRequest(
                f"the step {step.name} asks for {path}, which does not exist; create it"
            )
        if any(e.exists() and (e.is_relative_to(path) or path.is_relative_to(e)) for e in closed):
            raise InvalidRequest(
                f"the step {step.name} asks for {path}, where git keeps credentials; "
                "name a narrower path"
            )


def _step(name: str, table: Any, root: Path) -> Step:
    where = f"[tool.kpool.pipeline.{name:.80}]"
    if not (isinstance(table, dict) and re.fullmatch(r"[\w.-]{1,80}", name)):
        raise InvalidRequest(f"{where} should be a table, with one word for its name")
    values = _spelled(table, where)
    if "run" not in values and name in _BUILT_IN:
        values.setdefault("uses", name)
    try:
        step = Step(name=name, **values)
        step = step.model_copy(update=_from_the_root(step, root))
        step.policy(Policy())
    except ValidationError as error:
        key, _, remedy = first_problem(error)
        raise InvalidRequest(f"{key} in {where} is wrong: {remedy}") from None
    _check(step, where)
    return step


def _spelled(table: dict[str, Any], where: str) -> dict[str, Any]:
    values, known = {}, {*Step.model_fields, *_SPELLINGS} - {"name"}
    for written, value in table.items():
        if (key := written.replace("-", "_")) not in known:
            raise InvalidRequest(
                f"unknown setting {written!r} in {where}{did_you_mean(key, known)}; remove it"
            )
        key = _SPELLINGS.get(key, key)
        values[key] = [value] if key in _LISTS and isinstance(value, str) else value
    return values


def _from_the_root(step: Step, root: Path) -> dict[str, list[str]]:
    """The step's paths as real ones, so that the user approves what is really granted."""

    def real(path: str) -> str:
        return path if "\0" in path else os.path.realpath(root / os.path.expanduser(path))

    packages = [
        real(e) if re.fullmatch(r"[\w./-]+\.(whl|tar\.gz)", e) else e for e in step.packages
    ]
    return {
        "read": [*map(real, step.read)],
        "write": [*map(real, step.write)],
        "packages": packages,
    }


def _check(step: Step, where: str) -> None:
    if bool(step.run) == bool(step.uses):
        raise InvalidRequest(f'{where} needs either run = "COMMAND" or uses = "{_BUILT_IN[1]}"')
    if (step.outputs and step.uses not in (None, "tests")) or (step.paths and step.run):
        raise InvalidRequest(f"{where} takes paths only with uses, and outputs only with run")
    if step.uses == "review" and step.grants:
        raise InvalidRequest(f"{where} runs no code of the project's; take out its grants")
    for path in map(PurePosixPath, [*step.outputs, *step.paths]):
        if path.is_absolute() or ".." in path.parts:
            raise InvalidRequest(f"{path} in {where} is outside the project; name a path in it")
