"""The client for both etcd and the embedded store. It uses etcd's JSON gateway, and fails over between members."""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, TypeVar

import aiohttp
import msgspec

from phalanx_train.errors import UsageError
from phalanx_train.net.address import Address
from phalanx_train.store import failures, gateway
from phalanx_train.store.access import Guest, SecretError, caller_answer, store_answer
from phalanx_train.store.credentials import Credentials
from phalanx_train.store.failures import (
    CredentialsError,
    DeniedError,
    NotAStoreError,
    NotSentError,
    NoUsersError,
    RefusedError,
    StaleTokenError,
)
from phalanx_train.store.secret import matches
from phalanx_train.store.types import (
    Change,
    CompactedError,
    Entry,
    LeaseLostError,
    Snapshot,
    Span,
    StoreError,
    StoreLostError,
    StoreUnavailableError,
    Txn,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_RESPONSE_BYTES = 256 << 20
_LOGIN_TIMEOUT = 30.0
DENIAL_PAUSE = 2.0  # seconds for which a refused password is not offered again


class GatewayStore:
    """A `Store` that stays with one member until it fails, and then moves to the next."""

    def __init__(
        self,
        members: Sequence[Address],
        timeout: float,
        secret: str | None = None,
        credentials: Credentials | None = None,
        guest: Guest | None = None,
    ) -> None:
        """`credentials` are for etcd. The embedded store is offered `secret`, and `guest` if it refuses that."""
        self.is_guest = False
        self._secret = secret
        self._guest = guest
        self._members = members
        self._current = 0
        self._timeout = timeout
        self._incarnation = ""
        self._watches: set[aiohttp.ClientResponse] = set()
        self._credentials = credentials
        self._loaded_at = time.monotonic()
        self._tokens = Tokens(self._log_in if secret is None else self._answer_challenge)
        self._has_written = False
        self._denials: set[str] = set()
        # Without this header, a member that has lost its quorum leaves watches open and silent.
        headers = {"Grpc-Metadata-hasleader": "true"}
        self._session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout())

    async def read(self, span: Span) -> Snapshot:
        """The entries in `span`, and the revision at which they were read."""
        answer = await self._call("kv/range", gateway.Range(*gateway.bounds(span)), gateway.RangeResponse)
        entries = (Entry(kv.key.decode(errors="replace"), kv.value, kv.mod_revision) for kv in answer.kvs)
        return Snapshot(answer.header.revision, tuple(entries))

    async def transact(self, txn: Txn) -> int | None:
        """Apply `txn`, and return the new revision; None if a guard failed.

        It is sent to another member only if it has certainly not reached the first.
        """
        answer = await self._call("kv/txn", gateway.txn_to_wire(txn), gateway.TxnResponse, NotSentError)
        self._has_written = True
        return answer.header.revision if answer.succeeded else None

    async def grant(self, ttl: int) -> int:
        """Make a lease of `ttl` seconds, and return its id."""
        return (await self._call("lease/grant", gateway.Lease(ttl=ttl), gateway.LeaseResponse)).id

    async def renew(self, lease: int) -> None:
        """Restart the lease's clock, or raise `LeaseLostError`."""
        answer = await self._call("lease/keepalive", gateway.Lease(lease), gateway.RenewResponse)
        if answer.result is None or answer.result.ttl <= 0:
            raise LeaseLostError("the lease has expired")

    async def revoke(self, lease: int) -> None:
        """End the lease now, if it has not ended."""
        with contextlib.suppress(LeaseLostError):
            await self._call("lease/revoke", gateway.Lease(lease), gateway.Response)

    async def compact(self, revision: int) -> None:
        """Discard history. Phalanx never does this to an etcd, which other programs may share."""
        await self._call("kv/compaction", gateway.Compaction(revision), gateway.Response)

    async def vault_key(self) -> str:
        """The key to the job's vaults. A guest of the embedded store gets it once it is in the first gang."""
        return (await self._call("phalanx/key", gateway.TextMessage(), gateway.TextMessage)).text

    async def watch(self, span: Span, after: int) -> AsyncGenerator[list[Change], None]:
        """Yield the changes in `span` after a revision, as `Store.watch` describes."""
        request = gateway.WatchRequest(gateway.WatchCreate(*gateway.bounds(span), after + 1))
        for _ in range(2):  # a token is checked only as the watch is made
            try:
                async with contextlib.aclosing(self._watch_once(request)) as watch:
                    async for changes in watch:
                        yield changes
            except StaleTokenError as error:
                stale = error
            except DeniedError as denial:
                raise self._classify(denial) from None
        raise NotSentError(str(stale))

    async def close(self) -> None:
        """Cancel any login, and close the connections."""
        await self._tokens.close()
        await self._session.close()

    async def _watch_once(self, request: gateway.WatchRequest) -> AsyncGenerator[list[Change], None]:
        async with self._failing_over() as member, asyncio.timeout(self._timeout):
            response = await self._post(member, "watch", request, await self._token(member))
        self._watches.add(response)
        try:
            if member != self._members[self._current]:  # no request goes there any more, so none would find it frozen
                raise StoreUnavailableError(f"{member} was given up while a watch was being made")
            async for result in self._results(member, response):
                if result.compact_revision:
                    raise CompactedError(f"the store has compacted revisions before {result.compact_revision}")
                if result.cancel_reason:
                    raise self._refusal(member, response, gateway.Error(result.cancel_reason))
                if result.canceled:
                    break
                yield [gateway.change_from_wire(event) for event in result.events]
            raise StoreUnavailableError(f"{member} ended the watch")
        finally:
            self._watches.discard(response)
            response.close()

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
                    raise self._refusal(member, response, answer.error or gateway.Error())
            yield answer.result

    async def _call(
        self,
        path: str,
        request: msgspec.Struct,
        kind: type[T],
        repeat_after: type[StoreUnavailableError] = StoreUnavailableError,
    ) -> T:
        """Ask each member in turn, for as long as the failure is one after which asking again is safe."""
        denial: DeniedError | None = None
        for _ in self._members:
            try:
                return await self._call_member(path, request, kind)
            except DeniedError as error:
                denial = error
            except repeat_after as error:
                failure = error
        raise self._classify(denial) if denial else failure

    async def _call_member(self, path: str, request: msgspec.Struct, kind: type[T]) -> T:
        for _ in range(2):
            try:
                return await self._call_once(path, request, kind)
            except StaleTokenError as error:
                stale = error
        raise NotSentError(str(stale))

    async def _call_once(self, path: str, request: msgspec.Struct, kind: type[T]) -> T:
        async with self._failing_over() as member, asyncio.timeout(self._timeout):
            response = await self._post(member, path, request, await self._token(member))
            answer = gateway.decode(await _body(response), kind)
            if isinstance(answer, gateway.RenewResponse) and answer.error:
                raise self._refusal(member, response, answer.error)
        if isinstance(answer, gateway.Response):
            self._incarnation = self._incarnation or answer.header.cluster_id
            if answer.header.cluster_id != self._incarnation:
                raise StoreLostError(f"{member} is not the store that the job started on")
        return answer

    async def _post(self, member: Address, path: str, request: msgspec.Struct, token: str) -> aiohttp.ClientResponse:
        context = self._credentials.context if self._credentials else None
        response = await self._session.post(
            f"{'https' if context else 'http'}://{member}/v3/{path}",
            data=msgspec.json.encode(request),
            headers={gateway.INCARNATION_HEADER: self._incarnation} | ({gateway.TOKEN_HEADER: token} if token else {}),
            allow_redirects=False,
            ssl=context or True,
        )
        if response.status != 200:
            raise self._refusal(member, response, failures.error_in(member, await _body(response)))
        return response

    async def _token(self, member: Address) -> str:
        needed = self._secret is not None or (self._credentials and self._credentials.user)
        return await self._tokens.get(member) if needed else ""

    async def _answer_challenge(self, member: Address) -> str:
        """Each side proves that it has the secret, the caller first. The caller's answer is then its token."""
        assert self._secret is not None

        async def ask(call: str, text: str, token: str) -> str:
            response = await self._post(member, f"phalanx/{call}", gateway.TextMessage(text), token)
            return gateway.decode(await _body(response), gateway.TextMessage).text

        async with asyncio.timeout(self._timeout):
            try:
                token, challenge = caller_answer(self._secret, await ask("challenge", "", "")), secrets.token_hex(16)
            except (LeaseLostError, ValueError):  # the first is what a "not found" answer becomes
                raise NotAStoreError(f"what answers at {member} is not a store; if it is etcd, write etcd://") from None
            try:
                answer = await ask("prove", challenge, token)
            except SecretError:
                if self._guest is None:
                    raise
                self.is_guest = True
                return self._guest.token
        if not matches(answer, store_answer(self._secret, challenge)):
            raise NotAStoreError(f"what answers at {member} is not a store that has this secret")
        return token

    async def _log_in(self, member: Address) -> str:
        assert self._credentials
        login = gateway.Login(self._credentials.user, self._credentials.password)
        try:
            async with asyncio.timeout(max(self._timeout, _LOGIN_TIMEOUT)):
                response = await self._post(member, "auth/authenticate", login, "")
                return gateway.decode(await _body(response), gateway.LoginResponse).token
        except NoUsersError:
            return ""

    def _refusal(self, member: Address, response: aiohttp.ClientResponse, error: gateway.Error) -> StoreError:
        if self._secret is not None and error.code == gateway.UNAUTHENTICATED:
            return SecretError(f"the store at {member} says: {error.message}")
        refusal = failures.refusal(member, error, self._credentials)
        # Some versions of etcd tell a watch with a stale token only that permission is denied.
        if isinstance(refusal, StaleTokenError) or (isinstance(refusal, DeniedError) and error.code == 0):
            self._tokens.forget(member, response.request_info.headers.get(gateway.TOKEN_HEADER, ""))
        return refusal

    def _classify(self, denial: DeniedError) -> StoreError:
        """The error to raise for a denial.

        Once the credentials have worked, a denial is an outage (rule 8), which renewed files may end.
        """
        if not self._has_written:
            return CredentialsError(str(denial))
        if str(denial) not in self._denials:
            self._denials.add(str(denial))
            log.warning("%s; trying again until that is mended", denial)
        if self._credentials and time.monotonic() > self._loaded_at + DENIAL_PAUSE:
            self._loaded_at = time.monotonic()
            with contextlib.suppress(UsageError):  # they may be half written
                self._credentials = self._credentials.loaded()
        return denial

    @contextlib.asynccontextmanager
    async def _failing_over(self, member: Address | None = None) -> AsyncIterator[Address]:
        """Turn a failure into a `StoreUnavailableError`, and move on to the next member."""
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
            failure = failures.unavailable(member, error, self._credentials, bool(self._incarnation))
            if isinstance(failure, RefusedError):
                # etcd does not answer a token that is newer than its own history, as one restored from a backup.
                self._tokens.forget(member)
            raise failure from None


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


