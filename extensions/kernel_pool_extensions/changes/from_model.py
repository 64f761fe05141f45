"""Asks a model to change a project. It replies with blocks of text to find and to replace."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernel_pool import InvalidRequest
from kernel_pool_analysis.syntax import ENDINGS

from .. import worktree
from ..model import ROUNDS, Model, ModelFailed, Reply, fenced
from ..verifier import Verdict
from .draft import Draft
from .modification import Change, Terms, is_test

_MOST_SHOWN, _MOST_LISTED = 60_000, 300
FORM = (
    "Reply with one block for each change, in exactly this form:\n\n"
    "path/of/the/file\n<<<<<<< SEARCH\nwhole lines, exactly as they are, that occur once\n"
    "=======\nthe lines to put in their place\n>>>>>>> REPLACE\n\n"
    "For a new file, leave the part to search for empty. Keep the comments."
)
_SYSTEM = (
    "You change a project's code as asked, with the smallest change that does it well. "
    f"Do not change its tests or hide an error. {FORM}"
)
Judge = Callable[[tuple[Change, ...]], Awaitable[Verdict]]

_BLOCK = re.compile(
    r"^<{5,9} SEARCH[ \t]*\n(.*?)^={5,9}[ \t]*\n(.*?)^>{5,9} REPLACE", re.MULTILINE | re.DOTALL
)


async def ask_for_change(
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
    """The prompt, with the files in scope that share most words with the description."""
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
        problem = "was cut off" if reply.cut_off else f"had no block. {FORM}"
        raise InvalidRequest(f"the reply {problem}")
    for each in found:
        name = draft.name(each.heading)
        if name not in names and (each.old.strip() or (root / name).exists()):
            raise InvalidRequest(f"{name} is not one of the project's files")
        draft.put_text(name, each.applied(draft.text(name) if draft.file(name) else ""))
    return draft.changes()


@dataclass(frozen=True)
class Replacement:
    heading: str
    """The line above the block, which should be a file's name."""
    old: str
    new: str

    def applied(self, text: str) -> str:
        """The text after the replacement. Raises InvalidRequest, with a message for the model."""
        if not self.old.strip():
            if text.strip():
                raise InvalidRequest("the part to search for is empty, but the file exists")
            return self.new
        ended = text if text.endswith("\n") else f"{text}\n"
        if (count := f"\n{ended}".count(f"\n{self.old}")) != 1:
            raise InvalidRequest(f"these lines occur {count} times, and not once:\n{self.old}")
        changed = f"\n{ended}".replace(f"\n{self.old}", f"\n{self.new}")[1:]
        return changed if ended == text else changed.removesuffix("\n")


def replacements(reply: Reply) -> Iterator[Replacement]:
    """The reply's blocks. A reply that was cut off gives none, as it holds half a change."""
    text, done, heading = "" if reply.cut_off else reply.text.replace("\r\n", "\n"), 0, ""
    for found in _BLOCK.finditer(text):
        above = [line for line in text[done : found.start()].split("\n") if line.strip()]
        above = [line.strip(" \t`*#:") for line in above if not line.lstrip().startswith("```")]
        heading, done = above[-1] if above else heading, found.end()
        yield Replacement(heading, found[1], found[2])
