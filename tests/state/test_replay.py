"""A replay runs the cells on the files that they first found, and keeps none of their writes."""

import pytest

import kernel_pool as kp
from kernel_pool import sdk
from support import SANDBOXES, available, succeeds

PRELUDES = {
    "deno": """
        const read = name => Deno.readTextFileSync(name), mkdir = Deno.mkdirSync, cd = Deno.chdir;
        const write = (name, text) => Deno.writeTextFileSync(name, text), remove = Deno.removeSync;
        const append = (name, text) => Deno.writeTextFileSync(name, text, {append: true});
        const opened = name => {
            const file = Deno.openSync(name, {create: true, append: true});
            return text => file.writeSync(new TextEncoder().encode(text));
        };
        var a, b, c, add, tmp = Deno.env.get('TMPDIR');
    """,
    "ipykernel": """
        from os import chdir as cd, environ, mkdir, remove
        from pathlib import Path
        read, write = lambda name: Path(name).read_text(), lambda name, text: Path(name).write_text(text)
        opened = lambda name: lambda text, file=open(name, 'ab', 0): file.write(text.encode())
        append, tmp = lambda name, text: opened(name)(text), environ['TMPDIR']
    """,
}


@pytest.fixture(params=SANDBOXES)
def sandbox(request):
    return available(request.param)


@pytest.fixture
def start(open_session):
    def begin(language="deno", **policy):
        session = open_session(language, **policy)
        succeeds(session, PRELUDES[language])
        return session

    return begin


def raced(session, code):
    race = session.race({"only": code}, replay=True)
    assert race.winner, race.results["only"].message
    return race


@pytest.mark.parametrize("language", PRELUDES)
def test_cells_run_again_on_the_files_that_they_first_found(start, language):
    session = start(language)
    session.upload(b"1", "f")
    succeeds(session, "a = read('f'); mkdir('d'); mkdir(tmp + '/d'); write('f', '2')")
    succeeds(session, "b = read('f'); append('d/log', 'x')")
    session.upload(b"3", "f")
    succeeds(session, "c = read('f'); remove('f')")
    session.upload(b"4", "f")
    look, right = "[a, b, c, read('f'), read('d/log')]", ["1", "2", "3", "4", "x"]
    saved, branch = session.checkpoint(replay=True), session.fork(replay=True)
    assert raced(session, look).value == right
    assert session.run("remove('f'); missing", atomic=True, replay=True).rolled_back
    assert succeeds(session, look).value == right
    session.rollback(saved)
    for each in (session, branch, branch.fork(replay=True)):
        assert succeeds(each, look).value == right and not each.left_behind
    assert raced(branch, look).value == right


@pytest.mark.parametrize("language", PRELUDES)
def test_a_race_keeps_only_what_the_candidate_s_own_cell_wrote(start, language, tmp_path):
    session, host = start(language, write=[tmp_path]), tmp_path / "host"
    succeeds(session, f"append('log', '1'); append('{host}', '1'); write('same', '1')")
    succeeds(session, "mkdir('d'); cd('d'); add = opened('open'); add('1'); write('gone', '')")
    session.upload(b"later", "same")
    race = raced(session, f"append('../log', '2'); append('{host}', '2'); add('2'); remove('gone')")
    assert race.results["only"].files == ["d/open", "log"]
    raced(session, "1")
    succeeds(session, "add('3')")
    assert [*map(session.download, ("log", "d/open", "same"))] == [b"12", b"123", b"later"]
    assert host.read_text() == "12"
    with pytest.raises(kp.InvalidRequest, match="No such file"):
        session.download("d/gone")
    both = session.race({n: f"write('{n}', '')" for n in "xy"}, select="all", replay=True)
    assert [each.files for each in both.results.values()] == [["d/x"], ["d/y"]]


def test_files_from_before_a_restart_a_race_or_a_stopped_cell_are_there(start):
    session = start()
    succeeds(session, "write('f', 'restart')")
    session.restart()
    succeeds(session, PRELUDES["deno"] + "a = []; const take = () => { a.push(read('f')); remove('f') }")  # fmt: skip
    succeeds(session, "take()")
    raced(session, "write('f', 'race')")
    succeeds(session, "take()")

    with pytest.raises(ZeroDivisionError):
        session.run("write('f', 'stopped'); console.log(1); for (;;);", on_output=lambda _: 1 / 0)
    succeeds(session, "take()")
    assert session.fork(replay=True).get("a") == ["restart", "race", "stopped"]


