"""Everything that the host and a sandbox say to each other, and how it is framed and checked.

An order goes from the host to a sandbox, and an event goes back. Both are named tuples, sent as
JSON: the type's name, and then its fields in order. A last field named `data` follows as bytes.
Jupyter messages travel beside them as they are.

The sandbox trusts the host. The host trusts nothing: `parse` checks each event against the types
of its fields. So those annotations are evaluated, also on Python 3.9, and use `Optional`.

To add an order or an event, define its type and list it in `Order`, `Question` or `Event`.
"""

import functools
import json
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Optional, Union, get_args, get_origin

MIB = 1 << 20
MAX_REQUEST = 64 * MIB
MAX_DATAGRAM = 128 * 1024  # between the host and a template
FILE_CHUNK = MIB
MAX_NAMED = 20  # processes, sockets or files that a fork's `Ready` names
MAX_SPARES = 120  # in one sandbox; see `ForkOptions.worth`
SPARE_TASKS = MAX_SPARES + 8  # that they may add to its limit of processes, as some come and go

# The files of a cgroup that a supervisor reads, by version: (role, controller, name).
METERS = {
    1: (
        ("kills", "memory", "memory.oom_control"),
        ("refusals", "pids", "pids.events"),
        ("cpu_ns", "cpuacct", "cpuacct.usage"),
    ),
    2: (
        ("kills", "memory", "memory.events"),
        ("refusals", "pids", "pids.events"),
        ("cpu_us", "cpu", "cpu.stat"),
    ),
}


class ProtocolError(ValueError):
    """The bytes are not what an honest host, supervisor or kernel would send."""


# Orders that start a sandbox. A template gets them as datagrams.


class Build(NamedTuple):
    """How to build a kernel, and what its private home holds."""

    kernel: dict[str, Any]
    """The plan for the module of `inside/kernels` that `kernel["module"]` names."""
    links: dict[str, str]
    copies: dict[str, str]


class SessionPlan(NamedTuple):
    """What a supervisor needs to know. Sizes are in bytes."""

    memory: int
    tasks: int
    cpus: Optional[float]
    disk: int
    output: int
    hard: list[str]
    """The limits that a cgroup or a tmpfs already enforces."""
    only_private: bool
    """The session can write only in its private folders."""
    folder: Optional[str]
    links: dict[str, str]
    env: dict[str, str]
    proxy: Optional[dict[str, str]]
    """The variables that name the allow-list proxy. The supervisor adds the port."""
    watch: Optional[dict[str, Any]]
    """A tracer's plan, if calls that follow the project's links are to be noted."""
    protected: Sequence[tuple[str, bool]] = ()
    """The paths that the host runs unasked, with False, and writable grants in them, with True."""


class StartTemplate(NamedTuple):
    build: Build
    isolation: dict[str, Any]


class StartAlone(NamedTuple):
    """Build a kernel and supervise it, in a sandbox that has no template."""

    build: Build
    isolation: dict[str, Any]
    env: dict[str, str]
    modules: Sequence[str]
    session: SessionPlan


class ForkSession(NamedTuple):
    """Fork a supervisor. Its socket comes with the order, followed by its cgroup's files."""

    name: str
    session: SessionPlan
    handles: list[str]
    """The role of each of those files."""


class ForkTemplate(NamedTuple):
    """Fork a template that imports more modules. Its socket comes with the order."""

    modules: Sequence[str]
    folder: Optional[str]


class Rehearse(NamedTuple):
    """Do once what is slow the first time, so that no fork has to."""

    what: Literal["failure", "completion"]


TemplateOrder = Union[ForkSession, ForkTemplate, Rehearse]


# Orders to a supervisor. Each is about the kernel that its frame names.


TrialMode = Union[bool, Literal["offline", "candidate"]]


class ForkOptions(NamedTuple):
    """What kind of copy to make of a kernel."""

    park: bool = False
    """The copy runs no cell. It sleeps until it is woken or forked."""
    brief: bool = False
    """The copy sleeps for one atomic cell."""
    replacing: bool = False
    """The copy is about to take the place of a kernel."""
    own_files: bool = False
    """The copy has its own private folders. One that sleeps has a snapshot of them."""
    read_only: bool = False
    reseed: bool = False
    trial: TrialMode = False
    """The copy's changes to files are its own. A candidate's may be kept, and an offline one has
    no network.
    """
    own_record: bool = False
    """The supervisor records the files that the copy uses apart from the original's."""
    worth: Optional[float] = None
    """For a sleeping copy that nobody asked for, about how many seconds it could save. The
    supervisor ends such copies, the least useful first, before a cell lacks memory or disk.
    """
    is_lifeline: bool = False
    """While it is the newest such copy and holds little, a cell that fills the memory ends before
    it does, so that the cell can be undone.
    """

    @property
    def is_spare(self) -> bool:
        """Such a copy is never woken. To restore it, fork it."""
        return self.park and self.worth is not None and not (self.brief or self.replacing)


