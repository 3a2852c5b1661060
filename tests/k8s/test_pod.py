"""What `phalanx-run` makes of the pod that it starts in. No job runs here."""

import asyncio
import contextlib
import socket
import time

import pytest
import yaml
from lightkube import AsyncClient

from phalanx_launcher.config import pod_discovery
from phalanx_launcher.config.options import parse_options
from phalanx_launcher.config.pod_identity import identify
from phalanx_launcher.k8s.pod_hooks import NodeWatch
from phalanx_train.errors import InfrastructureError, UsageError
from phalanx_train.net.address import Address
from phalanx_train.util.aio import Notifier
from tests.harness.jobsets import OWNER, job_of
from tests.harness.kubelet import Sandbox
from tests.harness.machine import TIMEOUT, free_port
from tests.harness.relay import Relay

LABELS = {
    "topology.k8s.aws/network-node-layer-1": "spine",
    "topology.k8s.aws/network-node-layer-2": "leaf",
    "nvidia.com/gpu.clique": "clique",
    "example.com/hall": "east",
    "example.com/row": "7",
}
ETCD = "--rdzv-endpoint=etcd://127.0.0.1:1"


@pytest.fixture
def enter(cluster, tmp_path, monkeypatch):
    """Take on the environment of a bound pod. A bare one has no variables, as in a JobSet written by hand."""

    def enter(*flags, bare=False, account=None):
        cluster.add_node("a", LABELS)
        *others, jobset = yaml.safe_load_all(cluster.render("--cpu=1", *flags, "train.py"))
        spec = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
        if bare:
            del spec["containers"][0]["env"]
        if account:
            spec["serviceAccountName"] = account
        jobset = cluster.submit(yaml.safe_dump_all([*others, jobset]))
        sandbox = Sandbox(cluster, cluster.bound()[0], tmp_path)
        for name, value in sandbox.env.items():
            monkeypatch.setenv(name, value)
        return sandbox, jobset

    return enter


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.handle(record))
    caplog.set_level("INFO", "phalanx_launcher")
    return lambda level: [r.getMessage() for r in caplog.records if r.levelname == level and "phalanx" in r.name]


def settings(*flags):
    return parse_options([*flags, __file__]).settings


def test_a_bare_pod_finds_its_job_its_name_and_its_place_and_flags_win(cluster, enter, said, monkeypatch):
    sandbox, jobset = enter(bare=True)
    devices = [{"name": f"gpu-{n}", "attributes": {"type": {"string": "gpu"}}} for n in range(4)]
    pool = {"name": "pool", "generation": 1, "resourceSliceCount": 1}
    for node, count in (sandbox.node, 4), ("another", 2):
        spec = {"driver": "gpu.nvidia.com", "nodeName": node, "pool": pool, "devices": devices[:count]}
        metadata = {"generateName": "gpus-", "labels": {OWNER: cluster.namespace}}
        cluster.kube.call("POST", "/apis/resource.k8s.io/v1/resourceslices", {"metadata": metadata, "spec": spec})
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("NO_PROXY", "")

    found = settings(ETCD)
    assert (found.job_id, found.shared, found.spec.replenished) == (jobset["metadata"]["uid"], False, True)
    assert found.node == f"{sandbox.name}.{sandbox.uid[:8]}@{sandbox.node}"
    assert (found.path, found.nvlink) == (("spine", "leaf"), "clique")
    assert f"on node {sandbox.node}, in spine/leaf, NVLink domain clique, GPUs 4" in said("INFO")
    assert not said("WARNING")
    assert settings().job_id == found.job_id

    annotations = {"phalanx.dev/levels": "example.com/hall,example.com/row"}
    cluster.kube.call("PATCH", f"{cluster.path}/pods/{sandbox.name}", {"metadata": {"annotations": annotations}})
    assert settings().path == ("east", "7")
    monkeypatch.setenv("PHALANX_TOPOLOGY_LEVELS", "example.com/row")
    assert settings().path == ("7",)

    given = settings(ETCD, "--rdzv-id=mine", "--node-id=me", "--topology-path=x/y")
    assert (given.job_id, given.node, given.path) == ("mine", "me", ("x", "y"))
    assert given.spec.replenished and given.spec.launch == found.job_id

    cluster.delete_job()
    lookalike = job_of(jobset)
    del lookalike["spec"]["template"]["metadata"]
    cluster.kube.call("POST", f"/apis/batch/v1/namespaces/{cluster.namespace}/jobs", lookalike)
    for name, value in Sandbox(cluster, cluster.bound()[0], sandbox.termination_log.parent).env.items():
        monkeypatch.setenv(name, value)
    assert identify() and parse_options([__file__]).pod is None


