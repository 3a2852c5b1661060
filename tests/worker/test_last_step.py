"""Where the snapshot of the last step falls. Each script runs in its own process, with a stand-in for the agent."""

import contextlib
import gc
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from phalanx_train.ipc import link
from phalanx_train.ipc.control import ControlPage
from phalanx_train.shards.buffer import Buffer
from phalanx_train.worker import checkpointer
from tests.harness import forked
from tests.worker.inline import script

# `log` is what the script has done. "after" stands for any change that the last step's snapshot must not have.
BEGIN = """
loader = DataLoader(data, 8)
state = phalanx.State(model=model, optim=optim)
"""
KEEPS_ITS_FRAME = """
def evaluate():
    try:
        raise ImportError
    except ImportError as error:
        kept.append(error)
kept = []
"""

SAVED = {
    "a range": """
        for step in range(state.step, 12):
            train()
            state.commit()
        log("after")
    """,
    "a loop that is the script's last statement": """
        for step in range(state.step, 12):
            train()
            state.commit()
    """,
    "a while, in a function that returns to a change": """
        def fit():
            while state.step < 12:
                train()
                state.commit()
        [fit(), log("after")]
    """,
    "epochs": """
        for epoch in state.epochs(2):
            for x in state.batches(loader):
                train(x)
                state.commit()
            net.eval()
        else:
            log("after")
    """,
    "epochs, with a function for each": """
        def one_epoch():
            for x in state.batches(loader):
                loss = train(x)
                state.commit()
        for epoch in state.epochs(2):
            one_epoch()
        log("after")
    """,
    "a helper that commits": """
        def step():
            train()
            state.commit()
        for _ in range(state.step, 12):
            pass
            step()
        log("after")
    """,
    "a commit under a condition, and a last iteration without one": """
        for epoch in state.epochs(4):
            for i, x in state.batches(DataLoader(data, 7)).enumerate():
                backward(x)
                if i % 2 == 1:
                    optim.step()
                    optim.zero_grad()
                    state.commit()
        log("after")
    """,
    "a break after the commit": """
        while True:
            train()
            state.commit()
            if state.step >= 12:
                break
        log("after")
    """,
    "a break at the top": """
        while True:
            if state.step >= 12: break
            train()
            state.commit()
        log("after")
    """,
    "a change in the branch that breaks": """
        for step in range(state.step, 99):
            train()
            state.commit()
            if state.step == 12:
                log("after")
                net.half()
                break
    """,
    "a break from two loops by one test": """
        for epoch in state.epochs(9):
            for x in state.batches(DataLoader(data, 5)):
                train(x)
                state.commit()
                if state.step >= 12:
                    break
            state.step < 12 or log("after")
            if state.step >= 12:
                break
    """,
    "a break from two loops by a flag": """
        done = False
        while not done:
            for x in state.batches(DataLoader(data, 5)):
                train(x)
                state.commit()
                if state.step >= 12:
                    done = True
                    break
            state.step < 12 or log("after")
    """,
    "a return from two loops": """
        def fit():
            for epoch in state.epochs(9):
                for x in state.batches(DataLoader(data, 5)):
                    train(x)
                    state.commit()
                    if state.step == 12:
                        return log("after")
        fit()
    """,
    "sys.exit in a helper, inside a try": """
        def stop_if_done():
            if state.step == 12:
                sys.exit(0)
        try:
            for step in range(state.step, 99):
                stop_if_done()
                train()
                state.commit()
        finally:
            log("after")
    """,
    "an exception that is caught around the loop": """
        class Stop(Exception): pass
        try:
            for step in range(state.step, 99):
                train()
                state.commit()
                if state.step == 12 and net.training:
                    raise Stop
        except Stop:
            log("after")
    """,
    "an iterator that runs out": """
        batches = state.batches(DataLoader(data, 4))
        while True:
            try:
                x = next(batches)
            except StopIteration:
                break
            train(x)
            state.commit()
        log("after")
    """,
    "a function that keeps its frame alive": KEEPS_ITS_FRAME + """
for step in range(state.step, 12):
    train()
    state.commit()
    evaluate()
log("after")
    """,
    "a second loop": """
        for step in range(state.step, 5):
            train()
            state.commit()
        for step in range(state.step, 12):
            train()
            state.commit()
        log("after")
    """,
    "a last commit outside the loop": """
        for step in range(state.step, 11):
            train()
            state.commit()
        train()
        state.commit()
        log("after")
    """,
    "a library's loop": """
        import heapq
        def step(index):
            train()
            state.commit()
            return index
        heapq.nsmallest(2, range(state.step, 12), key=step)
        log("after")
    """,
    "a loop without source": r"""
        exec("for step in range(state.step, 12):\n  train()\n  state.commit()\nlog('after')")
    """,
}  # fmt: skip

