"""How one agent takes part in its job."""

import os
import re
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from phalanx_train.errors import UsageError
from phalanx_train.net.address import ANY_PORT
from phalanx_train.protocol.records import Spec
from phalanx_train.store.credentials import CONF_KEYS
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.util.parsing import duration

MAX_NAME_LENGTH = 253
SMALL_JOB = 32  # nodes, up to which it costs nothing to read or look at every agent's record
_QUOTES = re.compile(r"""(?:^|(?<=[,=]))\s*['"]+|['"]+\s*(?=[,=]|$)""")


def _private_name() -> str:
    # Containers can share a host name and a pid.
    return f"{socket.gethostname()}-{os.getpid()}-{os.urandom(2).hex()}"


@dataclass(frozen=True)
class Settings:
    """An agent's name, addresses and timeouts, and the `Spec` that it expects of its job."""

    endpoint: Endpoint
    job_id: str
    spec: Spec
    workers: int = 1
    node: str = field(default_factory=_private_name)
    shared: bool = False
    role: str = "default"
    path: tuple[str, ...] = ()
    nvlink: str | None = None
    rails: tuple[str, ...] = ()
    position: int | None = None
    local_addr: str | None = None
    replica_interface: str | None = None
    is_host: bool | None = None  # None: whoever binds the endpoint first
    read_timeout: float = 60.0  # for the store to answer at all
    agent_ports: range = ANY_PORT
    worker_ports: range = ANY_PORT
    script: tuple[str, ...] = ()  # with its arguments, as typed; none under `torchrun --rdzv-backend rrp`

    def __post_init__(self) -> None:
        for flag, name in (("--rdzv-id", self.job_id), ("--node-id", self.node), ("--role", self.role)):
            if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
                raise UsageError(f"{flag} must be 1 to {MAX_NAME_LENGTH} printable characters, not {name[:40]!r}")

    @property
    def request_timeout(self) -> float:
        """Seconds for one request: short enough to try a second etcd member before the lease runs out."""
        return min(max(self.spec.lease_ttl / 3, 1.0), 5.0)


def _boolean(text: str) -> bool:
    return ("0", "1", "false", "true", "f", "t", "no", "yes", "n", "y").index(text.lower()) % 2 == 1


def _ports(text: str) -> range:
    match = re.fullmatch(r"(\d+)-(\d+)", text)
    if not match or not 0 < int(match[1]) < int(match[2]) < 65536:
        raise ValueError
    return range(int(match[1]), int(match[2]) + 1)


_OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "join_timeout": (duration, "a number of seconds"),
    "last_call_timeout": (duration, "a number of seconds"),
    "read_timeout": (duration, "a number of seconds"),
    "is_host": (_boolean, "true or false"),
    "agent_ports": (_ports, "a range such as 29600-29699"),
    "worker_ports": (_ports, "a range such as 29500-29599"),
}


def unquote_conf(text: str) -> str:
    """`--rdzv-conf` without quotes around it, its pairs or its values. Job templates leave them in."""
    return _QUOTES.sub("", text)


def split_conf(text: str) -> dict[str, str]:
    """Split `--rdzv-conf` as torch does, but with no error that could repeat part of a password."""
    pairs = (pair.partition("=") for pair in unquote_conf(text).split(","))
    return {key.strip(): value.strip() for key, _, value in pairs if key.strip()}


def check_timeout(timeout: object) -> None:
    """Check torchrun's own key `timeout`, which stands for one or both of ours."""
    try:
        duration(str(timeout))
    except ValueError:
        raise UsageError(f"--rdzv-conf timeout must be a number of seconds, not {timeout!r}") from None


class SpecConf(TypedDict, total=False):
    """The arguments of `Spec` that `--rdzv-conf` can give."""

    join_timeout: float
    last_call_timeout: float


class SettingsConf(TypedDict, total=False):
    """The arguments of `Settings` that `--rdzv-conf` can give."""

    read_timeout: float
    is_host: bool
    agent_ports: range
    worker_ports: range


class RendezvousConf(NamedTuple):
    """`--rdzv-conf`, parsed."""

    for_spec: SpecConf
    for_settings: SettingsConf
    without_effect: list[str]


def parse_conf(conf: Mapping[str, object]) -> RendezvousConf:
    """Sort `--rdzv-conf` into arguments of `Spec`, arguments of `Settings`, and keys without effect.

    The keys that `Endpoint.parse` reads are in none of them.
    """
    if conf.get("store_type", "tcp") != "tcp":
        raise UsageError("--rdzv-conf store_type must be tcp: agents meet through a store on the network, not a file")
    values: Any = {}
    for key in _OPTIONS.keys() & conf.keys():
        parse, expected = _OPTIONS[key]
        try:
            values[key] = parse(str(conf[key]))
        except ValueError:
            raise UsageError(f"--rdzv-conf {key} must be {expected}, not {conf[key]!r}") from None
    for_spec: Any = {key: values.pop(key) for key in Spec.__struct_fields__ if key in values}
    return RendezvousConf(for_spec, values, sorted(conf.keys() - _OPTIONS.keys() - CONF_KEYS))
