"""`Writer` and `Reader` in one process, beside a stand-in for the agent that keeps the last shard."""

import gc
import multiprocessing
import os
import pickle
import runpy
import sys
import textwrap
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from phalanx_train.errors import StateError
from phalanx_train.ipc import link
from phalanx_train.ipc.control import ControlPage
from phalanx_train.shards.buffer import Buffer
from phalanx_train.worker import checkpointer
from tests.export.saved import assert_same, export, save_shards
from tests.harness import forked
from tests.harness.releases import RELEASE
from tests.worker.inline import script

pytestmark = pytest.mark.slow  # for the imports

BEGIN = """
    import pickle
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
    from torchdata.stateful_dataloader import StatefulDataLoader
    from phalanx_train import dcp as ram

    class Optim:
        def state_dict(self):
            return get_optimizer_state_dict(net, optim)

        def load_state_dict(self, state):
            set_optimizer_state_dict(net, optim, state)

    state = {"net": net, "optim": Optim()}

    def load():
        if ram.latest_step():
            dcp.load(state, storage_reader=ram.Reader())
        return ram.latest_step() or 0

    def save(step, **options):
        dcp.save(state, storage_writer=ram.Writer(step), **options)
"""


class Agent:
    """Takes the place of `AgentLink`."""

    def __init__(self, shard, launch, resizable):
        self.seen = SimpleNamespace(log=[], steps=[], finals=[], told=[], shard=shard, error=None)
        self._welcome = link.Welcome(0, None, False, int(bool(shard)), launch, resizable)

    def ask(self, request, expected):
        if isinstance(request, link.Hello):
            return self._welcome, [ControlPage.create().fd]
        if isinstance(request, link.GetShard):
            self._saved = Buffer(len(self.seen.shard))
            self._saved.view[:] = self.seen.shard
            return link.ShardReady(), [os.dup(self._saved.fd)]
        self._step, self._buffer = request.step, Buffer(request.size)
        return link.Granted(self._buffer.serial), [os.dup(self._buffer.fd)]

    def tell(self, message):
        if isinstance(message, link.Written):
            (self.seen.finals if message.final else self.seen.steps).append(self._step)
            self.seen.shard = bytes(self._buffer.view)
        elif isinstance(message, link.Fatal | link.Diverged):
            self.seen.told.append(message.message)


def _run(path, shard, launch, resizable):
    from torch.distributed.checkpoint import CheckpointException

    warnings.simplefilter("ignore")
    agent = Agent(shard, launch, resizable)
    if launch:
        os.environ |= {link.SOCKET_VARIABLE: "", link.EPOCH_VARIABLE: "1", "RANK": "0", "WORLD_SIZE": "1"}
    with mock.patch.object(checkpointer, "AgentLink", lambda *_: agent):
        try:
            runpy.run_path(path, {"log": agent.seen.log.append}, "__main__")
        except (StateError, CheckpointException) as error:
            cause = error if isinstance(error, StateError) else error.failures[0][0]
            agent.seen.error = f"{type(cause).__name__}: {cause}"
    return agent.seen


def _run_in_a_fork(*arguments):
    """The imports are paid once, in the process that calls this."""
    if "phalanx_train.dcp" not in sys.modules:
        for name in ("torch.distributed.checkpoint.state_dict", "torchdata.stateful_dataloader", "phalanx_train.dcp"):
            __import__(name)
        __import__("torch._dynamo")
        gc.freeze()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run, *arguments).result(120)


@pytest.fixture(scope="module")
def pool():
    forked._start_the_server()
    with ProcessPoolExecutor(1, forked._context) as pool:
        yield pool


@pytest.fixture
def run(pool, tmp_path):
    def run(body, shard=None, launch="first", resizable=False):
        """What the script has logged and saved. With no `launch`, it runs as outside `phalanx-run`."""
        (tmp_path / "train.py").write_text(script(BEGIN) + textwrap.dedent(body))
        return pool.submit(_run_in_a_fork, str(tmp_path / "train.py"), shard, launch, resizable).result(180)

    return run


