import asyncio
import concurrent.futures
import os
import signal
import threading

import psutil
import pytest

import kernel_pool as kp
from support import PATIENCE, descendants, kill, running, succeeds, wait_for


def leaves(processes):
    return [process for process in running(processes) if not process.children()]


@pytest.mark.quick
def test_the_example_of_the_manual():
    assert kp.execute("print(6 * 7)", language="python").stdout == "42\n"
    with kp.Pool(kp.Policy(timeout=30, memory_mb=512), preload=["json"], warm=2) as pool:
        pool.wait_ready()
        with pool.session("python") as session:
            result = session.run("x = 41; x + 1")
    assert (result.ok, result.status, result.text, result.value) == (True, "ok", "42", 42)


@pytest.mark.parametrize(
    ("name", "language"),
    [("Python", "python"), ("JS", "deno"), ("typescript", "deno"), ("sh", "bash"), ("SQL", "sql")],
)
def test_languages_have_other_names_in_any_case(pool, name, language):
    with pool.session(name) as session:
        assert session.language == language


@pytest.mark.quick
def test_warm_kernels_refill_and_are_never_reused():
    with kp.Pool(warm=2) as pool:
        for _ in range(4):
            wait_for(lambda: pool.stats().warm == 2)
            with pool.session() as session:
                code = "import os, json; seen = hasattr(json, 'x'), os.listdir(); json.x = 1\n"
                assert succeeds(session, f"{code}open('x', 'w'); seen").value == [False, []]
        pool.session("bash").close()
        wait_for(lambda: pool.stats().warm == 4)


@pytest.mark.parametrize("fate", ["killed", "frozen", "all killed"])
def test_a_warm_kernel_that_died_is_never_handed_out(fate, sandbox):
    before = descendants()
    with kp.Pool(kp.Policy(sandbox=sandbox), warm=2) as pool:
        pool.wait_ready()
        ours = descendants() - before
        if fate == "frozen":
            for kernel in leaves(ours):
                kernel.send_signal(signal.SIGSTOP)
        else:
            kill(ours if fate == "all killed" else leaves(ours))
        with pool.session() as session:
            result = session.run("1 + 1")
        assert (result.value, result.state_lost) == (2, False)
        wait_for(lambda: pool.stats().warm == 2)
    wait_for(lambda: not running(ours))


def test_callers_past_the_limit_are_served_in_order():
    async def main():
        async with kp.AsyncPool(max_sessions=1) as pool:
            served = []

            async def visit(number):
                async with pool.session():
                    served.append(number)
                    assert pool.stats().sessions == 1

            first = await pool.session()
            waiting = [asyncio.create_task(visit(number)) for number in range(5)]
            await asyncio.sleep(0)
            assert pool.stats().waiting == 5
            waiting.pop(2).cancel()
            await first.close()
            await asyncio.gather(*waiting, visit("newcomer"))
            return served

    assert asyncio.run(main()) == [0, 1, 3, 4, "newcomer"]


def test_the_queue_has_a_deadline_and_a_length(monkeypatch):
    with kp.Pool(max_sessions=1) as pool:
        with pool.session():
            with pytest.raises(kp.PoolBusy, match=r"none came free in 0\.05 s.*max_sessions"):
                pool.session(timeout=0.05)
            monkeypatch.setattr("kernel_pool.pool.registry.MAX_WAITING", 0)
            with pytest.raises(kp.PoolBusy, match="callers are waiting"):
                pool.session()
        pool.session(timeout=0).close()


def test_closing_the_pool_ends_waiters_cells_and_later_calls():
    pool = kp.Pool(max_sessions=1)
    session = pool.session()
    started = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        cell = threads.submit(
            session.run, "print(1)\nwhile 1: 0", on_output=lambda _: started.set()
        )
        waiter = threads.submit(pool.session)
        wait_for(lambda: started.is_set() and pool.stats().waiting)
        pool.close()
        assert [type(call.exception()) for call in (cell, waiter)] == [kp.Closed] * 2
    for call in (pool.session, pool.wait_ready, session.restart, lambda: session.run("1")):
        with pytest.raises(kp.Closed):
            call()
    session.close()
    pool.close()
    assert len(session.to_notebook().cells) == 1


