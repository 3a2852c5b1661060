"""Notices a dead peer long before its lease expires (rule 9), and links that stay broken. It only reports."""

import asyncio
import contextlib
import time
import zlib
from collections.abc import Awaitable, Callable, Collection

from phalanx_train.net.address import Address
from phalanx_train.net.peers import PeerGoneError, closed, dial
from phalanx_train.protocol.records import BrokenLink, Job, Peer
from phalanx_train.util.aio import Tasks

WATCHED = 4  # how many peers each agent holds a connection to
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0
_REPORT_AFTER = 2.0  # seconds of failed connections, by which time a peer that has died is usually replaced
# A link is lasting after the longer of these. TCP keepalive tells the ends of a cut up to 10 s apart, and the first
# must not be acted on before the others have been reported.
LASTING_SECONDS, LASTING_TTLS = 18.0, 3


def neighbours(job: Job, me: Peer) -> list[Peer]:
    """The peers that follow `me` in the ring of all that the job depends on. A spare starts anywhere."""
    ring = list(job.holders)
    if job.phase.final or not ring:
        return []
    start = ring.index(me) if me in ring else zlib.crc32(me.incarnation.encode()) % len(ring)
    return [peer for peer in ring[start:] + ring[:start] if peer != me][:WATCHED]


def watched(job: Job, me: Peer, in_doubt: Collection[Peer]) -> list[Peer]:
    """The neighbours; and those `in_doubt`, for as long as the job depends on them or waits for their links."""
    peers = neighbours(job, me)
    if in_doubt and not job.phase.final:
        holders, unreachable = set(job.holders), job.unreachable
        peers += [peer for peer in in_doubt if peer != me and (peer in holders or peer.node in unreachable)]
    return list(dict.fromkeys(peers))


class Detector:
    """Holds a connection to a few peers. It accuses one whose port refuses, and reports links that stay broken."""

    def __init__(
        self,
        me: Peer,
        tasks: Tasks,
        accuse: Callable[[Peer, str], Awaitable[None]],
        report: Callable[[tuple[BrokenLink, ...]], None],
    ) -> None:
        self._me = me
        self._tasks = tasks
        self._accuse = accuse
        self._report = report
        self._job: Job | None = None
        self._key = ""
        self._watching: dict[Peer, asyncio.Task[None]] = {}
        self._ring: object = None
        self._needed: set[Peer] = set()  # a request to them has failed, and no connection has been made since
        self._broken: dict[Peer, BrokenLink] = {}
        self._reported: tuple[BrokenLink, ...] = ()

    def follow(self, job: Job, key: str) -> None:
        """Watch the peers that this record of the job calls for."""
        self._job, self._key = job, key
        ring = (job.phase.final, job.members, job.keepers, job.silent, job.sources, job.barred)
        if ring != self._ring:  # an amendment leaves these the same objects, so this takes no walk of the gang
            self._ring = ring
            self._update()

    def check(self, peer: Peer) -> None:
        """Watch a peer to which a request has failed, neighbour or not, until it answers."""
        if peer not in self._needed:
            self._needed.add(peer)
            self._update()

    def _update(self) -> None:
        """Start and stop watches, and report the broken links if they have changed."""
        wanted = set(watched(self._job, self._me, {*self._broken, *self._needed}) if self._job else ())
        for peer in self._watching.keys() - wanted:
            self._watching.pop(peer).cancel()
        for peer in wanted - self._watching.keys():
            self._watching[peer] = self._tasks.spawn(self._watch(peer, self._key))
        self._needed &= wanted
        self._broken = {peer: link for peer, link in self._broken.items() if peer in wanted}
        if (links := tuple(self._broken.values())) != self._reported:
            self._reported = links
            self._report(links)

    async def _watch(self, peer: Peer, key: str) -> None:
        """Hold an idle connection, which the kernel closes when the peer dies or is cut off; then connect again."""
        answered, may_accuse, pause = False, False, _FIRST_PAUSE
        failing_since = None
        while True:
            try:
                connection = await dial(Address(peer.host, peer.port), peer.incarnation, key)
            except OSError as error:
                failing_since = failing_since or time.monotonic()
                self._failed(peer, time.monotonic() - failing_since, answered)
                if may_accuse and isinstance(error, PeerGoneError):  # silence waits for the lease
                    may_accuse = False
                    await self._accuse(peer, str(error))
            else:
                answered, may_accuse, pause, failing_since = True, True, _FIRST_PAUSE, None
                with contextlib.closing(connection):
                    if peer in self._broken or peer in self._needed:
                        self._broken.pop(peer, None)
                        self._needed.discard(peer)
                        self._update()
                    await closed(connection)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _failed(self, peer: Peer, seconds: float, has_answered: bool) -> None:
        """A link that never worked and is not needed may be closed by a firewall, and is never a reason to act."""
        assert self._job
        needed = peer in self._needed
        lasting = (has_answered or needed) and seconds >= max(LASTING_SECONDS, LASTING_TTLS * self._job.spec.lease_ttl)
        link = BrokenLink(peer.incarnation, lasting, needed)
        if seconds >= _REPORT_AFTER and link != self._broken.get(peer):
            self._broken[peer] = link
            self._update()
