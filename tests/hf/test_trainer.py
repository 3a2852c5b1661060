"""One Trainer job meets every kind of fault. These fail if Trainer changes the private names that we rely on."""

import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from phalanx_launcher.cli.main import run_operator
from tests.conftest import checked_job
from tests.hf import gang
from tests.hf.gang import RANKS

STEPS = 10  # two epochs of four steps, and half of a third

# One fault ends each epoch of the job: where the workers stand, and the newest step that they have committed.
FAULTS = [
    ("step", {"step": 4}, 3),  # a node, with one batch of the epoch left
    ("step", {"step": 5}, 4),  # after an epoch's end, with its evaluation and its save
    ("evaluate", {"step": 6}, 5),
    ("step", {"step": 7}, 6),  # in mid-epoch, after an evaluation
    ("finished", {}, STEPS),
    ("finished", {}, STEPS),
]
LAST = len(FAULTS)  # the epoch that resumes after the last step. In the next, the script forgets to resume


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    with checked_job(folder / "job") as job:
        job.configure("trainer.py", STEPS, "compare", nnodes=2, snapshot_every=1, cold_dir=folder / "cold")
        holds = [job.points.hold(name, epoch=n, **fields) for n, (name, fields, _) in enumerate(FAULTS, start=1)]
        job.points.hold("resume", epoch=LAST + 1).release("forget")
        a, b, spare = gang.start(job)
        job.points.wait("plain finished", RANKS, timeout=180)
        scratch = Path(a.agent.children()[0].environ()["TMPDIR"])
        for node in (a, spare):  # or each restart would import transformers again
            node.says("transformers")
        for hold, (_, _, committed) in zip(holds, FAULTS, strict=True):
            hold.reached(RANKS)
            job.sealed(committed)
            if hold is holds[0]:
                b.kill()
            else:
                litter = [path for place in (scratch, folder) for path in place.rglob("resume-*")]
                job.kill_worker(hold)
        exit_codes = a.exit_code(), spare.exit_code()
    found = {"exit_codes": exit_codes, "log": a.log + spare.log, "litter": litter}
    return SimpleNamespace(points=job.points, first=a, cold=folder / "cold", **found)


def outcomes(run, name, field, **where):
    found = {point.rank: getattr(point, field) for point in run.points.seen(name, **where)}
    assert len(found) == RANKS
    return found


def final(run, field):
    return outcomes(run, "finished", field, epoch=LAST)


def test_each_restart_resumes_from_the_last_step_whose_evaluation_and_save_were_done(run):
    assert [point.step for point in run.points.seen("restored", rank=0)] == [0, *(step for *_, step in FAULTS[:-1])]


@pytest.mark.parametrize("field", ["weights", "moments", "random", "scaler", "log", "events", "average"])
def test_the_job_ends_as_a_trainer_does_that_has_no_callback_and_no_fault(run, field):
    assert final(run, field) == outcomes(run, "plain finished", field)


def test_a_resume_after_the_last_step_takes_no_other(run):
    assert not run.points.seen("step", epoch=LAST)


def test_a_resume_leaves_no_folder_and_no_warning(run):
    assert not run.litter
    assert not [text for text in ("missing keys", "RNG file", "do not match", "world size") if text in run.log]


@pytest.mark.slow
def test_from_pretrained_takes_the_exported_checkpoint(run, tmp_path):
    from transformers import AutoModelForCausalLM

    assert run_operator(["export", str(run.cold), str(tmp_path)]) == 0
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    assert hashlib.sha256(weights).hexdigest() == final(run, "weights")[0]


def test_a_forgotten_resume_ends_the_job_with_one_line_and_no_step(run):
    assert run.exit_codes == (1, 1)
    (verdict,) = run.first.lines(f"there is a checkpoint of step {STEPS}")
    assert "resume_from_checkpoint=callback.resume_path()" in verdict and "Traceback" not in run.log
    assert not run.points.seen("step", epoch=LAST + 1) and not run.points.seen("resume", epoch=LAST + 2)


@pytest.mark.slow
def test_a_relaunch_trains_on_at_another_world_size(run, job, tmp_path):
    cold = shutil.copytree(run.cold, tmp_path / "cold")
    job.configure("trainer.py", STEPS + 2, nproc_per_node=2, cold_dir=cold, cold_resume="latest")
    node = job.start("a")
    assert node.exit_code() == 0
    assert {(each.step, each.weights) for each in job.points.seen("restored")} == {(STEPS, final(run, "weights")[0])}
    assert [point.step for point in job.points.seen("step", rank=0)] == [STEPS + 1, STEPS + 2]
    assert len(node.lines("the world size has gone from 3 to 2")) == 1