@pytest.mark.parametrize("trouble", ["forbidden", "down", "silent"])
def test_a_pod_that_learns_nothing_warns_once_and_runs_flat(enter, said, monkeypatch, trouble):
    _, jobset = enter(account="default" if trouble == "forbidden" else None)
    monkeypatch.setattr(pod_discovery, "_TIMEOUT", 0.5 if trouble == "silent" else TIMEOUT)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        if trouble != "forbidden":
            port = silent.getsockname()[1] if trouble == "silent" else free_port()
            monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(port))
        began = time.monotonic()
        found = settings()
        assert time.monotonic() - began < 5
        assert (found.job_id, found.path, len(said("WARNING"))) == (jobset["metadata"]["uid"], (), 1)

        # Exit code 2 fails the Job, so it is only for what a replacement would meet too.
        error = UsageError if trouble == "forbidden" else InfrastructureError
        with pytest.raises(error, match="NVLink domain"):
            settings("--nnodes=2", "--tp=2")
        monkeypatch.delenv("PHALANX_JOBSET_UID")
        with pytest.raises(error, match=r"--rdzv-id|JobSet's uid"):
            settings()


class Watching:
    def __init__(self):
        self.told, self._notifier = [], Notifier()

    def tell(self, objection):
        self.told.append(objection)
        self._notifier.notify()

    async def hears(self, objection):
        """The first that is told from now on."""
        before = len(self.told)
        assert await self._notifier.until(lambda: len(self.told) > before, TIMEOUT)
        assert self.told[before] == objection

    async def comes_to(self, objection):
        assert await self._notifier.until(lambda: self.told[-1:] == [objection], TIMEOUT), self.told


@contextlib.asynccontextmanager
async def watching():
    witness = Watching()
    task = asyncio.create_task(NodeWatch(identify(), witness.tell, warned=False).run())
    try:
        await witness.hears("")
        yield witness
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def test_only_a_cordon_or_an_untolerated_taint_of_its_own_node_is_a_drain(cluster, enter):
    sandbox, _ = enter("--tolerate=spot")
    other = cluster.add_node("b")
    changes = [
        ({"taints": [{"key": "spot", "value": "yes", "effect": "NoExecute"}]}, ""),
        ({"taints": [{"key": "busy", "effect": "PreferNoSchedule"}]}, ""),
        ({"taints": [{"key": "repair", "effect": "NoSchedule"}]}, "the Node has the taint repair:NoSchedule"),
        ({"taints": [{"key": "node.kubernetes.io/not-ready", "effect": "NoExecute"}]}, ""),
        ({"taints": [{"key": "repair", "effect": "NoExecute"}]}, "the Node has the taint repair:NoExecute"),
        ({"taints": [], "unschedulable": True}, "the Node is unschedulable"),
        ({"unschedulable": False}, ""),
    ]
    async with watching() as witness:
        cluster.change_node(other, unschedulable=True)
        for spec, objection in changes:
            cluster.change_node(sandbox.node, **spec)
            await witness.hears(objection)


async def test_a_cordon_is_heard_across_a_cut_and_an_expired_watch(cluster, enter, monkeypatch):
    sandbox, _ = enter()
    watch, starts = AsyncClient.watch, []

    def brief(*arguments, **options):
        starts.append(time.monotonic())
        return watch(*arguments, **options, server_timeout=1)

    monkeypatch.setattr(AsyncClient, "watch", brief)
    async with Relay(Address("127.0.0.1", cluster.kube.port)) as relay:
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(relay.address.port))
        async with watching() as witness:
            relay.cut()
            cluster.change_node(sandbox.node, unschedulable=True)
            relay.mend()
            await witness.comes_to("the Node is unschedulable")

            before = len(starts)
            cluster.add_node("b")
            cluster.kube.compact()
            await witness.hears("the Node is unschedulable")  # from a new watch, since the old could not be resumed
            assert len(starts) > before
            cluster.change_node(sandbox.node, unschedulable=False)
            await witness.comes_to("")


@pytest.mark.campaign
async def test_a_cordon_is_heard_after_the_api_server_restarts(cluster, enter):
    sandbox, _ = enter()
    async with watching() as witness:
        cluster.kube.kill("kube-apiserver")
        await asyncio.to_thread(cluster.kube.start_api_server)
        cluster.change_node(sandbox.node, unschedulable=True)
        await witness.comes_to("the Node is unschedulable")
