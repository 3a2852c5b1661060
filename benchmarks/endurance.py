"""The agents' memory, descriptors and vaults over 2,000 snapshots and 30 recoveries."""

import sys
from typing import NamedTuple

from benchmarks.common import fresh_job, verdict
from tests.harness.job import Node

RECOVERIES, STRIDE, WARM_UP = 30, 70, 5
HELD_RANKS = 4  # each node's own two, and the other's
SLACK_MIB, SLACK_DESCRIPTORS = 2, 2


class Sample(NamedTuple):
    private_mib: float
    descriptors: int
    checkpoints: float


def sample(node: Node) -> Sample:
    memory = node.agent.memory_info()
    sizes = [path.stat().st_size for path in node.shard_buffers()]
    return Sample((memory.rss - memory.shared) / 2**20, node.agent.num_fds(), sum(sizes) / max(sizes) / HELD_RANKS)


def main() -> int:
    with fresh_job() as job:
        stops = range(1, RECOVERIES + 2)
        holds = [job.points.hold("step", epoch=epoch, step=epoch * STRIDE) for epoch in stops]
        job.configure("count.py", 10**6, nnodes=2, nproc_per_node=2, snapshot_every=1)
        samples: dict[Node, list[Sample]] = {node: [] for node in job.gang("ab")}
        for hold in holds:
            hold.reached(4)
            sealed = job.sealed(hold.fields["step"] - 1).seals[0].checkpoint
            for node, series in samples.items():
                series.append(sample(node))
            if hold is not holds[-1]:
                job.kill_worker(hold)
    print(f"{sealed.step} snapshots and {sealed.epoch - 1} recoveries")
    held = []
    for node, series in samples.items():
        early, late = (Sample(*map(max, zip(*part, strict=True))) for part in (series[:WARM_UP], series[WARM_UP:]))
        held += [
            verdict(
                f"{node.name}: {early.private_mib:.1f} MiB of memory at first, {late.private_mib:.1f} at most after",
                late.private_mib <= early.private_mib + SLACK_MIB,
            ),
            verdict(
                f"{node.name}: {early.descriptors} descriptors at first, {late.descriptors} at most after",
                late.descriptors <= early.descriptors + SLACK_DESCRIPTORS,
            ),
            verdict(
                f"{node.name}: the vault holds at most {max(early.checkpoints, late.checkpoints):.2f} checkpoints",
                max(early.checkpoints, late.checkpoints) <= 3,
            ),
        ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
