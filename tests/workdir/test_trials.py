"""A candidate's cell does to files just what an ordinary one would, but only once it has won."""

import asyncio
import contextlib
import os
import sqlite3
import stat
import subprocess
import sys
import threading

import pytest

import kernel_pool as kp
from kernel_pool import sdk
from kernel_pool.inside.workdir.mirror import SPARE_BYTES, SPARE_FILES
from kernel_pool.workdir import trials
from support import ALL_SANDBOXES, PATIENCE, available, succeeds

DEEP = "deep/a/b/c/d/e/f/g"
RANDOM_CALLS = r"""
import errno, os, random, shutil, stat
def act(seed, steps):
    draw, top, told = random.Random(seed), os.getcwd(), []
    held = os.open('a', os.O_RDONLY)
    def path():
        names = '/'.join(draw.choices(['a', 'b', 'f', 'g', 'l'], k=draw.choice([1, 1, 2, 2, 3])))
        return draw.choice(['', f'{top}/', './', 'a/../']) + names + draw.choice([''] * 9 + ['/'])
    def write(mode):
        with open(path(), mode) as file:
            file.write(str(draw.random()))
    def status(look):
        info = look(path())
        return info.st_mode, 0 if stat.S_ISDIR(info.st_mode) else info.st_size
    def visit():
        os.chdir(path())
        try:
            return os.getcwd().removeprefix(top), sorted(os.listdir())
        finally:
            os.chdir(top)
    def listing(folder):
        return sorted((e.name, e.is_dir(follow_symlinks=False), e.is_symlink()) for e in os.scandir(folder))
    calls = {
        'write': lambda: write(draw.choice(['w', 'a', 'x', 'r+'])),
        'read': lambda: open(path()).read(),
        'mkdir': lambda: os.mkdir(path()),
        'rmdir': lambda: os.rmdir(path()),
        'unlink': lambda: os.unlink(path()),
        'rename': lambda: os.rename(path(), path()),
        'move': lambda: os.rename(path(), path()),
        'symlink': lambda: os.symlink(draw.choice(['f', 'a', 'b/f', f'{top}/b']), path()),
        'readlink': lambda: os.readlink(path()).removeprefix(top),
        'link': lambda: os.link(path(), path(), follow_symlinks=False),
        'chmod': lambda: os.chmod(path(), draw.choice([0o700, 0o750, 0o500])),
        'truncate': lambda: os.truncate(path(), draw.randrange(3)),
        'stat': lambda: status(draw.choice([os.stat, os.lstat])),
        'list': lambda: listing(path()),
        'visit': visit,
        'held': lambda: listing(held),
        'made in held': lambda: os.close(os.open('g', os.O_CREAT, 0o644, dir_fd=held)),
        'rmtree': lambda: draw.random() < 0.2 and shutil.rmtree(path()),
    }
    for name in draw.choices([*calls], k=steps):
        try:
            told.append([name, calls[name]()])
        except OSError as error:
            told.append([name, 'failed'])
    return told
"""
SEEDS = (1, 4, 9, 180, 262, 314, 327, 363)  # each of these found a fault


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def tree(folder):
    """Each entry's mode and content, and the first name of its inode."""
    found, first = {}, {}
    for path in sorted(folder.rglob("*")):
        info, name = path.lstat(), str(path.relative_to(folder))
        content = stat.S_ISREG(info.st_mode) and path.read_bytes()
        target = path.is_symlink() and os.readlink(path).removeprefix(str(folder))
        found[name] = info.st_mode, content, target, first.setdefault(info.st_ino, name)
    return found


def policy_for(project, sandbox="bubblewrap", **more):
    return kp.Policy(sandbox=available(sandbox), timeout=PATIENCE, workdir=project, **more)


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_random_calls_have_the_results_of_an_ordinary_cell(pool, tmp_path, sandbox):
    names = [f"{up}{name}" for up in ("", "a/", "b/", "a/b/", "b/a/") for name in "fg"]
    with pool.session(policy=policy_for(tmp_path, sandbox)) as session:
        succeeds(session, RANDOM_CALLS)
        for seed in SEEDS:
            plain, raced = (make(tmp_path / f"{seed}{each}", *names) for each in "pr")
            for each in (plain, raced):
                (each / "l").symlink_to("a")
            before, code = tree(raced), f"act({seed}, 150)"
            expected = succeeds(session, f"os.chdir({str(plain)!r}); {code}").value
            succeeds(session, f"os.chdir({str(raced)!r})")
            assert session.race({"a": f"{code}; os._exit(1)"}).winner is None
            assert tree(raced) == before, seed
            assert session.race({"a": code}).value == expected, seed
            assert tree(raced) == tree(plain), seed


