"""How recoveries, snapshots and memory grow with ten times the state, and with 16 ranks."""

import argparse
import contextlib
import itertools
import os
import signal
import time

import psutil

from benchmarks.common import WORKLOADS, fresh_job, spread
from tests.harness.job import Job, Node

SIZES = {"4 ranks": (4, 2), "ten times the state": (4, 20), "16 ranks": (16, 2)}  # ranks, and layers
FIRST_TOUCHES, SNAPSHOTS, PATIENCE = 3, 7, 240


class Stepper:
    """Lets a job take one step at a time, each after the last is sealed."""

    def __init__(self, job: Job, ranks: int) -> None:
        self._job, self._ranks = job, ranks
        self._holds = {step: job.points.hold("idle", step=step + 1) for step in range(1, 100)}
        self.step = 0

    def advance(self) -> tuple[float, float]:
        """Returns the seconds from the first rank's commit to the end of the last one's, and from then to the seal."""
        if self.step:
            self._holds[self.step].release()
        self.step += 1
        ended = max(each.time for each in self._job.points.wait("idle", self._ranks, PATIENCE, step=self.step + 1))
        self._job.sealed(self.step)
        sealed = time.monotonic()
        return ended - min(each.time for each in self._job.points.seen("commits", step=self.step)), sealed - ended

    def recover(self, struck_at: float) -> float:
        """The seconds to the end of the first new step, on the slowest rank."""
        self.advance()
        seconds = max(each.time for each in self._job.points.seen("step", step=self.step)) - struck_at
        self.advance()
        return seconds


def memory(node: Node) -> str:
    vault = sum(path.stat().st_blocks for path in node.shard_buffers()) >> 11
    pss = 0
    for each in (node.agent, *node.agent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):  # the zygote's trial import
            pss += each.memory_full_info().pss
    agent = node.agent.memory_info()
    return f"a vault of {vault} MiB; the agent's own {agent.rss - agent.shared >> 20} MiB; {pss >> 20} MiB of PSS"


def measure(ranks: int, layers: int, faults: int) -> None:
    with fresh_job() as job:
        stepper = Stepper(job, ranks)
        flags = {"nnodes": 2, "nproc_per_node": ranks // 2, "snapshot_every": 1, "lease_ttl": 30, "max_restarts": 99}
        job.configure(WORKLOADS / "layers.py", layers, **flags)
        first, victim = job.gang("ab")
        pauses, seals = zip(*[stepper.advance() for _ in range(FIRST_TOUCHES + SNAPSHOTS)][FIRST_TOUCHES:], strict=True)
        steps = [each.seconds for each in job.points.seen("step", rank=0)][FIRST_TOUCHES:]
        print(f"  a step: {spread(steps, 's')}\n  a snapshot: {spread(pauses, 's')}")
        print(f"  its seal: {spread(seals, 's')}\n  a node: {memory(first)}")

        workers, nodes = [], []
        for name in itertools.islice("cdefghij", faults):
            spare = job.start(name, "--rdzv-conf=is_host=false")
            spare.says("standbys have run the set-up")
            stepper.advance()
            struck_at = time.monotonic()
            victim.kill()
            nodes.append(stepper.recover(struck_at))
            victim = spare
            worker, struck_at = job.points.seen("idle", node=victim.name)[-1], time.monotonic()
            os.kill(worker.pid, signal.SIGKILL)
            workers.append(stepper.recover(struck_at))
        print(f"  a dead worker: {spread(workers, 's')}\n  a dead node: {spread(nodes, 's')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=3, choices=range(1, 9), help="of each kind")
    faults = parser.parse_args().faults
    for name, (ranks, layers) in SIZES.items():
        print(name, flush=True)
        measure(ranks, layers, faults)


if __name__ == "__main__":
    main()
