"""A session's private folders are part of its state: a branch has its own, and a rollback restores them."""

import contextlib

import pytest

import kernel_pool as kp
from kernel_pool.inside import linux
from kernel_pool.inside.workdir.overlays import SMALL_COUNT
from support import available, succeeds

SET_UP = """
import mmap, os, pathlib, shutil, sqlite3, stat, subprocess, tempfile
from pathlib import Path
def listing():
    found, inodes = {}, {}
    for top in ('.', os.environ['HOME'], os.environ['TMPDIR']):
        for folder, folders, files in os.walk(f'{top}/tree'):
            for path in sorted(f'{folder}/{name}' for name in ('.', *folders, *files)):
                info = os.lstat(path)
                is_file = stat.S_ISREG(info.st_mode) and info.st_mode & 0o400
                content = Path(path).read_text() if is_file else os.path.islink(path) and os.readlink(path)
                found[f'{len(found)} {path[len(top):]}'] = [info.st_mode, info.st_mtime_ns, content, info.st_nlink if is_file else 0]
            folders.sort()
    return found
for top in ('.', os.environ['HOME'], os.environ['TMPDIR']):
    os.makedirs(f'{top}/tree/sub/deep')
    for name in ('file', 'other', 'linked', 'secret', 'sub/deep/file'):
        Path(top, 'tree', name).write_text(name)
os.link('tree/linked', 'tree/sub/twin'); os.symlink('sub/deep', 'tree/link'); os.mkfifo('tree/pipe')
os.chmod('tree/secret', 0); os.mkdir('tree/fixed'); Path('tree/fixed/file').write_text('fixed'); os.chmod('tree/fixed', 0o555)
"""
CHANGES = [
    "Path('tree/file').write_text('same')",
    "Path('~/tree/new').expanduser().write_text('new'); Path(tempfile.gettempdir(), 'tree/file').unlink()",
    "os.chmod('tree/file', 0o751); os.chmod('tree/sub', 0o711)",
    "os.rename('tree/sub', 'tree/moved'); Path('tree/moved/deep/file').write_text('moved')",
    "subprocess.run('mv tree/sub/deep tree/up && mv tree forest', shell=True, check=True)",
    "shutil.rmtree('tree/sub'); Path('tree/sub').write_text('a file now')",
    "os.unlink('tree/file'); os.makedirs('tree/file/folder')",
    "os.unlink('tree/link'); os.symlink('file', 'tree/link')",
    "Path('tree/linked').write_text('both'); assert Path('tree/sub/twin').read_text() == 'both'",
    "os.link('tree/file', 'second'); Path('second').write_text('by another name'); os.unlink('second')",
    "os.chmod('tree/fixed', 0o755); os.unlink('tree/fixed/file'); os.chmod('tree/fixed', 0)",
    "os.chmod('tree/secret', 0o600); assert Path('tree/secret').read_text() == 'secret'",
    "t = os.stat('tree/other')\nwith open('tree/other', 'r+b') as f, mmap.mmap(f.fileno(), 0) as m: m[0] = m[1]\nos.utime('tree/other', ns=(t.st_atime_ns, t.st_mtime_ns))",
]
BALLAST = (
    f"os.mkdir('ballast'); [Path(f'ballast/{{n}}').write_text('.') for n in range({SMALL_COUNT})]"
)


@pytest.fixture(params=["bubblewrap", "overlay", "process", "docker"])
def kind(request):
    return request.param


@pytest.fixture
def sandbox(kind):
    return "bubblewrap" if kind == "overlay" else available(kind)


@pytest.fixture
def session(open_session, kind):
    succeeds(made := open_session(), SET_UP + BALLAST * (kind == "overlay"))
    return made


def listing(session):
    return succeeds(session, "listing()").value


