"""Applies a unified diff to a draft. A hunk may have moved, but each of its lines must match.

A diff that fits a file byte for byte is applied so. One that fits only its text, as from a system
with other line ends, is given the file's encoding and ends.
"""

import codecs
import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchedFile, PatchSet

from kernel_pool import InvalidRequest
from kernel_pool.sdk import File
from kernel_pool.sdk.text import encoding_of, read_text

from .. import worktree
from ..diffs import lines_of
from ..splicing import spliced_lines
from ..texts import Saved, plain
from .draft import Draft

MAX_SIZE = 16 << 20
_NOWHERE = "/dev/null"
_BYTES = "latin-1"  # one character for each


def apply(draft: Draft, diff: str | bytes) -> None:
    if not isinstance(diff, str | bytes) or len(diff) > MAX_SIZE:
        raise InvalidRequest(f"a diff is text of at most {MAX_SIZE >> 20} MB; give one")
    if isinstance(diff, bytes) and not encoding_of(diff).startswith("utf-8"):
        diff = read_text(diff, errors="replace", keep_ends=True)
    data = diff if isinstance(diff, bytes) else diff.encode(errors="replace")
    text = data.removeprefix(codecs.BOM_UTF8).decode(_BYTES)
    if "\n" not in text or re.search(r"(?m)^(\+\+\+ |diff ).*\r$", text):  # its own ends
        text = text.replace("\r\n", "\n") if "\n" in text else plain(text)
    try:
        files = PatchSet(lines_of(text if text.endswith("\n") else f"{text}\n"))
    except UnidiffParseError as error:
        raise InvalidRequest(f"the diff is malformed ({error!s:.100}); regenerate it") from None
    if not files:
        raise InvalidRequest("that is not a unified diff; make one with `git diff` or `diff -u`")
    for each in files:
        _apply(draft, each)


def _apply(draft: Draft, patch: PatchedFile) -> None:
    if patch.is_binary_file or patch.is_symlink or patch.is_submodule:
        raise InvalidRequest(f"{_read(patch.path)} is binary, a link or a submodule; leave it out")
    old, new = _names(draft, patch)
    name = new or old
    assert name
    _check_names(draft, old, new)
    if old != name:
        draft.put(name, draft.file(old) if old else File(b"", worktree.new_mode()))
        if old and "\ncopy from " not in str(patch.patch_info):
            draft.put(old, None)
    if len(patch) and not _exactly(draft, name, patch):
        draft.put_text(name, _patched(name, draft.text(name), patch, _read))
    file = draft.file(name)
    assert file
    if new is None:
        if draft.text(name):
            raise InvalidRequest(
                f"the diff deletes {name}, but not all of its lines; regenerate it"
            )
        draft.put(name, None)
    elif patch.target_mode and patch.target_mode != patch.source_mode:
        runs = (file.mode & 0o444) >> 2 if patch.target_mode.endswith("755") else 0
        draft.put(name, replace(file, mode=file.mode & ~0o111 | runs))


def _check_names(draft: Draft, old: str | None, new: str | None) -> None:
    if old != new and new and draft.file(new):
        raise InvalidRequest(f"the diff adds {new}, which exists; regenerate it")
    if old and not draft.file(old):
        raise InvalidRequest(f"the diff changes {old}, which is not in {draft.root}; correct it")


def _exactly(draft: Draft, name: str, patch: PatchedFile) -> bool:
    file = draft.file(name)
    assert file
    with contextlib.suppress(InvalidRequest):
        if not Saved.of(file.data, name).encoding.startswith("utf-8"):
            return False
    if b"\r" in file.data and not all(hunk.source_length for hunk in patch):
        return False  # no line of the diff shows whether it has the file's ends
    try:
        text = _patched(name, file.data.decode(_BYTES), patch, str)
    except InvalidRequest:
        return False
    draft.put(name, replace(file, data=text.encode(_BYTES)))
    return True


