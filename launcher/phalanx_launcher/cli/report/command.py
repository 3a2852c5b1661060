"""The flags and the output of `phalanx report`."""

import json
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import msgspec

from phalanx_launcher.cli.report.fold import fold
from phalanx_launcher.cli.report.page import render
from phalanx_launcher.cli.report.reader import Reader
from phalanx_launcher.util.jobs import listing
from phalanx_launcher.util.text import some
from phalanx_train.errors import ExitCode, UsageError

log = logging.getLogger(__name__)

_DEFAULT_OUTPUT = "phalanx-report.html"


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx report`."""
    parser.description = "Draw a run's event logs as a timeline, in one HTML file."
    parser.add_argument("files", nargs="+", metavar="FILE", help="an event log, or a folder that holds some")
    parser.add_argument("-o", "--output", metavar="OUT", help=f"the file to write, or - (default: {_DEFAULT_OUTPUT})")
    parser.add_argument("--rdzv-id", "--rdzv_id", help="leave out the other jobs")
    parser.add_argument("--json", action="store_true", help="print JSON, or write it to OUT")
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    reader = Reader()
    runs = fold(reader.events(flags.files))
    if not runs:
        clue = f" ({reader.notices[0]})" if reader.notices else ""
        raise UsageError(f"the logs have no event of an agent that joined a job{clue}; each is one line of JSON")
    if flags.rdzv_id is not None:
        jobs = listing({run.job for run in runs})
        if not (runs := [run for run in runs if run.job == flags.rdzv_id]):
            raise UsageError(f"the logs have no job {flags.rdzv_id}; their jobs are: {jobs}")
    for notice in reader.notices:
        log.warning("%s", notice)
    text = json.dumps({"runs": msgspec.to_builtins(runs)}, indent=2) if flags.json else render(runs, reader.notices)
    output = flags.output or ("-" if flags.json else _DEFAULT_OUTPUT)
    data = f"{text}\n".encode()  # the page declares UTF-8, whatever the terminal's encoding is
    if output == "-":
        sys.stdout.buffer.write(data)
    else:
        _write(Path(output), data, reader.paths)
        log.info("wrote %s: %s", output, some(len(runs), "run"))
    return ExitCode.SUCCESS


def _write(output: Path, data: bytes, logs: list[Path]) -> None:
    try:
        if output.exists() and any(os.path.samefile(output, path) for path in logs):
            raise UsageError(f"{output} is one of the logs; write the report elsewhere")
        output.write_bytes(data)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
