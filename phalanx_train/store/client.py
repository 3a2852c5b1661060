"""The one client of both stores: etcd's JSON gateway, with failover between members."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import TypeVar

import aiohttp
import msgspec

from phalanx_train.net.address import Address
from phalanx_train.store import gateway
from phalanx_train.store.types import (
    Change,
    CompactedError,
    Entry,
    LeaseLostError,
    Snapshot,
    Span,
    StoreError,
    StoreFullError,
    StoreLostError,
    StoreUnavailableError,
    Txn,
)

T = TypeVar("T")

MAX_RESPONSE_BYTES = 256 << 20
_REFUSALS: dict[int, type[StoreError]] = {
    gateway.INVALID_ARGUMENT: StoreError,
    gateway.NOT_FOUND: LeaseLostError,
    gateway.RESOURCE_EXHAUSTED: StoreError,
    gateway.FAILED_PRECONDITION: StoreLostError,
    gateway.UNAUTHENTICATED: StoreError,
}


class NotSentError(StoreUnavailableError):
    """No connection could be made, so the request has certainly had no effect."""


class RefusedError(NotSentError):
    """The host is up, and nothing listens on the port."""


class NotAStoreError(StoreUnavailableError):
    """Something answered, but not as a store does."""


class GatewayStore:
    """A `Store` that stays with one member until it fails, and then moves to the next."""

    def __init__(self, members: Sequence[Address], timeout: float, secret: str = "") -> None:
        self._members = members
        self._current = 0
        self._timeout = timeout
        self._incarnation = ""
        self._watches: set[aiohttp.ClientResponse] = set()
        # Without this header, a member that has lost its quorum leaves watches open and silent.
        headers = {"Grpc-Metadata-hasleader": "true"}
        if secret:
            headers[gateway.SECRET_HEADER] = secret.encode().hex()
        self._session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout())

    async def read(self, span: Span) -> Snapshot:
        answer = await self._call("kv/range", gateway.Range(*gateway.bounds(span)), gateway.RangeResponse)
        entries = (Entry(kv.key.decode(errors="replace"), kv.value, kv.mod_revision) for kv in answer.kvs)
        return Snapshot(answer.header.revision, tuple(entries))

    async def transact(self, txn: Txn) -> int | None:
        answer = await self._call("kv/txn", gateway.txn_to_wire(txn), gateway.TxnResponse, NotSentError)
        return answer.header.revision if answer.succeeded else None

    async def grant(self, ttl: int) -> int:
        return (await self._call("lease/grant", gateway.Lease(ttl=ttl), gateway.LeaseResponse)).id

    async def renew(self, lease: int) -> None:
        answer = await self._call("lease/keepalive", gateway.Lease(lease), gateway.RenewResponse)
        if answer.result is None or answer.result.ttl <= 0:
            raise LeaseLostError("the lease has expired")

    async def revoke(self, lease: int) -> None:
        with contextlib.suppress(LeaseLostError):
            await self._call("lease/revoke", gateway.Lease(lease), gateway.Response)

    async def compact(self, revision: int) -> None:
        """Discard history. Phalanx never does this to an etcd, which other programs may share."""
        await self._call("kv/compaction", gateway.Compaction(revision), gateway.Response)

    async def watch(self, span: Span, after: int) -> AsyncGenerator[list[Change], None]:
        request = gateway.Watch(gateway.WatchCreate(*gateway.bounds(span), after + 1))
        async with self._failing_over() as member, asyncio.timeout(self._timeout):
            response = await self._post(member, "watch", request)
        self._watches.add(response)
        try:
            async for result in self._results(member, response):
                if result.compact_revision:
                    raise CompactedError(f"the store has compacted revisions before {result.compact_revision}")
                if result.canceled:
                    break
                yield [gateway.change_from_wire(event) for event in result.events]
            raise StoreUnavailableError(f"{member} ended the watch")
        finally:
            self._watches.discard(response)
            response.close()

    async def close(self) -> None:
        await self._session.close()

    async def _results(self, member: Address, response: aiohttp.ClientResponse) -> AsyncIterator[gateway.WatchResult]:
        pending = bytearray()
        while True:
            async with self._failing_over(member):
                while (end := pending.find(b"\n")) < 0:
                    if not await _read_more(response, pending):
                        return
                answer = gateway.decode(bytes(pending[:end]), gateway.WatchResponse)
                del pending[: end + 1]
                if answer.result is None:
                    raise _error(member, answer.error or gateway.Error())
            yield answer.result

    async def _call(
        self,
        path: str,
        request: msgspec.Struct,
        kind: type[T],
        repeat_after: type[StoreUnavailableError] = StoreUnavailableError,
    ) -> T:
        """Ask each member in turn, for as long as the failure is one after which asking again is safe."""
        for _ in self._members[1:]:
            with contextlib.suppress(repeat_after):
                return await self._call_once(path, request, kind)
        return await self._call_once(path, request, kind)

    async def _call_once(self, path: str, request: msgspec.Struct, kind: type[T]) -> T:
        async with self._failing_over() as member, asyncio.timeout(self._timeout):
            answer = gateway.decode(await _body(await self._post(member, path, request)), kind)
            if isinstance(answer, gateway.RenewResponse) and answer.error:
                raise _error(member, answer.error)
        if isinstance(answer, gateway.Response):
            self._incarnation = self._incarnation or answer.header.cluster_id
            if answer.header.cluster_id != self._incarnation:
                raise StoreLostError(f"{member} is not the store that the job started on")
        return answer

    async def _post(self, member: Address, path: str, request: msgspec.Struct) -> aiohttp.ClientResponse:
        response = await self._session.post(
            f"http://{member}/v3/{path}",
            data=msgspec.json.encode(request),
            headers={gateway.INCARNATION_HEADER: self._incarnation},
            allow_redirects=False,
        )
        if response.status != 200:
            body = await _body(response)
            if path == "watch" or path == "lease/keepalive":  # a stream wraps its error
                with contextlib.suppress(ValueError):
                    if error := gateway.decode(body, gateway.WatchResponse).error:
                        raise _error(member, error)
            raise _error(member, gateway.decode(body, gateway.Error))
        return response

    @contextlib.asynccontextmanager
    async def _failing_over(self, member: Address | None = None) -> AsyncIterator[Address]:
        """Name what went wrong with a member, and leave it."""
        member = member or self._members[self._current]
        try:
            yield member
        except (StoreUnavailableError, aiohttp.ClientError, OSError, ValueError) as error:
            if len(self._members) > 1 and member == self._members[self._current]:
                self._current = (self._current + 1) % len(self._members)
            if isinstance(error, TimeoutError) or len(self._members) > 1:
                # A watch cannot tell a frozen member from a quiet one; only a request can.
                for watch in [w for w in self._watches if (w.url.host, w.url.port) == member]:
                    watch.close()
            raise _unavailable(member, error) from None


async def _read_more(response: aiohttp.ClientResponse, into: bytearray) -> bool:
    chunk = await response.content.readany()
    if len(into) + len(chunk) > MAX_RESPONSE_BYTES:
        raise ValueError(f"its answer is over the limit of {MAX_RESPONSE_BYTES} bytes")
    into += chunk
    return bool(chunk)


async def _body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async with response:
        while await _read_more(response, body):
            pass
    return bytes(body)


def _error(member: Address, error: gateway.Error) -> StoreError:
    kind = _REFUSALS.get(error.code, StoreUnavailableError)
    if "too many requests" in error.message:  # shares its code with a full database, but passes
        kind = StoreUnavailableError
    elif "database space exceeded" in error.message:
        kind = StoreFullError
    return kind(f"the store at {member} says: {error.message or 'an unnamed error'}")


def _unavailable(member: Address, error: Exception) -> StoreUnavailableError:
    match error:
        case StoreUnavailableError():
            return error
        case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
            return RefusedError(f"{member} refused the connection")
        case aiohttp.ClientConnectorError():
            return NotSentError(f"cannot reach {member}: {error.os_error.strerror or error.os_error}")
        case TimeoutError():
            return StoreUnavailableError(f"{member} did not answer in time")
        case ValueError() | aiohttp.ClientResponseError():
            return NotAStoreError(f"what answers at {member} is not a store")
    return StoreUnavailableError(f"the connection to {member} broke")
