"""Races and merges."""

import contextlib
import sqlite3

import pytest

import kernel_pool as kp
from support import succeeds

FOREVER = "import time; time.sleep(600)"


@pytest.fixture
def sandbox():
    """Nothing here depends on the sandbox. tests/guarantees has what does."""
    return "bubblewrap"


@pytest.mark.quick
def test_the_first_success_wins_and_the_rest_are_stopped(pool, python):
    python.set("x", 1)
    sessions = pool.stats().sessions
    race = python.race(
        {"fails": "1 / 0", "slow": FOREVER, "good": "import time; time.sleep(0.2); x += 1; x"}
    )
    assert (race.winner, race.value, list(race.results)) == ("good", 2, ["fails", "slow", "good"])
    assert race.results["slow"].status == "interrupted"
    assert "'good' had won" in race.results["slow"].message
    assert python.get("x") == 1 and pool.stats().sessions == sessions


def test_with_no_success_there_is_no_winner_and_nothing_is_adopted(python):
    python.set("x", 1)
    paths = {"a": "x = 2; 1 / 0", "b": "import os; os._exit(1)", "c": FOREVER}
    race = python.race(paths, adopt=True, timeout=3)
    assert race.winner is None and python.get("x") == 1
    assert [each.status for each in race.results.values()] == ["error", "crashed", "timeout"]


@pytest.mark.parametrize("score", [None, lambda result: result.value, "x", "x if x < 9 else 0"])
def test_the_best_score_wins_and_is_adopted(python, score):
    paths = {"low": "x = 1; x", "high": "x = 3; g = iter('ab'); x", "nan": "x = float('nan'); x"}
    race = python.race({**paths, "bad": "x = 9; 1 / 0"}, select="best", score=score, adopt=True)
    assert race.winner == "high" and (race.scores["low"], race.scores["high"]) == (1, 3)
    assert succeeds(python, "next(g)").value == "a"
    assert [cell.source for cell in python.to_notebook().cells] == [paths["high"], "next(g)"]


@pytest.mark.parametrize(
    ("codes", "merge", "value"),
    [
        (["{'a': 1}", "{'b': 2}"], True, {"a": 1, "b": 2}),
        (["[1, 2]", "3", "1 / 0"], True, [1, 2, 3]),
        (["1", "2"], lambda values: sum(values.values()), 3),
        (["1 / 0", "2", "3"], False, 2),
        (["{'a': b'1'}", "{'b': {2}}"], True, {"a": b"1", "b": {2}}),
    ],
)
def test_all_returns_each_result_and_can_merge_the_values(python, codes, merge, value):
    race = python.race({code: code for code in codes}, select="all", merge=merge)
    assert race.value == value and list(race.results) == codes


@pytest.mark.parametrize(
    ("paths", "options", "why"),
    [
        ({}, {}, "1 to 32 candidates, not 0"),
        (["1"], {}, "mapping of names"),
        ({"a": 1}, {}, "code must be text"),
        ({str(n): "1" for n in range(33)}, {}, "1 to 32"),
        ({"a": "1"}, {"select": "first"}, "use 'fastest'"),
        ({"a": "1"}, {"score": len}, "select='best'"),
        ({"a": "1"}, {"merge": True}, "select='all'"),
        ({"a": "'text'"}, {"select": "best"}, "score of 'a' is a str"),
    ],
)
def test_a_bad_race_is_refused(python, paths, options, why):
    with pytest.raises(kp.InvalidRequest, match=why):
        python.race(paths, **options)
    succeeds(python, "1")


def test_an_adopted_winner_can_race_and_roll_back_again(python):
    succeeds(python, "import os; n = 0; here = os.getcwd(); log = open('log', 'w')")
    saved = python.checkpoint()
    for _ in range(20):
        step = "n += 1; open(f'{n}.txt', 'w').close(); print(n, file=log)"
        assert python.race({"a": step, "b": FOREVER}, adopt=True).winner == "a"
    check = "log.close(); [n, len(os.listdir()), os.getcwd() == here, len(open('log').readlines())]"
    assert succeeds(python, check).value == [20, 21, True, 20]
    python.rollback(saved)
    assert python.get("n") == 0