@pytest.fixture
def large(tmp_path):
    names = [f"data/{n}" for n in range(SPARE_FILES + 1)]
    folder = make(tmp_path / "project", *names, "big.bin", f"{DEEP}/1", f"{DEEP}/../2", ".git/HEAD")
    os.truncate(folder / "big.bin", SPARE_BYTES + 1)
    return folder


PROGRAMS = r"""
import os, subprocess, sys, venv
def sh(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout.strip()
here = os.getcwd()
sh(f'''set -e; echo more >> {here}/data/7; rm data/8; sed -i s/data/new/ data/9; echo x >> big.bin
cp -a deep copy; chmod -R g+w deep; tar cf deep.tar deep; rm -r deep; tar xpf deep.tar; mv data moved
mkdir bin; printf '#!/bin/sh\necho "$0" "$1"' > bin/first; printf '#!%s/bin/first\n' "$PWD" > second
chmod +x bin/first second''')
open('mine.py', 'w').write('answer = 42')
import mine
venv.create('env', symlinks=True)
[sh('find . -type f ! -path "./env/*" ! -name "*.pyc" | wc -l'), sh('grep -rl more moved'), sh('bin/first one'),
 sh('cd bin && /bin/pwd') == f'{here}/bin', sh('env/bin/python -c "import sys; print(sys.prefix)"') == f'{here}/env',
 sh('./second').endswith('./second'), mine.answer, sum(len(files) for _, _, files, _ in os.fwalk('moved'))]
"""


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_programs_can_change_any_file_of_a_large_project_by_any_path(pool, large, sandbox):
    seen = [str(SPARE_FILES + 10), "moved/7", "bin/first one", True, True, True, 42, SPARE_FILES]
    before = tree(large)
    with pool.session(policy=policy_for(large, sandbox)) as session:
        lost = session.race({"a": f"{PROGRAMS}\nos._exit(1)"})
        assert lost.results["a"].status == "crashed" and tree(large) == before, lost
        race = session.race({"a": PROGRAMS, "b": PROGRAMS}, select="best", score="1", adopt=True)
        assert [each.value for each in race.results.values()] == [seen, seen], race
    assert (large / "moved/7").read_text() == "data/7more\n" and not (large / "moved/8").exists()
    assert (large / "big.bin").stat().st_size == SPARE_BYTES + 3
    assert (large / DEEP / "1").stat().st_mode & stat.S_IWGRP and (large / "copy/a").is_dir()


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_a_candidate_has_its_own_version_of_every_folder(pool, tmp_path, sandbox):
    project, granted = make(tmp_path / "project", "f"), make(tmp_path / "granted", "f")
    with pool.session(policy=policy_for(project, sandbox, write=[granted])) as session:
        session.set("granted", str(granted))
        paths = "[Path(up, 'f') for up in (os.getcwd(), granted, Path.home(), gettempdir())]"
        succeeds(session, "import os; from pathlib import Path; from tempfile import gettempdir")
        succeeds(session, f"paths = {paths}; [each.write_text('0') for each in paths]")
        adding = "[each.write_text(each.read_text() + '{}') for each in paths]\n"
        reading = "[each.read_text() for each in paths]"
        codes = {name: adding.format(name) + reading for name in "ab"}
        race = session.race(codes, select="best", score=lambda result: result.value[0] == "0b")
        assert [each.value for each in race.results.values()] == [["0a"] * 4, ["0b"] * 4]
        assert succeeds(session, reading).value == ["0b"] * 4


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_a_candidate_is_refused_what_its_session_is(pool, tmp_path, sandbox, canary):
    project, shown = make(tmp_path / "project", ".git/HEAD"), make(tmp_path / "shown", "f")
    codes = [f"open('{shown}/f', 'w')", f"os.mkdir('{shown}/new')", f"os.unlink('{shown}/f')"]
    codes += [f"open('{canary}').read()", f"os.rename('{project}', '{project}2')"]
    codes += ["open('.git/HEAD', 'a')", "os.rename('.git', 'other')"] * (sandbox != "process")
    with pool.session(policy=policy_for(project, sandbox, read=[shown])) as session:
        succeeds(session, "import os")
        race = session.race({code: code for code in codes}, select="all")
        for code, result in race.results.items():
            plain = session.run(code)
            assert not plain.ok and result.message == plain.message


