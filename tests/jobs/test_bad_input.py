"""Bad input gets one clear line within a bounded time, and costs a running job nothing."""

import contextlib
import http.server
import random
import socket
import threading

import pytest

from phalanx_train.ipc.link import SOCKET_VARIABLE, socket_address
from tests.conftest import STEPS
from tests.harness.machine import TIMEOUT, free_port


def only_error(node, exit_code):
    assert node.exit_code() == exit_code
    assert "Traceback" not in node.log
    (line,) = node.lines("error: ") + node.lines("the job failed")
    return line


@pytest.mark.parametrize(
    ("script", "flags", "complaint"),
    [("missing.py", {}, "missing.py: no such file"), ("count.py", {"nnodes": "two"}, "--nnodes must be N or MIN:MAX")],
)
def test_a_usage_error_is_all_that_is_said(job, script, flags, complaint):
    job.configure(script, **flags)
    node = job.start("a")
    assert complaint in only_error(node, 2)
    assert len(node.log.splitlines()) == 1


@pytest.mark.parametrize("scheme", ["", "etcd://"])
def test_an_endpoint_that_nobody_answers(make_job, scheme):
    job = make_job(f"{scheme}127.0.0.1:{free_port()}")
    job.configure("count.py", rdzv_conf="is_host=0,read_timeout=2")
    node = job.start("a")
    assert f"no store answered at {job.endpoint} within 2 s" in only_error(node, 75)
    assert node.lines("waiting up to 2 s for the store")


@pytest.mark.parametrize("talks", [True, False], ids=["a web server", "a mute program"])
def test_a_port_that_another_program_has(make_job, talks):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as squatter:
        job = make_job(f"127.0.0.1:{squatter.server_port}")
        job.configure("count.py", rdzv_conf="read_timeout=2")
        node = job.start("a")
        if talks:
            squatter.timeout = TIMEOUT
            threading.Thread(target=squatter.handle_request, daemon=True).start()
        assert f"{job.endpoint} is in use by a program that is not a Phalanx store" in only_error(node, 75)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("loader", "line 17: State cannot save loader, which is a DataLoader"),
        ("callback", "line 18: State cannot save callback/files/0, which is a _io.TextIOWrapper"),
        ("meta", "line 18: State cannot save the tensor meta (torch.strided, torch.float32, on meta"),
    ],
)
def test_an_object_that_state_cannot_save(job, name, complaint):
    job.configure("unsaveable.py", name, nproc_per_node=2, snapshot_every=100, no_warm_start=True)
    line = only_error(job.start("a"), 1)
    assert complaint in line and "in RRP epoch 1" in line


def test_a_checkpoint_that_does_not_match_the_model(job):
    hold = job.points.hold("step", epoch=1, step=3)
    job.points.hold("build", epoch=2).release("widen")
    job.configure("train.py", STEPS, nproc_per_node=2, snapshot_every=1)
    node = job.start("a")
    hold.reached(2)
    job.kill_worker(hold, sealed=2)
    assert (
        "the checkpoint does not match the script: model.module.0.weight is torch.float32 (48, 16) in the script, "
        "but torch.float32 (40, 16) in the checkpoint"
    ) in only_error(node, 1)


@pytest.mark.slow
def test_garbage_at_every_port_and_unfit_latecomers_cost_a_job_nothing(job):
    hold = job.points.hold("step", epoch=1, step=3)
    job.configure("count.py", 5, nnodes=2, snapshot_every=1, no_warm_start=True)
    a, b = job.gang("ab")
    worker = hold.reached(2)
    sealed = job.sealed(2).seals

    listening = [each.laddr for node in (a, b) for each in node.agent.net_connections() if each.status == "LISTEN"]
    assert {address.ip for address in listening} == {"127.0.0.1"} and len(listening) >= 4
    worker_server = next(process for process in job.processes() if process.pid == worker.pid).environ()[SOCKET_VARIABLE]
    doors = [(socket.AF_INET, socket.SOCK_STREAM, tuple(address)) for address in listening]
    doors.append((socket.AF_UNIX, socket.SOCK_SEQPACKET, socket_address(worker_server)))
    request = b"POST /v3/kv/txn HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    dice = random.Random(0)
    garbage = [b"\xff" * 64, b"\x04\0\0\0\xc1\xc1\xc1\xc1", request % 3 + b"[[[", request % 10**12, b"\0"]
    for family, kind, address in doors:
        for data in (*garbage, dice.randbytes(50_000)):
            with socket.socket(family, kind) as intruder, contextlib.suppress(ConnectionError):
                intruder.settimeout(TIMEOUT)
                intruder.connect(address)
                intruder.sendall(data)

    assert "--nnodes is 3:3 here, but 2:2 in the job" in only_error(job.start("c", "--nnodes=3"), 2)
    assert "already has a live agent named" in only_error(job.start("b"), 2)
    assert job.view().seals == sealed
    job.kill_worker(hold)
    assert (a.exit_code(), b.exit_code()) == (0, 0)
    assert [point.step for point in job.points.seen("restored", epoch=2)] == [2, 2]
    assert len(a.lines("the embedded store refused a request")) == len(a.lines("dropped a connection")) == 1
    assert "Exception raised from" not in a.log


def test_a_local_address_that_is_not_this_machines(job):
    job.configure("count.py", 1, nnodes=2, local_addr="192.0.2.1")  # which is only bound to, never dialled
    assert "--local-addr 192.0.2.1 is not an address of this machine" in only_error(job.start("a"), 2)


def test_the_stores_host_says_its_own_error_before_the_others_have_left(job):
    job.configure("count.py", 1, nnodes=2, no_warm_start=True)
    hold, port = job.points.hold("step", step=1, rank=1), free_port()
    host = job.start("a", f"--rdzv-conf=is_host=1,worker_ports={port}-{port + 1}", "--node-rank=1")
    other = job.start("b", "--rdzv-conf=is_host=0", "--node-rank=0")
    hold.reached()
    other.agent.suspend()
    with contextlib.ExitStack() as taken:  # which leaves no new port for a restart
        with contextlib.suppress(OSError):
            taken.enter_context(socket.create_server(("127.0.0.1", port + 1)))
        job.kill_worker(hold)
        assert "is in use" in host.says("error")
    assert other.running


def test_a_rank_that_never_commits_is_named(job):
    script = job.folder / "uneven.py"
    script.write_text(
        "import os, phalanx_train\nstate = phalanx_train.State()\nwhile os.environ['RANK'] == '0': state.commit()"
    )
    job.configure(script, nproc_per_node=2, snapshot_every=1, lease_ttl=2)
    job.start("a").says("step 1 still lacks rank 1's shard")
