"""A trial's files: it works on private copies, which can be compared, kept or set aside."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import shutil
import stat
import tempfile
from typing import NamedTuple

from ..branching import Refused, descriptors, mappings
from ..branching.descriptors import Descriptor
from ..branching.held import Held
from ..branching.mappings import Mapping
from ..protocol import Change, Changes, Setup
from ..supervisor.tasks import Fds, take_turns
from . import stand_ins
from .copying import copy_file
from .mirror import Mirror

_CHUNK = 1 << 20


class _Spool(NamedTuple):
    """A file that collects what a trial writes to a log, for `keep` to add to the real one."""

    path: str
    log: str
    flags: int


class Trial:
    """Keeps one kernel, with its open files and mappings, in a mirror of its current folder.

    It runs in the supervisor. `files` are always those that the held kernel has open at the time.
    """

    def __init__(self, setup: Setup, folder: str) -> None:
        self._scratch = setup.scratch
        self._mirror = Mirror(setup.mirror, folder, setup.options.needed)
        self._changes: dict[str, Change] = {}
        self._spools: list[_Spool] = []
        self._protected: dict[tuple[int, descriptors.Identity], int] = {}  # the flags each had
        self._private: list[Mapping] = []
        self._copied_logs: dict[str, tuple[int, int]] = {}  # the size and the flags of each
        self._fds = Fds()
        # These have the parent's offsets, which must not stay behind what a winner has added.
        self._logs: list[int] = []

    def close(self) -> None:
        self._fds.close()
        self._logs.clear()

    def real_path(self, path: str) -> str:
        return self._mirror.original_of(path) or path

    async def enter(
        self, process: Held, files: list[Descriptor], shared: list[Mapping]
    ) -> list[Descriptor]:
        """Make the mirror, and move the kernel into it. Returns the files that it can only read."""
        mirror = self._mirror
        os.makedirs(self._scratch, 0o700, exist_ok=True)
        await mirror.fill()
        self._logs = [self._fds.add(os.dup(each.fd)) for each in files if each.only_writes]
        for each in files:
            if copy := mirror.copy_of(each.path):
                each.reopen(copy)
                if each.only_writes:
                    self._copied_logs[each.path] = os.path.getsize(copy), each.flags
            elif each.only_writes:  # such as a log
                each.reopen(self._spool(each.path, each.flags), os.O_WRONLY | os.O_APPEND)
            elif each.writes:
                each.protect()
                self._protected[each.number, descriptors.identity(each.new or 0)] = each.flags
        self._private = await mappings.make_private(process, shared)
        await process.call("chdir", os.fsencode(mirror.root + mirror.folder))
        return [each for each in files if not mirror.copy_of(each.path)]

    def refuse_if_partial(self) -> None:
        """Without ptrace, the links that stand in for what was not copied cannot be hidden."""
        if left_out := self._mirror.left_out():
            raise Refused(
                f"{_printable(left_out[0])} does not fit in a candidate's copy of the current "
                "folder, and with ptrace denied here a search of the folder would miss it; "
                "change to a smaller folder first, or run the candidates on forks"
            )

    async def keep(self, process: Held | None, files: list[Descriptor]) -> None:
        """Apply the changes to the real files, and move the kernel out of the mirror."""
        mirror = self._mirror
        await mirror.apply()
        for spool in self._spools:
            with (
                contextlib.suppress(FileNotFoundError),
                open(spool.path, "rb") as source,
                open(os.open(spool.log, spool.flags), "wb") as target,
            ):
                target.seek(0, os.SEEK_END)
                shutil.copyfileobj(source, target)
                target.flush()
                for each in (each for each in files if each.path == spool.path):
                    each.replace(os.dup(target.fileno()))
        for fd in self._logs:
            with contextlib.suppress(OSError):
                os.lseek(fd, 0, os.SEEK_END)
        if process:
            await self._leave(process, files)
        mirror.dissolve()

    async def list_changes(
        self, process: Held | None, files: list[Descriptor], made: list[str], appended: list[str]
    ) -> Changes:
        """`made` and `appended` are from the guard."""
        mirror, changes = self._mirror, self._changes
        await self._spool_copied_logs(process, files)
        for spool in self._spools:
            if os.path.getsize(spool.path):
                changes[spool.log] = Change("log", spool.path)
        changes.update({path: _change(path) for path in made if os.path.lexists(path)})
        gone, changed = await mirror.changes()
        changes.update({path: Change("gone") for path, _ in gone})
        for path, _ in changed:
            change = _change(mirror.root + path)
            if change.kind == "link":
                change = change._replace(value=self.real_path(change.value))
            changes[path] = change
        for path in appended:
            if path in changes and changes[path].kind == "file":
                changes[path] = changes[path]._replace(kind="added")
        if process:
            await self._note_mapped(process.pid)
        listed = [(_printable(path), await _with_digest(each)) for path, each in changes.items()]
        return Changes(_printable(mirror.folder), listed)

    async def set_aside(self, pid: int, name: str) -> None:
        """Put its version of each listed change in the folder `name`, and nowhere else."""
        folder = f"{self._mirror.folder}/{name}"
        for path, change in sorted(self._changes.items(), reverse=True):
            await take_turns()
            short = path.removeprefix(f"{self._mirror.folder}/")
            place = f"{folder}/outside{short}" if short.startswith("/") else f"{folder}/{short}"
            copy = self._mirror.root + path
            is_real = not os.path.lexists(copy) or change.value == path
            if change.kind == "folder" and is_real:
                with contextlib.suppress(OSError):  # another's files are in it
                    os.rmdir(path)
            if change.kind in ("gone", "folder"):
                continue
            os.makedirs(os.path.dirname(place), exist_ok=True)
            source = change.value if change.kind == "log" else path if is_real else copy
            if change.kind == "mapped":
                await copy_file(source, place)
                for mapping in (each for each in self._mapped(pid) if each.path == path):
                    await _write_mapping(pid, mapping, place)
            else:
                shutil.move(source, place)

    async def _leave(self, process: Held, files: list[Descriptor]) -> None:
        """Point the kernel's descriptors, mappings and folder at the real files."""
        mirror, pid = self._mirror, process.pid
        for each in files:
            if flags := self._protected.get((each.number, each.identity)):
                each.reopen(flags=flags)
            elif (original := mirror.original_of(each.path)) and not each.is_nameless:
                with contextlib.suppress(OSError):
                    each.reopen(original)
        await descriptors.install(process, files)
        for mapping in self._mapped(pid):
            await _write_mapping(pid, mapping, mapping.path)
            await mapping.remap(process, mapping.path, mmap.MAP_SHARED)
        for mapping in mappings.shared(pid):
            if not mapping.is_memory and (original := mirror.original_of(mapping.path)):
                await mapping.remap(process, original, mmap.MAP_SHARED)
        await process.call("chdir", os.fsencode(self.real_path(os.readlink(f"/proc/{pid}/cwd"))))

    def _spool(self, log: str, flags: int, start: bytes = b"") -> str:
        fd, path = tempfile.mkstemp(dir=self._scratch)
        with open(fd, "wb") as file:
            file.write(start)
        self._spools.append(_Spool(path, log, flags))
        return path

    async def _spool_copied_logs(self, process: Held | None, files: list[Descriptor]) -> None:
        """Take what was added to a log out of its copy, so that each trial's lines can be kept."""
        mirror = self._mirror
        while self._copied_logs:
            log, (size, flags) = self._copied_logs.popitem()
            if added := _added_to(log, mirror.root + log, size):
                mirror.note(log)
                spool = self._spool(log, flags, added)
                for each in files:
                    if each.only_writes and each.path == mirror.root + log:
                        each.reopen(spool, os.O_WRONLY | os.O_APPEND)
        if process:
            await descriptors.install(process, files)
            await process.settle()

    async def _note_mapped(self, pid: int) -> None:
        for mapping in self._mapped(pid):
            digest = hashlib.sha256()
            with Fds() as fds:
                for at, data in mapping.differences(pid, fds):
                    digest.update(b"%d " % at + data if data else b"")
                    await take_turns()
            if digest.digest() != hashlib.sha256().digest():
                before = self._changes.get(mapping.path, Change("mapped")).value
                self._changes[mapping.path] = Change("mapped", before + digest.hexdigest())

    def _mapped(self, pid: int) -> list[Mapping]:
        """The inherited mappings that were made private, and that the kernel still has."""
        maps = mappings.read_maps(pid) if self._private else b""
        return [each for each in self._private if each.is_still_there(maps)]


