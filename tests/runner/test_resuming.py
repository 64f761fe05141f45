"""`Session.run_notebook`: what is kept, what runs again, and that the result is a clean run's."""

import asyncio
import os
import sqlite3
import sysconfig
import venv

import nbformat
import pytest

import kernel_pool as kp
from kernel_pool.runner.resuming import MAX_STATES
from resume_model import Model
from support import (
    ALL_SANDBOXES,
    PATIENCE,
    cell,
    descendants,
    notebook,
    running,
    succeeds,
    wait_for,
    web_server,
)

DRAW = "import os; drawn = os.urandom(8).hex(); print(drawn)"
in_bubblewrap = pytest.mark.parametrize("sandbox", ["bubblewrap"])


class Project:
    def __init__(self, session, folder, **kind):
        self.session, self.folder, self.kind = session, folder, kind

    def run(self, *cells, ok=True, **options):
        path = notebook(self.folder / "a.ipynb", *cells, **self.kind)
        run = self.session.run_notebook(path, **options)
        assert run.ok is ok, run
        nbformat.validate(run.notebook)
        return run


@pytest.fixture
def project(pool, no_sessions_left, tmp_path):
    policy = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE, workdir=tmp_path)
    return Project(pool.session(policy=policy), tmp_path)


def shown(run):
    def text(output):
        return output.get("text") or output.get("data", {}).get("text/plain") or output.evalue

    cells = (each for each in run.notebook.cells if each.cell_type == "code")
    return ["".join(map(text, each.outputs)).strip() for each in cells]


def test_only_the_cells_from_the_edit_on_run(open_session, sandbox, tmp_path):
    project = Project(open_session(workdir=tmp_path), tmp_path)
    top = [DRAW, "items = [1]; alias = items"]
    first = project.run(*top, "alias.append(2); items")
    assert (first.kept, first.ran, first.reason) == (0, 3, "this is its first run")
    second = project.run(*top, "alias.append(3); items", "len(items)")
    assert shown(second)[2:] == ["[1, 3]", "2"] and project.session.get("items") == [1, 3]
    assert [each.execution_count for each in second.notebook.cells] == [1, 2, 3, 4]
    if sandbox == "gvisor":
        assert second.kept == 0 and "cannot watch which files" in second.reason
        return
    assert (second.kept, second.ran, second.reason) == (2, 2, "cell 3 is new or was edited")
    assert shown(second)[0] == shown(first)[0] and second.seconds_saved > 0
    third = project.run(*top, "alias.append(3); items", "len(items)")
    assert (third.kept, third.ran, third.reason) == (4, 0, "nothing has changed")
    assert shown(third) == shown(second)


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_a_file_in_shared_memory_is_never_taken_for_unchanged(open_session, sandbox, tmp_path):
    project, path = (
        Project(open_session(workdir=tmp_path), tmp_path),
        f"/dev/shm/{os.urandom(8).hex()}",
    )
    top = [
        "import multiprocessing, os; lock = multiprocessing.Lock()",
        f"open({path!r}, 'w').close()",
    ]
    last = f"print({{}}, os.path.getsize({path!r})); os.remove({path!r})"
    project.run(*top, last.format(1))
    again = project.run(*top, last.format(2))
    assert shown(again)[2] == "2 0"
    assert again.kept == (2 if sandbox == "bubblewrap" else 1), again.reason


def test_a_watched_notebook_finds_what_a_plain_cell_does(project):
    code = """
import importlib.metadata, importlib.util, os, email.mime.text
found = [len(importlib.metadata.entry_points(group="console_scripts"))]
for n in range(20):  # faster than a folder's time changes
    found.append(importlib.util.find_spec(f"m{n}") is None)
    open(f"m{n}.py", "w").close()
    importlib.invalidate_caches()
    found.append(importlib.util.find_spec(f"m{n}") is None)
    os.remove(f"m{n}.py")
found"""
    plain = succeeds(project.session, code).value
    project.run(code)
    assert project.session.get("found") == plain == [plain[0], *[True, False] * 20] and plain[0]


