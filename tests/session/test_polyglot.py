import pytest

import kernel_pool as kp
from support import notebook, printed, run_json, statuses, succeeds

SALES = "import pandas; sales = pandas.DataFrame({'shop': ['a', 'b', 'a'], 'n': [1, 2, 4]})"


@pytest.fixture
def sandbox():
    """Nothing here depends on the sandbox. tests/guarantees has what does."""
    return "bubblewrap"


@pytest.mark.quick
def test_a_table_goes_through_sql_and_typescript_and_comes_back(python):
    succeeds(python, f"{SALES}; least = 2")
    query = (
        "SELECT shop, sum(n) AS n FROM sales WHERE n >= getvariable('least') GROUP BY 1 ORDER BY 1"
    )
    shown = succeeds(python, f"%%sql -i sales, least -o totals\n{query}").outputs[-1]
    assert "text/html" in shown["data"] and shown["execution_count"] == 2
    code = "const doubled = totals.map((r: any) => ({...r, n: r.n * 2})); let most = 8; most"
    assert succeeds(python, f"%%ts -i totals -o doubled -o most\n{code}").value == 8
    assert succeeds(python, "%%js\nconsole.log(most)").stdout == "8\n"
    check = "[type(doubled).__name__, doubled.to_dict('list'), str(totals.n.dtype), most, len(In)]"
    assert succeeds(python, check).value == [
        "DataFrame",
        {"shop": ["a", "b"], "n": [8, 4]},
        "int64",
        8,
        6,
    ]
    succeeds(python, "%%sql -o sales\nFROM sales LIMIT 1")
    succeeds(python, "%%sql -o made\nCREATE TABLE made AS FROM range(5); SELECT count(*) FROM made")
    succeeds(python, "%%sql -o one -o two\nCREATE TABLE one AS SELECT 1; SET VARIABLE two = 2")
    assert succeeds(python, "[len(sales), len(made), len(one), two]").value == [1, 5, 1, 2]


@pytest.mark.parametrize("day", ["'infinity'::DATE", "['-infinity'::DATE]", "DATE '12000-01-01'"])
def test_a_date_that_python_cannot_hold_is_named(python, day):
    result = python.run(f"%%sql -o t\nSELECT 1 AS n, {day} AS until")
    assert "'until' has a date that Python cannot hold, such as infinity" in result.message
    succeeds(python, f"%%sql -o t\nSELECT CAST({day} AS VARCHAR) AS until")
    assert succeeds(python, "t.until[0].strip('[]')").value == day.split("'")[1]


def total(session, table="t", options=""):
    (row,) = succeeds(session, f"%%sql {options}\nSELECT sum(n) AS n FROM {table}").value
    return row["n"]


FRAME = "import pandas; t = pandas.DataFrame({'n': [1, 2]})"


@pytest.mark.parametrize("options", ["", "-i t"])
def test_sql_sees_a_dataframe_as_it_is_now(python, options):
    succeeds(python, FRAME)
    assert total(python, options=options) == 3
    succeeds(python, "%%sql\nCREATE VIEW v AS FROM t")
    saved = python.checkpoint()
    succeeds(python, "t['n'] *= 10")
    assert total(python, "v") == total(python, "T") == 30
    with python.fork() as branch:
        succeeds(branch, "t.loc[0, 'n'] = 0")
        assert (total(branch), total(python)) == (20, 30)
    python.rollback(saved)
    assert total(python) == 3
    succeeds(python, "%%sql -o t\nSELECT n + 1 AS n FROM t")
    assert total(python) == 5
    succeeds(python, "del t")
    if options:
        assert total(python) == 5
    else:
        assert "does not exist" in python.run("%%sql\nFROM t").message


