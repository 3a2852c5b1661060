import contextlib
import os
import random
import socket
import subprocess

import pytest

from phalanx_train.ipc.link import socket_address
from tests.chaos import arena as arenas
from tests.chaos.arena import Arena
from tests.chaos.workloads import RESTARTS

pytestmark = pytest.mark.campaign


def test_the_arena_finds_orphans_leaks_and_hangs_but_waits_for_imports(etcd, make_job, monkeypatch):
    with Arena(make_job(etcd.endpoint), etcd, None, RESTARTS, random.Random(0), print) as arena:
        arena.begin()
        spare = min(set(arena.names) - set(arena.members()))
        worker_server = next(
            each.laddr for each in arena.nodes[spare].agent.net_connections("unix") if "@phalanx" in each.laddr
        )
        monkeypatch.setattr(arenas, "_TIDYING", 1)

        with (
            subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, env=os.environ | {"TEST_POINTS": arena.job.points.address}
            ) as orphan,
            pytest.raises(AssertionError, match=f"left behind: .*pid={orphan.pid}"),
        ):
            arena.settle()

        with monkeypatch.context() as patch, pytest.raises(AssertionError, match=r"left behind: .*agent's buffers"):
            patch.setitem(arenas._LIMITS, "agent's buffers", 1)
            arena.settle()
        assert arena.peaks["agent's connections to etcd"] > 0

        with contextlib.ExitStack() as leak, pytest.raises(AssertionError, match=f"{spare}: .*growth in descriptors"):
            for _ in range(20):  # callers that say nothing, whom its worker server waits for
                leak.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)).connect(
                    socket_address(worker_server[1:])
                )
            arena.settle()

        arena.zygote(spare).kill()
        arena.until(lambda view: not all(agent.warm for agent in view.live.values()), "the zygote's death")
        monkeypatch.setattr(arenas, "TIMEOUT", 1)  # less than the imports take
        arena.until(lambda view: all(agent.warm for agent in view.live.values()), "its successor")
        with pytest.raises(AssertionError, match="waited 1 s for another epoch"):
            arena.until(lambda view: False, "another epoch")