def test_each_change_stays_in_its_branch_and_is_rolled_back(session, kind):
    before, saved, sibling = listing(session), session.checkpoint(), session.fork()
    is_overlay = (
        "any(' /run/kpool ' in line and 'overlay' in line for line in open('/proc/self/mounts'))"
    )
    assert succeeds(sibling, is_overlay).value == (kind == "overlay")
    for code in CHANGES:
        with session.fork() as branch:
            assert branch.run(f"{code}\n1 / 0", atomic=True).rolled_back
            assert listing(branch) == before, code
            succeeds(branch, code)
            with branch.fork() as child:
                assert listing(child) == listing(branch) != before, code
        succeeds(session, code)
        after, later = listing(session), session.checkpoint()
        for checkpoint, expected in ((saved, before), (later, after), (saved, before)):
            session.rollback(checkpoint)
            assert listing(session) == expected, code
        later.release()
    assert listing(sibling) == before


def test_open_files_mappings_locks_and_the_folder_follow_the_copy(session):
    succeeds(
        session,
        """
import fcntl, numpy, sys
array = numpy.memmap('array', mode='w+', shape=4); view = numpy.memmap('array', mode='r')
log, file, folder = open('log', 'w'), open('tree/file', 'r+b', 0), os.open('tree', os.O_RDONLY)
file.read(1); fcntl.lockf(file, fcntl.LOCK_EX); log.write('a'); os.chdir('tree/sub')
def use():
    array[0] += 1; log.write('b'); log.flush(); file.write(b'!'); os.mkdir('made', dir_fd=folder); open('here', 'x')
    probe = [sys.executable, '-c', 'import fcntl; fcntl.lockf(open("../file", "r+"), fcntl.LOCK_EX | fcntl.LOCK_NB)']
    is_locked = b'BlockingIOError' in subprocess.run(probe, capture_output=True).stderr
    return [int(view[0]), is_locked, *(Path('../..', name).read_text()[:4] for name in ('array', 'log', 'tree/file'))]
""",
    )
    expected = [1, True, "\1\0\0\0", "ab", "f!le"]
    saved, branch = session.checkpoint(), session.fork()
    for each in (branch.fork(), branch, session):
        assert succeeds(each, "use()").value == expected
    succeeds(
        session,
        "array[0] = 9; os.unlink('../../log'); os.chdir('/'); shutil.rmtree(Path.home() / '../work/tree/sub')",
    )
    session.rollback(saved)
    assert session.run("use(); 1 / 0", atomic=True).rolled_back
    assert succeeds(session, "use()").value == expected and session.left_behind == ()


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_an_open_database_is_whole_on_both_sides_and_after_a_rollback(session, sandbox, mode):
    succeeds(
        session,
        f"db = sqlite3.connect('db'); db.executescript('pragma journal_mode={mode}; create table t(x)')",
    )
    succeeds(session, "db.execute('insert into t values (1)')")  # and it stays in that transaction
    add = "db.execute('insert into t values ({})'); db.commit()\n"
    add += "[x for x, in sqlite3.connect('db').execute('select x from t')], db.execute('pragma integrity_check').fetchone()[0]"
    saved, branch = session.checkpoint(), session.fork()
    if sandbox == "bubblewrap" or mode == "wal":
        assert succeeds(branch, add.format(2)).value == [[1, 2], "ok"]
    else:  # SQLite names its journal by the old path
        assert branch.run(add.format(2)).error.name == "OperationalError"
    assert succeeds(session, add.format(3)).value == [[1, 3], "ok"]
    succeeds(session, "db.close()")
    session.rollback(saved)
    assert succeeds(session, add.format(4)).value == [[1, 4], "ok"]


@pytest.mark.parametrize("sandbox", ["bubblewrap", "docker"])
def test_a_rollback_restores_shared_memory_and_spares_a_branch_s(session):
    succeeds(session, "from multiprocessing.shared_memory import SharedMemory")
    succeeds(session, "block = SharedMemory('old', True, 1); block.buf[0] = 1")
    saved = session.checkpoint()
    change = "block.buf[0] = 2; Path('/dev/shm/new').touch()"
    look = "[block.buf[0], list(Path('/dev/shm/old').read_bytes()), os.listdir('/dev/shm')]"
    for _ in range(2):
        succeeds(session, change)
        session.rollback(saved)
        assert succeeds(session, look).value == [1, [1], ["old"]]
        with session.fork() as branch:
            succeeds(branch, "block.buf[0] = 3; Path('/dev/shm/own').write_text('kept')")
            session.rollback(saved)
            assert succeeds(branch, "Path('/dev/shm/own').read_text()").value == "kept"
            assert succeeds(session, "block.buf[0]").value == 1