def test_a_name_finds_its_live_session(pool):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        found = list(threads.map(lambda _: pool.session("bash", name="shared"), range(4)))
    with found[0] as session:
        assert all(each is session for each in (*found, pool.session(name="shared")))
        succeeds(session, "x=1")
        with pytest.raises(kp.InvalidRequest, match="another language"):
            pool.session("sql", name="shared")
    with pool.session("bash", name="shared") as session:
        assert succeeds(session, "echo ${x-new}").stdout == "new\n"


def test_many_threads_each_get_their_own_results():
    def work(number):
        with pool.session() as session:
            return [session.run(f"print({number}, {cell})").stdout for cell in range(5)]

    with kp.Pool(max_sessions=6) as pool, concurrent.futures.ThreadPoolExecutor(12) as threads:
        found = list(threads.map(work, range(24)))
    assert found == [[f"{number} {cell}\n" for cell in range(5)] for number in range(24)]


def test_the_blocking_api_works_inside_a_running_loop():
    async def main():
        return kp.execute("1 + 1").value

    assert asyncio.run(main()) == 2


def test_templates_that_nobody_uses_are_bounded(monkeypatch):
    monkeypatch.setattr("kernel_pool.kernels.family._IDLE_FAMILIES", 1)
    me = psutil.Process()
    before = set(me.children())
    with kp.Pool(warm=0) as pool:
        for number in range(4):
            with pool.session("bash", policy=kp.Policy(env={"N": str(number)})) as session:
                assert session.run("echo $N").stdout == f"{number}\n"
        wait_for(lambda: len(set(me.children()) - before) == 2)


def test_a_pool_leaves_no_process_thread_descriptor_or_folder(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = descendants(), threading.active_count(), len(os.listdir("/proc/self/fd"))
    with kp.Pool(kp.Policy(sandbox=sandbox, timeout=PATIENCE), warm=2) as pool:
        pool.session("bash").run("mkdir -p a/b; chmod 0 a")
        pool.session().run("1")
    assert descendants() <= before[0] and threading.active_count() <= before[1]
    assert len(os.listdir("/proc/self/fd")) <= before[2] and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: kp.execute("1", "pyton"), "did you mean 'python'"),
        (lambda: kp.execute(b"1"), "code must be text"),
        (lambda: kp.execute(" " * 5_000_000), "over the limit of 4,194,304"),
        (lambda: kp.execute("1", timeout=0), "above 0"),
        (lambda: kp.execute("1", on_output=asyncio.sleep), "plain function"),
        (lambda: kp.Pool(warm=-1), "warm is -1"),
        (lambda: kp.Pool(max_sessions=0), "max_sessions is 0"),
        (lambda: kp.Pool(preload=["import os"]), "module names"),
        (lambda: kp.Pool({"timeout": 1}), "must be a Policy"),
        (lambda: kp.Pool(kp.Policy(read=["/no/such"])), "/no/such does not exist"),
        (lambda: kp.execute("1", policy=kp.Policy(python="/no/such")), "no Python interpreter"),
        (lambda: kp.execute("1", policy=kp.Policy(env=["NOT_SET_HERE"])), "is not set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused_by_name(call, words):
    with pytest.raises(kp.InvalidRequest, match=words):
        call()


@pytest.mark.parametrize(
    "fields",
    [{"timeout": 0}, {"timeout": float("nan")}, {"memory_mb": True}, {"memory": 1}, {"read": [""]}],
    ids=str,
)
def test_a_bad_policy_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        kp.Policy(**fields)


def test_a_policy_is_frozen_and_does_not_show_its_variables():
    policy = kp.Policy(env={"TOKEN": "secret"})
    assert "secret" not in repr(policy)
    with pytest.raises(ValueError, match="frozen"):
        policy.network = True