NOT_SAVED = {
    "a break between the optimizer's step and the commit": """
        for step in range(state.step, 99):
            train()
            if step == 12: break
            state.commit()
    """,
    "a crash after the commit, which must not wait for other ranks": """
        try:
            with torch.enable_grad():
                for step in range(state.step, 99):
                    train()
                    state.commit()
                    1 / (12 - state.step)
        finally:
            log("after")
    """,
    "an exit with an error": """
        for step in range(state.step, 99):
            train()
            state.commit()
            if state.step == 12:
                sys.exit(3)
    """,
    "an exception in mid-step": """
        try:
            for step in range(state.step, 99):
                train()
                1 / (12 - state.step)
                state.commit()
        except ZeroDivisionError:
            log("after")
    """,
}


class Step(int):
    is_final: bool


class Agent:
    """Takes the place of `AgentLink`."""

    def __init__(self, every, has_cold_tier):
        self.log, self._welcome = [], link.Welcome(0, every, False, 0, "", False, has_cold_tier)

    def ask(self, request, expected):
        if isinstance(request, link.Hello):
            return self._welcome, [ControlPage.create().fd]
        if isinstance(request, link.Reserve):
            self._step, self._buffer = request.step, Buffer(request.size)
            return link.Granted(self._buffer.serial), [os.dup(self._buffer.fd)]
        return link.Granted(0), []

    def tell(self, message):
        if isinstance(message, link.Written):
            self.log.append(Step(self._step))
            self.log[-1].is_final = message.final


def _run(path, every, has_cold_tier):
    gc.freeze()
    agent = Agent(every, has_cold_tier)
    os.environ |= {link.SOCKET_VARIABLE: "", link.EPOCH_VARIABLE: "1", "RANK": "0"}
    with (
        mock.patch.object(checkpointer, "AgentLink", lambda *_: agent),
        contextlib.suppress(SystemExit, ZeroDivisionError),
    ):
        runpy.run_path(path, {"log": agent.log.append}, "__main__")
    sys.settrace(None)
    return agent.log


@pytest.fixture
def run(tmp_path):
    def run(body, every=1000, has_cold_tier=True):
        """What the script has logged, with the step of each snapshot in its place."""
        (tmp_path / "train.py").write_text(script(BEGIN) + script(body).removeprefix(script("")))
        forked._start_the_server()
        with ProcessPoolExecutor(1, forked._context) as pool:
            return pool.submit(_run, str(tmp_path / "train.py"), every, has_cold_tier).result(120)

    return run


@pytest.mark.parametrize("every", [1000, 12], ids=["not due", "due"])
@pytest.mark.parametrize("name", SAVED)
def test_the_last_step_is_saved_once_and_before_what_follows_the_loop(run, name, every):
    log = run(SAVED[name], every)
    assert log[log.index(12) :] == [12, *["after"] * ("after" in SAVED[name])] and "after" not in log[:-1]
    assert log.index(12) <= 2  # one for each other loop, or place that commits outside a loop


@pytest.mark.parametrize("name", NOT_SAVED)
def test_a_state_that_is_not_the_last_steps_is_not_saved_as_that(run, name):
    assert set(run(NOT_SAVED[name])) <= {"after"}


@pytest.mark.parametrize(
    ("header", "ending", "after", "is_final"),
    [
        ("for step in range(state.step, 12)", "", "", False),
        ("while state.step < 12", "", "", False),
        ("for epoch in state.epochs(12)", "", "", False),
        ("while state.step < 12", "", "for x in data: loss = x; str(loss)", False),
        ("while state.step < 12", "", "str(loss)", True),
        ("while state.step < 99", "if state.step == 12: break", "", True),
        ("while not done", "done = state.step >= 12", "", True),
    ],
)
@pytest.mark.parametrize("every", [1000, 12], ids=["not due", "due"])
def test_the_last_step_is_sealed_at_once_only_if_a_resume_from_it_is_right(run, header, ending, after, is_final, every):
    log = run(f"done = False\n{header}:\n    loss = train()\n    state.commit()\n    {ending}\n{after}", every)
    assert (log[-1], log[-1].is_final) == (12, is_final)