class Start(NamedTuple):
    """Start an empty kernel."""

    id: int
    options: ForkOptions = ForkOptions()
    area: str = ""
    """Names the one folder in which a read-only kernel and its own forks can write."""
    trace: Optional[dict[str, Any]] = None
    """A tracer's plan, if the supervisor is to record which files the kernel uses."""
    folders: int = 0
    """The number of its private folders. The first kernel's are 0."""
    copied_folders: int = 0
    """If no folders have that number yet, they begin as a copy of these."""
    subfolder: str = ""
    """Where it starts, below the working folder."""


class Fork(NamedTuple):
    parent: int
    copy: Start


class Restart(NamedTuple):
    """Close the kernel, and then start another."""

    successor: Start


class Interrupt(NamedTuple):
    callback: bool = False
    """Interrupt what the kernel does outside a cell, such as a widget's callback."""


class Kill(NamedTuple):
    """End the kernel at once."""


class Close(NamedTuple):
    patience: float
    """The seconds that the kernel's exit handlers may take."""


class Wake(NamedTuple):
    """Have a sleeping copy run cells, once the kernel that it replaces has ended."""


class DropFolders(NamedTuple):
    """Remove private folders, whose last kernel has ended."""

    number: int


class AbandonFile(NamedTuple):
    """Drop the upload or download that is under way."""


Order = Union[Start, Fork, Restart, Interrupt, Kill, Close, Wake, DropFolders, AbandonFile]


# Questions: the orders to which a supervisor sends an `Answer`. NUL separates its paths.


class Ping(NamedTuple):
    """The answer is ASLEEP if the kernel's process is alive and waiting."""


ASLEEP = b"asleep"


class OwnMemory(NamedTuple):
    """Ask how many bytes ending this sleeping copy would free. The answer is in decimal digits."""


class ListChanged(NamedTuple):
    """Ask for the paths that are new or changed in the private working folder."""


class ListPrivate(NamedTuple):
    """Ask for the paths in the sandbox's private folders."""


class ListTouched(NamedTuple):
    """Ask for the paths that a trial changed, or tried to change."""


class ListChanges(NamedTuple):
    """Ask for the `Changes` that a trial has made."""

    is_adopted: bool = False
    """Its children then use no path until `KeepChanges` is done, or the trial has ended."""


class KeepChanges(NamedTuple):
    """Apply a trial's changes to the real files. Its kernel then sleeps until it gets `Wake`."""


class SetAside(NamedTuple):
    """After `ListChanges`, save the changed files in a folder below the session's current one."""

    folder: str


class CheckFiles(NamedTuple):
    """Ask whether the files, as they are now, would let a sleeping copy be restored."""


class TakeLocks(NamedTuple):
    """Have a sleeping copy take its locks on files, but for those that it has to wait for."""

    replaced: int
    """The kernel that it is to replace."""


class SaveFiles(NamedTuple):
    """For a kernel with no process, keep a snapshot of private folders until it is killed."""

    folders: int
    same_as: Optional[int] = None
    """Another such kernel, whose snapshot it is to have."""
    with_changes: Sequence[int] = ()
    """Two more. What changed in the working folder between their snapshots is changed in the new
    one too, and the answer has those paths.
    """
    open_in: Optional[int] = None
    """The kernel that a replay is to replace. What it has open is then moved out of the folders,
    and comes back if the snapshot is restored.
    """
    with_transfers: bool = False
    """What was uploaded or removed outside the working folder since the last such order is changed
    in the new snapshot too, and the answer has one of those paths.
    """


class RestoreFiles(NamedTuple):
    """Put that snapshot back. The answer names what is left behind."""

    folders: int
    user: Optional[int]
    """The one kernel that may be using the folders, if any may. Its caches then stay as they are.
    Beside any other, nothing is restored.
    """
    note: Optional[int] = None
    """Put back the files of this `NoteFiles` instead. The snapshot has the large ones."""
    replaced: Optional[int] = None
    """The kernel that `user` is to replace, which does not count as another."""


