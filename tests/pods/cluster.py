"""A cluster of one Node, with a real kubelet and containerd. It runs only within `sandbox`."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.harness.etcd import Etcd
from tests.harness.job import SCRIPTS
from tests.harness.jobsets import OWNER, Cluster, install_crd, render
from tests.harness.kube import Kube
from tests.harness.machine import ROOT, TIMEOUT, eventually
from tests.harness.points import Points
from tests.pods.sandbox import GATEWAY, MARK, SUBNET

IMAGES = ROOT / ".tools" / "images"
SOCKET = "/run/containerd/containerd.sock"

CONTAINERD = """
version = 2
root = "{folder}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "{folder}/cni"
"""

NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "pods",
    "ipam": {"type": "host-local", "subnet": SUBNET, "gateway": GATEWAY, "routes": [{"dst": "0.0.0.0/0"}]},
}

# With these it needs no CAP_SYS_RESOURCE, and refuses to start rather than change a setting of the kernel.
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "cgroupDriver": "cgroupfs",
    "protectKernelDefaults": True,
    "oomScoreAdj": 0,
    "maxOpenFiles": 20000,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "failSwapOn": False,
    "enableServer": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"nodefs.available": "0%"},
}


class KubeWithNode(Kube):
    """Its API server is at the address of its Service, so pods need no kube-proxy."""

    def __init__(self, folder):
        super().__init__(folder, port=443)

    def add_kubelet(self):
        (self.folder / "cni").mkdir()
        (self.folder / "cni" / "pods.conf").write_text(json.dumps(NETWORK))
        (self.folder / "containerd.toml").write_text(CONTAINERD.format(folder=self.folder))
        (self.folder / "kubelet.json").write_text(json.dumps(KUBELET | {"podLogsDir": str(self.folder / "pods")}))
        self.run("containerd", ["containerd", "--config=containerd.toml"])
        eventually(Path(SOCKET).exists, "containerd")
        for image in "pause", "phalanx":
            command = ["ctr", "--namespace=k8s.io", "images", "import", IMAGES / f"{image}.tar"]
            subprocess.run(command, check=True, timeout=10 * TIMEOUT, stdout=subprocess.DEVNULL)
        where = {"kubeconfig": self.admin, "node_ip": GATEWAY, "root_dir": self.folder / "kubelet"}
        self._start("kubelet", config="kubelet.json", **where)
        eventually(lambda: " Ready " in self.kubectl("get", "nodes"), "the Node")

    def _start(self, name, **flags):
        if name == "kube-apiserver":
            flags["bind_address"] = "0.0.0.0"
        elif name == "kube-controller-manager":
            flags["controllers"] += ",root-ca-cert-publisher,persistentvolume-binder"
            flags["root_ca_file"] = self.ca
        super()._start(name, **flags)


class RealCluster(Cluster):
    """Its pods have the tests' scripts and a cold tier in /shared, and report to `points`."""

    def __init__(self, kube, shared):
        super().__init__(kube)
        self.shared = shared
        shutil.copytree(SCRIPTS, shared)
        self.points = Points(address=str(shared / "points"))
        for each in shared, shared / "points":
            each.chmod(0o777)
        self.add_volume("shared", shared)
        patch = {"metadata": {"labels": {OWNER: self.namespace}}, "spec": {"taints": None}}  # in place of not-ready
        kube.call("PATCH", "/api/v1/nodes/node", patch)

    def close(self):
        self.delete_job()
        self.points.close()
        eventually(lambda: not subprocess.check_output(["ctr", "-n=k8s.io", "tasks", "list", "-q"]), "no container")

    def render(self, *arguments):
        return render(
            "--name=train",
            "--image=localhost/phalanx:test",
            f"--namespace={self.namespace}",
            f"--etcd=etcd://{GATEWAY}:2379",
            "--share-nodes",
            "--cpu=100m",
            "--volume=shared:/shared",
            "--cold-dir=/shared/cold",
            "--env=TEST_POINTS=/shared/points",
            "--env=OMP_NUM_THREADS=1",
            *arguments,
        )

    def logs(self):
        """Of the pods that the kubelet has not yet cleared away."""
        return "".join(f"---- {log} ----\n{log.read_text()}" for log in self.kube.folder.glob("pods/*/*/*.log"))


@contextlib.contextmanager
def control_plane():
    """With the Node, and with the jobs' etcd."""
    assert MARK in os.environ, "a kubelet would change this machine; `make test-pods` runs it in namespaces"
    (folder := Path(os.environ[MARK], "cluster")).mkdir()
    (folder / "jobs").mkdir()
    etcd = Etcd(folder / "jobs", 1, listen_client_urls="http://0.0.0.0:2379")
    etcd.ports = [2379]
    with etcd, KubeWithNode(folder) as kube:
        try:
            install_crd(kube)
            kube.add_kubelet()
            yield kube
        except Exception:
            for log in filter(Path.exists, [folder / "containerd.log", folder / "kubelet.log"]):
                print(f"---- {log.name} ----\n{log.read_text()[-4000:]}")
            raise
