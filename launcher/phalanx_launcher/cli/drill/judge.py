"""Decides a drill's verdict from its runs, and gives hints on what to change in the script."""

from collections.abc import Sequence

from phalanx_launcher.cli.drill.compare import Divergence, EpochTrail, compare
from phalanx_launcher.cli.drill.faults import Aim, PlannedFault, TooShortError, aimed, schedule
from phalanx_launcher.cli.drill.files import FileComparison
from phalanx_launcher.cli.drill.flags import Plan
from phalanx_launcher.cli.drill.report import DrillReport, Verdict
from phalanx_launcher.cli.drill.run import DrillRun

_SEEDING = {"python": "random.seed", "numpy": "numpy.random.seed", "torch": "torch.manual_seed"}
_SEEDING["cuda"] = _SEEDING["torch"]

_NO_STATE_HINTS = (
    "Under phalanx-run, a lost node starts it again from its first line, and a crashed worker fails the job unless "
    "--max-restarts is given. Whether it then resumes from files of its own, a drill cannot see.",
    "To resume from RAM, make `state = phalanx.State(model=model, optim=optim)` before the loop, loop over "
    "state.epochs(n) and state.batches(loader), or from state.step, and call state.commit() after each step. "
    "A Trainer takes the PhalanxCallback of phalanx_train.hf or phalanx_train.lightning.",
)
_NO_COMMIT_HINT = "Call state.commit() after each step, on every rank."
_OTHER_END_HINT = (
    "Loop over state.epochs(n) and state.batches(loader), or from state.step, and keep whatever else decides when the "
    "loop ends, such as an early stop's patience, in a dict that is passed to State."
)
_FILE_HINTS = (
    "What a resume begins afresh has reached a file. Pass it to State: an average or another module as it is, even if "
    "it is now marked untracked; a best score or a counter in a dict, as in State(..., best=best) with "
    'best = {"loss": math.inf}.',
    "--ignore FILE, or FILE/ENTRY, leaves out what is meant to differ.",
)
_LEAK_HINT = "Mend the leaks, and drill again: something may be missing from State as well."
_TIMEOUT_HINT = "--stop-after STEP ends both runs at a step, and --timeout allows more time."


def judge_clean(plan: Plan, clean: DrillRun, report: DrillReport) -> list[PlannedFault]:
    """Judge the clean run. Returns the faults for the next run, or none if the report already has its verdict."""
    report.failure, report.clean_seconds = clean.failure, round(clean.seconds, 3)
    report.steps = clean.steps[1] if clean.steps else None
    ran = f"The script ran to its end at world size {plan.ranks}, in {clean.seconds:.1f} s,"
    if clean.timed_out:
        hints = [_TIMEOUT_HINT] if clean.gate.epochs else ["It had made no State by then.", _TIMEOUT_HINT]
        report.conclude(Verdict.BROKEN, "The script did not end, even without faults.", *hints)
    elif clean.refused:
        report.conclude(Verdict.REFUSED, "Phalanx refuses the script as it is, so no fault was tried.")
    elif clean.failure:
        report.conclude(Verdict.BROKEN, "The script fails even without faults.")
    elif not clean.gate.gangs():
        lack = "not every rank makes a State" if clean.gate.epochs else "it makes no State"
        report.conclude(Verdict.NO_STATE, f"{ran} but {lack}.", *_NO_STATE_HINTS)
    elif not clean.steps:
        report.conclude(Verdict.TOO_SHORT, f"{ran} but committed no step.", _NO_COMMIT_HINT, _reset_hint(()))
    else:
        try:
            faults = schedule(plan.requests, *clean.steps)
            return faults if plan.requests else aimed(faults, clean.gate.commits, plan.restarts)
        except TooShortError as error:
            report.conclude(Verdict.TOO_SHORT, f"There is no room for the faults: {error}.")
    return []


def judge_faulted(
    plan: Plan, clean: DrillRun, faulted: DrillRun, faults: list[PlannedFault], written: list[str], report: DrillReport
) -> None:
    """Judge the run under faults against the clean one. `written` are files that the script might resume from."""
    assert clean.steps
    (first, last), steps = clean.steps, faulted.steps
    if not faulted.recoveries:
        how = "failed" if faulted.failure else f"ended at step {steps[1]}" if steps else "ended with no step committed"
        hints = [_TIMEOUT_HINT] if faulted.timed_out else [_reset_hint(written)]
        report.conclude(Verdict.NOT_REPEATABLE, f"The second run {how}, before any fault.", *hints)
        return
    if faulted.failure:
        hints = [_TIMEOUT_HINT] if faulted.timed_out else []
        if written and not faulted.refused:
            hints.append(_reset_hint(written))
        report.conclude(Verdict.FAILED, "The script did not survive.", *hints)
        return
    assert steps
    if steps[0] != first:
        summary = f"The second run began at step {steps[0]}, and the first at step {first}."
        report.conclude(Verdict.NOT_REPEATABLE, summary, _reset_hint(written))
        return
    _note_caveats(faulted, report)
    divergence = compare(_epoch_trails(clean), _epoch_trails(faulted), plan.ignored)
    report.difference = divergence.difference if divergence else None
    has_leaked = any(leak.is_likely for each in faulted.gate.leaks for leak in each.leaks)
    if divergence and divergence.epoch.restarts and has_leaked:
        origin = f"step {divergence.epoch.restored}" if divergence.epoch.restored else "the start"
        summary = (
            f"The final state differs. The runs agree until the resume from {origin}, "
            "and state leaks from one call of the recoverable function to the next."
        )
        report.conclude(Verdict.DIFFERENT, summary, _LEAK_HINT)
    elif divergence and not (divergence.epoch.restarts and divergence.epoch.restored):
        when = "when started afresh" if divergence.epoch.restarts else "before the first fault"
        summary = f"The final state differs, but so do the runs {when}: the script does not repeat itself."
        report.conclude(Verdict.NOT_REPEATABLE, summary, *_randomness_hints(divergence, written))
    elif steps[1] != last:
        summary = f"The final state differs: the run ended at step {steps[1]}, and the clean run at step {last}."
        report.conclude(Verdict.DIFFERENT, summary, _OTHER_END_HINT)
    elif divergence:
        summary = (
            f"The final state differs. The runs agree until the resume from step {divergence.epoch.restored}, "
            "so something is missing from State."
        )
        report.conclude(Verdict.DIFFERENT, summary, *_state_hints(divergence))
    elif missed := faults[sum(recovery.resumed_from is not None for recovery in faulted.recoveries) :]:
        report.conclude(Verdict.TOO_SHORT, f"The script ended before {missed[0].kind} had taken effect.")
    else:
        summary = f"The script survived: after step {last}, the state of every rank is identical to the clean run's."
        report.conclude(Verdict.IDENTICAL, summary)