def test_a_reader_sees_what_is_written_or_the_write_is_refused(pool, large):
    code = "reader = open('{0}', 'rb'); reader.read()\n"
    code += "with open('{0}', 'ab') as writer: writer.write(b'more')\nreader.read().decode()"
    with pool.session(policy=policy_for(large)) as session:
        race = session.race(
            {name: code.format(name) for name in ("data/1", "big.bin")}, select="all"
        )
    assert race.value == "more" and "must close a large file" in race.results["big.bin"].message


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
@pytest.mark.parametrize("size", [0, SPARE_BYTES])
def test_candidates_write_to_a_database_that_their_session_has_open(pool, tmp_path, journal, size):
    opening = "import sqlite3; db = sqlite3.connect('db', isolation_level=None)\n"
    opening += f"db.executescript('PRAGMA journal_mode = {journal}; CREATE TABLE t (a); "
    opening += f"CREATE TABLE ballast AS SELECT zeroblob({size})')"
    insert = (
        "db.execute('INSERT INTO t VALUES ({})'); [a for (a,) in db.execute('SELECT a FROM t')]"
    )
    with pool.session(policy=policy_for(tmp_path)) as session:
        succeeds(session, opening)
        codes = {str(n): insert.format(n) for n in (1, 2)}
        race = session.race(codes, select="best", score=lambda each: each.value[0], adopt=True)
        assert [each.value for each in race.results.values()] == [[1], [2]], race
        assert succeeds(session, insert.format(3)).value == [2, 3]
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as ours:
        assert ours.execute("SELECT a FROM t").fetchall() == [(2,), (3,)]


def test_a_file_that_a_winner_only_opened_keeps_what_the_user_wrote_meanwhile(pool, tmp_path):
    def edit(_):
        (tmp_path / "f").write_text("edited")
        return 1

    with pool.session(policy=policy_for(make(tmp_path, "f"))) as session:
        assert session.race({"a": "open('f', 'r+').read()"}, select="best", score=edit).value == "f"
    assert (tmp_path / "f").read_text() == "edited"


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_winner_s_lines_are_added_to_a_log_that_has_grown_meanwhile(pool, tmp_path, mode):
    def add(_):
        with open(tmp_path / "log", "a") as log:
            return log.write("2")

    with pool.session(policy=policy_for(tmp_path)) as session:
        succeeds(session, f"log = open('log', '{mode}b', 0); log.write(b'1')")
        session.race({"a": "log.write(b'3')"}, select="best", score=add, adopt=True)
        succeeds(session, "log.write(b'4')")
    assert (tmp_path / "log").read_text() == "1234"


def meanwhile(session, code, change, **options):
    """Race one candidate, and call `change` between its cell and the keeping of its files."""

    def score(_):
        change()
        return 1

    return session.race({"a": code}, select="best", score=score, **options)


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
@pytest.mark.parametrize("name", ["old", "new"])
def test_a_winner_appends_to_a_file_beside_others(pool, tmp_path, sandbox, name):
    def add():
        with open(tmp_path / name, "a") as file:
            file.write("1")

    with pool.session(policy=policy_for(make(tmp_path, "old"), sandbox)) as session:
        meanwhile(session, f"file = open('{name}', 'ab', 0); file.write(b'2')", add, adopt=True)
        succeeds(session, "file.write(b'3')")
    assert (tmp_path / name).read_text() == "old" * (name == "old") + "123"


def test_an_edit_stays_that_comes_between_a_winner_s_reading_and_opening(pool, tmp_path):
    def edit():
        with open(tmp_path / "pipe", "w"):  # the candidate has read the file by then
            (tmp_path / "f").write_text("edited")

    os.mkfifo(make(tmp_path, "f") / "pipe")
    threading.Thread(target=edit, daemon=True).start()
    code = "open('f').read(); open('pipe').read(); open('f', 'r+').close()"
    with pool.session(policy=policy_for(tmp_path)) as session:
        assert session.race({"a": code}).winner
    assert (tmp_path / "f").read_text() == "edited"