def test_every_kind_of_change_between_uploads_is_noted(start):
    session = start("ipykernel")
    succeeds(session, "import mmap, os; a = []; mkdir('d'); write('d/f', '0'); write('m', '0')")
    succeeds(session, "m = mmap.mmap(os.open('m', os.O_RDWR), 1); m[:] = b'1'")
    look = "a.append([read(each) for each in sorted(Path().rglob('*')) if each.is_file()])"
    saved = session.checkpoint(replay=True)
    for number, change in enumerate((
        "write('d/f', '1')",
        "m[:] = b'2'",
        "os.rename('d', 'e'); os.link('e/f', 'twin')",
        "write('twin', '2'); m[:] = b'3'",
        "mkdir('e/new'); write('e/new/f', '3'); m[:] = b'4'; m.close()",
        "write('e/new/f', '4'); remove('twin')",
    )):  # fmt: skip
        succeeds(session, change)
        if number % 3 == 1:  # a checkpoint asks for the same changes
            saved = session.checkpoint(replay=True)
        session.upload(b"%d" % number, "uploaded")
        succeeds(session, look)
    right = session.get("a")
    assert right[-1] == ["2", "4", "4", "5"] and session.fork(replay=True).get("a") == right
    session.rollback(saved)
    succeeds(session, look)
    assert session.fork(replay=True).get("a") == [*right[:4], ["2", "3", "4", "2", "3"]]


def test_shared_files_are_not_rewound_and_what_a_sharer_wrote_is_noted(start):
    session = start()
    with session.fork(files="shared", replay=True) as sharer:
        assert sharer.left_behind == ("the earlier state of the files, which a branch shares",)
        for name in "ab":
            succeeds(sharer, f"write('f', '{name}')")
            succeeds(session, f"{name} = read('f')")
    assert succeeds(session.fork(replay=True), "a + b").value == "ab"


def test_a_large_file_is_not_kept_and_a_change_to_it_is_refused(start):
    session = start(disk_mb=64)
    session.upload(b"x" * (5 << 20), "large")
    succeeds(session, "a = read('large').length")
    assert session.fork(replay=True).get("a") == raced(session, "a").value == 5 << 20
    succeeds(session, "append('large', 'y')")
    saved = session.checkpoint(replay=True)
    for attempt in (
        lambda: session.fork(replay=True),
        lambda: raced(session, "1"),
        lambda: session.rollback(saved),
    ):
        with pytest.raises(kp.CannotFork, match=r"'large' has changed.*too large"):
            attempt()
    assert session.download("large").endswith(b"xy")


def test_after_a_refused_rollback_the_kernel_s_files_are_still_open(start, tmp_path):
    (tmp_path / "needed").touch()
    session = start(read=[tmp_path])
    succeeds(session, "add = opened('log'); add('1'); mkdir('d'); cd('d'); b = opened('inner')")
    succeeds(session, f"read('{tmp_path}/needed')")
    saved = session.checkpoint(replay=True)
    (tmp_path / "needed").unlink()
    with pytest.raises(kp.CannotFork, match="cell 3 failed when it was run again"):
        session.rollback(saved)
    succeeds(session, "add('2'); b('3'); write('new', '4')")
    assert [*map(session.download, ("log", "d/inner", "d/new"))] == [b"12", b"3", b"4"]


def test_what_cannot_be_rewound_is_named(start, tmp_path):
    session = start(workdir=tmp_path)
    assert not session.run("a = read('f')").ok
    succeeds(session, "write('f', '')")
    assert session.fork(replay=True).left_behind == (
        "what cells read from 'f' before that changed",
        "the failure of cell 2, which succeeded when run again",
    )
    assert "left behind what cells read from 'f'" in raced(session, "1").results["only"].message


def test_a_read_only_branch_has_its_files_rewound_too(start):
    session = start()
    session.upload(b"1", "f")
    succeeds(session, "a = read('f')")
    session.upload(b"2", "f")
    branch = session.fork(read_only=True, replay=True)
    assert succeeds(branch, "a + read('f')").value == "12"
    branch.rollback(branch.checkpoint(replay=True))
    assert succeeds(branch, "a + read('f')").value == "12"


def test_a_trial_of_a_trial_has_the_writes_of_the_first(start, pool):
    async def look(session):
        async with sdk.trial(session) as trial:
            await trial.run("append('log', '2')")
            async with sdk.trial(trial) as inner:
                return (await inner.run("read('log')")).value

    session = start()
    succeeds(session, "append('log', '1')")
    assert pool._portal.call(lambda _: look(session._session)) == "12"
    assert session.download("log") == b"1"


def test_links_modes_renames_and_an_open_database_are_replayed(start):
    session = start("ipykernel")
    succeeds(session, "import os, shutil, sqlite3; os.makedirs('a/b'); write('a/b/f', '1')")
    succeeds(session, "os.symlink('a/b', 'link'); os.mkfifo('pipe'); os.chmod('a/b', 0o500)")
    succeeds(session, "db = sqlite3.connect('db', isolation_level=None); sql = db.execute")
    succeeds(session, "sql('pragma journal_mode=wal'); sql('create table t as select 1')")
    session.upload(b"", "uploaded")
    succeeds(session, "a = read('link/f'); os.rename('a', 'z'); remove('link'); mkdir('link')")
    succeeds(session, "write('a', ''); append(Path.home() / '.log', 'x'); sql('insert into t values (2)')")  # fmt: skip
    look = "[a, sorted(os.listdir()), os.stat('z/b').st_mode, read(Path.home() / '.log'), sql('select sum(\"1\") from t').fetchone()[0]]"
    right = succeeds(session, look).value
    assert raced(session, look).value == succeeds(session, look).value == right
    assert succeeds(session.fork(replay=True), look).value == right
