"""What comes back is what was saved: each kind of object, through a real shard, within one process."""

import collections
import random

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.nn.utils import prune
from torch.testing._internal.two_tensor import TwoTensor

from phalanx_train import StateError
from phalanx_train.compat import linux
from phalanx_train.shards.gather import Shard
from phalanx_train.shards.layout import ChunkMetadata, ShardLayout, TensorMetadata
from phalanx_train.shards.tree import flatten
from phalanx_train.worker.contents.tracked import TrackedObjects, check_saveable
from phalanx_train.worker.drill.digests import digest
from phalanx_train.worker.restore.load import restore
from phalanx_train.worker.restore.rewind import rewind
from tests.harness.releases import RELEASE


class Checkpoint:
    """Of a job with one rank."""

    resized, inherits_draws, others, peers = False, True, (), ()

    def __init__(self, contents, step=1):
        with torch.no_grad():
            tensors, tree = flatten(contents.capture(step))
            wholes = {path: TensorMetadata.of(path, tensor) for path, tensor in tensors.items()}
            layout = ShardLayout(wholes, {path: ChunkMetadata.of(whole) for path, whole in wholes.items()}, len(tree))
            memory = memoryview(bytearray(layout.size))
            layout.write_frame(memory, tree)
            for path, view in layout.views(memory).items():
                view.copy_(tensors[path])
        with open(linux.memfd_create("shard"), "wb") as file:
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
        contents = TrackedObjects(build())
        seen.append([])
        for index in range(steps):
            step(index, **contents.objects)
            if disturbed:
                saved = Checkpoint(contents, index + 1)
                torch.manual_seed(0)
                contents = TrackedObjects(build())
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


def test_what_a_dict_began_with_is_left_alone_once_the_run_has_replaced_it():
    def build():
        build.starts = {"tensor": torch.zeros(2), "array": np.zeros(2), "list": [0.0]}
        return {"sums": dict(build.starts)}

    def step(index, sums):
        if index == 3:
            sums.update(build.starts)
        sums.update(tensor=sums["tensor"] + 1, array=sums["array"] + 1, list=[*sums["list"], 1.0])

    assert_resumes(build, step)


def test_an_optimizer_in_a_dict_may_be_made_again_for_other_parameters():
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        return {"model": model, "optims": {"now": torch.optim.Adam(model[0].parameters())}}

    def step(index, model, optims):
        if index == 2:
            optims["now"] = torch.optim.Adam(model[1].parameters(), 0.1)
        train(model, optims["now"])

    assert_resumes(build, step)


def test_generators_go_on_where_they_were():
    def build():
        made = {"a": torch.Generator().manual_seed(1), "b": random.Random(1), "c": np.random.default_rng(1)}
        return made | {"more": [np.random.RandomState(1)], "drawn": []}

    def step(_, a, b, c, more, drawn):
        drawn += [torch.rand(1, generator=a), b.gauss(0, 1), c.random(), c.spawn(1)[0].random(), more[0].randn()]

    assert_resumes(build, step)


def test_a_deque_a_set_and_an_array_are_restored_in_place():
    def step(index, memory, seen, counts):
        memory.append(torch.randn(2))
        seen.add(index)
        counts[index % 2] += 1

    def build():
        return {"memory": collections.deque(maxlen=3), "seen": set(), "counts": np.zeros(2)}

    def see(objects):
        return torch.stack(list(objects["memory"])).tolist(), set(objects["seen"]), objects["counts"].tolist()

    assert assert_resumes(build, step, see=see)["counts"].tolist() == [3, 3]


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
    held = set(map(id, TrackedObjects({"app": Wrapper(model=model, optim=optim), "sched": sched}).held))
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
    contents = TrackedObjects(
        {"model": model, "optim": optim, "sched": sched, "values": values, "generator": generator}
    )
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


def form(objects):
    """The digest, and what no state dict shows."""
    model = objects["model"] if "model" in objects else objects["app"].parts["model"]
    tensors = {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers())}
    flags = [(name, each.requires_grad) for name, each in tensors.items()]
    return digest(objects), digest({"all": tensors}), flags, [(n, each.training) for n, each in model.named_modules()]


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), nn.Linear(4, 4)
        self.extras, self.teacher = nn.ParameterList(), nn.Linear(1, 1)
        self.body.requires_grad_(False)
        self.calls = 0
        self.register_buffer("later", None)
        self.register_buffer("queue", torch.zeros(0))
        self.register_buffer("early", torch.ones(2))
        self.register_buffer("small", torch.ones(()), persistent=False)
        self.register_buffer("large", torch.ones(5000), persistent=False)

    def forward(self, x):
        self.calls += 1
        return self.head(self.body(x)) / self.calls * self.small * self.large[7] + sum(self.extras)


def unfreeze(model, optim):
    optim.add_param_group({"params": model.body.requires_grad_().parameters(), "lr": 0.5})
    model.head.bias.requires_grad_(False)


def change_buffers(model, _):
    model.later, model.queue = torch.randn(3), torch.randn(5).double()
    model.register_buffer("new", torch.randn(2))
    model.register_buffer("cache", torch.randn(2), persistent=False)
    del model.early


def write_unlisted(model, _):
    model.small.data.mul_(2)
    model.large.add_(1)


def widen(model, optim):
    for each in model.head.parameters():
        each.data, each.grad = torch.cat([each.data, each.data]), None
    optim.state.clear()


def add_parameter(model, optim):
    model.extras.append(nn.Parameter(torch.randn(())))
    optim.param_groups[0]["params"].append(model.extras[0])


