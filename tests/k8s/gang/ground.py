"""One test's share of the control plane: a namespace, Nodes under a label of its own, and controllers."""

import asyncio
import contextlib
import json
import os
import secrets
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2

from phalanx_launcher.config.gang_api import CLAIM_LABEL, GATE, GROUP, VERSION, gang_claim
from phalanx_launcher.k8s.gang.allocation import read_claim
from phalanx_train.protocol.keys import CLAIMS
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.types import Delete, Span, Txn
from tests.harness.machine import ROOT, TIMEOUT, eventually, tool
from tests.k8s.gang.relay import ApiRelay

GPU, SITE, BLOCK, RACK = "nvidia.com/gpu", "test/site", "test/block", "test/rack"
_OURS = f"/apis/{GROUP}/{VERSION}"


def install(kube):
    """What we ship. Returns a token of the controller's service account."""
    for base in ("namespace", "crds", "controller"):
        kube.kubectl("apply", "--server-side", "--force-conflicts", "--kustomize", ROOT / "k8s" / base)
    kube.kubectl("wait", "--for=condition=Established", "--filename", ROOT / "k8s/crds/topologypolicy.yaml")
    return kube.kubectl("create", "token", "phalanx-gang-controller", "--namespace=phalanx-system").strip()


def pinned_to(pod):
    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", [])
    return next((field["values"][0] for term in terms for field in term.get("matchFields", [])), None)


