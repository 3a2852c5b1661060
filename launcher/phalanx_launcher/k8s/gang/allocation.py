"""What the controller keeps in the store: a record of each admitted gang, and the queue's memory."""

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
    """A node of a gang. While its pod waits behind the gate, neither changes, so a late pin is still a right one."""

    node: str
    path: tuple[str, ...]  # kept, because a repair must know where a deleted Node was
    nvlink: str | None
    pod: str  # a uid; "" once that pod is over, until a replacement comes
    evicting: bool = False

    @classmethod
    def at(cls, node: Node, pod: str) -> "Seat":
        return cls(node.name, node.path, node.nvlink, pod)

    @property
    def place(self) -> Node:
        return Node(self.node, path=self.path, nvlink=self.nvlink)


class Allocation(Claim, frozen=True, kw_only=True):
    """To an engine this is a `Claim` like any other."""

    uid: str
    namespace: str
    name: str
    want: GangRequest  # so that a repair does not need the policy to be still there
    seats: tuple[Seat, ...]  # the members' first
    started: bool = False  # enough of its pods have been bound for the job to run
    short_since: float | None = None  # it has not started, and has too few pods to
    shunned: tuple[tuple[str, float], ...] = ()  # nodes on which a pod could not be bound, each until when


class Queue(Record, frozen=True, kw_only=True):
    overtaken: dict[str, int] = {}  # noqa: RUF012  # by the claim's uid


class _Owner(Struct):
    nodes: tuple[str, ...]


def keys_of(uid: str) -> Keys:
    return Keys(_PREFIX + uid)


def read_claim(key: str, value: bytes) -> Claim:
    if Keys.of(key).job_id.startswith(_PREFIX):
        with contextlib.suppress(RecordError):  # a job may have such an id too
            return decode(key, value, Allocation)
    return decode(key, value, Claim)


def salvage(value: bytes) -> Claim:
    """Of a record that cannot be read, as a later version's, the nodes that it seems to own."""
    try:
        text = zlib.decompressobj().decompress(value, _MAX_SALVAGED_BYTES) if value.startswith(b"x") else value
        return Claim(nodes=msgspec.json.decode(text, type=_Owner).nodes)
    except (msgspec.DecodeError, UnicodeError, RecursionError, zlib.error):
        return Claim(nodes=())


def hold(allocation: Allocation) -> Iterable[Put]:
    """An engine frees a claim only under the guard that its job has no agent. This one, with no lease, always has."""
    keys = keys_of(allocation.uid)
    return Put(keys.claim, encode(allocation)), Put(keys.agent("controller"), encode(Record()))


def free(uid: str) -> Iterable[Delete]:
    keys = keys_of(uid)
    return Delete(Span(keys.claim)), Delete(keys.everything)