class NoteFiles(NamedTuple):
    """Keep the private files as the next cell finds them, for a replay.

    The answer is the number of entries.
    """

    folders: int
    number: int
    needed: Sequence[int]
    """The earlier notes that are still of use."""


class RewindTrial(NamedTuple):
    """Show a trial the files of a `NoteFiles`. With None, drop all that the trial has changed."""

    note: Optional[int]


class ListAccesses(NamedTuple):
    """Ask for the tracer's record as JSON. The kernel ends first, unless `so_far` is set."""

    so_far: bool = False
    """The kernel goes on, with a new record."""
    again: bool = False
    """With `so_far`, it keeps its record, so that the next answer has all this again."""


class Observe(NamedTuple):
    """Ask what cells have noted and saved. The answer is an `Observed`."""

    notes: str = ""
    """The name of the kernel's file of notes. Without it, no notes or files are listed."""
    named: Sequence[str] = ()
    """The paths that a notebook's parameters name."""
    project: Sequence[str] = ()
    own_tmp: bool = False
    own_shm: bool = False
    work: bool = False
    """These three say whether /tmp, /dev/shm and the working folder are private."""
    writable: Sequence[str] = ()
    """Paths of which the host wants to know whether a cell could change them."""


class Entry(NamedTuple):
    """A file, a folder or a link, by its path below some folder."""

    name: str
    kind: str
    """file, folder, link or other."""
    mode: int
    size: int = 0
    modified: float = 0
    target: str = ""


class ListFiles(NamedTuple):
    """Ask for a `Listing`. A name is absolute, or else taken from the working folder."""

    name: str
    after: Optional[str]
    """The page has the entries whose names follow this one. With None, it has none."""


class RemoveFile(NamedTuple):
    """Remove a file, a link, or a folder with all that is in it."""

    name: str


class ReadFile(NamedTuple):
    """Ask for the next chunk of a file. An empty name stands for the kernel's value file."""

    name: str
    first: bool


class WriteFile(NamedTuple):
    """Write the next chunk of a file or a folder, named as for `ReadFile`. The answer is its path.

    Nothing is replaced before the `last` chunk.
    """

    name: str
    entry: Entry
    """What the chunk belongs to. The `first` has an empty name, and the size of all."""
    first: bool
    last: bool
    data: bytes


Question = Union[
    Ping,
    OwnMemory,
    ListChanged,
    ListPrivate,
    ListTouched,
    ListChanges,
    KeepChanges,
    SetAside,
    CheckFiles,
    TakeLocks,
    SaveFiles,
    RestoreFiles,
    NoteFiles,
    RewindTrial,
    ListAccesses,
    Observe,
    ListFiles,
    RemoveFile,
    ReadFile,
    WriteFile,
]


# Between a supervisor and a kernel.


class Hold(NamedTuple):
    """Answer `Paused`, stop the threads, and obey until a `Release`. The socket comes with it."""

    to_fork: bool


class Paused(NamedTuple):
    """What a kernel tells its supervisor before it is held."""

    problem: str = ""
    """Why it cannot be copied. It is then not held."""
    language_info: dict[str, Any] = {}
    sure_to_start: bool = False
    """A copy is ready as soon as it is let go, so it sends no `Ready`."""
    left_behind: Sequence[str] = ()
    own_children: Sequence[int] = ()
    own_fds: Sequence[int] = ()
    """These two list what a copy does without or gets again, so that its loss is not reported."""
    loop_fds: Sequence[int] = ()
    """The descriptors that it has had from its start, for its event loop and its supervisor."""
    watched: Sequence[tuple[int, int, int]] = ()
    """What its event loop waits for, which gVisor does not tell: epoll, descriptor and events."""


class Setup(NamedTuple):
    """What a new kernel or a copy is to be."""

    id: int
    options: ForkOptions
    area: str
    """The folder in which it can write if it is read-only."""
    scratch: str
    """Its own folder, below `area`."""
    mirror: str
    """The folder for a trial's copy of the files."""
    beside: bool
    """It starts empty in a sandbox that has other kernels."""
    moves: Sequence[tuple[str, str]] = ()
    """The old and the new path of each private folder that it finds in another place."""
    inodes: Sequence[tuple[int, int, int, int]] = ()
    """The old device and inode, and the new ones, of each private file that it has open."""
    subfolder: str = ""


class Leave(NamedTuple):
    """The kernel is about to be closed while others in its sandbox go on."""


