"""Every manifest, before the real API server."""

import contextlib
import json
import re
import shutil
import subprocess

import pytest
import yaml

from phalanx_launcher.k8s.render.command import ETCD
from tests.harness.history import revision_of
from tests.harness.jobsets import CRDS, install_crd, job_of
from tests.harness.kube import RefusedError
from tests.harness.kubelet import Sandbox, expand
from tests.harness.machine import ROOT, TIMEOUT, eventually, free_port, tool

EVERYTHING = [
    *("--nodes=2:4", "--spares=2", "--gpus=8", "--cpu=500m", "--memory=64Gi", "--resource=example.com/nic=4"),
    *("--etcd=etcds://127.0.0.1:1", "--etcd-ca-secret=tls", "--etcd-cert-secret=tls", "--etcd-user-secret=login"),
    *("--volume=data:/data", "--volume=data:/cold", "--cold-dir=/cold/run", "--env=A=b", "--env-secret=keys"),
    *("--pull-secret=pull", "--tolerate=example.com/spot", "--topology-levels=example.com/pod,rack", "--user=7"),
    *("--label=team=a", "--annotation=k8s.v1.cni.cncf.io/networks=rdma", "--resource-claim=gpus.v1"),
    *("--priority-class=high", "--runtime-class=nvidia", "--scheduler-name=mine"),
    *("--share-nodes", "--name=" + "x" * 48, "--", "--metrics-port=9000", "--tp=8", "train.py"),
]


def validate(cluster, objects):
    """Strictly, and with what their controllers would make of them. The namespace is at the restricted level."""
    objects = [each for each in objects if each["kind"] != "Namespace"]
    for each in objects:
        if "namespace" in each["metadata"]:
            each["metadata"]["namespace"] = cluster.namespace
        if each["kind"] == "JobSet":
            objects.append(job_of(each | {"metadata": each["metadata"] | {"uid": "1"}}))
    # A template that breaks the level earns only a warning.
    strictly = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    text = "".join(map(json.dumps, objects))
    cluster.kube.kubectl("apply", "--server-side", "--force-conflicts", *strictly, "-f-", input=text)


def built(kube, folder):
    return list(yaml.safe_load_all(kube.kubectl("kustomize", str(folder))))


def test_the_bases_and_the_example_are_valid_and_restricted(cluster):
    objects = built(cluster.kube, ROOT / "k8s")
    kinds = {each["kind"] for each in objects}
    assert {"StatefulSet", "NetworkPolicy", "ClusterRoleBinding"} <= kinds
    assert not {"Deployment", "CustomResourceDefinition"} & kinds  # the gang controller is optional
    others = [each for base in ("crds", "controller", "example") for each in built(cluster.kube, ROOT / "k8s" / base)]
    validate(cluster, objects + others)


def test_every_flag_renders_valid_and_restricted_objects(cluster):
    cluster.kube.apply(*built(cluster.kube, ROOT / "k8s/crds"))
    eventually(lambda: cluster.kube.kubectl("get", "gangclaims", "--output=json", check=False), "the CRDs")
    gang = "--gang", "--gang-policy=racks", "--nodes=2", "--service-account=mine", "train.py"
    validate(cluster, [each for flags in (EVERYTHING, gang) for each in yaml.safe_load_all(cluster.render(*flags))])


def test_each_queue_and_scheduler_and_kubeflows_objects_are_valid(cluster):
    for file in CRDS:
        install_crd(cluster.kube, file)
    choices = [
        ("--queue=team", "--queue-priority=high", "--require-topology=example.com/block"),
        ("--queue=1e3", "--prefer-topology=rack"),
        ("--scheduler=volcano", "--volcano-queue=team"),
        ("--scheduler=coscheduling",),
    ]
    for flags in choices:
        validate(cluster, yaml.safe_load_all(cluster.render(*flags, *EVERYTHING)))
    others = [each for base in ("kubeflow", "secret") for each in built(cluster.kube, ROOT / "k8s" / base)]
    validate(cluster, [*others, yaml.safe_load((ROOT / "k8s/example/trainjob.yaml").read_text())])
    # This API server is too old for Kubernetes' own PodGroup, or for a pod that names one. JobSet's CRD is not.
    *_, jobset = yaml.safe_load_all(cluster.render("--scheduler=kubernetes", *EVERYTHING))
    strictly = "--server-side", "--dry-run=server", "--validate=strict"
    cluster.kube.kubectl("apply", *strictly, "-f-", input=yaml.dump(jobset))


