"""Finds the notebooks that a command line names, and where each is to be saved."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import InvalidRequest
from ..formats.notebook_file import is_text
from ..project.files import PathPatterns, find_files


@dataclass(frozen=True)
class Target:
    """A notebook to run, and where to save it."""

    shown: str
    """The path as the user would write it."""
    path: Path
    """The absolute path, with the links to its folder resolved."""
    source: Path
    """The file that `path` led to before any cell ran."""
    save_as: Path | None


def discover(
    paths: Sequence[str], output: str | None, inplace: bool, exclude: Sequence[str] = ()
) -> list[Target]:
    """Find the notebooks, each once, in the order named and sorted within each folder."""
    out = Path(output).resolve() if output else None
    if out:
        nearest = next(path for path in (out, *out.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InvalidRequest(f"{nearest} is not a writable folder; give -o another")
    targets: dict[Path, Target] = {}
    excluded = PathPatterns(exclude)
    for named in paths:
        if not os.path.exists(named):
            raise InvalidRequest(f"{named} does not exist; name a notebook or a folder of them")
        top = Path(named)
        for found in find_files(top, (".ipynb",), out) if top.is_dir() else [top]:
            if not excluded.covers(relative := _relative(found, named)):
                target = target_for(found, out and out / relative, inplace)
                targets.setdefault(target.path, target)
    if not targets:
        raise InvalidRequest(
            f"no notebook found in {', '.join(paths)}; name .ipynb files or their folder"
            + (", or exclude fewer" if exclude else "")
        )
    if out:
        _check_distinct(targets)
    return list(targets.values())


def target_for(found: Path, save_as: Path | None = None, inplace: bool = False) -> Target:
    path = found.parent.resolve() / found.name
    source = Path(os.path.realpath(path))
    if is_text(source):
        if inplace:
            raise InvalidRequest(f"{found} cannot hold outputs; use -o in place of --inplace")
        save_as = save_as and save_as.with_suffix(".ipynb")
    return Target(str(found), path, source, source if inplace else save_as)


def _relative(found: Path, named: str) -> Path:
    """A notebook's path from the current folder or, if it is outside, from the named path."""
    path = Path(os.path.abspath(found))
    if path.is_relative_to(Path.cwd()):
        return path.relative_to(Path.cwd())
    return path.relative_to(Path(os.path.abspath(named)).parent)


def _check_distinct(targets: dict[Path, Target]) -> None:
    owners: dict[Path | None, Target] = {}
    for target in targets.values():
        if target.save_as in targets:
            raise InvalidRequest(
                f"-o would overwrite {target.save_as}; use --inplace or another folder"
            )
        other = owners.setdefault(target.save_as, target)
        if other is not target:
            raise InvalidRequest(
                f"{other.shown} and {target.shown} would both be saved as {target.save_as}; "
                "run from a folder that holds both"
            )