@pytest.mark.parametrize(
    ("language", "good", "bad"),
    [
        ("bash", "n=2; echo good > out", "echo bad > out; touch lost; false"),
        (
            "sql",
            "SET VARIABLE n = '2'; COPY (SELECT 1 AS good) TO 'out'",
            "COPY (SELECT 1) TO 'lost'; FROM x",
        ),
        (
            "deno",
            "var n = '2'; Deno.writeTextFileSync('out', 'good')",
            "Deno.createSync('lost'); x",
        ),
    ],
    ids=["bash", "sql", "deno"],
)
def test_races_in_other_languages(open_session, language, good, bad):
    session = open_session(language)
    race = session.race({"good": good, "bad": bad}, select="all", adopt=True, replay=True)
    assert race.winner == "good" and race.results["bad"].status == "error"
    assert session.get("n") == "2" and session.download("out").startswith(b"good")
    with pytest.raises(kp.InvalidRequest, match="No such file"):
        session.download("lost")


@pytest.mark.parametrize(("language", "code"), [("bash", "echo {}"), ("sql", "SELECT {}")])
def test_other_languages_score_by_what_they_show(open_session, language, code):
    session, paths = open_session(language), {n: code.format(n) for n in "132"}
    assert session.race(paths, select="best").winner == "3"
    race = session.race({"a": "SET threads = 1" if language == "sql" else ":"}, select="best")
    assert race.winner is None and "has no score" in race.results["a"].message


def test_the_winner_s_changes_are_those_that_the_cell_would_have_made(python):
    before = "import os, sqlite3; os.mkdir('a'); open('a/big', 'wb').truncate(40 << 20)\n"
    succeeds(python, before + "log = open('log', 'w'); log.write('before ')")
    python.race({"a": "log.write('during '); log.flush()"})
    code = "os.rename('a', 'b'); os.mkdir('own', 0o700); os.symlink(os.path.abspath('b'), 'link')\n"
    code += "log.write('after'); db = sqlite3.connect('db', isolation_level=None); db.execute('CREATE TABLE t (a)')"
    assert python.race({"a": code}, adopt=True).winner
    succeeds(python, "db.execute('INSERT INTO t VALUES (1)'); log.close()")
    check = (
        "[sorted(os.listdir()), os.lstat('b/big').st_size >> 20, os.stat('own').st_mode & 0o777, "
    )
    check += "os.path.relpath(os.readlink('link')), open('log').read()]"
    found = [["b", "db", "link", "log", "own"], 40, 0o700, "b", "before during after"]
    assert succeeds(python, check).value == found


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in found}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "box").mkdir(parents=True)
    for name in ("old", "other", "box/old"):
        (folder / name).write_text("text")
    return folder


