"""The same command line gives the same workers, output, log tree and exit code as under the installed torchrun."""

import json
import re
import signal
import sys

import pytest

from phalanx_train.compat import torchrun
from tests.drop_in.twins import assert_same, twins
from tests.harness.machine import ROOT, eventually
from tests.harness.releases import skip_unless_torchrun_has

TWO = "--nproc-per-node 2"
PACKAGE = {"pkg/__init__.py": "", "pkg/main.py": (ROOT / "tests/scripts/witness.py").read_text()}
CASES = {
    "arguments": (
        [["--nproc-per-node=2", "witness.py", "--", "${local_rank}", "--", "a b", "", "--lr=1", "\udcff"]],
        {},
    ),
    "underscores, abbreviations, tee and filters": (
        [
            "--nproc_per_node=3 --stand --rol trainer --log_dir logs -t 3 --local_ranks_filter 0,2 "
            "--duplicate_stdout_filters loss,exits --duplicate_stderr_filters loss witness.py"
        ],
        {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[${role_name}/${rank}]"},
    ),
    "PET variables": (
        ["--max-restarts 2 witness.py"],
        {"PET_NPROC_PER_NODE": "2", "PET_REDIRECTS": "0:1,1:2", "PET_MAX_RESTARTS": "9", "PET_STANDALONE": "1"},
    ),
    "a module, and virtual local ranks": (
        [f"{TWO} --virtual-local-rank --log-dir /dev/null -m pkg.main x"],
        {"CUDA_VISIBLE_DEVICES": "5,3"},
    ),
    "no python": ([f"{TWO} --no-python --signals-to-handle SIGTERM,SIGUSR1 {sys.executable} witness.py"], {}),
    "static, with two roles": (
        [
            f"--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port PORT {flags} witness.py"
            for rank, flags in enumerate(["--role reader", f"--role trainer {TWO}"])
        ],
        {},
    ),
    "c10d": ([f"{TWO} --rdzv-backend c10d --rdzv-endpoint localhost:PORT --rdzv-id run7 -r 3 witness.py"], {}),
}


@pytest.mark.slow(but=["arguments", "c10d"])
@pytest.mark.parametrize(("lines", "env"), CASES.values(), ids=CASES)
def test_a_command_line_does_what_it_does_under_torchrun(make_job, lines, env):
    skip_unless_torchrun_has(*re.findall(r"--(?:duplicate_|virtual|signals)[\w-]+", str(lines)))
    ours, outcome = assert_same(make_job, *lines, files=PACKAGE, **env)
    assert set(outcome.exit_codes) == {0} and len(outcome.workers) >= 2
    assert ("cold" in ours.log) == ("--no-python" in lines[0])


@pytest.mark.campaign
def test_one_worker_keeps_its_threads_and_several_get_one_each(make_job):
    for workers, threads in ((1, None), (2, "1")):
        _, outcome = assert_same(make_job, f"--nproc-per-node {workers} witness.py", OMP_NUM_THREADS=None)
        assert {seen["env"].get("OMP_NUM_THREADS") for seen in outcome.workers.values()} == {threads}


@pytest.mark.campaign
def test_run_path_runs_the_script_through_runpy_and_records_its_failure(make_job):
    outcomes = []
    for twin in twins(make_job, {"fails.py": "import witness, runpy; print('@', __name__, __spec__); 1 / 0"}):
        twin.start("--run-path --log-dir logs fails.py --run-path", PYTHONPATH=".")
        outcome = twin.outcome()
        (seen,) = outcome.workers.values()
        error = json.loads(outcome.files["logs/UUID_X/attempt_0/0/error.json"])["message"]["message"]
        said = [line for line in outcome.said[0] if line.startswith("@")]
        outcomes.append((outcome.exit_codes, said, seen["argv"], seen["env"], error))
    assert outcomes[0] == outcomes[1] and outcomes[0][0] == [1]


@pytest.mark.slow
def test_a_recorded_failure_is_restarted_and_reported_alike(make_job):
    script = (
        "from torch.distributed.elastic.multiprocessing.errors import record\n"
        "import os\n"
        "@record\n"
        "def main():\n"
        "    raise ValueError('attempt ' + os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
        "main()\n"
    )
    theirs, ours = twins(make_job, {"fails.py": script})
    for twin in (theirs, ours):
        twin.start("--max-restarts 1 --log-dir logs -r 3 fails.py", TORCHELASTIC_ERROR_FILE="root.json")
    outcome = ours.outcome()
    assert outcome == theirs.outcome()
    assert json.loads(outcome.files["root.json"])["message"]["message"] == "ValueError: attempt 1"
    assert "rank 0 exited with code 1 (ValueError: attempt 1)" in ours.log and 'fails.py", line 5, in main' in ours.log


@pytest.mark.slow
def test_a_signal_reaches_the_workers_and_the_launcher_exits_1(make_job):
    script = (
        "import os, signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])\n"
        "print('@ waits')\n"
        "print('@ got', signal.sigwait([signal.SIGHUP]))\n"
    )
    outcomes = []
    for twin in twins(make_job, {"waits.py": script}):
        twin.start("waits.py", PET_SHUTDOWN_TIMEOUT="20")
        eventually(lambda: "@ waits" in twin.log, "the worker")  # noqa: B023
        twin.job.nodes[0].agent.send_signal(signal.SIGHUP)
        outcomes.append(twin.outcome())
    assert outcomes[0] == outcomes[1] and outcomes[0].said == [["@ got 1", "@ waits"]]


@pytest.mark.slow
def test_python_dash_m_is_phalanx_run_and_binds_workers_to_the_cpus_that_torch_picks(job):
    skip_unless_torchrun_has("--numa-binding")
    # No GPU is at hand, so torch is told of one for each worker, with one CPU near it.
    (job.folder / "as_if_on_gpus.py").write_text(
        "import os, runpy, torch.numa.binding\n"
        "cpus = sorted(os.sched_getaffinity(0))\n"
        "torch.cuda.device_count = lambda: 2\n"
        "torch.numa.binding._raise_if_binding_invalid = lambda **_: None\n"
        "torch.numa.binding._get_logical_cpus_to_bind_to = lambda numa_options, **gpu: {cpus[-sum(gpu.values())]}\n"
        "runpy.run_module('phalanx_launcher', run_name='__main__')\n"
    )
    flags = ["--nproc-per-node=2", "--numa-binding=node", ROOT / "tests/scripts/witness.py"]
    node = job.launch("a", [sys.executable, "as_if_on_gpus.py", *flags])
    cpus = sorted(node.agent.cpu_affinity())
    assert node.exit_code() == 0
    bound = [json.loads((job.folder / f"seen-{rank}-0.json").read_text())["cpus"] for rank in range(2)]
    assert bound == [cpus[:1], cpus[-1:]]


def test_the_manual_accounts_for_every_flag_of_the_installed_torchrun():
    """With those that the launcher offers on every torch."""
    table = (ROOT / "docs/torchrun.md").read_text().partition("## Flags")[2].partition("\n## ")[0]
    listed = {
        flag
        for row in table.splitlines()
        if row.startswith("| `")
        for flag in re.findall(r"--[a-z-]+", row.split("|")[1])
    }
    spellings = (action.option_strings for action in torchrun.parser()._actions if action.dest != "help")
    flags = {next(flag for flag in flags if flag[1] == "-") for flags in spellings if flags}
    assert listed == flags | {"--print-completion"}  # which only the newest releases have
