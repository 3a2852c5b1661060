"""A rank's dropout goes on where it was, on whichever GPU it resumes."""

import struct

import pytest
import torch

from phalanx_train.shards.tree import flatten, unflatten
from phalanx_train.worker.contents import random_state
from tests.gpu.device import DEVICE

pytestmark = pytest.mark.gpu


class Counting:
    """As a CUDA generator, whose state is a seed and an offset."""

    def __init__(self):
        self._seed, self._offset = 7, 0

    def draw(self):
        self._offset += 4
        return self._seed, self._offset

    def get_state(self):
        return torch.tensor(list(struct.pack("<QQ", self._seed, self._offset)), dtype=torch.uint8)

    def set_state(self, state):
        self._seed, self._offset = struct.unpack("<QQ", bytes(state.tolist()))


class Real:
    def __init__(self):
        self._generator = torch.Generator("cuda").manual_seed(7)
        self.get_state, self.set_state = self._generator.get_state, self._generator.set_state

    def draw(self):
        return torch.rand(8, device="cuda", generator=self._generator).tolist()


@pytest.fixture
def start_on(monkeypatch):
    """Begins a rank on one of a node's GPUs. One real GPU has one number, so the node is a list of generators."""

    def start(number, count):
        node = [Real() if DEVICE == "cuda" else Counting() for _ in range(count)]
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [each.get_state() for each in node])
        monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, index: node[index].set_state(state))
        random_state.set_own_device(torch.device("cuda", number))
        return node

    monkeypatch.setattr(random_state, "_own", 0)
    return start


def stored(state):
    tensors, tree = flatten({"random": state})
    return unflatten(tree, tensors.__getitem__)["random"]


@pytest.mark.parametrize("release", ["this", "0.2.0"])
@pytest.mark.parametrize(("before", "after"), [((1, 4), (5, 8)), ((5, 8), (1, 4)), ((2, 4), (2, 4)), ((3, 4), (0, 1))])
def test_a_rank_draws_on_from_where_it_was(start_on, before, after, release):
    generator = start_on(*before)[before[0]]
    generator.draw()
    state = random_state.capture() | ({"cuda": torch.cuda.get_rng_state_all()} if release == "0.2.0" else {})
    saved, expected = stored(state), generator.draw()
    generator = start_on(*after)[after[0]]
    random_state.reinstate(saved)
    assert generator.draw() == expected


def test_a_rank_on_two_gpus_keeps_both_generators(start_on):
    first, second = start_on(2, 4)[2:]
    first.draw(), second.draw(), second.draw()
    saved, expected = stored(random_state.capture()), (first.draw(), second.draw())
    first, second = start_on(6, 8)[6:]
    random_state.reinstate(saved)
    assert (first.draw(), second.draw()) == expected


def test_a_rank_of_release_0_2_0_that_has_not_moved_keeps_its_own_whatever_gpu_0_drew(start_on):
    node = start_on(1, 2)
    node[0].draw(), node[0].draw(), node[1].draw()
    saved, expected = random_state.capture() | {"cuda": torch.cuda.get_rng_state_all()}, node[1].draw()
    node = start_on(1, 2)
    random_state.reinstate(saved)
    assert node[1].draw() == expected
