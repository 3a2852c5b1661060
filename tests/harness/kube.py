"""A real Kubernetes control plane on loopback. It has no kubelet, container engine or JobSet controller."""

import contextlib
import http.client
import json
import secrets
import ssl
import subprocess

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.harness.etcd import Etcd
from tests.harness.machine import ROOT, TIMEOUT, eventually, free_port

BIN = ROOT / ".tools" / "k8s" / "bin"


class RefusedError(Exception):
    """With the status and the message."""


class Kube:
    def __init__(self, folder, port=None):
        assert (BIN / "kube-apiserver").exists(), "there is no control plane; `make test-k8s` fetches it"
        self.folder, self.port, self.token = folder, port or free_port(), secrets.token_hex(16)
        self.ca = folder / "certs" / "apiserver.crt"
        self.admin = self.kubeconfig("admin", self.token)
        self._etcd, self._processes = Etcd(folder, 1), {}

    def __enter__(self):
        key = ec.generate_private_key(ec.SECP256R1())
        formats = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
        (self.folder / "sa.key").write_bytes(key.private_bytes(*formats, serialization.NoEncryption()))
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self._etcd.__enter__()
        try:
            self.start_api_server()
            client = {"kubeconfig": self.admin, "secure_port": 0, "leader_elect": "false"}
            controllers = "job,garbagecollector,serviceaccount,serviceaccount-token,namespace,disruption"
            signing = {"service_account_private_key_file": "sa.key"}
            self._start("kube-controller-manager", controllers=controllers, **signing, **client)
            self._start("kube-scheduler", **client)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self._processes):
            self.kill(name)
        self._etcd.__exit__()

    def start_api_server(self):
        self._start(
            "kube-apiserver",
            etcd_servers=f"http://127.0.0.1:{self._etcd.ports[0]}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=self.port,
            cert_dir="certs",
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer=f"https://127.0.0.1:{self.port}",
            service_account_key_file="sa.key",
            service_account_signing_key_file="sa.key",
            watch_cache="false",  # it needs a later etcd than 3.4
        )
        eventually(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok", "the API server")

    def kill(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait(TIMEOUT)

    def kubeconfig(self, name, token, namespace="default"):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name, "namespace": namespace}}],
            "current-context": "test",
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return path

    def kubectl(self, *arguments, input=None, check=True):
        command = [BIN / "kubectl", f"--kubeconfig={self.admin}", f"--cache-dir={self.folder / 'cache'}", *arguments]
        done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=TIMEOUT)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def apply(self, *objects):
        return self.kubectl("apply", "--server-side", "--filename=-", input=yaml.safe_dump_all(objects))

    def call(self, method, path, body=None, token=None):
        """One request, much quicker than kubectl. A patch is a merge patch."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self.token}", "Content-Type": kind}
        context = ssl.create_default_context(cafile=self.ca)
        line = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=TIMEOUT, context=context)
        with contextlib.closing(line):
            line.request(method, path, None if body is None else json.dumps(body), headers)
            response = line.getresponse()
            answer = json.load(response)
        if response.status >= 300:
            raise RefusedError(response.status, answer.get("message"))
        return answer

    def compact(self):
        """Forget history, so that a watch cannot be resumed."""
        self._etcd.call("kv/compaction", revision=self._etcd.call("maintenance/status")["header"]["revision"])

    def _start(self, name, **flags):
        self.run(name, [BIN / name, *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())])

    def run(self, name, command):
        with open(self.folder / f"{name}.log", "ab") as log:
            self._processes[name] = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
