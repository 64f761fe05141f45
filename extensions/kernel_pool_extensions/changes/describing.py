"""Asks a model for the change that a description wants, and shows it why each one failed."""

import re
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from kernel_pool import InvalidRequest
from kernel_pool_analysis.syntax import ENDINGS

from .. import worktree
from ..model import ROUNDS, Model, ModelFailed, Reply, fenced
from ..verifier import Verdict
from .draft import Draft
from .modification import Change, Terms, is_test
from .replacing import FORM, replacements

_MOST_SHOWN, _MOST_LISTED = 60_000, 300
_SYSTEM = (
    "You change a project's code as asked, with the smallest change that does it well. "
    f"Do not change its tests or hide an error. {FORM}"
)
Judge = Callable[[tuple[Change, ...]], Awaitable[Verdict]]


async def described(
    root: Path, description: str, terms: Terms, model: Model, judge: Judge, secrets: Sequence[str]
) -> tuple[tuple[Change, ...], Verdict]:
    """The model's first change that passes `judge`, or else its last, with the verdict."""
    names, tried = worktree.regular_files(root), []

    async def objection(reply: Reply) -> str | None:
        try:
            changes = _changes(root, names, reply)
        except InvalidRequest as error:
            return str(error)
        tried.append((changes, verdict := await judge(changes)))
        return None if verdict.ok else verdict.feedback

    chat = model.chat(_SYSTEM, secrets=secrets)
    await chat.ask_until_accepted(_question(root, names, description, terms), objection)
    if not tried:
        raise ModelFailed(f"{model.name} sent no usable change in {ROUNDS} replies; try another")
    return tried[-1]


def _question(root: Path, names: list[str], description: str, terms: Terms) -> str:
    """With the files in scope that have most words in common with the description."""
    words = set(re.findall(r"\w{3,}", description.lower()))
    draft, texts = Draft(root), {}
    for name in (each for each in names if terms.scope.allows(each)):
        is_code = Path(name).suffix in ENDINGS and not name.endswith(".ipynb")
        is_wanted = is_code or name in description or terms.scope.paths
        if is_wanted and (root / name).stat().st_size < _MOST_SHOWN:
            try:
                texts[name] = draft.text(name)
            except InvalidRequest:
                continue

    def rank(name: str) -> tuple[bool, int, bool]:
        shared = words.intersection(re.findall(r"\w{3,}", f"{name} {texts[name]}".lower()))
        return name not in description, -len(shared), is_test(name)

    parts, room = [f"The project's files: {', '.join(names[:_MOST_LISTED])}"], _MOST_SHOWN
    for name in sorted(texts, key=rank):
        if len(texts[name]) <= room:
            room -= len(texts[name])
            parts.append(f"{name}\n{fenced(texts[name])}")
    if terms.scope.paths:
        parts.append(f"Change only {', '.join(terms.scope.paths)}.")
    return "\n\n".join([*parts, f"The change that is wanted: {description}"])


def _changes(root: Path, names: list[str], reply: Reply) -> tuple[Change, ...]:
    draft, found = Draft(root), [*replacements(reply)]
    if not found:
        raise InvalidRequest("it was cut off" if reply.cut_off else f"it had no block. {FORM}")
    for each in found:
        name = draft.name(each.heading)
        if name not in names and (each.old.strip() or (root / name).exists()):
            raise InvalidRequest(f"{name} is not one of the project's files")
        draft.put_text(name, each.applied(draft.text(name) if draft.file(name) else ""))
    return draft.changes()