async def _write_mapping(pid: int, mapping: Mapping, path: str) -> None:
    with Fds() as fds:
        target = fds.add(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        for at, data in mapping.differences(pid, fds):
            os.pwrite(target, data, at)
            await take_turns()


def _change(path: str) -> Change:
    if target := stand_ins.target_of(path):
        return Change("link", stand_ins.unmarked(target))
    mode = os.lstat(path).st_mode
    return Change("folder", "", mode) if stat.S_ISDIR(mode) else Change("file", path, mode)


async def _with_digest(change: Change) -> Change:
    """The change, with a digest in place of the name of the file that has its content."""
    if change.kind != "file":
        return change._replace(value=_printable(change.value))
    digest = hashlib.sha256()
    if stat.S_ISREG(change.mode):
        with Fds() as fds:
            fd = fds.add(os.open(change.value, os.O_RDONLY | os.O_NONBLOCK))
            while data := os.read(fd, _CHUNK):
                digest.update(data)
                await take_turns()
    return change._replace(value=digest.hexdigest())


def _added_to(real: str, copy: str, size: int) -> bytes:
    """The end of a copy whose first `size` bytes are still those of the real file."""
    with contextlib.suppress(OSError), open(real, "rb") as one, open(copy, "rb") as other:
        if one.read(size) == other.read(size):
            return other.read()
    return b""


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
