"""`kpool image build`."""

import argparse
import asyncio
import re
import shlex
import sys
import tomllib
from pathlib import Path

from ..errors import InvalidRequest, KernelStartError, SandboxUnavailable
from ..formats import requirements
from ..formats.terminal import one_line
from ..formats.text_file import read_text
from ..kernels.languages import BASH, DENO, PYTHON, SQL
from ..kernels.packages import indexes
from ..policy import Policy
from ..pool.pool import AsyncPool
from ..sandboxes import docker
from ..sandboxes.base import CannotStart
from ..sandboxes.docker import daemon, images
from .main import OK

_KERNELS = ("deno>=2.9,<3", "duckdb>=2.0,<3", "ipykernel>=6.29,<7.5", "uv>=0.13,<1")
_MAX_SIZE = 4 << 20
_MAX_FILES = 64
_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(\S.*)")


def main(arguments: argparse.Namespace) -> int:
    base = arguments.base or "python:{}.{}-slim".format(*sys.version_info)
    tag = arguments.tag or images.DEFAULT
    for flag, name in (("--base", base), ("--tag", tag)):
        if not re.fullmatch(r"[a-z0-9][\w.:/@-]{0,500}", name, re.ASCII):
            raise InvalidRequest(f"{flag} cannot be {name!r}; write an image's name")
    files: dict[str, str] = {}
    listed = [_add(Path(name), files) for name in arguments.files]
    settings = indexes.for_image("\n".join(files.values()).splitlines() if files else None)
    try:
        api = daemon.connect(timeout=3600)
    except CannotStart as error:
        raise SandboxUnavailable(f"{error}; {docker.REMEDY}") from None
    with api:
        # One after the other, or a file with hashes would demand them of the kernels too.
        steps = [_KERNELS, *([[f"-r {name}" for name in listed]] if listed else [])]
        try:
            images.build(
                api,
                base,
                steps,
                files,
                settings,
                tag,
                lambda line: print(one_line(line), flush=True),
            )
        except CannotStart as error:
            raise KernelStartError(
                f"{error}; check the packages, and that the base has python3, pip and bash"
            ) from None
    asyncio.run(_try(tag))
    print(f"Built {tag}, and started its four kernels. Use it with --image {tag}")
    return OK


async def _try(tag: str) -> None:
    async with AsyncPool(Policy(image=tag), warm=0) as pool:
        await asyncio.gather(*(pool.session(each.name) for each in (PYTHON, DENO, BASH, SQL)))


def _add(path: Path, files: dict[str, str]) -> str:
    """Put a file in `files` as plain requirements, with its includes. Returns its name there."""
    if len(files) >= _MAX_FILES:
        raise InvalidRequest(f"{path} includes itself, or is one of over {_MAX_FILES} files")
    name = f"{len(files)}.txt"
    files[name] = ""
    text = _read(path)
    lines = _dependencies(path, text) if path.suffix == ".toml" else _logical_lines(text)
    for line in lines:
        if found := _INCLUDE.fullmatch(line):
            included = path.parent / found[2].strip("'\"")
            line = f"{found[1]} {_add(included, files)}"
        elif re.match(r"-e\b|--editable|[./~]|file:", line):
            print(
                one_line(f"kpool: leaving out {line!r} of {path}, which is local"), file=sys.stderr
            )
            continue
        elif not line.startswith("-"):
            try:
                requirements.checked(re.sub(r"\s--hash.*", "", line))
            except ValueError:
                raise InvalidRequest(
                    f"{line[:100]!r} in {path} is not a requirement; correct it"
                ) from None
        files[name] += f"{line}\n"
    return name


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_SIZE + 1)
        if len(data) > _MAX_SIZE:
            raise ValueError(f"it is over {_MAX_SIZE >> 20} MB")
        return read_text(data, errors="replace", keep_ends=True)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(
            f"cannot read {shlex.quote(str(path))}: {reason}; "
            "name a requirements file or a pyproject.toml"
        ) from None


def _logical_lines(text: str) -> list[str]:
    lines = re.sub(r"\\\r?\n", " ", text).splitlines()
    return [line for each in lines if (line := re.sub(r"(^|\s)#.*", "", each).strip())]


def _dependencies(path: Path, text: str) -> list[str]:
    try:
        found = tomllib.loads(text)["project"]["dependencies"]
        if isinstance(found, list) and all(isinstance(each, str) for each in found):
            return found
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"cannot read {path} ({error}); correct it") from None
    except (KeyError, TypeError):
        pass
    raise InvalidRequest(
        f"{path} has no list of dependencies in [project]; export them as a requirements file"
    )
