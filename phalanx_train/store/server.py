"""The embedded store: a `MemoryStore` behind etcd's JSON gateway, served by one agent."""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from phalanx_train.store import gateway
from phalanx_train.store.access import Guest, GuestRules, SecretError, caller_answer, how_to_give, store_answer
from phalanx_train.store.memory import MemoryStore
from phalanx_train.store.secret import VARIABLE, Secret, matches
from phalanx_train.store.types import (
    MAX_REQUEST_BYTES,
    CompactedError,
    LeaseLostError,
    Put,
    StoreError,
    StoreUnavailableError,
)
from phalanx_train.util.aio import Notifier

log = logging.getLogger(__name__)

MAX_TTL = 24 * 3600
_TCP_STORE_GREETING = b"\0\xce\xf7\x85\x3c"  # how a client of torch's TCPStore begins

OnStream = Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]


class _ConnectionRouter(asyncio.Protocol):
    """Hands each connection to the HTTP server, except that of a caller that takes us for torchrun's store."""

    def __init__(self, http: Callable[[], asyncio.Protocol], on_torch_client: OnStream) -> None:
        self._http = http
        self._on_torch_client = on_torch_client

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        is_torch = data.startswith(_TCP_STORE_GREETING)
        handler = (
            asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._on_torch_client) if is_torch else self._http()
        )
        self._transport.set_protocol(handler)
        handler.connection_made(self._transport)
        handler.data_received(data)


