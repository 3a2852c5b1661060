"""A real job on three etcd members, and what must hold of it between faults."""

import asyncio
import contextlib
import os
import threading
import time
from pathlib import Path

import psutil

from phalanx_launcher.cli.main import run_operator
from phalanx_launcher.util.jobs import view_of
from phalanx_train.checkpoint.vault import SLOTS_PER_RANK
from phalanx_train.errors import PhalanxError
from phalanx_train.protocol.records import Phase
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.types import StoreUnavailableError
from tests.harness.forked import OWN_SESSION
from tests.harness.machine import TIMEOUT, eventually

LEASE_TTL, HANG_TIMEOUT, COLD_EVERY = 3, 6, 10
REST, SPRINT = 0.25, 0.1  # seconds: between steps, and without that before a fault
_POLL, CLOSE_POLL = 0.3, 0.1  # seconds; the second, where a fault is to land in a recovery
_WITH_IMPORTS = 180  # seconds: on a busy machine, a new zygote alone can take a minute
_TIDYING = 15  # seconds in which what a recovery leaves behind must go
_LIMITS = {
    "agent's descriptors": 150,
    "agent's threads": 150,
    "agent's buffers": SLOTS_PER_RANK * 3 + 2,  # and those that a spare has at hand
    "agent's connections to etcd": 24,  # its client keeps idle ones to each member for a while
    "zygote's descriptors": 150,
    "zygote's children": 4,  # a worker, two standbys and a trial import
    "agent's growth in MiB": 30,
    # Since it was first seen with the same duties, and besides its buffers and connections to etcd:
    "agent's growth in descriptors": 12,
    "agent's growth in threads": 8,
}