def test_a_new_module_is_seen_behind_a_link_that_a_cell_has_changed(project):
    for name in ("one", "two"):
        (project.folder / name).mkdir()
    cells = (
        "import os, sys; from importlib.util import find_spec; sys.path.append('/tmp/lib')",
        "os.symlink(os.path.abspath('one'), '/tmp/lib'); find_spec('other')",
        "os.remove('/tmp/lib'); os.symlink(os.path.abspath('two'), '/tmp/lib')",
        "bool(find_spec('helper'))",
    )
    assert shown(project.run(*cells))[-1] == "False"
    (project.folder / "two/helper.py").touch()
    assert shown(run := project.run(*cells))[-1] == "True" and run.kept == 3


@in_bubblewrap
@pytest.mark.parametrize("seed", range(3))
def test_random_edits_give_the_results_of_clean_runs(open_session, tmp_path, seed):
    model = Model(open_session, tmp_path, seed)
    for _ in range(25):
        model.step()
    assert model.kept > 20 and model.ran > 20


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("print(open('data.txt').read())", "data.txt"),
        ("!cat data.txt", "data.txt"),
        ("import helper; print(helper.VALUE)", "helper.py"),
        ("import sys\n!{sys.executable} -Bc 'import helper; print(helper.VALUE)'", "helper.py"),
    ],
)
def test_a_change_of_what_a_cell_read_runs_it_again(project, code, name):
    for value, kept in ((1, 0), (2, 1), (2, 3)):
        (project.folder / "data.txt").write_text(f"{value}")
        (project.folder / "helper.py").write_text(f"VALUE = {value}")
        run = project.run("x = 0", code, "x")
        assert (run.kept, shown(run)[1]) == (kept, f"{value}")
        assert kept != 1 or run.reason == f"{name} has changed since cell 2 used it"


def test_a_folder_that_is_only_named_like_one_of_packages_is_the_user_s(project):
    (folder := project.folder / "my-packages/data").mkdir(parents=True)
    code = "import os; os.listdir('my-packages/data')"
    project.run(code, "1")
    (folder / "new").touch()
    assert shown(project.run(code, "1"))[0] == "['new']"


def test_a_time_that_a_later_cell_reads_from_a_status_counts(project):
    (path := project.folder / "data.txt").touch()
    for time in (1000, 2000):
        os.utime(path, (time, time))
        run = project.run("import os; info = os.stat('data.txt')", "info.st_mtime")
        assert shown(run)[1] == f"{time}.0"


def test_a_large_file_is_known_by_its_status(project):
    with (project.folder / "large").open("wb", 0) as file:
        file.truncate(20 << 20)
        cells = "open('large', 'rb').read(1)", "1"
        assert project.run(*cells).kept == 0 and project.run(*cells).kept == 2
        file.write(b"x")
    assert shown(project.run(*cells))[0] == "b'x'"


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("open('log', 'a').write('x')", "it adds to log"),
        ("!echo x >> log", "it adds to log"),
        (
            "n = open('log').read(); open('log', 'w').write(n + 'x')",
            "it looked at log before it changed",
        ),
    ],
)
def test_a_cell_that_adds_to_a_file_is_never_kept(project, code, why):
    (project.folder / "log").touch()
    for count in (1, 2, 3):
        run = project.run("x = 1", code, "x")
        assert (project.folder / "log").read_text().count("x") == count
    assert run.kept == 1 and run.reason.startswith("cell 2 cannot be kept") and why in run.reason


def test_a_database_is_kept_while_it_is_only_read(project):
    with sqlite3.connect(project.folder / "a.db") as made:
        made.execute("create table t(x)")
    made.close()
    top = "import sqlite3; db = sqlite3.connect('a.db')", "db.execute('select * from t').fetchall()"
    project.run(*top, "1")
    adding = "db.execute('insert into t values (1)'); db.commit()"
    assert project.run(*top, adding).kept == 2
    run = project.run(*top, adding)
    assert (run.kept, shown(run)[1]) == (0, "[(1,)]")


def test_a_file_that_a_cell_wrote_is_written_again_if_it_has_changed(project):
    out, cells = (
        project.folder / "out",
        ("x = 1", "print(x, file=open('out', 'w'))", "!cp out copy"),
    )
    assert [project.run(*cells).kept for _ in range(3)] == [0, 2, 3]  # cp looks first
    out.unlink()
    assert project.run(*cells).kept == 1 and out.read_text() == "1\n"
    project.run(*cells, "print(2, file=open('out', 'w'))")
    assert project.run(*cells).kept == 1 and out.read_text() == "1\n"


