"""A Trainer job, from a worker's death to the first new step on all ranks, under phalanx-run and tuned torchrun."""

import argparse
import dataclasses
import os
import signal
import statistics
import sys
import time

from benchmarks.common import fresh_job, spread, verdict
from benchmarks.peers.contenders import PHALANX, RANKS, TUNED, Contender
from tests.harness.machine import eventually, tool

TARGET, KILL_AT = 8, 30
TRAINERS_TORCHRUN = dataclasses.replace(TUNED, program=tool("torchrun"), group_timeout=None)  # beside transformers


def measure(contender: Contender) -> float:
    with fresh_job() as job:
        idle = job.points.hold("step", step=1, fresh=True)
        last = job.points.hold("step", step=KILL_AT, fresh=True, node="b")
        nodes = [contender.start(job, name, "trainer.py") for name in "ab"]
        idle.reached(RANKS)
        if contender is PHALANX:  # a job's first seconds go to preloading what the script has imported
            eventually(lambda: all(any("transformers" in x for x in n.lines("now with")) for n in nodes), "warm agents")
        idle.release()
        worker = last.reached(2)
        killed_at = time.monotonic()
        os.kill(worker.pid, signal.SIGKILL)
        last.release()
        steps = job.points.wait("step", RANKS, first=True, fresh=False, world=RANKS)
        seconds = max(step.time for step in steps[:RANKS]) - killed_at
        if contender is PHALANX:
            print(nodes[0].says("recovered in"))
        return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    pairs = [(measure(PHALANX), measure(TRAINERS_TORCHRUN)) for _ in range(parser.parse_args().runs)]
    ours, theirs = zip(*pairs, strict=True)
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"Trainer, worker killed: phalanx-run {spread(ours, 's')}, torchrun {spread(theirs, 's')}")
    return 0 if verdict(f"{ratio:.1f}x faster; the target is {TARGET}x", ratio >= TARGET) else 1


if __name__ == "__main__":
    sys.exit(main())
