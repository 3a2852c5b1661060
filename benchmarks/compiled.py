"""A compiled model's recovery against its first compile: on a node that has compiled it, and on a spare."""

import argparse
import sys
from collections import defaultdict

from benchmarks.common import verdict
from benchmarks.peers import trials
from benchmarks.peers.contenders import PHALANX, RECOVERABLE, Contender
from benchmarks.peers.results import describe
from benchmarks.peers.workloads import COMPILED

TARGET = 0.25
FAULTS = {"dead node": "on a spare", "dead worker": "on a survivor's node"}


def measure(contender: Contender) -> tuple[float, dict[str, list[float]]]:
    """The first step's seconds, and the recoveries'. Each node starts with an empty cache of its own."""
    faults, recoveries = ["dead node", "dead worker", "dead worker"], defaultdict(list)
    with trials.race(contender, COMPILED, faults, spares=1) as running:
        restored = max(point.time for point in running.job.points.seen("restored"))
        first = max(point.time for point in running.job.points.seen("step", step=1)) - restored
        for fault in faults:
            recoveries[fault].append(running.recover_from(fault).value)
    print(f"{contender.name}: the first compile took {first:.1f} s, and recoveries {dict(recoveries)}", flush=True)
    return first, recoveries


def main() -> int:
    contenders = {each.key: each for each in (PHALANX, RECOVERABLE)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--contenders", nargs="+", choices=list(contenders), default=list(contenders))
    flags = parser.parse_args()
    rounds = [{key: measure(contenders[key]) for key in flags.contenders} for _ in range(flags.runs)]
    held = []
    for key in flags.contenders:
        jobs = [each[key] for each in rounds]
        for fault, where in FAULTS.items():
            share, text = describe("{:.2f}", [[seconds / first for seconds in found[fault]] for first, found in jobs])
            claim = f"{contenders[key].name}, {where}: {text} of the first compile; the target is {TARGET}"
            held.append(verdict(claim, share <= TARGET))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
