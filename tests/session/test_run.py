"""The path of a plain cell stays short and straight."""

import asyncio
import sys
from pathlib import Path

import kernel_pool as kp
from support import PATIENCE

PACKAGE = Path(kp.__file__).parent
# A file may call only those after it. docs/architecture.md follows a cell through them.
PATH = [
    "session/session.py",
    "session/run.py",
    "session/monitor.py",
    "session/safeguards.py",
    "state/state.py",
    "state/log.py",
    "kernels/kernel.py",
    "kernels/link.py",
    "kernels/stamps.py",
    "inside/protocol.py",
]


def our_files(frame):
    """From the frame up through its callers."""
    while frame:
        if (path := Path(frame.f_code.co_filename)).is_relative_to(PACKAGE):
            yield path.relative_to(PACKAGE).as_posix()
        frame = frame.f_back


def test_a_plain_cell_touches_ten_files_and_never_calls_back_up():
    stacks = set()

    def note(frame, event, _):
        if event == "call":
            stacks.add(tuple(our_files(frame)))

    async def main():
        policy = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE)
        async with kp.AsyncPool(policy, warm=0) as pool, pool.session() as session:
            await session.run("1")
            sys.setprofile(note)
            try:
                return await session.run("print(1); 2")
            finally:
                sys.setprofile(None)

    result = asyncio.run(main())
    assert (result.stdout, result.value) == ("1\n", 2)
    assert {name for stack in stacks for name in stack} == set(PATH)
    assert [each for each in stacks if [*each] != sorted(each, key=PATH.index, reverse=True)] == []