def test_an_absolute_path_leads_to_the_branch_s_own_file_or_fails(session, sandbox):
    succeeds(
        session,
        "paths = [os.path.abspath('tree/file'), os.path.expanduser('~/tree/file'), tempfile.gettempdir() + '/tree/file']",
    )
    if sandbox != "process":
        succeeds(session, "paths.append('/tmp/top'); Path('/tmp/top').write_text('file')")
    if sandbox == "bubblewrap":
        succeeds(session, "paths.append('/dev/shm/top'); Path('/dev/shm/top').write_text('file')")
    branch = session.fork()
    for each in (branch, branch.fork()):
        for place in range(len(session.get("paths"))):
            result = each.run(f"Path(paths[{place}]).write_text('changed')")
            assert result.ok if sandbox == "bubblewrap" else result.error.name == "PermissionError"
        assert ("moved_folders" in result.sandbox.unenforced) == (sandbox != "bubblewrap")
    assert succeeds(session, "{Path(each).read_text() for each in paths}").text == "{'file'}"


def test_what_a_living_child_has_written_to_a_mapping_is_saved(session):
    child = "import mmap; f = open('tree/file', 'r+b'); m = mmap.mmap(f.fileno(), 0)\n"
    child += "while True: m[:] = m[:] and input().encode(); print(flush=True)"
    succeeds(
        session,
        f"import sys; child = subprocess.Popen([sys.executable, '-c', {child!r}], stdin=-1, stdout=-1, bufsize=0)",
    )
    saved = {}
    for text in ("1111", "2222", "3333"):
        succeeds(session, f"child.stdin.write(b'{text}\\n'); child.stdout.readline()")
        saved[text] = session.checkpoint()
    for text, each in saved.items():
        session.rollback(each)
        assert session.download("tree/file") == text.encode()


@pytest.mark.skipif(linux.version() < (6, 6), reason="tmpfs has no extended attributes")
def test_extended_attributes_are_copied_and_restored(session):
    tags = (
        "[{e: os.getxattr(p, e).decode() for e in os.listxattr(p)} for p in ('tree', 'tree/file')]"
    )
    tagging = "[os.setxattr(path, 'user.{}', b'{}') for path in ('tree', 'tree/file')]"
    succeeds(session, tagging.format("a", 1))
    saved, branch = session.checkpoint(), session.fork()
    succeeds(session, f"{tagging.format('a', 2)}; {tagging.format('b', 3)}")
    session.rollback(saved)
    assert [succeeds(each, tags).value for each in (session, branch)] == [[{"user.a": "1"}] * 2] * 2


def test_transfers_new_files_restarts_and_races_use_the_branch_s_folder(session):
    branch = session.fork()
    branch.upload(b"up", "uploaded")
    assert succeeds(branch, "shutil.copy('uploaded', 'tree/file')").files == ["tree/file"]
    assert branch.race({"a": "Path('raced').write_text('won')"}).winner == "a"
    branch.restart()
    succeeds(
        branch,
        "import os; os.rename('tree', 'moved'); open(os.path.expanduser('~/tree/file'), 'w')",
    )
    assert [branch.download(name) for name in ("moved/file", "raced")] == [b"up", b"won"]
    assert session.download("tree/file") == b"file"
    assert succeeds(
        session, "os.path.exists('uploaded'), Path.home().joinpath('tree/file').read_text()"
    ).value == [False, "file"]


def test_the_rest_of_an_imported_package_is_found_in_a_branch(session):
    succeeds(
        session,
        "os.mkdir('mine'); Path('mine/__init__.py').touch(); Path('mine/late.py').write_text('x = 1'); import mine",
    )
    assert succeeds(session.fork().fork(), "import mine.late; mine.late.x").value == 1


