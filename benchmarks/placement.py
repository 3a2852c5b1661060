"""How well, and how fast, Replan repairs gangs on a simulated cluster of 131,072 GPUs, beside a real etcd commit.

One sample of Replan is one call of `replan` for one lost node that ends in a spare inside the gang's span. The tree
and the free counts are built beforehand. So is the gang's cached `span`, as it is for a caller that keeps the
`Placement`; the figure for a caller that does not is printed beside it.

One sample of etcd is the least that a commit can be: one guard and one put of a gang's node names, through the
production client, on an open connection to a single member on loopback.
"""

import asyncio
import statistics
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from pathlib import Path

from benchmarks.common import spread, verdict
from phalanx_train.planner import Cluster, Placement, Remedy
from phalanx_train.sim.experiments import compare, draw, occupancy
from phalanx_train.sim.fleet import Fleet, populate, reference_tree
from phalanx_train.sim.timing import Latency, time_replan
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.types import Put, Txn, unchanged
from phalanx_train.topology import Tree
from tests.harness.etcd import Etcd

NODES, FILL, SPARES_PER_POD = 16_384, 0.904, 1
SEEDS, FAILURES = range(10), 1000  # each seed fills the cluster afresh
CHURN = 500  # gangs that end and are replaced, twice as many as run at once: the free nodes are then scattered
KEPT, INFLATION, GROWTH, SHARE_OF_COMMIT = 0.99, 1.0, 2.0, 0.1
DRAWS = {"gang": False, "node": True}


def quality(state: str, fleets: list[Fleet]) -> list[bool]:
    results = []
    for victims, by_node in DRAWS.items():
        runs = [compare(f, draw(f.gangs, FAILURES, seed, by_node), seed) for seed, f in zip(SEEDS, fleets, strict=True)]
        print(f"\nsimulated, {state}, victims drawn by {victims}; 'paper' is spare repairs alone")
        for policy in runs[0]:
            scores = [run[policy] for run in runs]
            print(
                f"  {policy:8} level kept {spread([100 * each.level_kept for each in scores], '%')}; "
                f"worst p95 inflation {max(each.p95_inflation for each in scores):.2f}; "
                f"ranks moved {statistics.mean(each.mean_ranks_moved for each in scores):.1f} on average, "
                f"{max(each.most_ranks_moved for each in scores)} at most"
            )
        ours = [run["phalanx"] for run in runs]
        kept = min(each.level_kept * each.repairs / FAILURES for each in ours)
        p95 = max(each.p95_inflation for each in ours)
        results += [
            verdict(f"the level is kept in {kept:.1%} on the worst seed; the target is {KEPT:.0%}", kept >= KEPT),
            verdict(f"p95 inflation is {p95:.2f} on the worst seed; the target is {INFLATION:.2f}", p95 <= INFLATION),
        ]
    return results


def speed(large: list[Fleet], small: list[Fleet], commit_us: float) -> list[bool]:
    results = []
    for victims, by_node in DRAWS.items():
        seconds = defaultdict(list)
        for seed, *pair in zip(SEEDS, large, small, strict=True):  # in turns, so that noise falls on both sizes
            for size, fleet in zip(("large", "small"), pair, strict=True):
                failures = draw(fleet.gangs, FAILURES, seed, by_node)
                for known in (True, False):
                    for remedy, samples in time_replan(fleet, failures, known).items():
                        seconds[size, known, remedy] += samples
        latency = {key: Latency.of(samples) for key, samples in seconds.items()}
        print(f"\nmeasured, victims drawn by {victims}")
        for (size, known, remedy), each in sorted(latency.items()):
            print(
                f"  {size} cluster, {remedy.name.lower():5} repair, span {'cached' if known else 'not cached':10}: "
                f"median {each.median_us:.1f} us, p99 {each.p99_us:.1f} us, n={each.calls}"
            )
        p99 = latency["large", True, Remedy.SPARE].p99_us
        growth, share = p99 / latency["small", True, Remedy.SPARE].p99_us, p99 / commit_us
        results += [
            verdict(f"p99 is {growth:.2f}x that at a tenth the size; the target is {GROWTH}x", growth <= GROWTH),
            verdict(f"p99 is {share:.3f} of a median commit; the target is {SHARE_OF_COMMIT}", share < SHARE_OF_COMMIT),
        ]
    return results


def rebuilding(nodes: int) -> None:
    """A live engine keeps nothing between decisions: it makes the tree of its own job's agents for each."""
    tree = reference_tree(nodes)
    runs = timeit.repeat(lambda: Cluster(Tree(tree.nodes.values()), ()), number=1, repeat=9)
    print(f"measured: making the tree of a job of {nodes:,} nodes takes {spread([1000 * each for each in runs], 'ms')}")


async def time_commits(endpoint: str, gangs: list[Placement]) -> list[float]:
    store, revision, seconds = Endpoint.parse(endpoint).client(10), 0, []
    try:
        for gang in gangs:
            txn = Txn((unchanged("/job", revision),), (Put("/job", ",".join(gang.nodes).encode()),))
            began = time.perf_counter()
            revision = await store.transact(txn)
            seconds.append(time.perf_counter() - began)
            assert revision
    finally:
        await store.close()
    return seconds[1:]  # the first opens the connection


def main() -> int:
    trees = reference_tree(NODES), reference_tree(NODES // 10)
    large, small = ([populate(tree, FILL, SPARES_PER_POD, seed) for seed in SEEDS] for tree in trees)
    for name, fleets in (("large", large), ("small", small)):
        first = occupancy(fleets[0])
        print(
            f"simulated {name} cluster: {first.gpus:,} GPUs, {first.fill:.1%} full, {first.spare_share:.2%} spares, "
            f"{spread([len(fleet.gangs) for fleet in fleets], 'gangs')}"
        )
    results = quality("freshly filled", large)
    results += quality("after churn", [populate(trees[0], FILL, SPARES_PER_POD, seed, CHURN) for seed in SEEDS])
    with tempfile.TemporaryDirectory() as folder, Etcd(Path(folder), 1) as etcd:
        commits = [1000 * each for each in asyncio.run(time_commits(etcd.endpoint, large[0].gangs))]
    print(f"\nmeasured: one etcd commit takes {spread(commits, 'ms')}")
    results += speed(large, small, 1000 * statistics.median(commits))
    for nodes in (256, 4096):
        rebuilding(nodes)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
