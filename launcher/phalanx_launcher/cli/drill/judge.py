"""From what the runs have shown, to a verdict."""

from phalanx_launcher.cli.drill import advice
from phalanx_launcher.cli.drill.compare import EpochTrail, compare
from phalanx_launcher.cli.drill.faults import Aim, PlannedFault, TooShortError, aimed, schedule
from phalanx_launcher.cli.drill.files import FileComparison
from phalanx_launcher.cli.drill.flags import Plan
from phalanx_launcher.cli.drill.report import DrillReport, Verdict
from phalanx_launcher.cli.drill.run import DrillRun


def judge_clean(plan: Plan, clean: DrillRun, report: DrillReport) -> list[PlannedFault]:
    """The faults to go on with; none if the verdict is already in."""
    report.failure, report.clean_seconds = clean.failure, round(clean.seconds, 3)
    report.steps = clean.steps[1] if clean.steps else None
    ran = f"The script ran to its end at world size {plan.ranks}, in {clean.seconds:.1f} s,"
    if clean.timed_out:
        hints = [advice.ENDLESS] if clean.gate.epochs else ["It had made no State by then.", advice.ENDLESS]
        report.conclude(Verdict.BROKEN, "The script did not end, even without faults.", *hints)
    elif clean.refused:
        report.conclude(Verdict.REFUSED, "Phalanx refuses the script as it is, so no fault was tried.")
    elif clean.failure:
        report.conclude(Verdict.BROKEN, "The script fails even without faults.")
    elif not clean.gate.gangs():
        lack = "not every rank makes a State" if clean.gate.epochs else "it makes no State"
        report.conclude(Verdict.NO_STATE, f"{ran} but {lack}.", *advice.NO_STATE)
    elif not clean.steps:
        report.conclude(Verdict.TOO_SHORT, f"{ran} but committed no step.", advice.NO_COMMIT, advice.on_files(()))
    else:
        try:
            faults = schedule(plan.wishes, *clean.steps)
            return faults if plan.wishes else aimed(faults, clean.gate.commits, plan.restarts)
        except TooShortError as error:
            report.conclude(Verdict.TOO_SHORT, f"There is no room for the faults: {error}.")
    return []


def judge_faulted(
    plan: Plan, clean: DrillRun, faulted: DrillRun, faults: list[PlannedFault], written: list[str], report: DrillReport
) -> None:
    assert clean.steps
    (first, last), steps = clean.steps, faulted.steps
    if not faulted.recoveries:
        how = "failed" if faulted.failure else f"ended at step {steps[1]}" if steps else "ended with no step committed"
        hints = [advice.ENDLESS] if faulted.timed_out else [advice.on_files(written)]
        report.conclude(Verdict.NOT_REPEATABLE, f"The second run {how}, before any fault.", *hints)
        return
    if faulted.failure:
        hints = [advice.ENDLESS] * faulted.timed_out + [advice.on_files(written)] * (
            bool(written) and not faulted.refused
        )
        report.conclude(Verdict.FAILED, "The script did not survive.", *hints)
        return
    assert steps
    if steps[0] != first:
        summary = f"The second run began at step {steps[0]}, and the first at step {first}."
        report.conclude(Verdict.NOT_REPEATABLE, summary, advice.on_files(written))
        return
    _note_oddities(faulted, report)
    parting = compare(_stretches(clean), _stretches(faulted), plan.ignored)
    report.difference = parting.difference if parting else None
    if parting and not (parting.stretch.restarts and parting.stretch.restored):
        when = "when started afresh" if parting.stretch.restarts else "before the first fault"
        summary = f"The final state differs, but so do the runs {when}: the script does not repeat itself."
        report.conclude(Verdict.NOT_REPEATABLE, summary, *advice.on_chance(parting, written))
    elif steps[1] != last:
        summary = f"The final state differs: the run ended at step {steps[1]}, and the clean run at step {last}."
        report.conclude(Verdict.DIFFERENT, summary, advice.OTHER_END)
    elif parting:
        summary = (
            f"The final state differs. The runs agree until the resume from step {parting.stretch.restored}, "
            "so something is missing from State."
        )
        report.conclude(Verdict.DIFFERENT, summary, *advice.on_state(parting))
    elif missed := faults[sum(recovery.resumed_from is not None for recovery in faulted.recoveries) :]:
        report.conclude(Verdict.TOO_SHORT, f"The script ended before {missed[0].kind} had taken effect.")
    else:
        summary = f"The script survived: after step {last}, the state of every rank is identical to the clean run's."
        report.conclude(Verdict.IDENTICAL, summary)


def judge_files(comparison: FileComparison, report: DrillReport) -> None:
    """For runs whose states end alike."""
    report.files, report.files_compared = comparison.differences, comparison.compared
    report.files_not_compared = sorted({*comparison.unread, *comparison.varying})
    if comparison.differences:
        summary = "The runs end with the same State, but the files that they wrote differ."
        report.conclude(Verdict.DIFFERENT, summary, *advice.ON_RESULTS)
    elif comparison.compared:
        report.summary += f" So is what it saved in {advice.some(comparison.compared)}."
    if comparison.unread:
        report.notes.append(f"Logs and files of other formats are not compared: {advice.some(comparison.unread)}.")
    if comparison.varying:
        report.notes.append(
            f"What differs between two clean runs as well is not compared, in {advice.some(comparison.varying)}. "
            + advice.on_files(())
        )


def _note_oddities(faulted: DrillRun, report: DrillReport) -> None:
    if not any(recovery.resumed_from for recovery in faulted.recoveries):
        report.notes.append(
            "No recovery had a checkpoint to resume from, so State was not put to the test. Lower --snapshot-every."
        )
    for each in faulted.recoveries:
        if each.aim is Aim.LAST_BATCH and each.resumed_from not in (None, each.step - 1):
            report.notes.append(f"No snapshot was sealed at step {each.step - 1}, a pass's last, to resume from.")
    if (unplanned := max(faulted.gate.epochs) - 1 - len(faulted.recoveries)) > 0:
        report.notes.append(f"The job was also re-formed when the drill had not struck, {unplanned} times in all.")


def _stretches(run: DrillRun) -> list[EpochTrail]:
    return [
        EpochTrail([worker.trail for worker in gang], gang[0].restored, gang[0].epoch - min(run.gate.epochs))
        for gang in run.gate.gangs()
    ]
