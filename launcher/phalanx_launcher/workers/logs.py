"""Where one epoch's workers write, and the copies of that which `--tee` and the filters ask for."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import tempfile
from string import Template

from torch.distributed.elastic.multiprocessing import LogsDest
from torch.distributed.elastic.multiprocessing.tail_log import TailLog

from phalanx_launcher.config.options import WITHOUT_LOG_FILES
from phalanx_launcher.workers.environment import RESTART_COUNT
from phalanx_train.compat.torchrun import Config

log = logging.getLogger(__name__)

_LEAST_ROOM = 64 << 10  # bytes
_TAIL_INTERVAL = 0.02


class Logs:
    """One epoch's log files, and the threads that copy from them."""

    def __init__(self, config: Config, envs: dict[int, dict[str, str]], attempt: int) -> None:
        """Adds to `envs` what the logs spec adds. `attempt` names the folder, which torch empties first."""
        self._tails: list[TailLog] = []
        self._files = contextlib.ExitStack()
        restart_count = envs[0][RESTART_COUNT]  # which does not rise with every epoch
        for env in envs.values():
            env[RESTART_COUNT] = str(attempt)
        try:
            self.paths = config.logs_specs.reify(envs)
            _check_room(self.paths)
            self._follow(config, envs)
        except OSError as error:
            log.warning(WITHOUT_LOG_FILES, error)
            console = dict.fromkeys(envs, "")
            self.paths = LogsDest(console, console, error_files=dict.fromkeys(envs, os.devnull))
            for env in envs.values():
                env["TORCHELASTIC_ERROR_FILE"] = ""
        for env in envs.values():
            env[RESTART_COUNT] = restart_count

    async def close(self) -> None:
        """Copy what is left, and stop."""
        await asyncio.gather(*(asyncio.to_thread(tail.stop) for tail in self._tails))
        with contextlib.suppress(OSError):  # a full disk
            self._files.close()

    def _follow(self, config: Config, envs: dict[int, dict[str, str]]) -> None:
        paths, prefixes = self.paths, None
        if template := config.log_line_prefix_template:
            node = {"role_name": config.role, "hostname": socket.gethostname()}
            fill = Template(template).safe_substitute
            prefixes = {i: fill(node, rank=env["RANK"], local_rank=i) for i, env in envs.items()}
        for files, stream, needles, filtered in (
            (paths.tee_stdouts, sys.stdout, config.duplicate_stdout_filters, "filtered_stdout"),
            (paths.tee_stderrs, sys.stderr, config.duplicate_stderr_filters, "filtered_stderr"),
        ):
            if files:
                self._tails.append(TailLog(config.role, files, stream, prefixes, _TAIL_INTERVAL).start())
            if needles:

                def is_wanted(line: str, needles: list[str] = needles) -> bool:
                    return any(needle in line for needle in needles)

                path = getattr(paths, filtered)  # only a torch that has the filters has this
                copy = self._files.enter_context(open(path, "w", buffering=1, errors="replace"))  # noqa: SIM115
                self._tails.append(TailLog(config.role, files, copy, prefixes, _TAIL_INTERVAL, is_wanted).start())


def _check_room(paths: LogsDest) -> None:
    """Raise OSError if the disk is full. It may still take a folder, and a worker's first `print` would fail."""
    files = (*paths.stdouts.values(), *paths.stderrs.values(), *paths.error_files.values())
    if file := next((each for each in files if each not in ("", os.devnull)), None):
        with tempfile.TemporaryFile(dir=os.path.dirname(file)) as probe:
            probe.write(bytes(_LEAST_ROOM))
