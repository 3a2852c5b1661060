"""`phalanx drill`, on real nodes. tests/jobs/test_install.py has the drill of `make run`."""

import json
import signal
from pathlib import Path

import psutil
import pytest

from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually, tool

SUBJECT = Path(__file__).with_name("subject.py")
ONE_NODE = "--nnodes=1", "--nproc-per-node=3", "--snapshot-every=2"
ONE_RANK = "--nnodes=1", "--nproc-per-node=1", "--snapshot-every=2"
KILL = "--fault=kill-worker@10"


def start(job, *arguments, **env):
    return job.launch("drill", [tool("phalanx"), "drill", *arguments], **env)


def drill(job, *arguments, **env):
    """The report. Only a script that has survived may get exit code 0, and no process may be left."""
    node = start(job, "--json", *arguments, LOGLEVEL="ERROR", **env)
    code = node.exit_code(timeout=250)
    assert not job.processes()
    report = json.loads(node.log)
    assert code == (0 if report["verdict"] == "identical" else 1)
    return report


def recoveries(report):
    return [(each["fault"], each["step"], each["resumed_from"], each["lost_steps"]) for each in report["recoveries"]]


def test_a_scheduler_that_is_missing_from_state_is_found_by_the_setting_that_it_spoils(job):
    habits = "endless", "timed", "forgetful", "--json", "--fault"
    report = drill(job, *ONE_NODE, KILL, "--stop-after=20", "--ignore=cl*", SUBJECT, 0, *habits)
    assert (report["verdict"], report["steps"]) == ("different", 20)
    assert recoveries(report) == [("kill-worker", 10, 8, 2)]
    assert 0 < report["recoveries"][0]["seconds"] < 60
    # The clean run lowers its rate at step 14, and the resumed one seven steps after step 8.
    assert report["difference"] == {
        "rank": 0,
        "entry": "optim/param_groups/0/lr",
        "step": 14,
        "clean": repr(0.01 * 0.1 * 0.1),
        "faulted": "0.001",
        "objects": {"optim": 1},
    }
    assert "scheduler" in report["hints"][0]
    assert "'forgetful', '--json', '--fault']" in Path(report["logs"], "faulted", "node0.log").read_text()


@pytest.mark.slow
def test_a_script_that_does_not_repeat_itself_is_told_apart_from_one_that_forgets(job):
    report = drill(job, *ONE_RANK, KILL, SUBJECT, 12, "unseeded")
    assert report["verdict"] == "not-repeatable"
    assert (report["difference"]["entry"], report["difference"]["step"]) == ("model/module.0.weight", 1)
    assert "torch.manual_seed" in report["hints"][0]


@pytest.mark.slow
def test_a_script_that_fails_by_itself_has_its_error_shown_as_text(job):
    node = start(job, *ONE_RANK, SUBJECT, 12, "broken")
    assert node.exit_code() == 1
    assert "The script fails even without faults." in node.log
    assert "  | ValueError: no good \\x1b[31m[bold]" in node.log and "\x1b" not in node.log
    assert Path(node.log.split("logs: ")[-1].strip(), "clean", "node0.log").exists()