def _read(line: str) -> str:
    """Decode a line of the diff as UTF-8, or else leave it as Latin-1."""
    with contextlib.suppress(UnicodeError):
        line = line.encode(_BYTES).decode()
    return plain(line)


def _names(draft: Draft, patch: PatchedFile) -> tuple[str | None, str | None]:
    """The file's names before and after, with None where it does not exist.

    Only git's diffs can rename a file, since `diff -u` compares any two files.
    """
    old, new = (_unquoted(each) for each in (patch.source_file, patch.target_file))
    named, about = [each for each in (old, new) if each != _NOWHERE], str(patch.patch_info)
    if not all(named) or not named:
        raise InvalidRequest("the diff does not name its file; add the lines `--- a/…`, `+++ b/…`")
    if old[:2] == "a/" and re.search(r"(?m)^(rename|copy) from ", about):
        return draft.name(old[2:]), draft.name(new[2:])
    here = Path.cwd()  # as `patch` would take the names, where git takes them from the top
    start = here if draft.root in here.parents and "diff --git" not in about else draft.root
    found = _meant(draft, start, _stripped(named))
    is_new = old == _NOWHERE or (patch.is_added_file and not draft.file(found))
    is_gone = new == _NOWHERE or re.match("1970-01-01|1969-12-31", patch.target_timestamp or "")
    return None if is_new else found, None if is_gone else found


def _stripped(named: list[str]) -> list[str]:
    """The names without the folders that tell the two trees apart, such as `a/` and `b/`."""
    tops, _, rests = zip(*(each.partition("/") for each in named), strict=True)
    if len(named) == 2:
        return [*rests] if all(rests) and rests[0] == rests[1] and tops[0] != tops[1] else named
    return [*rests] if re.match(r"[abciow12]/", named[0]) else named


def _meant(draft: Draft, start: Path, named: list[str]) -> str:
    """The first of the diff's names that exists in the project, or else the new name."""
    paths = (folder / each for folder in (start, draft.root) for each in named[::-1])
    there = (each for each in paths if each.is_file() and each.resolve().is_relative_to(draft.root))
    return draft.name(next(there, start / named[-1] if start != draft.root else named[-1]))


def _unquoted(name: str) -> str:
    with contextlib.suppress(UnicodeError):
        if name.startswith('"'):
            name = codecs.decode(name[1:-1].encode(_BYTES), "unicode_escape")
    return _read(name).rstrip()


def _patched(name: str, text: str, patch: PatchedFile, read: Callable[[str], str]) -> str:
    lines, done, shift, splices = lines_of(text), 0, 0, []
    for hunk in patch:
        old, new = _sides(hunk, read)
        wanted = hunk.source_start - bool(old)
        if (at := _find(lines, old, wanted + shift, done)) is None:
            raise InvalidRequest(
                f"the diff does not fit {name} at line {hunk.source_start}; regenerate it"
            )
        done, shift = at + len(old), at - wanted
        splices.append((at, done, "".join(new)))
    return spliced_lines(lines, splices)


def _sides(hunk: Hunk, read: Callable[[str], str]) -> tuple[list[str], list[str]]:
    old, new, last = [], [], []
    for line in hunk:
        if line.line_type == "\\":
            for side in last:
                side[-1] = side[-1].removesuffix("\n")
        elif line.line_type:
            last = [old] * (not line.is_added) + [new] * (not line.is_removed)
            for side in last:
                side.append(read(line.value))
    return old, new


def _find(lines: list[str], old: list[str], near: int, least: int) -> int | None:
    """The index nearest to `near`, and at least `least`, at which the lines `old` occur."""
    if lines[near : near + len(old)] == old and least <= near <= len(lines):
        return near
    places = [at for at in range(least, len(lines)) if old and lines[at] == old[0]]
    places.sort(key=lambda at: abs(at - near))
    return next((at for at in places[:10_000] if lines[at : at + len(old)] == old), None)