class Forked(NamedTuple):
    """Go on as the original. The copy with this id exists."""

    id: int


class Moved(NamedTuple):
    """Go on as a race's winner, whose cells are to run in this real folder."""

    folder: str
    inodes: Sequence[tuple[int, int, int, int]]
    """As in `Setup`, for the copies whose place the real files have taken."""


Release = Union[Setup, Forked, Moved]


# What a trial has done to files, as the data of the answer to `ListChanges`.

OBSTACLES = ("locked", "outdated", "held", "open", "in use")


class Change(NamedTuple):
    """What a trial has done to one path."""

    kind: str
    """gone, moved, folder, link, file, added (a file that was appended to), mapped or log.

    A list begins with one example of each of its `OBSTACLES`, and ends with `more` if it has
    another page.
    """
    value: str = ""
    """A link's target, an old path, or what tells one new content from another."""
    mode: int = 0


class Changes(NamedTuple):
    folder: str
    """The folder that the trial began in."""
    paths: list[tuple[str, Change]]


# Orders about values. Each is the header of a value file, which a cell with `Key.VALUE_FILE`
# answers. `rich` lists the formats for arrays and tables that the receiver can read.


class GetValues(NamedTuple):
    names: Sequence[str]
    rich: Sequence[str]
    as_tables: bool = False
    """SQL gives a table as a table, even if it was set from a list of records."""
    alone: bool = False
    """SQL may give the rows of its last query under the one name."""


class SetValues(NamedTuple):
    """Set these names and no others, whatever else the file holds."""

    names: Sequence[str]
    starts: Mapping[str, int] = {}
    """For values that came in several files, where the buffers of each begin."""
    unpickle: bool = False
    origins: Mapping[str, str] = {}
    """For copies of Python's variables, the digest of each original."""
    borrowed: Sequence[str] = ()
    """The tables that SQL is to drop again after its cell."""
    constants: Sequence[str] = ()
    """The names that JavaScript must declare again, after `MustDeclare`."""


class CallFunction(NamedTuple):
    """The file holds "arguments" and "keywords", and the reply holds "result"."""

    name: str
    rich: Sequence[str]


class AwaitResult(NamedTuple):
    """Await what the last call returned, after `MustAwait`."""


class DescribePython(NamedTuple):
    magic: str


class DigestValues(NamedTuple):
    names: Sequence[str]


class SurveySql(NamedTuple):
    """Find the names that a cell would use. The file holds its "code"."""


class CompareCopies(NamedTuple):
    current: Mapping[str, str]
    """The digest of each of Python's variables, to compare with `SetValues.origins`."""


ValueOrder = Union[
    GetValues,
    SetValues,
    CallFunction,
    AwaitResult,
    DescribePython,
    DigestValues,
    SurveySql,
    CompareCopies,
]


# Events. A function in an `Annotated` type bounds the value, after its type has been checked.


def _in_range(amount: float) -> float:
    if not 0 <= amount < 1e15:
        raise ValueError("an amount is out of range")
    return amount


def _first(count: int) -> Callable[[Any], Any]:
    return lambda items: items[:count]


_Amount = Annotated[float, _in_range]
_Names = Annotated[tuple[Annotated[str, _first(200)], ...], _first(MAX_NAMED)]
_Word = Annotated[str, lambda text: text[:20_000].replace("\0", "")]


class Isolated(NamedTuple):
    """The sandbox works, and the kernel is about to be built."""

    namespaces_open: bool = False


class Refused(NamedTuple):
    """The kernel could not be built, or a preload could not be imported."""

    error: str
    message: str
    missing: Optional[str]
    """The module that an ImportError names."""
    module: Optional[str]
    """The preload that failed."""
    untested: bool
    """The message is a version of ipykernel that our kernel was not tested on."""


class TemplateReady(NamedTuple):
    names: frozenset[str] = frozenset()
    """The top-level modules that the preloads looked for."""
    noisy: bool = False
    """The preloads printed something."""
    uncompiled: Optional[str] = None
    """The folder of the packages, if they have no bytecode. A sandbox cannot save any."""


class Ready(NamedTuple):
    """The kernel can run cells, or is parked."""

    language_info: dict[str, Any]
    left_behind: _Names = ()
    """The child processes and connections that a fork did not carry over."""
    written: _Names = ()
    """The files that both a fork and its original have open for writing."""


class Ranks(NamedTuple):
    scores: list[tuple[int, int]]
    """Process ids in the sandbox, each with its score for the out-of-memory killer."""


