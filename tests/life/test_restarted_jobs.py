"""`phalanx restart` runs edited code from the current step, and holds the checkpoint if that code fails."""

import itertools
import json
import re

import pytest

from phalanx_train.protocol.trials import is_held
from phalanx_train.protocol.view import TRIAL_TTLS
from tests.conftest import checked_job
from tests.harness.job import SCRIPTS
from tests.harness.machine import tool
from tests.life.test_stopped_jobs import cold_steps, steps_of

STEPS = 16  # of stopped.py on three ranks
PATH = f"import sys; sys.path.append({str(SCRIPTS)!r})\n"
ORIGINAL = PATH + (SCRIPTS / "stopped.py").read_text()
STEP = 'point("step", step=state.step + 1)'
EDITED = ORIGINAL.replace(STEP, 'point("step", step=state.step + 1, edited=True)')
MISSPELT = ORIGINAL.replace("state.commit()", "state.commit(")
REFUSED = ORIGINAL.replace("nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 1)", "nn.Linear(4, 1)")


class Operator:
    """Edits a job's script, and restarts it."""

    def __init__(self, job, source=ORIGINAL, **flags):
        self._job, self._script, self._count = job, job.folder / "train.py", itertools.count()
        self._script.write_text(source)
        job.configure(self._script, **{"max_restarts": 0, "snapshot_every": 5} | flags)

    def begin(self, source, *flags):
        job = self._job
        self._script.write_text(source)
        command = [tool("phalanx"), "restart", "--json", f"--rdzv-endpoint={job.endpoint}", f"--rdzv-id={job.id}"]
        return job.launch(f"operator{next(self._count)}", [*command, *flags])

    def restart(self, source, *flags, hold=None):
        command = self.begin(source, *flags)
        if hold:
            self._job.until(lambda view: view.job.is_restarting and view.job.move.step, "the step of the restart")
            hold.release()
        return result_of(command)


def result_of(command):
    exit_code = command.exit_code()
    result = json.loads(command.log.splitlines()[-1])
    assert exit_code == (0 if result["ok"] else 1)
    return result


def held_job(job, spares="", **flags):
    """A job of three nodes whose new code has failed at step 3."""
    operator, hold = Operator(job, nnodes=3, **flags), job.points.hold("step", step=3)
    nodes = job.gang("abc", spares)
    hold.reached(3)
    result = operator.restart(MISSPELT, hold=hold)
    assert (result["ok"], result["outcome"], result["step"]) == (False, "failed", 3)
    assert "SyntaxError" in result["message"]
    return operator, nodes


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with checked_job(tmp_path_factory.mktemp("reference") / "job") as job:
        job.configure("stopped.py", nproc_per_node=3)
        assert job.start("a").exit_code() == 0 and len(job.digests()) == 3
        return job.digests()


def test_code_that_is_misspelt_then_refused_then_mended_repeats_no_step(job, reference):
    operator, nodes = held_job(job)
    nodes[1].says("waiting: the new code has failed, and the job holds step 3 for another `phalanx restart` (after ")
    status = job.operate("status").stdout
    assert "Waiting: the new code has failed" in status and re.search("code +generation 1, on trial", status)

    result = operator.restart(REFUSED)
    assert (result["outcome"], job.view().job.cause.fault) == ("failed", "refusal")
    assert "train.py, line" in result["message"]

    hold = job.points.hold("finished")
    result = operator.restart(EDITED)
    assert (result["ok"], result["step"], result["message"]) == (True, 3, "the new code trains from step 3")
    hold.release()
    assert [node.exit_code() for node in nodes] == [0, 0, 0] and nodes[0].lines("RRP epoch 4, restart count 0")
    assert all(steps_of([job], rank) == list(range(1, STEPS + 1)) for rank in range(3))
    assert [point.step for point in job.points.seen("step", rank=0, edited=True)] == list(range(4, STEPS + 1))
    assert job.digests() == reference


