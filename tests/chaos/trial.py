"""One job of the campaign, under the faults that its seed chooses."""

import contextlib
import json
import random
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.chaos import faults
from tests.chaos.arena import Arena
from tests.chaos.faults import Effect
from tests.chaos.reference import states_of
from tests.chaos.workloads import workload_of
from tests.conftest import checked_job
from tests.harness.etcd import Etcd
from tests.harness.history import changes_of
from tests.partitions.network import Network
from tests.specs.trace import History, validate

SECOND_FAULTS = 0.3  # the share of recoveries that are struck again


def run(workload, seed, count, folder, tell, must_end=lambda: False):
    """One job under `count` faults or one more. Returns their number by kind, and the states for a `Reference`."""
    rng, struck = random.Random(seed), Counter()
    with Etcd(folder, 3, crowded=True) as etcd, Network() as network:
        try:
            network.build(workload.names, *etcd.ports)
        except PermissionError:
            tell("no partitions: making network namespaces needs root")
            network = None
        with (
            checked_job(folder / "job", etcd.endpoint) as job,
            Arena(job, etcd, network, workload, rng, tell) as arena,
        ):
            try:
                arena.begin()
                kinds = faults.possible_in(arena)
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


def main(seed, count, folder):
    """Leaves its result in the folder. It ends early once a file named `end` is beside that."""

    def tell(line):
        print(time.strftime("%T"), line, flush=True)

    seed, folder = int(seed), Path(folder)
    struck, states = run(workload_of(seed), seed, int(count), folder, tell, (folder.parent / "end").exists)
    (folder / "result.json").write_text(json.dumps([struck, sorted(states)]))
