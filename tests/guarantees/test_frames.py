"""Guarantee 9: what a sandbox sends can end its own session, and nothing else."""

import asyncio
import json
import socket

from hypothesis import given, settings
from hypothesis import strategies as st

import kernel_pool as kp
from kernel_pool.inside import protocol
from kernel_pool.kernels import blueprints
from kernel_pool.kernels.kernel import Kernel
from kernel_pool.kernels.languages import BASH
from kernel_pool.kernels.link import SocketLink, Supervisor
from kernel_pool.kernels.stamps import Basis
from kernel_pool.result import SandboxInfo
from support import PATIENCE, succeeds

# A preload runs before the supervisor does, so it can stand in for a cell that has taken that over.
TAKE_OVER = """
import os, sys
KernelTable = sys.modules['_kpool_inside.supervisor.kernel_table'].KernelTable
honest = KernelTable._finish_cell
def finish(self, channel):
    if os.path.exists(path := os.path.expanduser('~/send')):
        self._link.pending += open(path, 'rb').read()
    return honest(self, channel)
KernelTable._finish_cell = finish
"""
BAD = {
    "is over": b"\xff\xff\xff\xff\0\0\1",
    "EOF while parsing": protocol.encode(protocol.CONTROL, 0, protocol.join(b"{")),
    "a tunnel was opened": protocol.encode(protocol.TUNNEL, 0, protocol.tunnel(1, protocol.OPEN)),
}

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
LIVE = protocol.Live(1, 1, 1)
EVENTS = [
    protocol.Ready({}, ("a",)),
    protocol.Ranks([(2, 10)]),
    protocol.Isolated(True),
    protocol.Refused("ImportError", "", None, None, False),
    LIVE,
    protocol.Answer(1, None, None),
    protocol.Finished(live=LIVE),
    protocol.Exited(None),
]
MESSAGE = {
    "channel": "iopub",
    "header": {"msg_type": "stream"},
    "parent_header": {},
    "metadata": {},
    "content": {},
}


@st.composite
def spoiled(draw):
    """An honest event or message with one member replaced."""
    if event := draw(st.sampled_from([*EVENTS, None])):
        event = event._replace(**{draw(st.sampled_from(event._fields)): draw(VALUES)})
        kind, document = protocol.CONTROL, protocol.document_of(event)
    else:
        kind = draw(st.integers(1, 2))
        document = {**MESSAGE, draw(st.sampled_from(sorted(MESSAGE))): draw(VALUES)}
    return protocol.encode(kind, 0, protocol.join(json.dumps(document).encode()))


FRAMES = st.one_of(
    st.binary(max_size=24),
    st.builds(protocol.encode, st.integers(0, 4), st.integers(0, 1), st.binary(max_size=24)),
    st.builds(
        lambda *parts: protocol.encode(protocol.TUNNEL, 0, protocol.tunnel(*parts)),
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
        order = blueprints.in_image(BASH, kp.Policy(allow_hosts=["kpool.invalid"]), ())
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
        succeeds(neighbour, f"mine = 42; {send.format(protocol.control(LIVE))}")
        for complaint, data in BAD.items():
            result = session.run(send.format(data))
            assert (result.status, result.state_lost) == ("crashed", True)
            assert "broke the protocol" in result.message and complaint in result.message
        assert succeeds(neighbour, "mine").value == 42
