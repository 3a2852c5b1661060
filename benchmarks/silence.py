"""What a node that falls silent costs beyond the lease TTL, and what an idle agent costs."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import WORKLOADS, fresh_job, spread, verdict
from tests.harness.etcd import Etcd

RANKS, TTL = 4, 5
BEYOND_THE_TTL, IDLE_SHARE = 2.0, 0.01


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure(endpoint: str, idle_seconds: float, phase: float) -> tuple[float, dict[str, float]]:
    """The seconds from the freeze to the first new step; and before it, each agent's share of a core."""
    with fresh_job(endpoint) as job:
        hold = job.points.hold("step", step=30, fresh=True)
        job.configure(WORKLOADS / "ddp.py", "state", nnodes=2, nproc_per_node=2, lease_ttl=TTL)
        nodes = job.gang("ab", spares="c")
        hold.reached(RANKS)
        job.warm(*nodes)
        time.sleep(3)  # for the zygotes to preload the script's imports
        before = {node.name: cpu_seconds(node.agent) for node in nodes}
        time.sleep(idle_seconds + phase)
        shares = {node.name: (cpu_seconds(node.agent) - before[node.name]) / (idle_seconds + phase) for node in nodes}
        frozen_at = time.monotonic()
        nodes[1].freeze()
        hold.release()
        steps = job.points.wait("step", RANKS, first=True, fresh=False)
        return max(step.time for step in steps) - frozen_at, shares


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--idle-seconds", type=float, default=20)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Etcd(Path(folder), 1) as etcd:
        # The freezes are spread over the time between two renewals of the lease.
        phases = [TTL / 4 * run / flags.runs for run in range(flags.runs)]
        costs, shares = zip(*(measure(etcd.endpoint, flags.idle_seconds, phase) for phase in phases), strict=True)
    print(f"silent node, --lease-ttl {TTL}: {spread(costs, 's')}")
    roles = {"first member": "a", "other member": "b", "spare": "c"}
    for role, name in roles.items():
        print(f"idle agent, {role}: {spread([100 * each[name] for each in shares], '% of a core')}")
    busiest = max(statistics.median(each[name] for each in shares) for name in roles.values())
    held = [
        verdict(
            f"at worst the TTL and {max(costs) - TTL:.2f} s; the target is 2 s", max(costs) - TTL <= BEYOND_THE_TTL
        ),
        verdict(f"an idle agent takes {busiest:.2%} of a core; the target is 1%", busiest < IDLE_SHARE),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
