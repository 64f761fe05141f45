"""The faults of type that a change brings, in its own files and in those that import them."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from kernel_pool import Finding, KernelPoolError, Policy
from kernel_pool.sdk import File
from kernel_pool.sdk.project import in_image
from kernel_pool_analysis import check_types

from ..verifier import Evidence
from ..worktree import Snapshot
from .suite import packages

_SHOWN = 3
_READ = (".py", ".pyi", "py.typed", "pyproject.toml", "pyrightconfig.json")


def _new_type_errors(project: Snapshot, policy: Policy, ignore: Sequence[str]) -> Evidence:
    """Look for type errors that the change brings, in its files and in those that import them."""
    changed = [name for name in project.changed if name.endswith((".py", ".pyi"))]
    if not changed:
        return Evidence("types", True, "it changes no Python")
    names = [*changed, *_importers(project, changed)]
    try:
        found = [each for each in _findings(project, names, policy) if each.rule not in ignore]
        before = _findings(project.unchanged(), names, policy) if found else []
    except KernelPoolError as error:
        return Evidence("types", False, f"its types could not be checked: {error}")
    known = Counter((each.file, each.rule) for each in before)
    said = {(each.file, each.message) for each in before}
    more = Counter((each.file, each.rule) for each in found) - known
    new = [each for each in found if (each.file, each.rule) in more]
    new.sort(key=lambda each: (each.file, each.message) in said)
    shown = (f"{e.file}:{e.line}: {e.message} [{e.rule}]" for e in new[: min(more.total(), _SHOWN)])
    return Evidence("types", not new, "; ".join(shown) or "pyright finds nothing new")


def _importers(project: Snapshot, changed: list[str]) -> list[str]:
    paths = map(PurePosixPath, changed)
    modules = {path.parent.name if path.stem == "__init__" else path.stem for path in paths}
    names = "|".join(map(re.escape, modules))
    pattern = re.compile(
        rf"(?m)^[ \t]*(?:from|import) (?:.*|.*import *\([^)]*)\b(?:{names})\b".encode()
    )
    others = project.entries(n for n in project.names() if n.endswith(".py") and n not in changed)
    return [name for name, item in others if isinstance(item, File) and pattern.search(item.data)]


def _findings(project: Snapshot, names: list[str], policy: Policy) -> list[Finding]:
    python = None if in_image(policy) else policy.python
    everything = project.names()
    folders = packages(everything)
    with project.on_the_host(name for name in everything if name.endswith(_READ)) as top:
        files = [name for name in names if name.endswith(".py") and (top / name).exists()]
        starts = [(top / each).parent for each in folders]
        roots = [each for each in dict.fromkeys([top, top / "src", *starts]) if each.is_dir()]
        found = check_types(top, files, roots=roots, python=python)
    own = {PurePosixPath(name).parts[0].removesuffix(".py") for name in [*everything, *names]}
    own |= {PurePosixPath(each).name for each in folders} | {""}
    return [each for each in found if each.severity != "info" or _lacks_one_of(each, own)]


def _lacks_one_of(finding: Finding, own: set[str]) -> bool:
    """Another package may be missing only here, but a module of the project is missing for all."""
    module = re.search(r'"(\w*)', finding.message)
    return finding.rule == "reportMissingImports" and bool(module) and module[1] in own
