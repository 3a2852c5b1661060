"""For how much of a fault trace simulated gangs are at their first level, with tightening and without.

Usage: python -m benchmarks.tightening TRACE, where TRACE is InfiniteHBD's fault_trace.json. The cluster and the
times are the defaults of `phalanx sim replay`. Each seed draws other gangs, and other places for the trace's nodes.
"""

import argparse
import itertools
import statistics
import sys
from collections import Counter
from pathlib import Path

from benchmarks.common import spread, verdict
from phalanx_train.sim.ettr import Regime
from phalanx_train.sim.fleet import RAIL_GROUP, Fleet, populate, reference_tree
from phalanx_train.sim.policies import RepairPolicy
from phalanx_train.sim.replay import locate, replay
from phalanx_train.sim.trace import Trace, read_trace

NODES, FILL, SPARES_PER_POD = 400, 0.904, 1
REGIME = Regime(interval=150, overhead=1 / 150, recovery=75)
SEEDS = range(20)
TARGET = 0.97


def ceiling(fleet: Fleet, trace: Trace) -> float:
    """The share that no planner exceeds, unless it clears a leaf switch of other gangs.

    A gang that fills a leaf switch needs one with every node up. All other gangs are taken to be never wide.
    """
    leaf_of = {node: index // RAIL_GROUP for node, index in fleet.cluster.tree.order.items()}
    others = [gang for gang in fleet.gangs if len(gang.nodes) != RAIL_GROUP]
    taken = {leaf_of[node] for gang in others for node in gang.nodes}
    leaves = {leaf for leaf, size in Counter(leaf_of.values()).items() if size == RAIL_GROUP} - taken
    edges = [(at, leaf_of[node], by) for node, start, end in trace.outages for at, by in ((start, 1), (end, -1))]
    down: Counter[int] = Counter()
    wide = 0.0
    for (now, leaf, by), (then, _, _) in itertools.pairwise(sorted(edges)):
        down[leaf] += by
        wide += (then - now) * max(len(fleet.gangs) - len(others) - sum(not down[each] for each in leaves), 0)
    return 1 - wide / trace.duration / len(fleet.gangs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    trace, tree = read_trace(parser.parse_args().trace), reference_tree(NODES)
    cases = [(populate(tree, FILL, SPARES_PER_POD, seed), locate(trace, tree, seed), seed) for seed in SEEDS]
    shares = {}
    for tightens in (True, False):
        runs = [replay(f, faults, RepairPolicy.PHALANX, REGIME, seed, tightens=tightens) for f, faults, seed in cases]
        shares[tightens] = statistics.mean(run.at_first_level for run in runs)
        gangs = [gang for run in runs for gang in run.gangs_at_first_level]
        full, rest = ([share for size, share in gangs if (size == RAIL_GROUP) == fills] for fills in (True, False))
        ettr = statistics.mean(run.ettr for run in runs)
        print(
            f"simulated, {'with' if tightens else 'without'} tightening: ETTR {ettr:.2%}\n"
            f"  at the first level: mean {shares[tightens]:.1%}, {runs[0].at_first_level:.1%} at the default seed, "
            f"median {spread([100 * run.at_first_level for run in runs], '%')}\n"
            f"  {len(full)} gangs that fill a leaf switch: {statistics.mean(full):.1%}; "
            f"the other {len(rest)}: {statistics.mean(rest):.1%}"
        )
    print(f"the ceiling: {statistics.mean(ceiling(fleet, faults) for fleet, faults, _ in cases):.1%}")
    claim = f"gangs are at their first level for {shares[True]:.1%} of the time; the target is {TARGET:.0%}"
    return 0 if verdict(claim, shares[True] >= TARGET) else 1


if __name__ == "__main__":
    sys.exit(main())
