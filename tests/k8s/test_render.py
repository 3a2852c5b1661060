"""`phalanx k8s render`, as far as no cluster is needed."""

import json
import shlex

import pytest
import yaml

from phalanx_launcher.k8s.render import command
from phalanx_launcher.k8s.render.manifests import rbac
from phalanx_train.errors import UsageError
from tests.harness.jobsets import render
from tests.harness.machine import ROOT

REQUIRED = "--name=train", "--image=train"


def rendered(*arguments):
    return {each["kind"]: each for each in yaml.safe_load_all(render(*REQUIRED, *arguments))}


def pod_of(objects):
    return objects["JobSet"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


def test_the_example_is_what_its_first_line_renders():
    line, _, text = (ROOT / "k8s/example/jobset.yaml").read_text().partition("\n")
    assert text == render(*shlex.split(line.removeprefix("# phalanx k8s render")))


def test_the_base_grants_what_render_does():
    base = yaml.safe_load_all((ROOT / "k8s/rbac/rbac.yaml").read_text())
    assert [each.get("rules") for each in base] == [each.get("rules") for each in rbac("any", "any")]


def test_json_holds_the_same_objects():
    objects = list(yaml.safe_load_all(render(*REQUIRED, "a.py")))
    assert json.loads(render(*REQUIRED, "--json", "a.py"))["items"] == objects


@pytest.mark.parametrize(("flags", "name"), [([], "train-phalanx-secret"), (["--job-secret=mine"], "mine")])
def test_the_pods_get_the_jobs_secret_and_the_manifest_does_not_hold_it(flags, name):
    objects = rendered(*flags, "a.py")
    variable = {"name": "PHALANX_SECRET", "valueFrom": {"secretKeyRef": {"name": name, "key": "token"}}}
    assert variable in pod_of(objects)["spec"]["containers"][0]["env"]
    assert objects.get("Secret", {}).keys() == (set() if flags else {"apiVersion", "kind", "metadata", "type"})


@pytest.mark.parametrize("given", [["--", "--shutdown-timeout=300"], ["--env=PET_SHUTDOWN_TIMEOUT=300", "--"]])
def test_the_grace_period_has_a_shutdown_timeout_for_the_step_and_another_for_a_handler(given):
    assert pod_of(rendered(*given, "a.py", "--shutdown-timeout=9"))["spec"]["terminationGracePeriodSeconds"] == 660


def test_the_grace_period_has_the_time_for_the_last_cold_write():
    pod = pod_of(rendered("--", "--shutdown-timeout=30", "--cold-timeout=599.5", "a.py"))
    assert pod["spec"]["terminationGracePeriodSeconds"] == 660


def test_a_gang_has_its_gate_and_a_claim_that_follows_the_pods_flags_and_not_this_shells(monkeypatch):
    monkeypatch.setenv("PET_PP", "3")
    objects = rendered("--gang", "--gang-policy=racks", "--nodes=2:4", "--spares=1", "--gpus=8", "--", "--tp=4", "a.py")
    claim = {"nodes": {"min": 2, "max": 4}, "spares": 1, "workersPerNode": 8, "tp": 4, "pp": 1, "policy": "racks"}
    assert objects["GangClaim"]["spec"] == claim
    assert pod_of(objects)["spec"]["schedulingGates"] == [{"name": "phalanx.dev/gang"}]
    assert pod_of(objects)["metadata"]["labels"]["phalanx.dev/claim"] == objects["GangClaim"]["metadata"]["name"]


@pytest.mark.parametrize("scheduler", ["volcano", "coscheduling", "kubernetes"])
def test_a_pod_groups_minimum_is_the_fewest_nodes_that_can_train_and_the_pods_name_it(scheduler):
    flags = "--nodes=3:4", "--spares=2", "--gpus=8", "--cpu=500m", "--memory=1Ki"
    objects = rendered(f"--scheduler={scheduler}", *flags, "a.py")
    group, pod = objects["PodGroup"], pod_of(objects)
    if scheduler == "kubernetes":
        assert group["spec"] == {"schedulingPolicy": {"gang": {"minCount": 3}}} and "schedulerName" not in pod["spec"]
        named = pod["spec"]["schedulingGroup"]["podGroupName"]
    else:
        amounts = {name: float(each) for name, each in group["spec"]["minResources"].items()}
        assert group["spec"]["minMember"] == 3 and amounts == {"cpu": 1.5, "memory": 3072, "nvidia.com/gpu": 24}
        assert pod["spec"]["schedulerName"] == {"volcano": "volcano"}.get(scheduler, "scheduler-plugins-scheduler")
        marks = pod["metadata"]["labels"] | pod["metadata"].get("annotations", {})
        named = marks["scheduling.k8s.io/group-name" if scheduler == "volcano" else "scheduling.x-k8s.io/pod-group"]
    assert named == group["metadata"]["name"]


def test_kueue_finds_its_queue_on_the_jobset_and_its_topology_on_the_pods_which_may_share_a_node():
    objects = rendered("--queue=team", "--require-topology=block", "--gpus=1", "--cold-dir=s3://cold", "a.py")
    assert objects["JobSet"]["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "team"}
    assert pod_of(objects)["metadata"]["annotations"]["kueue.x-k8s.io/podset-required-topology"] == "block"
    assert list(pod_of(objects)["spec"]["affinity"]["podAntiAffinity"]) == [
        "preferredDuringSchedulingIgnoredDuringExecution"
    ]


def test_a_pod_gets_its_classes_and_its_container_its_claims():
    spec = pod_of(rendered("--priority-class=high", "--runtime-class=nvidia", "--resource-claim=gpus", "a.py"))["spec"]
    assert (spec["priorityClassName"], spec["runtimeClassName"]) == ("high", "nvidia")
    (claim,), (container,) = spec["resourceClaims"], spec["containers"]
    assert claim["resourceClaimTemplateName"] == "gpus"
    assert container["resources"]["claims"] == [{"name": claim["name"]}]


@pytest.mark.parametrize(("flag", "warns"), [("--gpus=8", True), ("--cpu=1", False), ("--memory=1Gi", False)])
def test_pods_that_would_be_evicted_first_get_a_warning(monkeypatch, flag, warns):
    monkeypatch.setattr(command.log, "warning", (said := []).append)
    rendered(flag, "a.py")
    assert ["BestEffort" in line for line in said] == [True] * warns


def test_kubeflows_runtime_has_all_that_a_rendered_job_has():
    runtime = yaml.safe_load((ROOT / "k8s/kubeflow/runtime.yaml").read_text())["spec"]["template"]
    flags = "--queue=q", "--gpus=1", "--cold-dir=s3://cold", "--service-account=phalanx-pod"
    jobset = rendered(*flags, "--job-secret=phalanx-secret", "a.py")["JobSet"]
    from_trainjob = {"completions", "parallelism", "image", "args", "resources", "PET_NNODES", "PET_NPROC_PER_NODE"}
    ignored = from_trainjob | {"replicas", "PET_COLD_DIR", "labelSelector"}

    def lacks(theirs, ours):
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return [path for key in ours.keys() - ignored for path in lacks(theirs.get(key), ours[key])]
        if isinstance(ours, list) and isinstance(theirs, list):
            wanted = [each for each in ours if not isinstance(each, dict) or each.get("name") not in ignored]
            return [each for each in wanted if all(lacks(other, each) for other in theirs)]
        return [] if theirs == ours else [ours]

    assert lacks(runtime["spec"], jobset["spec"]) == []


def test_a_name_may_be_as_long_as_the_last_pods_allows():
    rendered("--name", "x" * 48, "--nodes=10", "a.py")
    with pytest.raises(UsageError, match="may have 47 characters, not 48"):
        rendered("--name", "x" * 48, "--nodes=10", "--spares=1", "a.py")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--", "name the script"),
        ("--name=7b a.py", "a letter first"),
        ("--name=My_Job a.py", "lower-case"),
        ("--nodes=4:2 a.py", "MIN <= MAX"),
        ("--nodes=0 a.py", "1 <= MIN"),
        ("--memory=64GB a.py", "not a quantity"),
        ("--env=A a.py", "NAME=VALUE"),
        ("--env=PHALANX_ETCD_PASSWORD=x a.py", "secret in the manifest"),
        ("--env=PHALANX_SECRET=x a.py", "secret in the manifest; give --job-secret"),
        ("--env=PHALANX_POD_UID=x a.py", "cannot set PHALANX_POD_UID"),
        ("--env=PET_RDZV_ID=x a.py", "takes no --rdzv-id"),
        ("-- --nnodes=3 a.py", "give --nodes"),
        ("-- --rdzv-conf=password=x a.py", "secret in the manifest"),
        ("-- --replicas=many a.py", "phalanx-run would refuse"),
        ("--gpus=4 -- --tp=3 a.py", "not a whole multiple"),
        ("-- --nproc-per-node=gpu a.py", "give a number"),
        ("--etcd=host:29400 a.py", "must begin with etcd://"),
        ("--etcd=etcd://me:x@host a.py", "no password"),
        ("--etcd-ca-secret=ca a.py", "are for TLS"),
        ("--volume=data:/data --cold-dir=/data/../cold a.py", "on no --volume"),
        ("--volume=a:/data --volume=b:/data/ a.py", "something else is mounted"),
        ("--gang --topology-levels=rack a.py", "in a --gang-policy"),
        ("--gang-policy=racks a.py", "needs --gang"),
        ("--queue=q --gpus=1 a.py", "--queue needs --cold-dir"),
        ("--queue=q --cold-dir=s3://b a.py", "on one Node"),
        ("--queue=q --cold-dir=s3://b --cpu=0 --resource-claim=gpus -- --nproc-per-node=8 a.py", "on one Node"),
        ("--queue=q --gang a.py", "--gang cannot go with --queue"),
        ("--queue=q --scheduler=volcano a.py", "--queue cannot go with --scheduler"),
        ("--gang --scheduler=kubernetes a.py", "--gang cannot go with --scheduler"),
        ("--require-topology=rack a.py", "needs --queue"),
        ("--queue=q --require-topology=a --prefer-topology=b a.py", "takes only one"),
        ("--scheduler=coscheduling --volcano-queue=q a.py", "needs --scheduler volcano"),
        ("--gang --label=phalanx.dev/claim=other a.py", "--label cannot set phalanx.dev/claim"),
        ("--annotation=jobset.sigs.k8s.io/jobset-uid=x a.py", "--annotation cannot set"),
        ("--annotation=a=\udcff a.py", "not UTF-8"),
        pytest.param(f"--annotation=a={'x' * (1 << 18)} a.py", "may have 250 KiB", id="a long annotation"),
        ("-- --spares-in-nnodes=1 a.py", "give --spares"),
        ("a.py \udcff", "not UTF-8"),
    ],
    ids=ascii,
)
def test_what_would_fail_in_the_cluster_is_refused(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        rendered(*arguments.split())
