"""Seeded random faults on real jobs: `make chaos`. A seed fixes the choices, and the machine's timing the rest.

The jobs of odd seeds recover in place.

SIGINT or SIGTERM, like --minutes, has the jobs that are running end early, with every check.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

from tests.chaos import faults
from tests.chaos.arena import NAMES, Arena
from tests.chaos.faults import Effect
from tests.chaos.reference import Reference, states_of
from tests.conftest import checked_job
from tests.harness.etcd import Etcd
from tests.harness.history import changes_of
from tests.partitions.network import Network
from tests.specs.trace import History, validate

SECOND_FAULTS = 0.3  # the share of recoveries that are struck again


def run(seed, count, folder, tell, must_end=lambda: False):
    """One job under `count` faults or one more. Returns their number by kind, and the states for a `Reference`."""
    rng, struck = random.Random(seed), Counter()
    with Etcd(folder, 3, crowded=True) as etcd, Network() as network:
        try:
            network.build(NAMES, *etcd.ports)
        except PermissionError:
            tell("no partitions: making network namespaces needs root")
            network = None
        kinds = [kind for kind in faults.ALONE if network or kind is not faults.partition]
        with (
            checked_job(folder / "job", etcd.endpoint) as job,
            Arena(job, etcd, network, rng, tell, in_place=bool(seed % 2)) as arena,
        ):
            try:
                arena.begin()
                while struck.total() < count and not must_end():
                    began = time.monotonic()
                    struck.update(strike(arena, rng.choice(kinds)))
                    arena.settle()
                    tell(f"  epoch {arena.view.job.epoch} trains, after {time.monotonic() - began:.1f} s")
                arena.finish()
            except Exception as error:
                error.add_note(f"the job had come through {struck.total()} faults")
                tell(traceback.format_exc())
                keep_evidence(job, folder)
                raise
        tell(f"the most that any node had: {arena.peaks}")
        history = History(changes_of([job]))
    divergence = validate([history])
    assert not divergence, str(divergence)
    tell(f"TLC accepts the {len(history.revisions)} revisions")
    return struck, states_of(job)


def strike(arena, kind):
    """Returns the names of the faults that found something to strike."""
    arena.aim()
    arena.tell(kind.__name__)
    with kind(arena) as effect:
        effects = {kind.__name__: effect}
        if effect is Effect.ENDS_THE_EPOCH and arena.rng.random() < SECOND_FAULTS:
            second = arena.rng.choice(faults.DURING_A_RECOVERY)
            arena.tell(f"  and {second.__name__}")
            with second(arena) as effects[f"{second.__name__} during a recovery"]:
                arena.moves_on()
        elif effect is Effect.ENDS_THE_EPOCH:
            arena.moves_on()
    return [name for name, effect in effects.items() if effect is not Effect.MISSED]


def keep_evidence(job, folder):
    with open(folder / "evidence.log", "w") as file, contextlib.suppress(Exception):
        points = [point for name in ("start", "restored", "step") for point in job.points.seen(name)]
        print(*sorted(points, key=lambda point: point.time)[-200:], *job.processes(), sep="\n", file=file)
        print(*changes_of([job]), sep="\n", file=file)


def run_logged(seed, count, folder):
    """Ends early once a file named `end` is beside the folder."""
    folder.mkdir()
    with open(folder / "chaos.log", "w", buffering=1) as log, contextlib.redirect_stdout(log):
        return run(seed, count, folder, lambda line: print(time.strftime("%T"), line), (folder.parent / "end").exists)


def campaign(flags, root, pool, reference):
    """Returns the faults of the jobs that passed, and the seeds of those that did not."""
    seeds, running, struck, failed = itertools.count(flags.seed), {}, Counter(), []

    def wants_another():
        promised = struck.total() + flags.each * (len(running) + len(failed))
        return len(running) < flags.parallel and promised < flags.faults and not (root / "end").exists()

    while running or wants_another():
        while wants_another():
            seed = next(seeds)
            running[pool.submit(run_logged, seed, flags.each, root / f"seed-{seed}")] = seed
        for ended in wait(running, return_when=FIRST_COMPLETED).done:
            seed = running.pop(ended)
            try:
                kinds, states = ended.result()
                reference.check(states)
            except Exception:
                failed.append(seed)
                print(f"seed {seed} FAILED; see {root}/seed-{seed}\n{traceback.format_exc()[-4000:]}", flush=True)
            else:
                struck += kinds
                print(f"seed {seed} passed {kinds.total()} faults, {struck.total()} so far: {dict(kinds)}", flush=True)
                shutil.move(root / f"seed-{seed}" / "chaos.log", root / f"seed-{seed}.log")
                shutil.rmtree(root / f"seed-{seed}")
    return struck, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--each", type=int, default=50, help="faults for one job")
    parser.add_argument("--seed", type=int, default=1, help="of the first job")
    parser.add_argument("--parallel", type=int, default=3, help="jobs at once")
    parser.add_argument("--minutes", type=float, default=0, help="after which no further fault is begun")
    parser.add_argument("--logs", type=Path, help="where to make the folder of logs")
    flags = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="phalanx-chaos-", dir=flags.logs)).resolve()
    print(f"the logs are in {root}", flush=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, lambda *_: (root / "end").touch())
    signal.setitimer(signal.ITIMER_REAL, 60 * flags.minutes)
    with (
        checked_job(root / "reference") as job,
        # A session each, so that Ctrl-C reaches only this process, and the jobs end in order.
        ProcessPoolExecutor(flags.parallel, multiprocessing.get_context("spawn"), os.setsid) as pool,
    ):
        struck, failed = campaign(flags, root, pool, Reference(job))
    print(*(f"{count:5} {kind}" for kind, count in struck.most_common()), sep="\n")
    print(f"{struck.total()} faults in jobs that passed; failed seeds: {failed or 'none'}")
    return bool(failed)
