"""A real job of three ranks and two spares, on three etcd members, and what must hold of it between faults."""

import contextlib
import time

import psutil

from phalanx_train.checkpoint.vault import SLOTS_PER_RANK
from phalanx_train.protocol.records import Phase
from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually, tool

NAMES, RANKS = "abcde", 3
LEASE_TTL, HANG_TIMEOUT = 3, 6
STEP_SECONDS = 0.05
_MAX_DESCRIPTORS, _MAX_GROWTH = 150, 30 << 20  # of an agent
_MAX_BUFFERS = SLOTS_PER_RANK * RANKS + 2  # and those that a spare has at hand


class Arena:
    def __init__(self, job, etcd, network, rng):
        """Without a `network`, the nodes are on loopback and cannot be cut off."""
        self.job, self.etcd, self.network, self.rng = job, etcd, network, rng
        self.nodes, self._first_memory = {}, {}
        flags = {"lease_ttl": LEASE_TTL, "hang_timeout": HANG_TIMEOUT, "max_restarts": 100_000}
        job.configure("endless.py", STEP_SECONDS, nnodes=RANKS, snapshot_every=rng.choice([1, 2, 5]), **flags)
        for name in NAMES:
            self.start(name)
        self.settle()

    def start(self, name):
        self.nodes[name] = self.network.start(self.job, name) if self.network else self.job.start(name)

    def members(self, view=None):
        return [member.node[0] for member in (view or self.view).job.members]

    def any_node(self):
        """Mostly a member."""
        return self.rng.choice([*NAMES, *self.members() * 3])

    def zygote(self, name):
        return next(iter(self.nodes[name].agent.children()), None)

    def worker(self, name):
        started = self.job.points.seen("start", node=name)
        ours = self.nodes[name].agent.children(recursive=True)
        return next((process for process in ours if started and process.pid == started[-1].pid), None)

    def pause(self, longest):
        time.sleep(self.rng.uniform(0, longest))

    def moves_on(self):
        """Wait for the next epoch's Commit."""
        return self.job.until(lambda view: view.job.epoch > self.view.job.epoch, "another epoch")

    def settle(self):
        """Wait until every node is there, and the job has sealed a further step. So it has not hung."""
        for name, node in self.nodes.items():
            assert node.running, f"{name} has exited with {node.exit_code()}"
        whole = self.job.until(self._is_whole, "every node to be back")
        before = whole.seals[0].checkpoint

        def trains(view):
            return self._is_whole(view) and view.seals[0].checkpoint.step > before.step

        self.view = self.job.until(trains, "a further seal")
        eventually(lambda: not self._orphans(), "orphans to end", timeout=10)
        for node in self.nodes.values():
            self._check_for_leaks(node)

    def finish(self):
        """End the job a few steps on, and return that step."""
        last = max(point.step for point in self.job.points.seen("step")) + 20
        self.job.points.hold("step", step=last).release("end")
        assert [node.exit_code() for node in self.nodes.values()] == [0] * len(NAMES)
        return last

    def _is_whole(self, view):
        job = view.job
        present = len(view.live) == len(NAMES) and all(view.report(member) for member in job.members)
        current = view.seals and view.seals[0].checkpoint.epoch == job.epoch
        return present and current and job.phase is Phase.RUN and not job.move

    def _orphans(self):
        processes = self.job.processes()
        agents = [node.agent for node in self.nodes.values()]
        ours = {process for agent in agents for process in (agent, *agent.children(recursive=True))}
        return [process for process in processes if process not in ours and process.is_running()]

    def _check_for_leaks(self, node):
        memory = node.agent.memory_full_info().uss - self._first_memory.setdefault(
            node, node.agent.memory_full_info().uss
        )
        assert memory < _MAX_GROWTH, f"{node.name}'s agent has grown by {memory >> 20} MiB"
        assert node.agent.num_fds() < _MAX_DESCRIPTORS, f"{node.name}'s agent has {node.agent.num_fds()} descriptors"
        assert len(node.shard_buffers()) <= _MAX_BUFFERS, f"{node.name}'s agent has too many buffers"


def undisturbed_digests(job, steps):
    """Under torchrun, where State only counts."""
    job.points.hold("step", step=steps).release("end")
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    assert job.launch("torchrun", [tool("torchrun"), *flags, SCRIPTS / "endless.py", 0]).exit_code(600) == 0
    return job.digests()


def send(process, number):
    """Says whether there was such a process."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process) and not process.send_signal(number)
    return False
