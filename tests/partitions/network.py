"""Nodes in network namespaces of the test's own, on one bridge, between which nftables drops packets.

Each namespace belongs to a thread, and goes when that thread and its processes have gone. Nothing is
made in the machine's own namespace: what a node needs of it comes through a socket that the test forwards.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from tests.harness import forked
from tests.harness.machine import TIMEOUT, tool

STORE = "store"  # the bridge's own host
_CLONE_NEWNET = 0x40000000
_ETCD_PORT = 2379
_RULES = """
flush ruleset
table ip cut {{
    chain input {{
        type filter hook input priority 0
        {}
    }}
}}
"""


def _system_call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _become_in(thread_id, *arguments):
    with open(f"/proc/{thread_id}/ns/net") as namespace:
        _system_call("setns", namespace.fileno(), _CLONE_NEWNET)
    forked._become(*arguments)


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.socket(self.request.family) as onward, contextlib.suppress(OSError):
            onward.connect(self.server.target)
            back = threading.Thread(target=self._copy, args=(onward, self.request), daemon=True)
            back.start()
            self._copy(self.request, onward)
            back.join()

    @staticmethod
    def _copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


class Host:
    def __init__(self, ip, stack):
        self.ip, self._stack = ip, stack
        self._thread = stack.enter_context(ThreadPoolExecutor(1))
        self._inside(_system_call, "unshare", _CLONE_NEWNET)
        self.thread_id = self._inside(threading.get_native_id)

    def configure(self, *lines):
        self._run("ip", "-batch", text="\n".join(lines))

    def sent(self, interface):
        """The bytes that have left by it."""
        lines = Path(f"/proc/self/task/{self.thread_id}/net/dev").read_text().splitlines()
        return next(int(line.partition(":")[2].split()[8]) for line in lines if line.split(":")[0].strip() == interface)

    def ignore(self, hosts):
        """Drop on arrival, so that the sender learns nothing."""
        self._run("nft", "--file", text=_RULES.format("\n".join(f"ip saddr {host.ip} drop" for host in hosts)))

    def forward(self, kind, address, target):
        """Listen in here, and connect out there."""
        server = self._stack.enter_context(self._inside(kind, address, _Forward))
        server.target, server.daemon_threads, server.block_on_close = target, True, False
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        self._stack.callback(server.shutdown)

    def _run(self, name, flag, text):
        command = [tool(name), flag, "-"]
        self._inside(lambda: subprocess.run(command, input=text + "\n", text=True, check=True, timeout=TIMEOUT))

    def _inside(self, work, *arguments):
        return self._thread.submit(work, *arguments).result()


class Network(contextlib.ExitStack):
    def build(self, names, *etcd_ports):
        """A host for each name, and a bridge at whose own address etcd answers."""
        addresses = (f"198.18.0.{number}" for number in itertools.count(1))
        self._hosts = {name: Host(next(addresses), self) for name in (STORE, *names)}
        hub = self._hosts[STORE]
        hub.configure("link add hub type bridge", f"address add {hub.ip}/24 dev hub", "link set hub up")
        for name in names:
            host = self._hosts[name]
            hub.configure(
                f"link add to-{name} type veth peer name wire netns {host.thread_id}",
                f"link set to-{name} master hub up",
            )
            host.configure(f"address add {host.ip}/24 dev wire", "link set wire up", "link set lo up")
        ports = dict(enumerate(etcd_ports, _ETCD_PORT))
        for inside, outside in ports.items():
            hub.forward(socketserver.ThreadingTCPServer, (hub.ip, inside), ("127.0.0.1", outside))
        self.endpoint = "etcd://" + ",".join(f"{hub.ip}:{port}" for port in ports)

    def add_second(self, names):
        """Another bridge, which these hosts reach by an interface named `fast`."""
        hub = self._hosts[STORE]
        hub.configure("link add fast-hub type bridge", "link set fast-hub up")
        for name in names:
            host = self._hosts[name]
            hub.configure(
                f"link add fast-{name} type veth peer name fast netns {host.thread_id}",
                f"link set fast-{name} master fast-hub up",
            )
            host.configure(f"address add {host.ip.replace('198.18.', '198.19.')}/24 dev fast", "link set fast up")

    def unplug_second(self, name):
        """At the bridge, so that the host's interface stays up."""
        self._hosts[STORE].configure(f"link set fast-{name} nomaster")

    def sent(self, name, interface):
        return self._hosts[name].sent(interface)

    def start(self, job, name, *flags, **env):
        host, points = self._hosts[name], "\0" + job.points.address
        if not any(node.name == name for node in job.nodes):
            host.forward(socketserver.ThreadingUnixStreamServer, points, points)
        assert job.fork
        with mock.patch.object(forked, "_become", functools.partial(_become_in, host.thread_id)):
            return job.start(name, f"--rdzv-endpoint={self.endpoint}", *flags, GLOO_SOCKET_IFNAME=None, **env)

    def ip(self, name):
        return self._hosts[name].ip

    def call(self, name, work, *arguments):
        """On that host, as are the threads and processes that `work` starts."""
        return self._hosts[name]._inside(work, *arguments)

    def cut(self, name, *others):
        self._hosts[name].ignore([self._hosts[other] for other in others])
        for other in others:
            self._hosts[other].ignore([self._hosts[name]])

    def heal(self):
        for host in self._hosts.values():
            host.ignore([])
