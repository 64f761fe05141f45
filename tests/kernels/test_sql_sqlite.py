"""An attached SQLite file gives its current values, or an error that names the column."""

import contextlib
import sqlite3

import pytest

import kernel_pool as kp
from support import PATIENCE, succeeds


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sqlite")


@pytest.fixture
def sql(pool, folder):
    policy = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE, read=[folder])
    with pool.session("sql", policy=policy) as session:
        yield session


@pytest.fixture
def path(folder, tmp_path):
    return folder / f"{tmp_path.name}.db"


def write(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def answer(session, query):
    return [*succeeds(session, query).value[0].values()]


def test_an_empty_text_among_numbers_is_null(sql, path):
    write(path, "CREATE TABLE t(n INTEGER); INSERT INTO t VALUES (9), (10), (100), ('')")
    succeeds(sql, f"ATTACH '{path}' AS s")
    assert answer(sql, "SELECT max(n), min(n), count(n) FROM s.t") == [100, 9, 3]
    message = sql.run("SELECT max(n) FROM s.t WHERE n <> ''").message
    assert "t.n were read as NULL" in message and "IS NOT NULL" in message


def test_each_column_keeps_its_values(sql, path):
    cases = {  # the declared type, the values, and an expression with what it gives
        "long": ("INTEGER", "9223372036854775807, 1", "max(long)", 2**63 - 1),
        "mixed": ("NUMERIC", "9, 10.5", "max(mixed)", 10.5),
        "endless": ("REAL", "9e999, 0.1", "min(endless) || max(endless)", "0.1inf"),
        "code": ("TEXT", "'007', ''", "max(code) || min(code)", "007"),
        "raw": ("BLOB", "x'00ff', ''", "hex(max(raw))", "00FF"),
        "day": ("DATE", "'2024-01-02', ''", "typeof(max(day))", "DATE"),
        "timed": ("DATE", "'2024-01-02 10:30', '2024-01-01'", "hour(max(timed))", 10),
        "zoned": (
            "DATETIME",
            "'1970-01-01T02:00:00+02:00', '1970-01-01 00:01:00'",
            "epoch(max(zoned))",
            60,
        ),
        "short": ("DATE", "'01-02-03', NULL", "max(short)", "01-02-03"),
        "zero": ("DATE", "'0000-00-00', NULL", "max(zero)", "0000-00-00"),
        "name": ("TEXT COLLATE NOCASE", "'Al', 'al'", "count_if(name = 'AL')", 2),
        "exact": ("TEXT", "'Al', 'a' || char(0) || 'é'", "count_if(exact = 'AL')", 0),
    }
    for name, (declared, values, _, _) in cases.items():
        rows = ", ".join(f"({each})" for each in values.split(", "))
        write(path, f"CREATE TABLE {name}_({name} {declared}); INSERT INTO {name}_ VALUES {rows}")
    succeeds(sql, f"ATTACH '{path}' AS s")
    found = {
        name: answer(sql, f"SELECT {case[2]} FROM s.{name}_")[0] for name, case in cases.items()
    }
    assert found == {name: case[3] for name, case in cases.items()}


def test_a_column_that_no_type_holds_fails_only_when_it_is_read(sql, path):
    write(
        path,
        """CREATE TABLE t(id INTEGER, n INTEGER, long, raw, old TEXT);
        INSERT INTO t VALUES (1, 9, 9007199254740993, x'ff', CAST(x'e9' AS TEXT)),
            (2, 100, 0.5, 'a', 'b'), (3, 'n/a', NULL, NULL, NULL);
        CREATE VIEW broken AS SELECT own_function(id) FROM t""",
    )
    succeeds(sql, f"ATTACH '{path}' AS s; ATTACH '{path}' AS texts (TYPE sqlite, MIXED_AS_TEXT)")
    assert answer(sql, "SELECT sum(id), count(*) FROM s.t") == [6, 3]
    for column, example in (("n", "'n/a'"), ("long", "0.5"), ("raw", "xff"), ("old", "UTF-8")):
        for query in (f"SELECT max({column}) FROM s.t", f"SELECT id FROM s.t WHERE {column} = '9'"):
            message = sql.run(query).error.message
            assert f"t.{column}" in message and example in message and "MIXED_AS_TEXT" in message
    query = "SELECT max(TRY_CAST(n AS INT)), max(long), sum(id) FROM texts.t"
    assert answer(sql, query) == [100, "9007199254740993", 6]
    assert "own_function" in sql.run("SELECT count(*) FROM s.broken").error.message


def test_a_changed_file_is_read_again_in_every_branch(sql, path):
    write(path, "CREATE TABLE t(n); INSERT INTO t VALUES (1)")
    succeeds(sql, f"ATTACH '{path}' AS s; USE s")
    saved = sql.checkpoint()
    with sql.fork() as branch:
        assert answer(branch, "SELECT sum(n) FROM t") == [1]
        write(path, "UPDATE t SET n = 2")
        assert answer(sql, "SELECT sum(n) FROM t") == answer(branch, "FROM t") == [2]
    succeeds(sql, "BEGIN; FROM t")
    write(path, "UPDATE t SET n = 3")
    assert (answer(sql, "FROM t"), answer(sql, "ROLLBACK; FROM t")) == ([2], [3])
    sql.rollback(saved)
    assert answer(sql, "FROM t") == [3]
    succeeds(sql, "USE memory; DETACH s")
    write(path, "UPDATE t SET n = 4")
    assert not sql.run("FROM s.t").ok


def test_rows_in_the_write_ahead_log_are_read(sql, path):
    write(path, "PRAGMA journal_mode = WAL; CREATE TABLE t(n); INSERT INTO t VALUES (1)")
    assert answer(sql, f"ATTACH '{path}' AS s; SELECT sum(n) FROM s.t") == [1]
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as writer:
        for total in (3, 5):
            writer.execute("INSERT INTO t VALUES (2)")
            assert answer(sql, "SELECT sum(n) FROM s.t") == [total]
        moved = path.with_name("moved.db")
        for ending in ("", "-wal"):
            moved.with_name(moved.name + ending).write_bytes(
                path.with_name(path.name + ending).read_bytes()
            )
    assert answer(sql, f"ATTACH '{moved}'; SELECT sum(n) FROM moved.t") == [5]


def test_a_file_whose_log_is_not_granted_is_refused(open_session, path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.executescript(
            "CREATE TABLE t(n); PRAGMA journal_mode = WAL; INSERT INTO t VALUES (1)"
        )
        result = open_session("sql", read=[path]).run(f"ATTACH '{path}' AS s; FROM s.t")
    assert f"--read {path.parent}" in result.error.message
