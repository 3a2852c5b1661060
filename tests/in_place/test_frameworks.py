"""Scripts that train with a framework recover in place, and end with the bits of an undisturbed run."""

import os
import signal
import subprocess
import sys

import pytest

from tests.conftest import checked_job
from tests.in_place.jobs import assert_exact, pids, set_ups, stayed

pytestmark = pytest.mark.slow

RANKS = 3
PATIENCE = 240  # seconds, since these packages are slow to import


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a small model."""
    transformers = pytest.importorskip("transformers")
    folder, sizes = tmp_path_factory.mktemp("base"), {"n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def configure(job, framework, *arguments, **flags):
    job.env = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    job.configure(f"in_place_{framework}.py", *arguments, snapshot_every=1, max_restarts=4, lease_ttl=60, **flags)


def undisturbed(folder, framework, *arguments):
    with checked_job(folder / "reference") as job:
        configure(job, framework, *arguments, nproc_per_node=RANKS)
        assert job.gang("a")[0].exit_code(PATIENCE) == 0 and len(job.digests()) == RANKS
        return job.digests()


def kill_at(job, hold, rank, sealed=0):
    """Kill a worker once all stand at `hold`."""
    (victim,) = (each for each in job.points.wait(hold.name, RANKS, PATIENCE, **hold.fields) if each.rank == rank)
    if sealed:
        job.sealed(sealed)
    os.kill(victim.pid, signal.SIGKILL)
    hold.release()


@pytest.mark.parametrize("framework", ["trainer", "trl", "accelerate", "lightning", "dcp"])
def test_survivors_stay_through_dead_workers_and_a_dead_node(make_job, etcd, tmp_path, request, framework):
    pytest.importorskip({"trainer": "transformers", "dcp": "torchdata"}.get(framework, framework))
    arguments = [request.getfixturevalue("base")] if framework in ("trainer", "trl") else []
    job = make_job(etcd.endpoint)
    first, second, third = (job.points.hold("step", epoch=n, step=step) for n, step in ((1, 1), (2, 3), (3, 7)))
    configure(job, framework, *arguments, nnodes=RANKS)
    a, b, c, spare = job.gang("abc", "d")
    job.points.wait("set-up", timeout=PATIENCE, node="d")
    spare.says("standbys have run the set-up")
    kill_at(job, first, rank=2)
    kill_at(job, second, rank=1, sealed=2)
    job.points.wait("step", RANKS, PATIENCE, **third.fields)
    job.sealed(6)
    c.kill()
    third.release()

    assert_exact(job, undisturbed(tmp_path, framework, *arguments), a, b, spare)
    assert [job.points.seen("restored", epoch=n, rank=0)[0].step for n in (2, 3, 4)] == [0, 2, 6]
    kept = [{rank for rank, pid in pids(job, n + 1).items() if pid == pids(job, n)[rank]} for n in (1, 2, 3)]
    assert kept == [{0, 1}, {0, 2}, {0, 1}] and stayed(job) == {0}
    assert set_ups(job)["a"] == set_ups(job)["d"] == 1
    assert spare.says("recovered").endswith("; rank 2 came from a standby")
    assert all(each.ranks == each.wanted for each in job.points.seen("ranks"))
    assert "Traceback" not in a.log + b.log + spare.log


@pytest.mark.parametrize("framework", ["trainer", "deepspeed"])
def test_workers_that_cannot_stay_are_replaced_and_cost_no_bit(job, tmp_path, request, framework):
    pytest.importorskip({"trainer": "transformers"}.get(framework, framework))
    arguments = [request.getfixturevalue("base"), "arguments"] if framework == "trainer" else []
    hold = job.points.hold("step", epoch=1, step=5)
    configure(job, framework, *arguments, nproc_per_node=RANKS)
    (node,) = job.gang("a")
    kill_at(job, hold, rank=2, sealed=4)

    assert node.exit_code(PATIENCE) == 0
    assert_exact(job, undisturbed(tmp_path, framework, *arguments), node)
    assert not stayed(job)
    reasons = {
        "trainer": "ranks 0, 1 started anew, since its set-up made a process group or a State",
        "deepspeed": "ranks 0, 1 came from a standby, since the function used DeepSpeed",
    }
    assert reasons[framework] in node.log  # where a progress bar may begin the line


COLD_SET_UP = """
import os
from unittest import mock
from phalanx_train.compat import rank_holders
from phalanx_train.ipc.link import RECOVERABLE_VARIABLE, Launch
from phalanx_train.worker.recovery import variables

variables.connect = connect = mock.Mock()
ask = connect.return_value.ask
ask.return_value = Launch({b"RANK": b"5"}), []
variables.watch({**os.environ, RECOVERABLE_VARIABLE: "1"})

import lightning
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
lightning.seed_everything(0)
rank_zero_info("a message")
assert not ask.called, ask.call_args_list

assert rank_zero_only(lambda: "ran")() is None and ask.call_args[0][0].variable == "RANK"
rank = rank_zero_only.rank
assert (rank + 1, 2 * rank, rank * 0.5, f"{rank:02}", str(rank)) == (6, 10, 2.5, "05", "5")
assert rank > 0 and not rank != 5
for os.environ["RANK"] in "76":
    rank_holders.set_ranks()
    assert type(rank_zero_only.rank) is int and rank_zero_only.rank == int(os.environ["RANK"])
"""


def test_a_set_up_that_imports_lightning_asks_for_its_rank_only_to_use_it():
    pytest.importorskip("lightning")
    env = os.environ | {"RANK": "0", "LOCAL_RANK": "0"}
    subprocess.run([sys.executable, "-c", COLD_SET_UP], env=env, check=True, timeout=PATIENCE)
