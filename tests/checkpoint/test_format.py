"""The shard: a safetensors file that holds any ordinary state dict, with nothing pickled."""

import argparse
import collections
import contextlib
import dataclasses
import enum
import pathlib
import sys
import types

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from phalanx_train import StateError
from phalanx_train.shards.layout import ChunkMetadata, ShardLayout, TensorMetadata, split_rows
from phalanx_train.shards.tree import flatten, unflatten

keys = st.none() | st.integers() | st.text(max_size=3) | st.tuples(st.integers(0, 1), st.booleans())
leaves = keys | st.floats(allow_nan=False) | st.binary() | st.sampled_from([torch.half, range(3), 1j, np.float32(1.5)])
states = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.frozensets(keys, max_size=1)
        | st.dictionaries(keys, inner)
        | st.dictionaries(keys, inner).map(collections.OrderedDict)
        | st.dictionaries(keys, inner).map(lambda items: collections.defaultdict(list, items))
        | st.lists(inner).map(lambda items: collections.deque(items, 50))
    ),
    max_leaves=12,
)
TENSORS = {
    "weight": torch.randn(3, 5),
    "odd bytes": torch.arange(3, dtype=torch.uint8),
    "scalar": torch.tensor(7),
    "half": torch.randn(3).bfloat16(),
    "mask": torch.tensor([True, False]),
    "empty": torch.empty(0, 4),
    "transposed": torch.randn(2, 3).t(),
}


def shard_of(tensors, tree=b"the rest"):
    wholes = {path: TensorMetadata.of(path, tensor) for path, tensor in tensors.items()}
    layout = ShardLayout(wholes, {path: ChunkMetadata.of(whole) for path, whole in wholes.items()}, tree_room=64)
    memory = memoryview(bytearray(layout.size))
    for path, view in layout.views(memory).items():
        view.copy_(tensors[path])
    layout.write_frame(memory, tree)
    return memory


SHARD = bytes(shard_of(TENSORS))


def test_the_safetensors_library_reads_a_shard_and_so_do_we():
    memory = memoryview(bytearray(SHARD))
    layout = ShardLayout.read(memory)
    assert layout.tree(memory) == b"the rest"
    for loaded in (safetensors.torch.load(SHARD), layout.views(memory)):
        torch.testing.assert_close({path: loaded[path] for path in TENSORS}, TENSORS, rtol=0, atol=0)
    assert layout.tensors["transposed"].empty("cpu").stride() == TENSORS["transposed"].stride()


@given(st.integers(0, len(SHARD)), st.integers(0, 8), st.binary(max_size=8))
def test_a_damaged_shard_is_read_or_refused_and_nothing_else(at, cut, junk):
    damaged = memoryview(bytearray(SHARD[:at] + junk + SHARD[at + cut :]))
    with contextlib.suppress(StateError):
        assert len(ShardLayout.read(damaged).views(damaged)) == len(TENSORS)


def test_a_header_that_claims_too_much_is_refused():
    with pytest.raises(StateError, match="claims"):
        ShardLayout.read(memoryview(b"\xff" * 8 + SHARD[8:]))


@given(states)
def test_plain_state_comes_back_with_its_values_and_its_types(state):
    tensors, encoded = flatten({"it": state})
    assert repr(unflatten(encoded, tensors.get)) == repr({"it": state})


def test_tensors_arrays_and_module_versions_come_back():
    module = torch.nn.BatchNorm1d(2).state_dict()
    state = {"it": {0: torch.zeros(1), "0": torch.ones(1), "array": np.eye(2)[:, :1], "module": module}}
    tensors, encoded = flatten(state)
    back = unflatten(encoded, tensors.get)
    torch.testing.assert_close(back, state)
    assert back["it"]["module"]._metadata == module._metadata


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (object(), "it/0, which is a builtins.object"),
        (collections.namedtuple("Unnamed", "a")(1), "top level"),
        (np.array([None]), "numpy.ndarray"),
        ("\ud800", "Unicode"),
    ],
)
def test_what_only_pickle_could_save_is_refused_by_its_path(value, complaint):
    with pytest.raises(StateError, match=complaint):
        flatten({"it": [value]})


Pair = collections.namedtuple("Pair", "a b")
Phase = enum.Flag("Phase", "WARM COLD")


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float
    phase: Phase = Phase.WARM


class Attributes(dict):
    def __init__(self, *, depth):
        super().__init__(depth=depth)
        self.__dict__ = self


class History(list):
    pass


@pytest.mark.parametrize(
    "value",
    [
        Pair(1, [Phase.WARM | Phase.COLD]),
        Settings(0.5),
        argparse.Namespace(out=pathlib.Path("/a/b"), more=types.SimpleNamespace(a=1)),
        Attributes(depth=2),
        History([1, 2]),
        collections.UserDict(a=1),
        collections.defaultdict(History, a=History()),
        OmegaConf.create({"a": [1, {"b": None}]}),
        torch.arange(4).max(0),
        torch.eye(2, dtype=torch.complex128),
        torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], check_invariants=True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_collections_and_records_come_back_as_their_own_classes(value):
    tensors, encoded = flatten({"it": value})
    back = unflatten(encoded, tensors.get, lambda *key: tensors.functions[key])["it"]
    assert type(back) is type(value) and repr(back) == repr(value) and back is not value
    assert getattr(back, "__dict__", {}).keys() == getattr(value, "__dict__", {}).keys()


@pytest.mark.parametrize("kind", ["subclass", "enum", "path", "tuple", "holder"])
@pytest.mark.parametrize("name", ["builtins:print", "io:StringIO", "argparse:ArgumentParser", "this:s"])
def test_a_checkpoint_cannot_have_a_module_imported_or_another_kind_of_class_built(kind, name):
    node = ["parts", kind, name, ["value", "items", "attributes"], ["x", None, None], None]
    with pytest.raises((StateError, ValueError), match=r"import or define|is no "):
        unflatten(msgspec.msgpack.encode({"it": node}), print, print)
    assert "this" not in sys.modules


def test_a_state_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(StateError, match="contains itself"):
        flatten({"it": loop})


@given(
    st.lists(
        st.tuples(st.sampled_from(["F64", "U8"]), st.lists(st.integers(1, 9), min_size=1, max_size=2)), min_size=1
    ),
    st.integers(1, 9),
)
def test_shares_cover_each_row_once_and_are_even_to_within_a_row(specs, ranks):
    tensors = {str(index): TensorMetadata(dtype, tuple(shape)) for index, (dtype, shape) in enumerate(specs)}
    covered = {path: torch.zeros(whole.shape, dtype=whole.torch_dtype) for path, whole in tensors.items()}
    widest_row = max(whole.nbytes // whole.shape[0] for whole in tensors.values())
    for share in split_rows(tensors, ranks):
        size = sum(piece.within(covered[path]).add_(1).nbytes for path, piece in share.items())
        assert size <= sum(whole.nbytes for whole in tensors.values()) / ranks + widest_row
    assert all((counts == 1).all() for counts in covered.values())
