"""Plays the kubelet for one namespace: each bound pod's command runs as a local process, on loopback.

There is no image, user, cgroup or mount. A volume is a folder, whose path replaces its own in the pod's variables.
"""

import base64
import contextlib
import datetime
import http.client
import random
import re
import signal
import threading
import time

from phalanx_train.net.address import Address, is_loopback
from tests.harness.kube import RefusedError
from tests.harness.machine import TIMEOUT, eventually, send, tool

_INDEX = "batch.kubernetes.io/job-completion-index"
_children = threading.RLock()  # of two threads that ask at once how a forked process has ended, one is told 255


def expand(text, variables):
    return re.sub(
        r"\$\$|\$\((.*?)\)", lambda match: "$" if match[0] == "$$" else variables.get(match[1], match[0]), text
    )


class Sandbox:
    """What a pod's container is given."""

    def __init__(self, cluster, pod, folder):
        self._cluster, self.pod, self._folder = cluster, pod, folder
        self.name, self.uid, self.node = pod["metadata"]["name"], pod["metadata"]["uid"], pod["spec"]["nodeName"]
        self.index = int(pod["metadata"]["annotations"][_INDEX])
        self.ip = "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))
        (self.spec,) = pod["spec"]["containers"]
        (own := folder / self.uid).mkdir()
        self.termination_log = own / "termination-log"
        self.termination_log.touch()
        self.env = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(cluster.kube.port),
            "PHALANX_SERVICE_ACCOUNT_DIR": str(self._account(own / "account")),
            "PHALANX_TERMINATION_LOG": str(self.termination_log),
        }
        for source in self.spec.get("envFrom", []):
            self.env |= self._secret(source["secretRef"]["name"])
        mounts = self._mounts(own)
        for variable in self.spec.get("env", []):
            value = self._value(variable)
            mount = next((path for path in mounts if f"{value}/".startswith(f"{path}/")), None)
            self.env[variable["name"]] = f"{mounts[mount]}{value.removeprefix(mount)}" if mount else value
        program, *arguments = (expand(word, self.env) for word in self.spec["command"] + self.spec.get("args", []))
        self.command = [tool(program), *arguments]
        stores = self.env.get("PET_RDZV_ENDPOINT") or self.env.get("PET_MASTER_ADDR", "localhost")
        assert all(is_loopback(Address.parse(each, 0).host) for each in stores.rpartition("://")[2].split(",")), stores

    def _account(self, folder):
        folder.mkdir()
        if any(volume["name"].startswith("kube-api-access") for volume in self.pod["spec"].get("volumes", [])):
            path = f"{self._cluster.path}/serviceaccounts/{self.pod['spec']['serviceAccountName']}/token"
            bound = {"apiVersion": "v1", "kind": "Pod", "name": self.name, "uid": self.uid}
            self.token = self._cluster.kube.call("POST", path, {"spec": {"boundObjectRef": bound}})["status"]["token"]
            (folder / "token").write_text(self.token)
            (folder / "namespace").write_text(self._cluster.namespace)
            (folder / "ca.crt").write_bytes(self._cluster.kube.ca.read_bytes())
        return folder

    def _secret(self, name):
        path = f"{self._cluster.path}/secrets/{name}"
        data = eventually(lambda: self._cluster.kube.call("GET", path).get("data"), f"the Secret {name} to be filled")
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _mounts(self, own):
        folders = {}
        for volume in self.pod["spec"].get("volumes", []):
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            folders[volume["name"]] = folder = self._folder / claim if claim else own / volume["name"]
            folder.mkdir(exist_ok=True)
            for item in volume.get("secret", {}).get("items", []):
                (folder / item["path"]).write_text(self._secret(volume["secret"]["secretName"])[item["key"]])
            for item in volume.get("downwardAPI", {}).get("items", []):
                (folder / item["path"]).write_text(self._value({"valueFrom": item}))
        return {mount["mountPath"]: folders[mount["name"]] for mount in self.spec.get("volumeMounts", [])}

    def _value(self, variable):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            return self._secret(secret["name"])[secret["key"]]
        if not source:
            return expand(variable.get("value", ""), self.env)
        part, field, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.*)'\])?", source["fieldRef"]["fieldPath"]).groups()
        value = (self.pod | {"status": {"podIP": self.ip}})[part][field]
        return value.get(key, "") if key else value


