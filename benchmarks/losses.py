"""What a snapshot and a recovery cost the quick workload, and so the most effective training time that it can have.

Each cost is set against the neighbouring steps of the same job, so the cores' changing speed hardly matters.
"""

import math
import socket
import statistics
import threading
import time
from dataclasses import replace

import numpy as np
import xxhash

from benchmarks.common import spread
from benchmarks.peers import trials
from benchmarks.peers.contenders import RANKS, RECOVERABLE
from benchmarks.peers.results import DEATHS
from benchmarks.peers.workloads import MLP

EVERY, QUIET_SECONDS = 8, 60  # steps between snapshots, of which the last half feel nothing of one
FAULTS, BETWEEN_FAULTS, WINDOW = DEATHS * 4, 20, 2 * EVERY  # the window is of steps
STATE_BYTES, CORES = 3 * 4 * 2 * 1025 * 1024, 2  # the weights and AdamW's two moments


def snapshot_costs(race: trials.Race) -> list[float]:
    began = time.monotonic()
    time.sleep(QUIET_SECONDS)
    ends = {each.step: each.time for each in race.job.points.seen("step", rank=0) if each.time > began}
    starts = [step for step in ends if step % EVERY == 0 and step + EVERY in ends]
    return [2 * ends[step + EVERY // 2] - ends[step] - ends[step + EVERY] for step in starts]


def recovery_cost(race: trials.Race, fault: str) -> float:
    """The pause, and whatever slows the steps after it. The steps that are redone do not count here."""
    race.recover_from(fault)
    time.sleep(3)
    times = [each.time for each in race.job.points.seen("step", rank=0)]
    resumed = race.job.points.seen("restored", rank=0)[-1].time
    last = sum(each < resumed for each in times) - 1
    before, after = times[last] - times[last - WINDOW], times[last + WINDOW] - times[last]
    return after - before


def cpu_for_the_bytes() -> list[float]:
    """The CPU time of a snapshot with no other work: each rank's digest, one copy, two checksums and the transfer."""
    states = [np.ones(STATE_BYTES, np.uint8) for _ in range(RANKS)]
    own, replica = np.ones((2, STATE_BYTES), np.uint8)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        receiver, _ = server.accept()

        def once() -> float:
            began = time.process_time()
            for state in states:
                xxhash.xxh3_64_intdigest(state.data)
            np.copyto(own, states[0])
            xxhash.xxh3_64_intdigest(own.data)
            (thread := threading.Thread(target=sender.sendall, args=[own.data])).start()
            receiver.recv_into(replica.data, STATE_BYTES, socket.MSG_WAITALL)
            thread.join()
            xxhash.xxh3_64_intdigest(replica.data)
            return time.process_time() - began

        with receiver:
            return [once() for _ in range(25)]


def ceiling(snapshot: float, recovery: float) -> float:
    """At Young's interval, snapshots and redone steps together lose the root that is subtracted here."""
    return 1 - recovery / BETWEEN_FAULTS - math.sqrt(2 * snapshot / BETWEEN_FAULTS)


def main() -> None:
    contender = replace(RECOVERABLE, flags=[f"--snapshot-every={EVERY}"])
    with trials.race(contender, MLP, FAULTS, spares=1) as race:
        time.sleep(5)  # the buffers get their pages
        snapshots = snapshot_costs(race)
        recoveries = [recovery_cost(race, fault) for fault in FAULTS]
    snapshot, error = statistics.mean(snapshots), statistics.stdev(snapshots) / math.sqrt(len(snapshots))
    recovery, cpu = statistics.mean(recoveries), cpu_for_the_bytes()
    print(f"a snapshot: {snapshot:.3f} s, with a standard error of {error:.3f} (n={len(snapshots)})")
    print(f"its bytes alone: {spread(cpu, 's of CPU')}")
    print(f"a recovery: a mean of {recovery:.2f} s; {spread(recoveries, 's')}")
    print(f"the ceiling at these costs: {ceiling(snapshot, recovery):.3f}")
    print(f"if a snapshot cost only its bytes: {ceiling(statistics.median(cpu) / CORES, recovery):.3f}")


if __name__ == "__main__":
    main()
