"""What is particular to bash, SQL and Deno."""

import asyncio
import contextlib
import json
import sqlite3

import duckdb
import pytest

import kernel_pool as kp
from support import succeeds


@pytest.fixture
def bash(pool):
    with pool.session("bash") as session:
        yield session


@pytest.fixture
def sql(pool):
    with pool.session("sql") as session:
        yield session


@pytest.fixture
def deno(pool):
    with pool.session("deno") as session:
        yield session


def replies(language, setup, msg_type, contents):
    async def ask():
        async with kp.AsyncPool(warm=0) as pool, pool.session(language) as session:
            assert (await session.run(setup)).ok
            kernel = session._state.main.kernel
            return [(await kernel.request(msg_type, each))["content"] for each in contents]

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("language", "setup", "cases"),
    [
        (
            "bash",
            "colour=red; greet() { :; }; touch notes.txt",
            {
                "echo $col": "colour",
                "true; gree": "greet",
                "cat no": "notes.txt",
                "cat $(>x)": None,
            },
        ),
        (
            "sql",
            "CREATE TABLE planets(radius INT)",
            {"FROM plan": "planets", "SELECT t.radi": "radius", "sele": "SELECT"},
        ),
    ],
)
def test_completion(language, setup, cases):
    requests = [{"code": code, "cursor_pos": len(code)} for code in cases]
    found = replies(language, setup, "complete_request", requests)
    for (code, word), reply in zip(cases.items(), found, strict=True):
        assert reply["status"] == "ok"
        if word:
            assert word in reply["matches"]
            assert word.lower().startswith(code[reply["cursor_start"] :].lower())


@pytest.mark.parametrize(
    ("language", "complete", "incomplete", "invalid"),
    [
        ("bash", ["echo a", ""], ["if true; then", "echo 'a", "cat <<E\na", "a \\", "a |"], ["fi"]),
        (
            "sql",
            ["SELECT 1", "FROM t;"],
            ["SELECT 1 FROM", "SELECT 'a", "SELECT (1"],
            ["SELEC 1 2"],
        ),
    ],
)
def test_is_complete(language, complete, incomplete, invalid):
    groups = {"complete": complete, "incomplete": incomplete, "invalid": invalid}
    expected = {code: status for status, codes in groups.items() for code in codes}
    found = replies(language, "", "is_complete_request", [{"code": code} for code in expected])
    assert dict(zip(expected, (reply["status"] for reply in found), strict=True)) == expected


def test_bash_leaves_the_text_of_a_cell_alone(bash):
    assert succeeds(bash, "cat <<E\n\ta\tb\nE").stdout == "\ta\tb\n"
    assert succeeds(bash, 'echo "hello!world" !!').stdout == "hello!world !!\n"
    assert succeeds(bash, "x=1\r\necho $x\r\n").stdout == "1\n"
    assert succeeds(bash, "printf 'no newline'").stdout == "no newline"


def test_bash_answers_an_unclosed_quote(bash):
    result = bash.run("echo a\necho 'never closed")
    assert (result.status, result.error.name, result.error.line) == ("error", "SyntaxError", 2)
    assert succeeds(bash, "echo next").stdout == "next\n"


def test_bash_reports_the_status_and_an_exit(bash):
    succeeds(bash, "x=1")
    failed = bash.run("(exit 4)")
    assert (failed.status, failed.exit_code, failed.state_lost) == ("error", 4, False)
    left = bash.run("echo bye; exit 7")
    assert (left.status, left.exit_code, left.stdout, left.state_lost) == (
        "error",
        7,
        "bye\n",
        True,
    )
    assert succeeds(bash, "echo ${x-unset}").stdout == "unset\n"
    assert bash.run("exit").ok


def test_bash_keeps_functions_folders_options_and_jobs(bash):
    succeeds(bash, "f() { echo in f; }; alias g=f; mkdir d; cd d; declare -A m=([k]=v)")
    succeeds(bash, "set -euo pipefail; sleep 600 &")
    assert bash.run("h() { while :; do sleep 1; done; }; h; echo no", timeout=1).stdout == ""
    result = succeeds(bash, 'g; echo "${PWD##*/} ${m[k]}"; kill -0 $! && [[ $- == *e*u* ]]')
    assert result.stdout == "in f\nd v\n"
    assert bash.run("false\necho not reached").stdout == ""


