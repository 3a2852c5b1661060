"""From single trials to medians and ratios with their intervals, and from those to a verdict on each target."""

import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.peers.contenders import INPROCESS, PHALANX, RECOVERABLE, TORCHFT, TUNED
from benchmarks.peers.workloads import GPT2, MLP, Workload

DEATHS = ("dead worker", "dead node")
FAULTS = (*DEATHS, "frozen node", "drain")
UNSTARTED = "did not start"  # which says nothing of a contender
CHURN = "effective training time"
OURS = (RECOVERABLE.name, PHALANX.name)
_RESAMPLES = 2000

Summary = dict[str, dict[str, dict[str, Any]]]  # of one workload, by kind of trial and contender
Samples = Sequence[Sequence[float]]  # by job, since the trials of one job are alike


@dataclass(frozen=True)
class Targets:
    """A ratio or a share of 0 is only reported."""

    ratios: dict[str, tuple[float, float]]  # by peer: how many times faster, after each of DEATHS
    other_ratio: float
    effective_time: float


TARGETS = {
    (MLP, RECOVERABLE.name): Targets({TUNED.name: (30, 25)}, 0, 0.93),
    (GPT2, RECOVERABLE.name): Targets({TUNED.name: (40, 30)}, 1, 0),
    (MLP, PHALANX.name): Targets({TUNED.name: (15, 12), TORCHFT.name: (10, 10), INPROCESS.name: (0, 0)}, 4, 0.92),
}


def summarize(trials: Sequence[dict[str, Any]]) -> Summary:
    grouped: defaultdict[str, defaultdict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        grouped[trial["trial"]][trial["contender"]].append(trial)
    return {kind: {name: _figure(each) for name, each in group.items()} for kind, group in grouped.items()}


def _figure(trials: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Trials that failed are listed, and count for nothing in the median."""
    figure: dict[str, Any] = {"runs": len(trials), "failures": [t["failure"] for t in trials if t.get("failure")]}
    by_job = defaultdict(list)
    for trial in (each for each in trials if "value" in each):
        by_job[trial["job"]].append(trial["value"])
    if values := [value for each in by_job.values() for value in each]:
        figure |= {"median": statistics.median(values), "least": min(values), "most": max(values)}
        figure["by_job"] = list(by_job.values())
    if split := [trial["phases"] for trial in trials if "phases" in trial]:
        figure["phases"] = {name: statistics.median(each[name] for each in split) for name in split[0]}
    for name in ("stalled", "steps_lost"):
        if values := [trial[name] for trial in trials if name in trial]:
            figure[name] = statistics.median(values)
    return figure


def interval(above: Samples, below: Samples | None = None) -> tuple[float, float] | None:
    """The 90% bootstrap interval of a median, or of a ratio of two: it draws jobs, and then trials within each.

    There is none if a side has a single trial.
    """
    if any(sum(map(len, side)) < 2 for side in (above, below) if side):
        return None
    draws = random.Random(0)

    def median(jobs: Samples) -> float:
        drawn = draws.choices(jobs, k=len(jobs))
        return statistics.median(value for job in drawn for value in draws.choices(job, k=len(job)))

    cuts = statistics.quantiles((median(above) / (median(below) if below else 1) for _ in range(_RESAMPLES)), n=20)
    return cuts[0], cuts[-1]


def describe(form: str, above: Samples, below: Samples | None = None) -> tuple[float, str]:
    """A median or a ratio of two; and that as text, with its interval and what it rests on."""
    sides = [side for side in (above, below) if side]
    medians = [statistics.median(value for job in side for value in job) for side in sides]
    value = medians[0] / (medians[1] if below else 1)
    ends = " to ".join(map(form.format, found)) if (found := interval(above, below)) else "no interval"
    counts = " and ".join(f"{sum(map(len, side))} in {len(side)}" for side in sides)
    return value, f"{form.format(value)} ({ends}; trials in jobs: {counts})"


def never_started(figure: dict[str, Any]) -> bool:
    return sum(failure.startswith(UNSTARTED) for failure in figure["failures"]) == int(figure["runs"])


def verdicts(workload: Workload, summary: Summary) -> Iterator[tuple[str, bool]]:
    """Of the targets that the run has figures for. Each goes by the medians."""
    for name in OURS:
        targets = TARGETS.get((workload, name))
        for kind, figures in summary.items():
            if targets and name in figures:
                for claim, holds in _judge(kind, figures[name], figures, targets):
                    yield f"{workload.key}, {name}, {kind}: {claim}", holds


def _judge(
    kind: str, ours: dict[str, Any], figures: dict[str, dict[str, Any]], targets: Targets
) -> Iterator[tuple[str, bool]]:
    if ours["failures"] or "median" not in ours:
        yield f"failed ({', '.join(ours['failures'])})", False
        return
    absent = [name for name, figure in figures.items() if never_started(figure)]
    yield from ((f"{name} {UNSTARTED}, so there is nothing to compare", False) for name in absent)
    peers = {name: each.get("by_job") for name, each in figures.items() if name not in (*OURS, *absent)}
    if kind in DEATHS:
        for name, theirs in peers.items():
            target = targets.ratios[name][DEATHS.index(kind)] if name in targets.ratios else targets.other_ratio
            if theirs:
                yield _against(f"as fast as {name}", target, "{:.3g}x", theirs, ours["by_job"])
            else:
                yield f"{name} never recovered", True
    elif kind == CHURN:
        yield _against("of bare torchrun's steps", targets.effective_time, "{:.3f}", ours["by_job"])
        if rivals := [name for name, theirs in peers.items() if theirs and figures[name]["median"]]:
            best = max(rivals, key=lambda name: figures[name]["median"])
            yield _against(f"that of the best peer, {best}", 1, "{:.2f}x", ours["by_job"], peers[best])


def _against(what: str, target: float, form: str, above: Samples, below: Samples | None = None) -> tuple[str, bool]:
    value, text = describe(form, above, below)
    return f"{text} {what}" + f"; the target is {form.format(target)}" * bool(target), value >= target