class Live(NamedTuple):
    """What a sandbox uses now."""

    cpu_ms: _Amount = 0
    memory_mb: _Amount = 0
    processes: Annotated[int, _in_range] = 0


class Finished(NamedTuple):
    """The supervisor's account of a cell."""

    cpu_ms: _Amount = 0
    peak_memory_mb: _Amount = 0
    fork_refused: bool = False
    live: Live = Live()
    truncated: bool = False
    files: Annotated[Sequence[str], _first(10_000)] = ()
    quiet: bool = False
    """`Observe` would find nothing new."""


class Exited(NamedTuple):
    """The kernel is gone."""

    cause: Optional[str]
    """None, or killed (at our request), late, memory, processes, disk, lost (its sandbox is) or
    dropped (it was a spare copy).
    """
    returncode: Optional[int] = None
    log: str = ""
    summary: Finished = Finished()
    removed: Annotated[Sequence[Annotated[str, _first(100)]], _first(100)] = ()
    """Private files that had to go, to leave room for a new kernel."""


class Answer(NamedTuple):
    id: int
    """The number that came with the question."""
    problem: Optional[str]
    data: bytes


class Observed(NamedTuple):
    """The data of the answer to `Observe`. A cell can forge its notes, as it can its outputs."""

    root: _Word = ""
    """The folder that holds the private ones."""
    notes: Annotated[Sequence[tuple[_Word, ...]], lambda notes: [n for n in notes if n[1:]]] = ()
    """Each has a kind and at least one more word."""
    saved: dict[_Word, str] = {}
    """The files in the private folders that may be results, each with a mark of its version."""
    links: Optional[Sequence[tuple[_Word, _Word, bool]]] = None
    """Each link of the project that a call followed out of the grants, where it led, and whether
    the call was a write. None if links are not watched."""
    writable: Optional[Sequence[_Word]] = None
    """The paths in `Observe.writable` that a cell could change."""


def _plausible(entry: Entry) -> Entry:
    is_known = entry.kind in ("file", "folder", "link", "other") and 0 <= entry.mode <= 0o7777
    is_named = entry.name and "/" not in entry.name and len(entry.name + entry.target) < 8192
    if not (is_known and is_named and 0 <= entry.size < 1 << 63 and abs(entry.modified) < 1e19):
        raise ValueError("an entry is malformed")
    return entry


class Listing(NamedTuple):
    """The data of the answer to `ListFiles`."""

    top: Annotated[Entry, _plausible]
    """What the name leads to."""
    entries: Sequence[Annotated[Entry, _plausible]] = ()
    has_more: bool = False


TemplateEvent = Union[Isolated, Refused, TemplateReady]
Event = Union[Isolated, Refused, Ready, Ranks, Live, Finished, Exited, Answer]


# Replies about values. Each is the header of the file that takes the order's place.


class Done(NamedTuple):
    """The file holds the values that were asked for, if any."""


class Problem(NamedTuple):
    text: Annotated[str, _first(1000)]
    missing: bool
    """No variable or function has the name."""


class MustAwait(NamedTuple):
    """A Python function has returned an awaitable."""


class MustDeclare(NamedTuple):
    """These are JavaScript constants, which only a new declaration can replace."""

    constants: Sequence[str]


class PythonFacts(NamedTuple):
    rich: Sequence[str]
    has_magic: bool
    """The user has loaded a cell magic of the name in `DescribePython`."""
    frames: list[str]
    """If that name is `sql`, the names of the variables that are tables."""


class Digests(NamedTuple):
    digests: dict[str, Annotated[str, _first(64)]]
    """The digest of each variable that exists. It is empty if the value cannot be sent."""
    numbered: list[str]
    """The tables whose index is made of numbers, and is not 0, 1, 2 and so on."""


class SqlUses(NamedTuple):
    reads: list[str]
    """The tables that the cell reads before it has made them."""
    made: list[str]
    compared: list[str]
    """The tables whose rows it compares as a whole."""
    variables: list[str]
    """The variables that are copies of Python's."""


class CopyStates(NamedTuple):
    states: dict[str, str]
    """For each name: missing, current, or own if the companion has made or changed it."""


ValueReply = Union[Done, Problem, MustAwait, MustDeclare, PythonFacts, Digests, SqlUses, CopyStates]


# What kpool adds to Jupyter messages.


Message = dict[str, Any]
"""A Jupyter message, with `channel`, `msg_type`, `buffers` and its `size` in bytes at the top."""