LOOP = """
    loader = {loader}
    sched = lr_scheduler.MultiStepLR(optim, [2, 7], 0.5)
    state |= {{"sched": sched}} | ({{"loader": loader}} if hasattr(loader, "state_dict") else {{}})
    step = load()
    while step < {steps}:
        for x in loader:
            train(x)
            sched.step()
            step += 1
            if {in_pass} and step == {steps}:
                save(step)
                break
        else:
            if step == {steps}:
                save(step)
    log([each.tolist() for each in (*net.parameters(), torch.rand(1))])
"""
OWN_GENERATOR = "generator=torch.Generator().manual_seed(1)"
LOADERS = {
    "in mid-pass": ("StatefulDataLoader(data, 12, shuffle=True)", True, 6),
    "at a pass's last batch": ("StatefulDataLoader(data, 12, shuffle=True)", True, 4),
    "after a pass": ("StatefulDataLoader(data, 12, shuffle=True)", False, 4),
    "with a worker": (f"StatefulDataLoader(data, 12, shuffle=True, num_workers=1, {OWN_GENERATOR})", True, 6),
    "plain, with a generator": (f"DataLoader(data, 12, shuffle=True, {OWN_GENERATOR})", False, 4),
    "plain, persistent": ("DataLoader(data, 12, shuffle=True, num_workers=1, persistent_workers=True)", False, 4),
}


@pytest.mark.parametrize(("loader", "in_pass", "stop"), LOADERS.values(), ids=LOADERS)
def test_a_resume_ends_with_the_bits_of_a_run_outside_phalanx(run, loader, in_pass, stop):
    def loop(steps):
        return LOOP.format(loader=loader, in_pass=in_pass, steps=steps)

    plain, first = run(loop(12), launch=""), run(loop(stop))
    resumed = run(loop(12), first.shard)
    assert (plain.steps, first.steps, resumed.steps, resumed.error) == ([], [stop], [12], None)
    assert resumed.log == plain.log != first.log


def test_the_generators_in_a_scripts_variables_go_on(run):
    body = """
        class Sampler:
            def __init__(self):
                self.own = np.random.default_rng(1)

        def main():
            noise, sampler = torch.Generator().manual_seed(1), Sampler()
            for step in range(load() + 1, {steps} + 1):
                train(data[sampler.own.integers(0, 48, 4)] + torch.rand(8, generator=noise))
                save(step)
            log([each.tolist() for each in net.parameters()])

        main()
    """
    assert run(body.format(steps=4), run(body.format(steps=2)).shard).log == run(body.format(steps=4)).log != []


VALUES = """
    def values(n):
        tensor = torch.full((2,), n)
        inner = {"array": np.arange(n), "tensor": tensor + 1, "order": __import__("collections").OrderedDict(a=n)}
        return {
            "by number": {1: n},
            "tuple": (tensor + 2, "a" * n),
            "list": [tensor, {"n": n}],
            "again": tensor,
            "array": np.arange(n),
            "bytes": b"x" * n,
            "pickle": pickle.dumps(inner),
        }

    def shown(state):
        return repr(state | {"pickle": pickle.loads(state["pickle"])})

    state = values(1 if ram.latest_step() else 3)
    if not load():
        dcp.async_save(state, storage_writer=ram.Writer(5)).result()
    log(shown(state))
"""


def test_values_come_back_as_they_were_and_a_pickle_is_stored_as_its_values(run):
    first = run(VALUES)
    assert run(VALUES, first.shard).log == first.log != []
    assert b"_rebuild_tensor" not in first.shard and b"numpy._core" not in first.shard


