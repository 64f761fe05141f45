"""Frames, packets and the output limit, without a kernel."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernel_pool.inside import packets, protocol
from kernel_pool.inside.supervisor.output import Output

pytestmark = pytest.mark.quick

PARTS = st.lists(st.binary(max_size=20), min_size=1, max_size=3)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 65535), PARTS)), st.integers(1, 30))
def test_frames_survive_any_cutting(sent, step):
    data = b"".join(protocol.encode(k, i, protocol.join(p[0], p[1:])) for k, i, p in sent)
    decoder = protocol.Decoder(1000)
    found = [f for at in range(0, len(data), step) for f in decoder.feed(data[at : at + step])]
    assert [(f.kind, f.kernel, protocol.split(f.payload)) for f in found] == [
        (kind, kernel, (parts[0], parts[1:])) for kind, kernel, parts in sent
    ]


def test_an_oversized_frame_is_refused_by_its_header():
    with pytest.raises(protocol.ProtocolError, match="1001 bytes is over 1000"):
        protocol.Decoder(1000).feed(protocol.encode(protocol.MESSAGE, 0, bytes(1001))[:7])


def written(write):
    mark = packets.new_mark()
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as pipe:
        write(packets.Writer(write_end, mark))
        os.close(write_end)
        return mark, pipe.read()


@given(st.text(max_size=30), st.integers(1, 200), st.binary(min_size=1, max_size=30))
def test_packets_and_raw_bytes_keep_their_order(text, times, raw):
    def write(writer):
        writer.text(packets.STDERR, 7, f"{text}." * times)
        os.write(writer.fd, raw)
        writer.payload(packets.OUTPUT, raw * times)

    mark, data = written(write)
    assert list(packets.Reader(mark, 1 << 20).feed(data))[:2] == [
        (packets.STDERR, 7, (f"{text}." * times).encode()),
        (packets.RAW, 0, raw),
    ]
    assert list(packets.Reader(mark, 1 << 20).feed(data))[2][2] == raw * times


def test_a_message_cut_short_does_not_damage_the_next():
    mark, data = written(lambda w: [w.payload(packets.OUTPUT, c * 9000) for c in (b"a", b"b")])
    second = data.index(b"bbbb") - 16
    found = packets.Reader(mark, 1 << 20).feed(data[:4096] + data[second:])
    assert [body for _, _, body in found] == [b"b" * 9000]


@given(st.lists(st.tuples(st.text("aé😀", max_size=9), st.integers(1, 900)), max_size=12))
def test_the_limit_keeps_a_head_and_a_tail_of_whole_characters(chunks):
    limit, sent = 10_000, []
    output = Output(limit, lambda stream, tag, text: sent.append(text), sent.append)
    whole = "".join(text * times for text, times in chunks)
    for text, times in chunks:
        output.text(packets.STDOUT, 0, (text * times).encode())
        output.release(packets.STDOUT)
    if output.finish(0):
        head, _, rest = "".join(sent).partition("\n[kpool: ")
        tail = rest.partition("]\n")[2]
        assert head and tail and whole.startswith(head) and whole.endswith(tail)
        assert limit // 2 < len((head + tail).encode()) <= limit
    else:
        assert "".join(sent) == whole
