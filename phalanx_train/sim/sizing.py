"""For one job on a whole cluster: how many nodes to keep as spares, and how often to snapshot."""

from dataclasses import dataclass

import numpy as np

from phalanx_train.errors import UsageError
from phalanx_train.planner import Cluster, place
from phalanx_train.sim import Track, untracked
from phalanx_train.sim.ettr import Regime, expected
from phalanx_train.sim.fleet import Fleet, node_wide_tp
from phalanx_train.sim.policies import RepairPolicy
from phalanx_train.sim.replay import Replayed, replay
from phalanx_train.sim.trace import Outage, Trace
from phalanx_train.topology import Tree

_MINUTES = (1, 1.5, 2, 3, 5, 10, 15, 20, 30, 45, 60, 120, 240, 480)
INTERVALS = (1, 2, 3, 5, 10, 15, 20, 30, 45, *(60 * minutes for minutes in _MINUTES))
_REPLAYED_FAULTS = 2000


@dataclass(frozen=True)
class Site:
    """A cluster's failure rate and costs. Times are in seconds."""

    node_mtbf: float
    repair: float  # until a failed node is back
    recovery: float
    snapshot_cost: float  # for how long a snapshot blocks training
    seal_lag: float = 0.0

    def regime(self, interval: float) -> Regime:
        """How a job here saves and recovers if it takes a snapshot every `interval` seconds."""
        overhead = self.snapshot_cost / interval
        return Regime(interval, overhead, self.recovery, seal_lag=self.seal_lag, fails_in_recovery=True)


@dataclass(frozen=True)
class Option:
    """A number of spares and a snapshot interval, with the training time that they give."""

    spares: int
    interval_seconds: float
    waiting: float  # the share of time with more nodes down than there are spares
    ettr: float
    goodput: float  # the ETTR of the whole cluster, in which spares do no work


@dataclass(frozen=True)
class Advice:
    """The best option for a cluster, and its neighbours."""

    nodes: int
    gpus: int
    best: Option
    by_spares: list[Option]  # each at its best interval
    by_interval: list[Option]  # with the best number of spares
    replayed: Replayed  # the best option, under drawn faults and the production planner


def advise(tree: Tree, site: Site, seed: int, track: Track = untracked) -> Advice:
    """Find the spares and the interval with the highest goodput, and check that choice with a replay."""
    nodes, layout = len(tree.nodes), node_wide_tp(tree)
    intervals = [each for each in INTERVALS if each > site.snapshot_cost and each >= site.seal_lag]
    if not intervals:
        raise UsageError(f"a snapshot's cost and its seal must each take less than {INTERVALS[-1]:g} s")
    enough = _chance_of_at_most(nodes, site.repair / (site.node_mtbf + site.repair))

    def options(spares: int) -> list[Option]:
        working, running = nodes - spares, enough[spares]
        ratios = {each: running * expected(site.regime(each), site.node_mtbf / working) for each in intervals}
        return [Option(spares, each, 1 - running, ettr, ettr * working / nodes) for each, ettr in ratios.items()]

    # Past this many, a spare is all but never used.
    most = min(int(np.searchsorted(enough, 1 - 1e-6)) + 1, nodes - 1)
    by_spares = [max(options(spares), key=lambda option: option.goodput) for spares in range(most + 1)]
    best = max(by_spares, key=lambda option: option.goodput)

    cluster = Cluster(tree, tree.nodes)
    gang = place(cluster, layout, nodes - best.spares, nodes - best.spares)
    assert gang, "a gang of whole nodes fits any cluster that is as large"
    cluster.take(gang.nodes)
    faults, regime = _draw_faults(tree, site, seed), site.regime(best.interval_seconds)
    replayed = replay(Fleet(cluster, layout, [gang]), faults, RepairPolicy.PHALANX, regime, seed, track)
    return Advice(nodes, nodes * layout.slots, best, by_spares, options(best.spares), replayed)


def _chance_of_at_most(nodes: int, down: float) -> list[float]:
    """The binomial distribution of the number of nodes in repair, in logarithms so that no term underflows."""
    counts = np.arange(nodes)
    steps = np.log((nodes - counts) / (counts + 1)) + np.log(down) - np.log1p(-down)
    logs = np.concatenate([[0], np.cumsum(steps)])
    totals = np.cumsum(np.exp(logs - logs.max()))
    return [float(total) for total in totals / totals[-1]]


def _draw_faults(tree: Tree, site: Site, seed: int) -> Trace:
    rng, cycle = np.random.default_rng(seed), site.node_mtbf + site.repair
    duration = _REPLAYED_FAULTS * cycle / len(tree.nodes)
    outages = []
    for node in tree.nodes:
        # Some nodes are in repair at the start, as at any other time.
        start = rng.uniform(-site.repair, 0) if rng.random() < site.repair / cycle else rng.exponential(site.node_mtbf)
        while start < duration:
            outages.append(Outage(node, max(start, 0), min(start + site.repair, duration)))
            start += site.repair + rng.exponential(site.node_mtbf)
    return Trace(outages, duration)
