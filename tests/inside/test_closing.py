"""The time that the supervisor gives a kernel's exit handlers."""

import math

import pytest

from kernel_pool.inside.protocol import Close
from support import succeeds, wait_for


@pytest.mark.parametrize(
    ("patience", "seconds", "cause"), [(0.05, 600, "late"), (math.inf, 2.3, "killed")]
)
def test_an_exit_handler_has_the_time_that_the_order_names(python, patience, seconds, cause):
    succeeds(python, f"import atexit, time; atexit.register(time.sleep, {seconds})")
    kernel = python._session._state.main.kernel

    async def close():
        kernel.order(Close(patience))

    python._portal.call(lambda _: close())
    exited = wait_for(lambda: kernel.exited)
    assert (exited.cause, exited.returncode) == (cause, None if cause == "late" else 0)
