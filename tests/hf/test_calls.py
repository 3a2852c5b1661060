"""Jobs that call `train` several times, on data that draws random numbers, with a fault in each call."""

import importlib.util
import json
import os
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest

from phalanx_launcher.cli.main import run_operator
from tests.conftest import checked_job
from tests.harness.job import SCRIPTS
from tests.harness.machine import ROOT, eventually, tool
from tests.hf import gang
from tests.hf.gang import RANKS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TRL_EXAMPLE = ROOT / "examples" / "train_trl.py"
HAS_TRL = bool(os.environ.get("CI") or importlib.util.find_spec("trl"))  # in CI, its absence is a failure

STEPS = 7  # of each call. A pass is seven batches, of which the last is padded: three whole steps and a short one
KINDS = ["stream", "random in persistent workers", "hub stream on each rank", "seeded collator", "again"]
KINDS += ["seeded data set"]  # with no DDP, since the evaluations of `again` leave the model marked as prepared
CALLS = len(KINDS) + 2 * HAS_TRL  # the example's SFT and DPO come last

# Where the workers stand at each fault, and the job's newest step.
FAULTS = [
    ({"name": "step", "call": 0, "step": 3}, 2),
    ({"name": "step", "call": 0, "step": 7}, 6),  # in a stream's second pass
    ({"name": "step", "call": 1, "step": 7}, 13),
    ({"name": "step", "call": 2, "step": 7}, 20),
    ({"name": "step", "call": 3, "step": 3}, 23),
    ({"name": "trained", "call": 3}, 28),  # between two calls
    ({"name": "step", "call": 4, "step": 5}, 32),  # in a second call of the same Trainer, at an epoch's end
    ({"name": "step", "call": 5, "step": 3}, 37),
    ({"name": "step", "call": 6, "step": 5}, 46),  # with metrics that have yet to be logged
    ({"name": "step", "call": 7, "step": 5}, 53),
]

needs_trl = pytest.mark.skipif(not HAS_TRL, reason="TRL is not installed")


def under_torchrun(job, script, *arguments):
    flags = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"
    node = job.launch("torchrun", [tool("torchrun"), *flags, SCRIPTS / script, *arguments], **OFFLINE)
    node.exit_code(300)  # a short Gloo script may abort as it exits
    return job.points.seen("trained")


