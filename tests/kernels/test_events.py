"""The host's checks on what a sandbox sends."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernel_pool.inside import frames
from kernel_pool.kernels import events
from support import succeeds

pytestmark = pytest.mark.quick

KEYS = [
    "name",
    "text",
    "data",
    "metadata",
    "transient",
    "ename",
    "evalue",
    "traceback",
    "status",
    "execution_count",
]
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["stdout", "error", "é"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*KEYS, "text/plain"]), inner, max_size=4)
    ),
    max_leaves=8,
)
TYPES = st.sampled_from(["stream", "display_data", "execute_result", "error"])


@given(st.sampled_from([frames.CONTROL, frames.MESSAGE]), st.binary(max_size=40))
def test_noise_is_a_protocol_error(kind, noise):
    for payload in (noise, frames.join(noise)):
        with pytest.raises(events.ProtocolError):
            events.parse(frames.Frame(kind, 0, payload))


@given(TYPES, st.dictionaries(st.sampled_from(KEYS), DATA))
def test_any_content_becomes_a_valid_output(msg_type, content):
    import nbformat

    message = {"channel": "iopub", "header": {"msg_type": msg_type}, "content": content}
    payload = frames.join(json.dumps({**message, "parent_header": {}, "metadata": {}}).encode())
    output = events.output_of(events.parse(frames.Frame(frames.OUTPUT, 0, payload)))
    nbformat.validate(nbformat.from_dict(output), output["output_type"], version=4)


@pytest.mark.parametrize(
    "bundle",
    ["{'text/plain': 5}", "{'application/json': __import__('json').loads('[' * 300 + ']' * 300)}"],
)
def test_a_malformed_display_is_replaced_by_a_note(python, bundle):
    result = succeeds(python, f"display({bundle}, raw=True); print('after')")
    assert "an output was left out" in result.stderr and result.stdout == "after\n"


def test_a_forged_frame_ends_only_that_sandbox(pool, python):
    with pool.session() as neighbour:
        succeeds(neighbour, "x = 1")
        result = python.run(
            "import sys, time; sys.stdout.writer.payload(6, b'junk'); time.sleep(9)"
        )
        assert result.status == "crashed" and "broke the protocol" in result.message
        assert succeeds(neighbour, "x").value == 1
    assert not succeeds(python, "1").state_lost