def database(folder, journal):
    made = sqlite3.connect(folder / "db", isolation_level=None, check_same_thread=False)
    made.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE IF NOT EXISTS t (a)")
    return contextlib.closing(made)


def rows(folder):
    """As a new process sees them."""
    code = "import sqlite3; print(*(a for a, in sqlite3.connect('db').execute('SELECT a FROM t')))"
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True).split()


CONNECT = "import sqlite3; db = sqlite3.connect('db', isolation_level=None)\n"
INSERT = "db.execute('INSERT INTO t VALUES ({})')\n"


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_a_winner_leaves_a_database_whole_for_a_program_that_has_it_open(pool, tmp_path, sandbox):
    with (
        database(tmp_path, "WAL") as ours,
        pool.session(policy=policy_for(tmp_path, sandbox)) as session,
    ):
        query = f"{CONNECT}found = db.execute('SELECT a FROM t').fetchall(); db.close(); found"
        ours.execute("INSERT INTO t VALUES (1)")
        race = meanwhile(session, query, lambda: ours.execute("INSERT INTO t VALUES (2)"))
        assert race.value == [[1]]
        with pytest.raises(kp.InvalidRequest, match=r"'db-.*No change was kept"):
            session.race({"a": f"{CONNECT}{INSERT.format(9)}db.close()"})
        ours.execute("INSERT INTO t VALUES (3)")
        assert rows(tmp_path) == ["1", "2", "3"]


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_winner_does_not_undo_what_was_committed_during_the_race(pool, tmp_path, journal):
    def commit():
        with database(tmp_path, journal) as ours:
            ours.execute("INSERT INTO t VALUES (1)")

    commit()
    with (
        pool.session(policy=policy_for(tmp_path)) as session,
        pytest.raises(kp.InvalidRequest, match="'db', which has also changed outside the race"),
    ):
        meanwhile(session, CONNECT + INSERT.format(9), commit, adopt=True)
    assert rows(tmp_path) == ["1", "1"] and [*tmp_path.glob("kpool-clash-*/1-a/db*")]


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
@pytest.mark.parametrize(
    ("opening", "ending"),
    [
        (f"{CONNECT}db.execute('PRAGMA journal_mode = WAL')", "db.close(); "),
        (f"{CONNECT}db.execute('PRAGMA locking_mode = EXCLUSIVE')", ""),
    ],
    ids=["closed", "exclusive"],
)
def test_only_an_adopted_winner_changes_what_its_session_has_locked(
    pool, tmp_path, sandbox, opening, ending
):
    code = INSERT.format(2) + ending + opening * bool(ending)
    with pool.session(policy=policy_for(tmp_path, sandbox)) as session:
        succeeds(session, f"{opening}; db.execute('CREATE TABLE t (a)')")
        with pytest.raises(kp.InvalidRequest, match=r"session has a lock.*adopt=True"):
            session.race({"a": code})
        succeeds(session, INSERT.format(1))
        assert session.race({"a": code}, adopt=True).winner
        succeeds(session, f"{INSERT.format(3)}db.close()")
    assert rows(tmp_path) == ["1", "2", "3"]


def test_a_winner_does_not_write_under_its_session_s_duckdb(python):
    succeeds(
        python, "import duckdb; db = duckdb.connect('db'); db.execute('CREATE TABLE t (a INT)')"
    )
    with pytest.raises(kp.InvalidRequest, match="'db', on which the session has a lock"):
        python.race({"a": INSERT.format(1)})
    query = "db.execute('SELECT a FROM t').fetchall()"
    assert python.race({"a": INSERT.format(2)}, adopt=True).winner
    assert python.race({"a": query}).value == [[2]]


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_a_lock_of_another_program_is_seen_behind_the_session_s(pool, tmp_path, sandbox):
    with pool.session(policy=policy_for(tmp_path, sandbox)) as session:
        succeeds(session, f"{CONNECT}db.executescript('PRAGMA journal_mode = WAL')")
        succeeds(session, "db.execute('CREATE TABLE t (a)')")
        with database(tmp_path, "WAL") as ours:
            with pytest.raises(kp.InvalidRequest, match="another process has a lock"):
                session.race({"a": f"{INSERT.format(9)}db.close()"}, adopt=True)
            ours.execute("INSERT INTO t VALUES (1)")
            assert rows(tmp_path) == ["1"]


