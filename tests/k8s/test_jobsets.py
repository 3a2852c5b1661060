"""Whole jobs, under the real Job controller and scheduler, with the RBAC that is shipped."""

import contextlib
import os
import subprocess

import pytest
import yaml

from tests.conftest import STEPS
from tests.harness.certificates import Authority
from tests.harness.etcd import Etcd
from tests.harness.job import SCRIPTS
from tests.harness.kubelet import Kubelet
from tests.harness.machine import TIMEOUT, eventually, free_port, tool

RACK = "cloud.google.com/gce-topology-block"
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}


@pytest.fixture
def job(make_job, etcd):
    return make_job(etcd.endpoint)


@pytest.fixture
def kubelet(cluster, job):
    with contextlib.closing(Kubelet(cluster, job)) as ours:
        yield ours


def submit(cluster, job, *arguments, nodes=3):
    for index in range(nodes):
        cluster.add_node(f"n{index}")
    jobset = cluster.submit(cluster.render(*arguments, etcd=job.endpoint))
    job.id = jobset["metadata"]["uid"]
    return jobset


def agent_of(view, container):
    return next((agent for name, agent in view.live.items() if container.uid[:8] in name), None)


def resumed(job, epoch, ranks):
    """The step from which an epoch began, and its pods."""
    points = job.points.wait("restored", ranks, epoch=epoch)
    (step,) = {point.step for point in points}
    return step, {point.node for point in points}


def test_a_rendered_jobset_trains_through_a_death_and_a_cordon_to_the_same_bits(cluster, job, kubelet, undisturbed):
    racks = {cluster.add_node(f"n{n}", {RACK: rack}, [GPU_TAINT], gpus=2): rack for n, rack in enumerate("abb")}
    death, cordon = job.points.hold("step", step=6, epoch=1), job.points.hold("step", step=12, epoch=2)
    flags = "--nodes=2", "--spares=1", "--gpus=2", "--", "--snapshot-every=5"
    submit(cluster, job, *flags, SCRIPTS / "train.py", STEPS, nodes=0)
    spare, victim, survivor = sorted(kubelet.started(3), key=lambda each: racks[each.node])

    death.reached(4)
    view = job.sealed(5)
    assert {agent.peer.path for agent in view.live.values()} == {("a",), ("b",)}
    assert not any(agent.peer.shared for agent in view.live.values()) and not view.concerns
    eventually(lambda: all(each.ready for each in kubelet.containers), "all pods to be ready, the spare too")
    assert spare.probe("liveness") == spare.probe("startup") == 200
    victim.process.kill()
    assert resumed(job, 2, 4) == (5, {spare.name, survivor.name})

    replacement = kubelet.started(4)[-1]
    assert replacement.index == victim.index
    cordon.reached(4)
    view = job.until(lambda view: agent_of(view, replacement), "the replacement to join")
    assert view.job.epoch == 2
    cluster.change_node(spare.node, unschedulable=True)
    job.until(lambda view: view.job.move, "the move")
    end = job.points.hold("finished")
    cordon.release()
    step, pods = resumed(job, 3, 4)
    assert step == max(point.step for point in job.points.seen("step", epoch=2))
    assert pods == {replacement.name, survivor.name}
    cluster.change_node(spare.node, unschedulable=False)
    job.until(lambda view: not view.concerns, "the cordon to be lifted")
    end.release()

    assert cluster.outcome()["type"] == "Complete"
    assert job.digests() == undisturbed
    assert [each.exit_code() for each in (spare, survivor, replacement)] == [0, 0, 0]
    assert len(kubelet.containers) == 4
    assert "the job succeeded in RRP epoch 3, restart count 0" in spare.message
    assert not any(each.process.lines("cannot") for each in kubelet.containers)


def test_only_a_deleted_pod_is_replaced_with_no_step_lost_and_a_late_pod_takes_the_verdict(cluster, job, kubelet):
    kubelet.pulling = {2}  # so there is no spare
    hold = job.points.hold("step", step=4, epoch=1)
    submit(cluster, job, "--nodes=2", "--spares=1", "--", "--snapshot-every=100", SCRIPTS / "count.py", 10)
    leaver, stayer = kubelet.started(2)
    hold.reached(2)
    cluster.delete_pod(leaver.name)
    job.until(lambda view: view.job.move, "the move")
    hold.release()
    assert leaver.exit_code() == 75
    assert "leaving after SIGTERM" in leaver.message

    replacement = kubelet.started(3)[-1]
    step, pods = resumed(job, 2, 2)
    assert (step, pods) == (
        max(point.step for point in job.points.seen("step", epoch=1)),
        {stayer.name, replacement.name},
    )
    assert stayer.exit_code() == replacement.exit_code() == 0

    kubelet.pulling = set()
    late = kubelet.started(4)[-1]
    assert late.exit_code() == 0
    assert not job.points.seen("start", node=late.name)
    assert cluster.outcome()["type"] == "Complete"
    assert len(kubelet.containers) == 4


