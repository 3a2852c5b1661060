"""Runs the trials, contender after contender in each round, then writes the figures and the chart."""

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import verdict
from benchmarks.peers import chart, results, trials
from benchmarks.peers.contenders import BARE, CONTENDERS, DEFAULT, INPROCESS, NVRX, Contender, peer_versions
from benchmarks.peers.results import CHURN, FAULTS, OURS
from benchmarks.peers.workloads import WORKLOADS, Workload
from tests.harness.machine import ROOT

_CHURN_INTERVAL = 20
Trial = dict[str, Any]


class Results:
    """The trials so far. They are on disk after each one, so that an interrupted run loses little."""

    def __init__(self, path: Path, add: bool, forget: Sequence[str]) -> None:
        self._path = path
        self._about: dict[str, Any] = {"versions": _versions(), "machine": _machine()}
        earlier = json.loads(path.read_text())["trials"] if add and path.exists() else []
        forgotten = [each.name for each in CONTENDERS if each.key in forget]
        self._trials: list[Trial] = [trial for trial in earlier if trial["contender"] not in forgotten]

    def add(self, trial: Trial) -> None:
        trial |= {"commit": self._about["versions"]["phalanx"]["commit"], "at": time.strftime("%Y-%m-%d %H:%M:%S")}
        print(json.dumps(_rounded(trial)), flush=True)
        self._trials.append(trial)
        self.save()

    def save(self) -> dict[Workload, results.Summary]:
        found = {each: results.summarize([t for t in self._trials if t["workload"] == each.key]) for each in WORKLOADS}
        content = self._about | {"summary": {each.key: found[each] for each in found}, "trials": self._trials}
        self._path.write_text(json.dumps(_rounded(content), indent=1) + "\n")
        return found


class Round:
    """Each contender's turn at each kind of trial, on one workload. The order turns round from one to the next."""

    def __init__(self, flags: argparse.Namespace, workload: Workload, number: int, found: Results) -> None:
        self._flags, self._workload, self._number, self._results = flags, workload, number, found
        # Untuned torchrun takes minutes to fail, and has one round.
        chosen = [each for each in CONTENDERS if each.key in flags.contenders and (each is not DEFAULT or number == 0)]
        self._contenders = chosen[::-1] if number % 2 else chosen

    def faults(self) -> None:
        """Nodes come first: one whose workers keep dying would be swapped for the spare."""
        counts = dict.fromkeys(FAULTS[::-1], self._flags.node_faults) | {"dead worker": self._flags.worker_faults}
        chosen = {fault: count for fault, count in counts.items() if fault.replace(" ", "-") in self._flags.trials}
        for contender in self._contenders:
            # Ours is the divisor of every ratio, and its trials are short.
            left = [fault for fault in chosen for _ in range(chosen[fault] * (2 if contender.name in OURS else 1))]
            while left:
                self._one_job(contender, left)

    def churn(self, before: float | None) -> float | None:
        """The runs are set against the mean pace of the bare jobs before them and after. Returns the latter's."""
        seconds, before, runs = self._flags.churn_seconds, before or self._baseline(), []
        for contender in self._contenders:
            run = self._try(CHURN, contender, trials.many_faults, contender, self._workload, seconds, _CHURN_INTERVAL)
            runs.append(run)
        after = self._baseline()
        for run in runs:
            if "kept_steps" in run and before and after:
                run["baseline"] = statistics.mean([before, after])
                run["value"] = run["kept_steps"] / (seconds * run["baseline"])
        return after

    def _one_job(self, contender: Contender, left: list[str]) -> None:
        """Takes faults from `left`, until one fails; the others of its kind then go too."""
        with contextlib.ExitStack() as stack:
            job, running = secrets.token_hex(4), None

            def recover_from(fault: str) -> Any:
                nonlocal running
                spares = int(fault != "dead worker")
                running = running or stack.enter_context(trials.race(contender, self._workload, left, spares))
                return running.recover_from(fault)

            while left:
                if "failure" in self._try(fault := left[0], contender, recover_from, fault, job=job):
                    left[:] = [each for each in left if each != fault]
                    for node in running.job.nodes if running else ():
                        print(f"---- {node.name} ----\n{node.log[-1500:]}", file=sys.stderr)
                    return
                del left[0]

    def _baseline(self) -> float | None:
        return self._try("baseline", BARE, trials.no_fault, BARE, self._workload, self._flags.pace_seconds).get("value")

    def _try(self, kind: str, contender: Contender, trial: Callable[..., Any], *arguments: Any, job: str = "") -> Trial:
        record: Trial = {"workload": self._workload.key, "trial": kind, "contender": contender.name}
        record["job"] = job or secrets.token_hex(4)
        try:
            outcome = trial(*arguments)
        except trials.NoResult as failure:
            record["failure"] = str(failure)
        else:
            record |= dataclasses.asdict(outcome) if dataclasses.is_dataclass(outcome) else {"value": outcome}
        record["load_after"] = os.getloadavg()[0]
        self._results.add(record)
        return record


