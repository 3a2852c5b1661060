"""What comes back is what was saved: each kind of object, through a real shard, within one process."""

import collections
import os
import random

import numpy as np
import pytest
import torch
from torch import nn

from phalanx_train import StateError
from phalanx_train.checkpoint.gather import Shard
from phalanx_train.checkpoint.shard import Layout, Piece, Whole
from phalanx_train.checkpoint.tree import flatten
from phalanx_train.worker.contents import Contents, check_saveable
from phalanx_train.worker.digests import digest
from phalanx_train.worker.restore import restore
from phalanx_train.worker.rewind import rewind


class Checkpoint:
    """Of a job with one rank."""

    resized, inherits_draws, others, peers = False, True, (), ()

    def __init__(self, contents, step=1):
        with torch.no_grad():
            tensors, tree = flatten(contents.capture(step))
            wholes = {path: Whole.of(path, tensor) for path, tensor in tensors.items()}
            layout = Layout(wholes, {path: Piece.of(whole) for path, whole in wholes.items()}, len(tree))
            memory = memoryview(bytearray(layout.size))
            layout.write_frame(memory, tree)
            for path, view in layout.views(memory).items():
                view.copy_(tensors[path])
        with open(os.memfd_create("shard"), "wb") as file:
            file.write(memory)
            file.flush()
            self.home = Shard(file.fileno())


class Wrapper:
    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def train(model, optim, width=4, dtype=torch.float32):
    optim.zero_grad()
    model(torch.randn(3, width, dtype=dtype)).abs().pow(2).mean().backward()
    optim.step()


def assert_resumes(build, step, steps=6, see=digest):
    """A run that is built anew and restored after every step is, at each step, as one that is left alone."""
    seen = []
    for disturbed in (False, True):
        torch.manual_seed(0)
        contents = Contents(build())
        seen.append([])
        for index in range(steps):
            step(index, **contents.objects)
            if disturbed:
                saved = Checkpoint(contents, index + 1)
                torch.manual_seed(0)
                contents = Contents(build())
                assert restore(contents, saved) == index + 1
            seen[-1].append(see(contents.objects))
    assert seen[1] == seen[0]
    return contents.objects


def test_dicts_and_lists_are_restored_in_place_with_the_keys_that_they_have_come_to_have():
    def build():
        model, zero = nn.Linear(4, 2), torch.zeros(2)
        values = {"best": 9.0, "early": 1, "a": zero, "b": zero, "ema": model.bias.detach(), "seen": set()}
        values |= {"recent": collections.deque(maxlen=2), "counts": collections.Counter()}
        build.parts = values["recent"], values["seen"]
        return {"values": values, "nets": {"g": model}, "optims": [torch.optim.Adam(model.parameters())], "log": []}

    def step(index, values, nets, optims, log):
        train(nets["g"], optims[0])
        values.pop("early", None)
        values |= {f"at {index}": torch.randn(index), "best": -index, "a": values["a"] + 1}
        values["ema"] = values["ema"] / 2 + nets["g"].bias.detach()
        values["counts"][index % 2] += 1
        build.parts[0].append(index)
        build.parts[1].add(index)
        log.append((index, torch.rand(())))

    assert assert_resumes(build, step)["values"]["counts"] == {0: 3, 1: 3}


def test_generators_go_on_where_they_were():
    def build():
        made = {"a": torch.Generator().manual_seed(1), "b": random.Random(1), "c": np.random.default_rng(1)}
        return made | {"more": [np.random.RandomState(1)], "drawn": []}

    def step(_, a, b, c, more, drawn):
        drawn += [torch.rand(1, generator=a), b.gauss(0, 1), c.random(), c.spawn(1)[0].random(), more[0].randn()]

    assert_resumes(build, step)


@pytest.mark.parametrize(("value", "advice"), [(0.5, "in a dict"), (torch.utils.data.DataLoader([1]), "state.batches")])
def test_what_cannot_be_restored_in_place_is_refused_with_advice(value, advice):
    with pytest.raises(StateError, match=advice):
        check_saveable("it", value)


def test_held_has_what_is_saved_through_another_object_and_not_what_is_only_pointed_to():
    model, other = nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2)
    model.helper = [other]
    optim, pointed_to = torch.optim.SGD(model.parameters()), torch.optim.SGD(other.parameters())
    inner = torch.optim.lr_scheduler.ConstantLR(pointed_to)
    sched = torch.optim.lr_scheduler.ChainedScheduler([inner])
    held = set(map(id, Contents({"app": Wrapper(model=model, optim=optim), "sched": sched}).held))
    assert held >= set(map(id, (model, model[0], optim, sched, inner)))
    assert not held & {id(other), id(pointed_to)}


@pytest.mark.parametrize("wrapped", [False, True])
def test_optimizer_state_keeps_its_dtype_and_the_script_keeps_its_groups(wrapped):
    def build():
        build.model = nn.Linear(4, 2).bfloat16()
        build.optim = torch.optim.NAdam(build.model.parameters())  # whose `mu_product` is float32
        build.group = build.optim.param_groups[0]
        objects = {"model": build.model, "optim": build.optim}
        return {"app": Wrapper(**objects)} if wrapped else objects

    def step(index, **_):
        build.group["lr"] = 0.1 / (index + 1)
        train(build.model, build.optim, dtype=torch.bfloat16)
        build.optim.state[build.model.bias].setdefault("fine", torch.randn(2)).add_(1e-4)

    assert_resumes(build, step)


def test_rewinding_undoes_the_top_of_an_epoch():
    model = nn.Sequential(nn.Linear(4, 8192), nn.Dropout(), nn.Linear(8192, 2))
    model.register_buffer("heat", torch.ones(()), persistent=False)
    optim = torch.optim.Adam([{"params": model[0].parameters()}, {"params": model[2].parameters()}])
    sched, values, generator = torch.optim.lr_scheduler.StepLR(optim, 1), {"sum": torch.ones(1)}, torch.Generator()
    contents = Contents({"model": model, "optim": optim, "sched": sched, "values": values, "generator": generator})
    train(model, optim)
    before, total = digest(contents.objects), values["sum"]
    put_back = rewind(contents, Checkpoint(contents))
    optim.add_param_group({"params": model[2].parameters(), "lr": 5.0})
    train(model, optim)
    sched.step()
    model.eval().requires_grad_(False).heat.mul_(2)
    model[2].bias.data = torch.zeros(7)
    optim.state.clear()
    values.update(sum=torch.zeros(1), new=torch.rand(1, generator=generator))
    put_back()
    assert digest(contents.objects) == before and values["sum"] is total and model.heat == 1
    assert model[1].training and all(each.requires_grad for each in model.parameters())
    with pytest.raises(ValueError, match="more than one"):
        optim.add_param_group({"params": model[2].parameters()})