def test_a_bug_fails_the_job_with_its_traceback_and_only_a_restart_of_the_jobset_tries_again(cluster, job, kubelet):
    crash = job.points.hold("step", step=2, rank=0)
    crash.release("crash")
    jobset = submit(cluster, job, "--spares=1", "--", "--max-restarts=0", SCRIPTS / "count.py", 3)
    first = kubelet.started(2)
    outcome = cluster.outcome()
    assert (outcome["type"], outcome["reason"]) == ("Failed", "PodFailurePolicy")
    assert len(kubelet.containers) == 2 and len(job.points.seen("start")) == 1
    ends = [pod["status"]["containerStatuses"][0]["state"]["terminated"] for pod in cluster.pods()]
    message = next(end["message"] for end in ends if end["exitCode"] == 1)
    assert message.startswith("the job failed") and 'count.py", line' in message
    assert message.endswith("RuntimeError: the test ordered a crash\n")
    assert all(each.exit_code() for each in first)

    crash.order = "go"
    cluster.restart(jobset, attempt=1)
    assert cluster.outcome()["type"] == "Complete"
    assert job.points.seen("finished")


def test_a_spare_can_be_drained_by_name_and_deleted_and_no_probe_minds_an_outage(cluster, job, kubelet, etcd):
    hold = job.points.hold("step", step=2)
    submit(cluster, job, "--spares=1", "--", "--lease-ttl=2", SCRIPTS / "count.py", 3)
    pods = kubelet.started(2)
    member = kubelet.named(hold.reached().node)
    (spare,) = (each for each in pods if each is not member)
    job.until(lambda view: agent_of(view, spare), "the spare")

    def run_in_pod(*arguments):
        done = subprocess.run(
            [tool("phalanx"), *arguments], env=os.environ | member.env, capture_output=True, timeout=TIMEOUT
        )
        return done.stdout.decode() + done.stderr.decode()

    assert f"{spare.name}.{spare.uid[:8]}@{spare.node} is drained" in run_in_pod("drain", spare.node)
    assert "may be used again" in run_in_pod("drain", spare.name, "--undo")

    etcd.freeze(0)
    try:
        for each in pods:
            each.process.says("etcd does not answer")
            assert each.probe("liveness") == each.probe("readiness") == 200
    finally:
        etcd.thaw(0)
    spare.process.says("etcd answers again")
    kubelet.pulling = {spare.index}
    cluster.delete_pod(spare.name)
    assert (spare.exit_code(), spare.message) == (75, "stopped by SIGTERM\n")
    hold.release()
    assert member.exit_code() == 0


def test_kubeflows_variables_work_without_permissions_and_when_a_replacement_repeats_a_rank(cluster, job, kubelet):
    port = free_port()
    job.endpoint, job.id, job.began_at = f"127.0.0.1:{port}", "none", None
    *_, jobset = yaml.safe_load_all(cluster.render("--nodes=2", "--", SCRIPTS / "count.py", 8))
    pod = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    given = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 1, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port}
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    env = [{"name": name, "value": str(value)} for name, value in given.items()]
    env.append({"name": "PET_NODE_RANK", "valueFrom": index})
    kept = {field: pod["containers"][0][field] for field in ("name", "image", "command", "args", "securityContext")}
    pod |= {"serviceAccountName": "default", "containers": [kept | {"env": env}]}
    for name in "ab":
        cluster.add_node(name)
    hold = job.points.hold("step", step=3, epoch=1)
    cluster.submit(yaml.safe_dump(jobset))
    host, leaver = sorted(kubelet.started(2), key=lambda each: each.index)
    hold.reached(2)
    cluster.delete_pod(leaver.name)
    job.until(lambda view: view.job.move, "the move")
    hold.release()

    assert cluster.outcome()["type"] == "Complete"
    replacement = kubelet.containers[-1]
    assert {point.rank: point.node for point in job.points.seen("finished")} == {0: host.name, 1: replacement.name}
    assert resumed(job, 2, 2)[0] >= 3
    assert [len(each.process.lines("cannot")) for each in kubelet.containers] == [1, 1, 1]
    assert "forbidden" in host.process.says("cannot read this pod's Pod or Node")


