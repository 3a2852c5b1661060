"""What NCCL's watchdog does about an error, and how a snapshot hears of it."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from phalanx_launcher.workers.environment import nccl_error_handling
from phalanx_launcher.zygote.source import makes_state
from phalanx_train.compat import cuda

pytestmark = pytest.mark.gpu


def test_only_a_script_with_a_state_gets_3_and_only_by_default(tmp_path, monkeypatch):
    def chosen(*command, stateful=False):
        return nccl_error_handling(stateful or makes_state(command))[cuda.ERROR_HANDLING]

    monkeypatch.delenv(cuda.ERROR_HANDLING, raising=False)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain.py").write_text("class State: pass\n")
    (tmp_path / "mesh.py").write_text("from phalanx_train import device_mesh\n")
    (tmp_path / "loop.py").write_text("def run():\n    from phalanx_train.hf import PhalanxCallback\n")
    (tmp_path / "main.py").write_text("import loop\n")
    python = sys.executable, "-u"
    assert [chosen(*python, name) for name in ("plain.py", "mesh.py", "absent.py", "main.py")] == list("1113")
    assert chosen(*python, "-m", "main") == chosen("nice", "python", "main.py") == "3"
    assert (chosen("./run.sh"), chosen("./run.sh", stateful=True)) == ("1", "3")
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", object, raising=False)  # as in torch 2.6, with no `get_error`
    assert chosen("./run.sh") == "3"
    monkeypatch.setenv(cuda.ERROR_HANDLING, "1")
    assert chosen(*python, "main.py", stateful=True) == "1"


def test_a_torch_that_hides_an_abort_must_not_be_told_to_abort():
    old, new = SimpleNamespace(), SimpleNamespace(get_error=None)
    assert [cuda.aborts_unseen([old], value) for value in (None, "0", "1", "2", "3")] == [0, 0, 1, 1, 0]
    assert not cuda.aborts_unseen([new], "1") and not cuda.aborts_unseen([], "1")


@pytest.mark.skipif(not dist.is_nccl_available() or torch.__version__ < "2.7", reason="needs a newer torch with NCCL")
def test_torch_still_tells_of_a_groups_error():
    errors = torch._C._distributed_c10d.ErrorType
    backends = (SimpleNamespace(get_error=lambda each=each: each) for each in (errors.SUCCESS, errors.TIMEOUT))
    assert hasattr(dist.ProcessGroupNCCL, "get_error") and list(map(cuda.has_failed, backends)) == [False, True]


def test_gloo_is_not_asked():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert cuda.nccl_backends() == []
    finally:
        dist.destroy_process_group()
