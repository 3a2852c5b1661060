"""One Lightning job on three ranks meets every kind of fault, and ends as it does under torchrun."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from phalanx_launcher.cli.main import run_operator
from tests.conftest import checked_job
from tests.drill.test_drills import start
from tests.harness.job import SCRIPTS
from tests.harness.machine import ROOT, eventually, tool
from tests.hf import gang
from tests.hf.gang import RANKS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

STEPS = 12
# One fault ends each epoch of the job: where the workers stand, and the newest step that they have committed.
FAULTS = [
    ("step", {"step": 2, "index": 3}, 1),  # a node, between two backward passes of one step
    ("validate", {"step": 4}, 3),
    ("step", {"step": 5, "index": 0}, 4),  # after an epoch's end, with its validation and its save
    ("step", {"step": 7, "index": 4}, 6),  # in mid-epoch
    ("epoch end", {"step": 8}, 7),
    ("finished", {}, STEPS),  # after early stopping and a test
]
LAST = len(FAULTS) + 1


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with checked_job(tmp_path_factory.mktemp("reference") / "job") as job:
        flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
        assert job.launch("torchrun", [tool("torchrun"), *flags, SCRIPTS / "lightning_fit.py"]).exit_code(240) == 0
        return job.points


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    with checked_job(folder / "job") as job:
        flags = {"nnodes": 2, "snapshot_every": 1, "cold_dir": folder / "cold", "max_restarts": LAST}
        job.configure("lightning_fit.py", **flags)
        holds = [job.points.hold(name, epoch=n, **fields) for n, (name, fields, _) in enumerate(FAULTS, start=1)]
        a, b, spare = gang.start(job)
        job.points.wait("step", RANKS, timeout=240)
        for node in (a, spare):
            eventually(lambda: has_preloaded(node), f"{node.name} to preload Lightning", 120)  # noqa: B023
        for hold, (_, _, committed) in zip(holds, FAULTS, strict=True):
            hold.reached(RANKS)
            job.sealed(committed)
            b.kill() if hold is holds[0] else job.kill_worker(hold)
        assert (a.exit_code(), spare.exit_code()) == (0, 0)
    return SimpleNamespace(points=job.points, nodes=(a, spare), cold=folder / "cold")


def has_preloaded(node):
    return any(re.search(r"warm, now with .*\blightning\b", line) for line in node.lines("warm"))


def outcomes(points, field, **where):
    found = {point.rank: getattr(point, field) for point in points.seen("finished", **where)}
    assert len(found) == RANKS
    return found


def test_a_job_that_loses_a_node_and_workers_ends_as_it_does_under_torchrun(run, reference):
    for field in ("weights", "moments", "schedule", "random", "draw", "scaler", "metrics", "best", "files", "tested"):
        for epoch in (LAST - 1, LAST):
            assert outcomes(run.points, field, epoch=epoch) == outcomes(reference, field), field

    # Each restart goes on after the last step whose validation and save were done.
    firsts = [run.points.seen("step", epoch=epoch, rank=0)[0].step for epoch in range(2, LAST)]
    assert firsts == [committed + 1 for *_, committed in FAULTS[:-1]]
    assert not run.points.seen("step", epoch=LAST)

    # Lightning is preloaded, on the spare too, and knows each worker's rank.
    imported = run.points.seen("imported")
    assert len(imported) == RANKS * LAST
    assert [each.ranks for each in imported] == [each.wanted for each in imported]
    assert not any(node.lines("preloaded") or node.lines("cold:") for node in run.nodes)


def test_lightning_loads_the_export(run, tmp_path, caplog):
    import lightning as L
    from torch import nn

    class Net(L.LightningModule):
        def __init__(self, width, device):
            super().__init__()
            layers = nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, width)
            self.net = nn.Sequential(*layers, nn.Linear(width, 8)).to(device)

    for name in ("net.ckpt", "net.safetensors"):
        assert run_operator(["export", str(run.cold), str(tmp_path / name)]) == 0
    assert "give these hyperparameters to load_from_checkpoint: device" in caplog.text
    loaded = Net.load_from_checkpoint(tmp_path / "net.ckpt", device="cpu", weights_only=True).state_dict()
    found = hashlib.sha256(b"".join(each.numpy().tobytes() for each in loaded.values())).hexdigest()
    assert found == outcomes(run.points, "trained", epoch=LAST)[0]
    plain = load_file(tmp_path / "net.safetensors")
    assert plain.keys() == loaded.keys() and all(each.equal(loaded[key]) for key, each in plain.items())


def test_a_relaunch_trains_on_and_a_resize_in_mid_epoch_skips_no_sample(run, job, tmp_path):
    cold = shutil.copytree(run.cold, tmp_path / "cold")
    job.configure("lightning_fit.py", "endless", nnodes="1:2", snapshot_every=1, cold_dir=cold, cold_resume="latest")
    hold = job.points.hold("step", epoch=1, step=STEPS + 3)
    a = job.start("a", "--nproc-per-node=2", "--node-rank=0", "--rdzv-conf=is_host=true,last_call_timeout=30")
    b = job.start("b", "--nproc-per-node=1", "--node-rank=1", "--rdzv-conf=is_host=false,last_call_timeout=30")
    job.points.wait("step", RANKS, timeout=240, **hold.fields)
    job.sealed(STEPS + 2)
    b.kill()
    assert a.exit_code(240) == 0
    before = [each for each in job.points.seen("step", epoch=1) if each.step <= STEPS + 2]
    assert {each.step for each in before} == {STEPS + 1, STEPS + 2}
    samples = [sample for each in before + job.points.seen("step", epoch=2) for sample in each.samples]
    assert sorted(samples) == list(range(84))
    assert len(a.lines("the world size has gone from 3 to 2")) == 1


def test_the_example_survives_the_drill(job):
    example = ROOT / "examples/train_lightning.py", "--epochs=3", "--points=512"
    node = start(job, "--json", "--nnodes=2", "--nproc-per-node=1", *example, LOGLEVEL="ERROR")
    assert node.exit_code(500) == 0, node.log
    report = json.loads(node.log)
    assert report["verdict"] == "identical" and report["files_compared"] == ["output/best.ckpt"]
    assert any(each["resumed_from"] for each in report["recoveries"])


def test_lightning_is_imported_only_by_its_adapter():
    code = "import sys, phalanx_train.worker.state, phalanx_train.checkpoint.export.lightning, phalanx_train.plugin"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('lightning' in sys.modules)"], check=True, timeout=200)
