"""Compile caches reach spares and replacements, and only from holders of the job's secret."""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from phalanx_launcher.agent.compile_caches import CompileCaches
from phalanx_train.compat import features
from phalanx_train.ipc import artifacts
from phalanx_train.net.peers import PeerServer
from phalanx_train.util.aio import Runtime
from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually

COMPILE_TIME = 300
compiles = pytest.mark.skipif(bool(features.COMPILE_CACHES.missing), reason="this torch cannot hand over its caches")


def start(job, name, rank, *flags):
    """A node with a disk of its own."""
    (disk := job.folder / name).mkdir(exist_ok=True)
    conf = f"--rdzv-conf=is_host={name == 'a'}"
    return job.start(name, f"--node-rank={rank}", conf, *flags, TMPDIR=str(disk), TORCHINDUCTOR_CACHE_DIR=None)


def kernels(job, name):
    return set((job.folder / name).rglob("*.so"))


def finish(job):
    """Each rank's last word, by node."""
    return {point.node: point for point in job.points.wait("finished", 3, COMPILE_TIME)}


@compiles
@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("own", [False, True], ids=["default-folder", "scripts-folder"])
def test_a_spare_compiles_nothing_when_it_takes_over_and_the_bits_are_the_same(make_job, own):
    job = make_job()
    folder, spares_disk = ([job.folder / "own"], "own") if own else ([], "c")
    job.configure("inductor.py", *folder, nnodes=2, snapshot_every=2)
    hold = job.points.hold("step", step=5, epoch=1)
    for_two = "--nproc-per-node=2"
    start(job, "a", 0, for_two)
    member = start(job, "b", 1)
    job.points.wait("step", 3, COMPILE_TIME, step=5)
    if own:  # the same path is empty on another machine
        shutil.rmtree(*folder)
    spare = start(job, "c", 1000)
    eventually(lambda: spare.lines("compile caches"), "the spare's caches", COMPILE_TIME)
    assert spare.lines("loaded the compile caches")
    built = kernels(job, spares_disk)
    job.sealed(4)
    member.kill()
    hold.release()
    replacement = finish(job)["c"]
    assert (replacement.hits, replacement.misses) == (2, 0)
    assert kernels(job, spares_disk) == built

    undisturbed = make_job()
    undisturbed.configure("inductor.py", *folder, nnodes=1, nproc_per_node=3)
    undisturbed.start("a", "--rdzv-conf=is_host=True", TMPDIR=str(job.folder / "a"), TORCHINDUCTOR_CACHE_DIR=None)
    finish(undisturbed)
    assert job.digests() == undisturbed.digests()


@compiles
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_node_that_joins_after_the_fault_gets_them_for_a_cold_script_with_no_state(job):
    script = job.folder / "plain.py"
    script.write_text(
        "import os, sys, torch\n"
        f"sys.path.append({str(SCRIPTS)!r})\n"
        "from probe import point\n"
        "os.environ['TORCHINDUCTOR_CACHE_DIR'] = os.path.join(os.environ['TMPDIR'], str(os.getpid()))\n"
        "torch.compiler.reset()\n"
        "torch.compile(lambda x: x @ x)(torch.ones(3, 3))\n"
        "torch.compile(lambda x: x @ x @ x)(torch.ones(3, 3))\n"
        "counts = torch._dynamo.utils.counters['inductor']\n"
        "saved = torch.compiler.load_cache_artifacts(torch.compiler.save_cache_artifacts()[0])\n"
        "point('compiled', hits=counts['fxgraph_cache_hit'], saved=len(saved.inductor_artifacts))\n"
    )
    job.configure(script, nnodes=2, no_warm_start=True)
    job.points.hold("compiled")
    start(job, "a", 0)
    member = start(job, "b", 1)
    assert [each.hits for each in job.points.wait("compiled", 2, COMPILE_TIME)] == [0, 0]
    member.kill()
    start(job, "c", 1)
    (replacement,) = job.points.wait("compiled", 1, COMPILE_TIME, node="c")
    assert (replacement.hits, replacement.saved) == (2, 2)  # the script's own saving is unharmed


