"""Cancelling at any point leaks nothing, and leaves the pool and the session usable."""

import asyncio
import contextlib
import os
import signal
import threading

import pytest

import kernel_pool as kp
from support import PATIENCE, descendants, running, succeeds


async def cancel_after(steps, work):
    """Cancel the work at its nth suspension. True if it was done before that."""
    task = asyncio.current_task()

    class Counted:
        def __await__(self):
            iterator, count = work.__await__(), 0
            advance, value = iterator.send, None
            while True:
                try:
                    waited = advance(value)
                except StopIteration as done:
                    return done.value
                if (count := count + 1) == steps:
                    asyncio.get_running_loop().call_soon(task.cancel)
                try:
                    advance, value = iterator.send, (yield waited)
                except BaseException as error:
                    advance, value = iterator.throw, error

    try:
        await Counted()
        await asyncio.sleep(0)
    except asyncio.CancelledError:
        task.uncancel()
        return False
    return True


async def at_every_point(make_work):
    for steps in range(1, 200):
        if await cancel_after(steps, make_work()):
            assert steps > 1
            return
    raise AssertionError("the work never got done")


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)


def descriptors():
    """The count may fall, as when the shared pool is still closing an earlier test's sandbox."""
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("warm", [0, 1])
def test_a_whole_session_cancelled_at_every_point(sandbox, warm, tmp_path):
    async def use(pool):
        async with pool.session(name="one") as session:
            await session.upload(bytes(2_500_000), "big")
            assert (await session.run("print(1)")).ok
            await session.restart()
            await session.download("big", tmp_path / "big")

    async def main():
        before = descendants()
        async with kp.AsyncPool(kp.Policy(sandbox=sandbox), warm=warm, max_sessions=1) as pool:
            await pool.wait_ready()
            idle, held = len(running(descendants() - before)), descriptors()
            await at_every_point(lambda: use(pool))
            await until(lambda: len(running(descendants() - before)) == idle)
            await until(lambda: descriptors() <= held)
            assert (pool.stats().sessions, pool.stats().waiting) == (0, 0)
            assert os.listdir(tmp_path) == ["big"]
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_a_cold_pool_cancelled_at_every_point(sandbox):
    async def main():
        before = descendants(), descriptors()

        async def use():
            async with kp.AsyncPool(kp.Policy(sandbox=sandbox), preload=["json"]) as pool:
                await (await pool.session()).run("1")

        await at_every_point(use)
        await until(lambda: asyncio.all_tasks() == {asyncio.current_task()})
        assert descendants() <= before[0] and descriptors() <= before[1]

    asyncio.run(main())


@pytest.mark.parametrize(("ignores", "lost"), [(False, False), (True, True)])
@pytest.mark.quick
def test_a_cancelled_cell_is_stopped_and_its_output_goes_nowhere(ignores, lost):
    code = "import signal, time\n" + ("signal.signal(2, signal.SIG_IGN)\n" if ignores else "")
    code += "while True: print('old', flush=True); time.sleep(0.01)"

    async def main():
        async with kp.AsyncPool(warm=0) as pool, pool.session() as session:
            await session.run("x = 1")
            started = asyncio.Event()
            cell = asyncio.create_task(session.run(code, on_output=lambda _: started.set()))
            await started.wait()
            cell.cancel()
            return await session.run("print('x' in globals())")

    result = asyncio.run(main())
    assert (result.stdout, result.state_lost) == (f"{not lost}\n", lost)


def test_a_cell_cancelled_at_once_does_not_disturb_the_next():
    async def main():
        async with kp.AsyncPool(warm=0) as pool, pool.session() as session:
            for number in range(30):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(number / 20_000):
                        await session.run("import time; time.sleep(600)")
                result = await session.run(str(number))
                assert (result.status, result.value) == ("ok", number)

    asyncio.run(main())


def test_an_error_in_on_output_stops_the_cell(python):
    with pytest.raises(ZeroDivisionError):
        python.run("x = 1; print(x)\nwhile True: pass", on_output=lambda _: 1 / 0)
    assert succeeds(python, "x").value == 1


def test_ctrl_c_in_a_blocking_call_stops_the_cell(python):
    def press(_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait(PATIENCE)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            python.run("x = 1; print(x)\nwhile True: pass", on_output=press)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert succeeds(python, "x").value == 1
