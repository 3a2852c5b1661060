"""What an engine knows when it decides: the job's records, and how long it has known each."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Generic, TypeVar

from phalanx_train.protocol.keys import CLAIMS, Keys
from phalanx_train.protocol.records import (
    Accusation,
    AgentRecord,
    Claim,
    Concern,
    Job,
    Peer,
    Phase,
    Record,
    Seal,
    Standing,
    decode,
)
from phalanx_train.store.types import Change, Guard, Span, absent, unchanged, unwritten_since

R = TypeVar("R", bound=Record)

ANSWER_WINDOW = 0.2  # seconds in which the accused can answer (rule 9)
JOINING_WINDOW = 1.0  # seconds without a newcomer, before a first placement on a topology
SPARE_WINDOW = 0.5  # seconds for which a repair waits to hear from every spare
NOTICE_WINDOW = 1.0  # seconds in which a signal to one agent may turn out to be a signal to all
STEADY_TTLS = 2  # for which a node must have stayed, and the job have run, before it grows or tightens
STRIKES = 3  # failures on one node, after which the job avoids it
TRIAL_TTLS = 6  # for which new code without a `State` is on trial


@dataclass(frozen=True)
class Seen(Generic[R]):
    """A record as it was read: with its revision, and since when it has been known."""

    record: R
    revision: int
    since: float = 0.0  # on the engine's own clock


class Liveness(Enum):
    """What is known of whether an agent is alive."""

    LIVE = auto()
    IN_DOUBT = auto()  # accused a moment ago, or expired just after an outage
    SILENT = auto()
    DEAD = auto()


@dataclass(frozen=True)
class Deserted:
    """Another job that has a claim, and in which no live agent has been seen for a lease TTL."""

    keys: Keys
    job: Seen[Job] | None


@dataclass(frozen=True)
class View:
    """The job's records at one revision. Time only ever delays a decision; safety rests on guards."""

    keys: Keys
    job: Job
    revision: int  # of the job's record
    agents: Mapping[str, Seen[AgentRecord]]  # by node
    accusations: Mapping[str, Seen[Accusation]]  # by the incarnation of the accused
    seals: tuple[Seal, ...]  # newest first
    claims: Mapping[str, Seen[Claim]] = field(default_factory=dict)  # by job id
    deserted: tuple[Deserted, ...] = ()
    now: float = 0.0
    forming_since: float = 0.0
    epoch_since: float = 0.0
    reachable_since: float = -math.inf  # the end of the last store outage

    @property
    def waited(self) -> float:
        """For how long the job has been between epochs, with the store at hand."""
        return self.now - max(self.forming_since, self.reachable_since)

    @cached_property
    def taken(self) -> frozenset[str]:
        """The shared nodes that other jobs own."""
        others = (seen for job_id, seen in self.claims.items() if job_id != self.keys.job_id)
        return frozenset(node for seen in others for node in seen.record.nodes)

    @cached_property
    def live(self) -> dict[str, AgentRecord]:
        """The records of the agents that are known to be alive, by node."""
        records = (seen.record for seen in self.agents.values())
        return {agent.peer.node: agent for agent in records if self.liveness(agent.peer) is Liveness.LIVE}

    @cached_property
    def hopefuls(self) -> dict[str, AgentRecord]:
        """The live agents, and the accused who may yet answer."""
        return {node: seen.record for node, seen in self.agents.items() if not self.is_lost(seen.record.peer)}

    @cached_property
    def leavers(self) -> list[AgentRecord]:
        """The members that have been signalled, the earliest first."""
        reports = (report for member in self.job.members if (report := self.report(member)) and report.leaving)
        return sorted(reports, key=lambda report: self.agents[report.peer.node].since)

    def liveness(self, peer: Peer) -> Liveness:
        """Whether this incarnation of an agent is alive."""
        seen = self.agents.get(peer.node)
        if seen and seen.record.peer != peer:
            return Liveness.DEAD
        if accusation := self.accusations.get(peer.incarnation):
            stands = self.now >= max(accusation.since, self.reachable_since) + ANSWER_WINDOW
            return Liveness.DEAD if stands else Liveness.IN_DOUBT
        if seen:
            return Liveness.LIVE
        return Liveness.IN_DOUBT if self.agents_may_return else Liveness.SILENT

    @property
    def agents_may_return(self) -> bool:
        """Rule 8: an outage can expire every lease at once, so an absence says nothing for a lease's time after it."""
        return self.now < self.reachable_since + self.job.spec.lease_ttl

    def is_lost(self, peer: Peer) -> bool:
        """Whether the agent is dead, or has been silent for its lease."""
        return self.liveness(peer) in (Liveness.SILENT, Liveness.DEAD)

    def report(self, peer: Peer) -> AgentRecord | None:
        """What this incarnation last said, if its lease still holds."""
        seen = self.agents.get(peer.node)
        return seen.record if seen and seen.record.peer == peer else None

    @cached_property
    def concerns(self) -> dict[str, Concern]:
        """By node: the weightiest reason for the job to do without it."""
        found = list(self.job.barred)
        for node, seen in self.agents.items():
            agent = seen.record
            said = {Standing.LEAVING: agent.leaving, Standing.DRAINED: agent.cordoned, Standing.SUSPECT: agent.suspect}
            found += [Concern(node, standing, detail) for standing, detail in said.items() if detail]
        found.sort(key=lambda concern: concern.standing.order, reverse=True)
        return {concern.node: concern for concern in found}

    def evidence(self, peer: Peer) -> Guard:
        """A guard that fails if what `liveness` said of `peer` is out of date."""
        if accusation := self.accusations.get(peer.incarnation):
            return unchanged(self.keys.accusation(peer.incarnation), accusation.revision)
        key = self.keys.agent(peer.node)
        return unchanged(key, seen.revision) if (seen := self.agents.get(peer.node)) else absent(Span(key))

    def no_new_claims(self) -> list[Guard]:
        """The guards on claims that any decision between epochs needs."""
        return self.claims_are_known() if self.job.phase.forming else []

    def claims_are_known(self) -> list[Guard]:
        """The guard for a decision that can have rested on `taken`, which comes through a watch of its own."""
        peers = (*self.job.members, *(seen.record.peer for seen in self.agents.values()))
        if not any(peer.shared for peer in peers):
            return []
        return [unwritten_since(CLAIMS, max((seen.revision for seen in self.claims.values()), default=0))]

    def no_news(self) -> list[Guard]:
        """Guards that fail if any agent has come back or spoken, or any of the accused has answered."""
        reports = unwritten_since(self.keys.agents, max((seen.revision for seen in self.agents.values()), default=0))
        accused = sorted(self.accusations.items())
        return [reports, *(unchanged(self.keys.accusation(name), seen.revision) for name, seen in accused)]

    def last_call(self) -> float:
        """When a first placement stops waiting for the maximum: a while after the minimum came."""
        spec = self.job.spec
        arrivals = sorted(self.agents[node].since for node in self.live)[spec.min_nodes - 1 :]
        return arrivals[0] + spec.last_call_timeout if arrivals else math.inf

    def quiet_from(self) -> float:
        """When a first placement may go ahead, so that the best nodes win and not the earliest."""
        if not any(agent.peer.rack for agent in self.live.values()):
            return -math.inf
        return max(self.agents[node].since for node in self.live) + JOINING_WINDOW

    def notices_close(self) -> float:
        """When the job may act on a member's leaving."""
        return self.agents[self.leavers[0].peer.node].since + NOTICE_WINDOW if self.leavers else -math.inf

    def steady_from(self, node: str) -> float:
        """When the job may grow or tighten onto a node. Each further failure that it causes doubles the wait."""
        since = max(self.agents[node].since, self.forming_since, self.reachable_since)
        return since + STEADY_TTLS * self.job.spec.lease_ttl * 2.0 ** max(self.strikes_of(node) - 1, 0)

    def strikes_of(self, node: str) -> int:
        """How many of the failures that the job remembers were caused on this agent's host."""
        return sum(host_of(strike.node) == host_of(node) for strike in self.job.strikes)

    def trial_ends(self) -> float:
        """When new code that has no step to seal has run for long enough."""
        job = self.job
        expects_state = (report.expects_state for member in job.members if (report := self.live.get(member.node)))
        is_timed = job.on_trial and job.phase is Phase.RUN and not (job.stateful or any(expects_state))
        return self.epoch_since + TRIAL_TTLS * job.spec.lease_ttl if is_timed else math.inf

    def next_alarm(self) -> float:
        """The next moment at which the passing of time alone can change a decision."""
        return min((alarm for alarm in self._alarms() if alarm > self.now), default=math.inf)

    def _alarms(self) -> Iterator[float]:
        yield self.reachable_since + self.job.spec.lease_ttl
        yield from (max(seen.since, self.reachable_since) + ANSWER_WINDOW for seen in self.accusations.values())
        yield self.notices_close()
        yield self.trial_ends()
        if self.job.phase.active and (self.job.widened or len(self.job.members) < self.job.spec.max_nodes):
            yield from map(self.steady_from, self.live)
        if self.job.phase.forming:
            yield self.now - self.waited + SPARE_WINDOW
            yield self.now - self.waited + self.job.spec.join_timeout
            yield self.last_call()
            yield self.quiet_from()


