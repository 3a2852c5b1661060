import os
import subprocess
import sys

import pytest
import torch

import phalanx_train as phalanx
from phalanx_train.worker.progress import fence
from tests.harness.job import SCRIPTS
from tests.harness.machine import TIMEOUT


def test_importing_the_library_does_not_import_torch():
    check = "import sys, phalanx_train; phalanx_train.StaleEpochError; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=TIMEOUT).returncode == 0


def test_outside_phalanx_run_a_state_counts_steps_and_still_checks_its_objects():
    state = phalanx.State(model=torch.nn.Linear(1, 1))
    state.commit()
    assert state.step == 1
    with pytest.raises(phalanx.StateError, match="cannot save best, which is a float"):
        phalanx.State(best=0.5)


def test_the_fence_finds_the_operators_behind_torchs_collectives():
    expected = {"allreduce_", "broadcast_", "_allgather_base_", "_reduce_scatter_base_", "alltoall_", "send", "barrier"}
    assert expected <= set(fence.collectives())


@pytest.mark.slow
def test_the_fence_sees_the_collectives_of_compiled_code_and_is_not_itself_compiled():
    command, env = [sys.executable, SCRIPTS / "compiled.py"], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert ran.stdout.split() == ["compiled.py", "2"], ran.stderr


@pytest.mark.slow
def test_restored_state_lies_above_what_a_step_frees_and_the_room_for_that_takes_no_memory():
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(32 << 20)}  # where glibc's own moves to, as tensors are freed
    ran = subprocess.run(
        [sys.executable, SCRIPTS / "heap.py"], env=env, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert ran.returncode == 0, ran.stderr
    below, mebibytes = map(int, ran.stdout.split())
    assert below == 0 and mebibytes < 4  # of a room of 48
