"""`%undo`, `%rewind` and checkpoints, as Jupyter's clients use them."""

import functools
import json

import pytest

from front_ends import Front, request
from kernel_pool.project import settings
from kernel_pool.session.control import Control
from kernel_pool.state.undo import UndoHistory

pytestmark = [pytest.mark.xdist_group("kernelspecs"), pytest.mark.usefixtures("kernelspecs")]

MAGICS = {"%atomic", "%checkpoint", "%checkpoints", "%fix", "%rewind", "%undo"}


class Notebook(Front):
    def cell(self, cell_id, code, **more):
        """Run a cell as JupyterLab does."""
        metadata = {"cellId": cell_id, **more}
        content = {"code": code, "silent": False}
        message = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(message)
        return self.collect(message["msg_id"])


@pytest.fixture
def python(project):
    with Notebook("kpool-python", project) as front:
        yield front


def test_cells_that_were_queued_are_undone_one_by_one(python):
    queued = [python.client.execute(f"x = {number}") for number in range(12)]
    queued += [python.client.execute(code) for code in ("%undo", "%undo 9\nx")]
    *_, one, more = map(python.collect, queued)
    assert (one.stream(), more.text) == ("Undid [12] x = 11\n", "1")
    assert more.stream().startswith("Undid 9 cells:\n  [3] x = 2\n  [4] x = 3\n")


def test_a_widget_and_a_silent_request_change_the_state_before_the_next_cell(python):
    ran = python.run(
        "import ipywidgets; s = ipywidgets.IntSlider(3); seen = []; s.observe(lambda c: seen.append(c.new), 'value')"
    )
    comm = next(c["comm_id"] for c in ran.of("comm_open") if "IntSliderModel" in str(c))

    def move(value):
        data = {"method": "update", "state": {"value": value}}
        python.collect(python.send("comm_msg", {"comm_id": comm, "data": data}), None)

    for change in (lambda: move(5), lambda: python.run("seen.append(6)", silent=True)):
        python.ask("complete", code="se", cursor_pos=2)  # time in which the state is copied
        change()
        python.run("seen = None")
        assert python.run("%undo").stream().endswith("] seen = None\n")
    assert python.run("seen").text == "[5, 6]"
    move(7)
    assert "went back too, made by: a widget." in python.run("%undo").stream()


def test_rewinding_runs_a_cell_on_the_state_before_its_last_run(python):
    python.cell("a", "%rewind on\nx = 0")
    assert [python.cell("b", "x += 1; x").text for _ in range(3)] == ["1"] * 3
    python.cell("c", "y = x * 10")
    python.cell("d", "z = y + 1")
    again = python.cell("b", "x += 2; 'y' in dir()")
    assert (again.text, again.reply["execution_count"]) == ("False", 2)
    assert again.stream().endswith("out of date:\n  [3] y = x * 10\n  [4] z = y + 1\n")
    assert python.cell("c", "y = x * 10; y").text == "20"
    assert python.cell("c", "y = 5").stream().endswith("out of date:\n  [4] z = y + 1\n")
    assert "out of date" not in python.cell("c", "y = 5", deletedCells=["d"]).stream()
    assert python.cell("b", "%rewind off\nx += 1; x").text == "3"


@pytest.mark.parametrize("between", ["x", "%checkpoints"])
def test_a_cell_that_was_deleted_earlier_is_not_out_of_date(python, between):
    python.cell("a", "%rewind on\nx = 0")
    python.cell("gone", "scratch = 1")
    python.cell("b", between, deletedCells=["gone", ["no id"]])
    assert "scratch" not in python.cell("a", "x = 1").stream()


