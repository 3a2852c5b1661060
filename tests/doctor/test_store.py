"""The secret and the store, on real etcd and beside real jobs."""

import asyncio
import base64
import http.server
import os
import threading

import pytest

from phalanx_launcher.cli.doctor.store import check_secret
from tests.harness.etcd import Etcd
from tests.harness.machine import free_port
from tests.store.conftest import embedded

campaign = pytest.mark.campaign
SECRET = "a secret that is long enough"


@pytest.mark.parametrize(
    ("variable", "file", "on_etcd", "status", "words"),
    [
        ("", None, False, "ok", "none yet"),
        ("", SECRET, False, "ok", "from ~/.phalanx/secret"),
        (SECRET, None, True, "ok", "from PHALANX_SECRET"),
        ("", "", False, "warning", "must hold one line"),
        ("", SECRET, True, "warning", "whoever can read etcd"),
        ("1234", SECRET, False, "warning", "guessed"),
    ],
)
def test_the_secret(tmp_path, monkeypatch, variable, file, on_etcd, status, words):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PHALANX_SECRET", variable)
    if file is not None:
        (tmp_path / ".phalanx").mkdir()
        (tmp_path / ".phalanx/secret").write_text(file)
    (finding,) = check_secret(on_etcd)
    assert finding.status == status and words in finding.detail
    assert (tmp_path / ".phalanx").exists() == (file is not None)


def test_a_home_that_is_not_there_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "nowhere"))
    (finding,) = check_secret(False)
    assert finding.status == "warning" and "no spare" in finding.detail


def test_etcd_is_written_to_and_keeps_no_key_or_lease_and_a_dead_member_is_a_warning(doctor, tmp_path):
    with Etcd(tmp_path, 1) as etcd:
        dead = f"127.0.0.1:{free_port()}"
        assert doctor("store", PET_RDZV_ENDPOINT=f"{etcd.endpoint},{dead}").says("store", "warning", "1 of its 2", dead)
        everything = etcd.call("kv/range", **dict.fromkeys(("key", "range_end"), base64.b64encode(b"\0").decode()))
        assert int(everything["header"]["revision"]) > 1 and "kvs" not in everything
        assert "leases" not in etcd.call("lease/leases")
        etcd.set_full(True)
        assert doctor("store", f"--rdzv-endpoint={etcd.endpoint}").says("store", "failed", "database space exceeded")


@campaign
def test_etcds_users(doctor, tmp_path):
    with Etcd(tmp_path, 1) as etcd:
        etcd.add_user("writer", "hidden-1", "/phalanx/")
        etcd.add_user("reader", "hidden-2", "/phalanx/", "READ")
        etcd.require_users()
        for user, password, *expected in (
            ("writer", "hidden-1", "ok", "reads, writes, leases and watches"),
            ("writer", "hidden-3", "failed", "refuses the password"),
            ("reader", "hidden-2", "failed", "needs readwrite"),
        ):
            flags = f"--rdzv-endpoint={etcd.endpoint}", f"--rdzv-conf=user={user}"
            result = doctor("store", *flags, PHALANX_ETCD_PASSWORD=password)
            assert result.says("store", *expected) and "hidden" not in result.printed
        assert "leases" not in etcd.call("lease/leases")


@campaign
def test_an_etcd_that_is_not_there(doctor):
    assert doctor("store", f"--rdzv-endpoint=etcd://127.0.0.1:{free_port()}").says("store", "failed", "refused")


@campaign
def test_a_free_port_can_be_served_here_and_says_nothing_of_another_host(doctor):
    endpoint = f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    assert doctor("store", endpoint).says("store", "ok", "can serve")
    assert doctor("store", endpoint, "--rdzv-conf=is_host=0").says("store", "skipped", "no store listens")
    assert doctor("store", endpoint, "--rdzv-conf=is_host=maybe").says("store", "failed", "true or false")
    assert not list(doctor.home.iterdir())


@campaign
def test_a_port_that_another_program_has(doctor):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        result = doctor("store", f"--rdzv-endpoint=127.0.0.1:{server.server_port}")
        server.shutdown()
    assert result.says("store", "failed", "is not a store")


async def test_an_embedded_store_refuses_another_secret(doctor):
    async with embedded(SECRET) as address:
        result = await asyncio.to_thread(doctor, "store", f"--rdzv-endpoint={address}", PHALANX_SECRET="hidden")
    assert result.says("store", "failed", "is not this store's") and "hidden" not in result.printed


@campaign
def test_a_running_job_goes_on_undisturbed_and_tells_whether_this_node_has_its_secret(
    doctor, job_on_either_store, tmp_path
):
    job, cold = job_on_either_store, tmp_path / "cold"
    job.env["PHALANX_SECRET"] = SECRET
    job.configure("count.py", 6, cold_dir=cold, snapshot_every=1)
    hold = job.points.hold("step", step=4)
    node = job.start("a")
    hold.reached()
    flags = f"--rdzv-endpoint={job.endpoint}", f"--rdzv-id={job.id}", f"--cold-dir={cold}"
    result = doctor("store,cold", *flags, PHALANX_SECRET=SECRET)
    assert result.says("store", "ok") and result.says("cold", "ok")
    assert doctor("store", *flags).says("store", "failed", "PHALANX_SECRET")
    hold.release()
    assert node.exit_code() == 0
    assert len(job.points.seen("start")) == 1 and "refused" not in node.log
    assert not [name for name in os.listdir(cold) if name.startswith("doctor")]
    assert doctor("cold", *flags).says("cold", "ok", "holds 1 checkpoint;")


def test_a_timeout_that_the_launcher_would_refuse_fails(doctor):
    assert doctor("store", "--rdzv-conf=timeout=soon").says("store", "failed", "timeout must be a number")
