"""A node that comes back, long after the job has gone on without it."""

import asyncio

from phalanx_train.net.address import Address
from tests.harness.machine import eventually
from tests.harness.relay import Relay
from tests.worker.inline import configure

# Under DDP the zombie would fail sooner, as it compares checksums through its old epoch's store.
WITHOUT_DDP = """
    state = phalanx.State(model=model, optim=optim)
    for step in range(state.step + 1, 20):
        train()
        point("step", step=step)
        state.commit()
"""


async def test_a_zombie_that_cannot_reach_the_store_is_stopped_by_the_vault_that_it_writes_to(etcd, make_job):
    job, loop = make_job(etcd.endpoint), asyncio.get_running_loop()

    def play(relay):
        before = job.points.hold("step", epoch=1, step=6, rank=1)
        job.points.hold("step", epoch=1, step=7)  # where the zombie would stay for ever
        later = job.points.hold("step", epoch=2, step=7)
        configure(job, WITHOUT_DDP, 1, nnodes=2, snapshot_every=1, lease_ttl=3)
        job.start("a", "--node-rank=0")
        b = job.start("b", "--node-rank=1", f"--rdzv-endpoint=etcd://{relay.address}")
        job.start("c", "--node-rank=9")
        zombie = before.reached().pid
        job.sealed(5)
        b.freeze()
        loop.call_soon_threadsafe(relay.cut)
        later.reached(2)
        seals = job.sealed(6).seals
        b.thaw()
        before.release()

        eventually(lambda: zombie not in {process.pid for process in job.processes()}, "the zombie to be killed")
        assert job.named("b") not in job.view().agents and job.view().seals == seals

    async with Relay(Address("127.0.0.1", etcd.ports[0])) as relay:
        await asyncio.to_thread(play, relay)


def test_a_zombie_that_thaws_after_the_verdict_gets_no_chance_to_save(etcd, make_job):
    job = make_job(etcd.endpoint)
    script = job.folder / "saves.py"
    script.write_text(
        "import os, pathlib, signal\n"
        "if os.environ['PHALANX_EPOCH'] == '1':\n"
        "    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "    pathlib.Path('model').write_text('started')\n"
        "    signal.sigwait([signal.SIGTERM])\n"
        "pathlib.Path('model').write_text('epoch ' + os.environ['PHALANX_EPOCH'])\n"
    )
    model = job.folder / "model"
    job.configure(script, lease_ttl=2, no_warm_start=True)
    a = job.start("a")
    eventually(model.exists, "the first worker")
    b = job.start("b")
    b.says("standing by")
    a.freeze(whole=False)
    assert b.exit_code() == 0
    a.thaw()

    assert a.exit_code() == 0
    assert model.read_text() == "epoch 2"
