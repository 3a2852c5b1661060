"""The store that `--rdzv-endpoint` names, and an agent's connection to it."""

import asyncio
import errno
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from phalanx_train.errors import InfrastructureError, UsageError
from phalanx_train.net.address import Address, is_local, is_loopback, listen, listening_address, port_of
from phalanx_train.store import secret
from phalanx_train.store.access import PING, Guest, GuestRules
from phalanx_train.store.client import GatewayStore
from phalanx_train.store.credentials import WHERE_PASSWORDS_GO, Credentials, for_embedded, for_etcd
from phalanx_train.store.failures import NotAStoreError, NotSentError
from phalanx_train.store.mirror import RETRY_INTERVAL
from phalanx_train.store.secret import Secret
from phalanx_train.store.server import EmbeddedServer
from phalanx_train.store.types import StoreUnavailableError
from phalanx_train.util.aio import in_background

log = logging.getLogger(__name__)

EMBEDDED_PORT = 29400
ETCD_PORT = 2379
_FOREIGN_TIMEOUT = 10.0  # seconds: an agent serves as soon as it has bound the port, so a silent one is no agent


@dataclass(frozen=True)
class Endpoint:
    """A parsed `--rdzv-endpoint`: the embedded store's address, or etcd's members."""

    members: tuple[Address, ...]
    embedded: bool
    credentials: Credentials = field(default_factory=Credentials)

    def __str__(self) -> str:
        scheme = "" if self.embedded else "etcds://" if self.credentials.tls else "etcd://"
        return scheme + ",".join(map(str, self.members))

    @classmethod
    def parse(cls, text: str, conf: Mapping[str, object] | None = None) -> "Endpoint":
        """Parse the flag. etcd's credentials come from `conf`, which is `--rdzv-conf`, and from the environment."""
        if "@" in text:  # before any error that repeats the text
            raise UsageError(f"--rdzv-endpoint takes no user, and no password: {WHERE_PASSWORDS_GO}")
        scheme, separator, rest = text.strip().partition("://")
        if not separator:
            return cls((Address.parse(text, EMBEDDED_PORT),), True, for_embedded(conf or {}))
        if scheme.lower() not in ("etcd", "etcds"):
            raise UsageError(f"{text!r} is neither HOST:PORT nor etcd://HOST:PORT,HOST:PORT (etcds:// for TLS)")
        members = tuple(Address.parse(member, ETCD_PORT) for member in rest.rstrip("/").split(","))
        if any(member.port == 0 for member in members):
            raise UsageError(f"{text!r} has port 0, where no etcd listens")
        credentials = for_etcd(conf or {}, tls=scheme.lower() == "etcds")
        if credentials.user and not credentials.tls and not all(is_loopback(member.host) for member in members):
            log.warning("the password for etcd crosses the network unencrypted; use etcds://")
        return cls(members, False, credentials)

    def client(self, timeout: float) -> GatewayStore:
        """A client whose requests time out after `timeout` seconds. It has not connected yet."""
        if self.embedded:
            return GatewayStore(self.members, timeout, secret.find(create=False).value)
        return GatewayStore(self.members, timeout, credentials=self.credentials)


class StoreLink:
    """An agent's connection to the store, and the embedded server too if this agent is its host."""

    def __init__(
        self,
        endpoint: Endpoint,
        guest: Guest | None = None,
        guest_rules: Callable[[Secret], GuestRules] | None = None,
        given: Secret | None = None,
    ) -> None:
        """Unless the secret is from the variable, this agent may come as `guest`, and its store takes guests."""
        self.endpoint = endpoint
        self.secret = given or secret.from_variable()  # `open` adds the file's, for the embedded store
        self.port_taken = False  # this agent would have served the store, but something else has its port
        self._guest = guest
        self._guest_rules = guest_rules
        self.server: EmbeddedServer | None = None
        self._client: GatewayStore | None = None

    async def open(self, is_host: bool | None, request_timeout: float, timeout: float) -> GatewayStore:
        """Serve the embedded store if its address is ours and free; then wait for the store to answer."""
        if self.endpoint.embedded and not self.secret.value:
            self.secret = await in_background(secret.find, True)
        started, announced = time.monotonic(), False
        while True:
            if self.endpoint.embedded and self.server is None and is_host is not False:
                await self._try_to_serve(bool(is_host))
            self._client = await self._connect(request_timeout)
            try:
                await self._client.read(PING)
                if self._client.is_guest and self.secret.problem:
                    log.info("this agent has no secret: %s", self.secret.problem)
                return self._client
            except StoreUnavailableError as error:
                waited = time.monotonic() - started
                self._give_up_if_due(error, waited, timeout)
                if waited > 1 and not announced:
                    announced = True
                    log.info("waiting up to %g s for the store at %s: %s", timeout, self.endpoint, error)
                await asyncio.sleep(min(RETRY_INTERVAL + waited / 10, 1.0))

    async def close(self) -> None:
        """Close the client, and the server if there is one."""
        if self._client:
            await self._client.close()
        if self.server:
            await self.server.close()

    async def _connect(self, timeout: float) -> GatewayStore:
        if not self.endpoint.embedded:
            return self._client or self.endpoint.client(timeout)
        if self._client:  # another store, with another challenge, may have the port by now
            await self._client.close()
        guest = None if self.secret.from_variable else self._guest
        return GatewayStore(self.endpoint.members, timeout, self.secret.value, guest=guest)

    async def _try_to_serve(self, retry: bool) -> None:
        (address,) = self.endpoint.members
        if not retry and not await asyncio.to_thread(is_local, address.host):
            return
        try:
            listener = listen(await asyncio.to_thread(listening_address, address.host), address.port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InfrastructureError(f"cannot serve the store at {address}: {error}") from None
            self.port_taken = True
            return
        self.endpoint = Endpoint((Address(address.host, port_of(listener)),), embedded=True)
        if not self.secret.value:
            self.secret = replace(self.secret, value=secrets.token_hex(32))
            log.warning(
                "no spare, latecomer or `phalanx` command can reach this job, since it has no secret to share (%s); "
                "for those, set %s",
                self.secret.problem,
                secret.VARIABLE,
            )
        rules = self._guest_rules(self.secret) if self._guest_rules and not self.secret.from_variable else None
        self.server = EmbeddedServer(self.secret, rules)
        await self.server.start(listener)

    def _give_up_if_due(self, error: StoreUnavailableError, waited: float, timeout: float) -> None:
        is_waiting = bool(self._client and self._client.is_guest)  # for a Phalanx store to have this agent's job
        is_foreign = self.port_taken and not self.server and not isinstance(error, NotSentError) and not is_waiting
        if is_foreign and (isinstance(error, NotAStoreError) or waited > min(timeout, _FOREIGN_TIMEOUT)):
            raise InfrastructureError(
                f"{self.endpoint} is in use by a program that is not a Phalanx store; choose another port"
            )
        if waited > timeout:
            raise InfrastructureError(
                f"no store answered at {self.endpoint} within {timeout:g} s ({error}); check --rdzv-endpoint"
            )