class Key:
    """The keys in a message's metadata. All begin with OURS, so a front end's can be dropped."""

    OURS = "kpool"
    # In a request.
    STDIN = "kpool_stdin"  # all the input that the cell can read
    LIVE = "kpool_live"  # a front end sent it, so the output limit is a rate
    TERSE = "kpool_terse"  # send no busy status, and no echo of the code
    SNAPSHOT = "kpool_snapshot"  # run the cell only if the snapshot of this id was made
    VALUE_FILE = "kpool_value_file"  # run no code, but answer the value file at this path
    KEEP_ROWS = "kpool_keep"  # a SQL cell keeps the rows of its last query
    NOTES = "kpool_notes"  # the plan for noting what cells look for
    BACKGROUND = "kpool_background"  # tell whether anything will run after the cell has ended
    MAGICS = "kpool_magics"  # the names of the magics that packages on the host answer
    # In what a kernel sends.
    FACTS = "kpool"  # value, exit_code, line, state_lost and background
    TRUNCATED = "kpool_truncated"  # the message has lost its middle
    INCIDENTS = "kpool_incidents"  # errors and warnings that did not fail the cell
    SHOWN_AT = "kpool_shown_at"  # the line that showed an error without raising it


# Frames. A frame is a header (payload length, kernel id, kind) and a payload. A payload is one or
# more length-prefixed parts: a JSON document, then binary buffers. A tunnel's payload is a
# stream's number, an operation and its bytes.


CONTROL = 0  # an order or an event
MESSAGE = 1  # a Jupyter message
OUTPUT = 2  # a Jupyter message that counts towards the output limit
TUNNEL = 3  # part of a connection to the allow-list proxy

OPEN, DATA, ACK, END, CLOSE = range(5)  # ACK grants more of the window; END is a half close
TUNNEL_WINDOW = 256 * 1024
MAX_TUNNELS = 64
GREETING = b"\0kpool link\0"  # on standard output, where start-up code may have printed first

_HEADER = struct.Struct(">IHB")
_LENGTH = struct.Struct(">I")
_TUNNEL = struct.Struct(">IB")
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=sorted)  # a set becomes a list


class Frame(NamedTuple):
    kind: int
    kernel: int
    payload: bytes


def dump(document: Any) -> bytes:
    """JSON as valid UTF-8, whatever lone surrogates the document holds."""
    return _ENCODER.encode(document).encode("utf-8", "replace")


def join(document: bytes, buffers: Sequence[bytes] = ()) -> bytes:
    return b"".join(_LENGTH.pack(len(part)) + part for part in (document, *buffers))


def split(payload: bytes) -> tuple[bytes, list[bytes]]:
    parts = []
    position = 0
    while position < len(payload):
        start = position + _LENGTH.size
        if start > len(payload):
            raise ProtocolError("a frame ends inside a length")
        position = start + _LENGTH.unpack_from(payload, position)[0]
        if position > len(payload):
            raise ProtocolError("a part is longer than its frame")
        parts.append(payload[start:position])
        if len(parts) > 10_000:
            raise ProtocolError("a frame has more than 10,000 parts")
    if not parts:
        raise ProtocolError("a frame is empty")
    return parts[0], parts[1:]


def load(payload: bytes) -> tuple[Any, list[bytes]]:
    """Read a payload from the host, without checks."""
    document, buffers = split(payload)
    return json.loads(document), buffers


def tunnel(number: int, op: int, data: bytes = b"") -> bytes:
    return _TUNNEL.pack(number, op) + data


def untunnel(payload: bytes) -> tuple[int, int, bytes]:
    if len(payload) < _TUNNEL.size or payload[_TUNNEL.size - 1] > CLOSE:
        raise ProtocolError("a tunnel's frame has no known operation")
    number, op = _TUNNEL.unpack_from(payload)
    return number, op, payload[_TUNNEL.size :]


def encode(kind: int, kernel: int, payload: bytes) -> bytes:
    return _HEADER.pack(len(payload), kernel, kind) + payload


