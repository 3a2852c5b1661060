"""What the controller keeps in etcd: an `Allocation` for each admitted gang, and the queue's counts."""

import contextlib
import zlib
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from phalanx_launcher.k8s.gang.model import GangRequest
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Claim, Record, RecordError, decode, encode
from phalanx_train.store.types import Delete, Put, Span
from phalanx_train.topology import Node

QUEUE = "/phalanx/gangs/queue"
_PREFIX = "gang/"
_MAX_SALVAGED_BYTES = 16 << 20


class Seat(Struct, frozen=True, array_like=True):
    """One of a gang's nodes, and the pod assigned to it.

    Neither changes while the pod waits behind the gate, so a pin that arrives late is still right.
    """

    node: str
    path: tuple[str, ...]  # kept, because a repair must know where a deleted Node was
    nvlink: str | None
    pod: str  # its uid; "" once that pod is over, until a replacement comes
    evicting: bool = False

    @classmethod
    def at(cls, node: Node, pod: str) -> "Seat":
        """A seat on `node` for the pod with this uid."""
        return cls(node.name, node.path, node.nvlink, pod)

    @property
    def place(self) -> Node:
        """The node as the planner sees it."""
        return Node(self.node, path=self.path, nvlink=self.nvlink)


class Allocation(Claim, frozen=True, kw_only=True):
    """The nodes that an admitted gang holds. To an engine this is a `Claim` like any other."""

    uid: str
    namespace: str
    name: str
    want: GangRequest  # so that a repair does not need the policy to be still there
    seats: tuple[Seat, ...]  # the members' first
    started: bool = False  # enough of its pods have been bound for the job to run
    short_since: float | None = None  # since when it has had too few pods to start
    shunned: tuple[tuple[str, float], ...] = ()  # nodes on which a pod could not be bound, each until when
    group: int | None = None  # its index, if the gang is a group of a LeaderWorkerSet
    failures: tuple[tuple[str, str, float], ...] = ()  # a group's pods that failed: node, uid, and until when it counts
    tried: tuple[tuple[str, float], ...] = ()  # nodes to which a spare was moved, each until when it is not tried again

    @property
    def staying(self) -> int:
        """How many seats have a pod that is not being evicted."""
        return sum(bool(seat.pod) and not seat.evicting for seat in self.seats)


class Queue(Record, frozen=True, kw_only=True):
    """How often each waiting gang has been overtaken by a later one."""

    overtaken: dict[str, int] = {}  # noqa: RUF012  # by the claim's uid


class _Owner(Struct):
    nodes: tuple[str, ...]


def keys_of(uid: str) -> Keys:
    """The store's keys for the gang with this uid: its GangClaim's, followed by its index if it is a group."""
    return Keys(_PREFIX + uid)


def read_claim(key: str, value: bytes) -> Claim:
    """Decode a claim record: an `Allocation` if it is a gang's, and otherwise a job's `Claim`."""
    if Keys.of(key).job_id.startswith(_PREFIX):
        with contextlib.suppress(RecordError):  # a job may have such an id too
            return decode(key, value, Allocation)
    return decode(key, value, Claim)


def salvage(value: bytes) -> Claim:
    """The nodes that an unreadable record, such as a later version's, seems to own."""
    try:
        text = zlib.decompressobj().decompress(value, _MAX_SALVAGED_BYTES) if value.startswith(b"x") else value
        return Claim(nodes=msgspec.json.decode(text, type=_Owner).nodes)
    except (msgspec.DecodeError, UnicodeError, RecursionError, zlib.error):
        return Claim(nodes=())


def hold(allocation: Allocation) -> Iterable[Put]:
    """The writes that store an allocation.

    An engine frees a claim only if its job has no agent, so they include an agent's record that has no lease.
    """
    keys = keys_of(allocation.uid)
    return Put(keys.claim, encode(allocation)), Put(keys.agent("controller"), encode(Record()))


def free(uid: str) -> Iterable[Delete]:
    """The writes that delete a gang's allocation."""
    keys = keys_of(uid)
    return Delete(Span(keys.claim)), Delete(keys.everything)