@pytest.mark.slow
def test_a_node_may_be_lost_while_the_job_waits(make_job, etcd, reference):
    job = make_job(etcd.endpoint)
    operator, nodes = held_job(job, spares="d")
    nodes[0].kill()
    view = job.until(lambda view: view.is_lost(view.job.members[0]), "the loss")
    assert is_held(view.job)
    assert operator.restart(EDITED)["outcome"] == "running"
    assert [node.exit_code() for node in nodes[1:]] == [0, 0, 0] and nodes[1].lines("RRP epoch 3, restart count 0")
    assert steps_of([job], 0) == list(range(1, STEPS + 1)) and job.digests() == reference


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["the job was stopped by phalanx stop at step 3", "gave up waiting after 15 s"])
def test_a_job_that_ends_while_it_waits_saves_its_checkpoint(job, tmp_path, ending):
    is_stopped = "stopped" in ending
    job.conf = "" if is_stopped else "join_timeout=15"
    _, nodes = held_job(job, cold_dir=tmp_path / "cold")
    if is_stopped:
        assert job.operate("stop").returncode == 0
    assert [node.exit_code() for node in nodes] == [1, 1, 1] and all(node.lines(ending) for node in nodes)
    assert cold_steps(tmp_path / "cold") == [3]


@pytest.mark.slow
def test_new_code_that_hangs_is_held_or_replaced(make_job, etcd, reference):
    job = make_job(etcd.endpoint)
    operator = Operator(job, nproc_per_node=3, hang_timeout=8)
    stuck, hold = job.points.hold("stuck"), job.points.hold("step", step=3)
    node = job.start("a")
    hold.reached(3)
    after_a_step = ORIGINAL.replace(STEP, 'state.step == 4 and dist.get_rank() == 1 and point("stuck")')
    result = operator.restart(after_a_step, hold=hold)
    assert (result["outcome"], result["step"]) == ("failed", 3) and "rank 1 never arrived" in result["message"]

    before_any = operator.begin(ORIGINAL.replace(STEP, 'point("stuck")'))
    job.points.wait("stuck", 3, epoch=3)
    after_one = operator.begin(after_a_step)
    job.points.wait("stuck", epoch=4)
    assert result_of(before_any)["outcome"] == "replaced"
    assert operator.restart(EDITED, "--now")["outcome"] == "running" and not result_of(after_one)["ok"]
    assert node.exit_code() == 0 and job.digests() == reference
    stuck.release()


@pytest.mark.slow
def test_a_script_without_a_state_is_held_too(job):
    idle = PATH + "from probe import point\npoint('idle')\n"
    operator, hold = Operator(job, idle, lease_ttl=2), job.points.hold("idle")
    node = job.start("a")
    hold.reached()
    result = operator.restart("raise KeyError('typo')")
    assert result["outcome"] == "failed" and "KeyError: 'typo'" in result["message"]
    assert "without a State" in operator.restart(idle)["message"]
    hold.release("crash")
    assert node.exit_code() == 1 and node.lines("--max-restarts 0 is used up")


@pytest.mark.slow
def test_the_new_code_gets_its_edited_modules_and_variables(job):
    source = PATH + (
        "import os\nos.environ['OMP_NUM_THREADS'] = '{}'\nimport torch, helper\nfrom probe import point\n"
        "point('loaded', threads=torch.get_num_threads(), value=helper.VALUE)\n"
    )
    operator, hold = Operator(job, source.format(1)), job.points.hold("loaded", epoch=1)
    (job.folder / "helper.py").write_text("VALUE = 'old'")
    node = job.start("a")
    assert (hold.reached().threads, hold.reached().value) == (1, "old")
    (job.folder / "helper.py").write_text("VALUE = 'edited'")
    assert "the new code has run to its end" in operator.restart(source.format(2))["message"]
    assert [(point.threads, point.value) for point in job.points.seen("loaded", epoch=2)] == [(2, "edited")]
    assert node.exit_code() == 0


