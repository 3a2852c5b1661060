"""The pace of a job with no faults, beside that of torchrun with no checkpoints.

The cores' speed drifts by more than the difference, so the jobs take short turns, and each is stopped between them.
Phalanx's timers go on while it is stopped, so it takes up to twice as many snapshots as it otherwise would.
"""

import argparse
import contextlib
import math
import signal
import statistics
import sys
import time

from benchmarks.common import verdict
from benchmarks.peers import trials
from benchmarks.peers.contenders import BARE, PHALANX, RECOVERABLE, Contender
from benchmarks.peers.workloads import WORKLOADS, Workload
from tests.harness.machine import send

TARGETS = {RECOVERABLE.name: 0.98, PHALANX.name: 0.97}
TURN = 1.0  # seconds


def turn(race: trials.Race) -> float:
    """Let a stopped job run for a turn. Returns its steps a second."""
    processes = race.job.processes()
    send(processes, signal.SIGCONT)
    began = time.monotonic()
    time.sleep(TURN)
    send(processes, signal.SIGSTOP)
    ends = [each.time for each in race.job.points.seen("step", rank=0) if each.time > began]
    return len(ends) / (time.monotonic() - began)


def paces(contender: Contender, workload: Workload, turns: int) -> list[tuple[float, float]]:
    """The paces of the contender and of torchrun, in pairs of turns."""
    with contextlib.ExitStack() as stack:
        bare = stack.enter_context(trials.race(BARE, workload))
        send(bare.job.processes(), signal.SIGSTOP)
        ours = stack.enter_context(trials.race(contender, workload))
        time.sleep(5)  # the buffers get their pages
        send(ours.job.processes(), signal.SIGSTOP)
        pairs = [(turn(ours), turn(bare)) for _ in range(turns)]
        if len({each.epoch for each in ours.job.points.seen("step")}) > 1:
            raise trials.NoResult("the job was restarted")
        return pairs


def judge(contender: Contender, pairs: list[tuple[float, float]]) -> tuple[str, bool]:
    bare, target = statistics.mean(theirs for _, theirs in pairs), TARGETS[contender.name]
    gaps = [(ours - theirs) / bare for ours, theirs in pairs]
    share, error = 1 + statistics.mean(gaps), statistics.stdev(gaps) / math.sqrt(len(gaps))
    claim = f"{contender.name}: {share:.1%} of torchrun's pace, with a standard error of {error:.1%}"
    return f"{claim}; the target is {target:.0%}", share >= target


def main() -> int:
    workloads = {each.key: each for each in WORKLOADS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=workloads, default="mlp")
    parser.add_argument("--turns", type=int, default=50, help="of each job")
    flags, held = parser.parse_args(), []
    for contender in (RECOVERABLE, PHALANX):
        pairs = paces(contender, workloads[flags.workload], flags.turns)
        held.append(verdict(*judge(contender, pairs)))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
