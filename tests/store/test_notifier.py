import asyncio

import pytest

from phalanx_train.util.aio import Notifier


async def settled():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_notifications_in_a_row_test_a_condition_once_and_after_the_whole_change():
    notifier, state, seen = Notifier(), [], []
    waiting = asyncio.create_task(notifier.until(lambda: seen.append(len(state)) or len(state) == 3, 60))
    await settled()
    for _ in range(2):
        notifier.notify()
        state.append(None)
    await settled()
    assert seen == [0, 2]
    notifier.notify()
    state.append(None)
    assert await waiting


async def test_a_condition_that_raises_or_is_given_up_costs_no_other_waiter_its_notification():
    notifier, state = Notifier(), {"left": 1}
    conditions = lambda: 1 / state["left"] == 0, lambda: True in state, lambda: not state["left"]
    failing, cancelled, sound = (asyncio.create_task(notifier.until(condition, 60)) for condition in conditions)
    await settled()
    state |= {"left": 0, True: 0}
    notifier.notify()
    cancelled.cancel()
    with pytest.raises(ZeroDivisionError):
        await failing
    await settled()
    assert sound.done()
    assert cancelled.cancelled()
