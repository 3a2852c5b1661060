"""The part of etcd's JSON gateway that Phalanx speaks, as client and as embedded server.

Only messages that etcd 3.4 to 3.6 share are here. etcd writes integers as strings and leaves out
every field that has its zero value, so each field has a default and decoding is not strict.
"""

from typing import Literal, TypeVar

import msgspec
from msgspec import Struct, field

from phalanx_train.store import types
from phalanx_train.store.types import Span

T = TypeVar("T")

# gRPC status codes, which the gateway passes on.
INVALID_ARGUMENT = 3
NOT_FOUND = 5
RESOURCE_EXHAUSTED = 8
FAILED_PRECONDITION = 9
UNAVAILABLE = 14
UNAUTHENTICATED = 16

INCARNATION_HEADER = "Phalanx-Store"
TOKEN_HEADER = "Authorization"


def decode(data: bytes, kind: type[T]) -> T:
    """Decode JSON as a `kind`, or raise ValueError."""
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


class Header(Struct):
    """What every response says: which store answers, and its revision."""

    cluster_id: str = ""
    revision: int = 0


class Error(Struct):
    """A refusal, with its gRPC status code."""

    message: str = ""
    code: int = 0


class Range(Struct, omit_defaults=True):
    """A request to read or delete one key, or the keys up to `range_end`."""

    key: bytes
    range_end: bytes = b""

    @property
    def span(self) -> Span:
        """The same keys, as a `Span`."""
        return Span(self.key.decode(), self.range_end.decode())


def bounds(span: Span) -> tuple[bytes, bytes]:
    """A span as the `key` and `range_end` of a `Range`."""
    return span.start.encode(), span.end.encode()


class KeyValue(Struct):
    """A key, its value, and the revision of its last write."""

    key: bytes
    value: bytes = b""
    mod_revision: int = 0


class Response(Struct):
    """The base of the responses, and the whole of some."""

    header: Header


class Login(Struct):
    """A request for a token. Its `repr` leaves the password out."""

    name: str
    password: str

    def __repr__(self) -> str:
        return f"Login({self.name!r})"


class LoginResponse(Response):
    """The token to send with later requests."""

    token: str


class TextMessage(Struct):
    """The request and the answer of the calls under `phalanx/`, which only the embedded store has."""

    text: str = ""


class RangeResponse(Response):
    """The entries that a `Range` has read."""

    kvs: list[KeyValue] = []


class Compare(Range, kw_only=True):
    """A transaction's guard, on the revision of the last write to a range."""

    target: Literal["MOD"]
    result: Literal["EQUAL", "LESS"]
    mod_revision: int


class PutRequest(Struct):
    """A write of one key, under a lease unless that is 0."""

    key: bytes
    value: bytes = b""
    lease: int = 0


class Operation(Struct, omit_defaults=True):
    """One write of a transaction: a put or a delete."""

    request_put: PutRequest | None = None
    request_delete_range: Range | None = None


class TxnRequest(Struct, forbid_unknown_fields=True):
    """A transaction: its guards, and the writes to apply if they all hold."""

    compare: list[Compare] = []
    success: list[Operation] = []


class TxnResponse(Response):
    """Whether a transaction's guards held."""

    succeeded: bool = False


class Lease(Struct):
    """A request to grant a lease of `ttl` seconds, or to renew or revoke the lease `id`."""

    id: int = field(name="ID", default=0)
    ttl: int = field(name="TTL", default=0)


class LeaseResponse(Response):
    """A lease and its seconds to live, which are 0 if it has expired."""

    id: int = field(name="ID", default=0)
    ttl: int = field(name="TTL", default=0)


class RenewResponse(Struct):
    """The answer to a renewal. It is wrapped, because etcd serves that call as a stream."""

    result: LeaseResponse | None = None
    error: Error | None = None


class Compaction(Struct):
    """A request to discard the history before a revision."""

    revision: int


class WatchCreate(Range):
    """The keys to watch, and the first revision to report."""

    start_revision: int = 0


class WatchRequest(Struct):
    """A request to start a watch."""

    create_request: WatchCreate


class WatchEvent(Struct, omit_defaults=True):
    """One change of one key."""

    kv: KeyValue
    type: Literal["PUT", "DELETE"] = "PUT"


class WatchResult(Response, omit_defaults=True):
    """One message of a watch: that it has started, that it has ended, or some changes."""

    created: bool = False
    canceled: bool = False
    cancel_reason: str = ""
    compact_revision: int = 0
    events: list[WatchEvent] = []


class WatchResponse(Struct, omit_defaults=True):
    """One line of a watch's stream."""

    result: WatchResult | None = None
    error: Error | None = None


def txn_to_wire(txn: types.Txn) -> TxnRequest:
    """A transaction as the gateway takes it."""
    return TxnRequest(
        [Compare(*bounds(g.span), target="MOD", result=g.test, mod_revision=g.revision) for g in txn.guards],
        [
            Operation(request_put=PutRequest(write.key.encode(), write.value, write.lease))
            if isinstance(write, types.Put)
            else Operation(request_delete_range=Range(*bounds(write.span)))
            for write in txn.writes
        ],
    )


def txn_from_wire(txn: TxnRequest) -> types.Txn:
    """The inverse of `txn_to_wire`. Raises ValueError for an operation of another kind."""
    writes: list[types.Put | types.Delete] = []
    for operation in txn.success:
        if put := operation.request_put:
            writes.append(types.Put(put.key.decode(), put.value, put.lease))
        elif delete := operation.request_delete_range:
            writes.append(types.Delete(delete.span))
        else:
            raise ValueError("an operation must be a put or a delete")
    return types.Txn(tuple(types.Guard(c.span, c.result, c.mod_revision) for c in txn.compare), tuple(writes))


def change_to_wire(change: types.Change) -> WatchEvent:
    """A change as a watch reports it."""
    kv = KeyValue(change.key.encode(), change.value or b"", change.revision)
    return WatchEvent(kv, "DELETE" if change.value is None else "PUT")


def change_from_wire(event: WatchEvent) -> types.Change:
    """The inverse of `change_to_wire`."""
    value = None if event.type == "DELETE" else event.kv.value
    return types.Change(event.kv.key.decode(errors="replace"), value, event.kv.mod_revision)
