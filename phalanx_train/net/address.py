"""Network addresses, and listening on them."""

import contextlib
import errno
import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import NamedTuple

from phalanx_train.errors import InfrastructureError, UsageError

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[\w:.%]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
_BACKLOG = 4096
ANY_PORT = range(1)
EVERY_INTERFACE = ""


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str, default_port: int) -> "Address":
        """Parse `HOST`, `HOST:PORT` or `[IPV6]:PORT`, or raise `UsageError`."""
        match = _HOST_AND_PORT.fullmatch(text.strip())
        if not match or not _is_host(host := match["v6"] or match["host"]):
            raise UsageError(f"{text!r} is not HOST or HOST:PORT (an IPv6 address goes in brackets)")
        port = int(match["port"] or default_port)
        if port > 65535:
            raise UsageError(f"the port in {text!r} is above 65535")
        return cls(host, port)


def _is_host(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host) if ":" in host else host.encode("idna")
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """Whether `host` means "this machine" wherever it is written. Nothing is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def resolve(host: str) -> str:
    """An IP address of `host`, IPv4 if it has one."""
    if host == "localhost":
        return "127.0.0.1"
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda info: info[0] != socket.AF_INET)[4][0])


def family_of(ip: str) -> socket.AddressFamily:
    """The socket family of an IP address."""
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def is_local(host: str) -> bool:
    """Whether `host` is one of this machine's addresses."""
    try:
        ip = resolve(host)
        with socket.socket(family_of(ip)) as probe:
            probe.bind((ip, 0))
    except OSError:
        return False
    return True


def route_to(address: Address) -> str:
    """The IP address from which this machine reaches `address`. No packet is sent."""
    ip = resolve(address.host)
    with socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
        probe.connect((ip, address.port))
        return str(probe.getsockname()[0])


def listening_address(host: str) -> str:
    """The IP address at which to listen, for others who dial `host`; every interface if this machine cannot tell.

    It cannot if `host` is a proxy's or a NAT's, has several addresses, or is a name that it knows only as a loopback
    address, as Debian knows its own.
    """
    if is_loopback(host):
        return resolve(host)
    with contextlib.suppress(OSError):
        ip = resolve(host)
        found = {info[4][0] for info in socket.getaddrinfo(host, None, family_of(ip), socket.SOCK_STREAM)}
        if len(found) == 1 and not is_loopback(ip) and is_local(ip):
            return ip
    return EVERY_INTERFACE


def listen(ip: str, port: int) -> socket.socket:
    """A listening socket. On every interface, it takes both IPv4 and IPv6 if the machine can."""
    if ip not in (EVERY_INTERFACE, "::"):
        return socket.create_server((ip, port), family=family_of(ip), backlog=_BACKLOG)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server((EVERY_INTERFACE, port), family=family, dualstack_ipv6=both, backlog=_BACKLOG)


def listen_in(ip: str, ports: range, after: int = 0) -> socket.socket:
    """Listen on the first free one of `ports`, going round from the port that follows `after`."""
    order: Iterable[int] = sorted(ports, key=lambda port: port <= after)
    for port in order:
        try:
            return listen(ip, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InfrastructureError(f"cannot listen on {Address(ip or '*', port)}: {error}") from None
    raise InfrastructureError(f"every port from {ports[0]} to {ports[-1]} is in use on {ip or 'this machine'}")


def port_of(listener: socket.socket) -> int:
    """The port that a socket is bound to."""
    return int(listener.getsockname()[1])