def test_a_grant_is_never_copied_or_rolled_back(open_session, tmp_path, kind):
    (tmp_path / "kept").write_text("old")
    session = open_session(write=[tmp_path])
    succeeds(session, SET_UP + BALLAST * (kind == "overlay") + f"\ngrant = Path({str(tmp_path)!r})")
    saved = session.checkpoint()
    with session.fork() as branch:
        succeeds(branch, "(grant / 'kept').write_text('new'); os.symlink(grant, 'granted')")
    succeeds(
        session,
        "(grant / 'file').write_text('made'); shutil.rmtree('tree/sub/deep'); os.symlink(grant, 'tree/sub/deep')",
    )
    session.rollback(saved)
    other = session.fork()
    session.close()
    assert succeeds(
        other, "sorted(os.listdir(grant)), Path('tree/sub/deep/file').read_text()"
    ).value == [["file", "kept"], "sub/deep/file"]
    assert [(tmp_path / name).read_text() for name in ("kept", "file")] == ["new", "made"]


@pytest.mark.parametrize("kind", ["bubblewrap", "process"])
def test_the_limit_on_disk_counts_a_family_and_a_closed_branch_gives_its_room_back(open_session):
    session = open_session(disk_mb=10)
    succeeds(session, "import os; open('data', 'wb').write(os.urandom(3 << 20))")
    for _ in range(5):
        with session.fork(), pytest.raises(kp.CannotFork, match=r"no room.*raise disk_mb"):
            session.fork()
    succeeds(session, "open('more', 'wb').write(os.urandom(6 << 20))")
    with pytest.raises(kp.CannotFork, match="no room"):
        session.run("os.unlink('data')", atomic=True)
    assert len(session.download("data")) == 3 << 20


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_shared_files_are_one_folder_and_are_not_rolled_back_while_shared(session):
    saved, branch = session.checkpoint(), session.fork(files="shared")
    succeeds(branch, "Path('tree/file').write_text('theirs')")
    session.rollback(saved)
    assert (
        session.download("tree/file") == b"theirs" and "a branch shares" in session.left_behind[0]
    )
    branch.close()
    session.rollback(saved)
    assert session.download("tree/file") == b"file"
    with pytest.raises(kp.InvalidRequest, match="use 'own' or 'shared'"):
        session.fork(files="copy")


@pytest.mark.parametrize("kind", ["bubblewrap", "process"])
@pytest.mark.parametrize(
    ("language", "write"),
    [("bash", 'echo {0} > "$PWD/{0}"'), ("sql", "COPY (SELECT 1) TO '{0}'"), ("deno", "Deno.writeTextFileSync('{0}', '')")],
)  # fmt: skip
def test_other_languages_have_their_own_files_too(open_session, language, write):
    def has(each, name):
        try:
            return each.download(name) is not None
        except kp.InvalidRequest:
            return False

    session = open_session(language)
    session.upload(b"", "before")
    branch = session.fork(replay=True)
    succeeds(branch, write.format("new"))
    assert [has(branch, "before"), has(branch, "new"), has(session, "new")] == [True, True, False]
    saved = session.checkpoint(replay=True)
    succeeds(session, write.format("later"))
    session.rollback(saved)
    assert not has(session, "later")


REPLAYED = {
    "deno": (
        "const log = Deno.openSync('log', {create: true, append: true}); "
        "const add = text => log.writeSync(new TextEncoder().encode(text)); "
        "const given = Deno.readTextFileSync('given'); add('1')",
        "Deno.writeTextFileSync('given', 'spoiled'); add('x')",
    ),
    "ipykernel": (
        "log = open('log', 'ab', 0); add = lambda text: log.write(text.encode())\n"
        "given = open('given').read(); add('1')",
        "open('given', 'w').write('spoiled'); add('x')",
    ),
}


