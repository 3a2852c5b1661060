"""`phalanx-run` as a container's process, with no API server to be had."""

import base64
import json
import os
import signal
import sys
import urllib.error
import urllib.request

import psutil
import pytest

from phalanx_launcher.config.pod_identity import identify
from phalanx_launcher.k8s.container import termination_message
from phalanx_launcher.k8s.pod_hooks import memlock_warning
from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually, free_port, tool


@pytest.fixture
def pod(tmp_path):
    (log := tmp_path / "termination-log").touch()
    return {
        "PHALANX_JOBSET_UID": "uid",
        "PHALANX_TERMINATION_LOG": str(log),
        "PHALANX_SERVICE_ACCOUNT_DIR": str(tmp_path),
        "PHALANX_POD_IP": "127.0.0.1",
        "KUBERNETES_SERVICE_HOST": None,
    }


def last_words(tmp_path):
    return (tmp_path / "termination-log").read_text()


def test_a_usage_error_reaches_the_termination_log(job, pod, tmp_path):
    assert job.launch("pod", [tool("phalanx-run"), "absent.py"], fork=True, **pod).exit_code() == 2
    assert last_words(tmp_path) == "error: cannot run absent.py: no such file\n"


@pytest.mark.slow
def test_what_is_wrong_with_one_pod_alone_does_not_fail_the_job(job, pod, tmp_path):
    job.points.hold("start")
    job.configure("count.py", 1, no_warm_start=True)
    job.start("a", **pod)
    job.points.wait("start")
    assert job.start("b", "--lease-ttl=9", **pod).exit_code() == 75
    assert "--lease-ttl is 9 here, but 5 in the job" in last_words(tmp_path)
    assert (
        job.start("c", "--virtual-local-rank", "--nproc-per-node=2", CUDA_VISIBLE_DEVICES="0", **pod).exit_code() == 75
    )
    assert "too few GPUs" in last_words(tmp_path)


def test_sigterm_during_the_imports_is_no_failure_of_the_job(job, pod, tmp_path):
    node = job.launch("pod", [tool("phalanx-run"), SCRIPTS / "count.py", 1], **pod)
    eventually(node.agent.children, "the zygote")
    node.agent.terminate()
    assert (node.exit_code(), last_words(tmp_path)) == (75, "stopped by SIGTERM\n")


@pytest.mark.slow
def test_as_process_1_it_reaps_orphans_and_heeds_sigterm(job, pod, tmp_path):
    # `sleep` is left to process 1, as is what a command under `kubectl exec` leaves behind.
    box = [tool("unshare"), "--map-root-user", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]
    command = [*box, '(sleep 600 &); exec "$@"', "-", tool("phalanx-run"), SCRIPTS / "count.py", 3]
    hold = job.points.hold("step", step=2)
    node = job.launch("pod", command, **pod)
    hold.reached()
    (first,) = node.agent.children()
    (orphan,) = (child for child in first.children() if child.name() == "sleep")
    orphan.kill()
    eventually(lambda: not psutil.pid_exists(orphan.pid), "the orphan to be reaped", timeout=10)
    first.send_signal(signal.SIGTERM)
    assert node.exit_code() == 75
    assert "stopped by SIGTERM" in last_words(tmp_path)


@pytest.mark.parametrize(("scheme", "readiness"), [("etcd://", 503), ("", 200)])
def test_before_it_joins_a_pod_is_alive_and_is_ready_if_names_depend_on_that(job, pod, scheme, readiness):
    port = free_port()
    flags = f"--rdzv-endpoint={scheme}127.0.0.1:{free_port()}", "--rdzv-conf=is_host=false", "--no-warm-start"
    command = [tool("phalanx-run"), *flags, SCRIPTS / "count.py", 1]
    node = job.launch("pod", command, fork=True, PHALANX_PROBE_PORT=str(port), **pod)
    node.says("waiting up to")

    def status(path):
        try:
            return (
                urllib.request.build_opener(urllib.request.ProxyHandler({}))
                .open(f"http://127.0.0.1:{port}{path}", timeout=10)
                .status
            )
        except urllib.error.HTTPError as error:
            return error.code

    assert (status("/livez"), status("/readyz")) == (200, readiness)
    node.agent.terminate()
    assert node.exit_code() == 75


@pytest.mark.parametrize(
    "trace", ["  File é\n" * 2000 + "Error: it\n", "🙂" * 4000 + "Error: it"], ids=["lines", "line"]
)
def test_the_termination_log_keeps_the_cause_and_the_tracebacks_end(trace):
    message = termination_message("the job failed: " + "é" * 3000, trace)
    assert 4000 < len(message) <= 4096
    assert message.decode().startswith("the job failed: é") and message.endswith(b"Error: it\n")


def token_of(folder, name):
    claims = {"kubernetes.io": {"namespace": "n", "pod": {"name": name, "uid": "u"}}}
    (folder / "token").write_bytes(b"e30." + base64.urlsafe_b64encode(json.dumps(claims).encode()).rstrip(b"=") + b".")
    return {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "PHALANX_SERVICE_ACCOUNT_DIR": str(folder)}


@pytest.mark.parametrize(
    ("name", "variables", "taken"),
    [
        ("gpt-node-0-3-x7k2p", {"JOB_COMPLETION_INDEX": "3"}, True),
        ("gpt-node-0-3-x7k2p", {"JOB_COMPLETION_INDEX": "3", "PHALANX_KUBERNETES": "0"}, False),
        ("gpt-node-0-3-x7k2p", {}, False),
        ("my-indexed-job-3-x7k2p", {"JOB_COMPLETION_INDEX": "3"}, False),
        ("my-cron-29000000-3-x7k2p", {"JOB_COMPLETION_INDEX": "3"}, False),
    ],
)
def test_only_a_jobsets_pod_is_taken_for_one(tmp_path, monkeypatch, name, variables, taken):
    monkeypatch.setattr(os, "environ", token_of(tmp_path, name) | variables)
    assert bool(identify()) == taken


@pytest.mark.slow
def test_another_pod_is_left_alone_and_lightkube_is_not_imported(job, pod, tmp_path):
    env = pod | token_of(tmp_path, "job-3-x7k2p") | {"JOB_COMPLETION_INDEX": "3", "PHALANX_JOBSET_UID": None}
    code = "import sys; from phalanx_launcher.commands import *; print(phalanx_run(), 'lightkube' in sys.modules)"
    node = job.launch("other", [sys.executable, "-c", code, "--no-python", "false"], **env)
    node.exit_code()
    assert node.log.endswith("1 False\n") and not last_words(tmp_path)


@pytest.mark.parametrize(
    ("limit", "devices", "capabilities", "warns"),
    [(8 << 20, True, 0, True), (-1, True, 0, False), (8 << 20, False, 0, False), (8 << 20, True, 0x4000, False)],
)
def test_a_pod_with_rdma_is_told_if_it_cannot_lock_memory(monkeypatch, tmp_path, limit, devices, capabilities, warns):
    monkeypatch.setattr("resource.getrlimit", lambda _: (limit, limit))
    for folder in ["proc/self", *["dev/infiniband"] * devices]:
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/self/status").write_text(f"CapPrm:\tffff\nCapEff:\t{capabilities:016x}\n")
    assert ("may lock only 8192 KiB" in memlock_warning(tmp_path)) == warns
