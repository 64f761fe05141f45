import pytest

import kernel_pool as kp
from support import notebook, printed, run_json, statuses, succeeds

SALES = "import pandas; sales = pandas.DataFrame({'shop': ['a', 'b', 'a'], 'n': [1, 2, 4]})"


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
