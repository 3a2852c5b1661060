"""Seeded random faults on real jobs: `make chaos`. A seed fixes the choices, and the machine's timing the rest.

It goes on from its ledger, until that has enough faults on the present source. SIGINT or SIGTERM, like --minutes, has
the jobs that are running end early, with every check.
"""

import argparse
import contextlib
import json
import math
import shutil
import signal
import subprocess
import tempfile
import traceback
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

from tests.chaos.ledger import Ledger, source_digest
from tests.chaos.reference import Reference
from tests.chaos.workloads import workload_of
from tests.harness.machine import ROOT

_TRIAL = "import sys; from tests.chaos.trial import main; main(*sys.argv[1:])"


def run_trial(seed, count, folder):
    """In the workload's own Python, and in a session, so that Ctrl-C reaches only the campaign."""
    folder.mkdir()
    command = [workload_of(seed).python, "-c", _TRIAL, str(seed), str(count), folder]
    with open(folder / "chaos.log", "w") as log:
        ended = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
    assert not ended.returncode, (folder / "chaos.log").read_text(errors="replace")[-3000:]
    struck, states = json.loads((folder / "result.json").read_text())
    return struck, set(map(tuple, states))


def campaign(flags, root, pool, ledger):
    """Returns the seeds of the jobs that failed."""
    seeds, running, failed = iter(flags.seeds or ledger.seeds()), {}, []
    reference = Reference(root)

    def count_for(seed):
        return math.ceil(flags.each * workload_of(seed).share)

    def wants_another():
        promised = ledger.on_this_source() + sum(map(count_for, [*running.values(), *failed]))
        is_wanted = flags.seeds or promised < flags.faults
        return is_wanted and len(running) < flags.parallel and not (root / "end").exists()

    while True:
        while wants_another() and (seed := next(seeds, None)) is not None:
            running[pool.submit(run_trial, seed, count_for(seed), root / f"seed-{seed}")] = seed
        if not running:
            return failed
        for ended in wait(running, return_when=FIRST_COMPLETED).done:
            workload, folder = workload_of(seed := running.pop(ended)), root / f"seed-{seed}"
            try:
                struck, states = ended.result()
                with open(root / "reference.log", "a") as log, contextlib.redirect_stdout(log):
                    reference.check(workload, states)
            except Exception:
                failed.append(seed)
                ledger.add(seed, workload, None)
                print(f"seed {seed} ({workload}) FAILED; see {folder}\n{traceback.format_exc()}", flush=True)
            else:
                ledger.add(seed, workload, struck)
                passed = f"{sum(struck.values())} faults, {ledger.on_this_source()} so far"
                print(f"seed {seed} ({workload}) passed {passed}", flush=True)
                shutil.move(folder / "chaos.log", root / f"seed-{seed}.log")
                shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="on the present source")
    parser.add_argument("--each", type=int, default=60, help="faults for one job")
    parser.add_argument("--seeds", type=int, nargs="+", help="run just these jobs")
    parser.add_argument("--parallel", type=int, default=3, help="jobs at once")
    parser.add_argument("--minutes", type=float, default=0, help="after which no further fault is begun")
    parser.add_argument("--ledger", type=Path, default=Path(__file__).with_name("ledger.jsonl"))
    parser.add_argument("--logs", type=Path, help="where to make the folder of logs")
    flags = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="phalanx-chaos-", dir=flags.logs)).resolve()
    print(f"the logs are in {root}", flush=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, lambda *_: (root / "end").touch())
    signal.setitimer(signal.ITIMER_REAL, 60 * flags.minutes)
    ledger = Ledger(flags.ledger, source_digest())
    with ThreadPoolExecutor(flags.parallel) as pool:
        failed = campaign(flags, root, pool, ledger)
    print(ledger.summary())
    return bool(failed)
