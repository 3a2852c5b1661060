"""Each fault is a context: it strikes on entry, and is mended on exit. It yields its `Effect`."""

import contextlib
import signal
from enum import Enum, auto

from tests.chaos.arena import CLOSE_POLL, LEASE_TTL, NAMES, send
from tests.partitions.network import STORE

fault = contextlib.contextmanager


class Effect(Enum):
    MISSED = auto()  # there was nothing to strike, so it does not count
    STRUCK = auto()
    ENDS_THE_EPOCH = auto()


def effect(struck=True, ends=False):
    return Effect.MISSED if not struck else Effect.ENDS_THE_EPOCH if ends else Effect.STRUCK


@fault
def kill_worker(arena):
    yield effect(send(arena.worker(arena.any_member()), signal.SIGKILL), ends=True)


@fault
def freeze_worker(arena):
    yield effect(send(arena.worker(arena.any_member()), signal.SIGSTOP), ends=True)


@fault
def kill_zygote(arena):
    name = arena.any_node()
    yield effect(send(arena.zygote(name), signal.SIGKILL), ends=name in arena.members())


@fault
def freeze_zygote(arena):
    name = arena.any_node()
    yield effect(send(arena.zygote(name), signal.SIGSTOP), ends=name in arena.members())


@fault
def kill_node(arena):
    arena.nodes[name := arena.any_node()].kill()
    yield effect(ends=name in arena.members())
    arena.start(name)


@fault
def kill_agent(arena):
    node = arena.nodes[name := arena.any_node()]
    node.agent.kill()
    node.exit_code()
    yield effect(ends=name in arena.members())
    arena.start(name)


@fault
def freeze_node(arena):
    """Its agent alone, or all of it; for less than the lease, or until it has been replaced."""
    node = arena.nodes[name := arena.any_node()]
    node.freeze(whole=arena.rng.random() < 0.5)
    if brief := arena.rng.random() < 0.5:
        arena.pause(1.3 * LEASE_TTL)
    yield effect(ends=not brief and name in arena.members())
    node.thaw()


@fault
def notice(arena):
    node = arena.nodes[name := arena.any_member()]
    node.agent.terminate()
    yield Effect.ENDS_THE_EPOCH
    assert node.exit_code() in (75, 1), "1 is for a node that had just become a spare"
    arena.start(name)


@fault
def drain(arena):
    name = arena.job.named(arena.any_member())
    for concern in arena.view.job.barred:  # or quarantines would soon leave it nowhere to go
        arena.operate("drain", concern.node, "--undo")
    yield effect(arena.operate("drain", name, "--no-wait"), ends=True)
    assert arena.operate("drain", name, "--undo")


@fault
def kill_etcd_member(arena):
    member = arena.rng.choice([arena.etcd.leader(), 0, 1, 2])
    arena.etcd.kill(member)
    arena.pause(LEASE_TTL)
    yield Effect.STRUCK
    arena.etcd.start(member)


@fault
def freeze_etcd(arena):
    """One member, or too many for a quorum."""
    members = arena.rng.sample(range(3), arena.rng.choice([1, 1, 2, 3]))
    arena.tell(f"  members {members}")
    arena.etcd.freeze(*members)
    arena.pause(1.5 * LEASE_TTL)
    arena.etcd.thaw(*members)
    yield Effect.STRUCK


@fault
def partition(arena):
    """From the store, from its peers, or from both; briefly, or until the epoch has ended."""
    name = arena.any_node()
    peers = [other for other in NAMES if other != name]
    others = arena.rng.choice([[STORE], peers, [STORE, *peers]])
    arena.tell(f"  {name} from {', '.join(others)}")
    arena.network.cut(name, *others)
    if brief := arena.rng.random() < 0.5:
        arena.pause(1.3 * LEASE_TTL)
    yield effect(ends=not brief and name in arena.members())
    arena.network.heal()


@fault
def kill_newcomer(arena):
    """A spare that has just been given ranks holds no copy that the job could not do without."""
    newcomers = sorted(set(arena.members(arena.moves_on(CLOSE_POLL))) - set(arena.members()))[:1]
    for name in newcomers:
        arena.nodes[name].kill()
    yield effect(newcomers)
    for name in newcomers:
        arena.start(name)


@fault
def kill_a_starting_worker(arena):
    name = arena.rng.choice(arena.members(view := arena.moves_on(CLOSE_POLL)))
    arena.until(
        lambda now: now.job.epoch > view.job.epoch or arena.job.points.seen("start", epoch=view.job.epoch), "a start"
    )
    arena.pause(0.2)
    yield effect(arena.nodes[name].running and send(arena.worker(name), signal.SIGKILL))


ALONE = [
    *[kill_worker] * 3,
    *[kill_node, freeze_node, partition] * 2,
    *[freeze_worker, kill_zygote, freeze_zygote, kill_agent, notice, drain, kill_etcd_member, freeze_etcd],
]
DURING_A_RECOVERY = [kill_a_starting_worker, kill_a_starting_worker, kill_newcomer, kill_etcd_member, freeze_etcd]
