"""What a drill says of a script with a `recoverable` function: why workers did not stay, and what leaks."""

from collections import defaultdict

from phalanx_launcher.cli.drill.report import DrillLeak, DrillReport, Verdict
from phalanx_launcher.cli.drill.run import DrillRun
from phalanx_launcher.cli.report.fold import fold
from phalanx_launcher.cli.report.reader import Reader
from phalanx_train.worker.drill.hook import Place

_SHOWN_REASONS = 3  # for each fault
_FIXES = {
    Place.OBJECT: "Another library's object is not put back. Make it in the function, or change it only in the set-up.",
    Place.ITEM: "Items after a container's first 1,000 are not put back. Have the function change a copy.",
    Place.NAME: "A name that the function adds to a module stays. Give it a value in the set-up, or make it local.",
    Place.GLOBAL: "A library's global is not put back. Set it at the top of the function, whatever it was before.",
}
_UNSEEN_HINT = (
    "Workers stayed, so the cause may also be what one call of the function leaves for the next in a file or in native "
    "code. If a drill without @phalanx.recoverable is exact, that is so."
)


def note_workers(run: DrillRun, report: DrillReport) -> None:
    """Say why workers did not stay, as their agents have logged it."""
    log, job = run.event_log
    events = (each for each in Reader().events([str(log)] if log.is_file() else []) if each.job == job)
    logged = {each.epoch: each.workers for summary in fold(events) for each in summary.recoveries}
    for recovery in run.recoveries:
        groups = logged.get(recovery.epoch or 0, ())
        if not groups and not recovery.stayed:  # the function is not recoverable
            recovery.stayed = None
        others = [
            each for each in groups if each.why and (each.size, f"rank {each.ranks[0][0]}") != (1, recovery.victim)
        ]
        recovery.replaced = list(map(str, others))
        report.notes += (
            f"After the {recovery.fault} at step {recovery.step}, {each}." for each in others[:_SHOWN_REASONS]
        )
    counts = [each.stayed for each in run.recoveries if each.stayed is not None]
    if counts and not any(counts):
        report.notes.append("No worker stayed, so a second call of the recoverable function was not put to the test.")


def judge_leaks(run: DrillRun, report: DrillReport) -> None:
    """Add the leaks to a report that has its verdict. Those that are seldom to blame are left out of a good one."""
    is_wrong = report.verdict not in (Verdict.IDENTICAL, Verdict.TOO_SHORT)
    ranks = defaultdict(set)
    for each in run.gate.leaks:
        for leak in each.leaks:
            if leak.is_likely or is_wrong:
                ranks[leak].add(each.rank)
    leaks = sorted(ranks, key=lambda leak: (not leak.is_likely, leak.variable))
    report.leaks = [DrillLeak(leak.variable, leak.place, sorted(ranks[leak]), _FIXES[leak.place]) for leak in leaks]
    if leaks and report.verdict is Verdict.IDENTICAL:
        report.notes.append("The leaks changed nothing in this drill. phalanx.untracked marks an object as harmless.")
    elif report.verdict is Verdict.DIFFERENT and not leaks and any(each.stayed for each in run.recoveries):
        report.hints.append(_UNSEEN_HINT)
