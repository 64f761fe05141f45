"""`kp.connect`."""

import asyncio
import concurrent.futures
import datetime
import gc
import inspect
import math
import threading

import numpy
import pandas
import pytest

import kernel_pool as kp
from front_ends import TOKEN, flaky_line, gateway
from kernel_pool.remote.blocking import RemotePool, RemoteSession
from support import PATIENCE, cell, notebook, saved, succeeds, wait_for, web_server

pytestmark = pytest.mark.xdist_group("gateway")


@pytest.fixture
def remote(server):
    with kp.connect(server.url, TOKEN) as pool:
        yield pool
    assert server.call("GET", "/api/sessions") == []


def test_both_forms_have_the_members_of_a_local_pool(remote, pool, python):
    def members(thing):
        return {name: shape(getattr(thing, name)) for name in dir(thing) if name[0] != "_"}

    def shape(member):
        listed = inspect.signature(member).parameters.values() if inspect.ismethod(member) else ()
        return inspect.iscoroutinefunction(member), [(p.name, p.kind, p.default) for p in listed]

    session = remote.session()
    assert (type(remote), type(session)) == (RemotePool, RemoteSession)
    assert (members(remote), members(session)) == (members(pool), members(python))
    assert members(remote._pool) == members(pool._pool)
    assert members(session._session) == members(python._session)


def test_the_asynchronous_form(server):
    async def main():
        async def note(output):
            seen.append(output["text"])
            with pytest.raises(kp.InvalidRequest, match="its own session"):
                await session.get("x")

        async def score(result):
            return -result.value

        async with kp.connect(server.url, TOKEN) as pool:
            session, seen = await pool.session(), []
            await session.run("x = []; print('a', end='')", on_output=note)
            await asyncio.gather(*(session.run(f"x.append({n})") for n in range(20)))
            assert (seen, await session.get("x")) == (["a"], [*range(20)])
            async with pool.session("bash") as shell:
                assert (await shell.run("echo 1")).stdout == "1\n"
            async with await session.fork() as branch:
                saved = await branch.checkpoint()
                await branch.set("x", 0)
                await branch.rollback(saved)
                assert (await branch.run("len(x)")).value == 20 and branch.parent is session
            race = await session.race({"a": "1", "b": "2"}, select="best", score=score)
            assert race.winner == "a" and branch.closed and not session.closed
        with pytest.raises(kp.Closed):
            await session.run("1")

    asyncio.run(main())
    assert server.call("GET", "/api/sessions") == []


def test_cancelling_a_call_stops_its_cell_while_others_run(server):
    async def main():
        async with kp.connect(server.url, TOKEN) as pool:
            one, other = await asyncio.gather(pool.session(), pool.session())
            began, code = asyncio.Event(), "x = 1; print(flush=True); import time; time.sleep(1000)"
            cell = asyncio.create_task(one.run(code, on_output=lambda _: began.set()))
            await began.wait()
            assert (await other.run("2")).value == 2
            cell.cancel()
            async with asyncio.timeout(PATIENCE):
                assert await one.get("x") == 1 and cell.cancelled()

    asyncio.run(main())


def test_a_pool_s_thread_ends_with_it(server):
    before = {*threading.enumerate()}
    with kp.connect(server.url, TOKEN) as pool:
        pool.wait_ready()
    kp.connect(server.url, TOKEN).wait_ready()
    wait_for(lambda: gc.collect() >= 0 and {*threading.enumerate()} <= before)


@pytest.mark.quick
def test_cells_state_and_branches(remote, tmp_path):
    remote.wait_ready()
    session, outputs = remote.session(), []
    assert (
        succeeds(session, "x = input(); print(x); 1", stdin="a", on_output=outputs.append).value
        == 1
    )
    assert [each["output_type"] for each in outputs] == ["stream", "execute_result"]
    assert session.run("x = 0; 1 / 0", atomic=True).rolled_back
    checkpoint = session.checkpoint()
    branch = session.fork(read_only=True)
    assert (branch.parent, session.children, branch.read_only) == (session, [branch], True)
    succeeds(branch, "x = 'b'")
    assert session.merge(branch, "x") == kp.Merge(["x"], ["x"])
    assert session.get("x") == "b"
    session.rollback(checkpoint)
    assert session.get("x") == "a"
    checkpoint.release()
    with pytest.raises(kp.InvalidRequest, match="no checkpoint"):
        session.rollback(checkpoint)
    assert session.run("import time; time.sleep(9)", timeout=0.1).status == "timeout"
    assert (
        len(session.to_notebook(tmp_path / "n.ipynb").cells)
        == len(saved(tmp_path / "n.ipynb").cells)
        == 3
    )
    assert [each.parent for each in remote.stats().live] == [None, session.id]
    session.restart()
    assert not session.run("x").ok
    with pytest.raises(kp.InvalidRequest, match="ask for 100 at most"):
        session.run("1", timeout=math.inf)
    branch.close()
    with pytest.raises(kp.Closed):
        branch.run("1")
    assert branch.closed


