"""Parses the entries of the allow-list of hosts, and decides which addresses they allow."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAME = re.compile(r"\*|(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# Not routed, so nobody's private network. Some test beds and resolvers stand in for the internet
# with them.
_FOR_EXAMPLES = [
    ipaddress.ip_network(network)
    for network in ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24")
]
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def split(text: str) -> tuple[str, int | None]:
    """Split `host`, `host:port` or a URL into a normalised host and a port. Raises ValueError."""
    text = text.strip()
    if address := as_address(text):
        return str(address), None
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        host, port = (parts.hostname or "").removesuffix("."), parts.port
        if not (address := as_address(host)):
            host = host.encode("idna").decode()
        plain = parts.path in ("", "/") and not (parts.query or parts.fragment or parts.username)
        if plain and port != 0 and len(text) < 300 and (address or _NAME.fullmatch(host)):
            return str(address or host), port
    except ValueError:
        pass
    raise ValueError("write HOST, HOST:PORT or *.DOMAIN, with no path")


def join(host: str, port: int | None) -> str:
    if port is None:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def as_address(host: str) -> Address | None:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return getattr(address, "ipv4_mapped", None) or address
    return None


def is_private(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return is_private(ipaddress.IPv4Address(address.packed[-4:]))
        if address.sixtofour:
            return is_private(address.sixtofour)
        if address not in _GLOBAL_UNICAST:
            return True
    public = address.is_global or any(address in network for network in _FOR_EXAMPLES)
    return not public or address.is_multicast


class AllowList:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [split(entry) for entry in entries]

    def has(self, host: str, port: int) -> bool:
        return any(
            name in (host, "*") or (name[:2] == "*." and host.endswith(name[1:]))
            for name in self._names(port)
        )

    def may_lead_to(self, address: Address, port: int) -> bool:
        """Whether an allowed name may resolve to this address.

        A private address must be listed itself, since whoever owns a name can point it anywhere.
        """
        return not is_private(address) or str(address) in self._names(port)

    @property
    def names_loopback(self) -> bool:
        return any((address := as_address(n)) and address.is_loopback for n, _ in self._entries)

    def _names(self, port: int) -> list[str]:
        return [name for name, only in self._entries if only in (None, port)]
