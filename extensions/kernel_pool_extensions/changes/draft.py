"""Edits to a project's files in memory, which keep each file's encoding, line ends and mode."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from kernel_pool import InvalidRequest
from kernel_pool.sdk import File

from .. import worktree
from ..diffs import lines_of
from ..splicing import spliced_lines
from ..texts import Saved, plain, with_ends_of
from ..worktree import StrPath
from .modification import Change

MAX_FILES = 2000
LineEdit = tuple[StrPath, int, int, str]


class Draft:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._before: dict[str, File | None] = {}
        self._after: dict[str, File | None] = {}

    def name(self, path: StrPath) -> str:
        return worktree.name_in(self.root, path)

    def file(self, name: str) -> File | None:
        """The file with the edits so far. The disk is read once, so a later change is noticed."""
        if name not in self._before:
            self._before[name] = self._after[name] = worktree.read(self.root, name)
        return self._after[name]

    def text(self, name: str) -> str:
        """The file's text with the edits so far, and with LF for every line end."""
        if (file := self.file(name)) is None:
            raise InvalidRequest(f"{name} does not exist in {self.root}; correct its name")
        return plain(Saved.of(file.data, name).text)

    def put(self, name: str, file: File | None) -> None:
        self.file(name)
        self._after[name] = file

    def put_text(self, name: str, text: str) -> None:
        file = self.file(name)
        saved = Saved.of(file.data if file else b"", name)
        data = saved.encoded(with_ends_of(saved.text, plain(text)) if file else text)
        self.put(name, replace(file, data=data) if file else File(data, worktree.new_mode()))

    def put_files(self, files: Mapping[StrPath, str | bytes | None]) -> None:
        if not isinstance(files, Mapping):
            raise InvalidRequest("files should be {path: text}, with None to delete one")
        for path, content in files.items():
            old = self.file(name := self.name(path))
            if isinstance(content, str):
                self.put_text(name, content)
            elif isinstance(content, bytes):
                self.put(name, File(content, old.mode if old else worktree.new_mode()))
            elif content is None and old:
                self.put(name, None)
            else:
                raise InvalidRequest(f"{name} needs text or bytes; None deletes a file that exists")

    def put_lines(self, edits: Iterable[LineEdit]) -> None:
        """Replace ranges of lines. All their numbers refer to the files before this call."""
        by_file: dict[str, list[tuple[int, int, str]]] = {}
        for edit in edits:
            if not isinstance(edit, tuple | list) or [*map(type, edit[1:])] != [int, int, str]:
                raise InvalidRequest(f"{edit!r:.80} should be (path, first, last, text)")
            by_file.setdefault(self.name(edit[0]), []).append((edit[1], edit[2], edit[3]))
        for name, found in by_file.items():
            self.put_text(name, _with_lines(name, self.text(name), found))

    def changes(self) -> tuple[Change, ...]:
        pairs = sorted(self._after.items())
        found = [Change(n, self._before[n], new) for n, new in pairs if new != self._before[n]]
        if not found:
            raise InvalidRequest("the edit changes nothing; perhaps it has been applied already")
        if len(found) > MAX_FILES:
            raise InvalidRequest(f"the edit changes over {MAX_FILES:,} files; split it")
        for each in (e for e in found if e.after and len(e.after.data) > worktree.MAX_SIZE):
            raise InvalidRequest(
                f"{each.path} would be over {worktree.MAX_SIZE >> 20} MB; split it"
            )
        return tuple(found)


def _with_lines(name: str, text: str, edits: list[tuple[int, int, str]]) -> str:
    is_ended = text.endswith("\n") or not text
    old, splices, done = lines_of(text if is_ended else f"{text}\n"), [], 0
    for first, last, lines in sorted(edits, key=lambda edit: edit[:2]):
        if not 0 <= first - 1 <= last <= len(old):
            raise InvalidRequest(f"{name} has no lines {first} to {last}; it has {len(old)}")
        if first - 1 < done:
            raise InvalidRequest(f"two edits overlap at line {first} of {name}; join them")
        splices.append((first - 1, last, lines and plain(lines).removesuffix("\n") + "\n"))
        done = last
    whole = spliced_lines(old, splices)
    return whole if is_ended else whole.removesuffix("\n")
