"""From single trials to medians with their spread, and from those to a verdict on each target."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.peers.contenders import BARE, PHALANX, TORCHFT, TUNED

FAULTS = ("dead worker", "dead node", "frozen node", "drain")
UNSTARTED = "did not start"  # which says nothing of a contender
PACE, CHURN = "steps a second", "effective training time"

RATIOS = {
    "dead worker": {TUNED.name: 15, TORCHFT.name: 10},
    "dead node": {TUNED.name: 12, TORCHFT.name: 10},
}
OTHER_RATIO, PACE_SHARE, EFFECTIVE_TIME = 4, 0.97, 0.92

Summary = dict[str, dict[str, dict[str, Any]]]  # by kind of trial, and contender


def summarize(trials: Sequence[dict[str, Any]]) -> Summary:
    grouped: defaultdict[str, defaultdict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        grouped[trial["trial"]][trial["contender"]].append(trial)
    return {kind: {name: _figure(each) for name, each in group.items()} for kind, group in grouped.items()}


def _figure(trials: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Trials that failed are listed, and count for nothing in the median."""
    figure: dict[str, Any] = {"runs": len(trials), "failures": [t["failure"] for t in trials if t.get("failure")]}
    if values := [trial["value"] for trial in trials if "value" in trial]:
        figure |= {"median": statistics.median(values), "least": min(values), "most": max(values)}
    if split := [trial["phases"] for trial in trials if "phases" in trial]:
        figure["phases"] = {name: statistics.median(each[name] for each in split) for name in split[0]}
    for name in ("stalled", "steps_lost"):
        if values := [trial[name] for trial in trials if name in trial]:
            figure[name] = statistics.median(values)
    return figure


def never_started(figure: dict[str, Any]) -> bool:
    return sum(failure.startswith(UNSTARTED) for failure in figure["failures"]) == int(figure["runs"])


def verdicts(summary: Summary) -> Iterator[tuple[str, bool]]:
    """Of the targets that the run has figures for."""
    for kind, figures in summary.items():
        if not (ours := figures.get(PHALANX.name)):
            continue
        if ours["failures"] or "median" not in ours:
            yield f"{kind}: Phalanx failed ({', '.join(ours['failures'])})", False
            continue
        absent = [name for name, figure in figures.items() if never_started(figure)]
        yield from ((f"{kind}: {name} {UNSTARTED}, so there is nothing to compare", False) for name in absent)
        peers = {name: each.get("median") for name, each in figures.items() if each is not ours and name not in absent}
        if kind in RATIOS:
            for name, theirs in peers.items():
                yield _faster(kind, name, ours["median"], theirs)
        elif kind == PACE and (bare := peers.get(BARE.name)):
            share = ours["median"] / bare
            yield f"no faults: {share:.1%} of bare torchrun's pace; the target is {PACE_SHARE:.0%}", share >= PACE_SHARE
        elif kind == CHURN:
            best = max(filter(None, peers.values()), default=0.0)
            yield f"{kind}: {ours['median']:.3f}; the target is {EFFECTIVE_TIME}", ours["median"] >= EFFECTIVE_TIME
            if peers:
                yield f"{kind}: the best peer has {best:.3f}", ours["median"] > best


def _faster(fault: str, peer: str, ours: float, theirs: float | None) -> tuple[str, bool]:
    if theirs is None:
        return f"{fault}: {peer} never recovered", True
    target = RATIOS[fault].get(peer, OTHER_RATIO)
    return f"{fault}: {theirs / ours:.1f}x faster than {peer}; the target is {target}x", theirs / ours >= target