class Controller:
    def __init__(self, site, url):
        name = f"controller{len(site.controllers)}"
        config = json.loads(site.kube.kubeconfig(f"{site.name}-{name}", site.token).read_text())
        config["clusters"][0]["cluster"]["server"] = url
        (kubeconfig := site.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        flags = [f"--kubeconfig={kubeconfig}", f"--rdzv-endpoint={site.endpoint}", "--progress-every=0.2"]
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        self._log = site.folder / f"{name}.log"
        with open(self._log, "wb") as log:
            command = [tool("phalanx"), "k8s", "controller", *flags]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    @property
    def log(self):
        return self._log.read_text()

    def says(self, words):
        eventually(lambda: words in self.log or self.process.poll() is not None, f"the controller to say {words}")
        assert words in self.log
        return self

    def kill(self):
        self.process.kill()
        self.process.wait(TIMEOUT)


class Site:
    def __init__(self, kube, token, endpoint, folder):
        self.kube, self.token, self.endpoint, self.folder = kube, token, endpoint, folder
        self.name, self.controllers = f"g{secrets.token_hex(3)}", []
        self._pods, self._claims = f"/api/v1/namespaces/{self.name}/pods", f"{_OURS}/namespaces/{self.name}/gangclaims"
        self._stack = contextlib.ExitStack()
        self._http = httpx2.Client(
            base_url=f"https://127.0.0.1:{kube.port}",
            verify=ssl.create_default_context(cafile=kube.ca),
            headers={"Authorization": f"Bearer {kube.token}"},
            timeout=TIMEOUT,
            trust_env=False,
        )
        self.ask("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.ask("POST", f"/api/v1/namespaces/{self.name}/serviceaccounts", {"metadata": {"name": "trainer"}})

    def close(self):
        for controller in self.controllers:
            controller.kill()
        self._stack.close()
        self._http.close()

    def clear(self):
        """Leave nothing for the next test's controllers and scheduler to find."""
        for controller in self.controllers:
            controller.kill()
        for everything in (self._claims, f"{self._pods}?gracePeriodSeconds=0"):
            self.ask("DELETE", everything)
        for ours in ("/api/v1/nodes", f"{_OURS}/topologypolicies", "/apis/resource.k8s.io/v1/resourceslices"):
            self.ask("DELETE", f"{ours}?labelSelector={SITE}={self.name}")
        self.wipe_store()

    def ask(self, method, path, body=None):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        answer = self._http.request(method, path, json=body, headers=headers)
        assert answer.is_success, answer.text
        return answer.json()

    def relay(self):
        return self._stack.enter_context(ApiRelay(self.kube))

    def controller(self, relay=None):
        self.controllers.append(Controller(self, relay.url if relay else f"https://127.0.0.1:{self.kube.port}"))
        return self.controllers[-1]

    def node(self, name):
        return f"{self.name}-{name}"

    def add_node(self, name, labels=None, ready="True", spec=None, status=None, annotations=None):
        """Node a1 is in rack a. Racks a and b are one block, and the others another."""
        place = {SITE: self.name, BLOCK: "near" if name[0] in "ab" else "far", RACK: name[0]}
        room = {"cpu": "64", "memory": "512Gi", "pods": "110", GPU: "8"}
        state = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": ready}]}
        metadata = {"name": self.node(name), "labels": place | (labels or {}), "annotations": annotations}
        self.ask("POST", "/api/v1/nodes", {"metadata": metadata, "status": state | (status or {})})
        self.change_node(name, **{"taints": None} | (spec or {}))  # a new Node is tainted as not ready

    def add_nodes(self, names):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.add_node, names.split()))

    def change_node(self, name, **spec):
        self.ask("PATCH", f"/api/v1/nodes/{self.node(name)}", {"spec": spec})

    def add_policy(self, **spec):
        metadata = {"name": self.name, "labels": {SITE: self.name}}
        policy = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "TopologyPolicy", "metadata": metadata}
        self.ask("POST", f"{_OURS}/topologypolicies", policy | {"spec": {"levels": [BLOCK, RACK]} | spec})
        return self.name

    def add_claim(self, name, nodes, spec=None, **sizes):
        claim = gang_claim(name, self.name, **{"min_nodes": nodes, "max_nodes": nodes} | sizes)
        claim["spec"] |= spec or {}
        return self.ask("POST", self._claims, claim)

    def delete_claim(self, name):
        self.ask("DELETE", f"{self._claims}/{name}")

    def add_pod(self, name, claim=None, asks=None, metadata=None, **spec):
        asks = {GPU: "8"} if asks is None else asks
        container = {"name": "main", "image": "trainer", "resources": {"limits": asks}} | spec.pop("container", {})
        spec = {"containers": [container], "serviceAccountName": "trainer", "nodeSelector": {SITE: self.name}} | spec
        metadata = {"name": name, "labels": {}} | (metadata or {})
        if claim:
            metadata["labels"] = metadata["labels"] | {CLAIM_LABEL: claim}
            spec.setdefault("schedulingGates", [{"name": GATE}])
        return self.ask("POST", self._pods, {"metadata": metadata, "spec": spec})

    def add_gang(self, name, nodes, pod=None, **claim):
        self.add_claim(name, nodes, **claim)
        for index in range(nodes + claim.get("spares", 0)):
            self.add_pod(f"{name}-{index}", name, **pod or {})

    def delete_pod(self, name):
        self.ask("DELETE", f"{self._pods}/{name}?gracePeriodSeconds=0")

    def end(self, claim):
        for pod in self.pods(claim):
            self.ask("PATCH", f"{self._pods}/{pod['metadata']['name']}/status", {"status": {"phase": "Succeeded"}})

    def pods(self, claim):
        return self.ask("GET", f"{self._pods}?labelSelector={CLAIM_LABEL}={claim}")["items"]

    def pins(self, claim):
        return self._short(map(pinned_to, self.pods(claim)))

    def bound(self, claim, count):
        """The nodes, once the scheduler has bound so many pods."""

        def nodes():
            found = self._short(pod["spec"].get("nodeName") for pod in self.pods(claim))
            return len(found) == count and found

        return eventually(nodes, f"{count} pods of {claim} to be bound")

    def status(self, claim):
        return self.ask("GET", f"{self._claims}/{claim}").get("status", {})

    def reaches(self, claim, phase, words=""):
        def status():
            found = self.status(claim)
            return found.get("phase") == phase and words in found["conditions"][0]["message"] and found

        return eventually(status, f"{claim} to be {phase}, and to say {words!r}")

    def events(self, claim):
        found = self.ask("GET", f"/api/v1/namespaces/{self.name}/events?fieldSelector=involvedObject.name={claim}")
        return [(event["type"], event["reason"], event["message"]) for event in found["items"]]

    def history(self):
        """A list that a watch fills: after each change to a pod, the nodes to which each claim's pods are pinned."""
        version, states = self.ask("GET", self._pods)["metadata"]["resourceVersion"], []
        request = self._http.build_request("GET", f"{self._pods}?watch=true&resourceVersion={version}", timeout=None)
        watch = self._http.send(request, stream=True)

        def follow():
            live = {}
            with contextlib.suppress(httpx2.HTTPError):
                for event in map(json.loads, watch.iter_lines()):
                    pod = event["object"]
                    name, claim = pod["metadata"]["name"], pod["metadata"].get("labels", {}).get(CLAIM_LABEL)
                    over = event["type"] == "DELETED" or pod["status"]["phase"] == "Succeeded"
                    assert bool(pinned_to(pod)) != bool(pod["spec"].get("schedulingGates"))
                    live[name] = claim, None if over else pinned_to(pod)
                    claims = {claim for claim, node in live.values() if node}
                    states.append({c: self._short(n for of, n in live.values() if of == c) for c in claims})

        threading.Thread(target=follow, daemon=True).start()
        return states

    def on_store(self, question):
        async def ask():
            store = Endpoint.parse(self.endpoint).client(TIMEOUT)
            try:
                return await question(store)
            finally:
                await store.close()

        return asyncio.run(ask())

    def wipe_store(self):
        self.on_store(lambda store: store.transact(Txn((), (Delete(Span.prefix("/phalanx/")),))))

    def owned(self):
        """By claim, the nodes that its record in the store owns."""
        claims = (read_claim(entry.key, entry.value) for entry in self.on_store(lambda s: s.read(CLAIMS)).entries)
        return {getattr(claim, "name", "a job"): self._short(claim.nodes) for claim in claims}

    def _short(self, nodes):
        return sorted(node.removeprefix(f"{self.name}-") for node in nodes if node)
