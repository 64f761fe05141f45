"""The host's checks on what a sandbox sends."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernel_pool.inside import protocol
from kernel_pool.kernels.link import untrusted_json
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


def arrived(payload, kind=protocol.CONTROL):
    return protocol.parse(protocol.Frame(kind, 0, payload), untrusted_json)


@pytest.mark.parametrize(
    "event",
    [
        protocol.Live(cpu_ms=-1),
        protocol.Live(memory_mb=1e15),
        protocol.Live(processes=True),
        protocol.Finished(files=[1]),
        protocol.Finished(live=[1, 1]),
        protocol.Exited(None, summary=protocol.Finished(truncated=1)),
        protocol.Ranks([(1, "2")]),
        protocol.Ready([]),
        protocol.Answer(None, None, b""),
        protocol.TemplateReady(),
        protocol.Kill(),
    ],
    ids=repr,
)
def test_an_event_must_have_the_types_and_ranges_of_its_fields(event):
    with pytest.raises(protocol.ProtocolError):
        arrived(protocol.pack(event))


def test_the_names_in_an_event_are_bounded():
    many = ["x" * 300] * 10_001
    assert arrived(protocol.pack(protocol.Ready({}, many))).left_behind == ("x" * 200,) * 20
    exited = protocol.Exited("disk", summary=protocol.Finished(files=many), removed=many)
    exited = arrived(protocol.pack(exited))
    assert exited.removed == ["x" * 100] * 100 and len(exited.summary.files) == 10_000


def test_an_order_arrives_with_its_types_and_its_data():
    start = protocol.Start(2, protocol.ForkOptions(trial="offline"))
    order, number = protocol.unpack(protocol.pack(protocol.Fork(1, start)))
    assert (order.copy.options.trial, order.copy, number) == ("offline", start, None)
    write = protocol.WriteFile("a", protocol.Entry("", "file", 0o644), True, False, b"\xff")
    assert protocol.unpack(protocol.pack(write, 7)) == (write, 7)


@given(st.sampled_from([protocol.CONTROL, protocol.MESSAGE]), st.binary(max_size=40))
def test_noise_is_a_protocol_error(kind, noise):
    for payload in (noise, protocol.join(noise)):
        with pytest.raises(protocol.ProtocolError):
            arrived(payload, kind)


@given(TYPES, st.dictionaries(st.sampled_from(KEYS), DATA))
def test_any_content_becomes_a_valid_output(msg_type, content):
    import nbformat

    message = {"channel": "iopub", "header": {"msg_type": msg_type}, "content": content}
    payload = protocol.join(json.dumps({**message, "parent_header": {}, "metadata": {}}).encode())
    output = protocol.output_of(arrived(payload, protocol.OUTPUT))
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
