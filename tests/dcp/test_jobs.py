"""Real jobs that checkpoint through `torch.distributed.checkpoint`, beside runs under stock torchrun."""

import importlib.util
import json
import os
import pickle
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from tests.export.saved import assert_same, export
from tests.harness.job import SCRIPTS
from tests.harness.machine import ROOT, tool
from tests.harness.releases import needs_fsdp_on_cpu
from tests.worker.inline import configure


def under_torchrun(job, ranks, script, *arguments):
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    assert job.launch("torchrun", [tool("torchrun"), *flags, SCRIPTS / script, *arguments]).exit_code(240) == 0
    assert len(job.digests()) == ranks
    return job.digests()


def start(job, **workers):
    """A node for each name, with that many workers. The first two are the gang, and the rest spares."""
    return [
        job.start(name, f"--nproc-per-node={count}", f"--node-rank={rank}", f"--rdzv-conf=is_host={rank == 0}")
        for (name, count), rank in zip(workers.items(), (0, 1, 1000, 1000), strict=False)
    ]


def restored(job):
    return [point.step for point in job.points.seen("restored", rank=0)]


def check_exports(cold, weights, folder):
    """DCP's own reader finds the entries of torchtitan's containers as they were given."""
    import torch.distributed.checkpoint as dcp

    assert_same(load_file(export(cold, folder / "weights")["file"]), weights)
    export(cold, folder / "dcp", "--format=dcp")
    loaded = {key: torch.zeros_like(each) for key, each in weights.items()}
    loader, optimizer = {"dp_rank_0": None, "dp_rank_1": None}, {"state.output.weight.step": torch.zeros(())}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded | {"dataloader": loader, "optimizer": optimizer}, checkpoint_id=folder / "dcp")
    assert_same(loaded, weights)
    assert optimizer["state.output.weight.step"] == 8
    first, second = (pickle.loads(each)["dataset_state"]["generator"] for each in loader.values())
    assert not torch.equal(first, second)


def test_ddp_with_async_save_ends_as_under_torchrun_after_a_worker_a_node_a_drain_and_a_stop(make_job, tmp_path):
    job, flags = make_job(), {"cold_dir": tmp_path / "cold"}
    job.configure("dcp_ddp.py", 24, nnodes=2, **flags)
    holds = [job.points.hold("step", epoch=epoch, step=step) for epoch, step in enumerate((5, 8, 10, 14), start=1)]
    a, b, c, d = start(job, a=2, b=1, c=1, d=1)
    holds[0].reached(3)
    job.kill_worker(holds[0], sealed=3)  # in mid-pass
    holds[1].reached(3)
    job.sealed(6)  # at a pass's last batch
    job.warm(c, d)
    b.kill()
    holds[2].reached(3)
    member = job.view().job.members[1].node
    assert job.operate("drain", member, "--no-wait").returncode == 0
    job.until(lambda view: view.job.move and view.job.move.step, "the step of the move")
    holds[2].release()
    holds[3].reached(3)
    a.agent.send_signal(signal.SIGINT)
    job.until(lambda view: view.job.move and view.job.move.step, "the step of the stop")
    holds[3].release()
    assert [node.exit_code() for node in (a, c, d)] == [1, 1, 1]
    assert restored(job) == [0, 3, 6, 12]

    again = make_job()
    again.configure("dcp_ddp.py", 24, nproc_per_node=3, **flags)
    assert again.start("a").exit_code() == 0
    assert restored(again) == [15]
    expected = under_torchrun(make_job(), 3, "dcp_ddp.py", 24)
    assert again.digests() == expected and len(set(expected.values())) == 3


@pytest.mark.slow
@pytest.mark.skipif(not (os.environ.get("CI") or importlib.util.find_spec("torchtitan")), reason="it needs torchtitan")
@pytest.mark.timeout(900)
def test_torchtitan_with_fsdp2_and_tp_ends_as_under_torchrun_and_is_exported_and_resharded(make_job, tmp_path):
    job, flags = make_job(), {"cold_dir": tmp_path / "cold"}
    job.configure("dcp_titan.py", 8, 2, nnodes=2, **flags)
    holds = [job.points.hold("step", epoch=epoch, step=step) for epoch, step in enumerate((4, 6), start=1)]
    a, b, spare = start(job, a=2, b=2, c=2)
    job.points.wait("step", 4, timeout=240, **holds[0].fields)
    job.kill_worker(holds[0], sealed=2)
    job.points.wait("step", 4, timeout=240, **holds[1].fields)
    job.sealed(4)
    b.kill()
    assert (a.exit_code(240), spare.exit_code()) == (0, 0)
    assert restored(job) == [2, 4]
    expected = under_torchrun(make_job(), 4, "dcp_titan.py", 8, 2)
    assert job.digests() == expected
    check_exports(flags["cold_dir"], torch.load(job.folder / "expected.pt"), tmp_path)

    again = make_job()
    again.configure("dcp_titan.py", 10, 1, nproc_per_node=3, cold_resume="latest", **flags)
    assert again.start("a").exit_code(240) == 0
    assert [(each.step, each.digest) for each in again.points.seen("restored")] == [(8, expected[0])] * 3
    assert [point.step for point in again.points.seen("step", rank=0)] == [9, 10]