def test_bash_tracing_shows_only_the_cell(bash):
    succeeds(bash, "set -x")
    assert succeeds(bash, "echo a").stderr == "++ echo a\n"


def test_bash_scripts_may_use_the_usual_idioms(bash):
    for fd in (3, 9, 200, 201, 202, 255):
        succeeds(bash, f"exec {fd}>lock; flock {fd}; exec {fd}>&-")
    assert succeeds(bash, "read a; echo $a >&2", stdin="in\n").stderr == "in\n"
    assert succeeds(bash, '[[ "${BASH_SOURCE[0]}" == "$0" ]] && echo main').stdout == "main\n"
    assert succeeds(bash, 'dirname "$0"').stdout == ".\n"
    succeeds(bash, "exec 2>&1")
    assert succeeds(bash, "echo joined >&2").stdout == "joined\n"


def test_bash_errexit_spares_what_it_spares_in_a_script(bash):
    succeeds(bash, "set -e; x=1; echo : > library; source ./library")
    assert not bash.run("[ $x = 2 ] && echo two").state_lost
    result = bash.run("source ./library; false; echo not reached")
    assert (result.stdout, result.state_lost) == ("", True) and "state is lost" in result.message


def test_sql_knows_the_memory_limit(open_session):
    query = "SELECT current_setting('memory_limit') AS most"
    assert succeeds(open_session("sql", memory_mb=500), query).value == [{"most": "250.0 MiB"}]


def test_sql_shows_a_table_as_text_html_and_value(sql):
    result = succeeds(sql, "FROM (VALUES (1, '<b>'), (200, NULL)) t(n, \"the text\")")
    assert result.text == "  n | the text\n----+---------\n  1 | <b>\n200 | NULL\n(2 rows)"
    assert "<td>&lt;b&gt;</td>" in result.outputs[0]["data"]["text/html"]
    assert result.value == [{"n": 1, "the text": "<b>"}, {"n": 200, "the text": None}]


def test_sql_runs_each_statement_once_and_shows_each_query(sql):
    result = succeeds(
        sql,
        "CREATE TABLE t(x TEXT); INSERT INTO t VALUES (';'); -- a; comment\n"
        "INSERT INTO t VALUES ('b') RETURNING x; SELECT count(*) AS n FROM t;",
    )
    assert [o["output_type"] for o in result.outputs] == ["display_data", "execute_result"]
    assert result.value == [{"n": 2}]
    assert succeeds(sql, "-- nothing").outputs == []
    assert "Scan" in succeeds(sql, "EXPLAIN FROM t").text.title()
    assert succeeds(sql, "DESCRIBE t").value[0]["column_name"] == "x"
    assert succeeds(sql, "PIVOT t ON x").value == [{";": 1, "b": 1}]
    assert succeeds(sql, "BEGIN; DELETE FROM t; ROLLBACK; FROM t LIMIT 1").value == [{"x": ";"}]


def test_sql_values_of_every_kind(sql):
    query = "SELECT DATE '2020-01-02' d, 1.50 n, {k: [true]} s, now() > '2020-01-01' b, now() t"
    (row,) = succeeds(sql, query).value
    assert row | {"t": ""} == {"d": "2020-01-02", "n": 1.5, "s": {"k": [True]}, "b": True, "t": ""}
    assert succeeds(sql, "SELECT 1 a, 2 a").text.splitlines()[2].split() == ["1", "|", "2"]


def test_sql_computes_every_row_of_a_result_that_it_shows_in_part(sql):
    result = succeeds(sql, "FROM range(300_000)")
    assert result.text.endswith("(300,000 rows, first 100 shown)") and result.value is None
    late = "SELECT 1, CAST(if(range = 299_999, 'x', '1') AS INT) FROM range(300_000)"
    for code in (late, f"{late}; SELECT 1", f"{late} ORDER BY range"):
        assert sql.run(code).error.name == "ConversionException"
    succeeds(sql, "CREATE SEQUENCE s; SELECT nextval('s') FROM range(20_000)")
    assert succeeds(sql, "SELECT nextval('s') AS n").value == [{"n": 20_001}]


