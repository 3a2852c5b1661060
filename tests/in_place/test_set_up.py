"""What a function does to the set-up's objects is undone, in place, and what cannot be undone is named."""

import argparse
import collections
import copy
import dataclasses
import functools
import io
import logging
import mmap
import random
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import phalanx_train as phalanx
from phalanx_launcher.zygote.source import ScriptSource
from phalanx_train.worker.recovery.objects import MAX_ITEMS, Objects
from phalanx_train.worker.recovery.settings import Settings
from phalanx_train.worker.recovery.tensors import MAX_COPIED, CannotPutBackError


def kept(room=1 << 30, **roots):
    objects = Objects(lambda name: name == __name__, room)
    objects.keep([], roots.items())
    return objects


def described(net):
    tensors = [*net.named_parameters(remove_duplicate=False), *net.named_buffers()]
    return (
        [(name, id(each), each.dtype, each.requires_grad, each.grad, each.tolist()) for name, each in tensors],
        [(type(each), each.training, sorted(vars(each)), len(each._forward_hooks)) for each in net.modules()],
    )


def trains(net):
    net(torch.randn(3, 4)).sum().backward()
    torch.optim.SGD(net.parameters(), lr=1).step()


CHANGES = {
    "trains": trains,
    "writes through data": lambda net: net[0].weight.data.mul_(2),
    "casts": lambda net: net.double(),
    "freezes": lambda net: net.requires_grad_(False).eval(),
    "hooks": lambda net: net[0].register_forward_hook(lambda *_: None),
    "replaces a layer": lambda net: net.__setitem__(0, nn.Identity()),
    "parametrizes": lambda net: nn.utils.parametrizations.weight_norm(net[0]),
    "frees a storage": lambda net: net[0].bias.untyped_storage().resize_(0),
    "empties": lambda net: net.to_empty(device="meta"),
    "adds an attribute": lambda net: setattr(net, "steps", 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_is_put_back(change):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    net[2].weight = net[0].weight
    before, objects = described(net), kept(net=net)
    for _ in range(2):
        CHANGES[change](net)
        objects.put_back()
        assert described(net) == before
    trains(net)


def test_hooks_on_a_parameter_do_not_pile_up():
    weight, calls = nn.Parameter(torch.ones(2)), []
    objects = kept(weight=weight)
    for _ in range(3):
        weight.register_hook(calls.append)
        weight.register_post_accumulate_grad_hook(calls.append)
        calls.clear()
        weight.sum().backward()
        assert len(calls) == 2
        objects.put_back()


def test_a_lazy_module_and_one_on_the_meta_device_are_unmade_again():
    lazy, meta = nn.LazyLinear(2), nn.Linear(2, 2, device="meta")
    objects = kept(lazy=lazy, meta=meta)
    for width in (3, 5):
        assert lazy(torch.ones(width)).shape == meta.to_empty(device="cpu").bias.shape
        objects.put_back()
        assert lazy.has_uninitialized_params() and meta.weight.is_meta


def test_an_optimizer_of_the_set_up_forgets_its_state_and_its_scheduler():
    net = nn.Linear(4, 4)
    optim = torch.optim.Adam(net.parameters(), lr=1.0)
    objects = kept(optim=optim)
    for _ in range(2):
        schedule = torch.optim.lr_scheduler.LambdaLR(optim, lambda _: 0.5)
        assert schedule.get_last_lr() == [0.5] and not optim.state
        net(torch.ones(4)).sum().backward()
        optim.step()
        objects.put_back()
        assert optim.param_groups[0]["lr"] == 1.0 and net.weight.grad is None


@dataclasses.dataclass(slots=True)
class Config:
    rate: float = 1.0


class Counted:
    made = 0

    def __init__(self):
        Counted.made += 1
        self.seen = collections.defaultdict(list)


def test_the_scripts_own_objects_classes_closures_and_generators_are_put_back():
    total, config, counted, args = 0, Config(), Counted(), argparse.Namespace(rate=1.0)
    draws, array, lines = np.random.default_rng(0), np.zeros(3), io.BufferedReader(io.BytesIO(b"a\nb\n"))
    cached = functools.cache(lambda: random.random())

    def train(history=[]):  # noqa: B006
        nonlocal total
        total += 1
        config.rate /= 2
        args.rate /= 2
        counted.seen["loss"].append(1)
        history.append(1)
        array[0] += 1
        Counted()
        misses = cached.cache_info().currsize, cached() < 1
        values = total, config.rate, args.rate, counted.seen, history, array.tolist(), Counted.made, misses
        return copy.deepcopy((values, draws.random(), lines.readline()))

    objects = kept(train=train)
    first = train()
    objects.put_back()
    assert train() == first != train()


class EasyDict(dict):
    """As the library's, which keeps each value twice."""

    __module__ = "easydict"

    def __setattr__(self, name, value):
        self[name] = vars(self)[name] = value


def test_the_attributes_of_a_librarys_dict_are_put_back():
    config = EasyDict()
    config.rate = 1.0
    objects = kept(config=config)
    config.rate *= 4
    objects.put_back()
    assert config.rate == config["rate"] == 1.0


@pytest.mark.parametrize("maxsize", [None, 2])
def test_what_a_cached_function_has_returned_in_the_set_up_is_put_back(maxsize):
    load = functools.lru_cache(maxsize)(lambda name: {"net": nn.Linear(4, 4)})
    before, objects = described(load("small")["net"]), kept(load=load)
    trains(load("small").pop("net"))
    objects.put_back()
    assert described(load("small")["net"]) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda sample: sample.update(label=1),
        lambda sample: sample["ids"].append(0),
        lambda sample: sample["image"].div_(2),
        lambda sample: sample["boxes"].fill(0),
    ],
)
def test_a_change_to_the_items_of_a_long_list_is_named(change):
    samples = [{"label": 0, "ids": [1], "image": torch.ones(2), "boxes": np.ones(2)} for _ in range(MAX_ITEMS + 300)]
    objects = kept(samples=samples)
    samples.reverse()
    objects.put_back()
    for sample in samples:
        change(sample)
    with pytest.raises(CannotPutBackError, match="changed data in `samples`"):
        objects.put_back()