@pytest.mark.slow
def test_a_script_with_no_state_is_told_so_and_gpus_that_are_too_few_are_hidden(job):
    report = drill(job, *ONE_NODE, SUBJECT, 12, "stateless", CUDA_VISIBLE_DEVICES="0,1")
    assert report["verdict"] == "no-state"
    assert "3 ranks need a GPU each and this machine has 2" in report["notes"][0]
    assert "GPUs: ''" in Path(report["logs"], "clean", "node0.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.campaign)])
def test_no_process_outlives_the_drill_not_even_a_frozen_one(job, number):
    node = start(job, *ONE_RANK, "--fault=freeze-node", "--lease-ttl=600", SUBJECT, 12)
    node.says("freeze-node, on node0")
    eventually(lambda: sum(each.status() == psutil.STATUS_STOPPED for each in job.processes()) >= 2, "a frozen node")
    node.agent.send_signal(number)
    assert node.exit_code() == (1 if number == signal.SIGINT else -number)
    eventually(lambda: not job.processes(), "the drill's processes to end", timeout=20)
    assert number == signal.SIGKILL or node.lines("stopped by SIGINT; the logs are in")


@pytest.mark.campaign
def test_every_kind_of_fault_is_survived(job):
    kinds = ["freeze-worker", "freeze-node", "drain", "kill-node", "kill-worker"]
    report = drill(job, *(f"--fault={kind}" for kind in kinds), "--snapshot-every=4", SUBJECT, 60, "abrupt")
    assert (report["verdict"], report["logs"]) == ("identical", None)
    assert [(kind, step, lost) for kind, step, _, lost in recoveries(report)] == list(
        zip(kinds, (10, 20, 30, 40, 50), (2, 4, 0, 4, 2), strict=True)
    )
    assert report["recoveries"][1]["seconds"] > 3  # most of the lease


@pytest.mark.campaign
def test_a_script_that_resumes_from_its_own_files_is_told_to_reset_them(job):
    report = drill(job, *ONE_RANK, KILL, SUBJECT, 12, "filing")
    assert report["verdict"] == "not-repeatable"
    assert report["hints"][0].startswith("The clean run wrote progress. ")
    (job.folder / "progress").unlink()
    assert drill(job, *ONE_RANK, KILL, "--reset=rm progress", SUBJECT, 12, "filing")["verdict"] == "identical"


@pytest.mark.campaign
def test_weights_that_are_changed_after_the_last_commit_are_compared_too(job):
    difference = drill(job, *ONE_RANK, KILL, SUBJECT, 12, "nostalgic")["difference"]
    assert (difference["entry"], difference["step"]) == ("model/module.0.weight", None)


@pytest.mark.campaign
def test_a_script_that_cannot_resume_has_its_error_shown(job):
    report = drill(job, *ONE_RANK, KILL, SUBJECT, 12, "fragile")
    assert (report["verdict"], report["failure"]["output"][-1]) == ("failed", "RuntimeError: cannot resume")


@pytest.mark.campaign
def test_a_script_that_never_ends_runs_into_the_time_limit(job):
    report = drill(job, *ONE_RANK, "--timeout=20", SUBJECT, 0, "endless")
    assert report["verdict"] == "broken" and "--stop-after" in report["hints"][-1]


@pytest.mark.campaign
def test_a_pass_in_which_nothing_was_restored_says_so(job):
    report = drill(job, *ONE_RANK, "--snapshot-every=1000", KILL, SUBJECT, 12, "forgetful")
    assert (report["verdict"], recoveries(report)) == ("identical", [("kill-worker", 10, 0, 10)])
    assert "State was not put to the test" in report["notes"][-1]


@pytest.mark.campaign
def test_a_flag_that_phalanx_run_refuses_is_a_usage_error(job):
    node = start(job, *ONE_NODE, "--tp=2", SUBJECT, 12)
    assert node.exit_code() == 2 and node.lines("is not a whole multiple of --tp 2")


@pytest.mark.campaign
@pytest.mark.parametrize("command", [("--tp=2", SCRIPTS / "sharded.py"), (SCRIPTS / "trainer.py",)], ids=["fsdp", "hf"])
def test_sharded_state_and_a_trainer_are_found_identical(job, command):
    report = drill(job, "--nnodes=1", "--nproc-per-node=4", "--snapshot-every=2", "--fault=kill-worker", *command, 8)
    assert (report["verdict"], recoveries(report)) == ("identical", [("kill-worker", 4, 2, 2)])


EPOCHS = Path(__file__).with_name("epochs.py")


def aims(report):
    return {each["aim"]: (each["step"], each["resumed_from"]) for each in report["recoveries"] if each["aim"]}


@pytest.mark.slow
@pytest.mark.parametrize("habits", [(), pytest.param(("micro",), marks=pytest.mark.campaign)])
def test_faults_are_aimed_at_a_passs_end_and_into_an_accumulation_and_equal_files_pass(job, tmp_path, habits):
    output = tmp_path / "elsewhere"
    report = drill(job, "--nnodes=1", "--nproc-per-node=3", "--snapshot-every=1000", EPOCHS, f"at:{output}", *habits)
    assert report["verdict"] == "identical"
    assert aims(report).keys() == {"last-batch", "after-pass", "accumulation"}
    assert aims(report)["last-batch"] == (13, 12) and aims(report)["after-pass"][0] in (7, 19)
    assert [Path(path).name for path in report["files_compared"]] == ["ema.pt", "ema.safetensors", "results.json"]
    assert report["files_not_compared"] == [str(output / "train.log")]


@pytest.mark.slow
def test_what_state_was_told_to_lose_is_found_in_the_files(job, tmp_path):
    report = drill(job, *ONE_RANK, KILL, EPOCHS, f"at:{tmp_path / 'elsewhere'}", "forgetful")
    assert (report["verdict"], report["difference"]) == ("different", None)
    found = {Path(each["file"]).name: each for each in report["files"]}
    assert found.keys() == {"ema.pt", "ema.safetensors", "results.json"}
    assert found["ema.pt"]["entry"].startswith("ema/")
    assert [found["results.json"][key] for key in ("entry", "clean", "faulted")] == ["evaluations", "4", "3"]


@pytest.mark.campaign
def test_a_refusal_is_shown_as_it_was_given(job):
    report = drill(job, *ONE_RANK, EPOCHS, "output", "careless")
    assert (report["verdict"], report["failure"]["output"]) == ("refused", [])
    assert "ema" in report["failure"]["reason"] and "untracked" in report["failure"]["reason"]


DECORATED = Path(__file__).with_name("decorated.py")


@pytest.mark.slow
def test_a_decorated_script_is_exact_and_its_workers_stay_through_every_default_fault(job):
    report = drill(job, "--snapshot-every=2", DECORATED)
    assert (report["verdict"], report["leaks"], report["files_compared"]) == ("identical", [], ["net.pt"])
    assert aims(report).keys() == {"last-batch", "after-pass", "accumulation"}
    found = sorted((each["fault"], each["stayed"], each["replaced"]) for each in report["recoveries"])
    assert found == [("drain", 2, []), ("kill-node", 2, []), *[("kill-worker", 3, [])] * 3]


@pytest.mark.slow
@pytest.mark.parametrize("every", [2, pytest.param(1000, marks=pytest.mark.campaign)])
def test_a_leak_that_spoils_the_result_is_named(job, every):
    report = drill(job, *ONE_NODE, f"--snapshot-every={every}", KILL, DECORATED, "pads", "asks-first")
    assert report["verdict"] == "different" and "state leaks" in report["summary"]
    leak = report["leaks"][0]
    assert (leak["variable"], leak["place"], leak["ranks"]) == ("tokenizer", "object", [0, 1])
    assert [each["variable"] for each in report["leaks"][1:]] == ["rank"]


@pytest.mark.slow
def test_a_leak_that_changes_nothing_passes_and_a_worker_that_cannot_stay_is_explained(job):
    node = start(job, *ONE_NODE, KILL, DECORATED, "pads", "thread")
    assert node.exit_code(timeout=250) == 0
    row, leak, note = (
        [line for line in node.log.splitlines() if line.startswith(opening)]
        for opening in ("kill-worker ", "leak: ", "note: After the kill-worker at step 10, rank 1 ")
    )
    assert len(leak) == 1 and row[0].rstrip().endswith("1 of 3")
    assert "`tokenizer` was not as the first call found it, on rank 0. Another library's object" in leak[0]
    assert "since the function left the thread 'up\\x1bloader' running" in note[0]
