"""The steps of a drill: a clean run, a run under faults, and the verdict."""

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from phalanx_launcher.cli.drill import files
from phalanx_launcher.cli.drill.children import Child, killing_descendants
from phalanx_launcher.cli.drill.cluster import find_gpus
from phalanx_launcher.cli.drill.faults import PlannedFault
from phalanx_launcher.cli.drill.flags import Plan, add_flags, plan_of
from phalanx_launcher.cli.drill.in_place import judge_leaks, note_workers
from phalanx_launcher.cli.drill.judge import judge_clean, judge_faulted, judge_files
from phalanx_launcher.cli.drill.report import DrillReport, Verdict, as_json, as_text
from phalanx_launcher.cli.drill.run import DrillRun
from phalanx_launcher.util.processes import adopt_orphans
from phalanx_train.errors import ExitCode, PhalanxError, UsageError
from phalanx_train.util.aio import Notifier
from phalanx_train.worker.drill.hook import WRITTEN

log = logging.getLogger(__name__)


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx drill`."""
    parser.description = "Run a script on local nodes, clean and then under faults, and compare how the two end."
    add_flags(parser)
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    if sys.platform != "linux":
        raise UsageError(f"phalanx drill needs Linux, and this is {sys.platform}")
    plan = plan_of(flags)
    folder = _make_folder(plan.log_dir)
    adopt_orphans()
    try:
        report = asyncio.run(_until_signalled(plan, folder))
    except UsageError:
        shutil.rmtree(folder)
        raise
    finally:
        for trail in [*folder.glob("*/*.digests"), *folder.glob(f"*/*{WRITTEN}")]:
            trail.unlink()
    survived = report.verdict is Verdict.IDENTICAL
    if survived and plan.log_dir is None:
        shutil.rmtree(folder)
    else:
        report.logs = str(folder)
    print(as_json(report) if flags.json else as_text(report))
    return ExitCode.SUCCESS if survived else ExitCode.FAILURE


def _make_folder(parent: Path | None) -> Path:
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="phalanx-drill-", dir=parent)).absolute()
    except OSError as error:
        raise UsageError(f"cannot make a folder for the logs: {error}") from None


async def _until_signalled(plan: Plan, folder: Path) -> DrillReport:
    drill = asyncio.create_task(_drill(plan, folder))
    signals = []

    def stop(number: signal.Signals) -> None:
        signals.append(number)
        drill.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        return await drill
    except asyncio.CancelledError:
        raise PhalanxError(f"stopped by {signals[0].name}; the logs are in {folder}") from None


async def _drill(plan: Plan, folder: Path) -> DrillReport:
    report = DrillReport(plan.nodes, plan.ranks, notes=_caveats(plan))
    log.info("the clean run, at world size %d; logs in %s", plan.ranks, folder)
    clean = DrillRun(plan, (), folder / "clean")
    await clean.perform()
    if not (faults := judge_clean(plan, clean, report)):
        return report
    wrote = await _scan_files(plan, clean)
    named = ", ".join(f"{fault.kind}@{fault.step}" for fault in faults)
    log.info("it reached step %d in %.1f s; now again, with %s", report.steps, clean.seconds, named)
    faulted = await _run_again(plan, faults, folder / "faulted")
    report.recoveries, report.failure = faulted.recoveries, faulted.failure
    note_workers(faulted, report)
    judge_faulted(plan, clean, faulted, faults, files.results(wrote), report)
    if report.verdict is Verdict.IDENTICAL:
        rewrote = await _scan_files(plan, faulted)
        comparison = files.compare(wrote, rewrote)
        if comparison.differences:
            log.info("the files differ; a second clean run will show whether the faults are to blame")
            control = await _run_again(plan, (), folder / "control")
            if control.failure:
                report.notes.append(f"A second clean run failed, so chance is not ruled out: {control.failure.reason}")
            else:
                comparison = files.compare(wrote, rewrote, await _scan_files(plan, control))
        judge_files(comparison, report)
    judge_leaks(faulted, report)
    return report


async def _run_again(plan: Plan, faults: Sequence[PlannedFault], folder: Path) -> DrillRun:
    if plan.reset:
        await _reset(plan.reset, plan.timeout, folder.parent)
    run = DrillRun(plan, faults, folder)
    await run.perform()
    return run


async def _scan_files(plan: Plan, run: DrillRun) -> files.WrittenFiles:
    return await asyncio.to_thread(files.scan, run.folder, run.began, plan.command[1:], plan.ignored)


def _caveats(plan: Plan) -> list[str]:
    notes = []
    if 0 < (count := len(find_gpus())) < plan.ranks:
        notes.append(
            f"{plan.ranks} ranks need a GPU each and this machine has {count}, so the script was shown none. "
            "Lower --nnodes or --nproc-per-node to drill on GPUs."
        )
    if plan.ranks < 3:
        notes.append("With fewer than three ranks the order of a sum cannot matter, which hides some inexact resumes.")
    return notes


async def _reset(command: str, timeout: float, folder: Path) -> None:
    notifier = Notifier()
    with killing_descendants():
        shell = Child(["/bin/sh", "-c", command], os.environ, folder / "reset.log", notifier)
        await notifier.until(lambda: shell.code is not None, timeout)
        code = shell.code
    if code != 0:
        how = "did not end in time" if code is None else f"ended with code {code}"
        raise PhalanxError(f"the --reset command {how}; its output is in {shell.log}")
