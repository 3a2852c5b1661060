"""What the callback of release 0.2.0 stored still resumes. Its own code wrote the folder: never write that again."""

import shutil

import pytest

from tests.harness.machine import ROOT


@pytest.mark.slow
def test_a_checkpoint_of_release_0_2_0_goes_on_in_mid_epoch(job):
    cold = shutil.copytree(ROOT / "tests/stored/0.2.0/trainer", job.folder / "cold")
    job.configure("trainer_stored.py", nproc_per_node=1, cold_dir=cold, no_warm_start=True)
    assert job.start("a").exit_code(180) == 0
    plain, resumed = job.points.seen("trained")
    assert resumed.steps == [4, 5, 6, 7, 8]
    # The first three steps were taken on another machine, with another torch.
    assert resumed.weights == pytest.approx(plain.weights, abs=1e-5)
    assert resumed.losses == pytest.approx(plain.losses, abs=1e-3)