@pytest.mark.parametrize("language", REPLAYED)
def test_a_replay_reads_the_saved_files_and_leaves_them_as_they_were(open_session, language):
    def files(each):
        succeeds(each, "add('2')")
        return [each.get("given"), each.download("given"), each.download("log")]

    session, (first, spoiling) = open_session(language), REPLAYED[language]
    session.upload(b"good", "given")
    succeeds(session, first)
    saved = session.checkpoint(replay=True)
    assert files(session.fork(replay=True)) == ["good", b"good", b"12"]
    assert session.run(f"{spoiling}; missing", atomic=True, replay=True).rolled_back
    assert files(session) == ["good", b"good", b"12"]
    for _ in range(2):
        succeeds(session, spoiling)
        session.rollback(saved)
        assert files(session) == ["good", b"good", b"12"]
    sharing = session.fork(files="shared", replay=True)
    session.rollback(saved)
    assert "which a branch shares" in session.left_behind[-1] and len(sharing.download("log")) > 2


def test_a_replay_that_fails_leaves_the_files_as_they_were(open_session, tmp_path):
    (tmp_path / "needed").touch()
    session = open_session("deno", read=[tmp_path])
    succeeds(session, f"Deno.statSync('{tmp_path}/needed'); Deno.writeTextFileSync('a', 'first')")
    saved = session.checkpoint(replay=True)
    session.upload(b"later", "a")
    (tmp_path / "needed").unlink()
    with pytest.raises(kp.CannotFork, match="failed when it was run again"):
        session.rollback(saved)
    assert session.download("a") == b"later"


@pytest.mark.parametrize("kind", ["process"])
def test_where_folders_move_the_generations_are_limited(session):
    line = [session]
    with pytest.raises(kp.CannotFork, match=r"no more generations.*files='shared'"):
        for _ in range(17):
            line.append(line[-1].fork())
    assert len(line) > 10 and listing(line[-1].fork(files="shared")) == listing(session)


@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_more_changes_than_inotify_can_hold_are_all_found(session):
    before, saved = listing(session), session.checkpoint()
    with open("/proc/sys/fs/inotify/max_queued_events") as file:
        many = min(int(file.read()), 100_000)
    succeeds(
        session,
        f"for n in range({many}): os.utime('tree/' + ('file', 'linked')[n % 2])\n{CHANGES[-1]}",
    )
    session.rollback(saved)
    assert listing(session) == before


LINUX = pytest.mark.parametrize("kind", ["bubblewrap", "overlay", "process"])


@pytest.mark.parametrize("kind", ["bubblewrap"])
@pytest.mark.parametrize(
    "ending",
    ["Path('/tmp/out').write_bytes(bytes(30 << 20))", "for _ in range(300): os.mkdir('d'); os.chdir('d')\n1 / 0"],
    ids=["full", "deep"],
)  # fmt: skip
def test_a_rollback_undoes_a_full_disk_and_a_very_deep_folder(open_session, ending):
    session = open_session(disk_mb=20)
    succeeds(
        session, "import os; from pathlib import Path; Path('data').write_bytes(b'x' * (6 << 20))"
    )
    assert session.run(f"os.remove('data')\n{ending}", atomic=True).rolled_back
    assert succeeds(
        session, "os.listdir(), os.listdir('/tmp'), Path('data').read_bytes().count(b'x') >> 20"
    ).value == [["data"], [], 6]


@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_a_rollback_that_cannot_fit_is_refused_beforehand(open_session):
    session = open_session(disk_mb=20)
    branch = session.fork()
    succeeds(session, "import os; open('data', 'wb').write(b'x' * (6 << 20))")
    saved = session.checkpoint()
    succeeds(session, "os.remove('data'); x = 1")
    succeeds(branch, "open('more', 'wb').write(b'x' * (12 << 20))")
    with pytest.raises(kp.CannotFork, match="no room"):
        session.rollback(saved)
    assert session.get("x") == 1
    branch.close()
    session.rollback(saved)
    assert len(session.download("data")) == 6 << 20


