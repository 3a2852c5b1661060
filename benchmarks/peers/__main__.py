"""Runs the trials, contender after contender in each round, then writes the figures and the chart."""

import argparse
import dataclasses
import json
import os
import platform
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
from benchmarks.peers.contenders import BARE, CONTENDERS, DEFAULT, NVRX, PHALANX, Contender, peer_versions
from benchmarks.peers.results import CHURN, FAULTS, PACE, RATIOS
from tests.harness.machine import ROOT

_CHURN_INTERVAL = 20


class Run:
    """The trials so far. They are on disk after each one, so that an interrupted run loses little."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self._contenders = [each for each in CONTENDERS if each.key in flags.contenders]
        self._trials: list[dict[str, Any]] = []
        self._about = {"versions": _versions(), "machine": _machine(), "date": time.strftime("%Y-%m-%d")}
        if NVRX in self._contenders and not Path(NVRX.program).exists():
            print(f"{NVRX.name} did not install, and is left out")
            self._contenders.remove(NVRX)

    def faults(self, faults: Sequence[str], rounds: int) -> None:
        for number in range(rounds):
            for fault in (each for each in faults if each.replace(" ", "-") in self._flags.trials):
                for contender in self._turns(number):
                    # Ours is the divisor of every ratio, and its trials are short.
                    for _ in range(2 if contender is PHALANX else 1):
                        self._try(fault, contender, lambda: trials.one_fault(contender, fault))  # noqa: B023

    def pace(self) -> None:
        for number in range(self._flags.rounds):
            others = [each for each in self._turns(number) if each not in (PHALANX, DEFAULT)]
            for contender in (BARE, PHALANX, PHALANX, BARE, *others * (number == 0)):
                self._pace_of(contender)

    def churn(self) -> None:
        """Each run is set against the mean pace of the bare jobs just before it and just after."""
        seconds, before = self._flags.churn_seconds, self._baseline()
        for contender in self._contenders:
            trial = self._try(CHURN, contender, lambda: trials.many_faults(contender, seconds, _CHURN_INTERVAL))  # noqa: B023
            after = self._baseline()
            if "kept_steps" in trial and before and after:
                trial["baseline"] = statistics.mean(before + after)
                trial["value"] = trial["kept_steps"] / (seconds * trial["baseline"])
            before = after

    def save(self) -> dict[str, Any]:
        summary = results.summarize(self._trials)
        text = json.dumps(_rounded(self._about | {"summary": summary, "trials": self._trials}), indent=1)
        (self._flags.out / "peers.json").write_text(text + "\n")
        return summary

    def _turns(self, number: int) -> Sequence[Contender]:
        """Untuned torchrun takes a minute to fail, and has one round. The order turns round each time."""
        chosen = [each for each in self._contenders if each is not DEFAULT or number == 0]
        return chosen[::-1] if number % 2 else chosen

    def _baseline(self) -> list[float]:
        """One job's pace can be a tenth off the next one's."""
        return [pace for _ in range(2) if (pace := self._pace_of(BARE, "baseline"))]

    def _pace_of(self, contender: Contender, kind: str = PACE) -> float | None:
        return self._try(kind, contender, lambda: trials.no_fault(contender, self._flags.pace_seconds)).get("value")

    def _try(self, kind: str, contender: Contender, trial: Callable[[], Any]) -> dict[str, Any]:
        record = {"trial": kind, "contender": contender.name, "busy_before": psutil.cpu_percent(0.3) / 100}
        try:
            outcome = trial()
        except trials.NoResult as failure:
            record["failure"] = str(failure)
        else:
            record |= dataclasses.asdict(outcome) if dataclasses.is_dataclass(outcome) else {"value": outcome}
        record["load_after"] = os.getloadavg()[0]
        print(json.dumps(_rounded(record)), flush=True)
        self._trials.append(record)
        self.save()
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


def main() -> int:
    kinds = [fault.replace(" ", "-") for fault in FAULTS] + ["pace", "churn"]
    keys = [contender.key for contender in CONTENDERS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--contenders", nargs="+", choices=keys, default=keys)
    parser.add_argument("--rounds", type=int, default=3, help="half as many of the faults that have no target")
    parser.add_argument("--pace-seconds", type=float, default=15)
    parser.add_argument("--churn-seconds", type=float, default=300)
    parser.add_argument("--out", type=Path, default=ROOT / "build", help="the folder for peers.json and peers.svg")
    flags = parser.parse_args()
    if not Path(BARE.program).exists():
        parser.error("the peers are not installed; `make .tools/peers/installed` does that")
    flags.out.mkdir(parents=True, exist_ok=True)
    run = Run(flags)
    run.faults(list(RATIOS), flags.rounds)
    if "pace" in flags.trials:
        run.pace()
    if "churn" in flags.trials:
        run.churn()
    run.faults([fault for fault in FAULTS if fault not in RATIOS], (flags.rounds + 1) // 2)
    summary = run.save()
    chart.draw(summary, flags.out / "peers.svg")
    return 0 if all([verdict(*each) for each in results.verdicts(summary)]) else 1  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
