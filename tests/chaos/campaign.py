"""Seeded random faults on real jobs: `make chaos`. A seed fixes the choices, and the machine's timing the rest."""

import argparse
import contextlib
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.chaos import faults
from tests.chaos.arena import NAMES, RANKS, Arena, undisturbed_digests
from tests.conftest import checked_job
from tests.harness.etcd import Etcd
from tests.harness.history import changes_of
from tests.partitions.network import Network
from tests.specs.trace import History, validate

SECOND_FAULTS = 0.3  # the share of recoveries that are struck again


def run(seed, count, folder, tell=lambda _: None):
    """One job under `count` faults or one more. Returns how many there were of each kind."""
    rng, struck = random.Random(seed), Counter()
    with Etcd(folder, 3) as etcd, Network() as network:
        try:
            network.build(NAMES, *etcd.ports)
        except PermissionError:
            network = None
        kinds = [kind for kind in faults.ALONE if network or kind is not faults.partition]
        with checked_job(folder / "job", etcd.endpoint) as job:
            arena = Arena(job, etcd, network, rng)
            while struck.total() < count:
                began, together = time.monotonic(), strike(arena, rng.choice(kinds), tell)
                arena.settle()
                struck.update(together)
                tell(f"  epoch {arena.view.job.epoch} trains, after {time.monotonic() - began:.1f} s")
            steps = arena.finish()
        history = History(changes_of([job]))
    with checked_job(folder / "reference") as reference:
        assert job.digests() == undisturbed_digests(reference, steps) and len(job.digests()) == RANKS
    divergence = validate([history])
    assert not divergence, str(divergence)
    return struck


def strike(arena, kind, tell):
    together = [kind.__name__]
    tell(kind.__name__)
    with kind(arena) as ends_the_epoch:
        if ends_the_epoch and arena.rng.random() < SECOND_FAULTS:
            second = arena.rng.choice(faults.DURING_A_RECOVERY)
            together.append(f"{second.__name__} during a recovery")
            tell(f"  and {second.__name__}")
            with second(arena):
                arena.moves_on()
        elif ends_the_epoch:
            arena.moves_on()
    return together


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--each", type=int, default=50, help="faults for one job")
    parser.add_argument("--seed", type=int, default=1, help="of the first job")
    flags = parser.parse_args()
    struck, failed = Counter(), []
    for seed in range(flags.seed, flags.seed + -(-flags.faults // flags.each)):
        folder = Path(tempfile.mkdtemp(prefix=f"phalanx-chaos-{seed}-"))
        try:
            with open(folder / "chaos.log", "w", buffering=1) as log, contextlib.redirect_stdout(log):
                struck += run(seed, flags.each, folder, lambda line: print(time.strftime("%T"), line))
        except Exception:
            failed.append(seed)
            print(f"seed {seed} FAILED, and its logs are in {folder}\n{traceback.format_exc(-4)[-3000:]}", flush=True)
        else:
            print(f"seed {seed} ended bit-identical; {struck.total()} faults so far", flush=True)
            shutil.rmtree(folder)
    print(*(f"{count:5} {kind}" for kind, count in struck.most_common()), sep="\n")
    print(f"{struck.total()} faults in jobs that passed; failed seeds: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
