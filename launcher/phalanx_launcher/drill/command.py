"""The course of a drill: a clean run, a run under faults, and the verdict."""

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from phalanx_launcher.drill import files, gpus
from phalanx_launcher.drill.children import Child, swept_afterwards
from phalanx_launcher.drill.flags import Plan, add_flags, plan_of
from phalanx_launcher.drill.judge import judge_clean, judge_faulted
from phalanx_launcher.drill.report import Report, Verdict, as_json, as_text
from phalanx_launcher.drill.run import Run
from phalanx_launcher.processes import adopt_orphans
from phalanx_train.aio import Bell
from phalanx_train.errors import ExitCode, PhalanxError, UsageError

log = logging.getLogger(__name__)


def register(parser: ArgumentParser) -> None:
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
        for trail in folder.glob("*/*.digests"):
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


async def _until_signalled(plan: Plan, folder: Path) -> Report:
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


async def _drill(plan: Plan, folder: Path) -> Report:
    report = Report(plan.nodes, plan.ranks, notes=_caveats(plan))
    log.info("the clean run, at world size %d; logs in %s", plan.ranks, folder)
    began, clean = time.time(), Run(plan, (), folder / "clean")
    await clean.perform()
    if faults := judge_clean(plan, clean, report):
        if plan.reset:
            await _reset(plan.reset, plan.timeout, folder)
        written = files.written_since(began, plan.command[1:], folder)
        named = ", ".join(f"{fault.kind}@{fault.step}" for fault in faults)
        log.info("it reached step %d in %.1f s; now again, with %s", report.steps, clean.seconds, named)
        faulted = Run(plan, faults, folder / "faulted")
        await faulted.perform()
        report.recoveries, report.failure = faulted.recoveries, faulted.failure
        judge_faulted(plan, clean, faulted, faults, written, report)
    return report


def _caveats(plan: Plan) -> list[str]:
    notes = []
    if 0 < (count := len(gpus.find())) < plan.ranks:
        notes.append(
            f"{plan.ranks} ranks need a GPU each and this machine has {count}, so the script was shown none. "
            "Lower --nnodes or --nproc-per-node to drill on GPUs."
        )
    if plan.ranks < 3:
        notes.append("With fewer than three ranks the order of a sum cannot matter, which hides some inexact resumes.")
    return notes


async def _reset(command: str, timeout: float, folder: Path) -> None:
    bell = Bell()
    with swept_afterwards():
        shell = Child(["/bin/sh", "-c", command], os.environ, folder / "reset.log", bell)
        await bell.until(lambda: shell.code is not None, timeout)
        code = shell.code
    if code != 0:
        how = "did not end in time" if code is None else f"ended with code {code}"
        raise PhalanxError(f"the --reset command {how}; its output is in {shell.log}")
