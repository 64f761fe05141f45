"""Applies a unified diff to a draft. A hunk may have moved, but each of its lines must match."""

import codecs
import json
import re
from dataclasses import replace

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchedFile, PatchSet

from kernel_pool.errors import InvalidRequest

from .. import worktree
from ..diffs import lines_of
from ..texts import plain
from ..worktree import File
from .draft import Draft

MAX_SIZE = 16 << 20
_NOWHERE = "/dev/null"


def apply(draft: Draft, diff: str | bytes) -> None:
    if not isinstance(diff, str | bytes) or len(diff) > MAX_SIZE:
        raise InvalidRequest(f"a diff is text of at most {MAX_SIZE >> 20} MB; give one")
    text = plain(diff if isinstance(diff, str) else _decoded(diff))
    try:
        files = PatchSet(lines_of(text if text.endswith("\n") else f"{text}\n"))
    except UnidiffParseError as error:
        raise InvalidRequest(f"the diff is malformed ({error!s:.100}); make it anew") from None
    if not files:
        raise InvalidRequest("that is not a unified diff; make one with `git diff` or `diff -u`")
    for each in files:
        _apply(draft, each)


def _decoded(data: bytes) -> str:
    """A line that is not UTF-8 is from a file in an older encoding."""
    if (encoding := json.detect_encoding(data)) != "utf-8":
        return data.decode(encoding, "replace")
    lines = []
    for line in data.splitlines(keepends=True):
        try:
            lines.append(line.decode())
        except UnicodeError:
            lines.append(line.decode("latin-1"))
    return "".join(lines)


def _apply(draft: Draft, patch: PatchedFile) -> None:
    if patch.is_binary_file or patch.is_symlink or patch.is_submodule:
        raise InvalidRequest(f"{patch.path} is binary, a link or a submodule; leave it out")
    old, new = _names(draft, patch)
    name = new or old
    assert name
    if old != new and new and draft.file(new):
        raise InvalidRequest(f"the diff adds {new}, which exists; make it anew")
    if old and not draft.file(old):
        raise InvalidRequest(f"the diff changes {old}, which is not in {draft.root}; correct it")
    if old != name:
        draft.put(name, draft.file(old) if old else File(b"", worktree.new_mode()))
        if old and "\ncopy from " not in str(patch.patch_info):
            draft.put(old, None)
    if len(patch):
        draft.put_text(name, _patched(name, lines_of(draft.text(name)), patch))
    file = draft.file(name)
    assert file
    if new is None:
        if draft.text(name):
            raise InvalidRequest(f"the diff deletes {name}, which holds more; make it anew")
        draft.put(name, None)
    elif patch.target_mode and patch.target_mode != patch.source_mode:
        runs = (file.mode & 0o444) >> 2 if patch.target_mode.endswith("755") else 0
        draft.put(name, replace(file, mode=file.mode & ~0o111 | runs))


def _names(draft: Draft, patch: PatchedFile) -> tuple[str | None, str | None]:
    """Before and after. Only git says that a file is renamed: `diff -u` names any two files."""
    old, new = (_unquoted(each) for each in (patch.source_file, patch.target_file))
    named = [each for each in (old, new) if each != _NOWHERE]
    if not all(named) or not named:
        raise InvalidRequest("the diff does not name its file; add the lines `--- a/…`, `+++ b/…`")
    has_prefix = all(re.match(r"[abciow12]/", each) for each in named) and old[:2] != new[:2]
    if has_prefix and re.search(r"^(rename|copy) from ", str(patch.patch_info), re.MULTILINE):
        return draft.name(old[2:]), draft.name(new[2:])
    found = _meant(draft, [each[2:] for each in named] if has_prefix else named)
    is_new = old == _NOWHERE or (patch.is_added_file and not draft.file(found))
    return None if is_new else found, None if new == _NOWHERE else found


def _meant(draft: Draft, named: list[str]) -> str:
    """Of two names, the one that exists, if need be without its first folder."""
    below = [each.partition("/")[2] for each in named if "/" in each and len(named) == 2]
    paths = (draft.root / each for each in (*named[::-1], *below))
    there = (e for e in paths if e.is_file() and e.resolve().is_relative_to(draft.root))
    return draft.name(next(there, named[-1]))


def _unquoted(name: str) -> str:
    if not name.startswith('"'):
        return name.rstrip()
    try:
        return codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1").decode()
    except UnicodeError:
        raise InvalidRequest(f"the name {name} is not UTF-8; rename the file") from None


def _patched(name: str, lines: list[str], patch: PatchedFile) -> str:
    done, shift, result = 0, 0, []
    for hunk in patch:
        old, new = _sides(hunk)
        wanted = hunk.source_start - bool(old)
        if (at := _find(lines, old, wanted + shift, done)) is None:
            raise InvalidRequest(
                f"the diff does not fit {name} at line {hunk.source_start}; make it anew"
            )
        result += [*lines[done:at], *new]
        done, shift = at + len(old), at - wanted
    return "".join([*result, *lines[done:]])


def _sides(hunk: Hunk) -> tuple[list[str], list[str]]:
    old, new, last = [], [], []
    for line in hunk:
        if line.line_type == "\\":
            for side in last:
                side[-1] = side[-1].removesuffix("\n")
        elif line.line_type:
            last = [old] * (not line.is_added) + [new] * (not line.is_removed)
            for side in last:
                side.append(line.value if side else line.value.removeprefix("\ufeff"))
    return old, new


def _find(lines: list[str], old: list[str], near: int, least: int) -> int | None:
    """The nearest place."""
    if lines[near : near + len(old)] == old and least <= near <= len(lines):
        return near
    places = [at for at in range(least, len(lines)) if old and lines[at] == old[0]]
    places.sort(key=lambda at: abs(at - near))
    return next((at for at in places[:10_000] if lines[at : at + len(old)] == old), None)