def test_a_script_that_may_stop_after_a_pass_and_reads_its_variables_seals_no_last_batch(run):
    log = run("""
        for epoch in state.epochs(9):
            for x in state.batches(loader):
                loss = train(x)
                state.commit()
            log(str(loss.shape) and "after")
            optim.param_groups[0]["lr"] /= 2
            if state.step >= 12:
                break
    """)
    assert log == [6, "after", 7, 12, "after"]
    assert [each.is_final for each in log if each != "after"] == [True, False, True]


@pytest.mark.parametrize(
    ("header", "top", "ending", "after"),
    [
        ("while True", "if state.step >= 8: break", "", "str(loss)"),
        ("for step in range(state.step, 99)", "if step == 8: break", "", "str(loss)"),
        ("while True", "if done: break", "done = step == 8", ""),
        ("for epoch in state.epochs(99)", "if done: break", "done = step == 8", ""),
        ("while step < 8", "", "", ""),
        ("while True", "", "if step == 8: sys.exit(0)", ""),
    ],
)
def test_no_step_is_sealed_from_which_a_resumed_script_would_end_otherwise(run, header, top, ending, after):
    body = f"""
        done, step = False, 0
        {header}:
            {top}
            loss = train()
            step = int(optim.state[net[0].weight]["step"])
            state.commit()
            {ending}
        {after}
    """
    assert [(each, each.is_final) for each in run(body, 4, False)] == [(4, False), (8, True)]


@pytest.mark.parametrize(
    ("top", "keeps", "after"),
    [
        ("if i == 4: break", "", "str(loss)"),
        ("", "", "report()"),
        ("", "", "if epoch == 9: loss = net(data)\n            str(loss)"),
        ("", "history['loss'].append(0)", "1 / len(history['loss'])"),
        ("", "meters.loss.append(0)", "1 / len(meters.loss)"),
    ],
)
def test_a_snapshot_waits_for_the_code_after_a_pass_that_needs_a_batch_of_it(run, top, keeps, after):
    body = f"""
        import types
        def report():
            str(loss)
        for epoch in state.epochs(2):
            history, meters = dict(loss=[]), types.SimpleNamespace(loss=[])
            for i, x in state.batches(DataLoader(data, {8 if top else 12})).enumerate():
                {top}
                loss = train(x)
                {keeps}
                state.commit()
            {after}
            log("after")
    """
    log = run(body, 4, False)
    assert log == ["after", 4, "after", 8] and not log[1].is_final


def test_a_limit_at_the_top_of_an_epoch_does_not_cost_the_code_after_the_last_pass(run):
    body = """
        for epoch in state.epochs(9):
            if state.step >= 6:
                break
            for x in state.batches(loader):
                train(x)
                state.commit()
            optim.param_groups[0]["lr"] /= 2
            log("after")
    """
    assert run(body, 6, False) == ["after", 6]


def test_no_snapshot_leaves_a_pass_too_few_batches_for_a_step_whose_variables_are_read(run):
    body = """
        for epoch in state.epochs(2):
            norms = []
            for i, x in state.batches(DataLoader(data, 7)).enumerate():
                backward(x)
                if i % 2 == 1:
                    norms.append(nn.utils.clip_grad_norm_(net.parameters(), 1))
                    optim.step()
                    optim.zero_grad()
                    state.commit()
            print(max(norms))
    """
    assert run(body, 1, False) == [1, 2, 4, 5]


def test_without_a_cold_tier_no_snapshot_is_added(run):
    assert run(SAVED["a range"], has_cold_tier=False) == ["after"]


def test_what_the_loop_calls_runs_without_a_trace_hook(run):
    log = run("""
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 20
            def __getitem__(self, index):
                log(("fetch", state.step, sys.gettrace()) if not sys.gettrace() else "traced")
                return data[index]
        for epoch in state.epochs(1):
            for x in state.batches(DataLoader(Rows())):
                loss = train(x)
                log(("step", state.step, None) if not sys.gettrace() else "traced")
                state.commit()
    """)
    assert log[-31:] == [*((what, step, None) for step in range(5, 20) for what in ("fetch", "step")), 20]


def test_watching_keeps_no_variable_of_a_step_alive(run):
    log = run("""
        import weakref
        def fit():
            references = phalanx.untracked([])
            for step in range(state.step, 14):
                big = train()
                references.append(weakref.ref(big))
                state.commit()
                del big
                log(sum(each() is not None for each in references) or None)
        fit()
    """)
    assert log == [None] * 14 + [14]