def new_head(model, optim):
    model.head = nn.Linear(4, 7)
    optim.add_param_group({"params": model.head.parameters()})


def tie(model, _):
    model.body[0].weight = model.head.weight


CHANGES = {each.__name__: each for each in (unfreeze, change_buffers, write_unlisted, widen, add_parameter, tie)}
CHANGES |= {
    "new_head": new_head,
    "eval": lambda model, _: model.body.eval()[2].train(),
    "dropout": lambda model, _: setattr(model.body[2], "p", 0.1),
    "drop_module": lambda model, _: delattr(model, "teacher"),
    "drop_state": lambda model, optim: optim.state.pop(model.head.weight),
}


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_form_in_mid_run_is_restored(change, wrapped):
    def build():
        model = Growing()
        objects = {"model": model, "optim": torch.optim.Adam(model.head.parameters())}
        return {"app": Wrapper(**objects)} if wrapped else objects

    def step(index, app=None, **objects):
        model, optim = (app.parts if app else objects).values()
        train(model, optim)
        if index == 1:
            CHANGES[change](model, optim)

    assert_resumes(build, step, 4, form)


def test_lazy_modules_are_restored_whether_or_not_they_have_run():
    def build():
        model = nn.ModuleList([nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), nn.LazyLinear(2)])
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    assert_resumes(build, lambda index, model, optim: train(model[index // 2 % 2], optim))


def test_a_lone_tensor_may_be_resized():
    def step(_, queue):
        queue.data = torch.cat([queue, torch.randn(2)])

    assert_resumes(lambda: {"queue": torch.zeros(0)}, step)


@pytest.mark.parametrize("grown", [False, True])
def test_another_model_is_refused_even_if_the_saved_one_has_changed(grown):
    contents = TrackedObjects({"model": nn.Linear(4, 2, bias=False)})
    if grown:
        contents.objects["model"].weight.data = torch.zeros(5, 4)
    with pytest.raises(StateError, match=r"does not match the script: model\.weight"):
        restore(TrackedObjects({"model": nn.Linear(4, 3, bias=False)}), Checkpoint(contents))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda model, **_: model.append(nn.ReLU()), r"model\.1 is a new submodule"),
        (lambda model, **_: prune.identity(model[0], "weight"), r"model\.0\.weight is now computed by a hook"),
        (lambda model, **_: model.set_submodule("0", nn.Identity()), "has become a Identity"),
        (lambda optim, **_: optim.add_param_group({"params": torch.ones(1)}), "optim has been given a tensor"),
        (lambda values, model, **_: values.update(best=model), "values/best has become a Sequential"),
        (lambda values, **_: values.update(rule=lambda: 2), "values/rule has become a function"),
    ],
)
def test_a_change_that_cannot_be_repeated_is_refused_when_it_is_captured(change, complaint):
    model = nn.Sequential(nn.Linear(2, 2))
    contents = TrackedObjects(
        {"model": model, "optim": torch.optim.SGD(model.parameters()), "values": {"rule": lambda: 1}}
    )
    contents.capture(1)
    change(**contents.objects)
    with pytest.raises(StateError, match=complaint):
        contents.capture(2)


def test_sparse_momentum_and_complex_weights():
    def build():
        model = nn.ModuleList([nn.Embedding(9, 2, sparse=True), nn.Linear(2, 2, dtype=torch.complex128)])
        model.register_buffer("graph", torch.eye(3).to_sparse())
        return {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def step(index, model, optim):
        optim.zero_grad()
        model[1](model[0](torch.randint(9, (4,))).to(torch.complex128)).abs().sum().backward()
        optim.step()
        if index == 2:
            model.graph = torch.randn(3, 3).relu().to_sparse()

    assert_resumes(build, step)


def test_a_tensor_subclass_as_a_parameter_and_in_optimizer_state():
    def build():
        model = nn.Linear(4, 2)
        model.pair = nn.Parameter(TwoTensor(torch.randn(3), torch.randn(3)), requires_grad=False)
        return {"model": model, "optim": torch.optim.SGD(model.parameters())}

    def step(_, model, optim):
        model.pair += optim.state[model.pair].setdefault("sum", model.pair.clone()).mul_(0.7)

    assert type(assert_resumes(build, step)["model"].pair) is TwoTensor


@pytest.mark.skipif(RELEASE < (2, 13), reason="torchao needs a recent torch")
def test_an_8_bit_optimizer():
    from torchao.optim import AdamW8bit

    def build():
        model = nn.Linear(64, 64)
        return {"model": model, "optim": AdamW8bit(model.parameters(), 0.01)}

    with torch.compiler.set_stance("force_eager"):
        objects = assert_resumes(build, lambda _, model, optim: train(model, optim, 64), 3)
    assert hasattr(objects["optim"].state[objects["model"].weight]["exp_avg"], "codes")


def test_a_scheduler_keeps_its_configuration_and_the_scripts_own_functions():
    class Decay(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optim, config):
            self.rules, self.config = [lambda step: 1 / (step + 1), lambda step: step + 2], config
            super().__init__(optim)

        def get_lr(self):
            return [self.config.rates[0] * self.rules[0](self.last_epoch) / self.rules[1](self.last_epoch)]

    def build():
        config, model = OmegaConf.create({"betas": [0.9, 0.95], "rates": ["${betas.0}"]}), nn.Linear(4, 2)
        optim = torch.optim.AdamW([{"params": model.parameters(), "betas": config.betas}])
        return {"model": model, "optim": optim, "sched": Decay(optim, config)}

    def step(_, model, optim, sched):
        train(model, optim)
        sched.step()

    assert_resumes(build, step)
