"""A TensorBoard or W&B log is one run across a restart. W&B is offline, and reports no errors to its makers."""

import importlib.util
import os

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (os.environ.get("CI") or all(map(importlib.util.find_spec, ("tensorboard", "wandb")))),
        reason="TensorBoard or W&B is not installed",
    ),
]

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "HF_HUB_OFFLINE": "1"}
OFFLINE |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}


@pytest.mark.parametrize("loop", ["trainer", "own"])
def test_a_log_is_one_run_in_which_tensorboard_shows_each_step_once(job, loop):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    job.configure("logged.py", loop, nproc_per_node=1, snapshot_every=3, no_warm_start=True)
    hold = job.points.hold("logged", epoch=1, step=5)
    node = job.start("a", **OFFLINE)
    job.points.wait("logged", timeout=180, **hold.fields)
    job.kill_worker(hold, sealed=3)
    assert node.exit_code(180) == 0
    logged = job.points.seen("logged")
    assert [each.step for each in logged][:8] == [1, 2, 3, 4, 5, 4, 5, 6]
    (run_id,) = {each.run for each in logged} | {each.wandb for each in logged}
    assert [path.name.rpartition("-")[2] for path in job.folder.glob("wandb/offline-run-*")] == [run_id] * 2
    (folder,) = (job.folder / "runs").iterdir()
    assert folder.name == run_id and len(list(folder.iterdir())) == 2
    events = EventAccumulator(str(folder)).Reload()
    assert [each.step for each in events.Tensors("train/loss")] == [1, 2, 3, 4, 5, 6]
