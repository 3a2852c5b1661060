"""A real hook at the drill's gate, through epochs that end while it is paused."""

import asyncio
import os
import sys

import pytest

from phalanx_launcher.cli.drill.gate import Gate
from phalanx_train.ipc.link import EPOCH_VARIABLE
from phalanx_train.util.aio import Notifier, Tasks
from phalanx_train.worker.drill.hook import DRILL_VARIABLE, Stop, read_trail

WORKER = f"""
import os, torch
from phalanx_train.errors import StaleEpochError
from phalanx_train.worker import resets
from phalanx_train.worker.drill import hook
for epoch in (1, 2, 3):
    resets.run()
    os.environ["{EPOCH_VARIABLE}"] = str(epoch)
    attached = hook.attach(0, dict)
    try:
        for step in (1, 2, 3):
            for _ in range(2):
                torch.ones((), requires_grad=True).backward()
            attached.commit(step, ends_pass=False, accumulating=False)
    except StaleEpochError:
        print("left at", step)
"""


@pytest.mark.slow
async def test_a_paused_worker_leaves_an_epoch_that_ends_and_has_a_new_trail_in_the_next(tmp_path):
    notifier, over, bugs = Notifier(), set(), []
    gate, tasks = Gate(tmp_path, 1, None, notifier, over.__contains__), Tasks(bugs.append)
    async with gate.serving(tasks):
        gate.hold(2, 0)
        env = os.environ | {DRILL_VARIABLE: gate.name, "RANK": "0"}
        worker = await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, env=env, stdout=-1)
        try:
            assert await notifier.until(gate.held, 60)
            over.add(1)
            notifier.notify()
            assert await notifier.until(lambda: 2 in gate.epochs and gate.held(), 60)
            gate.hold(3, 1, (0, Stop.SECOND_BACKWARD))
            assert await notifier.until(lambda: gate.epochs[2][0].stopped, 60)
            over.add(2)
            gate.hold(None, 2)
            output, _ = await asyncio.wait_for(worker.communicate(), 60)
        finally:
            if worker.returncode is None:
                worker.kill()
            await tasks.close()
    assert (output, bugs) == (b"left at 2\nleft at 3\n", [])
    trails = [[each.step for each in read_trail(gang[0].trail)] for gang in gate.gangs()]
    assert trails == [[1, 2], [1, 2], [1, 2, 3, None]]
    assert {each.backwards for each in gate.commits.values()} == {2}
