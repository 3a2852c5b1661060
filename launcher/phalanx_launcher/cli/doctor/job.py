"""The check that runs a whole job. Run as a module, this is that job's training script."""

import logging.handlers
import os
import secrets
import signal
import tempfile
import time
from pathlib import Path

from phalanx_launcher.cli.console import run_command
from phalanx_launcher.cli.doctor.findings import CheckStage, CheckStatus, Finding, Reports, require
from phalanx_launcher.cli.run import run
from phalanx_launcher.config.pod_identity import SWITCH
from phalanx_train.store.secret import VARIABLE

_KILLED_AT, _STEPS = 3, 5
_PAUSES = 0.1, 1.0, 10.0  # seconds before each kill: a worker cannot see whether its snapshot has been sealed


def check_job() -> Reports:
    """Check that a job of one worker on the CPU resumes from RAM after the worker is killed."""
    for name in [name for name in os.environ if name.startswith(("PET_", "PHALANX_"))]:
        del os.environ[name]
    os.environ.update({VARIABLE: secrets.token_hex(32), SWITCH: "0", "CUDA_VISIBLE_DEVICES": ""})
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "LOGLEVEL": "INFO", "PYTHONSAFEPATH": "1"})
    yield CheckStage("job", "running a job of one worker", "`phalanx doctor --json --only job` shows what it printed")
    flags = "--standalone --local-addr=127.0.0.1 --snapshot-every=1 --health-interval=0"
    errors = logging.handlers.BufferingHandler(capacity=1000)
    errors.setLevel(logging.ERROR)
    logging.getLogger("phalanx_launcher").addHandler(errors)
    code = run_command("phalanx-run", run, [*flags.split(), f"--max-restarts={len(_PAUSES)}", "-m", __name__])
    require(code == 0, " ".join([f"phalanx-run exited with {code}.", *(each.getMessage() for each in errors.buffer)]))
    require(_result().exists(), "the worker did not resume from its snapshot")
    yield Finding("job", CheckStatus.OK, "phalanx-run ran a worker on the CPU, which was killed and resumed from RAM")


def _result() -> Path:
    return Path(tempfile.gettempdir(), "resumed")


def _train() -> None:
    import torch
    import torch.distributed as dist

    import phalanx_train as phalanx

    dist.init_process_group("gloo")
    total, restarts = torch.zeros(1), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    state = phalanx.State(total=total)
    while state.step < _STEPS:
        total += 1
        dist.all_reduce(total)
        state.commit()
        if state.step == _KILLED_AT and not state.restored and restarts < len(_PAUSES):
            time.sleep(_PAUSES[restarts])
            os.kill(os.getpid(), signal.SIGKILL)
    if state.restored and total.item() == _STEPS:
        _result().touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    _train()
