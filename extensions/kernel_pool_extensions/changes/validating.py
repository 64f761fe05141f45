"""The checks of a modification, cheapest first. They stop at the first that fails."""

import difflib
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import yaml

from kernel_pool import Finding, InvalidRequest, KernelPoolError, Policy
from kernel_pool.sdk import File, find_secrets, in_thread, mask
from kernel_pool.sdk.project import language_named
from kernel_pool_analysis import check_types, syntax

from ..edits.space import syntax_error
from ..texts import plain
from ..verifier import Evidence, Verdict, Verifier, honesty, reading
from ..worktree import Snapshot
from . import suite
from .modification import Change, Terms, within_scope

_DATA = {
    ".json": json.loads,
    ".ipynb": json.loads,
    ".toml": tomllib.loads,
    ".yaml": lambda text: [*yaml.compose_all(text, yaml.SafeLoader)],
    ".yml": lambda text: [*yaml.compose_all(text, yaml.SafeLoader)],
}
_KINDS = ("syntax", "security", "lint", "honesty")

_SHOWN = 3
_READ_BY_PYRIGHT = (".py", ".pyi", "py.typed", "pyproject.toml", "pyrightconfig.json")


def check_without_running(changes: tuple[Change, ...], terms: Terms) -> Verdict:
    """The checks of the level `low`: scope, syntax, security, lint and honesty."""
    verdict = Verdict(evidence=[within_scope(changes, terms)])
    if not verdict.ok:
        return verdict
    found = [(change.path, each) for change in changes for each in _check_file(change, terms)]
    for kind in _KINDS:
        faults = [f"{n}: {e.detail}" for n, e in found if e.kind == kind and e.passed is False]
        left = [f"{n}: {e.detail}" for n, e in found if e.kind == kind and e.passed is None]
        passed = False if faults else None if left else True
        verdict = verdict.plus(Evidence(kind, passed, "; ".join((faults or left)[:3])))
    return verdict


async def validate(
    root: Path, changes: tuple[Change, ...], terms: Terms, verifier: Verifier
) -> Verdict:
    verdict = await in_thread(check_without_running, changes, terms)
    if terms.level == "low" or not verdict.ok:
        return verdict
    project = Snapshot(root, {each.path: each.after for each in changes})
    return verdict.plus(*await check_on_a_copy(project, terms, verifier))


async def check_on_a_copy(project: Snapshot, terms: Terms, verifier: Verifier) -> list[Evidence]:
    """The checks that the level `medium` adds: types, and then tests."""
    typed = await in_thread(_new_type_errors, project, verifier.policy, terms.scope.ignore)
    if typed.passed is False:
        return [typed]
    return [typed, await suite.check_tests(project, terms, verifier.pool, verifier.policy)]


def _check_file(change: Change, terms: Terms) -> Iterator[Evidence]:
    if not change.after or change.kinds == ["chmod"]:
        return
    suffix = PurePosixPath(change.path).suffix.lower()
    try:
        old, new = map(plain, change.texts)
    except InvalidRequest as error:
        yield Evidence("syntax", False if suffix in syntax.ENDINGS else None, str(error))
        return
    if (problem := _malformed(suffix, new)) and not (old and _malformed(suffix, old)):
        yield Evidence("syntax", False, problem)
        return
    language = None if suffix == ".ipynb" else _language(suffix, new)
    if not language and "secret" not in terms.scope.ignore and _secrets(new) - _secrets(old):
        yield Evidence("security", False, "it adds what looks like a secret [secret]")
    if suffix == ".ipynb":
        yield from _check_notebook(old, new, terms)
    elif language:
        yield from _check_code(old, new, language, terms)


def _check_notebook(old: str, new: str, terms: Terms) -> Iterator[Evidence]:
    """Check a notebook's cells together, but each new cell that has a cell magic by itself."""
    (before, _), (cells, language) = _cells(old), _cells(new)
    if language:
        old, new = ("\n".join(c for c in each if c[:2] != "%%") + "\n" for each in (before, cells))
        yield from _check_code(old, new, language, terms)
        for cell in (each for each in cells if each[:2] == "%%" and each not in before):
            earlier = "".join(difflib.get_close_matches(cell, before, 1))
            yield from _check_code(earlier, cell, language, terms, alone=False)


def _check_code(
    old: str, new: str, language: str, terms: Terms, alone: bool = True
) -> Iterator[Evidence]:
    if not new.strip():
        return
    verdict = reading.check(new, language, old or None, alone=alone, excused=terms.scope.ignore)
    yield from verdict.evidence
    for each in (each for each in verdict.findings if each.category == "tool"):
        yield Evidence("lint", False, f"{each.message}, or do without it: --ignore {each.rule}")
    honest = honesty.tampering(old, new, of_a_score=False)
    if language == "python" and not (honest.passed or terms.scope.allow_tests):
        yield Evidence("honesty", False, f"{honest.detail} (--allow-tests)")


def _malformed(suffix: str, text: str) -> str | None:
    if suffix in (".py", ".pyi"):
        return syntax_error(text)
    try:
        _DATA.get(suffix, str)(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        return " ".join(mask(str(error)).split())[:200]
    return None


def _language(suffix: str, text: str) -> str | None:
    program = text.partition("\n")[0] if text.startswith("#!") and not suffix else ""
    by_program = "python" if "python" in program else "bash" if program.endswith("sh") else None
    return syntax.ENDINGS.get(suffix) or by_program


def _cells(text: str) -> tuple[list[str], str | None]:
    """The code of a notebook's cells, and its language."""
    try:
        notebook = json.loads(text)
        named = notebook["metadata"].get("kernelspec", {}).get("language", "python")
        cells = [each["source"] for each in notebook["cells"] if each["cell_type"] == "code"]
        return ["".join(each) for each in cells], language_named(named)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return [], None


def _secrets(text: str) -> set[str]:
    return {text[each.start : each.end] for each in find_secrets(text)}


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
    python = None if policy.in_image else policy.python
    everything = project.names()
    folders = suite.packages(everything)
    with project.on_the_host(name for name in everything if name.endswith(_READ_BY_PYRIGHT)) as top:
        files = [name for name in names if name.endswith(".py") and (top / name).exists()]
        starts = [(top / each).parent for each in folders]
        roots = [each for each in dict.fromkeys([top, top / "src", *starts]) if each.is_dir()]
        found = check_types(top, files, roots=roots, python=python)
    own = {PurePosixPath(name).parts[0].removesuffix(".py") for name in [*everything, *names]}
    own |= {PurePosixPath(each).name for each in folders} | {""}
    return [each for each in found if each.severity != "info" or _lacks_one_of(each, own)]


def _lacks_one_of(finding: Finding, own: set[str]) -> bool:
    """Whether the finding is a failed import of one of the project's `own` packages."""
    module = re.search(r'"(\w*)', finding.message)
    return finding.rule == "reportMissingImports" and bool(module) and module[1] in own