def test_a_file_that_is_open_to_write_is_opened_again_once_it_is_replaced(project):
    top = "x = 1", "log = open('log', 'w')"
    project.run(*top, "1")
    (project.folder / "same").touch()
    (project.folder / "same").replace(project.folder / "log")
    run = project.run(*top, "log.write('result'); log.close()")
    assert (project.folder / "log").read_text() == "result" and run.kept == 1


def test_tags_decide_beside_what_was_observed(project):
    runs = [project.run(DRAW, cell(DRAW, "always-run"), "1") for _ in range(2)]
    assert (runs[1].kept, runs[1].reason) == (
        1,
        "cell 2 cannot be kept, as it is tagged always-run",
    )
    assert [a == b for a, b in zip(*map(shown, runs), strict=True)] == [True, False, True]


@in_bubblewrap
@pytest.mark.parametrize("by_proxy", [False, True])
def test_the_network_ends_what_is_kept_unless_a_cell_is_tagged(open_session, tmp_path, by_proxy):
    with web_server({"/a": b"tweet"}) as server:
        address = f"127.0.0.1:{server.server_port}"
        grant = {"allow_hosts": [address]} if by_proxy else {"network": True}
        project = Project(open_session(workdir=tmp_path, **grant), tmp_path)
        top, get = "import requests", f"requests.get('http://{address}/a').text"
        run = [project.run(top, get, "1") for _ in range(2)][1]
        assert run.kept == 1 and "it used the network; tag it keep" in run.reason
        assert [project.run(top, cell(get, "keep"), "1").kept for _ in range(2)] == [1, 3]


@in_bubblewrap
def test_a_cell_that_may_use_an_open_connection_is_not_kept(open_session, tmp_path):
    with web_server({}) as server:
        project = Project(open_session(workdir=tmp_path, network=True), tmp_path)
        connect = (
            f"import socket; s = socket.create_connection(('127.0.0.1', {server.server_port}))"
        )
        cells = (
            cell(connect, "keep"),
            r"s.sendall(b'GET / HTTP/1.0\n\n'); s.recv(9); s.close()",
            "1",
        )
        run = [project.run(*cells) for _ in range(2)][1]
    assert run.kept < 2 and "cell 2 cannot be kept, as it began with a connection" in run.reason


def test_the_sandbox_s_own_loopback_is_no_network(project):
    code = "import socket\nwith socket.create_server(('127.0.0.1', 0)) as s:\n"
    code += "    socket.create_connection(s.getsockname()).close()"
    assert [project.run(code, "1").kept for _ in range(2)] == [0, 2]


def test_no_state_is_kept_that_would_lack_a_child(project):
    cells = "x = 1", "import subprocess as s; p = s.Popen('cat', stdin=s.PIPE, stdout=s.PIPE)"
    project.run(*cells, "p.communicate(b'a')[0]")
    run = project.run(*cells, "p.communicate(b'b')[0]")
    assert (run.kept, shown(run)[2]) == (1, "b'b'") and "a copy would lose" in run.reason


@pytest.mark.parametrize("fault", ["1 / 0", "import os; os.abort()"])
def test_a_mended_cell_goes_on_from_before_its_failure(project, fault):
    failing = f"x.append(2); {fault}"
    run = project.run("x = [1]", failing, "x", ok=False)
    assert run.ran == 2 and run.message.startswith("cell 2")
    assert run.notebook.cells[2].metadata.kpool.status == "not_run"
    assert (
        project.run("x = [1]", failing, ok=False).reason == "cell 2 failed or was stopped last time"
    )
    run = project.run("x = [1]", "x.append(3)", "x")
    assert (run.kept, shown(run)[2]) == (1, "[1, 3]")


def test_a_failure_that_a_cell_only_prints_fails_the_run(project):
    project.run("import threading", "1")
    code = "t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join()"
    assert "ZeroDivisionError" in project.run("import threading", code, ok=False).message