@pytest.mark.parametrize("kind", ["bubblewrap"])
@pytest.mark.parametrize("in_a_branch", [False, True])
def test_old_versions_of_a_file_give_their_room_back(open_session, in_a_branch):
    session = open_session(disk_mb=60)
    session = session.fork() if in_a_branch else session
    for turn in range(12):
        succeeds(
            session,
            f"import os; open('model', 'wb').write(os.urandom(8 << 20)); open('log{turn}', 'w').write('.')",
        )
        assert session.run("os.remove('model'); 1 / 0", atomic=True).rolled_back
        with session.fork() as branch:
            assert (
                succeeds(branch, "sum(len(open(e, 'rb').read(1)) for e in os.listdir())").value
                == turn + 2
            )


@LINUX
def test_a_top_folder_can_be_made_anew_or_be_replaced_by_a_link(open_session, tmp_path, kind):
    session = open_session(write=[tmp_path])
    succeeds(session, SET_UP + BALLAST * (kind == "overlay"))
    session = session.fork() if kind == "overlay" else session
    before, saved, mode = listing(session), session.checkpoint(), tmp_path.stat().st_mode
    remake = "os.chmod('tree/fixed', 0o700); here = os.getcwd(); shutil.rmtree(here); os.mkdir(here); os.chdir(here)"
    succeeds(session, remake)
    session.checkpoint()
    session.upload(b"new", "new")
    assert session.fork().download("new") == b"new"
    succeeds(session, f"shutil.rmtree(Path.home()); os.symlink({str(tmp_path)!r}, Path.home())")
    session.rollback(saved)
    assert listing(session) == before and not succeeds(session, "os.path.exists('new')").value
    succeeds(session, "shutil.rmtree(Path.home()); os.symlink('/nowhere', Path.home())")
    with contextlib.suppress(kp.KernelStartError):  # the sandbox must outlive that
        session.restart()
    session.rollback(saved)
    assert listing(session) == before
    assert ([*tmp_path.iterdir()], tmp_path.stat().st_mode) == ([], mode)


@LINUX
def test_every_kind_of_mapping_shows_the_copy_s_own_file(session, kind):
    succeeds(
        session,
        """
import numpy, pyarrow
for name in 'ab': numpy.ones(3 * 4096, 'u1').tofile(name)
cow, arrow, reader = numpy.memmap('a', mode='c'), pyarrow.memory_map('a').read_buffer(), numpy.memmap('b', mode='r')
cow[0] = 7
def write(name, value): numpy.memmap(name, mode='r+')[:] = value
def look(): return [int(cow[0]), int(cow[-1]), arrow[-1], int(reader[0])]
""",
    )
    saved, branch = session.checkpoint(), session.fork()
    succeeds(session, "write('a', 2); write('b', 2)")
    assert succeeds(branch, "look()").value == [7, 1, 1, 1]
    assert succeeds(branch, "write('b', 3); look()").value == [7, 1, 1, 3]
    assert succeeds(branch.fork(files="shared", read_only=True), "look()").value == [7, 1, 1, 3]
    session.rollback(saved)
    assert succeeds(session, "look()").value == [7, 1, 1, 1]
    late = branch.run(
        "late = numpy.memmap('tree/file', mode='r'); write('tree/file', 5); int(late[0])"
    )
    assert "Text file busy" in late.message if kind == "overlay" else late.value == 5


def test_without_inotify_contents_are_compared(tmp_path):
    (tmp_path / "no_inotify.py").write_text(  # a preload runs before the supervisor does
        "import sys; sys.modules['_kpool_inside.workdir.changes'].Watcher.add = lambda *_: False"
    )
    policy = kp.Policy(sandbox="bubblewrap", read=[tmp_path], env={"PYTHONPATH": str(tmp_path)})
    with kp.Pool(policy, preload=["no_inotify"], warm=0) as pool, pool.session() as session:
        succeeds(session, SET_UP)
        before, saved = listing(session), session.checkpoint()
        for code in CHANGES:
            succeeds(session, code)
            with session.fork() as branch:
                assert listing(branch) == listing(session) != before, code
            session.rollback(saved)
            assert listing(session) == before, code


