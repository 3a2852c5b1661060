"""For how long each adapter's snapshot blocks training, beside a plain copy and the framework's own save."""

import argparse
import statistics
import sys
from collections import defaultdict

from benchmarks.common import WORKLOADS, fresh_job, spread, verdict
from phalanx_train.checkpoint.vault import SLOTS_PER_RANK

TARGET = 1.3  # times a plain copy of the rank's state
TIMEOUT = 600  # seconds for a turn
OWN_SAVES = {
    "dcp": ("dcp.save",),
    "dcp-async": ("dcp.async_save",),
    "lightning": ("Trainer.save_checkpoint",),
    "deepspeed": ("engine.save_checkpoint",),
    "trainer": ("Trainer's save",),
}
NOWHERE, SHARED, CPU = "dcp.save to nowhere", "a digest and a share's copy", "CPU time of the snapshot's thread"


def measure(name: str, ranks: int, width: int, layers: int, rounds: int) -> dict[str, list[float]]:
    """The milliseconds of each kind of turn in each round, on its slowest rank."""
    turns = ("nothing", *OWN_SAVES[name], *[NOWHERE] * (name == "dcp"), "snapshot")
    unmeasured, steps = SLOTS_PER_RANK * len(turns), (SLOTS_PER_RANK + rounds) * len(turns)  # a buffer's first use
    with fresh_job() as job:
        holds = {step: job.points.hold("idle", step=step) for step in range(len(turns) + 1, steps + 2, len(turns))}
        flags = {"nproc_per_node": ranks, "snapshot_every": len(turns), "replicas": 1}
        job.configure(WORKLOADS / f"saving_{name.partition('-')[0]}.py", width, layers, steps + 1, *turns, **flags)
        node = job.start("a")
        for step, hold in holds.items():
            job.points.wait("idle", ranks, TIMEOUT, step=step)
            job.sealed(step - 1)  # so the turn before did take a snapshot, and the agent's work on it is over
            hold.release()
        assert node.exit_code(TIMEOUT) == 0
        state = job.points.seen("state", rank=0)[0]
        slowest: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for point in job.points.seen("timed"):
            if unmeasured < point.step <= steps:
                slowest[point.what][point.step] = max(slowest[point.what][point.step], 1000 * point.seconds)
                if point.what == "snapshot":
                    slowest[CPU][point.step] = max(slowest[CPU][point.step], 1000 * point.cpu)
    print(f"{name}: each of {ranks} ranks holds {state.bytes / 2**20:.0f} MiB in {state.tensors} tensors")
    return {what: list(by_step.values()) for what, by_step in slowest.items()}


def judge(name: str, times: dict[str, list[float]]) -> list[bool]:
    for what, samples in times.items():
        print(f"    {what}: {spread(samples, 'ms')}")
    medians = {what: statistics.median(samples) for what, samples in times.items()}
    copy = min(medians["one copy_"], medians["a copy_ for each tensor"])
    ours, *theirs = (medians[what] - medians["nothing"] for what in ("snapshot", *OWN_SAVES[name]))
    floors = {"dcp": copy + medians.get(NOWHERE, 0), "lightning": medians[SHARED], "trainer": medians[SHARED]}
    print(f"    {ours:.0f} ms, over a copy of {copy:.0f}; the floor is {floors.get(name, copy) / copy:.2f}x")
    return [
        verdict(f"{name}: {ours / copy:.2f}x the faster plain copy; the target is {TARGET}x", ours <= TARGET * copy),
        *(
            verdict(f"{name}: {ours / own:.2f}x {what}; the target is under 1x", ours < own)
            for what, own in zip(OWN_SAVES[name], theirs, strict=True)
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=OWN_SAVES)
    parser.add_argument("--ranks", type=int, default=2, help="each needs a core")
    parser.add_argument("--width", type=int, default=384, help="of the transformer; a multiple of 4")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    names = [args.only] if args.only else OWN_SAVES
    sizes = args.ranks, args.width, args.layers, args.rounds
    results = [held for name in names for held in judge(name, measure(name, *sizes))]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
