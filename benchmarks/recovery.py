"""A script that knows nothing of Phalanx: from its launch, and from a kill, to the first new step on all ranks."""

import argparse
import dataclasses
import statistics
import sys
import time
from collections.abc import Callable

from benchmarks.common import WORKLOADS, fresh_job, spread, verdict
from benchmarks.peers.contenders import PHALANX, RANKS, TUNED, Contender
from benchmarks.peers.trials import one_fault

LAUNCH_TARGET, RECOVERY_TARGET = 0.7, 8
UNMODIFIED = dataclasses.replace(PHALANX, mode=TUNED.mode)


def launch(contender: Contender) -> float:
    with fresh_job() as job:
        flags = ["--standalone", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"]
        flags += ["--monitor-interval=0.02"] * (contender is TUNED)
        launched_at = time.monotonic()
        job.launch("a", [contender.program, *flags, WORKLOADS / "ddp.py", contender.mode])
        return max(step.time for step in job.points.wait("step", RANKS, step=1)) - launched_at


def compare(what: str, measure: Callable[[Contender], float], runs: int) -> float:
    """Our time, as a share of torchrun's."""
    ours, theirs = zip(*((measure(UNMODIFIED), measure(TUNED)) for _ in range(runs)), strict=True)
    print(f"{what}: phalanx-run {spread(ours, 's')}, torchrun {spread(theirs, 's')}")
    return statistics.median(ours) / statistics.median(theirs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    share = compare("launch", launch, runs)
    ratio = 1 / compare("worker killed", lambda contender: one_fault(contender, "dead worker").value, runs)
    held = [
        verdict(f"a launch takes {share:.2f}x torchrun's time; the target is {LAUNCH_TARGET}x", share <= LAUNCH_TARGET),
        verdict(f"a recovery is {ratio:.1f}x faster; the target is {RECOVERY_TARGET}x", ratio >= RECOVERY_TARGET),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