class RecordCache:
    """Turns the store's changes into views, decoding each record once."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.job: Seen[Job] | None = None
        self.agents: dict[str, Seen[AgentRecord]] = {}  # by key, as are the next two
        self.accusations: dict[str, Seen[Accusation]] = {}
        self.seals: dict[str, Seen[Seal]] = {}
        self.claims: dict[str, Seen[Claim]] = {}
        self._epoch_since = 0.0

    def apply(self, changes: Iterable[Change], now: float) -> None:
        """Take the store's changes, which were seen at the time `now`."""
        keys = self.keys
        for change in changes:
            if change.key == keys.job:
                self._apply_job(change, now)
            elif keys.agents.holds(change.key):
                before = self.agents.get(change.key)
                after = _update(self.agents, change, AgentRecord, now)
                if before and after and _state(before.record) == _state(after.record):
                    self.agents[change.key] = Seen(after.record, after.revision, before.since)
            elif keys.accusations.holds(change.key):
                _update(self.accusations, change, Accusation, now)
            elif keys.seals.holds(change.key):
                _update(self.seals, change, Seal, now)
            elif CLAIMS.holds(change.key):
                _update(self.claims, change, Claim, now)

    def adopt(self, job: Job, revision: int, now: float) -> None:
        """Take a new record of the job. Its `since` moves only when an epoch ends."""
        if not self.job or self.job.record.epoch != job.epoch:
            self._epoch_since = now
        if self.job and (self.job.record.run, self.job.record.over) == (job.run, job.over):
            now = self.job.since
        self.job = Seen(job, revision, now)

    def view(self, now: float, reachable_since: float = -math.inf, deserted: tuple[Deserted, ...] = ()) -> View | None:
        """The view at the time `now`; None if the job has no record."""
        if self.job is None:
            return None
        job = self.job.record
        return View(
            keys=self.keys,
            job=job,
            revision=self.job.revision,
            agents={seen.record.peer.node: seen for seen in self.agents.values() if seen.record.run == job.run},
            accusations={key.rpartition("/")[2]: seen for key, seen in self.accusations.items()},
            seals=tuple(self.seals[key].record for key in sorted(self.seals, reverse=True)),
            claims={Keys.of(key).job_id: seen for key, seen in self.claims.items()},
            deserted=deserted,
            now=now,
            forming_since=self.job.since,
            epoch_since=self._epoch_since,
            reachable_since=reachable_since,
        )

    def _apply_job(self, change: Change, now: float) -> None:
        if change.value is None:
            self.job = None
        else:
            self.adopt(decode(change.key, change.value, Job), change.revision, now)


def host_of(node: str) -> str:
    """Without --node-id, each agent on a host has another name: POD.UID@HOST, or HOST-PID and four random digits."""
    return node.rpartition("@")[2] if "@" in node else re.sub(r"-\d+-[0-9a-f]{4}$", "", node)


def _state(agent: AgentRecord) -> tuple[Peer, bool, bool]:
    """An agent's record is as old as the last change of this."""
    return agent.peer, bool(agent.leaving), bool((agent.suspect or agent.cordoned) and not agent.leaving)


def _update(records: dict[str, Seen[R]], change: Change, kind: type[R], now: float) -> Seen[R] | None:
    if change.value is None:
        records.pop(change.key, None)
        return None
    records[change.key] = Seen(decode(change.key, change.value, kind), change.revision, now)
    return records[change.key]