def test_a_modules_globals_are_put_back_and_compiled_code_keeps_its_names():
    module = types.ModuleType("script")
    module.best = 1
    objects = Objects(lambda _: False, 0)
    objects.keep([module], [])
    module.best, module.__dict__["__compiled_fn_1"] = 2, print
    objects.put_back()
    assert module.best == 1 and "__compiled_fn_1" in vars(module)


VALUES = st.recursive(
    st.integers(),
    lambda items: st.one_of(
        st.lists(items),
        st.lists(items).map(tuple),
        st.lists(items).map(collections.deque),
        st.sets(st.integers()),
        st.dictionaries(st.text(max_size=2), items),
        st.dictionaries(st.text(max_size=2), items).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


def scramble(value, draws):
    for item in list(value.values() if isinstance(value, dict) else () if isinstance(value, int) else value):
        scramble(item, draws)
    if isinstance(value, int | tuple) or draws.random() < 0.3:
        return
    if draws.random() < 0.3:
        value.clear()
    elif isinstance(value, dict):
        key = next(iter(value), "new")
        value[key] = value.pop(key, 0)
    else:
        (value.add if isinstance(value, set) else value.append)(7)


@given(VALUES, st.randoms())
def test_any_nest_of_containers_is_put_back_with_its_order(value, draws):
    before = copy.deepcopy(value)
    keys, objects = list(value) if isinstance(value, dict) else None, kept(value=value)
    scramble(value, draws)
    objects.put_back()
    assert value == before
    assert keys is None or list(value) == keys


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_large_data_has_no_copy_and_a_change_to_it_is_named(make):
    data = make(MAX_COPIED // 2)
    objects = kept(room=0, corpus={"tokens": data})
    objects.put_back()
    data += 1
    with pytest.raises(CannotPutBackError, match="changed data in `corpus`"):
        objects.put_back()


def test_weights_that_there_is_no_memory_to_copy_are_refused():
    with pytest.raises(CannotPutBackError, match="no memory for a copy"):
        kept(room=100, net=nn.Linear(8, 8))


def test_an_iterator_is_an_obstacle_unless_it_has_ended_or_is_untracked():
    ended = (each for each in ())
    list(ended)
    assert not kept(ended=ended, ids=phalanx.untracked(iter(range(3)))).obstacle
    assert "in `batches`" in kept(batches=[iter(range(3))]).obstacle


VIEWS = {
    "cast": ("r", lambda mapped: mapped.astype(np.float32)),
    "copied": ("r+", lambda mapped: mapped.copy()),
    "copied on write": ("c", lambda mapped: mapped),
    "the file's": ("r+", lambda mapped: mapped),
    "the file's, as a plain array": ("r+", np.asarray),
    "the file's, as a tensor": ("r+", torch.from_numpy),
}


@pytest.mark.parametrize("is_a_librarys", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_what_came_from_a_mapped_file_is_put_back_or_noticed_and_the_file_is_left_alone(tmp_path, name, is_a_librarys):
    mode, view = VIEWS[name]
    np.save(file := tmp_path / "numbers.npy", np.arange(3.0))
    numbers, is_the_files = view(np.load(file, mmap_mode=mode)), "file's" in name
    holder = type("Table", (), {"__module__": "library"})()
    holder.numbers = numbers
    objects = kept(numbers=holder if is_a_librarys else numbers)
    objects.put_back()
    numbers *= 2
    if is_the_files or is_a_librarys:
        with pytest.raises(CannotPutBackError, match="`numbers`"):
            objects.put_back()
    else:
        objects.put_back()
        assert numbers.tolist() == [0, 1, 2]
    assert np.load(file).tolist() == ([0, 2, 4] if is_the_files else [0, 1, 2])
    assert is_a_librarys or objects.shares_memory == is_the_files


def test_an_array_in_memory_that_a_fork_would_share_is_put_back_and_prevents_forks():
    numbers = np.frombuffer(mmap.mmap(-1, 16))
    objects = kept(numbers=numbers)
    numbers += 1
    objects.put_back()
    assert numbers.tolist() == [0, 0] and objects.shares_memory and not kept(numbers=numbers.copy()).shares_memory


def test_the_processs_settings_are_put_back(monkeypatch, tmp_path):
    def look():
        switches = torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.is_grad_enabled()
        return switches, torch.empty(0).device, random.random(), np.random.rand(), torch.rand(1).item(), list(sys.path)

    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("tests.training")
    settings = Settings(lambda name: name == "tests")
    before = look()
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    torch.set_grad_enabled(False)
    torch.set_default_device("meta")
    sys.path.append("elsewhere")
    log.addHandler(logging.NullHandler())
    settings.put_back()
    assert look() == before and not log.handlers


@pytest.mark.parametrize("function_seeds", [False, True])
def test_cuda_generators_that_the_function_has_started_go_back_to_their_first_seed(monkeypatch, function_seeds):
    """A CPU's generator stands in. CUDA starts with the set-up's seed, or else with one of its own."""
    torch.manual_seed(5)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    settings, generator = Settings(lambda _: False), torch.Generator().manual_seed(7)
    if function_seeds:
        torch.manual_seed(generator.manual_seed(9).initial_seed())
    torch.rand(3, generator=generator)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    settings.put_back_draws()
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(5 if function_seeds else 7).get_state())


def test_outside_the_launcher_it_is_an_ordinary_call_and_a_generator_is_refused():
    assert phalanx.recoverable(lambda first, second: first - second)(3, second=1) == 2
    with pytest.raises(TypeError, match="takes a function"):
        phalanx.recoverable(lambda: (yield))


@pytest.mark.parametrize(
    ("line", "is_recoverable"),
    [
        ("@phalanx_train.recoverable", True),
        ("    @recoverable", True),
        ("phalanx_train.recoverable(main)()", True),
        ("# @phalanx_train.recoverable", False),
        ("raise Error('not recoverable')", False),
    ],
)
def test_standbys_are_started_only_for_a_script_that_uses_the_decorator(tmp_path, line, is_recoverable):
    (tmp_path / "train.py").write_text(f"import phalanx_train\n{line}\n")
    assert ScriptSource([str(tmp_path / "train.py")]).is_recoverable() == is_recoverable