@pytest.mark.parametrize("adopt", [False, True])
def test_all_keeps_the_files_of_every_success(open_session, project, tmp_path, adopt):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    session = open_session(workdir=project, write=[elsewhere])
    succeeds(session, "import mmap, os; log = open('log', 'w'); print(0, file=log)")
    succeeds(session, "file = open('other', 'r+b'); mapped = mmap.mmap(file.fileno(), 0)")
    each = (
        "os.makedirs('out', exist_ok=True); unflushed = open('out/{0}', 'w'); unflushed.write('{0}')\n"
        f"open('{elsewhere}/{{0}}', 'w').close(); open('same', 'w').write('=')\n"
        "os.rename('box', 'crate'); print('{0}', file=log)\n"
    )
    ends = {"a": "os.unlink('old')", "b": "mapped[0] = ord('n')", "c": "", "fails": "1 / 0"}
    codes = {name: each.format(name) + end for name, end in ends.items()}
    assert session.race(codes, select="all", adopt=adopt).winner == "a"
    succeeds(session, "print(1, file=log, flush=True)")
    found = contents(project)
    assert sorted(found.pop("log").split("\n")) == ["", "0", "1", "a", "b", "c"]
    kept = {"out/a": "a", "out/b": "b", "out/c": "c", "same": "=", "crate/old": "text"}
    assert found == {**kept, "other": "next"} and sorted(contents(elsewhere)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("one", "other", "path", "versions"),
    [
        ("open('new', 'w').write('1')", "open('new', 'w').write('2')", "new", ["1", "2"]),
        ("open('old', 'a').write('!')", "open('old', 'a').write('!')", "old", ["text!"] * 2),
        ("open('old', 'w').write('1')", "os.unlink('old')", "old", ["1"]),
        ("shutil.rmtree('box')", "open('box/new', 'w').write('2')", "box", ["2"]),
        ("open(f'{here}/new', 'w').write('1')", "open('new', 'w').write('2')", "new", ["1", "2"]),
        ("mapped[0] = ord('n')", "mapped[1] = ord('a')", "other", ["next", "taxt"]),
    ],
)
def test_all_refuses_a_clash_and_loses_nothing(pool, project, one, other, path, versions):
    before = contents(project)
    with pool.session(policy=kp.Policy(sandbox="bubblewrap", workdir=project)) as session:
        succeeds(session, "import mmap, os, shutil; here = os.getcwd(); x = 0")
        succeeds(session, "file = open('other', 'r+b'); mapped = mmap.mmap(file.fileno(), 0)")
        codes = {"a": one, "b": other, "c": "x = 1; open('own', 'w').write('3')"}
        with pytest.raises(kp.InvalidRequest, match=f"'a' and 'b' both changed '{path}'") as told:
            session.race(codes, select="all", adopt=True)
        assert session.get("x") == 0
    (aside,) = project.glob("kpool-clash-*")
    assert aside.name in str(told.value)
    assert [text for _, text in sorted(contents(aside).items())] == [*versions, "3"]
    assert {k: v for k, v in contents(project).items() if not k.startswith(aside.name)} == before


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import sys; sys.dont_write_bytecode = False; import mine; open('{}', 'w')"),
        ("bash", "touch {}"),
        ("sql", "COPY (SELECT 1) TO '{}'"),
        ("deno", "Deno.writeTextFileSync('{}', '')"),
    ],
    ids=["python", "bash", "sql", "deno"],
)
def test_what_a_kernel_writes_for_itself_is_no_clash(pool, language, code):
    with pool.session(language) as session:
        session.upload(b"", "mine.py")
        race = session.race({name: code.format(name) for name in "ab"}, select="all", replay=True)
        assert [each.files for each in race.results.values()] == [["a"], ["b"]]


@pytest.mark.parametrize("opener", ["session", "winner"])
def test_an_adopted_winner_keeps_its_locks_on_a_database(pool, project, opener):
    def rows():  # the last to close it removes its log
        with contextlib.closing(sqlite3.connect(project / "db")) as other:
            return other.execute("SELECT count(*) FROM t").fetchone()[0]

    opening = "import sqlite3; db = sqlite3.connect('db', isolation_level=None)\n"
    opening += "db.execute('PRAGMA journal_mode = WAL'); db.execute('CREATE TABLE t (a)')\n"
    insert = "db.execute('INSERT INTO t VALUES (1)')"
    with pool.session(policy=kp.Policy(sandbox="bubblewrap", workdir=project)) as session:
        succeeds(session, opening * (opener == "session"))
        assert session.race({"a": opening * (opener == "winner") + insert}, adopt=True).winner
        for count in (2, 3):
            succeeds(session, insert)
            assert rows() == count