def test_a_rewind_that_is_interrupted_is_no_run_of_the_cell(python, monkeypatch):
    python.cell("a", "%rewind on\nx = 0")
    python.cell("b", "x += 1")
    present = UndoHistory.present

    async def interrupted(history, *args, **options):
        history._state.interrupt()
        return await present(history, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(UndoHistory, "present", interrupted)
        assert "before it began" in python.cell("b", "x += 1").reply["evalue"]
    assert python.cell("b", "x += 1; x").text == "1"


def test_a_rewound_cell_that_needs_a_newer_one_says_how_to_put_them_in_order(python):
    python.cell("a", "x = 1\n%rewind on")
    assert not python.cell("c", "x + y").stream("stderr")
    python.cell("b", "y = 2")
    assert "run [1] x = 1 ... again, then that cell" in python.cell("c", "x + y").stream("stderr")
    python.cell("a", "x = 1")
    python.cell("b", "y = 2")
    assert python.cell("c", "x + y").text == "3"


def test_undo_takes_back_a_rewind_and_a_checkpoint_ends_the_runs_after_it(python):
    python.cell("a", "%rewind on")
    python.cell("b", "x = 1\n%checkpoint one")
    python.cell("c", "x += 10")
    python.cell("d", "x += 100")
    python.cell("b", "x = 2")
    assert python.cell("e", "%undo\nx").text == "111"
    python.cell("f", "%undo one")
    assert python.cell("d", "x += 100; x").text == "101"
    python.cell("d", "%checkpoint two\nx += 200")
    assert python.cell("g", "%undo two\nx").text == "1"


def test_rewinding_reaches_further_than_undo_and_refuses_a_state_that_is_gone(python):
    python.cell("early", "n = 0")
    python.cell("-", "%checkpoints --keep 1")
    python.cell("a", "x = 0")
    python.cell("-", "%rewind on")
    for name in "bcde":
        python.cell(name, "x += 1")
    assert python.cell("b", "x").text == "0"
    refused = python.cell("early", "n += 1").reply
    assert "was not run, as the state before its last run is gone" in refused["evalue"]
    assert python.cell("f", "n").text == "0"


def test_after_a_rewind_is_undone_the_later_cells_can_still_be_rewound(python):
    python.cell("-", "%checkpoints --keep 2\n%rewind on")
    python.cell("a", "x = 0")
    for name in "bcde":
        python.cell(name, "x += 1")
    python.cell("a", "x = 100")
    python.cell("f", "x += 1")
    assert python.cell("-", "%undo 2\nx").text == "4"
    assert python.cell("c", "x").text == "1"


def test_a_state_that_is_gone_is_reached_from_an_earlier_cell(python):
    python.cell("a", "%rewind on")
    python.cell("b", "x = 0")
    python.cell("c", "%%js\n1")  # from here on, the session cannot be copied
    python.cell("d", "x += 1")
    assert "Run [3] %%js / 1 again and go on" in python.cell("d", "x += 1").reply["evalue"]
    python.cell("c", "1")
    assert python.cell("d", "x += 1; x").text == "1"


def test_a_cell_that_crashed_is_rewound_and_a_restart_turns_that_off(python):
    python.cell("a", "%rewind on\nx = 1")
    died = python.cell("b", "import os; os._exit(1)").reply
    assert died["evalue"].endswith("%undo goes back to before this cell")
    assert python.cell("b", "x\n%checkpoint").text == "1"
    python.manager.restart_kernel()
    assert python.cell("b", "x").reply["ename"] == "NameError"
    assert python.cell("c", "%rewind").stream() == "Rewinding is off.\n"


def test_without_cell_ids_it_explains_and_the_notebook_goes_on(python):
    ran = python.run("%rewind on\n1")
    assert ran.text == "1" and "this client sends none" in ran.stream()
    assert "sends none" in python.cell(["no", "text"], "%rewind on").stream()


@pytest.mark.parametrize("kernel", ["python", "ipykernel", "bash"])
def test_our_magics_complete_and_have_help(project, kernel):
    with Front(f"kpool-{kernel}", project) as front:
        found = front.ask("complete", code="1\n%", cursor_pos=3)
        assert {*found["matches"]} >= MAGICS - {"%fix"} and found["cursor_start"] == 2
        assert "%rewind" in front.ask("complete", code="%rew", cursor_pos=4)["matches"]
        ran = front.run("%undo?")
        assert "before the last three" in ran.stream() + str(ran.reply["payload"])
        assert "repair" in front.run("?%fix").stream()
        assert ("%fix" in found["matches"]) == (kernel != "ipykernel")


def test_our_magics_are_listed_and_take_no_name_from_python(python):
    listed = python.run("%lsmagic").of("execute_result")[0]["data"]["text/plain"].split()
    assert {*listed} >= {*MAGICS, "%%sql", "%%js", "%%ts", "%%ask"}
    help_page = python.ask("inspect", code="%%sql", cursor_pos=5, detail_level=0)
    assert "DuckDB" in help_page["data"]["text/plain"]
    python.run("checkpoint: str = 'base'")
    assert python.run("checkpoint").text == "'base'"
    assert python.run("undo").reply["ename"] == "NameError"


@pytest.mark.parametrize("now", [False, True])
def test_a_restart_keeps_checkpoints_and_a_shutdown_ends_them(project, now):
    with Front("kpool-python", project) as front:
        code = f"import atexit, os; _ = atexit.register(os.mkdir, 'bye-{now}'); x = 1"
        front.run("y = 5\n%checkpoint kept")
        front.run(code)
        front.manager.restart_kernel(now=now)
        front.client.wait_for_ready()
        front.begin("print(flush=True); import time; time.sleep(100)")
        front.manager.restart_kernel(now=now)
        front.manager.restart_kernel(now=now)
        front.client.wait_for_ready()
        fresh = front.run("y")
        assert (fresh.reply["ename"], fresh.reply["execution_count"]) == ("NameError", 1)
        assert (project / f"bye-{now}").exists() and not fresh.stream("stderr")
        assert "has run 1" in front.run("%undo 2").reply["evalue"]
        assert front.run("%undo kept\ny").text == "5"
        link = Control(front.manager.provisioner._kernel._opened.session).kernel.link
        front.manager.shutdown_kernel = functools.partial(front.manager.shutdown_kernel, now=now)
    assert link.closed.is_set()


def test_a_restart_obeys_new_settings_and_names_the_checkpoints_that_this_costs(
    project, tmp_path, monkeypatch, canary
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (file := settings.user_file()).parent.mkdir()
    with Front("kpool-python", project) as front:
        front.run("x = 1\n%checkpoint kept")
        file.write_text("read = [oops")
        front.manager.restart_kernel()
        assert "cannot read" in front.run("1").reply["evalue"]
        file.write_text("")
        assert front.run("%undo kept\nx").text == "1"
        file.write_text(f"read = [{json.dumps(str(canary))}]")
        front.manager.restart_kernel()
        ran = front.run(f"open({str(canary)!r}).read()")
        assert ran.text == "'tweet'" and "these checkpoints are gone: kept" in ran.stream("stderr")


def test_the_gateways_kernels_undo_and_rewind(server):
    def cell(cell_id, code):
        message = request("execute_request", {"code": code}) | {"metadata": {"cellId": cell_id}}
        socket.raw.send(json.dumps(message))
        return socket.collect(message["header"]["msg_id"])

    with server.socket(kernel := server.kernel()) as socket:
        cell("a", "x = 1\n%checkpoint kept")
        cell("b", "x = 2")
        cell("c", "secret = 'hunter2'; import os; os._exit(1)")
        back = cell("d", "%undo\nx")
        assert back.text == "2" and "Undid [3] secret = '*******'" in back.stream()
        cell("e", "%rewind on")
        assert [cell("f", "x += 1; x").text for _ in range(2)] == ["3", "3"]
        server.call("POST", f"/api/kernels/{kernel}/restart")
        assert cell("g", "%undo kept\nx").text == "1"
    server.call("DELETE", f"/api/kernels/{kernel}")


def test_a_session_has_undo_while_a_kernel_is_attached_to_it(server):
    server.execute("x = 1", session="attached")
    [live] = [
        each["id"] for each in server.call("GET", "/api/sessions") if each["name"] == "attached"
    ]
    with server.socket(kernel := server.kernel(f"session-{live}")) as socket:
        socket.run("x = 2")
        assert socket.run("%undo\nx").text == "1"
    server.call("DELETE", f"/api/kernels/{kernel}")
    assert "no checkpoint" in server.execute("%undo", session="attached")["message"]
    server.call("DELETE", "/api/sessions/attached")
