"""The checks of a modification, cheapest first. One that fails is the last."""

import difflib
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import yaml

from kernel_pool import InvalidRequest
from kernel_pool.sdk import find_secrets, in_thread, mask
from kernel_pool_analysis import syntax

from ..edits.space import syntax_error
from ..texts import plain
from ..verifier import Evidence, Verdict, Verifier, honesty, reading
from ..worktree import Snapshot
from . import suite, types
from .modification import Change, Terms, within_scope

_DATA = {
    ".json": json.loads,
    ".ipynb": json.loads,
    ".toml": tomllib.loads,
    ".yaml": lambda text: [*yaml.compose_all(text, yaml.SafeLoader)],
    ".yml": lambda text: [*yaml.compose_all(text, yaml.SafeLoader)],
}
_KINDS = ("syntax", "security", "lint", "honesty")


def without_running(changes: tuple[Change, ...], terms: Terms) -> Verdict:
    """All of the level `low`."""
    verdict = Verdict(evidence=[within_scope(changes, terms)])
    if not verdict.ok:
        return verdict
    found = [(change.path, each) for change in changes for each in _read(change, terms)]
    for kind in _KINDS:
        faults = [f"{n}: {e.detail}" for n, e in found if e.kind == kind and e.passed is False]
        left = [f"{n}: {e.detail}" for n, e in found if e.kind == kind and e.passed is None]
        passed = False if faults else None if left else True
        verdict = verdict.plus(Evidence(kind, passed, "; ".join((faults or left)[:3])))
    return verdict


async def validate(
    root: Path, changes: tuple[Change, ...], terms: Terms, verifier: Verifier
) -> Verdict:
    verdict = await in_thread(without_running, changes, terms)
    if terms.level == "low" or not verdict.ok:
        return verdict
    project = Snapshot(root, {each.path: each.after for each in changes})
    return verdict.plus(*await on_a_copy(project, terms, verifier))


async def on_a_copy(project: Snapshot, terms: Terms, verifier: Verifier) -> list[Evidence]:
    """What the level `medium` adds."""
    typed = await in_thread(types._new_type_errors, project, verifier.policy, terms.scope.ignore)
    if typed.passed is False:
        return [typed]
    return [typed, await suite.check_tests(project, terms, verifier.pool, verifier.policy)]


def _read(change: Change, terms: Terms) -> Iterator[Evidence]:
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
        yield from _of_notebook(old, new, terms)
    elif language:
        yield from _of_code(old, new, language, terms)


def _of_notebook(old: str, new: str, terms: Terms) -> Iterator[Evidence]:
    """A cell magic must begin its text, so each new cell with one is checked by itself."""
    (before, _), (cells, language) = _cells(old), _cells(new)
    if language:
        old, new = ("\n".join(c for c in each if c[:2] != "%%") + "\n" for each in (before, cells))
        yield from _of_code(old, new, language, terms)
        for cell in (each for each in cells if each[:2] == "%%" and each not in before):
            earlier = "".join(difflib.get_close_matches(cell, before, 1))
            yield from _of_code(earlier, cell, language, terms, alone=False)


def _of_code(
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
        return ["".join(each) for each in cells], syntax.language_named(named)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return [], None


def _secrets(text: str) -> set[str]:
    return {text[each.start : each.end] for each in find_secrets(text)}