@pytest.mark.parametrize("protocol", [0, 4])
def test_stored_bytes_never_reach_a_script_that_would_unpickle_them(run, protocol):
    payload = pickle.dumps(os.getpid, protocol)
    first = run(f"state = {{'loader': {b'x' * len(payload)}}}; load(); save(1)")
    forged = first.shard.replace(b"x" * len(payload), payload)
    resumed = run("state = {'loader': pickle.dumps({})}; load(); log(state)", forged)
    assert "bytes that the script would unpickle" in resumed.error and not resumed.log


FIRST_SAVES = {
    "never asks": ("train(); save(1)", "saves without asking whether there is a checkpoint"),
    "no checkpoint": ("ram.Reader()", "there is no checkpoint to load"),
    "optimizer": ("load(); train(); del state['optim']; save(1)", "lacks the state of the script's AdamW"),
    "model": ("load(); train(); del state['net']; save(1)", "script's AdamW, so a resume would lose that"),
    "scheduler": ("load(); s = lr_scheduler.StepLR(optim, 3); train(); save(1)", "the state of the script's StepLR"),
    "scaler": (
        "load(); s = torch.amp.GradScaler('cpu'); s.scale(train()); save(1)",
        "the state of the script's GradScaler",
    ),
    "average": (
        "ema = torch.optim.swa_utils.AveragedModel(net); load(); train(); ema.update_parameters(net); save(1)",
        "the state dict lacks `ema`, whose weights change",
    ),
    "plain loader": ("load(); it = iter(DataLoader(data, 4)); train(next(it)); save(1)", "is in mid-pass"),
    "loader left out": ("load(); it = iter(StatefulDataLoader(data, 4)); train(next(it)); save(1)", "is in mid-pass"),
    "unsaved order": (
        "load(); state['data'] = StatefulDataLoader(data, 4, sampler=torch.utils.data.RandomSampler(data))\n"
        "train(next(iter(state['data']))); save(1)",
        "has torch's RandomSampler",
    ),
    "gradients": ("load(); train(); backward(); save(1)", "has gradients that no step has used yet"),
    "step 0": ("load(); train(); save(0)", "step 0 is the start"),
    "pickled class": ("load(); state['x'] = pickle.dumps(nn.Tanh()); save(1)", "it names torch.nn.modules"),
    "function": ("load(); state['x'] = train; save(1)", "phalanx_train.dcp cannot save x, which holds a function"),
    "object": ("load(); state['x'] = object(); save(1)", "phalanx_train.dcp cannot save x, which is a builtins.object"),
    "planner": (
        "load(); save(1, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))",
        "takes no planner",
    ),
    "State too": ("load(); phalanx.State(model=net)", "cannot use both phalanx_train.dcp and State"),
}


@pytest.mark.parametrize(("body", "message"), FIRST_SAVES.values(), ids=FIRST_SAVES)
def test_what_would_not_resume_exactly_is_refused_before_anything_is_stored(run, body, message):
    seen = run(body)
    assert seen.error.startswith("StateError") and message in seen.error and not seen.shard


def test_what_is_untracked_or_copied_or_only_evaluated_is_not_refused(run):
    seen = run("""
        load()
        sched = phalanx.untracked(lr_scheduler.StepLR(optim, 3))
        batches = iter(loader := phalanx.untracked(DataLoader(data, 4)))
        with torch.no_grad():
            next(checks := iter(DataLoader(data, 4)))
        train(next(batches))
        state["net"] = copy.deepcopy(net.state_dict())
        save(1)
    """)
    assert (seen.steps, seen.error) == ([1], None)


@pytest.mark.parametrize(
    "keep", ["state['ema'] = ema", "state['ema'] = copy.deepcopy(ema.state_dict())", "phalanx.untracked(ema)"]
)
def test_a_module_that_is_frozen_or_saved_or_untracked_is_not_refused(run, keep):
    seen = run(f"""
        teacher, ema = copy.deepcopy(net), copy.deepcopy(net)
        load()
        for step in (1, 2):
            train()
            ema.load_state_dict(net.state_dict())
            {keep}
            save(step)
    """)
    assert (seen.steps, seen.error) == ([1, 2], None)