WRITERS = {
    "text": ("f = open('f', 'w+'); f.write('1')", "f.write('2')", "open('f').read()", "12"),
    "header": (
        "f = open('f', 'w'); f.write('00')",
        "f.seek(0); f.write('1'); f.seek(2)",
        "open('f').read()",
        "10",
    ),
    "in place": (
        "f = open('f', 'wb+', 0); f.write(b'00')",
        "os.pwrite(f.fileno(), b'1', 0)",
        "open('f').read()",
        "10",
    ),
    "zip": (
        "f = zipfile.ZipFile('f', 'w'); f.writestr('a', '')",
        "f.writestr('b', ''); f.close()",
        "zipfile.ZipFile('f').namelist()",
        ["a", "b"],
    ),
    "gzip": (
        "f = gzip.open('f', 'at'); f.write('1')",
        "f.write('2'); f.close()",
        "gzip.open('f', 'rt').read()",
        "12",
    ),
    "rotated": (
        "f = open('f', 'a'); f.write('1')",
        "f.close(); os.rename('f', 'old'); f = open('f', 'a'); f.write('2')",
        "open('old').read() + open('f').read()",
        "12",
    ),
}


@pytest.mark.parametrize("case", WRITERS)
def test_only_an_adopted_winner_uses_its_session_s_writer(python, case):
    opening, writing, reading, expected = WRITERS[case]
    succeeds(python, f"import gzip, os, zipfile; {opening}")
    with pytest.raises(kp.InvalidRequest, match=r"'f', which the session is still writing"):
        python.race({"a": writing})
    assert python.race({"a": writing}, adopt=True).winner
    assert succeeds(python, f"f.close(); {reading}").value == expected


def test_a_winner_can_change_an_open_file_by_name_or_through_sqlite(python):
    succeeds(python, f"{CONNECT}import tempfile; f = tempfile.NamedTemporaryFile('w+')")
    code = f"open(f.name, 'w').write('1'); db.execute('CREATE TABLE t (a)'); {INSERT.format(2)}"
    assert python.race({"a": code}).winner
    assert succeeds(python, "[f.read(), *db.execute('SELECT a FROM t')]").value == ["1", [2]]


def test_a_candidate_can_go_back_in_a_large_file_that_is_open_to_write(pool, large):
    with pool.session(policy=policy_for(large)) as session:
        succeeds(session, "import os; fd = os.open('big.bin', os.O_WRONLY)")
        assert session.race({"a": "os.write(fd, b'BIG')"}, adopt=True).winner
    data = (large / "big.bin").read_bytes()
    assert (data[:7], len(data)) == (b"BIG.bin", SPARE_BYTES + 1)


CHILD = """import subprocess
child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=open({!r}, 'a'))
"""


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
@pytest.mark.parametrize("name", ["old", "new", "private"])
def test_an_adopted_winner_s_child_loses_no_write(pool, tmp_path, sandbox, name):
    with pool.session(policy=policy_for(make(tmp_path, "old"), sandbox)) as session:
        private = succeeds(session, "import tempfile; tempfile.gettempdir()").value
        path = f"{private}/new" if name == "private" else name
        try:
            assert session.race({"a": CHILD.format(path)}, adopt=True).winner
        except kp.InvalidRequest as error:
            assert name != "private" and f"still uses the race's copy of {name!r}" in str(error)
            succeeds(session, CHILD.format(path))
        found = succeeds(session, f"child.communicate(b'late'); open({path!r}).read()").value
    assert found == "old" * (name == "old") + "late"


def test_an_adopted_winner_s_child_is_not_left_in_a_folder_that_is_gone(python):
    start = "import os, subprocess; os.makedirs('d', exist_ok=True)\n"
    start += "child = subprocess.Popen('read x; echo $x > f', shell=True, stdin=-1, cwd='d')"
    with pytest.raises(kp.InvalidRequest, match=r"child process that still uses .* 'd'"):
        python.race({"a": start}, adopt=True)
    succeeds(python, "import os; os.mkdir('d')")
    assert python.race({"a": start}, adopt=True).winner
    assert succeeds(python, "child.communicate(b'1'); open('d/f').read()").value == "1\n"


