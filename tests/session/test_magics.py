"""`%checkpoint`, `%undo` and `%atomic`."""

import pytest

from support import cell, notebook, printed, run_json, statuses, succeeds

SET_AND_SHOW = {
    "python": ("x = {}", "print(x)"),
    "bash": ("x={}", "echo $x"),
    "sql": ("CREATE OR REPLACE TABLE t AS SELECT {} AS x", "FROM t"),
    "deno": ("globalThis.x = {}", "console.log(x)"),
}


@pytest.fixture
def sandbox():
    """Nothing here depends on the sandbox. tests/guarantees has what does."""
    return "bubblewrap"


@pytest.mark.parametrize("language", SET_AND_SHOW)
@pytest.mark.quick
def test_undo_goes_back_to_the_checkpoint(open_session, language):
    session, (assign, show) = open_session(language), SET_AND_SHOW[language]
    succeeds(session, assign.format(111))
    if replay := " --replay" * (language == "deno"):
        assert "add --replay" in session.run("%checkpoint").message
    assert succeeds(session, f"%checkpoint{replay}").stdout.startswith("Checkpoint 1 is saved")
    succeeds(session, assign.format(222))
    succeeds(session, "%undo")
    shown = succeeds(session, show)
    assert "111" in (shown.text or shown.stdout)


def test_names_and_places_in_a_cell(python):
    succeeds(python, "x = 1\n%checkpoint one\n")
    succeeds(python, "# a comment\r\n%checkpoint two  # before\r\nx = 2")
    assert not python.run("x = 3; 1 / 0\n%checkpoint never").ok
    assert succeeds(python, "%undo\nx").value == 1
    assert python.run("%undo one\n\n1 / 0").error.line == 3
    assert succeeds(python, "%undo\n%%sql\nSELECT 5 AS a").value == [{"a": 5}]
    assert succeeds(python, "'''\n%undo\n'''").value == "\n%undo\n"
    assert "use one of two, one" in python.run("%undo never\nx = 9").message
    assert "top of a cell" in python.run("y = 1\n%undo\ny = 2").message
    assert python.get("x") == 1
    assert len(python.to_notebook().cells) == 9


def test_atomic_cells_until_it_is_turned_off(python):
    assert "no checkpoint" in python.run("%undo").message
    assert "on or off" in python.run("%atomic yes").message
    succeeds(python, "%atomic on\nx = 1")
    assert python.run("x = 2; import os; os._exit(1)").rolled_back
    assert "%atomic off" in python.run("%%js\n1").message
    assert python.get("x") == 1
    assert not python.run("%atomic off\nx = 3; 1 / 0").rolled_back
    assert python.get("x") == 3


def test_a_crash_names_the_way_back(python):
    result = python.run("%checkpoint safe\nimport os; os._exit(1)")
    assert result.message.endswith("%undo safe goes back to checkpoint safe")


def test_a_notebook_saved_on_our_kernel_runs_and_sweeps_with_them(tmp_path):
    cells = [
        "x = 1\n%checkpoint",
        cell("n = 0", "parameters"),
        "print(n); x = 2",
        "%rewind on\n%undo @1\nprint(x)",
    ]
    notebook(tmp_path / "n.ipynb", *cells, kernel="kpool-data-python")
    code, reports = run_json("n.ipynb", "--matrix", "n=7,8", "-o", "out", cwd=tmp_path)
    assert (code, set(statuses(reports).values())) == (0, {"passed"})
    assert printed(tmp_path / "out" / "n.n=8.ipynb").splitlines()[1::3] == ["8", "1"]


def test_a_notebooks_run_undoes_cells_as_jupyter_does_or_fails(tmp_path):
    cells = {
        "same": ["x = 1\n%checkpoint", "x = 2", "%checkpoint\nx = 3", "x = 4", "%undo 2", "%undo"],
        "further": ["x = 1", "%checkpoint\nx = 2", "x = 3", "%undo"],
        "numbered": ["x = 1\n%checkpoint", "x = 2", "x = 3", "%undo 1"],
        "none": ["x = 1", "x = 2", "%undo"],
    }
    for name, code in cells.items():
        notebook(tmp_path / f"{name}.ipynb", *code, "assert x == 1")
    _, reports = run_json(".", cwd=tmp_path)
    assert statuses(reports) == {**dict.fromkeys(cells, "failed"), "same": "passed"}
    assert all("write %undo NAME" in str(reports[name]) for name in cells if name != "same")


def test_a_package_registers_a_magic_and_the_users_own_comes_first(python, tmp_path, monkeypatch):
    (info := tmp_path / "echoing-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: echoing\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kernel_pool.magics]\necho2 = echoing:Echo\n")
    (tmp_path / "echoing.py").write_text(
        "from kernel_pool.hooks import Answer\n"
        "class Echo:\n"
        "    def before_cell(self, cell): return Answer(f'{cell.magic}: {cell.code.split()[-1]}')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert python.run("%%echo2\nhi").text == "echo2: hi"
    assert python.run("'%%echo2'").value == "%%echo2"
    python.run("get_ipython().register_magic_function(lambda line, cell: 'mine', 'cell', 'echo2')")
    assert python.run("%%echo2\nhi").value == "mine"