@pytest.mark.parametrize(
    "body",
    [
        "train(); backward(); optim.zero_grad()",
        "train(); optim.zero_grad(set_to_none=False)",
        "train(); backward(); torch.optim.SGD([torch.ones(1)]).step()",  # as a generator's loss leaves a critic's
        "state['s'] = s = torch.amp.GradScaler('cpu'); train(); optim.zero_grad()\n"
        "s.scale(net(data).sum() * math.inf).backward(); s.step(optim); s.update()",
    ],
    ids=["cleared", "zeroed", "left by another step", "skipped by a scaler"],
)
def test_gradients_that_no_step_will_use_are_not_refused(run, body):
    seen = run(f"load()\n{body}\nsave(1)")
    assert (seen.steps, seen.error) == ([1], None)


def test_a_loader_in_mid_pass_is_refused_in_a_job_that_may_be_resized(run):
    body = "state['data'] = StatefulDataLoader(data, 4); load(); train(next(iter(state['data']))); save(1)"
    assert run(body).steps == [1]
    assert "with --nnodes MIN:MAX" in run(body, resizable=True).error


SAVED = "state['ema'] = torch.ones(3); state['data'] = loader = StatefulDataLoader(data, 4)\n"
RESUMES = {
    "no load": ("ram.latest_step(); train(); save(4)", "of step 3, and the script has not loaded it"),
    "from the start": ("load(); train(); save(1)", "saves step 1 after step 3"),
    "empty optimizer": ("state['optim'] = optim.state_dict(); load()", "of which optim.state has none"),
    "tensor": ("ema = state.pop('ema'); load(); state['ema'] = ema; save(4)", "saves ema, and did not load it"),
    "loader": ("del state['data']; load(); iter(loader)", "give that to dcp.load too"),
    "after a save": ("load(); save(4); load()", "before its first save"),
    "State": ("phalanx.State(net=net)", "saved through phalanx_train.dcp"),
}


@pytest.mark.parametrize(("body", "message"), RESUMES.values(), ids=RESUMES)
def test_a_resume_that_would_be_wrong_is_refused(run, body, message):
    first = run(SAVED + "load(); train(next(iter(loader))); save(3)")
    assert message in run(SAVED + body, first.shard).error


def test_a_restart_brings_back_the_values_that_a_dict_has_gained_and_refuses_to_lose_the_rest(run):
    def resumed(gain, launch="first"):
        begin = "state['run'] = progress = {'losses': [{'loss': 0}], 'notes': {}}; load(); "
        first = run(begin + gain + "; train(); save(1)")
        return run(begin + "log(repr(progress)); train(); save(2)", first.shard, launch)

    seen = resumed("progress['best'] = torch.tensor(0.5); progress['notes']['pair'] = (1, 'a')")
    expected = {"losses": [{"loss": 0}], "notes": {"pair": (1, "a")}, "best": torch.tensor(0.5)}
    assert (seen.log, seen.error) == ([repr(expected)], None)
    assert "best" not in resumed("progress['best'] = 0.5", "second").log[0]
    for gain, name in (("progress[7] = 1", "run.7"), ("progress['losses'] += [{'loss': 1}]", "run.losses.1.loss")):
        assert f"saves {name}, and did not load it" in resumed(gain).error


def test_a_tensor_that_is_stored_in_parts_is_filled_in_place(run):
    body = "state['z'] = z = torch.full((2,), {}, dtype=torch.complex128); load() or save(1); log(z.tolist())"
    assert run(body.format(0), run(body.format("1j")).shard).log == [[1j, 1j]]