def test_sql_reads_csv_parquet_json_and_sqlite(open_session, tmp_path):
    rows = [{"id": 1, "name": "é"}, {"id": 2, "name": None}]
    (tmp_path / "a.csv").write_text("id,name\n1,é\n2,\n")
    (tmp_path / "a.json").write_text(json.dumps(rows))
    duckdb.connect().execute(f"COPY (FROM '{tmp_path}/a.csv') TO '{tmp_path}/a.parquet'")
    with contextlib.closing(sqlite3.connect(tmp_path / "it's.db")) as source:
        source.executescript(
            "CREATE TABLE a(id INTEGER, name TEXT); INSERT INTO a VALUES (1, 'é'), (2, NULL);"
            'CREATE TABLE "odd ""one"""(x, b BLOB, day DATE); CREATE TABLE empty(n INT);'
            'INSERT INTO "odd ""one""" VALUES (1, x\'00ff\', \'2020-01-02\'), (2.5, NULL, NULL);'
        )
    session = open_session("sql", workdir=tmp_path)
    succeeds(session, "INSTALL sqlite; LOAD sqlite; ATTACH 'it''s.db' AS s (TYPE sqlite)")
    for source in ("'a.csv'", "'a.json'", "'a.parquet'", "s.a"):
        assert succeeds(session, f"FROM {source}").value == rows
    odd = 'SELECT sum(x) x, hex(min(b)) b, year(min(day)) y FROM s."odd ""one"""'
    assert succeeds(session, odd).value == [{"x": 3.5, "b": "00FF", "y": 2020}]
    assert succeeds(session, "FROM s.empty").value == []
    assert "read-only" in session.run("DELETE FROM s.a").message  # refused, not silently lost
    assert "missing.db" in session.run("ATTACH 'missing.db' (TYPE sqlite)").message


def test_sql_does_not_try_to_download_extensions_offline(sql):
    assert succeeds(sql, "SELECT current_setting('autoinstall_known_extensions') a").value == [
        {"a": False}
    ]


def test_deno_keeps_displays_in_order_with_text(deno):
    code = (
        "console.log('a'); await Deno.jupyter.display(Deno.jupyter.md`*b*`, {display_id: 'x'});"
        "console.log('c'); await Deno.jupyter.display(Deno.jupyter.md`*d*`,"
        " {display_id: 'x', update: true})"
    )
    shown = [o.get("text") or o["data"]["text/markdown"] for o in succeeds(deno, code).outputs]
    assert shown == ["a\n", "*d*", "c\n"]


def test_deno_finds_the_line_behind_types_imports_and_functions(deno):
    succeeds(deno, "function earlier() { throw new RangeError('no') }")
    code = (
        "import {\n  join,\n} from 'node:path';\ntype T = number;\n\n"
        "function here(): T {\n\n  return earlier();\n}\nhere();"
    )
    error = deno.run(code).error
    assert (error.name, error.message, error.line) == ("RangeError", "no", 8)


def test_deno_says_why_an_import_failed(deno):
    result = deno.run("1;\nimport pad from 'npm:left-pad'")
    assert (result.error.name, result.error.line) == ("ImportError", 2)
    assert "could not fetch" in result.message and "--with npm:left-pad" in result.message


@pytest.mark.parametrize(
    "code",
    [
        "setTimeout(() => { throw new Error('boom') }); await new Promise((r) => setTimeout(r, 99))",
        "async function main() { throw new Error('boom') }; main()",
    ],
)
def test_deno_fails_a_cell_with_an_uncaught_error(deno, code):
    result = deno.run(code)
    assert (result.status, result.error.message, result.state_lost) == ("error", "boom", False)
    assert succeeds(deno, "1").value == 1


def test_deno_exit_0_is_no_crash(deno):
    result = succeeds(deno, "console.log(1); process.exit(0)")
    assert (result.stdout, result.exit_code, result.state_lost) == ("1\n", 0, True)


def test_deno_interrupt_ends_a_pending_await(deno):
    code = "console.log('started'); await new Promise((r) => setTimeout(r, 600_000))"
    result = deno.run(code, on_output=lambda _: deno.interrupt())
    assert (result.status, result.state_lost) == ("interrupted", True)
    assert succeeds(deno, "prompt() === null").value is True


def test_deno_test_prints_its_report_and_no_marks(deno):
    result = succeeds(deno, "Deno.test('adds', () => {})")
    assert "1 passed" in result.stdout and "\0" not in result.stdout + result.stderr


@pytest.mark.parametrize("end", ["; -- one;\n", ";; /* two */ ;", " -- three;"])
def test_sql_may_end_in_a_comment(sql, end):
    assert succeeds(sql, f"SELECT '€;' AS a{end}").value == [{"a": "€;"}]