@pytest.mark.campaign
@pytest.mark.parametrize("when", ["together", "apart", "in a step that does not end"])
def test_a_job_whose_pods_are_all_deleted_goes_on_from_the_cold_tier(cluster, job, kubelet, when):
    """That is what suspending a JobSet does."""
    stuck = when == "in a step that does not end"
    hold = job.points.hold("step", step=6, epoch=1)
    cold = "--volume=shared:/shared", "--cold-dir=/shared/cold"
    cluster.add_volume("shared")
    flags = "--snapshot-every=5", f"--shutdown-timeout={4 if stuck else 120}"
    submit(cluster, job, "--nodes=3", *cold, "--", *flags, SCRIPTS / "count.py", 8)
    first = kubelet.started(3)
    hold.reached(3)
    job.sealed(5)
    kubelet.pulling = {0, 1, 2}
    for each in first:
        cluster.delete_pod(each.name)
        if when == "apart":
            job.until(lambda view: view.job.move and view.job.move.step, "the last step")
            hold.release()
            each.exit_code()
    if when == "together":
        job.until(lambda view: view.job.stop and view.job.move.step, "the last step")
        hold.release()
    assert [each.exit_code() for each in first] == [75, 75, 75]
    assert when == "apart" or first[-1].message.startswith("the job was stopped by SIGTERM")
    kubelet.pulling = set()
    assert cluster.outcome()["type"] == "Complete"
    assert [point.step for point in job.points.seen("restored")] == [0] * 3 + [5 if stuck else 6] * 3


@pytest.mark.campaign
def test_a_pod_is_replaced_many_times_but_not_once_the_last_step_is_lost(cluster, job, kubelet):
    cluster.add_volume("shared")
    hold, cold = job.points.hold("step", step=2), ("--volume=shared:/shared", "--cold-dir=/shared/cold")
    jobset = submit(cluster, job, *cold, "--", "--cold-timeout=0", SCRIPTS / "count.py", 2)
    assert jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["backoffLimitPerIndex"] > 6 * 24 * 60  # two months
    hold.reached()
    (job.folder / "shared").rename(job.folder / "gone")
    (job.folder / "shared").touch()
    kubelet.pulling = {0}
    hold.release()
    assert kubelet.containers[0].exit_code() == 75
    (job.folder / "shared").unlink()
    kubelet.pulling = set()
    assert cluster.outcome()["reason"] == "PodFailurePolicy"
    assert [each.exit_code() for each in kubelet.containers] == [75, 1]
    assert "step 2 could not be saved" in kubelet.containers[1].message


@pytest.mark.campaign
def test_etcds_credentials_come_from_secrets(cluster, job, kubelet, tmp_path):
    authority = Authority(tmp_path / "ca")
    cert, key = authority.issue("client")
    secrets = {
        "tls": {"ca.crt": authority.cert.read_text(), "tls.crt": cert.read_text(), "tls.key": key.read_text()},
        "login": {"username": "phalanx", "password": "a $(password)"},
    }
    for name, data in secrets.items():
        cluster.kube.call("POST", f"{cluster.path}/secrets", {"metadata": {"name": name}, "stringData": data})
    with Etcd(tmp_path, 1, authority) as guarded:
        guarded.add_user("phalanx", "a $(password)", "/phalanx/")
        guarded.require_users()
        job.endpoint, job.began_at = guarded.endpoint, None
        flags = "--etcd-ca-secret=tls", "--etcd-cert-secret=tls", "--etcd-user-secret=login"
        submit(cluster, job, *flags, "--", SCRIPTS / "count.py", 2)
        assert cluster.outcome()["type"] == "Complete"


@pytest.mark.campaign
@pytest.mark.parametrize("deleted", [1, 2])
def test_a_deleted_pod_does_not_fail_a_script_without_a_state(cluster, job, kubelet, deleted):
    hold = job.points.hold("formed", epoch=1)
    submit(cluster, job, "--nodes=2", "--", "--shutdown-timeout=4", SCRIPTS / "plain.py", "litter")
    leavers = kubelet.started(2)[:deleted]
    hold.reached(2)
    for each in leavers:
        cluster.delete_pod(each.name)
    assert {each.exit_code() for each in leavers} == {75}
    assert cluster.outcome()["type"] == "Complete"
    assert len(job.points.seen("finished")) == 2 and len(kubelet.containers) == 2 + deleted
