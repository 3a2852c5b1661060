"""A real etcd cluster on loopback."""

import base64
import contextlib
import json
import os
import signal
import ssl
import subprocess
import urllib.request

from phalanx_train.store.types import Span
from tests.harness.machine import TIMEOUT, eventually, free_port, tool


class Etcd:
    def __init__(self, folder, size, authority=None, crowded=False, **flags):
        """With an `authority`, it speaks TLS and wants a client certificate. `flags` are etcd's own.

        On a `crowded` machine each member takes one thread, and a session: Linux shares the CPU out by session.
        """
        self._folder = folder
        self._start = {"env": os.environ | {"GOMAXPROCS": "1"}, "start_new_session": True} if crowded else {}
        self._flags = {name.replace("_", "-"): value for name, value in flags.items()}
        self._scheme, context = "http", None
        if authority:
            cert, key = authority.issue("etcd")
            self._flags |= {"cert-file": cert, "key-file": key, "trusted-ca-file": authority.cert}
            self._flags["client-cert-auth"] = "true"
            self._scheme, context = "https", ssl.create_default_context(cafile=authority.cert)
            context.load_cert_chain(cert, key)
        self._direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        self._root = None
        self.ports = [free_port() for _ in range(size)]
        self._peer_urls = [f"http://127.0.0.1:{free_port()}" for _ in range(size)]
        self._processes = {}
        self.endpoint = ("etcds://" if authority else "etcd://") + ",".join(f"127.0.0.1:{p}" for p in self.ports)

    def __enter__(self):
        for member in range(len(self.ports)):
            self.start(member)
        try:
            self.leader()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for member in list(self._processes):
            self.kill(member)

    def start(self, member, **flags):
        client_url = f"{self._scheme}://127.0.0.1:{self.ports[member]}"
        own = {
            "name": f"m{member}",
            "data-dir": self._folder / f"m{member}",
            "listen-client-urls": client_url,
            "advertise-client-urls": client_url,
            "listen-peer-urls": self._peer_urls[member],
            "initial-advertise-peer-urls": self._peer_urls[member],
            "initial-cluster": ",".join(f"m{index}={url}" for index, url in enumerate(self._peer_urls)),
        }
        flags = own | self._flags | flags
        with open(self._folder / f"m{member}.log", "ab") as log:
            command = [tool("etcd"), *(f"--{name}={value}" for name, value in flags.items())]
            self._processes[member] = subprocess.Popen(command, stdout=log, stderr=log, **self._start)

    def add_learner(self):
        """Start a member that has no vote yet, and return its port once it answers."""
        self.ports.append(free_port())
        self._peer_urls.append(f"http://127.0.0.1:{free_port()}")
        self.call("cluster/member/add", peerURLs=self._peer_urls[-1:], isLearner=True)
        self.start(member := len(self.ports) - 1, **{"initial-cluster-state": "existing"})
        eventually(lambda: self._status(member).get("isLearner"), "a learner")
        return self.ports[member]

    def kill(self, member):
        process = self._processes.pop(member)
        process.kill()
        process.wait(TIMEOUT)

    def freeze(self, *members):
        for member in members:
            self._processes[member].send_signal(signal.SIGSTOP)

    def thaw(self, *members):
        for member in members:
            self._processes[member].send_signal(signal.SIGCONT)

    def set_full(self, full):
        """Raise or clear the alarm with which etcd refuses writes once its database has reached its quota."""
        alarm = {"action": "ACTIVATE" if full else "DEACTIVATE", "memberID": 1, "alarm": "NOSPACE"}
        self.call("maintenance/alarm", **alarm)

    def add_user(self, name, password, prefix, permission="READWRITE"):
        """A user whose role reaches the keys under `prefix`, and nothing else."""
        bounds = (base64.b64encode(key.encode()).decode() for key in Span.prefix(prefix))
        self.call("auth/role/add", name=name)
        self.call(
            "auth/role/grant", name=name, perm=dict(zip(("key", "range_end"), bounds, strict=True), permType=permission)
        )
        self.call("auth/user/add", name=name, password=password)
        self.call("auth/user/grant", user=name, role=name)

    def require_users(self):
        root = {"name": "root", "password": "the root's password"}
        self.call("auth/user/add", **root)
        self.call("auth/user/grant", user="root", role="root")
        self.call("auth/enable")
        self._root = root

    def call(self, path, **request):
        """Ask the first member, as root."""
        return self._post(0, path, request, self._token(0))

    def leader(self):
        return eventually(lambda: [member for member in self._processes if self._leads(member)], "an etcd leader")[0]

    def _leads(self, member):
        status = self._status(member)
        return status and status.get("leader") == status["header"]["member_id"]

    def _status(self, member):
        """Empty if the member does not answer. Later releases of etcd 3.5 want a token for this too."""
        with contextlib.suppress(OSError):
            return self._post(member, "maintenance/status", {}, self._token(member, timeout=10), timeout=2)
        return {}

    def _token(self, member, timeout=TIMEOUT):
        return self._post(member, "auth/authenticate", self._root, timeout=timeout)["token"] if self._root else ""

    def _post(self, member, path, body, token="", timeout=TIMEOUT):
        url = f"{self._scheme}://127.0.0.1:{self.ports[member]}/v3/{path}"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Authorization": token} if token else {})
        with self._direct.open(request, timeout=timeout) as response:
            return json.load(response)