def test_an_adopted_winner_can_be_in_a_new_folder_with_its_own_processes(pool, python):
    tracker = "import multiprocessing, os; os.mkdir('d'); os.chdir('d')\n"
    tracker += "lock = multiprocessing.get_context('spawn').Lock()"
    assert python.race({"a": tracker}, adopt=True).winner
    with pool.session("bash", policy=python.policy) as shell:
        assert shell.race({"a": "mkdir e; cd e"}, adopt=True).winner
        assert succeeds(shell, "echo 1 > f; cat ../e/f").stdout == "1\n"


def test_an_adopted_winner_s_child_opens_no_copy_while_the_files_are_kept(
    pool, tmp_path, monkeypatch
):
    real = trials.keep

    async def keep(kernel):
        os.write(go, b"\n")
        await asyncio.to_thread(os.read, begun, 1)
        for _ in range(20):  # the supervisor serves the child's calls between these
            await trials.touched([kernel])
        await real(kernel)

    monkeypatch.setattr(trials, "keep", keep)
    for name in ("go", "begun"):
        os.mkfifo(tmp_path / name)
    go, begun = (os.open(tmp_path / name, os.O_RDWR) for name in ("go", "begun"))
    script = "exec 3<go 4>begun; echo; read x <&3; echo >&4; exec cat > out"
    start = f"import subprocess; child = subprocess.Popen({script!r}, shell=True, stdin=-1, stdout=-1)"  # fmt: skip
    with open(go), open(begun), pool.session(policy=policy_for(tmp_path)) as session:
        assert session.race({"a": f"{start}; child.stdout.readline()"}, adopt=True).winner
        succeeds(session, "child.communicate(b'late')")
    assert (tmp_path / "out").read_text() == "late"


def test_an_adopted_winner_s_child_is_not_left_reading_a_copy(pool, tmp_path):
    code = (
        "import subprocess\nwith open('log') as log: subprocess.Popen(['sleep', '100'], stdin=log)"
    )
    with (
        pool.session(policy=policy_for(make(tmp_path, "log"))) as session,
        pytest.raises(kp.InvalidRequest, match="still uses the race's copy of 'log'"),
    ):
        session.race({"a": code}, adopt=True)


@pytest.fixture
def twins(tmp_path):
    os.link(make(tmp_path, "one") / "one", tmp_path / "two")
    return tmp_path


def test_the_names_of_a_hard_linked_file_stay_one_file(pool, twins):
    code = "import os\nfor name in ('one', 'two'):\n    with open(name, 'a') as f: f.write(name)\n"
    code += "os.rename('two', 'three'); [open('three').read(), os.stat('one').st_nlink]"
    with pool.session(policy=policy_for(twins)) as session:
        assert session.race({"a": code}).value == ["oneonetwo", 2]
    assert (twins / "three").read_text() == "oneonetwo" and (twins / "one").samefile(
        twins / "three"
    )


@pytest.mark.parametrize(
    "steps",
    [
        "{write}; os.unlink('one')",
        "{write}; {move}",
        "{move}; open('new', 'w')",
        "os.chmod('one', 0o700); os.unlink('one')",
    ],
)
def test_a_change_that_would_miss_a_hard_link_fails(pool, twins, steps):
    code = steps.format(write="os.truncate('one', 1)", move="os.rename('one', 'new')")
    with pool.session(policy=policy_for(twins)) as session:
        result = session.race({"a": f"import os; {code}"}).results["a"]
    assert "cannot both change a hard-linked file" in result.message


def test_a_winner_s_attributes_and_folder_times_are_kept(python):
    succeeds(python, "import os; os.mkdir('d'); os.mkdir('e'); open('f', 'w').close()")
    succeeds(python, "[os.setxattr(e, f'user.{n}', b'') for e in 'df' for n in ('old', 'stays')]")
    code = "for e in 'df': os.removexattr(e, 'user.old'); os.setxattr(e, 'user.new', b'')\n"
    assert python.race({"a": f"{code}os.utime('e', (5, 5))"}).winner
    found = succeeds(python, "[*(sorted(os.listxattr(e)) for e in 'df'), os.stat('e').st_mtime]")
    assert found.value == [["user.new", "user.stays"], ["user.new", "user.stays"], 5]
    with pytest.raises(kp.InvalidRequest, match="both changed 'f'"):
        python.race({n: f"os.setxattr('f', 'user.{n}', b'')" for n in "ab"}, select="all")