class EmbeddedServer:
    """An HTTP server for the part of etcd's API that Phalanx uses. Nothing is written to disk."""

    def __init__(self, secret: Secret, guests: GuestRules | None = None) -> None:
        """Without rules for `guests`, every caller needs the secret."""
        assert secret.value
        self.on_torch_client: OnStream = lambda _, writer: writer.close()
        self._store = MemoryStore()
        self._listening: asyncio.Server | None = None
        self._secret = secret
        self._challenge = secrets.token_hex(16)
        self._answer = caller_answer(secret.value, self._challenge)
        self._guests = guests
        self._guest_leases: dict[int, Guest] = {}  # of the guests that are not members
        self._incarnation = str(secrets.randbits(63))
        self._leases: dict[int, tuple[int, asyncio.TimerHandle]] = {}
        self._changed = Notifier()
        self._warned = False
        self._calls: dict[str, tuple[type, Callable[[Any], msgspec.Struct]]] = {
            "/v3/kv/range": (gateway.Range, self._range),
            "/v3/kv/txn": (gateway.TxnRequest, self._txn),
            "/v3/kv/compaction": (gateway.Compaction, self._compact),
            "/v3/lease/grant": (gateway.Lease, self._grant),
            "/v3/lease/keepalive": (gateway.Lease, self._renew),
            "/v3/lease/revoke": (gateway.Lease, self._revoke),
            "/v3/phalanx/prove": (gateway.TextMessage, self._prove),
        }
        self._runner = web.AppRunner(
            self._application(self._handle),
            access_log=None,
            logger=self._quiet_logger(),
            handler_cancellation=True,
            shutdown_timeout=0.05,
        )

    async def start(self, listener: socket.socket) -> None:
        """Begin to serve on a listening socket."""
        await self._runner.setup()
        http = self._runner.server
        assert http
        self._listening = await asyncio.get_running_loop().create_server(
            lambda: _ConnectionRouter(http, self.on_torch_client), sock=listener, backlog=4096
        )

    async def until_no_leases(self, timeout: float | None) -> None:
        """Wait until no lease is left, which is when the last agent has gone."""
        await self._changed.until(lambda: not self._leases, timeout)

    async def close(self) -> None:
        """Stop serving."""
        for _, timer in self._leases.values():
            timer.cancel()
        if self._listening:
            self._listening.close()
        await self._runner.cleanup()

    @staticmethod
    def _application(handler: Callable[[web.Request], Awaitable[web.StreamResponse]]) -> web.Application:
        application = web.Application(client_max_size=2 * MAX_REQUEST_BYTES)  # room for base64
        application.router.add_route("*", "/{path:.*}", handler)
        return application

    def _quiet_logger(self) -> logging.Logger:
        """aiohttp logs a traceback for each request that is not HTTP. Say it once, in a line."""

        def report(record: logging.LogRecord) -> bool:
            if record.levelno >= logging.WARNING:
                self._warn_once(type(record.exc_info[1]).__name__ if record.exc_info else record.getMessage())
            return False

        logger = logging.Logger("aiohttp")
        logger.addFilter(report)
        return logger

    def _warn_once(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("the embedded store refused a request (%s); others will go unreported", problem)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if request.headers.get(gateway.INCARNATION_HEADER, "") not in ("", self._incarnation):
            return _refusal(gateway.FAILED_PRECONDITION, "this is not the store that the job started on")
        if request.path == "/v3/phalanx/challenge":
            return web.Response(body=msgspec.json.encode(gateway.TextMessage(self._challenge)))
        try:
            guest = self._identify(request.headers.get(gateway.TOKEN_HEADER, ""))
            body = await request.read()
            if request.path == "/v3/watch":
                return await self._watch(request, gateway.decode(body, gateway.WatchRequest).create_request, guest)
            return web.Response(body=msgspec.json.encode(self._call(request.path, body, guest)))
        except SecretError as error:
            if request.path != "/v3/phalanx/prove":  # this is how a guest learns that its secret is not ours
                self._warn_once(f"{request.remote} does not have the secret")
            return _refusal(gateway.UNAUTHENTICATED, str(error))
        except StoreUnavailableError as error:
            return _refusal(gateway.UNAVAILABLE, str(error))
        except LeaseLostError as error:
            return _refusal(gateway.NOT_FOUND, str(error))
        except web.HTTPRequestEntityTooLarge:
            return _refusal(gateway.INVALID_ARGUMENT, "request is too large")
        except (StoreError, ValueError) as error:
            self._warn_once(ascii(str(error))[1:-1][:200])
            return _refusal(gateway.INVALID_ARGUMENT, str(error))

    def _identify(self, token: str) -> Guest | None:
        """The guest that sent `token`; None for a caller that has the secret."""
        if matches(token, self._answer):
            return None
        if self._guests and (guest := Guest.parse(token)):
            return guest
        raise SecretError(f"{VARIABLE} is missing, or is not this store's: {how_to_give(self._secret)}")

    def _call(self, path: str, body: bytes, guest: Guest | None) -> msgspec.Struct:
        if guest and self._guests and self._guests.is_member(guest):
            if path == "/v3/phalanx/key":
                return gateway.TextMessage(self._guests.key(guest))
            guest = None
        if guest:
            return self._call_as_guest(path, body, guest)
        if path not in self._calls:
            raise ValueError("no such call")
        kind, call = self._calls[path]
        return call(gateway.decode(body, kind))

    def _call_as_guest(self, path: str, body: bytes, guest: Guest) -> msgspec.Struct:
        rules = self._check_entry(guest)
        match path:
            case "/v3/kv/range":
                rules.check_read(guest, (read := gateway.decode(body, gateway.Range)).span)
                return self._range(read)
            case "/v3/kv/txn":
                txn = gateway.txn_from_wire(request := gateway.decode(body, gateway.TxnRequest))
                rules.check_txn(guest, txn)
                if any(isinstance(put, Put) and self._guest_leases.get(put.lease) != guest for put in txn.writes):
                    raise LeaseLostError("requested lease not found")
                return self._txn(request)
            case "/v3/lease/grant":
                granted = self._grant(gateway.decode(body, gateway.Lease))
                self._guest_leases[granted.id] = guest
                return granted
            case "/v3/lease/keepalive" | "/v3/lease/revoke":
                if self._guest_leases.get((lease := gateway.decode(body, gateway.Lease)).id) != guest:
                    raise LeaseLostError("requested lease not found")
                return self._calls[path][1](lease)
        raise SecretError(f"this call needs the store's secret: {how_to_give(self._secret)}")

    def _check_entry(self, guest: Guest) -> GuestRules:
        assert self._guests
        self._guests.check_entry(guest, self._guest_leases.values())
        return self._guests

    def _settle_guests(self, rules: GuestRules) -> None:
        """Stop restricting the guests that have become members, and revoke the leases of the refused.

        This happens in the same step as the transaction that decided it, so that no refused guest is ever seen as a
        spare.
        """
        for lease, guest in list(self._guest_leases.items()):
            if rules.is_member(guest):
                del self._guest_leases[lease]
            elif rules.is_refused(guest):
                self._revoke(gateway.Lease(lease))

    def _prove(self, challenge: gateway.TextMessage) -> gateway.TextMessage:
        return gateway.TextMessage(store_answer(self._secret.value, challenge.text))

    def _header(self) -> gateway.Header:
        return gateway.Header(self._incarnation, self._store.revision)

    def _range(self, request: gateway.Range) -> gateway.RangeResponse:
        entries = self._store.read(request.span).entries
        kvs = [gateway.KeyValue(entry.key.encode(), entry.value, entry.revision) for entry in entries]
        return gateway.RangeResponse(self._header(), kvs)

    def _txn(self, request: gateway.TxnRequest) -> gateway.TxnResponse:
        txn = gateway.txn_from_wire(request)
        succeeded = self._store.transact(txn) is not None
        answer = gateway.TxnResponse(self._header(), succeeded)
        if succeeded and self._guests and self._guests.observe(txn):
            self._settle_guests(self._guests)
        self._changed.notify()
        return answer

    def _compact(self, request: gateway.Compaction) -> gateway.Response:
        self._store.compact(request.revision)
        return gateway.Response(self._header())

    def _grant(self, request: gateway.Lease) -> gateway.LeaseResponse:
        if not 0 < request.ttl <= MAX_TTL:
            raise ValueError(f"a lease's TTL must be from 1 to {MAX_TTL} seconds")
        return self._start_timer(self._store.grant(), request.ttl)

    def _renew(self, request: gateway.Lease) -> gateway.RenewResponse:
        if request.id not in self._leases:
            return gateway.RenewResponse(gateway.LeaseResponse(self._header(), request.id))
        ttl, timer = self._leases[request.id]
        timer.cancel()
        return gateway.RenewResponse(self._start_timer(request.id, ttl))

    def _start_timer(self, lease: int, ttl: int) -> gateway.LeaseResponse:
        self._leases[lease] = ttl, asyncio.get_running_loop().call_later(ttl, self._revoke, gateway.Lease(lease))
        return gateway.LeaseResponse(self._header(), lease, ttl)

    def _revoke(self, request: gateway.Lease) -> gateway.Response:
        if request.id not in self._leases:
            raise LeaseLostError("requested lease not found")
        self._leases.pop(request.id)[1].cancel()
        self._guest_leases.pop(request.id, None)
        self._store.revoke(request.id)
        self._changed.notify()
        return gateway.Response(self._header())

    async def _watch(self, request: web.Request, watch: gateway.WatchCreate, guest: Guest | None) -> web.StreamResponse:
        span, rules = watch.span, self._guests
        if guest and rules and not rules.is_member(guest):
            self._check_entry(guest).check_read(guest, span)
        seen = watch.start_revision - 1 if watch.start_revision > 0 else self._store.revision
        seen = max(seen, 1)  # an empty store is at revision 1
        response = web.StreamResponse()

        async def send(**result: Any) -> None:
            answer = gateway.WatchResponse(gateway.WatchResult(self._header(), **result))
            await response.write(msgspec.json.encode(answer) + b"\n")

        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await send(created=True)
            try:
                while True:
                    while self._store.revision <= seen:
                        await self._changed.wait()
                    if guest and rules and rules.is_refused(guest):
                        break
                    changes, seen = self._store.changes(span, seen), self._store.revision
                    if changes:
                        await send(events=[gateway.change_to_wire(change) for change in changes])
            except CompactedError:
                await send(canceled=True, compact_revision=seen + 2)
        return response


def _refusal(code: int, message: str) -> web.Response:
    return web.Response(status=400, body=msgspec.json.encode(gateway.Error(message, code)))
