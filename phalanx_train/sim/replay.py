"""Run a fleet through a trace. Repairs accumulate: a spare that is taken is gone until some node comes back."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from random import Random
from statistics import fmean

from phalanx_train.errors import UsageError
from phalanx_train.planner import Cluster, Placement
from phalanx_train.planner.placement import tighten
from phalanx_train.sim import Track, untracked
from phalanx_train.sim.ettr import Regime
from phalanx_train.sim.fleet import Fleet
from phalanx_train.sim.policies import RepairOutcome, RepairPolicy, Score, inflation, judge, score
from phalanx_train.sim.trace import Trace
from phalanx_train.topology import Tree


@dataclass(frozen=True)
class Replayed:
    """The result of a replay. Means are over time and GPUs; levels and inflation are relative to first placements."""

    score: Score
    ettr: float
    waiting: float  # the share of time without enough nodes
    mean_inflation: float
    at_first_level: float  # the share of time, with each gang counting the same whatever its size
    gangs_at_first_level: list[tuple[int, float]]  # for each gang: its nodes, and that share
    tightenings: int


class _Change(IntEnum):
    """What happens to a node. Changes at the same instant are applied in this order."""

    RETURN = 0
    FAIL = 1
    RETURN_AT_ONCE = 2


@dataclass(eq=False)
class _Gang:
    first: Placement
    placement: Placement
    lost: set[str] = field(default_factory=set)
    since: float = 0.0  # when it last began to wait, or its last recovery ends
    wide: float = 0.0  # seconds above its first level


def locate(trace: Trace, tree: Tree, seed: int) -> Trace:
    """Give each of the trace's nodes that the tree does not name a place in it, at random."""
    traced = trace.nodes
    if len(traced) > len(tree.nodes):
        raise UsageError(f"the trace names {len(traced)} nodes, and the cluster has {len(tree.nodes)}")
    unknown = [node for node in traced if node not in tree.nodes]
    vacant = sorted(tree.nodes.keys() - traced)
    names = dict(zip(unknown, Random(f"places {seed}").sample(vacant, len(unknown)), strict=True))
    return Trace([each._replace(node=names.get(each.node, each.node)) for each in trace.outages], trace.duration)


def replay(
    fleet: Fleet,
    trace: Trace,
    policy: RepairPolicy,
    regime: Regime,
    seed: int,
    track: Track = untracked,
    tightens: bool = True,
) -> Replayed:
    """Run the fleet through a trace that names its nodes, and leave the fleet unchanged.

    A failure during a recovery starts that recovery again. Only the policy `phalanx` ever `tightens`.
    """
    instants = defaultdict(list)
    for node, start, end in trace.outages:
        instants[start, _Change.FAIL].append(node)
        instants[end, _Change.RETURN if end > start else _Change.RETURN_AT_ONCE].append(node)
    run = _Run(fleet, policy, regime, Random(f"blind {seed}"), trace.duration)
    for (now, change), nodes in track(sorted(instants.items()), f"Replay: {policy}"):
        for node in nodes:
            (run.fail if change is _Change.FAIL else run.bring_back)(node, now)
        run.repair(now)
        if tightens and policy is RepairPolicy.PHALANX:
            run.tighten(now)
    return run.finish()


class _Run:
    def __init__(self, fleet: Fleet, policy: RepairPolicy, regime: Regime, rng: Random, duration: float) -> None:
        self._layout, self._duration = fleet.layout, duration
        self._policy, self._regime, self._rng = policy, regime, rng
        self._cluster = Cluster(fleet.cluster.tree, fleet.cluster.free, fleet.cluster.spares)
        self._gangs = [_Gang(placement, placement) for placement in fleet.gangs]
        self._owners = {node: gang for gang in self._gangs for node in gang.placement.nodes}
        self._waiting: list[_Gang] = []
        self._outcomes: list[RepairOutcome] = []
        self._kept = self._waited = self._inflated = 0.0  # in node-seconds
        self._tightenings = 0

    def fail(self, node: str, now: float) -> None:
        self._cluster.take([node])
        if gang := self._owners.get(node):
            if gang not in self._waiting:
                self._kept += float(self._regime.kept(now - gang.since)) * len(gang.first.nodes)
                gang.since = now
                self._waiting.append(gang)
            gang.lost.add(node)

    def bring_back(self, node: str, now: float) -> None:
        if gang := self._owners.get(node):
            gang.lost.remove(node)
        else:
            self._cluster.release([node])

    def repair(self, now: float) -> None:
        for gang in list(self._waiting):
            if gang.lost:
                after = self._policy.repair(self._cluster, gang.placement, self._layout, sorted(gang.lost), self._rng)
                if not after:
                    continue
                self._outcomes.append(judge(gang.first, gang.placement, after, self._layout))
                self._move(gang, after, now)
            self._waiting.remove(gang)
            self._waited += (now - gang.since) * len(gang.first.nodes)
            gang.since = now + self._regime.recovery

    def tighten(self, now: float) -> None:
        """Such a move is planned: it takes as long as a recovery, and loses no work."""
        for gang in self._gangs:
            if gang.placement.level <= gang.first.level or gang in self._waiting:
                continue
            spares = Cluster(self._cluster.tree, self._cluster.free)  # none is kept back from a job that has it
            if after := tighten(spares, gang.placement, self._layout):
                self._move(gang, after, now)
                self._kept += max(now - gang.since, 0) * (1 - self._regime.overhead) * len(after.nodes)
                gang.since = max(now, gang.since) + self._regime.recovery
                self._tightenings += 1

    def finish(self) -> Replayed:
        # Every outage has ended by now, so no gang still waits.
        for gang in self._gangs:
            self._kept += max(self._duration - gang.since, 0) * (1 - self._regime.overhead) * len(gang.first.nodes)
        total = self._duration * len(self._owners)
        shares = [(len(gang.first.nodes), 1 - gang.wide / self._duration) for gang in self._gangs]
        return Replayed(
            score(self._outcomes),
            ettr=self._kept / total,
            waiting=self._waited / total,
            mean_inflation=1 + self._inflated / total,
            at_first_level=fmean(share for _, share in shares),
            gangs_at_first_level=shares,
            tightenings=self._tightenings,
        )

    def _move(self, gang: _Gang, after: Placement, now: float) -> None:
        before = gang.placement
        # Charged to the end of the trace: a later move corrects it.
        change = inflation(gang.first, after.level) - inflation(gang.first, before.level)
        self._inflated += change * (self._duration - now) * len(after.nodes)
        gang.wide += ((after.level > gang.first.level) - (before.level > gang.first.level)) * (self._duration - now)
        old, new = set(before.nodes), set(after.nodes)
        for node in old - new:
            del self._owners[node]
        self._owners.update(dict.fromkeys(new - old, gang))
        self._cluster.take(new - old)
        self._cluster.release(old - new - gang.lost)
        gang.placement, gang.lost = after, set()
