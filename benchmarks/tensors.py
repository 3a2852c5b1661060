"""How the CPU time of a worker's first commit, and of its restore, grows with the number of tensors."""

import statistics
import sys
from collections import defaultdict

from benchmarks.common import WORKLOADS, fresh_job, verdict

FEW, MANY, RANKS, ROUNDS, TARGET = 2_000, 20_000, 2, 3, 12
TIMEOUT = 600  # seconds


def measure(parameters: int) -> dict[str, float]:
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        with fresh_job() as job:
            hold = job.points.hold("finished", epoch=1)
            job.configure(WORKLOADS / "tensors.py", parameters, nproc_per_node=RANKS, snapshot_every=1)
            node = job.start("a")
            job.points.wait("finished", RANKS, TIMEOUT)
            job.kill_worker(hold, sealed=2)
            assert node.exit_code(TIMEOUT) == 0
            for point in job.points.seen("timed"):
                seconds[point.what].append(point.seconds)
    return {what: statistics.median(each) for what, each in seconds.items()}


def main() -> int:
    few, many = measure(FEW), measure(MANY)
    for what in few:
        print(f"{what}: {few[what]:.3f} s for {FEW:,} parameters, {many[what]:.3f} s for {MANY:,}")
    ratios = {what: many[what] / few[what] for what in ("first commit", "restore")}
    held = [
        verdict(f"{what}: {ratio:.1f}x; the target is {TARGET}x", ratio <= TARGET) for what, ratio in ratios.items()
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