def test_parameters_and_until(project):
    cells = DRAW, cell("n = 1", "parameters"), cell("n * 2", "double"), "n * 3"
    assert shown(project.run(*cells, parameters={"n": 2}))[3:] == ["4", "6"]
    run = project.run(*cells, parameters={"n": 5}, until="double")
    assert (run.kept, run.ran, shown(run)[3:]) == (2, 2, ["10", ""])
    assert run.reason == "the cell of parameters is new or was edited"
    assert project.run(*cells, parameters={"n": 5}, until=1).kept == 1
    assert project.session.run("n").error.name == "NameError"
    assert project.run(*cells, parameters={"n": 5}).kept == 4


def test_a_text_cell_changes_only_the_numbers(project):
    project.run("x = 1", "1 / 0", ok=False)
    run = project.run(nbformat.v4.new_markdown_cell("Title"), "x = 1", "1 / 0", ok=False)
    assert run.kept == 1 and run.message.startswith("cell 3, line 1")


def test_what_the_session_did_meanwhile_does_not_count(project):
    succeeds(project.session, "hidden = 1")
    cells = "x = [1]", "x, 'hidden' in dir()"
    assert shown(project.run(*cells))[1] == "([1], False)"
    succeeds(project.session, "x.append(2); hidden = 1")
    assert project.run(*cells).kept == 2
    assert succeeds(project.session, cells[1]).text == "([1], False)"
    project.session.restart()
    assert project.run(*cells).kept == 2


def test_uploads_stay_and_the_notebook_s_private_files_go(python, tmp_path):
    project = Project(python, tmp_path)
    cells = "open('log', 'a').write('x')", "print(open('data').read())", "print(open('log').read())"
    python.upload(b"one", "data")
    assert shown(project.run(*cells)) == ["1", "one", "x"]
    python.upload(b"two", "data")
    python.upload(b"old", "other/file")
    run = project.run(*cells)
    assert (run.kept, shown(run)) == (1, ["1", "two", "x"]) and "data has changed" in run.reason
    python.upload(b"new", "other/file")
    assert project.run(*cells).kept == 3 and python.download("other/file") == b"new"
    succeeds(python, "import shutil; shutil.rmtree('other')")
    run = project.run(cells[0], "import os; sorted(os.listdir())")
    assert (run.kept, shown(run)[1]) == (1, "['data', 'log']")
    python.upload(b"", "third")
    assert "third" in shown(project.run(cells[0], "import os; sorted(os.listdir())"))[1]
    assert shown(project.run("0", *cells)) == ["0", "1", "two", "x"]


def test_a_second_notebook_finds_what_the_first_one_wrote(python, tmp_path):
    assert python.run_notebook(notebook(tmp_path / "fit.ipynb", "open('model', 'w').close()")).ok
    for last in "12":
        assert python.run_notebook(notebook(tmp_path / "use.ipynb", "open('model')", last)).ok


def test_cells_start_in_the_notebook_s_folder(project):
    (folder := project.folder / "inner").mkdir()
    (folder / "data.csv").write_text("a\n7\n")
    path = notebook(folder / "a.ipynb", "open('data.csv').read()", "%%sql\nFROM 'data.csv'")
    run = project.session.run_notebook(path)
    assert run.ok and all("7" in each for each in shown(run))
    (folder / "data.csv").write_text("a\n8\n")
    assert all("8" in each for each in shown(project.session.run_notebook(path)))


def test_what_an_sql_cell_of_a_python_notebook_reads_counts(project):
    cells = "x = 1", "%%sql\nCREATE TABLE t AS FROM 'data.csv'", "%%sql\nFROM t"
    for value, kept in ((71, 0), (72, 1), (72, 3)):
        (project.folder / "data.csv").write_text(f"a\n{value}\n")
        run = project.run(*cells)
        assert run.kept == kept and f"{value}" in shown(run)[2]


