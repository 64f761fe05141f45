"""A trial's files: it works on private copies, which can be compared, kept or set aside."""

from __future__ import annotations

import contextlib
import hashlib
import json
import mmap
import os
import shutil
import stat
import tempfile
from typing import NamedTuple

from ..branching import descriptors, mappings
from ..branching.claims import locks_of
from ..branching.descriptors import Descriptor
from ..branching.held import Held
from ..branching.mappings import Mapping
from ..protocol import Change, Changes, Setup
from ..supervisor.tasks import Fds, take_turns
from . import keeping, obstacles, untraced
from .bounds import Bounds
from .copying import copy_file
from .mirror import Mirror
from .snapshots import permitted, tags_of

_CHUNK, _SHARE_OF_ROOM = 1 << 20, 8
_PAGE = 8 << 20  # a page of changes must fit in one frame


class _Spool(NamedTuple):
    """A file that collects what a trial writes to a log, for `keep` to add to the real one."""

    path: str
    log: str
    flags: int


class Trial:
    """Keeps one kernel, with its open files and mappings, on a mirror of the real files.

    It runs in the supervisor. `files` are always those that the held kernel has open at the time.
    """

    def __init__(self, setup: Setup, bounds: Bounds, is_traced: bool, origin: Trial | None) -> None:
        """A fork of a trial begins with the changes of that `origin`."""
        os.makedirs(setup.scratch, 0o700, exist_ok=True)
        self.mirror, self.is_traced = Mirror(setup.mirror, bounds), is_traced
        self._scratch, self._origin, self._folder = setup.scratch, origin, ""
        self._may_be_kept = setup.options.trial == "candidate"
        self._changes: dict[str, Change] = {}
        self._unlisted: list[tuple[str, Change]] = []
        self._spools: list[_Spool] = []
        self._protected: dict[tuple[int, descriptors.Identity], int] = {}  # the flags each had
        self._private: list[Mapping] = []
        self._copied_logs: dict[str, tuple[int, int]] = {}  # the size and the flags of each
        self._inherited: list[obstacles.Inherited] = []
        self._fds = Fds()
        # These have the parent's offsets, which must not stay behind what a winner has added.
        self._logs: list[int] = []

    def close(self) -> None:
        self._fds.close()
        self.mirror.locks.close()
        self._logs.clear()

    def identity_of(self, file: Descriptor) -> descriptors.Identity:
        """The device and inode by which its kernel knows an open file."""
        return self.mirror.identity(file.identity) if self.is_traced else file.identity

    def folder_of(self, pid: int) -> str:
        """The current folder of one of its processes, by its real name."""
        return self.mirror.name_of(os.readlink(f"/proc/{pid}/cwd"))

    async def enter(
        self, process: Held, files: list[Descriptor], shared: list[Mapping]
    ) -> list[Descriptor]:
        """Point a new kernel at its mirror. Returns the files that it can only read."""
        mirror, origin, self._origin = self.mirror, self._origin, None
        self._folder = (origin or self).folder_of(process.pid)
        mirror.locked_by_session = {each.path for each in locks_of(files)}
        if not self._may_be_kept:
            mirror.bounds.open_up(self._folder)
        if origin:
            mirror.copy_from(origin.mirror)
        elif not self.is_traced:
            await untraced.fill(mirror, self._folder)
        self._logs = [self._fds.add(os.dup(each.fd)) for each in files if each.only_writes]
        in_memory = {each.path for each in shared}
        self._inherited = [
            obstacles.Inherited(e.path, e.number, e.identity, e.offset, e.path in in_memory)
            for e in files
            if e.writes
        ]
        real = [each for each in files if not await self._enter_file(each)]
        mapped = [each for each in shared if not await self._enter_mapping(process, each)]
        self._private = await mappings.make_private(process, mapped)
        if origin or not self.is_traced:
            await process.call("chdir", os.fsencode(mirror.shown(mirror.place_of(self._folder))))
        return real

    async def _enter_file(self, file: Descriptor) -> bool:
        """Returns whether it now leads to a copy."""
        await take_turns()
        # Only what is added to a log can be kept without a copy of the rest.
        can_seek = self._may_be_kept and not file.flags & os.O_APPEND
        is_log = file.only_writes and (not can_seek or self.mirror.bounds.is_direct(file.path))
        if copy := self._copy_of(file.path, file.writes, is_log):
            file.reopen(copy)
            if file.only_writes:
                self._copied_logs[self.mirror.original_of(copy) or ""] = (
                    os.path.getsize(copy),
                    file.flags,
                )
        elif is_log:
            file.reopen(self._spool(file.path, file.flags), os.O_WRONLY | os.O_APPEND)
        elif file.writes:
            file.protect()
            self._protected[file.number, descriptors.identity(file.new or 0)] = file.flags
        return bool(copy)

    async def _enter_mapping(self, process: Held, mapping: Mapping) -> bool:
        if mapping.is_memory or not (copy := self._copy_of(mapping.path, mapping.writes)):
            return False
        await mapping.remap(process, copy, mmap.MAP_SHARED)
        return True

    def _copy_of(self, path: str, writes: bool, is_log: bool = False) -> str | None:
        """One that can be written is copied unless it is large beside the room that is left."""
        mirror, space = self.mirror, os.statvfs(self.mirror.root)
        room = space.f_bavail * space.f_frsize // _SHARE_OF_ROOM * (writes and not is_log)
        with contextlib.suppress(OSError):
            file = mirror.main_name(mirror.place_of(path))
            if not file.mode or (file.real and not self.is_traced):
                return None
            if (copy := mirror.spare_copy(file, room)) and writes:
                mirror.note_writer(mirror.place_of(file.path))
            return copy
        return None

    async def keep(self, process: Held | None, files: list[Descriptor]) -> None:
        """Apply the changes to the real files, and move the kernel out of the mirror."""
        self._spool_copied_logs(files)
        await keeping.apply(self.mirror)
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
        self.mirror.remove()
        with contextlib.suppress(OSError):  # a path into it that the winner has kept still works
            os.symlink("/", self.mirror.root)

    async def list_changes(
        self, process: Held | None, files: list[Descriptor], made: list[str], runs_cells: int
    ) -> Changes:
        """The obstacles to keeping its changes, and then those. `made` has the paths that it has
        made outside its mirror. If the list ends with `more`, the next call gives the next page.
        """
        if self._unlisted:
            return await self._next_page()
        mirror, changes = self.mirror, self._changes
        self._spool_copied_logs(files)
        if process:
            locks = locks_of(each for each in files if each.new is not None)
            await descriptors.install(process, files)
            for lock in locks:  # on the spool, from where `keep` takes them to the log
                await lock.take(process)
            await process.settle()
        for spool in self._spools:
            if os.path.getsize(spool.path):
                changes[spool.log] = Change("log", spool.path)
        changes.update({path: _change(path) for path in made if os.path.lexists(path)})
        found = await keeping.difference(mirror)
        changes.update({path: Change("gone") for path in found.gone})
        changes.update({each.path: self._change_of(each) for each in found.changed})
        if process:
            await self._note_mapped(process.pid)
        examples = await self._obstacles(found, process, files, runs_cells)
        self._unlisted = [each for each in changes.items() if not mirror.bounds.is_cache(each[0])]
        self._unlisted += [(path, Change(kind)) for kind, path in examples.items()]
        return await self._next_page()

    async def _obstacles(
        self,
        found: keeping.Difference,
        process: Held | None,
        files: list[Descriptor],
        runs_cells: int,
    ) -> dict[str, str]:
        """The first path for each kind of obstacle."""
        logs = {path: each.value for path, each in self._changes.items() if each.kind == "log"}
        kinds = [obstacles.of_session(self.mirror, found, logs, self._inherited, files)]
        if process:
            spools = {each.path: each.log for each in self._spools}
            own = (runs_cells, *process.paused.own_children)
            kinds.append(await obstacles.of_children(self.mirror, found, spools, process.pid, own))
        kinds.append(await obstacles.of_locks_and_edits(self.mirror, found, logs))
        return {kind: path for each in kinds for path, kind in [*each.items()][::-1]}

    async def _next_page(self) -> Changes:
        listed, size = [], 0
        while self._unlisted and size < _PAGE:
            path, change = self._unlisted.pop()
            listed.append((_printable(path), await _with_digest(change)))
            size += len(json.dumps(listed[-1]))
        listed += [("", Change("more"))] * bool(self._unlisted)
        return Changes(_printable(self._folder), listed)

    def _change_of(self, changed: keeping.Changed) -> Change:
        if changed.moved_from:
            return Change("moved", changed.moved_from)
        change = _change(self.mirror.root + changed.path)
        if change.kind == "link":
            return change._replace(value=self.mirror.original_of(change.value) or change.value)
        is_added = change.kind == "file" and changed.path in self.mirror.appended
        return change._replace(kind="added") if is_added else change

    async def set_aside(self, pid: int, name: str) -> None:
        """Put its version of each listed change in the folder `name`, and nowhere else."""
        folder = f"{self._folder}/{name}"
        for path, change in sorted(self._changes.items(), reverse=True):
            await take_turns()
            short = path.removeprefix(f"{self._folder}/")
            place = f"{folder}/outside{short}" if short.startswith("/") else f"{folder}/{short}"
            copy = self.mirror.root + path
            is_real = not os.path.lexists(copy) or change.value == path
            if change.kind == "folder" and is_real:
                with contextlib.suppress(OSError):  # another's files are in it
                    os.rmdir(path)
            if change.kind in ("gone", "folder", "moved"):  # the real files still have its data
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
        mirror, pid = self.mirror, process.pid
        for each in files:
            if flags := self._protected.get((each.number, each.identity)):
                each.reopen(flags=flags)
            elif (original := mirror.original_of(each.path)) and not each.is_nameless:
                with contextlib.suppress(OSError):
                    each.reopen(original)
        await descriptors.install(process, files)
        await process.settle()  # its locks are then looked up by descriptor
        for mapping in self._mapped(pid):
            await _write_mapping(pid, mapping, mapping.path)
            await mapping.remap(process, mapping.path, mmap.MAP_SHARED)
        for mapping in mappings.shared(pid):
            if not mapping.is_memory and (original := mirror.original_of(mapping.path)):
                await mapping.remap(process, original, mmap.MAP_SHARED)
        if original := mirror.original_of(os.readlink(f"/proc/{pid}/cwd")):
            await process.call("chdir", os.fsencode(original))

    def _spool(self, log: str, flags: int, start: bytes = b"") -> str:
        fd, path = tempfile.mkstemp(dir=self._scratch)
        with open(fd, "wb") as file:
            file.write(start)
        self._spools.append(_Spool(path, log, flags))
        return path

    def _spool_copied_logs(self, files: list[Descriptor]) -> None:
        """Take what was added to a log out of its copy, so that others' lines stay too."""
        mirror = self.mirror
        for path in mirror.appended:
            if (size := mirror.size_before_appending(path)) is not None:
                self._copied_logs.setdefault(path, (size, os.O_WRONLY | os.O_APPEND))
        while self._copied_logs:
            log, (size, flags) = self._copied_logs.popitem()
            added = _added_to(log, mirror.root + log, size)
            if added is not None and mirror.has_its_labels(log):
                mirror.note(log)
                spool = self._spool(log, flags, added)
                for each in files:
                    if each.only_writes and each.path == mirror.root + log:
                        each.reopen(spool, os.O_WRONLY | os.O_APPEND)
                        each.path = spool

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
    if os.path.islink(path):
        return Change("link", os.readlink(path))
    mode = os.lstat(path).st_mode
    if stat.S_ISDIR(mode):
        return Change("folder", _tags_as_text(path), mode)
    return Change("file", path, mode)


def _tags_as_text(path: str) -> str:
    return repr(sorted(tags_of(path).items()))


async def _with_digest(change: Change) -> Change:
    """The change, with a digest in place of the name of the file that has its content."""
    if change.kind != "file":
        return change._replace(value=_printable(change.value))
    digest = hashlib.sha256(_tags_as_text(change.value).encode())
    if stat.S_ISREG(change.mode):
        with Fds() as fds:
            with permitted(change.value, change.mode, stat.S_IRUSR):
                fd = fds.add(os.open(change.value, os.O_RDONLY | os.O_NONBLOCK))
            while data := os.read(fd, _CHUNK):
                digest.update(data)
                await take_turns()
    return change._replace(value=digest.hexdigest())


def _added_to(real: str, copy: str, size: int) -> bytes | None:
    """The end of a copy whose first `size` bytes are still those of the real file."""
    with contextlib.suppress(OSError), open(real, "rb") as one, open(copy, "rb") as other:
        steps = (min(_CHUNK, size - at) for at in range(0, size, _CHUNK))
        if all(one.read(step) == other.read(step) for step in steps):
            return other.read()
    return None


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