class Decoder:
    """Cuts a byte stream into frames, and refuses an oversized one by its header alone."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        buffer = self._buffer
        buffer += data
        frames = []
        position = 0
        while len(buffer) - position >= _HEADER.size:
            length, kernel, kind = _HEADER.unpack_from(buffer, position)
            if kind > TUNNEL:
                raise ProtocolError(f"a frame has the unknown kind {kind}")
            if length > self._max_payload:
                raise ProtocolError(f"a frame of {length} bytes is over {self._max_payload}")
            start = position + _HEADER.size
            if start + length > len(buffer):
                break
            position = start + length
            frames.append(Frame(kind, kernel, bytes(buffer[start:position])))
        del buffer[:position]
        return frames


class Outbox:
    """Bytes on their way to a descriptor that must never block the writer."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.pending = bytearray()
        self.broken = False

    def flush(self) -> None:
        try:
            while self.pending:
                del self.pending[: os.write(self.fd, self.pending)]
        except BlockingIOError:
            pass
        except OSError:  # the reader is gone
            self.broken = True
            self.pending.clear()


# Orders and events to bytes, and back.


def _by_name(*unions: Any) -> dict[str, Any]:
    return {kind.__name__: kind for union in unions for kind in get_args(union)}


_ORDERS = _by_name(
    Union[StartTemplate, StartAlone, Hold, Leave], Release, TemplateOrder, Order, Question
)
_VALUE_ORDERS, _VALUE_REPLIES = _by_name(ValueOrder), _by_name(ValueReply)
_EVENTS, _TEMPLATE_EVENTS = _by_name(Event), _by_name(TemplateEvent)


def document_of(value: Any) -> list[Any]:
    """An order or an event, ready for JSON."""
    return [type(value).__name__, value]


def pack(value: Any, number: Optional[int] = None) -> bytes:
    """The payload for an order or an event. A question has a `number`, which its answer repeats."""
    name, buffers = type(value).__name__, ()
    names_a_file = isinstance(value, (ListFiles, RemoveFile, ReadFile, WriteFile))
    if value._fields[-1:] == ("data",):
        value, buffers = value[:-1], value[-1:]
    document = [name, value] if number is None else [name, value, number]
    # A name that is not UTF-8 has lone surrogates, which `dump` would replace.
    return join(json.dumps(document).encode() if names_a_file else dump(document), buffers)


def control(value: Any) -> bytes:
    """A whole frame, for an order or an event that names no kernel."""
    return encode(CONTROL, 0, pack(value))


def order_from(document: list[Any], buffers: Sequence[bytes] = ()) -> Any:
    return _rebuilt(_ORDERS[document[0]], [*document[1], *buffers])


def unpack(payload: bytes) -> tuple[Any, Optional[int]]:
    """An order, and its number if it is a question."""
    document, buffers = load(payload)
    return order_from(document, buffers), document[2] if document[2:] else None


def value_header(value: Union[ValueOrder, ValueReply]) -> dict[str, Any]:
    """A value file's header has its fields by name, for the JavaScript that also reads it."""
    return {"type": type(value).__name__, **value._asdict()}


def value_order(header: dict[str, Any]) -> ValueOrder:
    kind = _VALUE_ORDERS[header["type"]]
    return kind._make(map(header.get, kind._fields))


def _rebuilt(kind: Any, fields: list[Any]) -> Any:
    pairs = zip(kind.__annotations__.values(), fields)
    return kind._make(_rebuilt(t, each) if hasattr(t, "_fields") else each for t, each in pairs)


# The host's checks of what arrives. They raise ValueError, which `parse` makes a ProtocolError.


_DISPLAYS = ("display_data", "update_display_data", "execute_result")
_OUTPUT_FIELDS = {
    "stream": ("name", "text"),
    "display_data": ("data", "metadata"),
    "update_display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
    "error": ("ename", "evalue", "traceback"),
}


def parse(frame: Frame, loads: Callable[[bytes], Any]) -> Union[Event, Message]:
    """Raises ProtocolError. An output that is merely malformed becomes a note in its place.

    `loads` reads JSON. It must bound the depth, and refuse NaN.
    """
    try:
        text, buffers = split(frame.payload)
        if frame.kind == CONTROL:
            return _event(_EVENTS, loads(text), buffers)
        return {**_message(typed(loads(text), dict), buffers), "size": len(frame.payload)}
    except ValueError as error:
        if frame.kind != OUTPUT:
            raise ProtocolError(str(error)) from None
        envelope = {"header": {}, "parent_header": None, "metadata": {}, "channel": "iopub"}
        return {**_note(envelope, str(error)), "size": 0}


def parse_datagram(data: bytes, loads: Callable[[bytes], Any]) -> TemplateEvent:
    return _event(_TEMPLATE_EVENTS, loads(data), [])


def parse_value_reply(header: dict[str, Any]) -> ValueReply:
    if not (kind := _VALUE_REPLIES.get(typed(header.get("type"), str))):
        raise ValueError("an unknown reply")
    return checker(kind)([*map(header.get, kind._fields)])


