import asyncio
import contextlib
import secrets

import pytest

from phalanx_train.net.address import Address, listen, port_of
from phalanx_train.store.client import GatewayStore
from phalanx_train.store.mirror import Mirror
from phalanx_train.store.secret import Secret
from phalanx_train.store.server import EmbeddedServer
from phalanx_train.store.types import Span
from phalanx_train.util.aio import Notifier
from tests.harness.machine import TIMEOUT

SECRET = "of the tests"
_embedded = set()  # while one is served, clients offer a secret


@contextlib.asynccontextmanager
async def embedded(secret=SECRET, port=0, guests=None):
    server, listener = EmbeddedServer(Secret(secret), guests), listen("127.0.0.1", port)
    await server.start(listener)
    _embedded.add(address := Address("127.0.0.1", port_of(listener)))
    try:
        yield address
    finally:
        _embedded.discard(address)
        await server.close()


@pytest.fixture(params=["embedded", "etcd"])
async def address(request, etcd):
    if request.param == "etcd":
        yield Address("127.0.0.1", etcd.ports[0])
    else:
        async with embedded() as served:
            yield served


@pytest.fixture
async def connect():
    async with contextlib.AsyncExitStack() as stack:

        def make(*members, timeout=TIMEOUT, secret=SECRET, guest=None):
            store = GatewayStore(members, timeout, secret if _embedded else None, guest=guest)
            stack.push_async_callback(store.close)
            return store

        yield make


@pytest.fixture
async def store(connect, address):
    return connect(address)


@pytest.fixture
def root():
    return f"/{secrets.token_hex(4)}/"


class Follower:
    """A running mirror, and what a caller would have made of its reports."""

    def __init__(self, store, root):
        self.values, self._notifier = {}, Notifier()
        self.task = asyncio.create_task(Mirror(store, Span.prefix(root), self._apply).run())
        self._root = root

    def _apply(self, changes):
        self.values |= {change.key.removeprefix(self._root): change.value for change in changes}
        self.values = {key: value for key, value in self.values.items() if value is not None}
        self._notifier.notify()

    async def shows(self, **values):
        assert await self._notifier.until(lambda: self.values == values, TIMEOUT), self.values


@pytest.fixture
async def follow(connect, root):
    followers = []

    def make(store):
        followers.append(Follower(store, root))
        return followers[-1]

    yield make
    for follower in followers:
        follower.task.cancel()
    await asyncio.gather(*(follower.task for follower in followers), return_exceptions=True)