def test_values_and_files(remote, tmp_path):
    session = remote.session()
    plain = {"when": datetime.date(2026, 1, 2), 3: (b"\xff", math.inf, 2**70)}
    session.set("half", "\ud83d")
    assert session.get("half") == "\ud83d"
    table = pandas.DataFrame({"a": [1, 2], "b": ["x", None]})
    session.set("plain", plain)
    succeeds(session, "def f(table, *, by): return table, by * 2")
    assert session.get("plain") == plain
    back, doubled = session.call("f", table, by=numpy.arange(2))
    assert back.equals(table) and doubled.tolist() == [0, 2]
    assert session.call("dict", name=1, self=2) == {"name": 1, "self": 2}
    with pytest.raises(kp.CallFailed) as failed:
        session.call("f")
    assert failed.value.result.error.name == "TypeError"
    for name in ("absent", "..", "a/b", ""):
        with pytest.raises(kp.InvalidRequest):
            session.get(name)
    (tmp_path / "a #?%.txt").write_text("hello")
    assert session.download(session.upload(tmp_path / "a #?%.txt")) == b"hello"
    assert session.download(session.upload(b"", "d/e"), tmp_path).read_bytes() == b""
    with pytest.raises(kp.InvalidRequest, match="cannot download absent: No such file"):
        session.download("absent", tmp_path)


def test_a_race_calls_functions_of_the_client(remote):
    session, paths = remote.session(), {"a": "x = 1; x", "b": "x = 2; x", "c": "1 / 0"}
    race = session.race(paths, select="all", score=lambda r: -r.value, merge=sorted, adopt=True)
    assert (race.winner, race.scores, race.value) == ("a", {"a": -1, "b": -2}, ["a", "b"])
    assert (session.get("x"), race.results["c"].status) == (1, "error")
    assert session.race(paths, select="best", score="x").value == 2
    with pytest.raises(KeyError):
        session.race(paths, select="best", score=lambda result: {}["mine"])
    assert session.get("x") == 1


def test_a_policy_has_only_the_grants_that_it_names(remote):
    code = "echo ${GIVEN:-closed}"
    assert remote.session("bash").run(code).stdout == "s3cret\n"
    same = remote.session("bash", policy=remote.policy.model_copy(update={"timeout": 50}))
    assert (same.run(code).stdout, same.policy.timeout) == ("s3cret\n", 50)
    assert remote.session("bash", policy=kp.Policy()).run(code).stdout == "closed\n"
    with pytest.raises(kp.InvalidRequest, match="loosen"):
        remote.session(policy=kp.Policy(network=True))


def test_a_named_session_outlives_its_client(server, remote):
    with kp.connect(f"{server.url}/?token={TOKEN}") as other:
        succeeds(other.session(name="lasting"), "x = 1")
    with pytest.raises(kp.Closed):
        other.session()
    with remote.session(name="lasting") as session:
        assert (session.get("x"), session) == (1, remote.session(name="lasting"))


def test_a_cut_line_loses_and_repeats_nothing(server):
    seen = []

    def note(output):
        seen.append(output["data"]["text/plain"])
        line.cut()

    with flaky_line(server.url) as line, kp.connect(line.url, TOKEN) as pool:
        succeeds(
            pool.session(),
            "import time\nfor n in range(8): display(n); time.sleep(0.03)",
            on_output=note,
        )
    assert seen == [*map(str, range(8))]


def test_a_cell_stops_if_on_output_raises_or_another_thread_interrupts(remote):
    session, endless = remote.session(), "print('go', flush=True); import time; time.sleep(100)"
    with pytest.raises(ZeroDivisionError):
        session.run(endless, on_output=lambda _: 1 / 0)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        result = session.run(
            endless, on_output=lambda o: "text" in o and threads.submit(session.interrupt)
        )
    assert result.status == "interrupted"


def test_a_wrong_address_or_token_is_named(server):
    with pytest.raises(kp.InvalidRequest, match="token is missing or wrong"):
        kp.connect(server.url, "wrong")
    for token in (None, " "):
        with pytest.raises(kp.InvalidRequest, match="needs its token"):
            kp.connect(server.url, token)
    with pytest.raises(kp.InvalidRequest, match="address"):
        kp.connect("ftp://127.0.0.1", TOKEN)
    with (
        web_server({"/api": b"<html>"}) as other,
        pytest.raises(kp.Unreachable, match="as a gateway"),
    ):
        kp.connect(other.url, TOKEN)
    with flaky_line(server.url) as line, kp.connect(line.url, TOKEN) as pool:
        line.shutdown()
        line.socket.close()
        line.cut()
        with pytest.raises(kp.Unreachable, match="start `kpool serve`"):
            pool.stats()


def test_a_notebook_resumes_as_in_a_local_pool(remote, tmp_path):
    session, top = remote.session(), cell("n = 1", "parameters")
    first = session.run_notebook(notebook(tmp_path / "a.ipynb", top, "n"), parameters={"n": 2})
    assert first.notebook.cells[2].outputs[0].data["text/plain"] == "2"
    edited = notebook(tmp_path / "a.ipynb", top, "m = n * 2; 1 / 0", "3")
    run = session.run_notebook(edited, parameters={"n": 2}, until=2)
    assert (run.ok, run.kept, run.ran, session.get("m")) == (False, 2, 1, 4)
    assert isinstance(run, kp.Run) and "ZeroDivisionError" in run.message
    with pytest.raises(kp.InvalidRequest, match="no cell 'end'"):
        session.run_notebook(saved(edited), until="end")
    assert session.run_notebook(notebook(tmp_path / "b.ipynb", "open('made', 'w').close()")).ok
    assert session.run_notebook(notebook(tmp_path / "c.ipynb", "open('made')")).ok


def test_undo(remote, tmp_path):
    with pytest.raises(kp.InvalidRequest, match="a server's --undo"):
        remote.session().undo()
    with gateway(tmp_path, "--undo", 2) as server, kp.connect(server.url, TOKEN) as pool:
        session = pool.session()
        for code in ("x = 1", "x = 2"):
            succeeds(session, code)
        assert session.undo().cells == ["x = 2"] and session.get("x") == 1