def test_a_relaunch_may_leave_entries_out_of_its_load(run):
    first = run(SAVED + "load(); train(next(iter(loader))); save(3)")
    body = "whole, state = state, {'net': net}; load(); state = whole; train(next(iter(loader))); save(4)"
    assert run(SAVED + body, first.shard, launch="second").steps == [4]


def test_step_0_and_a_step_that_is_saved_again_unchanged_are_not_stored(run):
    first = run("save(0); log(load()); train(); save(2); save(2); log(ram.latest_step())")
    assert (first.steps, first.log, first.error) == ([2], [0, 2], None)
    resumed = run("save(load())", first.shard)
    assert (resumed.steps, resumed.error) == ([], None)


@pytest.mark.parametrize(
    "change", ["train()", "net.load_state_dict(copy.deepcopy(net.state_dict()))", "state['x'] = 1"]
)
def test_a_step_that_is_saved_again_with_something_new_is_refused(run, change):
    assert "step 2 is saved a second time" in run(f"load(); train(); save(2); {change}; save(2)").error


def test_weights_alone_are_taken_as_a_last_save_that_no_training_goes_on_from(run):
    body = "load(); train(); save(1); del state['optim']; train(); save(2)"
    last = run(body)
    assert (last.steps, last.finals, last.error) == ([1], [2], None)
    assert "lacks the state of the script's AdamW" in run(body + "; train(); save(3)").error
    resumed = run(
        "whole, state = state, {'net': net}; log(load()); state = whole; train(); save(3)", last.shard, "next"
    )
    assert resumed.log == [2] and "training cannot go on from the checkpoint of step 2" in resumed.error


@pytest.mark.parametrize("saved", ["net", "copy.deepcopy(net.state_dict())"], ids=["shared", "copied"])
def test_weights_that_have_diverged_by_the_first_save_are_not_stored(run, saved):
    body = f"""
        net.mask = nn.Parameter(torch.full((2,), -math.inf))
        optim = torch.optim.SGD(net.parameters(), 0.1)
        load()
        train(torch.full((4, 8), {{}}))
        state = {{{{"net": {saved}}}}}
        save(1)
    """
    finite, diverged = run(body.format("1.0")), run(body.format("math.nan"))
    assert (finite.steps, finite.told, diverged.steps) == ([1], [], [])
    assert "no longer finite at step 1" in diverged.told[0]


@pytest.mark.skipif(RELEASE < (2, 9), reason="async_save takes no stager")
def test_another_stager_ends_the_job_though_the_script_never_reads_the_future(run):
    seen = run("""
        from concurrent.futures import wait
        from torch.distributed.checkpoint.staging import BlockingAsyncStager
        load()
        wait([dcp.async_save(state, storage_writer=ram.Writer(1), async_stager=BlockingAsyncStager())])
    """)
    assert "with no async_stager" in seen.told[0] and not seen.shard


def test_an_export_has_the_trained_weights_and_all_entries_as_dcp_would_have_saved_them(run, tmp_path):
    body = """
        net.register_buffer("seen", torch.full((2,), {0}.0))
        state |= {{"sums": {{"loss": torch.full((2,), {0}.0)}}, "loader": {{"rank {0}": pickle.dumps({{"at": {0}}})}}}}
        load(); train(); save(1)
        log({{key: each.tolist() for key, each in net.state_dict().items()}})
    """
    ranks = [run(body.format(rank)) for rank in range(2)]
    cold = save_shards(tmp_path / "cold", *(each.shard for each in ranks))
    weights = load_file(export(cold, tmp_path / "weights")["file"])
    assert {key: each.tolist() for key, each in weights.items()} == ranks[0].log[0]

    export(cold, tmp_path / "dcp", "--format=dcp")
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    assert_same(whole["net"], weights)
    assert [group["lr"] for group in whole["optim"]["param_groups"]] == [0.01]
    assert [pickle.loads(whole["loader"][f"rank {rank}"]) for rank in range(2)] == [{"at": 0}, {"at": 1}]
