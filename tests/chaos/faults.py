"""Each fault is a context: it strikes on entry, and is mended on exit. It yields its `Effect`."""

import contextlib
import signal
from enum import Enum, auto

import psutil

from phalanx_train.protocol.trials import is_held
from tests.chaos.arena import CLOSE_POLL, LEASE_TTL
from tests.partitions.network import STORE

fault = contextlib.contextmanager


class Effect(Enum):
    MISSED = auto()  # there was nothing to strike, so it does not count
    STRUCK = auto()
    ENDS_THE_EPOCH = auto()


def effect(struck=True, ends=False):
    return Effect.MISSED if not struck else Effect.ENDS_THE_EPOCH if ends else Effect.STRUCK


def hit(process, number):
    """Says whether there was such a process."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process) and not process.send_signal(number)
    return False


def silence(arena, name, loses_its_lease=True):
    """The effect of a node's silence: for about a lease at most, or until the job has done without it."""
    is_member = name in arena.members()
    if arena.rng.random() < 0.5 or not (is_member or loses_its_lease):
        arena.pause(1.3 * LEASE_TTL)
        return Effect.STRUCK
    if not is_member:
        arena.until(lambda view: arena.job.named(name) not in view.live, "the spare's lease to expire")
    return effect(ends=is_member)


@contextlib.contextmanager
def recovering(arena):
    """Keeps the next epoch from its first step. Yields its view, and a test of whether that was in time."""
    hold = arena.job.points.hold("restored", epoch=arena.view.job.epoch + 1)
    try:
        view = arena.moves_on(CLOSE_POLL)
        yield view, lambda: not arena.job.points.seen("step", epoch=view.job.epoch)
    finally:
        hold.release()


@fault
def kill_worker(arena):
    yield effect(hit(arena.worker(arena.any_member()), signal.SIGKILL), ends=True)


@fault
def freeze_worker(arena):
    yield effect(hit(arena.worker(arena.any_member()), signal.SIGSTOP), ends=True)


def order(arena, name, word):
    """Tell a node's worker to `crash` or to `spin`, after its next step."""
    arena.job.points.hold("step", epoch=arena.view.job.epoch, node=name).release(word)


@fault
def crash_worker(arena):
    order(arena, arena.any_member(), "crash")
    yield Effect.ENDS_THE_EPOCH


@fault
def hang_worker(arena):
    """Until the hang is found, or another worker dies. In place, it is not quiet in time."""
    order(arena, name := arena.any_member(), "spin")
    if arena.rng.random() < 0.5:
        arena.pause(1)
        hit(arena.worker(arena.rng.choice([each for each in arena.members() if each != name])), signal.SIGKILL)
    yield Effect.ENDS_THE_EPOCH


@fault
def kill_worker_and_standbys(arena):
    zygote = arena.zygote(arena.any_member())
    yield effect(sum(hit(child, signal.SIGKILL) for child in zygote.children()), ends=True)


@fault
def kill_zygote(arena):
    name = arena.any_node()
    yield effect(hit(arena.zygote(name), signal.SIGKILL), ends=name in arena.members())


@fault
def freeze_zygote(arena):
    name = arena.any_node()
    yield effect(hit(arena.zygote(name), signal.SIGSTOP), ends=name in arena.members())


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
    """Its agent alone, or all of it."""
    node = arena.nodes[name := arena.any_node()]
    node.freeze(whole=arena.rng.random() < 0.5)
    yield silence(arena, name)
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
    arena.pardon()
    yield effect(arena.operate("drain", name, "--no-wait"), ends=True)
    assert arena.operate("drain", name, "--undo")


@fault
def restart(arena):
    """A second fault can fail the new code's trial, and the job then waits for another restart."""
    assert arena.operate("restart", "--no-wait")
    yield Effect.ENDS_THE_EPOCH
    while is_held(arena.until(lambda view: is_held(view.job) or not view.job.on_trial, "the trial's end").job):
        assert arena.operate("restart", "--no-wait")
        arena.until(lambda view: not is_held(view.job), "another trial")


@fault
def stop(arena):
    """By `phalanx stop`, or SIGTERM to every agent; and then a relaunch, which may lose no step."""
    reached = arena.newest_step()
    if arena.rng.random() < 0.5:
        assert arena.operate("stop")
    else:
        for node in arena.nodes.values():
            node.agent.terminate()
    assert (codes := [node.exit_code() for node in arena.nodes.values()]) == [1] * len(codes), codes
    arena.relaunch(reached)
    yield Effect.STRUCK


@fault
def kill_every_node(arena):
    """And relaunch from the cold tier, before or after their leases expire."""

    def written():
        return [int(each.parent.name.split("-")[1]) for each in arena.cold.glob("step-*/manifest.json")]

    arena.until(lambda _: written(), "a cold checkpoint")
    floor = max(written())
    for node in arena.nodes.values():
        node.kill()
    arena.pause(2 * LEASE_TTL)
    arena.relaunch(floor)
    yield Effect.STRUCK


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
    """From the store, from its peers, or from both."""
    name = arena.any_node()
    peers = [other for other in arena.names if other != name]
    others = arena.rng.choice([[STORE], peers, [STORE, *peers]])
    arena.tell(f"  {name} from {', '.join(others)}")
    arena.network.cut(name, *others)
    yield silence(arena, name, loses_its_lease=STORE in others)
    arena.network.heal()


@fault
def kill_newcomer(arena):
    """A spare that has just been given ranks holds no copy that the job could not do without."""
    with recovering(arena) as (view, in_time):
        newcomers = sorted(set(arena.members(view)) - set(arena.members()))[:1]
        for name in newcomers:
            arena.nodes[name].kill()
        struck = newcomers and in_time()
    yield effect(struck)
    for name in newcomers:
        arena.start(name)


@fault
def kill_a_starting_worker(arena):
    with recovering(arena) as (view, in_time):
        name, epoch = arena.rng.choice(arena.members(view)), view.job.epoch
        arena.until(lambda now: now.job.epoch > epoch or arena.job.points.seen("start", epoch=epoch), "a start")
        arena.pause(0.2)
        struck = arena.nodes[name].running and hit(arena.worker(name), signal.SIGKILL) and in_time()
    yield effect(struck)


ALONE = [
    *[kill_worker] * 3,
    *[kill_node, freeze_node, partition] * 2,
    *[freeze_worker, kill_zygote, freeze_zygote, kill_agent, notice, drain, kill_etcd_member, freeze_etcd],
    *[crash_worker, hang_worker, kill_worker_and_standbys, restart, stop, stop, kill_every_node],
]
DURING_A_RECOVERY = [kill_a_starting_worker, kill_a_starting_worker, kill_newcomer, kill_etcd_member, freeze_etcd]


def possible_in(arena):
    needs = {partition: arena.network, stop: arena.cold, kill_every_node: arena.cold}
    return [kind for kind in ALONE if needs.get(kind, True)]
