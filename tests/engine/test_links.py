"""What an agent reports of its links, against real agent ports on loopback."""

import asyncio
import contextlib
import socket

import pytest

from phalanx_train.checkpoint.transfer import ShardClient
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.engine import detector
from phalanx_train.net.address import port_of
from phalanx_train.net.peers import PeerServer, Pool
from phalanx_train.protocol.records import BrokenLink, Checkpoint, Job, Peer, Phase, Spec
from phalanx_train.util.aio import Notifier, Tasks
from tests.harness.machine import TIMEOUT

KEY = "key"


class Gang:
    """Agent 0's detector, in a gang too large for it to watch all. A port refuses connections until it is opened."""

    def __init__(self, stack, tasks):
        self._sockets = [stack.enter_context(socket.socket()) for _ in range(detector.WATCHED + 2)]
        for sock in self._sockets:
            sock.bind(("127.0.0.1", 0))
        self.peers = [Peer(str(n), str(n), "127.0.0.1", port_of(sock), 1) for n, sock in enumerate(self._sockets)]
        self.reports, self._notifier, self._tasks = [()], Notifier(), tasks
        self.detector = detector.Detector(self.peers[0], tasks, lambda *_: asyncio.sleep(0), self._report)

    def start(self, opened):
        for index in opened:
            self.open(index)
        job = Job(run=1, key=KEY, spec=Spec("0", 1, 1), epoch=1, phase=Phase.RUN, members=tuple(self.peers))
        self.detector.follow(job, KEY)

    def open(self, index):
        self._sockets[index].listen()
        PeerServer(self._sockets[index], str(index), self._tasks).set_key(KEY)

    async def reports_become(self, *links):
        assert await self._notifier.until(lambda: set(self.reports[-1]) == set(links), TIMEOUT), self.reports

    def _report(self, links):
        self.reports.append(links)
        self._notifier.notify()


@pytest.fixture
async def gang(monkeypatch):
    for name, value in {"_REPORT_AFTER": 0.05, "LASTING_SECONDS": 0.3, "LASTING_TTLS": 0}.items():
        monkeypatch.setattr(detector, name, value)
    errors = []
    tasks = Tasks(errors.append)
    with contextlib.ExitStack() as stack:
        yield Gang(stack, tasks)
        await tasks.close()
    assert not errors


async def test_a_failed_request_has_any_peer_watched_until_it_answers(gang):
    gang.start(opened=(1, 2, 3, 4))
    with contextlib.closing(Pool(KEY)) as pool, pytest.raises(OSError, match="refused"):
        await ShardClient(Vault(), pool, gang.detector.check).fetch(gang.peers[5], 1, 0, Checkpoint(1, 1))
    await gang.reports_become(BrokenLink("5", lasting=True, needed=True))
    gang.open(5)
    await gang.reports_become()


async def test_a_link_that_never_worked_and_is_not_needed_never_counts_as_lasting(gang):
    gang.start(opened=(1, 2, 3))
    await gang.reports_become(BrokenLink("4"))
    gang.detector.check(gang.peers[5])  # it starts to fail later than the other, and so is a clock for it
    await gang.reports_become(BrokenLink("4"), BrokenLink("5", lasting=True, needed=True))
