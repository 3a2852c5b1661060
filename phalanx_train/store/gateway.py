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
    """Raises ValueError for anything but a `kind`."""
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


class Header(Struct):
    cluster_id: str = ""
    revision: int = 0


class Error(Struct):
    message: str = ""
    code: int = 0


class Range(Struct, omit_defaults=True):
    key: bytes
    range_end: bytes = b""

    @property
    def span(self) -> Span:
        return Span(self.key.decode(), self.range_end.decode())


def bounds(span: Span) -> tuple[bytes, bytes]:
    return span.start.encode(), span.end.encode()


class KeyValue(Struct):
    key: bytes
    value: bytes = b""
    mod_revision: int = 0


class Response(Struct):
    header: Header


class Login(Struct):
    name: str
    password: str

    def __repr__(self) -> str:
        return f"Login({self.name!r})"


class LoginResponse(Response):
    token: str


class TextMessage(Struct):
    """The request and the answer of the calls under `phalanx/`, which only the embedded store has."""

    text: str = ""


class RangeResponse(Response):
    kvs: list[KeyValue] = []


class Compare(Range, kw_only=True):
    target: Literal["MOD"]
    result: Literal["EQUAL", "LESS"]
    mod_revision: int


class PutRequest(Struct):
    key: bytes
    value: bytes = b""
    lease: int = 0


class Operation(Struct, omit_defaults=True):
    request_put: PutRequest | None = None
    request_delete_range: Range | None = None


class TxnRequest(Struct, forbid_unknown_fields=True):
    compare: list[Compare] = []
    success: list[Operation] = []


class TxnResponse(Response):
    succeeded: bool = False


class Lease(Struct):
    id: int = field(name="ID", default=0)
    ttl: int = field(name="TTL", default=0)


class LeaseResponse(Response):
    id: int = field(name="ID", default=0)
    ttl: int = field(name="TTL", default=0)


class RenewResponse(Struct):
    result: LeaseResponse | None = None
    error: Error | None = None


class Compaction(Struct):
    revision: int


class WatchCreate(Range):
    start_revision: int = 0


class WatchRequest(Struct):
    create_request: WatchCreate


class WatchEvent(Struct, omit_defaults=True):
    kv: KeyValue
    type: Literal["PUT", "DELETE"] = "PUT"


class WatchResult(Response, omit_defaults=True):
    created: bool = False
    canceled: bool = False
    compact_revision: int = 0
    events: list[WatchEvent] = []
    cancel_reason: str = ""


class WatchResponse(Struct, omit_defaults=True):
    result: WatchResult | None = None
    error: Error | None = None


def txn_to_wire(txn: types.Txn) -> TxnRequest:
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
    kv = KeyValue(change.key.encode(), change.value or b"", change.revision)
    return WatchEvent(kv, "DELETE" if change.value is None else "PUT")


def change_from_wire(event: WatchEvent) -> types.Change:
    value = None if event.type == "DELETE" else event.kv.value
    return types.Change(event.kv.key.decode(errors="replace"), value, event.kv.mod_revision)