def test_every_kind_of_statement_and_of_table_is_seen(python):
    succeeds(python, f"{FRAME}; import pyarrow; Arrow = pyarrow.table({{'n': [7]}})")
    succeeds(python, "n = pandas.DataFrame({'unfit': [print]}); batch = Arrow.to_batches()[0]")
    assert total(python, "arrow") == total(python, "batch") == 7
    succeeds(python, "%%sql\nWITH n AS (SELECT 1 AS n) SELECT n, 'n' FROM n")
    assert "cannot copy n from Python" in python.run("%%sql\nFROM n").message
    for number, code in enumerate(
        (
            "CREATE TABLE u AS FROM t",
            "TRUNCATE u; INSERT INTO u FROM t",
            "TRUNCATE u; MERGE INTO u USING t ON false WHEN NOT MATCHED THEN INSERT",
            "CREATE OR REPLACE TABLE u AS PIVOT (SELECT 'n' k, n FROM t) ON k USING sum(n)",
            "COPY t TO 't.parquet'; CREATE OR REPLACE TABLE u AS FROM 't.parquet'",
            "CREATE OR REPLACE TABLE u AS FROM query_table('t')",
        )
    ):
        succeeds(python, f"t['n'] = [0, {number}]")
        succeeds(python, f"%%sql\n{code}")
        assert total(python, "u") == number, code


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ("UPDATE t SET n = n * 100", "temp"),
        ("CREATE TABLE t AS SELECT n * 100 AS n FROM t", "main"),
        ("CREATE TABLE t (n INT); INSERT INTO t VALUES (300)", "main"),
    ],
)
def test_sql_s_own_table_stays_until_python_s_changes_too(python, change, place):
    succeeds(python, FRAME)
    succeeds(python, f"%%sql\n{change}")
    assert total(python) == 300 and succeeds(python, "t.n.sum()").value == 3
    succeeds(python, "%%sql -o t\nFROM t LIMIT 0")
    assert total(python) == 300
    succeeds(python, "t = pandas.DataFrame({'n': [5]})")
    message = python.run("%%sql\nFROM t").message
    assert "-i t" in message and f"{place}.t" in message
    assert total(python, f"{place}.t") == 300
    assert total(python, options="-i t") == total(python) == 5


def test_a_rollback_in_sql_brings_back_no_old_copy(python):
    succeeds(python, FRAME)
    assert total(python) == 3
    for failure in ("", "FROM absent"):
        succeeds(python, "%%sql\nBEGIN")
        succeeds(python, "t['n'] *= 10")
        python.run(f"%%sql\nFROM t; {failure}")
        assert "does not exist" in python.run("%%sql\nROLLBACK; FROM t").message
        assert total(python) == succeeds(python, "t.n.sum()").value


def test_one_output_is_the_last_query_unless_the_cell_writes_that_name(python):
    succeeds(python, FRAME)
    succeeds(python, "%%sql -o t\nCREATE TABLE u AS FROM t; SELECT max(n) AS n FROM u")
    succeeds(python, "%%sql -o x\nSET VARIABLE x = 1; CREATE TABLE x AS SELECT 8 AS n")
    assert succeeds(python, "[[*t.n], [*x.n]]").value == [[2], [8]]


def test_what_was_passed_once_stays_current(python):
    succeeds(python, f"{FRAME}; least = 1")
    succeeds(python, "%%sql -i least\nCREATE MACRO least_() AS getvariable('least')")
    succeeds(python, "%%js -i t, least\nconst sum = () => t.reduce((s, r) => s + r.n, least)")
    succeeds(python, "t['n'] *= 10; least = 100")
    assert succeeds(python, "%%sql\nSELECT least_() AS n").value == [{"n": 100}]
    assert succeeds(python, "%%ts\nsum()").value == 130
    succeeds(python, "%%js\nt.pop()")
    assert succeeds(python, "%%js\nt.length").value == 1
    succeeds(python, "t['n'] *= 10; least = print")
    assert "add -i t" in python.run("%%js\nt.length").message
    assert "cannot copy least" in python.run("%%js\nleast").message
    assert succeeds(python, "%%js -i t\nt[1].n").value == 200


