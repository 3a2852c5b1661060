"""Machines that share nothing, on the embedded store and with no set-up."""

import asyncio
import contextlib
import functools
import os
import subprocess

import pytest

from phalanx_train.checkpoint.transfer import ShardClient
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.net.peers import Pool
from phalanx_train.store import secret
from tests.harness.machine import TIMEOUT, tool
from tests.partitions.network import Network


@pytest.fixture
def network(job):
    """Host `a` has the harness's home, and the store."""
    with Network() as made:
        try:
            made.build("abcsx")
        except PermissionError:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("making network namespaces needs root")
        job.view = functools.partial(made.call, "a", job.view)
        job.endpoint = made.endpoint = f"{made.ip('a')}:29400"
        yield made


def home(job, name):
    (job.folder / name).mkdir(exist_ok=True)
    return str(job.folder / name)


async def fetch(view, key):
    with contextlib.closing(Pool(key)) as pool:
        return await ShardClient(Vault(), pool).fetch(view.job.members[1], view.job.epoch, 1, view.seals[0].checkpoint)


@pytest.mark.slow
def test_a_job_forms_and_recovers_across_homes_and_another_home_gets_nothing(job, network):
    first, second = job.points.hold("step", epoch=1, step=3), job.points.hold("step", epoch=2, step=5)
    job.configure("count.py", 7, nnodes=3, snapshot_every=1, no_warm_start=True)
    b = network.start(job, "b", HOME=home(job, "b"))
    c = network.start(job, "c", HOME=str(job.folder / "missing"))
    a = network.start(job, "a")
    first.reached(3)
    view, stranger = job.sealed(2), home(job, "x")
    for node in (a, b, c):
        sockets = network.call(node.name, subprocess.check_output, [tool("ss"), "-Hltn"]).decode().splitlines()
        assert {line.split()[3].rpartition(":")[0] for line in sockets} == {network.ip(node.name)}

    x = network.start(job, "x", HOME=stranger)
    assert x.exit_code() == 2
    assert "needs its secret: copy ~/.phalanx/secret from the store's host" in x.says("error")
    for command in (["drain", job.named("b")], ["status"]):
        command = [tool("phalanx"), *command, f"--rdzv-endpoint={job.endpoint}", f"--rdzv-id={job.id}"]
        options = {"env": os.environ | {"HOME": stranger}, "capture_output": True, "text": True, "timeout": TIMEOUT}
        refused = network.call("x", functools.partial(subprocess.run, command, **options))
        assert (refused.returncode, refused.stdout) == (2, "") and "or set PHALANX_SECRET" in refused.stderr
    own = (job.folder / "x/.phalanx/secret").read_text().strip()
    for key in (view.job.key, secret.vault_key(own, view.job.key)):  # even had it seen the job's record
        with pytest.raises(ConnectionError):
            network.call("x", asyncio.run, fetch(view, key))
    assert network.call("x", asyncio.run, fetch(view, job.vault_key(view)))
    assert (job.view().job, job.view().live.keys()) == (view.job, view.live.keys())

    os.kill(job.points.seen("step", epoch=1, step=3, node="b")[0].pid, 9)
    second.reached(3)
    job.sealed(4)
    spare = network.start(job, "s", HOME=home(job, "s"), PHALANX_SECRET=secret.find(create=False).value)
    spare.says("joined")
    c.kill()
    assert [node.exit_code() for node in (a, b, spare)] == [0, 0, 0]
    assert [[point.step for point in job.points.seen("restored", epoch=n)] for n in (2, 3)] == [[2] * 3, [4] * 3]
    assert {point.node for point in job.points.seen("finished")} == set("abs")