@pytest.mark.slow
def test_a_restart_needs_the_secret_and_says_if_the_job_ends_first(job, monkeypatch):
    operator, hold = Operator(job, nproc_per_node=3), job.points.hold("finished")
    node = job.start("a")
    hold.reached(3)
    with monkeypatch.context() as patch:
        patch.setenv("PHALANX_SECRET", "not the secret of this job")
        refused = job.operate("restart")
    assert refused.returncode == 2 and "secret" in refused.stderr and not job.view().job.move
    result = operator.restart(EDITED, hold=hold)
    assert (result["ok"], result["outcome"], node.exit_code()) == (False, "ended", 0)
    assert result["message"].startswith("before the restart, the job succeeded")


@pytest.mark.slow
def test_the_workers_of_torchs_own_agent_restart_at_once(job):
    operator, hold = Operator(job), job.points.hold("step", step=2)
    flags = ["--rdzv-backend=rrp", f"--rdzv-endpoint={job.endpoint}", f"--rdzv-id={job.id}"]
    node = job.launch("a", [tool("torchrun"), *flags, SCRIPTS / "count.py", 3])
    hold.reached()
    command = operator.begin("")
    hold.reached(2)
    hold.release()
    assert result_of(command)["outcome"] == "running"
    assert node.exit_code() == 0 and len(job.points.seen("start")) == 2


@pytest.mark.slow
def test_an_edit_deep_in_a_preloaded_package_takes_effect(job):
    package = job.folder / "site-packages" / "heavy"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "inner.py").write_text("VALUE = 'old'")
    source = PATH + "from heavy import inner\nfrom probe import point\npoint('loaded', value=inner.VALUE)\n"
    operator, hold = Operator(job, source), job.points.hold("loaded", epoch=1)
    node = job.start("a", PYTHONPATH=str(package.parent))
    hold.reached()
    node.says("warm, now with heavy")
    (package / "inner.py").write_text("VALUE = 'edited'")
    assert operator.restart(source)["ok"] and node.exit_code() == 0
    assert [point.value for point in job.points.seen("loaded")] == ["old", "edited"]


@pytest.mark.slow
def test_code_that_has_yet_to_make_the_jobs_first_state_is_on_trial_for_as_long_as_that_takes(job):
    slow = PATH + "import probe, time\nprobe.point('set-up')\ntime.sleep({})\nraise NameError\n"
    operator = Operator(job, slow.format(600), nnodes=1, lease_ttl=2)
    job.points.hold("finished")
    job.gang("a")
    job.points.wait("set-up")
    assert operator.restart(slow.format(2 * TRIAL_TTLS + 3) + ORIGINAL, "--now")["outcome"] == "failed"
    assert operator.restart(ORIGINAL)["message"] == "the new code trains"


@pytest.mark.slow
def test_the_trial_of_code_that_only_mentions_a_state_ends(job):
    source, job.conf = "import signal  # and no phalanx_train.State\nsignal.pause()\n", "join_timeout=15"
    operator = Operator(job, source, nnodes=1, lease_ttl=2)
    job.gang("a")
    assert operator.restart(source, "--now")["outcome"] == "running"


@pytest.mark.slow
def test_a_state_that_the_source_does_not_show_is_on_trial_until_it_seals(job):
    operator = Operator(job, PATH + "import probe, signal\nprobe.point('ran')\nsignal.pause()\n", nnodes=1, lease_ttl=2)
    job.gang("a")
    job.points.wait("ran")
    hidden = "import time, phalanx_train\ngetattr(phalanx_train, 'St' + 'ate')()\n"
    hidden += f"time.sleep({2 * TRIAL_TTLS + 3})\nraise NameError\n"
    assert "NameError" in operator.restart(hidden, "--now")["message"]