class Tokens:
    """A cache of each member's token. One login at a time goes to a member, and it goes on if its callers give up.

    A login costs etcd a bcrypt. A large job's agents all want one at once, and would never get it if each short timeout
    sent them to the back of the queue.
    """

    def __init__(self, log_in: Callable[[Address], Coroutine[Any, Any, str]]) -> None:
        self._log_in = log_in
        self._tokens: dict[Address, str] = {}
        self._logins: dict[Address, asyncio.Task[str]] = {}

    async def get(self, member: Address) -> str:
        """The member's token, after a login if none is cached."""
        if member in self._tokens:
            return self._tokens[member]
        if member not in self._logins:
            self._logins[member] = asyncio.create_task(self._log_in(member))
            self._logins[member].add_done_callback(functools.partial(self._finished, member))
        login = self._logins[member]
        await asyncio.wait([login])
        if error := login.exception():
            raise error.with_traceback(None)
        return login.result()

    def forget(self, member: Address, token: str | None = None) -> None:
        """Drop the member's token. If a `token` is named, a newer one is kept."""
        if token in (None, self._tokens.get(member)):
            self._tokens.pop(member, None)

    async def close(self) -> None:
        """Cancel the logins that are under way."""
        for login in self._logins.values():
            login.cancel()
        await asyncio.gather(*self._logins.values(), return_exceptions=True)

    def _finished(self, member: Address, login: asyncio.Task[str]) -> None:
        if login.cancelled():
            return
        if isinstance(login.exception(), DeniedError):
            asyncio.get_running_loop().call_later(DENIAL_PAUSE, self._logins.pop, member)
            return
        del self._logins[member]
        if not login.exception():
            self._tokens[member] = login.result()
