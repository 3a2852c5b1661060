"""A worker that outlives SIGTERM ends its own children as it would under torchrun."""

import subprocess
import sys

import pytest

from tests.harness.machine import TIMEOUT

SCRIPT = """
import multiprocessing, os, signal, sys, torch
from phalanx_train.ipc.control import HOLD, PASS, ControlPage
from phalanx_train.worker.signals import StopSignals

def start():
    data = torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context=sys.argv[1])
    before, batches = set(multiprocessing.active_children()), iter(data)
    next(batches)
    (process,) = set(multiprocessing.active_children()) - before
    return batches, process

if __name__ == "__main__":
    StopSignals(page := ControlPage.create(), has_cold_tier=True)
    batches, process = start()
    page.sigterm = HOLD
    os.kill(process.pid, signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGTERM)
    print([next(batches).item() for _ in range(9)][-1])

    page.sigterm = PASS
    torchs = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.kill(process.pid, signal.SIGTERM)
    process.join()
    print(process.exitcode)
    del batches

    signal.signal(signal.SIGCHLD, torchs)
    page.sigterm = HOLD
    left_at_exit = start()
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.campaign)])
def test_a_loader_worker_dies_of_sigterm_unless_it_is_held_and_does_not_keep_the_script_from_exiting(tmp_path, method):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script, method], capture_output=True, text=True, timeout=TIMEOUT)
    assert (done.returncode, done.stdout.split()) == (0, ["9", "-15"]), done.stderr
    assert "Traceback" not in done.stderr


CHAINED = """
import signal
from phalanx_train.ipc.control import ControlPage
from phalanx_train.worker import signals

signals._CHECK_INTERVAL = 0
signals._is_held = lambda page: print("wait")  # for an agent that gets no signal
signal.signal(signal.SIGTERM, lambda *_: print("first"))
stop_signals = signals.StopSignals(ControlPage.create(), has_cold_tier=True)
stop_signals.check_handlers()
first = signal.signal(signal.SIGTERM, lambda *arguments: (print("second"), first(*arguments)))
stop_signals.check_handlers()
signal.raise_signal(signal.SIGTERM)
"""


def test_a_handler_that_calls_the_one_it_replaced_waits_for_the_agent_once():
    done = subprocess.run([sys.executable, "-c", CHAINED], capture_output=True, text=True, timeout=TIMEOUT)
    assert (done.returncode, done.stdout.split()) == (0, ["wait", "second", "first"]), done.stderr
