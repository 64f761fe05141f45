"""The four operations of `State`, as the features that are made of them use it."""

import pytest

import kernel_pool as kp
from kernel_pool.inside.protocol import ForkOptions
from kernel_pool.state.state import BRANCH, CHECKPOINT
from support import succeeds, wait_for

pytestmark = pytest.mark.quick


def on_loop(session, work):
    return session._portal.call(lambda _: work)


@pytest.mark.parametrize("how", [BRANCH, CHECKPOINT], ids=["branch", "checkpoint"])
def test_restoring_a_fork_brings_back_variables_companions_log_and_memory(python, how):
    state = python._session._state
    succeeds(python, "x = 1")
    succeeds(python, "%%sql\nCREATE TABLE t AS SELECT 1 AS n")
    memory = state.main.memory
    memory["seen"] = "before"
    saved = on_loop(python, state.fork(how))
    succeeds(python, "x = 2")
    succeeds(python, "%%sql\nINSERT INTO t VALUES (2)")
    memory["seen"] = "after"
    replaced = [slot.kernel for slot in state.slots]

    on_loop(python, state.restore(saved))
    assert len(state.log.cells) == 2 and memory == {"seen": "before"}
    assert python.run("x").value == 1
    assert python.run("%%sql\nSELECT count(*) AS n FROM t").value == [{"n": 1}]
    wait_for(lambda: all(kernel.exited for kernel in replaced))

    async def discard():
        saved.discard()

    assert all(bool(slot.kernel.exited) == (how is BRANCH) for slot in saved.slots)
    on_loop(python, discard())
    wait_for(lambda: all(slot.kernel.exited for slot in saved.slots))
    if how is CHECKPOINT:
        with pytest.raises(kp.CannotFork, match="saved state is gone"):
            on_loop(python, state.restore(saved))
    assert python.run("x").value == 1


def test_trials_are_compared_by_their_files_and_end_with_the_block(python):
    session = python._session
    python.upload(b"old", "same")
    codes = ["open('same', 'w').write('a')", "open('own', 'w')", "open('same', 'w').write('c')"]

    async def compare():
        async with session._trials(3, ForkOptions(trial=True), replay=False, hooks=()) as trials:
            for trial, code in zip(trials, codes, strict=True):
                assert (await trial.run(code)).ok
            states = [trial._state for trial in trials]
            return states, await states[0].compare(*states[1:]), await states[0].compare(states[1])

    states, of_all, of_two = on_loop(python, compare())
    assert [path.rpartition("/")[2] for path in of_all.touched] == ["same"]
    assert [clash[1:] for clash in of_all.clashes] == [(states[0], states[2])]
    assert of_two.clashes == []
    assert all(each.closed and each.main.kernel.exited for each in states)
    assert python.run("import os; os.listdir(), open('same').read()").value == [["same"], "old"]