@contextlib.asynccontextmanager
async def two_members(givers_secret="secret", takers_secret="secret", givers_run="run", givers_env=()):
    """Two agents that both hold the vault key, in a job that has had a fault."""
    runtime, agents, members = Runtime(), [], []
    for node, secret, run in (("giver", givers_secret, givers_run), ("taker", takers_secret, "run")):
        listener = socket.create_server(("127.0.0.1", 0))
        me = SimpleNamespace(node=node, incarnation=node, host="127.0.0.1", port=listener.getsockname()[1])
        members.append(me)
        job = SimpleNamespace(key=run, epoch=2, members=members)
        view = SimpleNamespace(notifier=runtime.notifier, me=me, job=job, key="vault", is_member=True)
        name = f"phalanx-test-{secrets.token_hex(8)}"
        with mock.patch.dict(os.environ, givers_env if node == "giver" else ()):
            caches, peers = CompileCaches(view, name, secret), PeerServer(listener, node, runtime.tasks)
        peers.set_key(view.key)
        caches.serve(peers)
        runtime.tasks.spawn(caches.run())
        agents.append(SimpleNamespace(name=name, caches=caches))
    try:
        yield agents
    finally:
        await runtime.tasks.close()
    assert not runtime.error


async def give(agent, *contents):
    for content in contents:
        with contextlib.suppress(ConnectionError):
            await asyncio.to_thread(artifacts.offer, agent.name, artifacts.Name("k", chr(content[0]), 1), "", content)


async def take(agent, folder="/one"):
    loaded = []
    await asyncio.to_thread(artifacts.ask, agent.name, folder, loaded.append)
    return loaded


async def test_each_folder_gets_the_first_copy_of_each_of_the_other_nodes_artifacts_once():
    many = [bytes([number]) * 1000 for number in range(25)]
    async with two_members() as (giver, taker):
        await give(giver, *many, many[0] + b"from another rank")
        await give(taker, many[1] + b"its own")
        others = [many[0], *many[2:]]
        assert [await take(taker), await take(taker), await take(taker, "/two")] == [others, [], others]


@pytest.mark.parametrize(
    ("setting", "line"),
    [
        ({"givers_secret": "another"}, "refused compile caches from giver"),
        ({"givers_run": "another"}, "refused compile caches from giver"),
        ({"givers_secret": "", "takers_secret": ""}, "set PHALANX_SECRET"),
    ],
)
async def test_the_vault_key_alone_gets_no_artifact_loaded(caplog, setting, line):
    caplog.set_level(logging.INFO)
    async with two_members(**setting) as (giver, taker):
        await give(giver, b"a", b"b")
        assert await take(taker) == []
    assert caplog.text.count(line) == 1


async def test_what_was_compiled_for_other_vector_instructions_stays_behind(caplog):
    """torch would take it for a hit, and build it for another width, with wrong results."""
    caplog.set_level(logging.INFO)
    async with two_members(givers_env={"ATEN_CPU_CAPABILITY": "default"}) as (giver, taker):
        await give(giver, b"a", b"b")
        assert await take(taker) == []
    assert caplog.text.count("since its CPU has other vector instructions") == 1


async def test_bytes_that_changed_under_their_signature_are_refused():
    async with two_members() as (giver, taker):
        await give(giver, b"a good one", b"bad to be")
        giver.caches._data[artifacts.Name("k", "b", 1)] = b"bad today"
        assert await take(taker) == [b"a good one"]


async def test_what_is_over_the_limit_stays_behind(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(artifacts, "MAX_BYTES", 3 << 20)
    first, second, third = b"a" * (2 << 20), b"b" * (2 << 20), b"c" * (1 << 20)
    async with two_members() as (giver, taker):
        await give(giver, first, second, third)
        assert await take(taker) == [first, third]
    assert caplog.text.count("over 3 MiB") == 1