def _versions() -> dict[str, Any]:
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    ours = {"phalanx-train": version("phalanx-train"), "commit": commit.stdout.strip(), "torch": version("torch")}
    return {"python": platform.python_version(), "phalanx": ours, "peers": peer_versions()}


def _machine() -> dict[str, Any]:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    cpu = models[0].partition(": ")[2] if models else platform.machine()
    return {"cpu": cpu, "cores": len(os.sched_getaffinity(0)), "memory_gib": psutil.virtual_memory().total >> 30}


def _rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 4))


def _parse() -> argparse.Namespace:
    kinds = [fault.replace(" ", "-") for fault in FAULTS] + ["churn"]
    keys, workloads = [each.key for each in CONTENDERS], [each.key for each in WORKLOADS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--trials", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--contenders", nargs="+", choices=keys, default=keys)
    parser.add_argument("--rounds", type=int, default=3, help="with 0 and --add, it only gives the figures")
    parser.add_argument("--worker-faults", type=int, default=2, help="in one job; Phalanx has twice as many")
    parser.add_argument("--node-faults", type=int, default=1, help="the same, of each kind")
    parser.add_argument("--pace-seconds", type=float, default=8, help="of each baseline")
    parser.add_argument("--churn-seconds", type=float, default=80)
    parser.add_argument("--out", type=Path, default=ROOT / "build", help="the folder for peers.json and peers.svg")
    parser.add_argument("--add", action="store_true", help="keep the trials that are in peers.json")
    parser.add_argument("--forget", nargs="+", choices=keys, default=[], help="except those of these contenders")
    flags = parser.parse_args()
    if not Path(BARE.program).exists():
        parser.error("the peers are not installed; `make .tools/peers/installed` does that")
    for contender in (NVRX, INPROCESS):
        if contender.key in flags.contenders and not Path(contender.program).exists():
            print(f"{contender.name} did not install, and is left out")
            flags.contenders = [key for key in flags.contenders if key != contender.key]
    return flags


def main() -> int:
    flags = _parse()
    flags.out.mkdir(parents=True, exist_ok=True)
    found = Results(flags.out / "peers.json", flags.add, flags.forget)
    for workload in (each for each in WORKLOADS if each.key in flags.workloads and flags.rounds):
        workload.fetch()
        rounds, baseline = [Round(flags, workload, number, found) for number in range(flags.rounds)], None
        for each in rounds:
            each.faults()
        for each in rounds if "churn" in flags.trials else ():
            baseline = each.churn(baseline)
    summaries = found.save()
    chart.draw(summaries, flags.out / "peers.svg")
    for workload, summary in summaries.items():
        for kind, figures in summary.items():
            for name, figure in figures.items():
                text = results.describe("{:.3g}", figure["by_job"])[1] if "by_job" in figure else "none"
                print(f"{workload.key}, {kind}, {name}: {text}", *figure["failures"], sep="; ")
    held = [verdict(*each) for workload, summary in summaries.items() for each in results.verdicts(workload, summary)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