@in_bubblewrap
@pytest.mark.parametrize(
    ("language", "cells"),
    [
        (
            "sql",
            ["CREATE TABLE t(a INT)", "INSERT INTO t FROM 'data.csv'", "SELECT sum(a) + {} FROM t"],
        ),
        ("bash", ["t=0; f() { echo $(($t + $1)); }", "t=$((t + $(tail -1 data.csv)))", "f {}"]),
        ("deno", ["let t = 0", "t += +Deno.readTextFileSync('data.csv').slice(2)", "t + {}"]),
    ],
)
def test_the_other_languages(open_session, tmp_path, language, cells):
    session = open_session(language, workdir=tmp_path)
    project = Project(session, tmp_path, kernel=language, language=language)
    for value, added, kept in ((700, 1, 0), (700, 2, 2), (800, 2, 1)):
        (tmp_path / "data.csv").write_text(f"a\n{value}\n")
        run = project.run(*cells[:2], cells[2].format(added))
        assert f"{value + added}" in shown(run)[2] and run.kept == kept * (language != "deno")
    assert language != "deno" or run.reason == "Deno cannot be copied, so it runs from the top"


@in_bubblewrap
def test_bash_s_seeded_numbers_are_a_clean_run_s(open_session, tmp_path):
    project = Project(open_session("bash"), tmp_path, kernel="bash", language="bash")
    runs = [project.run("x=1", "RANDOM=7", f"echo $RANDOM # {n}") for n in range(2)]
    assert shown(runs[0]) == shown(runs[1]) and runs[1].kept == 1 and "RANDOM" in runs[1].reason


def test_states_are_few_and_lie_after_the_slow_cells(project, monkeypatch):
    monkeypatch.setattr("kernel_pool.runner.resuming._WORTH_A_FORK", 0)
    cells = [f"x = {n}" for n in range(3 * MAX_STATES)]
    cells[40] = "import time; time.sleep(2)"
    project.run(*cells)
    assert project.session._session._state.main.kernel.supervisor.users <= MAX_STATES + 2
    assert project.run(*cells[:-1], "x").kept == len(cells) - 1
    assert project.run(*cells[:41], "x").kept == 41


def test_closing_ends_the_kept_states(tmp_path):
    with kp.Pool(kp.Policy(sandbox="bubblewrap"), warm=0) as pool:
        pool.session().run("1")
        before = descendants()
        with pool.session() as session:
            Project(session, tmp_path).run("x = 1", "x = 2")
            kernels = descendants() - before
        assert len(kernels) >= 3
        wait_for(lambda: not running(kernels))


@in_bubblewrap
def test_a_new_file_in_a_listed_folder_of_an_editable_package_counts(open_session, tmp_path):
    venv.create(environment := tmp_path / "environment")
    [site] = environment.glob("lib/*/site-packages")
    (data := tmp_path / "source/mine/data").mkdir(parents=True)
    (data.parent / "__init__.py").touch()
    (site / "ours.pth").write_text(f"{sysconfig.get_path('purelib')}\n{tmp_path / 'source'}")
    project = Project(open_session(python=str(environment)), tmp_path)
    cells = "import os, mine; os.listdir(mine.__path__[0] + '/data')", "1"
    assert [project.run(*cells).kept for _ in range(2)] == [0, 2]
    (data / "new").touch()
    assert shown(project.run(*cells))[0] == "['new']"


def test_a_cancelled_or_interrupted_run_can_be_resumed(tmp_path):
    waiting = "import time; open('began', 'w').close(); time.sleep(100)"

    async def main():
        policy = kp.Policy(sandbox="bubblewrap", workdir=tmp_path)
        async with kp.AsyncPool(policy, warm=0) as pool, pool.session() as session:
            for cancels in (True, False):
                path = notebook(tmp_path / "a.ipynb", "x = [1]", f"x.append(2); {waiting}")
                task = asyncio.create_task(session.run_notebook(path))
                await asyncio.to_thread(wait_for, (tmp_path / "began").exists)
                (tmp_path / "began").unlink()
                task.cancel() if cancels else await session.interrupt()
                await asyncio.wait([task])
                assert task.cancelled() if cancels else not task.result().ok
                run = await session.run_notebook(notebook(path, "x = [1]", "x"))
                assert (run.kept, shown(run)[1]) == (1, "[1]")

    asyncio.run(main())


def test_a_notebook_cannot_lift_its_session_s_limit(open_session, sandbox, tmp_path):
    path = notebook(tmp_path / "a.ipynb", "import time; time.sleep(100)", execution={"timeout": -1})
    assert "timeout" in open_session(timeout=2).run_notebook(path).message


