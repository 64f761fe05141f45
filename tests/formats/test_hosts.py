import pytest

import kernel_pool as kp
from kernel_pool.formats import hosts

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (" Example.ORG. ", "example.org"),
        ("https://example.org/", "example.org"),
        ("example.org:8443", "example.org:8443"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("*.example.org", "*.example.org"),
        ("[0:0::1]:80", "[::1]:80"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
    ],
)
def test_spellings(given, kept):
    assert kp.Policy(allow_hosts=given).allow_hosts == (kept,)


@pytest.mark.parametrize(
    "given", ["", "a b", "a.org/path", "a.org:x", "a.org:0", "me@a.org", "a.*", "a..b", "*a.org"]
)
def test_what_is_not_a_host_is_refused(given):
    with pytest.raises(ValueError, match="write HOST"):
        kp.Policy(allow_hosts=[given])


def test_what_an_entry_opens():
    allowed = hosts.AllowList(["a.example", "*.b.example", "c.example:81"])
    opened = [("a.example", 1), ("x.y.b.example", 1), ("c.example", 81)]
    closed = [("x.a.example", 1), ("b.example", 1), ("xb.example", 1), ("c.example", 80)]
    assert [allowed.has(*place) for place in opened + closed] == [True] * 3 + [False] * 4


def test_private_addresses_must_be_named():
    """Only judged, and never contacted."""
    private = "0.0.0.0 127.0.0.2 10.1.1.1 172.16.0.1 192.168.0.1 100.64.0.1 169.254.1.1 224.0.0.1"
    private += " :: ::1 fe80::1 fd00::1 ::ffff:10.1.1.1 64:ff9b::a01:101 2002:a01:101:: ::a01:101"
    for address in map(hosts.as_address, private.split()):
        assert not hosts.AllowList(["*", "10.9.9.9"]).may_lead_to(address, 80), address
        assert hosts.AllowList([str(address)]).may_lead_to(address, 80)
    assert hosts.AllowList(["a.example"]).may_lead_to(hosts.as_address("192.0.2.1"), 80)
