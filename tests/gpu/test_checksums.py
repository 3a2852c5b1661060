"""The checksums that a GPU makes depend on the values, and on nothing else."""

import pytest
import torch

from phalanx_train.worker.snapshot import checksums, sharing
from tests.gpu.device import DEVICE

pytestmark = pytest.mark.gpu


def checksum(*tensors):
    return b"".join(each.cpu().numpy().tobytes() for each in checksums.of(tensors))


def test_changes_that_a_plain_sum_would_cancel_are_seen():
    values = torch.randn(4 * 4093, dtype=torch.float64, device=DEVICE)
    moved, swapped = values.view(torch.int64).clone(), values.clone()
    moved[0] += 1
    moved[1] -= 1
    swapped[[0, 4093]] = values[[4093, 0]]
    variants = [values, -values, values.flip(0), values.roll(4093), swapped, moved.view(torch.float64)]
    assert len(set(map(checksum, variants))) == len(variants)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.complex64])
def test_the_place_in_memory_does_not_matter(dtype):
    values = torch.randn(70_001, device=DEVICE).relu().to(dtype)
    for tensor in (values[1:], values[::2], values[1:].view(7, -1).T, values[3], values[5::70_000], values.conj()):
        copy = tensor.resolve_conj().clone(memory_format=torch.contiguous_format)
        assert checksum(tensor) == checksum(copy) != b""
        assert checksum(tensor, values[:0], values) == checksum(copy, values)


def test_replicas_have_one_digest_until_a_bit_differs():
    tensors = {"weight": torch.randn(300, 300, device=DEVICE), "bias": torch.randn(7, device=DEVICE).bfloat16()}
    replica = {name: each.clone() for name, each in tensors.items()}
    assert sharing.digest(replica) == sharing.digest(tensors)
    replica["weight"].view(torch.int32)[17, 4] ^= 1
    assert sharing.digest(replica) != sharing.digest(tensors)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex64])
def test_a_digest_is_of_the_values_wherever_they_lie(dtype):
    values = torch.randn(71, device=DEVICE).relu().to(dtype)
    for tensor in (values[1:-1], values[::2], values[1:].view(7, -1).T, values.conj()):
        copy = tensor.resolve_conj().clone(memory_format=torch.contiguous_format)
        assert sharing.digest({"weight": tensor}) == sharing.digest({"weight": copy})
        copy.view(-1).view(torch.uint8)[-1] ^= 1
        assert sharing.digest({"weight": tensor}) != sharing.digest({"weight": copy})