def preloaded(*nodes):
    """Wait until restarts need not import transformers again. The import has a low priority."""
    eventually(lambda: all(node.lines("transformers") for node in nodes), "transformers to be preloaded", timeout=300)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One job with all the calls, since each start costs seconds. It loses a node at its first fault, then workers."""
    folder, faults = tmp_path_factory.mktemp("calls"), [each for each in FAULTS if each[0]["call"] < CALLS]
    arguments = "trainer_calls.py", f"39,{STEPS}", *KINDS, *[TRL_EXAMPLE] * HAS_TRL
    with checked_job(folder / "job") as job:
        job.env |= OFFLINE
        job.configure(*arguments, nnodes=2, snapshot_every=1, max_restarts=len(faults) - 1, cold_dir=folder / "cold")
        holds = [job.points.hold(epoch=n, **fields) for n, (fields, _) in enumerate(faults, start=1)]
        a, b, spare = gang.start(job)
        for hold, (_, committed) in zip(holds, faults, strict=True):
            job.points.wait(hold.name, RANKS, timeout=180, **hold.fields)
            job.sealed(committed)
            if hold is holds[0]:
                preloaded(a, spare)
                b.kill()
            else:
                job.kill_worker(hold)
        assert (a.exit_code(180), spare.exit_code()) == (0, 0)
    with checked_job(folder / "reference") as reference:
        expected = under_torchrun(reference, *arguments)
    return SimpleNamespace(points=job.points, log=a.log + spare.log, expected=expected, faults=faults, folder=folder)


@pytest.mark.parametrize("field", ["weights", "random", "log", "loss"])
def test_each_call_ends_as_under_torchrun_whether_it_was_run_resumed_or_skipped(run, field):
    expected, points = {(each.call, each.rank): each for each in run.expected}, run.points.seen("trained")
    assert len(expected) == RANKS * CALLS and {(each.call, each.rank) for each in points} == expected.keys()
    differing = [each for each in points if getattr(each, field) != getattr(expected[each.call, each.rank], field)]
    assert not [(each.call, each.rank, each.epoch, getattr(each, field)) for each in differing]


def test_each_restart_goes_on_from_the_last_step_with_the_same_batches(run):
    firsts = [run.points.seen("step", rank=0, epoch=epoch)[0] for epoch in range(2, len(run.faults) + 2)]
    assert [STEPS * each.call + each.step - 1 for each in firsts] == [committed for _, committed in run.faults]
    assert "other batches" not in run.log


@needs_trl
def test_trls_count_of_tokens_goes_on(run):
    ended = [each for each in run.points.seen("trained") if each.call >= len(KINDS)]
    assert ended and all(each.log[1]["num_tokens"] == 2 * each.log[0]["num_tokens"] > 0 for each in ended)


@needs_trl
def test_the_export_has_the_adapters_of_the_last_call(run, tmp_path):
    from safetensors.torch import load_file

    assert run_operator(["export", str(run.folder / "cold"), str(tmp_path)]) == 0
    folders = tmp_path, run.folder / "reference" / "DPOTrainer"
    exported, saved = (load_file(each / "adapter_model.safetensors") for each in folders)
    assert exported.keys() == saved.keys() and all(each.equal(saved[key]) for key, each in exported.items())


@needs_trl
def test_the_trl_example_survives_the_drill(tmp_path):
    command = [tool("phalanx"), "drill", "--json", TRL_EXAMPLE, "--cpu", "--steps=10"]
    done = subprocess.run(command, capture_output=True, cwd=tmp_path, env=os.environ | OFFLINE, timeout=800)
    report = json.loads(done.stdout)
    assert report["verdict"] == "identical", report
    assert [bool(each["resumed_from"]) for each in report["recoveries"]] == [True] * 3


def test_a_job_that_shrinks_sees_each_sample_once_an_epoch(job):
    """From four ranks to three in a data set, and to two in a stream. Only the second epoch's last batch is padded."""
    count = 88
    job.configure("trainer_calls.py", count, "random data set", "stream", nnodes="1:3", snapshot_every=1)
    holds = [job.points.hold("step", epoch=1, call=0, step=2), job.points.hold("step", epoch=2, call=1, step=3)]
    a, b, c = (
        job.start(name, f"--nproc-per-node={workers}", f"--node-rank={rank}", f"--rdzv-conf=is_host={rank == 0}")
        for rank, (name, workers) in enumerate([("a", 2), ("b", 1), ("c", 1)])
    )
    job.points.wait("step", 4, timeout=180, **holds[0].fields)
    job.sealed(1)
    preloaded(a, b)
    c.kill()
    job.points.wait("step", 3, timeout=180, **holds[1].fields)
    last = job.points.seen("step", call=0, rank=0)[-1]
    job.sealed(last.step + 2)
    b.kill()
    assert a.exit_code(180) == 0

    def samples(call):
        """Those of the steps that were kept, in order."""
        points = job.points.seen("step", call=call)
        kept = {each.step: each.epoch for each in points}
        return [
            n for each in sorted(points, key=lambda p: p.step) if kept[each.step] == each.epoch for n in each.samples
        ]

    first, second = samples(0)[:count], samples(0)[count:]
    assert sorted(first) == list(range(count)) and set(second) == set(first) and len(second) == 90
    assert last.rate == 0
    streamed = Counter(samples(1))
    assert sum(streamed.values()) == 2 * 12 + 6 * 8 and set(streamed.values()) == {1}
    assert len({each.weights for each in job.points.seen("trained", call=0)}) == 1