def _event(known: dict[str, Any], document: Any, buffers: list[bytes]) -> Any:
    name, fields = typed(document, list)
    if typed(name, str) not in known:
        raise ValueError("an unknown event")
    return checker(known[name])(typed(fields, list) + buffers)


def typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError(f"found {type(value).__name__} in place of {kinds[0].__name__}")
    return value


@functools.cache
def checker(kind: Any) -> Callable[[Any], Any]:
    """A function that makes a value of this type from parsed JSON, or raises ValueError."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is None and hasattr(kind, "_fields"):
        return _row_checker(kind._make, kind.__annotations__.values())
    if origin is tuple and arguments[-1] is not Ellipsis:
        return _row_checker(tuple, arguments)
    if kind is Any:
        return lambda value: value
    if origin is None:
        kinds = (float, int) if kind is float else (kind,)
        return lambda value: typed(value, *kinds)
    check = checker(arguments[0])
    if origin is dict:
        member = checker(arguments[1])
        return lambda value: {check(key): member(each) for key, each in typed(value, dict).items()}
    if origin is Annotated:
        return lambda value: arguments[1](check(value))
    if origin is Union:  # only Optional
        return lambda value: None if value is None else check(value)
    collect = list if origin is Sequence else origin
    return lambda value: collect(map(check, typed(value, list)))


def _row_checker(make: Callable[[list[Any]], Any], kinds: Any) -> Callable[[Any], Any]:
    checks = [*map(checker, kinds)]

    def check_row(row: Any) -> Any:
        if len(typed(row, list)) != len(checks):
            raise ValueError(f"found {len(row)} fields in place of {len(checks)}")
        return make([check(each) for check, each in zip(checks, row)])

    return check_row


def _strings(value: Any) -> list[str]:
    return [typed(item, str) for item in typed(value, list)]


def _message(message: Message, buffers: list[bytes]) -> Message:
    for key in ("header", "parent_header", "metadata", "content"):
        typed(message.get(key), dict)
    typed(message.get("channel"), str)
    typed(message["parent_header"].get("msg_id"), str, type(None))
    message["msg_type"] = typed(message["header"].get("msg_type"), str)
    message["buffers"] = buffers
    try:
        check_content(message["msg_type"], message["content"])
    except ValueError as error:
        if message["channel"] != "iopub":
            raise
        return _note(message, f"{message['msg_type'][:40]}: {error}")
    return message


def check_content(msg_type: str, content: dict[str, Any]) -> None:
    """Check what the host will read of a message's content, and fill in its defaults."""
    if msg_type == "stream":
        typed(content.get("text"), str)
        if content.get("name") not in ("stdout", "stderr"):
            raise ValueError("an unknown stream")
    elif msg_type in _DISPLAYS:
        content["metadata"] = typed(content.get("metadata") or {}, dict)
        typed(typed(content.get("transient") or {}, dict).get("display_id"), str, int, type(None))
        data = typed(content.get("data"), dict)
        for mime, value in data.items():
            is_json = mime.startswith("application/") and mime.endswith(("/json", "+json"))
            if not is_json and type(value) is not str:
                data[mime] = "".join(_strings(value))
    elif msg_type == "error" or (msg_type == "execute_reply" and content.get("status") == "error"):
        for key in ("ename", "evalue"):
            typed(content.setdefault(key, ""), str)
        content["traceback"] = _strings(content.get("traceback") or [])
    if msg_type in ("execute_reply", "execute_result"):
        _count(content)


def _count(content: dict[str, Any]) -> None:
    if (typed(content.setdefault("execution_count", None), int, type(None)) or 0) < 0:
        raise ValueError("a negative count")


def _note(envelope: Message, problem: str) -> Message:
    content = {"name": "stderr", "text": f"[kpool: an output was left out: {problem}]\n"}
    header = {**envelope["header"], "msg_type": "stream"}
    return {**envelope, "header": header, "msg_type": "stream", "content": content, "buffers": []}


def output_of(message: Message) -> Optional[dict[str, Any]]:
    """The nbformat output that a checked message shows, if it shows one."""
    fields = _OUTPUT_FIELDS.get(message["msg_type"])
    if fields is None or message["channel"] != "iopub":
        return None
    kind = message["msg_type"].removeprefix("update_")
    return {"output_type": kind, **{name: message["content"][name] for name in fields}}
