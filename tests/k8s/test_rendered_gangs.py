"""`phalanx k8s render --gang` with the controller, which has only a pod's credentials."""

import contextlib
import datetime
import os
import subprocess
import types

import pytest

from tests.conftest import STEPS
from tests.harness.job import SCRIPTS
from tests.harness.kubelet import Kubelet
from tests.harness.machine import TIMEOUT, eventually, tool
from tests.k8s.gang.ground import install
from tests.k8s.test_jobsets import agent_of, resumed, submit

RACK = "example.com/rack"
OURS = "/apis/phalanx.dev/v1alpha1"


@pytest.fixture
def job(make_job, etcd):
    job = make_job(etcd.endpoint)
    job.began_at = None
    return job


@pytest.fixture
def kubelet(cluster, job):
    with contextlib.closing(Kubelet(cluster, job)) as ours:
        yield ours


@pytest.fixture
def controller(cluster, etcd, tmp_path):
    (account := tmp_path / "account").mkdir()
    (account / "token").write_text(install(cluster.kube))
    (account / "namespace").write_text("phalanx-system")
    (account / "ca.crt").write_bytes(cluster.kube.ca.read_bytes())
    env = {
        key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy") and key != "KUBECONFIG"
    }
    env |= {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(cluster.kube.port),
        "PHALANX_SERVICE_ACCOUNT_DIR": str(account),
        "PET_RDZV_ENDPOINT": etcd.endpoint,
    }
    process = subprocess.Popen([tool("phalanx"), "k8s", "controller", "--progress-every=0.2"], env=env)
    yield process
    process.kill()
    process.wait(TIMEOUT)
    cluster.kube.call("DELETE", f"{OURS}/namespaces/{cluster.namespace}/gangclaims")


def status(cluster, name="train"):
    return cluster.kube.call("GET", f"{OURS}/namespaces/{cluster.namespace}/gangclaims/{name}").get("status", {})


def set_ready(cluster, node, ready):
    conditions = [{"type": "Ready", "status": ready}]
    cluster.kube.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": {"conditions": conditions}})


@pytest.mark.campaign
def test_a_rendered_gang_is_placed_and_repaired_and_ends_with_the_same_bits(
    cluster, job, kubelet, controller, undisturbed
):
    racks = {cluster.add_node(f"n{n}", {RACK: rack}, gpus=2): rack for n, rack in enumerate("aabbbb")}
    policy = {"apiVersion": "phalanx.dev/v1alpha1", "kind": "TopologyPolicy", "metadata": {"name": cluster.namespace}}
    cluster.kube.apply(policy | {"spec": {"levels": [RACK]}})
    death, later = job.points.hold("step", step=6, epoch=1), job.points.hold("step", step=12, epoch=2)
    flags = "--nodes=2", "--spares=1", "--gpus=2", "--gang", f"--gang-policy={cluster.namespace}"
    submit(cluster, job, *flags, "--", "--snapshot-every=5", SCRIPTS / "train.py", STEPS, nodes=0)
    pods = kubelet.started(3)
    assert {racks[each.node] for each in pods} == {"b"}

    death.reached(4)
    victim = kubelet.named(job.points.seen("step", step=6)[0].node)
    job.sealed(5)
    view = job.until(lambda view: len(view.live) == 3, "the spare")
    assert {agent.peer.path for agent in view.live.values()} == {("b",)}
    eventually(lambda: status(cluster).get("job", {}).get("sealedStep") == 5, "the seal in the claim")
    assert status(cluster)["phase"] == "Placed"
    set_ready(cluster, victim.node, "False")
    victim.process.kill()
    assert resumed(job, 2, 4) == (5, {each.name for each in pods} - {victim.name})

    replacement = kubelet.started(4)[-1]
    assert racks[replacement.node] == "b" and replacement.node != victim.node
    job.until(lambda view: agent_of(view, replacement), "the replacement to join")
    later.release()
    assert cluster.outcome()["type"] == "Complete"
    assert job.digests() == undisturbed
    assert [each.exit_code() for each in kubelet.containers if each is not victim] == [0, 0, 0]
    eventually(lambda: status(cluster)["phase"] == "Ended", "the claim's end")
    eventually(lambda: status(cluster)["job"]["phase"] == "Succeeded", "the verdict in the claim")


@pytest.mark.campaign
def test_a_gangs_jobset_completes_though_a_replacement_comes_after_the_end(
    cluster, job, kubelet, controller, monkeypatch
):
    death = job.points.hold("step", step=3)
    submit(cluster, job, "--nodes=1", "--spares=1", "--gang", "--", SCRIPTS / "count.py", 3, nodes=2)
    pods = kubelet.started(2)
    member = kubelet.named(death.reached().node)
    (spare,) = (each for each in pods if each is not member)
    # Its end is not backdated, so the Job controller waits its ten seconds, as on a live cluster.
    clock = types.SimpleNamespace(**vars(datetime) | {"timedelta": lambda hours: datetime.timedelta()})
    monkeypatch.setattr("tests.harness.kubelet.datetime", clock)
    spare.process.kill()
    death.release()
    assert member.exit_code() == 0
    eventually(lambda: len(cluster.pods()) == 3, "the replacement")
    eventually(lambda: len(kubelet.containers) == 3, "the replacement to be let in")
    assert cluster.outcome()["type"] == "Complete"


@pytest.mark.campaign
def test_a_gang_that_was_repaired_wide_tightens_when_a_near_node_returns(
    cluster, job, kubelet, controller, undisturbed
):
    racks = {cluster.add_node(f"n{n}", {RACK: rack}, gpus=2): rack for n, rack in enumerate("aabc")}
    policy = {"apiVersion": "phalanx.dev/v1alpha1", "kind": "TopologyPolicy", "metadata": {"name": cluster.namespace}}
    cluster.kube.apply(policy | {"spec": {"levels": [RACK]}})
    death, wide = job.points.hold("step", step=4, epoch=1), job.points.hold("step", step=10, epoch=2)
    flags = "--nodes=2", "--spares=1", "--gpus=2", "--gang", f"--gang-policy={cluster.namespace}"
    submit(cluster, job, *flags, "--", "--snapshot-every=1", SCRIPTS / "train.py", STEPS, nodes=0)
    stayer, victim, far = sorted(kubelet.started(3), key=lambda each: racks[each.node])
    death.reached(4)
    job.until(lambda view: len(view.live) == 3, "the spare")
    set_ready(cluster, victim.node, "False")
    victim.process.kill()
    wide.reached(4)
    idle = kubelet.started(4)[-1]
    job.until(lambda view: agent_of(view, idle), "the replacement to join")
    assert [racks[each.node] for each in (far, idle)] == ["b", "c"]

    set_ready(cluster, victim.node, "True")
    near = kubelet.started(5)[-1]
    assert (near.node, idle.exit_code()) == (victim.node, 75)
    job.until(lambda view: view.job.move and view.job.move.step, "the move")
    wide.release()
    step, pods = resumed(job, 3, 4)
    assert (step, pods) == (max(point.step for point in job.points.seen("step", epoch=2)), {stayer.name, near.name})
    assert cluster.outcome()["type"] == "Complete"
    assert job.digests() == undisturbed and len(kubelet.containers) == 5