def test_merge_copies_what_is_named_and_reports_conflicts(python):
    succeeds(python, "import collections\nclass Point: pass\nsame, differs = [1], 1")
    branch = python.fork()
    succeeds(
        branch,
        "differs, other = 2, 3; point = Point(); point.x = collections.deque([4])\n"
        "def scaled(n, by=2): return n * by * differs",
    )
    merged = python.merge(branch, ["same", "differs", "point", "scaled"], overwrite=False)
    assert (merged.copied, merged.conflicts) == (["same", "point", "scaled"], ["differs"])
    check = "[differs, point.x[0], type(point) is Point, scaled(5), 'other' in dir()]"
    assert succeeds(python, check).value == [1, 4, True, 10, False]
    assert python.merge(branch, "differs").conflicts == ["differs"] and python.get("differs") == 2


@pytest.mark.parametrize(
    ("name", "why"), [("numbers", "cannot be pickled"), ("numbrs", "mean 'numbers'")]
)
def test_merge_copies_all_or_nothing(python, name, why):
    branch = python.fork()
    succeeds(branch, "x = 1; numbers = (n for n in range(3))")
    with pytest.raises(kp.InvalidRequest, match=why):
        python.merge(branch, ["x", name])
    assert not python.run("x").ok


def test_merge_carries_only_data_to_a_session_with_other_rights(open_session, python):
    hostile = "class Evil:\n    def __reduce__(self): return open, ('ran', 'w')\nevil, data = Evil(), [b'1']"
    for source in (open_session(), python.fork(read_only=True)):
        succeeds(source, hostile)
        assert python.merge(source, ["data"]).copied == ["data"]
        with pytest.raises(kp.InvalidRequest, match="neither plain data nor a table"):
            python.merge(source, ["evil"])
    assert succeeds(python, "import os; os.listdir()").value == []
    sql = open_session("sql")
    sql.merge(python, ["data"])
    assert sql.get("data") == [b"1"]
    with pytest.raises(kp.InvalidRequest, match="another session"):
        python.merge(python, ["data"])


def test_every_success_keeps_its_files_when_there_is_no_winner_to_run_again(open_session):
    session = open_session("deno")
    writing = {name: f"Deno.writeTextFileSync('{name}', '{name}')" for name in "ab"}
    race = session.race(writing, select="all", score=lambda _: None, adopt=True, replay=True)
    assert race.winner is None and [session.download(name) for name in "ab"] == [b"a", b"b"]


def test_a_session_with_a_companion_adopts_a_winner(python):
    python.checkpoint()  # so that the two sandboxes number their kernels differently
    succeeds(python, "%%sql\nCREATE TABLE t AS SELECT 1 AS n")
    race = python.race({"good": "%%sql\nUPDATE t SET n = 2", "bad": "1 / 0"}, adopt=True)
    assert race.winner == "good" and python.run("%%sql\nFROM t").value == [{"n": 2}]


def test_clashes_are_found_across_the_sandboxes_of_a_session_and_its_companion(pool, project):
    with pool.session(policy=kp.Policy(workdir=project)) as session:
        session.checkpoint()  # so that the two sandboxes number their kernels differently
        succeeds(session, "%%sql\nSELECT 1")
        write, copy = "open('{}', 'w').write('1')", "%%sql\nCOPY (SELECT 2) TO '{}'"
        session.race({"a": write.format("a.csv"), "b": copy.format("b.csv")}, select="all")
        assert [(project / name).read_text() for name in ("a.csv", "b.csv")] == ["1", "2\n2\n"]
        with pytest.raises(kp.InvalidRequest, match=r"'a' and 'b' both changed 'c.csv'"):
            session.race({"a": write.format("c.csv"), "b": copy.format("c.csv")}, select="all")


def test_an_adopted_winner_can_write_to_a_database_that_it_opened(pool, project):
    with contextlib.closing(sqlite3.connect(project / "db")) as ours:
        ours.execute("CREATE TABLE t (a)")
        insert = "db.execute('INSERT INTO t VALUES (1)'); db.commit()"
        with pool.session(policy=kp.Policy(sandbox="bubblewrap", workdir=project)) as session:
            assert session.race(
                {"a": f"import sqlite3; db = sqlite3.connect('db'); {insert}"}, adopt=True
            ).winner
            succeeds(session, insert)
        assert ours.execute("SELECT count(*) FROM t").fetchone() == (2,)