def judge_files(comparison: FileComparison, report: DrillReport) -> None:
    """Add the comparison of the files to the report of runs whose states end alike."""
    report.files, report.files_compared = comparison.differences, comparison.compared
    report.files_not_compared = sorted({*comparison.unread, *comparison.varying})
    if comparison.differences:
        summary = "The runs end with the same State, but the files that they wrote differ."
        report.conclude(Verdict.DIFFERENT, summary, *_FILE_HINTS)
    elif comparison.compared:
        report.summary += f" So is what it saved in {_first_few(comparison.compared)}."
    if comparison.unread:
        report.notes.append(f"Logs and files of other formats are not compared: {_first_few(comparison.unread)}.")
    if comparison.varying:
        report.notes.append(
            f"What differs between two clean runs as well is not compared, in {_first_few(comparison.varying)}. "
            + _reset_hint(())
        )


def _note_caveats(faulted: DrillRun, report: DrillReport) -> None:
    if not any(recovery.resumed_from for recovery in faulted.recoveries):
        report.notes.append(
            "No recovery had a checkpoint to resume from, so State was not put to the test. Lower --snapshot-every."
        )
    for each in faulted.recoveries:
        if each.aim is Aim.LAST_BATCH and each.resumed_from not in (None, each.step - 1):
            report.notes.append(f"No snapshot was sealed at step {each.step - 1}, a pass's last, to resume from.")
    if (unplanned := max(faulted.gate.epochs) - 1 - len(faulted.recoveries)) > 0:
        report.notes.append(f"The job was also re-formed when the drill had not struck, {unplanned} times in all.")


def _epoch_trails(run: DrillRun) -> list[EpochTrail]:
    return [
        EpochTrail([worker.trail for worker in gang], gang[0].restored, gang[0].epoch - min(run.gate.epochs))
        for gang in run.gate.gangs()
    ]


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _reset_hint(written: Sequence[str]) -> str:
    seen = f"The clean run wrote {_first_few(written)}. " if written else ""
    return f"{seen}If the script resumes from files of its own, give --reset a command that removes them."


def _randomness_hints(divergence: Divergence, written: Sequence[str]) -> list[str]:
    """Hints for runs that differ although neither has resumed from a checkpoint."""
    hints = [_reset_hint(written)] if written else []
    if calls := ", ".join(dict.fromkeys(_SEEDING[name] for name in divergence.unseeded)):
        hints.append(f"Some generators differ from run to run. If the script draws from them, call {calls}.")
    return [
        *hints,
        "Look also for a generator of its own with no seed, the clock, the order of a set or of a folder's files, "
        "and on GPUs for torch.use_deterministic_algorithms(True). --ignore leaves out an entry that is meant to vary.",
    ]


def _state_hints(divergence: Divergence) -> list[str]:
    """Hints for runs that agree until one resumes from a checkpoint."""
    difference = divergence.difference
    if difference.step is None:
        return [
            "After its loop, the script changes this from something that State does not hold, such as the best "
            "weights so far. Keep that in a dict, and pass the dict to State."
        ]
    if "/param_groups/" in difference.entry:
        return [
            "Whatever sets this starts afresh in a resumed script. Pass the scheduler to State, even if it is now "
            "marked untracked, or work the value out from state.step."
        ]
    if set(divergence.generators) - set(divergence.unseeded):
        return [
            "The resumed script draws other random numbers. Make the State last thing before the loop, and take a "
            "DataLoader's batches from state.batches(loader). What draws only at the start belongs under "
            "`if not state.restored:`."
        ]
    if difference.clean is not None:
        name = difference.entry.partition("/")[0]
        return [
            f"Check that State holds all that this is made from, and that the script does not set it anew after "
            f"making its State. If {name} has a load_state_dict, that must put it back."
        ]
    return [
        "Pass to State all that one step leaves for the next: whatever is marked untracked, random generators of "
        "the script's own, and counters and other plain values in a dict. Take a DataLoader's batches from "
        "state.batches(loader), which also repeats the random draws in its data set."
    ]
