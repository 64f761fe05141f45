"""What each action of `kpool evolve` does."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk.project import Destination, cores

from .. import texts, worktree
from ..changes.modification import Scope
from ..changes.workspace import Workspace
from ..versions.history import Version
from . import printing
from .projects import about, applied, checklist, path_of, pool_for, root_of, terms_of

_QUIETLY = 5  # seconds between lines of progress in a log


def run(arguments: argparse.Namespace) -> int:
    action = arguments.action
    if action == "strategies":
        return _strategies(arguments)
    if action == "run":
        return _search(arguments)
    root = root_of(arguments)
    if action in ("versions", "rollback", "redo"):
        return (_versions if action == "versions" else _move)(arguments, Workspace(root))
    with pool_for(arguments, root) as pool:
        work = {"propose": _propose, "validate": _validate, "apply": _apply}[action]
        return work(arguments, Workspace(root, pool=pool), terms_of(arguments, root))


def _propose(arguments: argparse.Namespace, space: Workspace, terms: dict[str, Any]) -> int:
    kinds = {"kinds": arguments.kind} if arguments.kind else {}
    allowed = {"allow_tests": arguments.allow_tests, "ignore": arguments.ignore}
    scope = Scope(paths=arguments.scope, **kinds, **allowed)
    found = space.propose(arguments.description, **_way(arguments), scope=scope, **terms)
    checked = f"{checklist(found.verdict)}\n" if found.verdict else ""
    then = f"Nothing is changed yet; `kpool evolve apply {found.id}` validates and applies it."
    said = f"Modification {found.id}: {found.description}\n{found.diff}{checked}{then}"
    printing.either(arguments.json, about(found), said)
    return int(bool(found.verdict and not found.verdict.ok))


def _way(arguments: argparse.Namespace) -> dict[str, Any]:
    def at(name: str) -> Path:
        return path_of(arguments, name)

    if (name := arguments.diff) == "-":
        return {"diff": sys.stdin.buffer.read(worktree.MAX_SIZE + 1)}
    if name is not None:
        return {"diff": texts.read_bytes(Path(name), worktree.MAX_SIZE)}
    if arguments.lines:
        return {"lines": [(at(file), *_span(span), text) for file, span, text in arguments.lines]}
    if words := arguments.rename:
        return {"rename": (at(words[0]), *words[1:])}
    if words := arguments.extract:
        return {"extract": (at(words[0]), *_span(words[1]), words[2])}
    if words := arguments.move:
        return {"move": (at(words[0]), words[1], at(words[2]))}
    return {}


def _span(word: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,9})(?:[-:,]([0-9]{1,9}))?", word)):
        raise InvalidRequest(f"{word!r:.80} is not a range of lines; write 12 or 12-15")
    return int(found[1]), int(found[2] or found[1])


def _validate(arguments: argparse.Namespace, space: Workspace, terms: dict[str, Any]) -> int:
    verdict = space.validate(arguments.number, **terms)
    printing.either(arguments.json, verdict, checklist(verdict))
    return int(not verdict.ok)


def _apply(arguments: argparse.Namespace, space: Workspace, terms: dict[str, Any]) -> int:
    approve = printing.approval(arguments.yes, "Apply it?")
    result, said = applied(space, space.proposal(arguments.number), approve, **terms)
    printing.either(arguments.json, result, said)
    return int(not result["applied"])


def _search(arguments: argparse.Namespace) -> int:
    from ..evolution.evolving import evolve, project_of

    files = ("evaluator", "benchmark", "holdout")
    given: dict[str, Any] = {
        name: path_of(arguments, e) for name in files if (e := getattr(arguments, name))
    }
    program = path_of(arguments, arguments.program)
    root = root_of(arguments) if arguments.project else project_of(program.resolve())
    terms, report = terms_of(arguments, root), _report(arguments.report)
    if not given.keys() & {"evaluator", "benchmark"} and arguments.test:
        if len(arguments.test) > 1:
            raise InvalidRequest("fitness comes from one file of tests; give --test once")
        given["tests"] = path_of(arguments, arguments.test[0])
    names = ("strategy", "seed", "budget", "attempts", "resume", "scheduler")
    how = {name: getattr(arguments, name) for name in names}
    how["model"] = not arguments.no_model
    with pool_for(arguments, root, cores()) as pool:
        space, progress = Workspace(root, pool=pool), _Progress()
        space._checks = terms
        limit = pool.policy.timeout if hasattr(arguments, "timeout") else None
        try:
            run = evolve(
                program, **given, **how, timeout=limit, workspace=space, on_progress=progress
            )
        finally:
            progress.end()
        result, said = {"applied": False}, ""
        if report:
            report.write(run.html().encode())
        if not arguments.json:
            printing.text(run)
        if (winner := run.modification) and arguments.apply:
            approve = printing.approval(arguments.yes, "Apply it?", shows=arguments.json)
            result, said = applied(space, winner, approve)
        elif winner:
            said = f"Nothing is changed yet; `kpool evolve apply {winner.id}` applies the winner."
    if arguments.json:
        printing.document({**run.model_dump(), "modification": winner and winner.id, **result})
    elif said:
        printing.text(f"\n{said}")
    return int(not (result["applied"] if arguments.apply else run.improved))


def _report(name: str | None) -> Destination | None:
    if name is not None and not name.lower().endswith((".html", ".htm")):
        raise InvalidRequest(f"the report is HTML; give {name} the ending .html")
    return None if name is None else Destination(name)


class _Progress:
    def __init__(self) -> None:
        self._is_live, self._last = sys.stderr.isatty(), time.monotonic()

    def __call__(self, said: str) -> None:
        if self._is_live:
            printing.progress(said)
        elif time.monotonic() - self._last >= _QUIETLY:
            self._last = time.monotonic()
            printing.text(f"kpool: {said}", sys.stderr)

    def end(self) -> None:
        if self._is_live:
            printing.progress("")


def _move(arguments: argparse.Namespace, space: Workspace) -> int:
    known = {each.id: each for each in space.versions()}
    now = space.redo() if arguments.action == "redo" else space.rollback(arguments.number)
    saved = [each for each in space.versions() if each.id not in known]
    lines = [f"Your edits to {', '.join(e.files)} are kept as version {e.id}." for e in saved]
    for each in (e for e in known.values() if e.current and e.parent == now.id):
        lines.append(f"Undid version {each.id} ({_title(each)}) in {', '.join(each.files[:5])}.")
    said = "\n".join([*lines, f"Now at version {now.id}: {_title(now)}"])
    printing.either(arguments.json, {"version": now, "saved": saved}, said)
    return 0


def _versions(arguments: argparse.Namespace, space: Workspace) -> int:
    found = space.versions()
    said = "\n".join(_tree(found)) or f"Nothing has been applied in {space.root}."
    printing.either(arguments.json, {"versions": found}, said)
    return 0


def _tree(versions: list[Version]) -> Iterator[str]:
    """Yield the versions as a tree. A version's last child keeps its indent; others get more."""
    waiting = [(each, 0) for each in versions[:1]]
    while waiting:
        each, depth = waiting.pop()
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.created))
        name = f"{'| ' * depth}{each.id} {_title(each)}"
        yield f"{' *'[each.current]} {when} {each.digest[:8]} {name}"
        children = [child for child in versions if child.parent == each.id][::-1]
        waiting += [(child, depth + bool(index)) for index, child in enumerate(children)]


def _title(version: Version) -> str:
    return version.label.partition("\n")[0][:100]


def _strategies(arguments: argparse.Namespace) -> int:
    from ..evolution.strategies import STRATEGIES

    found = {name: " ".join((each.__doc__ or "").split()) for name, each in STRATEGIES.items()}
    found["auto"] = "all of these, with most effort for those that have lately found a new best"
    printing.either(arguments.json, found, "\n".join(f"{n:18} {e}" for n, e in found.items()))
    return 0
