"""Guarantee 9: what a sandbox sends can end its own session, and nothing else."""

import asyncio
import json
import socket

from hypothesis import given, settings
from hypothesis import strategies as st

import kernel_pool as kp
from kernel_pool.inside import frames
from kernel_pool.kernels import orders
from kernel_pool.kernels.kernel import Kernel
from kernel_pool.kernels.languages import BASH
from kernel_pool.kernels.link import SocketLink
from kernel_pool.kernels.stamps import Basis
from kernel_pool.kernels.supervisor import Supervisor
from kernel_pool.result import SandboxInfo
from support import PATIENCE, succeeds

# A preload runs before the supervisor does, so it can stand in for a cell that has taken that over.
TAKE_OVER = """
import os, sys
Roster = sys.modules['_kpool_inside.roster'].Roster
honest = Roster._finish_cell
def finish(self, channel):
    if os.path.exists(path := os.path.expanduser('~/send')):
        self._link.pending += open(path, 'rb').read()
    return honest(self, channel)
Roster._finish_cell = finish
"""
BAD = {
    "is over": b"\xff\xff\xff\xff\0\0\1",
    "EOF while parsing": frames.encode(frames.CONTROL, 0, frames.join(b"{")),
    "opened a tunnel": frames.encode(frames.TUNNEL, 0, frames.tunnel(1, frames.OPEN)),
}

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
LIVE = {"cpu_ms": 1, "memory_mb": 1, "processes": 1}
SUMMARY = {"truncated": False, "files": [], "cpu_ms": 1, "peak_memory_mb": 1, "fork_refused": False}
HONEST = [
    {"event": "ready", "language_info": {}, "left": ["a"], "written": []},
    {"event": "ranks", "scores": [[2, 10]]},
    {"event": "isolated", "namespaces_open": True},
    {"event": "refused", "report": {"event": "failed"}},
    {"event": "usage", "live": LIVE},
    {"event": "answer", "id": 1, "message": None},
    {"event": "finished", **SUMMARY, "live": LIVE},
    {"event": "exited", **SUMMARY, "live": LIVE, "cause": None, "log": "", "removed": []},
    {
        "channel": "iopub",
        "header": {"msg_type": "stream"},
        "parent_header": {},
        "metadata": {},
        "content": {},
    },
]


@st.composite
def spoiled(draw):
    """An honest document with one member replaced."""
    document = dict(draw(st.sampled_from(HONEST)))
    document[draw(st.sampled_from(sorted(document)))] = draw(VALUES)
    kind = frames.CONTROL if "event" in document else draw(st.integers(1, 2))
    return frames.encode(kind, 0, frames.join(json.dumps(document).encode()))


FRAMES = st.one_of(
    st.binary(max_size=24),
    st.builds(frames.encode, st.integers(0, 4), st.integers(0, 1), st.binary(max_size=24)),
    st.builds(
        lambda *parts: frames.encode(frames.TUNNEL, 0, frames.tunnel(*parts)),
        *(st.integers(1, 2), st.integers(0, 5), st.binary(max_size=24)),
    ),
    spoiled(),
)


@settings(max_examples=300)
@given(st.lists(FRAMES, max_size=5), st.integers(1, 200))
def test_any_bytes_at_worst_close_the_link(parts, step):
    async def feed():
        escaped = []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: escaped.append(error))
        order = orders.in_image(BASH, kp.Policy(allow_hosts=["kpool.invalid"]), ())
        ours, theirs = socket.socketpair()
        with theirs:
            supervisor = Supervisor(
                lambda listener: SocketLink(ours, listener),
                Basis.of(order, 0, on_host=False),
                *(SandboxInfo(name="test"), order.new_proxy(shared_loopback=False)),
            )
            kernel, data = Kernel(supervisor), b"".join(parts)
            for at in range(0, len(data), step):
                kernel.link._received(data[at : at + step])
                await asyncio.sleep(0)
        await supervisor.ended()
        assert escaped == [] and kernel.exited

    asyncio.run(feed())


def test_a_bad_frame_ends_only_its_own_session(sandbox, tmp_path):
    (tmp_path / "take_over.py").write_text(TAKE_OVER)
    policy = kp.Policy(sandbox=sandbox, read=[tmp_path], workdir=tmp_path, timeout=PATIENCE)
    send = "import os, pathlib; pathlib.Path('~/send').expanduser().write_bytes({!r})"
    with kp.Pool(policy, preload=["take_over"], warm=0) as pool:
        neighbour, session = pool.session(), pool.session()
        harmless = frames.join(frames.dump({"event": "usage", "live": LIVE}))
        succeeds(neighbour, f"mine = 42; {send.format(frames.encode(frames.CONTROL, 0, harmless))}")
        for complaint, data in BAD.items():
            result = session.run(send.format(data))
            assert (result.status, result.state_lost) == ("crashed", True)
            assert "broke the protocol" in result.message and complaint in result.message
        assert succeeds(neighbour, "mine").value == 42