@pytest.mark.slow
@needs_fsdp_on_cpu
@pytest.mark.timeout(600)
def test_the_example_survives_the_drill(tmp_path):
    command = [tool("phalanx"), "drill", "--json", ROOT / "examples" / "train_dcp.py", "--cpu", "--steps=30"]
    report = json.loads(subprocess.run(command, capture_output=True, cwd=tmp_path, timeout=500).stdout)
    assert report["verdict"] == "identical", report
    assert [bool(each["resumed_from"]) for each in report["recoveries"]] == [True] * 3


IMPORTS = """
    import torch.distributed.checkpoint as dcp
    from phalanx_train import dcp as ram
    optim = torch.optim.SGD(net.parameters(), 0.01)
"""


@pytest.mark.slow
def test_optimizer_steps_between_saves_are_progress_and_a_hang_before_the_first_save_is_found(job):
    body = """
    step = ram.latest_step() or 0
    train()
    point("trained")
    dcp.save({"net": net}, storage_writer=ram.Writer(1))
    until = time.monotonic() + 5
    while time.monotonic() < until:
        train()
        time.sleep(0.05)
    """
    configure(job, IMPORTS + body, 1, hang_timeout=2)
    job.points.hold("trained", epoch=1)
    node = job.start("a")
    assert node.exit_code() == 0 and node.lines("no progress for 2 s")
    first, second = job.points.seen("trained")
    assert second.time - first.time < 20, "a start is allowed ten times --hang-timeout, and training is not"
    assert [point.epoch for point in job.points.seen("finished")] == [2]


@pytest.mark.slow
def test_a_refusal_within_dcp_ends_the_job_with_one_line(job):
    configure(job, IMPORTS + '    dcp.save({"net": net}, storage_writer=ram.Writer(1))', 2)
    node = job.start("a")
    assert node.exit_code() == 1
    (verdict,) = node.lines("saves without asking whether there is a checkpoint")
    assert "train.py, line" in verdict and "Traceback" not in node.log


@pytest.mark.slow
def test_a_resize_finds_one_ranks_entry_and_refuses_weights_that_were_split_by_hand(make_job, tmp_path):
    body = """
    if ram.latest_step():
        notes = {"of 0": None, "of 1": torch.zeros(2), "each": None}
        dcp.load(notes, storage_reader=ram.Reader())
        point("notes", notes=[notes["of 0"], notes["of 1"].tolist(), notes["each"]])
        dcp.load({"net": net}, storage_reader=ram.Reader())
    train()  # with no DDP, so each rank has weights of its own
    notes = {"each": rank, f"of {rank}": torch.ones(2) if rank else "first"}
    dcp.save({"net": net} | notes, storage_writer=ram.Writer(1))
    """
    first, second = make_job(), make_job()
    for job, ranks, code in ((first, 2, 0), (second, 3, 1)):
        configure(job, IMPORTS + body, ranks, cold_dir=tmp_path / "cold", cold_resume="latest")
        assert job.start("a").exit_code() == code
    found = {point.rank: point.notes for point in second.points.seen("notes")}
    assert found == {rank: ["first", [1, 1], rank % 2] for rank in range(3)}
    assert second.nodes[0].lines("differs between data-parallel ranks")


@pytest.mark.slow
@needs_fsdp_on_cpu
def test_fsdp2_is_resharded_from_ram_when_the_job_loses_a_node(job):
    body = """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    from phalanx_train import dcp as ram

    class App:
        def state_dict(self, **options):
            return dict(zip("mo", get_state_dict(model, optim, options=StateDictOptions(**options))))

        def load_state_dict(self, state):
            set_state_dict(model, optim, model_state_dict=state["m"], optim_state_dict=state["o"])

    model = fully_shard(copy.deepcopy(net), mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    optim = torch.optim.AdamW(model.parameters())
    if ram.latest_step():
        dcp.load({"app": App()}, storage_reader=ram.Reader())
    else:
        train()
        dcp.async_save({"app": App()}, storage_writer=ram.Writer(1)).result()
    whole = App().state_dict(full_state_dict=True)
    tensors = [*whole["m"].values(), *(each for state in whole["o"]["state"].values() for each in state.values())]
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()
    point("whole", digest=digest, ranks=dist.get_world_size())
    """
    configure(job, body, 1, nnodes="2:3")
    hold = job.points.hold("whole", epoch=1)
    a, b, c = job.gang("abc")
    hold.reached(3)
    job.sealed(1)
    c.kill()
    assert (a.exit_code(), b.exit_code()) == (0, 0)
    seen = job.points.seen("whole")
    assert [each.ranks for each in seen] == [3, 3, 3, 2, 2] and len({each.digest for each in seen}) == 1