def test_bad_calls_are_refused_and_the_session_stays(python, tmp_path):
    succeeds(python, "x = 1")
    good = notebook(tmp_path / "a.ipynb", cell("n = 1", "parameters"))
    (tmp_path / "half.ipynb").write_text('{"cells": [')
    needs = "# /// script\n# dependencies = ['six']\n# ///"
    for source, options, said in [
        (tmp_path / "none.ipynb", {}, "none.ipynb: it cannot be read"),
        (tmp_path / "half.ipynb", {}, "not valid JSON"),
        (7, {}, "a path or a notebook"),
        ({"cells": 1}, {}, "it is not a notebook"),
        (good, {"until": "end"}, r"a tag \(parameters\)"),
        (good, {"until": 1.5}, "number, id or tag"),
        (good, {"parameters": {"m": 1}}, "unknown parameter 'm'"),
        (notebook(tmp_path / "b.ipynb", "ls", kernel="bash"), {}, "open a bash one"),
        (notebook(tmp_path / "c.ipynb", needs), {}, r"add \['six'\]"),
    ]:
        with pytest.raises(kp.InvalidRequest, match=said):
            python.run_notebook(source, **options)
    assert python.get("x") == 1
    given = nbformat.read(good, 4)
    assert python.run_notebook(given).notebook.cells[0].execution_count == 1
    assert given.cells[0].execution_count is None


def test_a_branch_resumes_on_its_own_files_and_a_shared_one_is_refused(python, tmp_path):
    cells = "open('log', 'a').write('x')", "open('log').read()"
    branch = Project(python.fork(), tmp_path)
    assert [shown(branch.run(*cells, f"{n}"))[1] for n in range(2)] == ["'x'", "'x'"]
    assert not python.run(cells[1]).ok
    python.fork(files="shared")
    with pytest.raises(kp.CannotFork, match="a branch shares them"):
        Project(python, tmp_path).run(*cells)


@in_bubblewrap
def test_a_package_that_is_edited_or_installed_counts(open_session, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment)
    [site] = environment.glob("lib/*/site-packages")
    (site / "ours.pth").write_text(sysconfig.get_path("purelib"))
    (site / "package").mkdir()
    (site / "package/__init__.py").write_text("VALUE = 1")
    project = Project(open_session(python=str(environment)), tmp_path)
    found = "import importlib.util; bool(importlib.util.find_spec('later'))"
    cells = "x = 0", "import package; package.VALUE", found
    assert [project.run(*cells).kept for _ in range(2)] == [0, 3]
    (site / "package/__init__.py").write_text("VALUE = 22")
    run = project.run(*cells)
    assert (run.kept, shown(run)[1:]) == (1, ["22", "False"])
    (site / "later.py").touch()
    assert shown(project.run(*cells))[2] == "True"


def test_undo_begins_anew_after_a_notebook(tmp_path):
    with (
        kp.Pool(kp.Policy(sandbox="bubblewrap"), warm=0, undo=3) as pool,
        pool.session() as session,
    ):
        project = Project(session, tmp_path)
        succeeds(session, "x = 0")
        project.run("x = 1", "x += 1")
        with pytest.raises(kp.InvalidRequest):
            session.undo()
        succeeds(session, "x = 9")
        assert session.undo().cells == ["x = 9"] and session.get("x") == 2
        assert project.run("x = 1", "x += 2").kept == 1 and session.get("x") == 3


@in_bubblewrap
def test_kept_states_never_cost_a_cell_its_memory(open_session, tmp_path):
    project = Project(open_session(memory_mb=400), tmp_path)
    top = "import numpy; a = numpy.zeros(250 << 20, 'u1'); a += 1"
    project.run(top, "a += 1", "a += 1", "int(a[-1])")
    run = project.run(top, "a += 2", "a += 1", "int(a[-1])")
    assert (run.kept, shown(run)[3]) == (0, "4") and "dropped to make room" in run.reason


def test_outputs_past_their_limit_are_refused(project, monkeypatch):
    monkeypatch.setattr("kernel_pool.runner.resuming.MAX_SIZE", 1 << 20)
    with pytest.raises(kp.InvalidRequest, match="outputs are over 1 MB"):
        project.run("x = 1", "print('x' * (2 << 20))")
    assert project.run("x = 1", "x").kept == 1