class Arena(contextlib.ExitStack):
    def __init__(self, job, etcd, network, workload, rng, tell):
        """Without a `network`, the nodes are on loopback and cannot be cut off."""
        super().__init__()
        self.job, self.etcd, self.network, self.rng, self.tell = job, etcd, network, rng, tell
        self.workload, self.names = workload, workload.names
        self.cold = job.folder / "cold" if rng.random() < 0.5 else None
        self.nodes, self.peaks, self._at_first = {}, {}, {}
        self._floors = {}  # by epoch: a step behind which later epochs may not begin

    def begin(self):
        self._loop, self._endpoint = self.enter_context(asyncio.Runner()), Endpoint.parse(self.job.endpoint)
        self._store = self._loop.run(self._connect())
        self.callback(lambda: self._loop.run(self._store.close()))
        flags = {"lease_ttl": LEASE_TTL, "hang_timeout": HANG_TIMEOUT, "max_restarts": 100_000}
        self.job.env[OWN_SESSION] = "1"
        self._rest = self.job.points.hold("rest")
        self._rest.release()
        workload = self.workload
        flags |= {"nnodes": f"2:{workload.ranks}" if workload.resizes else workload.ranks}
        flags |= {"snapshot_every": self.rng.choice([1, 2, 5])}
        flags |= {"cold_dir": self.cold, "cold_every": COLD_EVERY} if self.cold else {}
        self.tell(f"{workload}, with {flags}")
        self.job.configure(workload.entry(self.job.folder), REST, *workload.habits, **flags)
        for name in self.names:
            self.start(name)
        self.settle()

    def start(self, name):
        self.nodes[name] = self.network.start(self.job, name) if self.network else self.job.start(name)

    def relaunch(self, floor):
        """Start every node again, once all have gone. The job may not go back behind the step `floor`."""
        self._floors[self.job.view().job.epoch] = floor
        for name in self.names:
            self.start(name)
        self.job.until(lambda view: not view.job.phase.final, "the relaunch")
        self.moves_on()

    def newest_step(self):
        return max(point.step for point in self.job.points.seen("step", epoch=self.view.job.epoch))

    def pardon(self):
        """Or quarantines would soon leave the job nowhere to go, and keep it from growing."""
        job = self.until(lambda _: True, "the store").job
        for node in {each.node for each in (*job.barred, *job.strikes)} - {"", *job.unreachable}:
            self.operate("drain", node, "--undo")

    def members(self, view=None):
        return [member.node[0] for member in (view or self.view).job.members]

    def any_member(self):
        return self._choose(self.members())

    def any_node(self):
        """Mostly a member."""
        return self._choose([*self.names, *self.members() * 3])

    def zygote(self, name):
        return next(iter(self.nodes[name].agent.children()), None)

    def worker(self, name):
        started = self.job.points.seen("start", node=name)
        ours = self.nodes[name].agent.children(recursive=True)
        return next((process for process in ours if started and process.pid == started[-1].pid), None)

    def operate(self, *arguments):
        """Says whether `phalanx` took the order."""
        try:
            return not run_operator([*arguments, f"--rdzv-endpoint={self.job.endpoint}", f"--rdzv-id={self.job.id}"])
        except PhalanxError as refusal:
            if "nowhere to go" not in str(refusal):
                raise
            return False

    def pause(self, longest):
        time.sleep(self.rng.uniform(0, longest))

    def until(self, condition, what, interval=CLOSE_POLL):
        """As `Job.until`, but over one connection, and with more time while a zygote is doing its imports."""
        deadline = time.monotonic() + TIMEOUT

        def probe():
            nonlocal deadline
            assert time.monotonic() < deadline, f"waited {TIMEOUT} s for {what}"
            assert any(node.running for node in self.nodes.values()), f"every agent ended before {what}"
            with contextlib.suppress(PhalanxError, StoreUnavailableError):
                view = self._loop.run(view_of(self._store, self._endpoint, self.job.id))
                assert not view.job.phase.final, f"the job ended before {what}: {view.job.reason}"
                if not all(agent.warm for agent in view.live.values()):
                    deadline = time.monotonic() + TIMEOUT
                return view if condition(view) else None
            return None

        return eventually(probe, what, _WITH_IMPORTS, interval)

    def aim(self):
        """Workers mostly rest, to spare the machine. A fault should find them in a step, a snapshot or a seal."""
        if self.workload.resizes:  # each failure of a node doubles the wait before the job grows onto it
            self.pardon()
        self.view = self._whole()
        self._rest.release("sprint")
        threading.Timer(REST + 1.5 * SPRINT, self._rest.release).start()
        time.sleep(REST)
        self.pause(SPRINT)

    def moves_on(self, interval=_POLL):
        """Wait for the next epoch's Commit."""
        return self.until(lambda view: view.job.epoch > self.view.job.epoch, "another epoch", interval)

    def settle(self):
        """Wait until every node is there, and the job has sealed a further step. So it has not hung."""
        for name, node in self.nodes.items():
            assert node.running, f"{name} has exited with {node.exit_code()}"
        before = self._whole().seals[0].checkpoint

        def trains(view):
            return self._is_whole(view) and view.seals[0].checkpoint.step > before.step

        self.view = self.until(trains, "a further seal", _POLL)
        self._floors[self.view.job.epoch] = self.view.seals[0].checkpoint.step
        assert len(self.view.seals) <= 2, f"the store keeps {len(self.view.seals)} seals"
        # A zygote reaps nothing while it preloads a framework.
        patience = _WITH_IMPORTS if self.workload.has_framework else _TIDYING
        for find in (self._orphans, self._leaks):
            with contextlib.suppress(AssertionError):
                eventually(lambda: not find(), "tidiness", patience, _POLL)  # noqa: B023
                continue
            assert not (found := find()), f"left behind: {found}"

    def finish(self):
        """End the job a few steps on."""
        last = max(point.step for point in self.job.points.seen("step")) + 20
        self.job.points.hold("step", step=last).release("end")
        self._rest.release("sprint")
        assert (codes := [node.exit_code() for node in self.nodes.values()]) == [0] * len(self.names), codes
        ends = {point.rank: point.digest for point in self.job.points.seen("step", step=last)}
        assert self.job.digests() == ends and len(ends) == self.workload.ranks
        # A job that went back to the start would end with the right bits, too.
        for point in self.job.points.seen("restored"):
            _, floor = max((each for each in self._floors.items() if each[0] < point.epoch), default=(0, 0))
            assert point.step >= floor, f"epoch {point.epoch} restored step {point.step}, and {floor} was saved"

    async def _connect(self):
        return self._endpoint.client(1)

    def _choose(self, names):
        name = self.rng.choice(names)
        self.tell(f"  on {name}, with {''.join(self.members())} in epoch {self.view.job.epoch}")
        return name

    def _whole(self):
        def is_shunning(view):
            job = view.job
            return self.workload.resizes and job.phase is Phase.RUN and len(job.barred) > len(job.unreachable)

        for _ in self.names:
            view = self.until(lambda view: self._is_whole(view) or is_shunning(view), "every node to be back", _POLL)
            if self._is_whole(view):
                return view
            self.pardon()
        raise AssertionError(f"the job keeps barring nodes: {view.job.barred}")

    def _is_whole(self, view):
        job = view.job
        present = (len(view.live), sum(bool(view.report(member)) for member in job.members))
        present = present == (len(self.names), self.workload.ranks)
        current = view.seals and view.seals[0].checkpoint.epoch == job.epoch
        return present and current and job.phase is Phase.RUN and not job.move

    def _orphans(self):
        """What is under no agent, what nobody has reaped, and the workers of epochs that are over.

        One that has left its function may wait on a spare, as its standby.
        """
        processes = self.job.processes()
        agents = [node.agent for node in self.nodes.values()]
        ours = {process for agent in agents for process in (agent, *agent.children(recursive=True))}
        epochs = {point.pid: point.epoch for point in self.job.points.seen("start")}
        for point in self.job.points.seen("left"):
            if epochs.get(point.pid) == point.epoch and point.node not in self.members():
                del epochs[point.pid]

        def is_left_over(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process not in ours or process.status() == psutil.STATUS_ZOMBIE:
                    return process.is_running()
                is_worker = process not in agents and process.parent() not in agents  # pids come round again
                return is_worker and epochs.get(process.pid, self.view.job.epoch) < self.view.job.epoch
            return False

        return list(filter(is_left_over, {*processes, *ours}))

    def _leaks(self):
        found = []
        for name, node in self.nodes.items():
            for what, amount in self._usage(name, node).items():
                self.peaks[what] = max(self.peaks.get(what, 0), amount)
                if amount > _LIMITS[what]:
                    found.append(f"{name}: {what} {amount}, with {_processes(node)} and {_descriptors(node)}")
        return found

    def _usage(self, name, node):
        descriptors, threads, buffers = node.agent.num_fds(), node.agent.num_threads(), len(node.shard_buffers())
        usage = {"agent's descriptors": descriptors, "agent's threads": threads, "agent's buffers": buffers}
        part = name in self.members(), name == self.members()[0], self.job.named(name) in self.view.job.engines
        part += (any(keeper.node == self.job.named(name) for keeper in self.view.job.keepers),)
        endpoint = Endpoint.parse((self.network or self.job).endpoint)
        usage["agent's connections to etcd"] = pooled = node.connections(*(each.port for each in endpoint.members))
        memory, others = node.agent.memory_full_info().uss >> 20, descriptors - 2 * buffers - pooled
        for what, amount in {"MiB": memory, "descriptors": others, "threads": threads}.items():
            key = (node, what) if what == "MiB" else (node, what, part)
            usage[f"agent's growth in {what}"] = amount - self._at_first.setdefault(key, amount)
        with contextlib.suppress(psutil.NoSuchProcess):
            if zygote := self.zygote(name):
                usage |= {"zygote's descriptors": zygote.num_fds(), "zygote's children": len(zygote.children())}
        return usage


def _processes(node):
    """What its agent has started, each with its parent, session and priority."""
    found = []
    for each in node.agent.children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            found.append(f"{each} of {each.ppid()}, in session {os.getsid(each.pid)}, nice {each.nice()}")
    return "; ".join(found)


def _descriptors(node):
    """What its agent's descriptors are, with the ports and the state of each TCP socket."""
    folder, found = Path(f"/proc/{node.agent.pid}"), []
    rows = (line.split() for line in (folder / "net/tcp").read_text().splitlines()[1:])
    sockets = {f"socket:[{row[9]}]": f"{int(row[1][-4:], 16)}>{int(row[2][-4:], 16)}/{row[3]}" for row in rows}
    for fd in (folder / "fd").iterdir():
        with contextlib.suppress(OSError):
            found.append(sockets.get(target := str(fd.readlink()), target))
    return " ".join(sorted(found))
