"""Jobs under Kueue and Kubeflow Trainer, whose parts the tests play, and under a drain."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import yaml

from tests.conftest import STEPS
from tests.harness.job import SCRIPTS
from tests.harness.jobsets import OWNER, install_crd
from tests.harness.kube import RefusedError
from tests.harness.kubelet import Kubelet
from tests.harness.machine import ROOT, eventually
from tests.harness.platforms import Kueue, jobset_of, template_of
from tests.k8s.test_jobsets import agent_of, resumed
from tests.k8s.test_manifests import built

KUBEFLOW = "/apis/trainer.kubeflow.org/v1alpha1"


@pytest.fixture
def job(make_job, etcd):
    return make_job(etcd.endpoint)


@pytest.fixture
def kubelet(cluster, job):
    with contextlib.closing(Kubelet(cluster, job)) as ours:
        yield ours


def hold_until(job, hold, condition):
    job.until(lambda view: view.job.move and view.job.move.step and condition(view.job), "the last step")
    hold.release()


@pytest.mark.campaign
def test_under_kueue_a_cordon_and_a_preemption_repeat_no_step(cluster, job, kubelet, undisturbed):
    *nodes, fresh = (cluster.add_node(f"n{index}", gpus=2) for index in range(4))
    cluster.add_volume("shared")
    kueue, cold = Kueue(cluster, nodes), ("--volume=shared:/shared", "--cold-dir=/shared/cold")
    flags = "--queue=team", "--nodes=2", "--spares=1", "--gpus=2", "--max-replacements=1", *cold
    cordon, preemption = job.points.hold("step", step=4), job.points.hold("step", step=9)
    text = cluster.render(*flags, "--", "--snapshot-every=100", SCRIPTS / "train.py", STEPS, etcd=job.endpoint)
    job.id = cluster.submit(text, kueue.admit)["metadata"]["uid"]
    kueue.ungate(3)
    first = kubelet.started(3)
    leaver = kubelet.named(cordon.reached(4).node)
    job.until(lambda view: len(view.live) == 3, "the spare")
    cluster.change_node(leaver.node, unschedulable=True)
    hold_until(job, cordon, lambda _: True)
    assert leaver.exit_code() == 75 and "so that Kueue can replace the Node" in leaver.message

    (stranded,) = kueue.ungate(1)
    kueue.nodes[leaver.index] = fresh
    kueue.fail_stranded(stranded)  # which would be one failure too many, if it counted
    kueue.ungate(1)
    replacement = kubelet.started(4)[-1]
    job.until(lambda view: agent_of(view, replacement), "the replacement to join")
    assert replacement.node == fresh and sum(each.process.running for each in first) == 2

    preemption.reached(4)
    cluster.suspend(True)
    hold_until(job, preemption, lambda record: record.stop)
    assert {each.exit_code() for each in kubelet.containers} == {75}
    eventually(lambda: not any(pod["status"]["phase"] == "Running" for pod in cluster.pods()), "the pods' end")
    cluster.suspend(False)
    kueue.ungate(3)
    assert cluster.outcome()["type"] == "Complete"
    steps = [point.step for point in job.points.seen("step", rank=0)]
    assert steps == sorted(set(steps)) and job.digests() == undisturbed


@pytest.mark.parametrize("way", ["args", pytest.param("sdk", marks=pytest.mark.campaign)])
def test_a_trainjob_that_names_the_runtime_has_a_spare_that_takes_over(cluster, job, kubelet, way):
    kube, space = cluster.kube, cluster.namespace
    for name in ("clustertrainingruntime", "trainjob"):
        install_crd(kube, f"kubeflow/{name}-crd.yaml")
    for each in (*built(kube, ROOT / "k8s/rbac"), *built(kube, ROOT / "k8s/secret")):
        for holder in (each["metadata"], *each.get("subjects", [])):
            holder |= {"namespace": space} if "namespace" in holder else {}
        kube.apply(each)
    script = f'read -r -d "" TEXT << END\nany\nEND\nprintf "%s" "$TEXT" > unused.py\ntorchrun "{SCRIPTS}/count.py" 8'
    trainer = {"args": [str(SCRIPTS / "count.py"), "8"]} if way == "args" else {"command": ["bash", "-c", script]}
    trainer |= {"numNodes": 3, "env": [{"name": "PET_RDZV_ENDPOINT", "value": job.endpoint}]}
    trainjob = yaml.safe_load((ROOT / "k8s/example/trainjob.yaml").read_text())
    trainjob["metadata"] |= {"namespace": space}
    trainjob["spec"]["trainer"] = trainer
    objects = [*built(kube, ROOT / "k8s/kubeflow"), trainjob]
    kube.kubectl("apply", "--server-side", "--validate=strict", "-f-", input=yaml.safe_dump_all(objects))
    runtime = kube.call("GET", f"{KUBEFLOW}/clustertrainingruntimes/{trainjob['spec']['runtimeRef']['name']}")
    jobset = jobset_of(trainjob, runtime)
    template_of(jobset)["spec"]["nodeSelector"] = {OWNER: space}
    for name in "abc":
        cluster.add_node(name)
    job.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    hold = job.points.hold("step", step=3, epoch=1)
    kubelet.pulling = {0}  # any two pods can begin, whatever ranks Kubeflow has given them
    job.id = cluster.submit(yaml.safe_dump(jobset))["metadata"]["uid"]

    stayer, leaver = kubelet.started(2)
    hold.reached(2)
    kubelet.pulling = set()
    spare = kubelet.started(3)[-1]
    job.until(lambda view: agent_of(view, spare), "the spare")
    kubelet.pulling = {leaver.index}
    cluster.delete_pod(leaver.name)
    hold_until(job, hold, lambda _: True)
    last = resumed(job, 2, 2)
    assert last == (max(point.step for point in job.points.seen("step", epoch=1)), {stayer.name, spare.name})
    assert [each.exit_code() for each in (stayer, leaver, spare)] == [0, 75, 0]
    kubelet.pulling = set()
    assert cluster.outcome()["type"] == "Complete"
    assert not any(each.process.lines("cannot") for each in kubelet.containers)


def test_drains_get_one_of_a_jobs_pods_at_a_time(cluster):
    for name in "abc":
        cluster.add_node(name)
    cluster.submit(cluster.render("--nodes=2", "--spares=1", "a.py"))
    names = [pod["metadata"]["name"] for pod in cluster.bound(3)]
    for name in names:
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        cluster.kube.call("PATCH", f"{cluster.path}/pods/{name}/status", {"status": status})

    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        cluster.kube.call("POST", f"{cluster.path}/pods/{name}/eviction", eviction)

    budget = f"/apis/policy/v1/namespaces/{cluster.namespace}/poddisruptionbudgets/train-phalanx"
    eventually(lambda: cluster.kube.call("GET", budget)["status"]["disruptionsAllowed"], "the budget to allow one")
    evict(names[0])
    with pytest.raises(RefusedError, match="disruption budget"):
        evict(names[1])
