"""Recovering in place over and over costs no descriptor, thread or memory."""

import os
import signal

import psutil
import pytest

from tests.in_place.jobs import assert_exact, launch, set_ups, stayed

SETTLED = 20  # recoveries, after which caches are full
# The store's client keeps as many connections as it has ever had requests at once, which is a matter of timing. Fewer
# than ten tasks make requests, one at a time, and the agent that serves the store has both ends and a listener.
STORE_SOCKETS = 2 * 10 + 1


@pytest.mark.campaign
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("kind", "recoveries"), [("ddp", 200), ("tp", 40), ("compiled", 40)])
def test_many_recoveries_in_a_row_leave_a_survivor_and_its_agent_as_they_were(job, bits_of, kind, recoveries):
    steps, grid = 3 * recoveries + 3, {"tp": 2} if kind == "tp" else {}
    places = ("backward", "step")
    holds = [job.points.hold(places[n % 2], epoch=n, step=3 * n, rank=2 + n // 2 % 2) for n in range(1, recoveries + 1)]
    (node,) = launch(job, kind, "workers", members="a", nproc_per_node=4, steps=steps, max_restarts=recoveries, **grid)
    agents = []
    for hold in holds:
        victim = hold.reached()
        zygote = psutil.Process(victim.pid).parent()
        to_store = node.connections(int(job.endpoint.rpartition(":")[2]))
        assert 0 < to_store <= STORE_SOCKETS
        others = node.agent.num_fds() - len(node.shard_buffers()) - to_store
        agents.append((others, zygote.num_fds(), len(zygote.children())))
        os.kill(victim.pid, signal.SIGKILL)

    assert_exact(job, bits_of(kind, steps=steps, **grid), node)
    assert stayed(job) == {0, 1}
    assert set_ups(job)["a"] <= 4 + recoveries // 10, "a fork takes the rank, unless its worker dies too soon"
    for rank in (0, 1):
        entries = job.points.seen("entered", rank=rank)[SETTLED:]
        first, last = entries[:10], entries[-10:]
        print(f"rank {rank}:", *((each.fds, each.threads, each.memory >> 10) for each in (entries[0], entries[-1])))
        assert min(each.fds for each in last) <= min(each.fds for each in first)
        assert min(each.threads for each in last) <= min(each.threads for each in first)
        assert min(each.memory for each in last) - min(each.memory for each in first) < 4 << 20
    for early, late in zip(zip(*agents[SETTLED:][:10], strict=True), zip(*agents[-10:], strict=True), strict=True):
        assert min(late) <= max(early)
