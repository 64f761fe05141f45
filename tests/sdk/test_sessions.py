"""What the SDK lets another package do with a session."""

import asyncio
import threading

import pytest

import kernel_pool as kp
from kernel_pool import sdk
from kernel_pool.hooks import Reject
from support import PATIENCE, succeeds


@pytest.fixture
def hooked(python):
    def with_hooks(*hooks):
        python._session._hooks = hooks
        return python

    return with_hooks


@pytest.mark.quick
def test_a_hook_tries_a_cell_on_a_fork_and_nothing_of_the_trial_stays(hooked):
    class Rehearse:
        timeout, required = PATIENCE, True  # and yet it is not called for its own trial

        async def before_cell(self, cell):
            async with sdk.trial(cell.session) as trial:
                result = await trial.run(cell.code)
                touched = await sdk.touched_files(trial)
            return Reject(f"{result.value} {touched}") if touched else None

    session = hooked(Rehearse())
    succeeds(session, "n = 0; open('a.txt', 'w').write('kept')")
    succeeds(session, "n += 1")
    result = session.run("n += 1; open('a.txt', 'w'); n")
    assert result.status == "rejected" and result.message.startswith("2 [")
    assert result.message.endswith("/a.txt']")
    assert session.run("n, open('a.txt').read()").value == [1, "kept"]


def test_a_trial_tells_what_it_touched_when_the_session_has_a_companion():
    async def main():
        async with kp.AsyncPool(warm=0) as pool, pool.session() as session:
            await session.checkpoint()
            await session.run("%%sql\nSELECT 1")
            async with sdk.trial(session) as trial:
                assert await sdk.touched_files(trial) == []

    asyncio.run(main())


def test_hidden_code_and_a_launcher_are_kept_from_the_hooks_and_the_notebook(hooked):
    class Seen(list):
        async def before_cell(self, cell):
            self.append(cell.code)

    async def launcher(lent, code):
        await sdk.run_hidden(lent, "factor = 2")
        return f"factor * ({code})"

    async def work(session):
        await sdk.run_hidden(session, "x = 20")
        await sdk.run_hidden(session, "x += 1", internal=False)
        return await sdk.run_through(session, "x", launcher)

    session = hooked(seen := Seen())
    assert session._portal.call(lambda _: work(session._session)).value == 42
    assert seen == ["x += 1", "x"]
    assert [cell.source for cell in session.to_notebook().cells] == ["x"]


def test_hidden_python_has_no_value_but_can_print_or_assign(python):
    async def work(session, _):
        result = await sdk.run_hidden(session, "x = 1 + 1; print(x); x")
        return result.value, result.text, result.stdout, await session.get("x")

    assert sdk.run_async(python, work) == (None, None, "2\n", 2)


def test_an_interrupt_stops_a_hooks_work(hooked):
    working = threading.Event()

    class Slow:
        timeout = PATIENCE

        async def before_cell(self, cell):
            working.set()
            try:
                await sdk.unless_interrupted(cell.session, asyncio.sleep(2 * PATIENCE))
            except sdk.Interrupted:
                return Reject("stopped")

    session = hooked(Slow())
    stopper = threading.Thread(target=lambda: working.wait(PATIENCE) and session.interrupt())
    stopper.start()
    assert session.run("1").message == "stopped"
    stopper.join()


def test_details_tell_of_the_last_failure_and_refuse_a_blocking_session(python):
    details = sdk.Details(python._session)
    assert (details.dialect, details.sandbox, details.notebook_cell) == (
        "python",
        "bubblewrap",
        None,
    )
    python.run("1 / 0")
    succeeds(python, "1")
    code, result = details.last_failure
    assert (code, result.error.name) == ("1 / 0", "ZeroDivisionError")
    with pytest.raises(kp.InvalidRequest, match="async def"):
        sdk.Details(python)
