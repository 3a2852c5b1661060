"""A job of real agents on loopback."""

import asyncio
import contextlib
import os
import secrets
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from phalanx_launcher.util.jobs import connected, view_of
from phalanx_train.errors import PhalanxError
from phalanx_train.store import secret
from phalanx_train.store.endpoint import Endpoint
from tests.harness import forked
from tests.harness.history import revision_of
from tests.harness.machine import ROOT, TIMEOUT, eventually, free_port, freeze_tree, marked, send, tool
from tests.harness.points import Points

SCRIPTS = ROOT / "tests" / "scripts"


async def read_view(endpoint, job_id):
    async with connected(endpoint) as store:
        return await view_of(store, endpoint, job_id)


class Node:
    """One launcher, and everything under it."""

    def __init__(self, name, command, env, log_path, fork=False):
        self.name, self._log_path = name, log_path
        with open(log_path, "wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._popen = (
                forked.Forked(command, env, log_path)
                if fork
                else subprocess.Popen(command, env=env, cwd=log_path.parent, **streams)
            )
        self.agent = psutil.Process(self._popen.pid)
        self._frozen = []

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @property
    def running(self):
        return self._popen.poll() is None

    def lines(self, text):
        return [line for line in self.log.splitlines() if line.startswith("phalanx") and text in line]

    def says(self, text):
        """Wait for a line of the launcher's own, and return the first."""
        eventually(lambda: not self.running or self.lines(text), f"{self.name} to say {text!r}")
        assert self.lines(text), f"{self.name} ended without saying {text!r}"
        return self.lines(text)[0]

    def exit_code(self, timeout=TIMEOUT):
        return self._popen.wait(timeout)

    def kill(self):
        """All at once, as when the machine fails."""
        send(freeze_tree(self.agent), signal.SIGKILL)
        self._popen.wait(TIMEOUT)

    def freeze(self, whole=True):
        self.agent.suspend()
        self._frozen = freeze_tree(self.agent) if whole else [self.agent]

    def thaw(self):
        send(reversed(self._frozen), signal.SIGCONT)

    def open_files(self, kind):
        """By inode, a path to each file of the agent's that has `kind` in its name."""
        found = {}
        for path in Path(f"/proc/{self.agent.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if kind in os.readlink(path):
                    found[path.stat().st_ino] = path
        return found

    def connections(self, *ports):
        """How many of the agent's sockets have one of these ports. psutil would not look in its network namespace."""
        held = self.open_files("socket:")
        rows = [line.split() for line in Path(f"/proc/{self.agent.pid}/net/tcp").read_text().splitlines()[1:]]
        return sum(int(row[9]) in held and any(int(end[-4:], 16) in ports for end in row[1:3]) for row in rows)

    def shard_buffers(self):
        """A path to each buffer of the agent's vault."""
        return list(self.open_files("phalanx-shard").values())


class Job:
    def __init__(self, folder, endpoint=None, fork=False):
        self.folder = folder
        self.fork = fork  # whether `start` may save each agent its imports
        self.id = f"test-{secrets.token_hex(4)}"
        self.endpoint = endpoint or f"127.0.0.1:{free_port()}"
        self.began_at = revision_of(self.endpoint)
        self.nodes = []
        self.conf = ""  # what `gang` adds to --rdzv-conf
        self.env = {}  # what every node gets
        self.points = Points(lambda: any(node.running for node in self.nodes))
        self._flags, self._command = [], []
        self._scratch = tempfile.TemporaryDirectory()  # short, since multiprocessing puts its sockets there

    def configure(self, script, *arguments, **flags):
        """Set what `start` launches: `configure("train.py", 20, nnodes=2, no_fence=True)`."""
        flags = {"rdzv_endpoint": self.endpoint, "rdzv_id": self.id, "rdzv_backend": "c10d"} | flags
        self._flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
        self._command = [SCRIPTS / script, *arguments]

    def launch(self, name, command, fork=False, **env):
        env = os.environ | {
            "TEST_POINTS": self.points.address,
            "TEST_NODE": name,
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_HOSTID": name,  # NCCL lets ranks share a GPU if it takes them for different hosts
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",
            "TMPDIR": self._scratch.name,
            **self.env,
            **env,
        }
        env = {variable: value for variable, value in env.items() if value is not None}
        log_path = self.folder / f"{len(self.nodes)}-{name}.log"
        self.nodes.append(Node(name, list(map(str, command)), env, log_path, fork))
        return self.nodes[-1]

    def start(self, name, *flags, **env):
        command = [tool("phalanx-run"), *self._flags, f"--node-id={self.named(name)}", *flags, *self._command]
        return self.launch(name, command, self.fork and forked.can_stand_in(env), **env)

    def named(self, name):
        """Jobs on one etcd share the nodes that have the same name, and these tests must not."""
        return f"{name}.{self.id}"

    def gang(self, members="ab", spares=""):
        """Start nodes that take ranks in this order, the first as the embedded store's host, and then spares."""
        names = members + spares
        ranks = [*range(len(members)), *[1000] * len(spares)]
        flags = [(f"--node-rank={rank}", f"--rdzv-conf=is_host={rank == 0},{self.conf}".rstrip(",")) for rank in ranks]
        return [self.start(name, *each) for name, each in zip(names, flags, strict=True)]

    def operate(self, *arguments):
        """Run `phalanx` on this job."""
        command = [tool("phalanx"), *arguments, f"--rdzv-endpoint={self.endpoint}", f"--rdzv-id={self.id}"]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    def view(self):
        with contextlib.suppress(PhalanxError):
            return asyncio.run(read_view(Endpoint.parse(self.endpoint), self.id))

    def vault_key(self, view):
        """As an agent with the harness's home has it."""
        own = secret.find(create=False).value if Endpoint.parse(self.endpoint).embedded else ""
        return secret.vault_key(own, view.job.key)

    def until(self, condition, what):
        """Wait for a view of the store in which `condition` holds."""

        def probe():
            assert any(node.running for node in self.nodes), f"every agent ended before {what}"
            return view if (view := self.view()) and condition(view) else None

        return eventually(probe, what)

    def sealed(self, step):
        return self.until(lambda view: view.seals and view.seals[0].checkpoint.step >= step, f"the seal of step {step}")

    def warm(self, *nodes):
        names = [self.named(node.name) for node in nodes]
        self.until(lambda view: all(name in view.live and view.live[name].warm for name in names), "warm agents")

    def digests(self):
        """The last word of each rank on its final state."""
        return {point.rank: point.digest for point in self.points.seen("finished")}

    def kill_worker(self, hold, sealed=None):
        """Kill the worker that stands at `hold`, once a step is sealed if one is given."""
        victim = hold.reached()
        if sealed:
            self.sealed(sealed)
        os.kill(victim.pid, signal.SIGKILL)
        return victim

    def processes(self):
        return marked("TEST_POINTS", self.points.address)

    def close(self):
        """Kill the launchers that still run, and return what outlives them."""
        for node in self.nodes:
            if node.running:
                with contextlib.suppress(psutil.NoSuchProcess):  # it may end because the others have
                    node.kill()
        with contextlib.suppress(AssertionError):
            eventually(lambda: not self.processes(), "the job's processes to end", timeout=10)
        survivors = self.processes()
        send(survivors, signal.SIGKILL)
        self.points.close()
        self._scratch.cleanup()
        return survivors