@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_a_granted_file_in_the_temporary_folder_stays_granted(open_session, tmp_path):
    (path := tmp_path / "granted").write_text("host")
    session = open_session(write=[path], disk_mb=10)
    for each in (session.fork(), session):
        saved = each.checkpoint()
        succeeds(each, "open('big', 'wb').write(b'x' * (6 << 20))")
        with pytest.raises(kp.CannotFork, match="no room"):
            each.checkpoint()
        each.rollback(saved)
        succeeds(each, f"with open({str(path)!r}, 'a') as file: file.write('!')")
    assert path.read_text() == "host!!"


@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_a_socket_at_a_private_path_is_each_copy_s_own(session):
    succeeds(
        session,
        "import socket; server = socket.socket(socket.AF_UNIX); server.bind('/tmp/s'); server.listen()",
    )
    use = "(client := socket.socket(socket.AF_UNIX)).connect('/tmp/s'); server.accept()[0].close(); client.close()"
    for each in (session.fork(), session):
        succeeds(each, use)
        each.rollback(each.checkpoint())
        succeeds(each, use)
        assert each.left_behind == ()


@pytest.mark.parametrize("kind", ["process"])
def test_passing_the_limit_on_disk_beside_a_branch_spares_small_files(open_session):
    session = open_session(disk_mb=30)
    succeeds(
        session, "open('data', 'wb').write(b'x' * (8 << 20)); open('small', 'w').write('kept')"
    )
    session.fork()
    fill = "import time; open('more', 'wb').write(b'x' * (12 << 20)); time.sleep(30)"
    assert "over their limit" in session.run(fill).message
    assert session.download("small") == b"kept"


@pytest.mark.parametrize("kind", ["bubblewrap", "process"])
def test_a_file_with_holes_takes_no_room_in_a_copy(open_session):
    session = open_session(disk_mb=50)
    succeeds(session, "import os; [open(name, 'w').truncate(40 << 20) for name in 'ab']")
    assert succeeds(session.fork(), "os.path.getsize('a') >> 20").value == 40


@LINUX
def test_a_search_from_above_finds_no_relative_s_files(session):
    saved, branch, before = session.checkpoint(), session.fork(), listing(session)
    session.run("!find .. -name other -delete")
    assert listing(session) != before == listing(branch)
    session.rollback(saved)
    assert listing(session) == before


@LINUX
def test_a_detached_child_ends_with_a_rollback_while_a_branch_is_open(session):
    branch, saved = session.fork(), session.checkpoint()
    start = "int(subprocess.check_output('setsid sleep 600 >/dev/null 2>&1 & echo $!', shell=True))"
    pids = [succeeds(each, start).value for each in (session, branch)]
    session.rollback(saved)
    assert succeeds(session, f"[os.path.exists(f'/proc/{{n}}') for n in {pids}]").value == [
        False,
        True,
    ]


@LINUX
def test_a_file_that_is_mapped_and_locked_and_oddly_named_follows(session):
    succeeds(session, "import fcntl; f = open(name := 'x (deleted)', 'w+b', 0); f.write(b'a')")
    succeeds(session, "fcntl.flock(f, fcntl.LOCK_EX); m = mmap.mmap(f.fileno(), 1)")
    saved, branch = session.checkpoint(), session.fork()
    session.rollback(saved)
    for each in (branch, session):
        assert succeeds(each, "m[0] += 1; f.write(b'!'); Path(name).read_text()").value == "b!"


@pytest.mark.parametrize("kind", ["overlay"])
def test_an_overlay_never_leaves_a_cell_in_an_empty_folder(session):
    succeeds(branch := session.fork(), "os.chdir('tree/sub')")
    assert "cross-device" in branch.run("os.rename('../../tree', '../../moved')").message
    assert succeeds(branch, "sorted(os.listdir())").value == ["deep", "twin"]


def test_a_grant_that_holds_the_private_folders_refuses_a_moved_branch(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with (
        kp.Pool(kp.Policy(sandbox="process", write=[tmp_path]), warm=0) as pool,
        pool.session() as session,
        pytest.raises(kp.CannotFork, match=r"holds its private folders.*files='shared'"),
    ):
        session.fork()