def test_labels_and_orders_reach_sql(python):
    succeeds(
        python,
        """import pandas
t = pandas.DataFrame({'n': [1, 1]}, index=[2023, 2024])
sizes = pandas.DataFrame({'size': pandas.Categorical(['S', 'L'], ['S', 'M', 'L'], True)})
bands = pandas.DataFrame({'band': pandas.cut([7, 11], [5, 10, 20])})
keyed = t.set_index('n', drop=False)
cased = pandas.DataFrame({'x': [1], 'X': [2]})""",
    )
    for query, rows in {
        "FROM t": [{"index": 2023, "n": 1}, {"index": 2024, "n": 1}],
        "SELECT max(size) s, max(band) b FROM sizes, bands": [{"s": "L", "b": "(10, 20]"}],
        "FROM keyed LIMIT 1": [{"n": 1}],
    }.items():
        assert succeeds(python, f"%%sql\n{query}").value == rows
    assert "reset_index(drop=True)" in python.run("%%sql\nSELECT DISTINCT * FROM t").message
    assert "'x' and 'X' apart" in python.run('%%sql\nSELECT "X" FROM cased').message


@pytest.mark.parametrize(
    ("code", "why", "line"),
    [
        ("%%sql\nSELECT 1;\nFROM missing", "missing does not exist", 3),
        ("\n%%sql -i absent\nSELECT 1", "no variable named 'absent'", 2),
        ("%%sql -o absent\nCREATE TABLE t (a INT)", "no table or variable named 'absent'", 1),
        ("%%sql -i print('x')\nSELECT 1", "cannot name a variable", 1),
        ("%%sql postgresql://server\nSELECT 1", "load its extension first", 1),
    ],
)
def test_a_mistake_fails_the_cell_at_its_line(python, code, why, line):
    result = python.run(code)
    assert result.status == "error" and why in result.message and result.error.line == line


def test_a_magic_that_the_user_loaded_wins(python):
    succeeds(
        python, "get_ipython().register_magic_function(lambda line, cell: 'mine', 'cell', 'sql')"
    )
    assert succeeds(python, "%%sql -i nothing\nSELECT 1").value == "mine"
    assert "application/javascript" in succeeds(python, "%%javascript\n1").outputs[0]["data"]


def test_companions_have_the_session_s_policy(open_session, canary):
    code = f"%%sql\nSELECT content FROM read_text('{canary}')"
    assert "tweet" in succeeds(open_session(read=[canary.parent]), code).text
    session = open_session()
    assert "tweet" not in (session.run(code).text or "")
    slow = session.run("%%sql\nSELECT sum(hash(range)) FROM range(1000000000000)", timeout=0.2)
    assert slow.status == "timeout"


def test_companions_fork_and_roll_back_with_the_session(python):
    def count(session):
        succeeds(session, "%%sql -o t\nFROM t")
        return succeeds(session, "len(t)").value

    empty = python.checkpoint()
    succeeds(python, "%%sql\nCREATE TABLE t AS FROM range(3)")
    saved, branch = python.checkpoint(), python.fork(read_only=True)
    assert python.run("%%sql\nDELETE FROM t; FROM missing", atomic=True).rolled_back
    succeeds(python, "%%sql\nDELETE FROM t WHERE range = 0")
    assert (count(python), count(branch)) == (2, 3)
    assert not branch.run("%%sql\nCOPY t TO 't.csv'").ok
    python.rollback(saved)
    assert count(python) == 3
    for forget in (python.restart, lambda: python.rollback(empty)):
        forget()
        assert not python.run("%%sql\nFROM t").ok


def test_the_runner_runs_them_and_caches_no_pass(tmp_path):
    (tmp_path / "n.csv").write_text("n\n1\n")
    path = notebook(tmp_path / "a.ipynb", "%%sql -o n\nSET VARIABLE n = (FROM 'n.csv')", "print(n)")
    for number in "12":
        (tmp_path / "n.csv").write_text(f"n\n{number}\n")
        _, reports = run_json(path.name, "--cache", "--inplace", cwd=tmp_path)
        assert statuses(reports) == {"a": "passed"} and printed(path) == f"{number}\n"


def test_hooks_see_the_cell_as_it_was_written():
    class Hook:
        def before_cell(self, cell):
            seen.append(cell.code)

        def on_output(self, cell, output):
            seen.append(output["output_type"])

    seen = []
    assert kp.execute("%%sql\nSELECT 1", hooks=[Hook()]).ok
    assert seen == ["%%sql\nSELECT 1", "execute_result"]
