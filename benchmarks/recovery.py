"""From a launch, and from a kill, to the first new step on all ranks, under phalanx-run and under tuned torchrun."""

import argparse
import os
import signal
import statistics
import sys
import time

from benchmarks.common import WORKLOADS, fresh_job, spread, verdict
from tests.harness.job import Job, Node
from tests.harness.machine import eventually, tool

RANKS, KILL_AT = 4, 30
TARGETS = {("worker", "state"): 10, ("worker", "disk"): 8, ("node", "state"): 8}
LAUNCH_TARGET = 0.7
TUNING = "keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=1"


def start(job: Job, launcher: str, name: str, mode: str, script: str = "mlp.py") -> Node:
    flags = ["--nnodes=2", "--nproc-per-node=2", "--max-restarts=3", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    flags += [f"--rdzv-endpoint={job.endpoint}", f"--rdzv-id={job.id}"]
    conf, env = f"is_host={name == 'a'}", {}
    if launcher == "torchrun":
        flags += ["--monitor-interval=0.02", "--shutdown-timeout=1"]
        conf += f",{TUNING}"
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "LOGLEVEL": "INFO"}
    return job.launch(name, [tool(launcher), *flags, f"--rdzv-conf={conf}", WORKLOADS / script, mode], **env)


def measure(launcher: str, victim: str, mode: str) -> float:
    with fresh_job() as job:
        idle = job.points.hold("step", step=1, fresh=True)
        last = job.points.hold("step", step=KILL_AT, fresh=True, node="b")
        _, b = (start(job, launcher, name, mode) for name in "ab")
        idle.reached(RANKS)
        if victim == "node":  # beside a spare, torchrun never recovers from a worker's death: it restarts for ever
            spare = start(job, launcher, "c", mode)
            ready = "Rendezvous'ing worker group" if launcher == "torchrun" else ": warm"
            eventually(lambda: ready in spare.log, "the spare to stand by")
        idle.release()
        worker = last.reached(2)
        killed_at = time.monotonic()
        if victim == "node":
            b.kill()
        else:
            os.kill(worker.pid, signal.SIGKILL)
        last.release()
        steps = job.points.wait("step", RANKS, first=True, fresh=False, world=RANKS)
        return max(step.time for step in steps[:RANKS]) - killed_at


def launch(launcher: str) -> float:
    with fresh_job() as job:
        flags = ["--standalone", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"]
        flags += ["--monitor-interval=0.02"] * (launcher == "torchrun")
        launched_at = time.monotonic()
        job.launch("a", [tool(launcher), *flags, WORKLOADS / "mlp.py", "disk"])
        return max(step.time for step in job.points.wait("step", RANKS, step=1)) - launched_at


def compare_launches(runs: int) -> bool:
    ours, theirs = zip(*((launch("phalanx-run"), launch("torchrun")) for _ in range(runs)), strict=True)
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"launch: phalanx-run {spread(ours, 's')}, torchrun {spread(theirs, 's')}")
    return verdict(f"{ratio:.2f}x torchrun's time; the target is {LAUNCH_TARGET}x", ratio <= LAUNCH_TARGET)


def compare(victim: str, mode: str, target: float, runs: int) -> bool:
    pairs = [(measure("phalanx-run", victim, mode), measure("torchrun", victim, "disk")) for _ in range(runs)]
    ours, theirs = zip(*pairs, strict=True)
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"{victim} killed: phalanx-run ({mode}) {spread(ours, 's')}, torchrun {spread(theirs, 's')}")
    return verdict(f"{ratio:.1f}x faster; the target is {target}x", ratio >= target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    held = [compare_launches(runs), *(compare(*case, target, runs) for case, target in TARGETS.items())]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
