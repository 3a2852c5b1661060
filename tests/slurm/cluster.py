"""A real Slurm on this machine: a head and three nodes, each with a network, a name and processes of its own.

Debian's files are laid over /usr and /etc in a private mount namespace, so nothing is installed. The nodes' namespaces
are inside the head's, so all of it ends with the head's first process, and that ends with the test's.
"""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.harness.job import Node
from tests.harness.machine import ROOT, TIMEOUT, eventually, freeze_tree, marked, send

PACKAGES = ROOT / ".tools" / "slurm"
NODES = ("node1", "node2", "node3")
ADDRESSES = {name: f"10.0.0.{number}" for number, name in enumerate((*NODES, "head"), start=1)}
MEMORY_MB = 2000
RUN_TIMEOUT = 3 * TIMEOUT  # for what spans whole runs of the example
UNSHARE = ("unshare", "--pid", "--uts", "--mount-proc", "--kill-child")

HEAD = """
mount -t overlay overlay -o "lowerdir=$1/usr:/usr" /usr
mount -t overlay overlay -o "lowerdir=$PWD/etc:/etc" /etc
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/munge
hostname head
ip link set lo up
ip link add name switch up type bridge
ip address add "$2/24" dev switch
mungekey --create --keyfile=/run/munge/key
munged --key-file=/run/munge/key --seed-file=/run/munge/seed --log-file=/run/munge/log
slurmctld -D &
echo "head is up"
wait
"""

CABLE = """
ip netns add "$1"
ip link add name "$1" up master switch type veth peer name eth0 netns "$1"
ip -n "$1" address add "$2/24" dev eth0
ip -n "$1" link set eth0 up
ip -n "$1" link set lo up
"""

# The shell stays, to reap what is orphaned on the node.
NODE = """
hostname "$1"
slurmd -D -b &
wait
"""


def shell(script, *arguments):
    return ["bash", "-ec", script, "bash", *map(str, arguments)]


class Batch:
    """A submitted job."""

    def __init__(self, cluster, number, output):
        self.number, self._cluster, self._output = number, cluster, output

    @property
    def log(self):
        return self._output.read_text(errors="replace")

    def says(self, pattern):
        return eventually(lambda: re.search(pattern, self.log), f"the job to say {pattern!r}", RUN_TIMEOUT)

    def record(self):
        return dict(re.findall(r"(\w+)=(\S*)", self._cluster.run("scontrol", "show", "job", self.number)))

    def outcome(self):
        """Wait for the job to leave the queue: its state, its exit code and its count of requeues."""

        def has_left():
            time.sleep(0.5)  # each probe starts a process, on cores that the job needs
            return not self._cluster.run("squeue", "--noheader")

        eventually(has_left, "the job to end", RUN_TIMEOUT)
        record = self.record()
        return record["JobState"], int(record["ExitCode"].split(":")[0]), int(record["Restarts"])


class Cluster:
    def __init__(self, folder, gpus=False):
        """With `gpus`, Slurm takes two ordinary devices of each node for GPUs."""
        self.folder = folder
        self._gpus = gpus
        self.machines = {}
        self._mark = secrets.token_hex(8)
        self._enter = []
        # Nothing is inherited: a SLURM_CONF or an SBATCH_* of the caller's would lead to another cluster.
        path = os.pathsep.join([str(Path(sys.executable).parent), "/usr/sbin", "/usr/bin", "/sbin", "/bin"])
        self._env = {"PATH": path, "TMPDIR": str(folder), "OMP_NUM_THREADS": "1", "TEST_CLUSTER": self._mark}
        self._env["HOME"] = str(folder)

    def start(self):
        etc = self.folder / "etc"
        (etc / "slurm").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("slurm.conf"), etc / "slurm")
        nodes = f"NodeName=node[1-3] CPUs=1 RealMemory={MEMORY_MB}"
        (etc / "slurm" / "nodes.conf").write_text(
            f"GresTypes=gpu\n{nodes} Gres=gpu:2\n" if self._gpus else f"{nodes}\n"
        )
        if self._gpus:
            (etc / "slurm" / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        hosts = {"localhost": "127.0.0.1", **ADDRESSES}
        (etc / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))

        script = shell(HEAD, PACKAGES, ADDRESSES["head"])
        head = self._launch("head", ["setpriv", "--pdeathsig=KILL", *UNSHARE, "--net", *script])
        eventually(lambda: "head is up" in head.log or not head.running, "the head to start")
        assert head.running, head.log
        (first,) = head.agent.children()
        self._enter = ["nsenter", f"--target={first.pid}", "--mount", "--net", "--pid", "--uts", f"--wdns={ROOT}"]
        for name in NODES:
            self.run(*shell(CABLE, name, ADDRESSES[name]))
            self.power_on(name)
        eventually(lambda: all(self.state_of(name) == "idle" for name in NODES), "idle nodes")

    def run(self, *command, **env):
        """Run a command on the head, in the repository's root."""
        done = subprocess.run(
            [*self._enter, *map(str, command)], env=self._env | env, capture_output=True, text=True, timeout=TIMEOUT
        )
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def submit(self, *arguments, **env):
        """Submit the example as it is."""
        output = self.folder / "job.out"
        output.touch()
        number = self.run("sbatch", "--parsable", f"--output={output}", "examples/slurm.sbatch", *arguments, **env)
        return Batch(self, number, output)

    def state_of(self, name):
        return self.run("sinfo", "--noheader", f"--nodes={name}", "--format=%T")

    def power_on(self, name):
        self.run("ip", "link", "set", name, "up")
        self._launch(name, [*self._enter, "nsenter", f"--net=/run/netns/{name}", *UNSHARE, *shell(NODE, name)])

    def power_off(self, name):
        """The cable goes first, so that the node falls silent and resets no connection."""
        self.run("ip", "link", "set", name, "down")
        self.machines[name].kill()

    def kill_agent(self, name):
        """The agent and its workers die, and the node's Slurm daemons live."""
        processes = self.machines[name].agent.children(recursive=True)
        agent = next(process for process in processes if process.name() == "phalanx-run")
        send(freeze_tree(agent), signal.SIGKILL)

    def close(self):
        if (head := self.machines.get("head")) and head.running:
            send(head.agent.children(), signal.SIGKILL)
        for machine in self.machines.values():
            machine.exit_code()
        eventually(lambda: not marked("TEST_CLUSTER", self._mark), "the cluster's processes to end")

    def _launch(self, name, command):
        self.machines[name] = Node(name, command, self._env, self.folder / f"{name}.log")
        return self.machines[name]