def test_the_rbac_base_follows_a_kustomizations_namespace(kube, tmp_path):
    (tmp_path / "rbac").mkdir()
    for file in (ROOT / "k8s/rbac").iterdir():
        (tmp_path / "rbac" / file.name).write_bytes(file.read_bytes())
    (tmp_path / "kustomization.yaml").write_text("{namespace: vision, namePrefix: vision-, resources: [rbac]}")
    subjects = [subject for each in built(kube, tmp_path) for subject in each.get("subjects", [])]
    assert subjects == 2 * [{"kind": "ServiceAccount", "name": "vision-phalanx-pod", "namespace": "vision"}]


def test_a_users_text_reaches_the_script_as_it_was_and_the_pod_can_read_no_more_than_it_needs(cluster, tmp_path):
    texts = [
        "$(PET_NNODES)",
        "$$",
        "a$",
        "y",
        "No",
        "1e3",
        "0o7",
        "1_0",
        "~",
        "",
        "a: b\n- c",
        "é🙂\t",
        "--",
        "--nodes",
    ]
    node = cluster.add_node("a")
    flags = [f"--{flag}=V{n}={text}" for n, text in enumerate(texts) for flag in ("env", "annotation")]
    cluster.submit(cluster.render(*flags, "--", "a.py", *texts))
    sandbox = Sandbox(cluster, cluster.bound()[0], tmp_path)
    assert sandbox.command[2:] == [sandbox.env[f"V{n}"] for n in range(len(texts))] == texts
    assert [sandbox.pod["metadata"]["annotations"][f"V{n}"] for n in range(len(texts))] == texts

    pod = f"{cluster.path}/pods/{sandbox.name}"
    assert cluster.kube.call("GET", pod, token=sandbox.token)
    reads = f"{cluster.path}/secrets", f"{cluster.path}/pods", "/api/v1/nodes", "/api/v1/namespaces/default/pods/a"
    for method, path in [*(("GET", path) for path in reads), ("DELETE", pod), ("PATCH", f"/api/v1/nodes/{node}")]:
        with pytest.raises(RefusedError, match="403"):
            cluster.kube.call(method, path, {}, token=sandbox.token)


def test_the_stateful_sets_commands_make_the_etcd_that_render_names(kube, tmp_path):
    (stateful,) = (each for each in built(kube, ROOT / "k8s/etcd") if each["kind"] == "StatefulSet")
    (container,) = stateful["spec"]["template"]["spec"]["containers"]
    names = [f"{stateful['metadata']['name']}-{index}" for index in range(stateful["spec"]["replicas"])]
    domain = f"{stateful['spec']['serviceName']}.{stateful['metadata']['namespace']}.svc"
    local = {f"{name}.{domain}:{port}": f"127.0.0.1:{free_port()}" for name in names for port in (2379, 2380)}

    def on_loopback(text):
        for address, ours in local.items():
            text = text.replace(address, ours)
        assert ".svc" not in text and "0.0.0.0" not in text
        return text

    with contextlib.ExitStack() as stack:
        for name in names:
            env = {"POD": name, "NAMESPACE": stateful["metadata"]["namespace"]}
            env |= {each["name"]: expand(each["value"], env) for each in container["env"] if "value" in each}
            line = expand(json.dumps(container["args"]), env).replace("0.0.0.0", f"{name}.{domain}")
            arguments = json.loads(on_loopback(line).replace("/var/lib/etcd", str(tmp_path / name)))
            process = subprocess.Popen([tool(*container["command"]), *arguments], stderr=subprocess.DEVNULL)
            stack.callback(process.wait, TIMEOUT)
            stack.callback(process.kill)
        for member in on_loopback(ETCD).removeprefix("etcd://").split(","):
            eventually(lambda: revision_of(f"etcd://{member}"), "a quorum")  # noqa: B023


def test_the_manuals_overlay_for_a_second_namespace_has_the_names_that_kubeflows_runtime_uses(kube, tmp_path):
    overlay = re.search(r"# team-b/kustomization.yaml\n(.*?)```", (ROOT / "docs/schedulers.md").read_text(), re.DOTALL)
    shutil.copytree(ROOT / "k8s", tmp_path / "k8s")
    (tmp_path / "team-b").mkdir()
    (tmp_path / "team-b/kustomization.yaml").write_text(overlay[1])
    objects = {(each["kind"], each["metadata"]["name"]): each for each in built(kube, tmp_path / "team-b")}
    for name in ("ServiceAccount", "phalanx-pod"), ("ServiceAccount", "phalanx-secret"), ("Secret", "phalanx-secret"):
        assert objects[name]["metadata"]["namespace"] == "team-b"
    (subject,) = objects["ClusterRoleBinding", "phalanx-pod-team-b"]["subjects"]
    assert (subject["name"], subject["namespace"]) == ("phalanx-pod", "team-b")
