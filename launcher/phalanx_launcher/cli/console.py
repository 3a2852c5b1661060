"""Runs a command with its log on standard error, and turns its errors into one line and an exit code."""

import logging
import os
import sys
from collections.abc import Callable, Sequence

from phalanx_train.errors import ExitCode, PhalanxError
from phalanx_train.util.escaping import printable

log = logging.getLogger(__name__)

_handler = logging.StreamHandler()


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def set_label(label: str) -> None:
    """Begin each line of the log with `label`."""
    _handler.setFormatter(_OneLine("%(label)s: %(message)s", defaults={"label": label}))


def run_command(name: str, command: Callable[[Sequence[str]], int], argv: Sequence[str] | None) -> int:
    """Call `command` with `argv`, or else with this process's arguments. Returns the exit code."""
    set_label(name)
    for package in ("phalanx_train", "phalanx_launcher"):
        logger = logging.getLogger(package)
        logger.addHandler(_handler)
        logger.setLevel(logging.getLevelNamesMapping().get(os.environ.get("LOGLEVEL", "").upper(), logging.INFO))
        logger.propagate = False
    try:
        return int(command(sys.argv[1:] if argv is None else argv))
    except PhalanxError as error:
        log.error("error: %s", error)
        return int(error.exit_code)
    except BrokenPipeError:  # as under `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return int(ExitCode.FAILURE)
    except KeyboardInterrupt:
        log.error("stopped by SIGINT")
        return int(ExitCode.FAILURE)
