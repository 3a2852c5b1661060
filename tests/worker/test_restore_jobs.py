"""What comes back is what was saved, where that takes several ranks."""

import shutil
from pathlib import Path

STEPS = 6


def digests(job, name):
    return {(point.step, point.digest) for point in job.points.seen(name)}


def test_a_zero_optimizer_resumes_exactly_and_is_split_anew_at_another_size(make_job, tmp_path):
    undisturbed, job, resized = make_job(), make_job(), make_job()
    undisturbed.configure("zero.py", STEPS, nproc_per_node=3, cold_dir=tmp_path / "cold")
    assert undisturbed.start("a").exit_code() == 0
    expected = digests(undisturbed, "finished")

    hold = job.points.hold("step", epoch=1, step=5)
    job.configure("zero.py", STEPS, nproc_per_node=3)
    node = job.start("a")
    job.kill_worker(hold, sealed=4)
    assert node.exit_code() == 0
    assert {point.step for point in job.points.seen("restored", epoch=2)} == {4}
    assert digests(job, "finished") == expected

    resized.configure("zero.py", STEPS, nproc_per_node=2, cold_dir=tmp_path / "cold")
    assert resized.start("a").exit_code() == 0
    assert digests(resized, "restored") == expected


def test_a_job_resumes_from_a_checkpoint_of_version_2(job):
    cold = shutil.copytree(Path(__file__).parents[1] / "cold" / "version-2", job.folder / "cold")
    job.configure("fixture_2.py", nproc_per_node=2, cold_dir=cold)
    node = job.start("a")
    assert node.exit_code() == 0 and node.lines("resuming from step 2") and node.lines("step 3 is in the cold tier")
