"""Runs a check in child processes, under a deadline, so that a crash or a hang is a finding like any other."""

import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from phalanx_launcher.cli.doctor import child
from phalanx_launcher.cli.doctor.findings import CheckStage, Fact, Finding, Report
from phalanx_train.util.aio import in_thread

Variables = Mapping[str, str | None]  # None removes one

_GRACE = 2.0  # seconds after SIGTERM, and again after SIGKILL, which a process that is stuck in a driver outlives


class _Child:
    def __init__(self, stem: Path, function: str, arguments: dict[str, Any], stage: CheckStage, env: Variables) -> None:
        self._stage, self._reports, self._output = stage, stem.with_suffix(".json"), stem.with_suffix(".log")
        self._reports.touch()
        request = child.CheckRequest(function, arguments, stage, str(self._reports), os.getpid())
        with tempfile.TemporaryFile("w+") as source, open(self._output, "wb") as output:
            json.dump(msgspec.to_builtins(request), source)  # not as arguments, which every user can read
            source.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", child.__name__],
                stdin=source,
                stdout=output,
                stderr=output,
                env={name: value for name, value in {**os.environ, **env}.items() if value is not None},
                start_new_session=True,
            )
        self.ended = in_thread(self._wait)

    def _wait(self) -> None:
        if self._process.wait():
            raise ChildProcessError

    def signal(self, number: int) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def outcome(self, timeout: float) -> list[Finding | Fact]:
        code = self._process.returncode
        lines = self._reports.read_text().split("\n")[:-1]
        reports: list[Report] = [msgspec.convert(json.loads(line), Report) for line in lines]
        results = [report for report in reports if not isinstance(report, CheckStage)]
        if code == 0 and results:
            return results
        output = self._output.read_text(errors="replace").strip()
        if code == 1 and reports and isinstance(reports[-1], Finding):
            return [*results[:-1], replace(reports[-1], output=output)]
        stage = [self._stage, *(report for report in reports if isinstance(report, CheckStage))][-1]
        ending = f"no end within {timeout:g} s" if code is None else _ending(code, output)
        return [*results, Finding(stage.check, stage.status, f"{stage.doing}: {ending}", stage.fix, output)]


def _ending(code: int, output: str) -> str:
    how = f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
    return f"the process {how}" + (f", after `{output.splitlines()[-1]}`" if output else "")


def run(
    function: str, arguments: dict[str, Any], stage: CheckStage, timeout: float, ranks: Sequence[Variables] = ({},)
) -> list[Finding | Fact]:
    """Call `function` in one process for each of `ranks`, and return what the first reports.

    If a rank fails, its report is returned instead, since the others could only hang without it. All get the same
    temporary folder as their TMPDIR.
    """
    children: list[_Child] = []
    with tempfile.TemporaryDirectory(prefix="phalanx-", ignore_cleanup_errors=True) as folder:
        try:
            for rank, env in enumerate(ranks):
                children.append(_Child(Path(folder, str(rank)), function, arguments, stage, {**env, "TMPDIR": folder}))
            ends = [each.ended for each in children]
            done, _ = concurrent.futures.wait(
                ends, min(timeout, threading.TIMEOUT_MAX), concurrent.futures.FIRST_EXCEPTION
            )
            failed = [each for each in children if each.ended in done and each.ended.exception()]
            late = [each for each in children if each.ended not in done]
            return (failed or late or children)[0].outcome(timeout)
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):
                for each in children:
                    each.signal(number)
                concurrent.futures.wait([each.ended for each in children], _GRACE)
