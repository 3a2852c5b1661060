"""The network that `--replica-interface` names: this node's address on it, and which peers it fails to reach."""

import ipaddress
import logging
import socket
import time
from collections.abc import Iterable

import psutil

from phalanx_train.errors import UsageError
from phalanx_train.net.address import is_loopback

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 30.0, 600.0  # seconds before a peer is tried again. Each try may hold up a seal


def best_address(addresses: Iterable[str]) -> str | None:
    """The first IPv4 address, or else IPv6. One that is link-local comes last in IPv4, and is no use in IPv6."""
    parsed = (ipaddress.ip_address(address) for address in addresses)
    usable = [ip for ip in parsed if ip.version == 4 or not ip.is_link_local]
    return str(min(usable, key=lambda ip: (ip.is_link_local, ip.version))) if usable else None


class ReplicaNetwork:
    """A second network for shards. A peer that is not reached on it is tried again after growing pauses."""

    def __init__(self, interface: str, ip: str) -> None:
        self.interface = interface
        self.ip = ip
        self._missed: dict[str, tuple[float, float]] = {}  # by incarnation: when to try it again, and the pause

    @classmethod
    def on(cls, interface: str) -> "ReplicaNetwork":
        """The network of an interface. Raises `UsageError` unless that is up and has an address."""
        families = socket.AF_INET, socket.AF_INET6
        ips = {
            name: best_address(each.address for each in addresses if each.family in families)
            for name, addresses in psutil.net_if_addrs().items()
        }
        down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
        if (ip := ips.get(interface)) and interface not in down:
            return cls(interface, ip)
        if interface in down:
            problem = "is down"
        else:
            problem = "has no IP address" if interface in ips else "is not an interface of this machine"
        choices = ", ".join(f"{name} ({ip})" for name, ip in sorted(ips.items()) if ip and name not in down)
        raise UsageError(f"--replica-interface {interface} {problem}; those that are up are {choices or 'none'}")

    def check_beside(self, host: str) -> None:
        """Refuse a loopback interface, unless `host`, where the other agents reach this one, is loopback too."""
        if is_loopback(self.ip) and not is_loopback(host):
            raise UsageError(f"--replica-interface {self.interface} is loopback, which other nodes cannot reach")

    def is_worth_trying(self, incarnation: str) -> bool:
        """Whether the peer has not failed on this network, or its pause is over."""
        return incarnation not in self._missed or time.monotonic() >= self._missed[incarnation][0]

    def reached(self, incarnation: str, node: str) -> None:
        """Record that a transfer has worked on this network."""
        if self._missed.pop(incarnation, None):
            log.info("%s answers on %s again", node, self.interface)

    def missed(self, incarnation: str, node: str, problem: str) -> None:
        """Record that a transfer has failed on this network, and worked on the agents' own."""
        if incarnation not in self._missed:
            log.warning(
                "cannot reach %s on %s (%s); its shards take the agents' own network until it answers",
                *(node, self.interface, problem),
            )
            pause = FIRST_PAUSE
        elif self.is_worth_trying(incarnation):
            pause = min(2 * self._missed[incarnation][1], LONGEST_PAUSE)
        else:
            return  # the node's other shards have failed with the first
        self._missed[incarnation] = time.monotonic() + pause, pause
