"""The time that the supervisor gives a kernel's exit handlers."""

import math

import pytest

import kernel_pool as kp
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


def test_stock_ipykernel_closes_its_output_only_after_its_control_thread_has_ended(pool, tmp_path):
    """The other order can hang for ever."""
    policy = kp.Policy(sandbox="bubblewrap", workdir=tmp_path)
    with pool.session("ipykernel", policy=policy) as session:
        succeeds(
            session,
            """
import pathlib, time
kernel, app = get_ipython().kernel, get_ipython().kernel.parent
handle, close = kernel.control_handlers['shutdown_request'], app.iopub_thread.close
async def slow(*arguments):
    await handle(*arguments)
    time.sleep(1)
def noted(path=pathlib.Path('alive'), thread=app.control_thread, close=close):  # IPython clears the names
    path.write_text(str(thread.is_alive()))
    close()
kernel.control_handlers['shutdown_request'], app.iopub_thread.close = slow, noted
""",
        )
    assert (tmp_path / "alive").read_text() == "False"
