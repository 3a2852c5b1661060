"""Scripts that train with a framework recover in place, and end with the bits of an undisturbed run."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.in_place.frameworks import PATIENCE, RANKS, assert_survivors_stay, configure, kill_at, undisturbed
from tests.in_place.jobs import assert_exact, set_ups, stayed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("framework", ["trainer", "trl", "accelerate", "lightning", "dcp"])
def test_survivors_stay_through_dead_workers_and_a_dead_node(make_job, etcd, tmp_path, request, framework):
    pytest.importorskip({"trainer": "transformers", "dcp": "torchdata"}.get(framework, framework))
    arguments = [request.getfixturevalue("base")] if framework in ("trainer", "trl") else []
    assert_survivors_stay(make_job(etcd.endpoint), tmp_path, framework, *arguments)


def arguments_for(framework, request):
    pytest.importorskip({"trainer": "transformers"}.get(framework, framework))
    return [request.getfixturevalue("base")] if framework == "trainer" else []


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_survivors_stay_through_a_drain(job, tmp_path, request, framework):
    hold, arguments = job.points.hold("step", epoch=1, step=3), arguments_for(framework, request)
    configure(job, framework, *arguments, nnodes=RANKS)
    a, b, _, spare = job.gang("abc", "d")
    job.points.wait("step", RANKS, PATIENCE, **hold.fields)
    spare.says("standbys have run the set-up")
    with ThreadPoolExecutor() as pool:
        drain = pool.submit(job.operate, "drain", job.named("c"))
        a.says("handing over")
        hold.release()
        assert drain.result().returncode == 0

    assert_exact(job, undisturbed(tmp_path, framework, *arguments), a, b, spare)
    steps = [each.step for each in job.points.seen("step", rank=0)]
    assert stayed(job) == {0, 1} and set_ups(job)["a"] == 1 and len(steps) == len(set(steps))


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_survivors_stay_through_a_resize(job, request, framework):
    hold = job.points.hold("step", epoch=1, step=3)
    configure(job, framework, *arguments_for(framework, request), nnodes=f"2:{RANKS}")
    a, b, c = job.gang("abc")
    job.points.wait("step", RANKS, PATIENCE, **hold.fields)
    job.sealed(2)
    c.kill()
    hold.release()

    assert a.exit_code(PATIENCE) == b.exit_code() == 0 and len(job.digests()) == 2
    assert {each.step for each in job.points.seen("restored", epoch=2)} == {2}
    assert stayed(job) == {0, 1} and set_ups(job)["a"] == 1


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