def test_a_winner_s_change_of_a_log_s_mode_is_kept(python):
    succeeds(python, "import os; log = open('log', 'ab', 0); log.write(b'1')")
    assert python.race({"a": "log.write(b'2'); os.chmod('log', 0o600)"}, adopt=True).winner
    found = succeeds(
        python, "log.write(b'3'); [open('log').read(), os.stat('log').st_mode & 0o777]"
    )
    assert found.value == ["123", 0o600]


def test_a_clash_is_found_in_a_list_of_changes_that_is_longer_than_a_frame(pool, tmp_path):
    many = "for n in range(3200): open(f'{deep}/{n}', 'w').close()\nopen('a', 'w').write('1')"
    with pool.session(policy=policy_for(tmp_path, output_mb=1)) as session:
        succeeds(session, "import os; deep = '/'.join(['d' * 250] * 14); os.makedirs(deep)")
        with pytest.raises(kp.InvalidRequest, match="both changed 'a'"):
            session.race({"many": many, "one": "open('a', 'w').write('2')"}, select="all")
        assert succeeds(session, "os.listdir(deep)").value == []


def test_a_candidate_can_use_processes_and_named_sockets(python):
    code = "import multiprocessing as mp\nwith mp.Manager() as manager, mp.Pool(2) as workers:\n"
    code += "    found = [*manager.list(workers.map(abs, [-1, -2]))]\nfound"
    assert python.race({"a": code}).value == [1, 2]


@pytest.mark.parametrize("traced", [True, False])
def test_copies_of_a_trial_begin_with_its_files_and_change_no_real_one(tmp_path, traced):
    project = make(tmp_path, "box/f") if traced else without_ptrace(make(tmp_path, "box/f"))
    before = tree(project / "box")

    async def main():
        preload = [] if traced else ["no_ptrace"]
        async with (
            kp.AsyncPool(policy_for(project), preload=preload, warm=0) as pool,
            pool.session() as session,
            sdk.trial(session) as trial,
        ):
            await trial.run("import os; os.rename('box', 'crate'); log = open('crate/f', 'ab', 0)")
            await trial.upload(b"up", "new/file")
            saved = await trial.checkpoint()
            assert (await trial.run("log.write(b'!'); 1 / 0", atomic=True)).rolled_back
            async with sdk.trial(trial) as inner:
                assert (
                    await inner.run("log.write(b'2'); open('crate/f').read()")
                ).value == "box/f2"
            assert (await trial.run("log.write(b'3'); open('crate/f').read()")).value == "box/f3"
            await trial.rollback(saved)
            assert [await trial.download(e) for e in ("crate/f", "new/file")] == [b"box/f", b"up"]
            with pytest.raises(kp.CannotFork, match="cannot hold a race"):
                await trial.race({"a": "1"})

    asyncio.run(main())
    assert tree(project / "box") == before and not (project / "new").exists()


def without_ptrace(project):
    (project / "no_ptrace.py").write_text(  # a preload runs before the supervisor does
        "import sys; sys.modules['_kpool_inside.tracing.stops'].OLDEST_LINUX = (999,)"
    )
    return project


def test_without_ptrace_a_candidate_works_in_a_copy_of_a_small_folder(large):
    with (
        kp.Pool(policy_for(without_ptrace(large)), preload=["no_ptrace"], warm=0) as pool,
        pool.session() as session,
    ):
        with pytest.raises(kp.CannotFork, match=r"over 2,000 entries or 32 MB.*smaller folder"):
            session.race({"a": "1"})
        succeeds(session, "import os; os.chdir('deep'); here = os.getcwd()")
        codes = {
            "wins": "os.rename('a', 'z'); open('/tmp/won', 'w'); open('../data/1').read()",
            "loses": "open('lost', 'w'); open(f'{here}/absolute', 'w'); 1 / 0",
            "outside": "open('../data/1', 'w')",
            "two names": "open('new', 'w'); open(f'{here}/new', 'w')",
        }
        race = session.race(codes, select="all")
        assert race.value == "data/1" and succeeds(session, "os.path.exists('/tmp/won')").value
        assert all("Read-only" in race.results[name].message for name in ("outside", "two names"))
    assert os.listdir(large / "deep") == ["z"] and (large / "deep/z/b/c/d/e/f/2").is_file()