class _OneAtATime:
    def __init__(self, process):
        self._process = process

    def poll(self):
        with _children:
            return self._process.poll()

    def wait(self, timeout):
        eventually(lambda: self.poll() is not None, "a container's end", timeout)
        return self.poll()


class Container(Sandbox):
    def __init__(self, cluster, pod, job):
        super().__init__(cluster, pod, job.folder)
        self.ready, self.deadline, self.reported = False, None, False
        with _children:
            fork = job.fork and self.spec["command"] == ["phalanx-run"]
            self.process = job.launch(self.name, self.command, fork, **self.env)
            self.process._popen = _OneAtATime(self.process._popen)

    @property
    def message(self):
        return self.termination_log.read_bytes()[-4096:].decode()

    def exit_code(self):
        code = self.process.exit_code()
        return code if code >= 0 else 128 - code

    def probe(self, kind, timeout=TIMEOUT):
        """The status with which it answers one of the pod's probes, if it does."""
        action = self.spec[f"{kind}Probe"]["httpGet"]
        port = next(port["containerPort"] for port in self.spec["ports"] if port.get("name") == action["port"])
        line = http.client.HTTPConnection(self.ip, port, timeout=timeout)
        with contextlib.closing(line), contextlib.suppress(OSError):
            line.request("GET", action["path"])
            return line.getresponse().status
        return None


class Kubelet:
    def __init__(self, cluster, job):
        self.containers = []
        self.pulling = set()  # the indices whose image has not come yet
        self._cluster, self._job = cluster, job
        self._closing, self._error = threading.Event(), None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._closing.set()
        self._thread.join(TIMEOUT)
        assert not self._error, repr(self._error)

    def started(self, count):
        """Wait until so many containers have been started, and return them in that order."""
        eventually(lambda: self._error or len(self.containers) >= count, f"{count} containers")
        assert not self._error, repr(self._error)
        return self.containers[:count]

    def named(self, name):
        return next(container for container in self.containers if container.name == name)

    def _run(self):
        try:
            while not self._closing.wait(0.2):
                for pod in self._cluster.pods():
                    if "nodeName" in pod["spec"]:
                        self._sync(pod)
        except BaseException as error:
            self._error = error

    def _sync(self, pod):
        meta = pod["metadata"]
        container = next((each for each in self.containers if each.uid == meta["uid"]), None)
        deleted = "deletionTimestamp" in meta
        if container is None and deleted:
            self._report(pod, "Failed")
            self._cluster.delete_pod(meta["name"], gracePeriodSeconds=0)
        elif container is None:
            if int(meta["annotations"][_INDEX]) not in self.pulling:
                self.containers.append(Container(self._cluster, pod, self._job))
                self._report(pod, "Running", {"running": {}})
        elif container.process.running:
            self._tend(pod, container)
        elif not container.reported:
            # Long ago, or the Job controller would back off for ten seconds before each replacement.
            when = f"{datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}"
            ended = {"exitCode": container.exit_code(), "message": container.message, "finishedAt": when}
            self._report(pod, "Failed" if ended["exitCode"] else "Succeeded", {"terminated": ended})
            container.reported = True
        elif deleted and meta["deletionGracePeriodSeconds"]:
            self._cluster.delete_pod(meta["name"], gracePeriodSeconds=0)

    def _tend(self, pod, container):
        if container.deadline is None and "deletionTimestamp" in pod["metadata"]:
            container.deadline = time.monotonic() + pod["metadata"]["deletionGracePeriodSeconds"]
            send([container.process.agent], signal.SIGTERM)
        elif container.deadline and time.monotonic() > container.deadline:
            container.process.kill()
        if not container.ready and ("readinessProbe" not in container.spec or container.probe("readiness", 1) == 200):
            self._report(pod, "Running", {"running": {}}, ready=True)
            container.ready = True

    def _report(self, pod, phase, state=None, ready=False):
        spec = pod["spec"]["containers"][0]
        others = [each for each in pod["status"].get("conditions", []) if each["type"] != "Ready"]
        status = {"phase": phase, "conditions": [*others, {"type": "Ready", "status": str(ready)}]}
        if state:
            about = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}
            status["containerStatuses"] = [about | {"ready": ready, "state": state}]
        try:
            self._cluster.kube.call(
                "PATCH", f"{self._cluster.path}/pods/{pod['metadata']['name']}/status", {"status": status}
            )
        except RefusedError as error:
            if error.args[0] != 404:
                raise
