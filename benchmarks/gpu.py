"""On one GPU: a snapshot's stall beside DCP's, the pace with a snapshot at every step, and a recovery beside torchrun.

TEST_DEVICE=cpu runs the same with small sizes, which shows only that it runs.
"""

import argparse
import dataclasses
import statistics
import sys

from torch.distributed.run import get_args_parser

from benchmarks.common import WORKLOADS, fresh_job, spread, verdict
from benchmarks.peers.contenders import PHALANX, RECOVERABLE, TUNED, Contender
from benchmarks.peers.trials import NoResult, race
from benchmarks.peers.workloads import MLP
from phalanx_train.checkpoint.vault import SLOTS_PER_RANK
from tests.gpu.device import DEVICE, describe
from tests.harness.machine import tool

ON_GPU = DEVICE == "cuda"
MIB, STEP_SECONDS, STEPS, ROUNDS, RECOVERIES = (4096, 1.0, 20, 4, 3) if ON_GPU else (12, 0.05, 5, 2, 1)
WARM_UP = SLOTS_PER_RANK + 1  # steps, in which the buffers are made and pinned
PACE_TARGET = 0.99
NEVER = 10**6  # steps between snapshots
LONGEST_RUN = 120  # seconds


def train(steps: int, snapshot_every: int, products: int, *timed_from: int) -> tuple[list, list]:
    """The points at the top of each step and those with timings, after the warm-up."""
    with fresh_job() as job:
        arguments = DEVICE, MIB, WARM_UP + steps, STEP_SECONDS, products, *timed_from
        job.configure(WORKLOADS / "large_step.py", *arguments, snapshot_every=snapshot_every, replicas=1)
        node = job.start("a")
        assert node.exit_code(LONGEST_RUN) == 0 and "phalanx: " not in node.log, "a run failed, or lost its side stream"
        return job.points.seen("top")[WARM_UP:], job.points.seen("timed")[1:]


def stall() -> bool:
    rounds = train(ROUNDS, 1, 0, WARM_UP - 1)[1]
    ours, theirs = [1000 * each.ours for each in rounds], [1000 * each.theirs for each in rounds]
    print(f"{MIB} MiB: commit() stalls training for {spread(ours, 'ms')}; async_save for {spread(theirs, 'ms')}")
    share = statistics.median(ours) / statistics.median(theirs)
    return verdict(f"commit() takes {share:.2f}x async_save's time", share < 1)


def pace() -> bool:
    """The run with snapshots is between two without, since a GPU slows as it warms."""
    products, lengths = 0, []
    for every in (NEVER, 1, NEVER):
        tops = train(STEPS + 1, every, products)[0]
        products = tops[0].products
        lengths.append((tops[-1].time - tops[0].time) / STEPS)
    before, during, after = lengths
    print(f"{MIB} MiB: a step takes {during:.4f} s with a snapshot, and {before:.4f} and {after:.4f} s without")
    share = (before + after) / 2 / during
    return verdict(f"training keeps {share:.1%} of its pace; the target is {PACE_TARGET:.0%}", share >= PACE_TARGET)


def tuned_torchrun() -> Contender:
    """This Python's, with those of the flags that it has. Ranks that share a GPU are slow to start NCCL."""
    known = get_args_parser().format_help()
    return dataclasses.replace(
        TUNED,
        program=tool("torchrun"),
        flags=[each for each in TUNED.flags if each.partition("=")[0] in known],
        env=TUNED.env | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1"},
        group_timeout=20,
    )


def recovery() -> bool:
    """A job for each launcher, in which one worker after another is killed."""
    medians, faults = {}, ["dead worker"] * RECOVERIES
    for contender in (RECOVERABLE, PHALANX, tuned_torchrun()):
        try:
            with race(contender, MLP, faults) as running:
                found = [running.recover_from(fault) for fault in faults]
        except NoResult as error:
            return verdict(f"{contender.name}: {error}", False)
        seconds = [each.value for each in found]
        print(f"{contender.name}: from a worker's death to the next step {spread(seconds, 's')}")
        for phase in found[0].phases:
            print(f"    {phase}: {spread([each.phases[phase] for each in found], 's')}")
        medians[contender.name] = statistics.median(seconds)
    theirs = medians.pop(TUNED.name)
    for name, ours in medians.items():
        verdict(f"{name} is {theirs / ours:.1f}x as fast as tuned torchrun", ours < theirs)
    return max(medians.values()) < theirs


def main() -> int:
    parts = {part.__name__: part for part in (stall, pace, recovery)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(describe())
    if not ON_GPU:
        print("the targets are for a GPU, so a miss here is no failure")
    held = [part() for name, part in parts.items() if only in (None, name)]
    return 0 if all(held) or not ON_GPU else 1


if __name__ == "__main__":
    sys.exit(main())
