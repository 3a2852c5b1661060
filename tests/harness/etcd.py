"""A real etcd cluster on loopback."""

import contextlib
import json
import signal
import subprocess
import urllib.request

from tests.harness.machine import PATIENCE, eventually, free_port, tool

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Etcd:
    def __init__(self, folder, size):
        self._folder = folder
        self.ports = [free_port() for _ in range(size)]
        self._peer_urls = [f"http://127.0.0.1:{free_port()}" for _ in range(size)]
        self._processes = {}
        self.endpoint = "etcd://" + ",".join(f"127.0.0.1:{port}" for port in self.ports)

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

    def start(self, member):
        client_url = f"http://127.0.0.1:{self.ports[member]}"
        flags = {
            "name": f"m{member}",
            "data-dir": self._folder / f"m{member}",
            "listen-client-urls": client_url,
            "advertise-client-urls": client_url,
            "listen-peer-urls": self._peer_urls[member],
            "initial-advertise-peer-urls": self._peer_urls[member],
            "initial-cluster": ",".join(f"m{index}={url}" for index, url in enumerate(self._peer_urls)),
        }
        with open(self._folder / f"m{member}.log", "ab") as log:
            command = [tool("etcd"), *(f"--{name}={value}" for name, value in flags.items())]
            self._processes[member] = subprocess.Popen(command, stdout=log, stderr=log)

    def kill(self, member):
        process = self._processes.pop(member)
        process.kill()
        process.wait(PATIENCE)

    def freeze(self, *members):
        for member in members:
            self._processes[member].send_signal(signal.SIGSTOP)

    def thaw(self, *members):
        for member in members:
            self._processes[member].send_signal(signal.SIGCONT)

    def set_full(self, full):
        """Raise or clear the alarm with which etcd refuses writes once its database has reached its quota."""
        alarm = {"action": "ACTIVATE" if full else "DEACTIVATE", "memberID": 1, "alarm": "NOSPACE"}
        url = f"http://127.0.0.1:{self.ports[0]}/v3/maintenance/alarm"
        _direct.open(url, json.dumps(alarm).encode(), timeout=PATIENCE).close()

    def leader(self):
        return eventually(lambda: [member for member in self._processes if self._leads(member)], "an etcd leader")[0]

    def _leads(self, member):
        url = f"http://127.0.0.1:{self.ports[member]}/v3/maintenance/status"
        with contextlib.suppress(OSError), _direct.open(url, b"{}", timeout=2) as response:
            status = json.load(response)
            return status.get("leader") == status["header"]["member_id"]
