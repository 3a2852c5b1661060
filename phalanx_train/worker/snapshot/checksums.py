"""Checksums that a GPU makes of its own tensors, in a few kernels and with little memory."""

from collections.abc import Iterable, Iterator, Sequence

import torch

BATCH_BYTES = 64 << 20
_ALONE_BYTES = 32 << 20  # from here up, a part is read where it lies, and not joined to others first
_WORD = 8
_ROW = 4093  # words. A prime, so that a change to the top bit of each word, or of each second one, does not cancel


def split(tensor: torch.Tensor, flat: bool) -> Sequence[torch.Tensor]:
    """Views of the tensor, each of about `BATCH_BYTES` at most.

    Only a contiguous tensor can be `flat`; others keep their rows whole.
    """
    tensor = tensor.detach().view(-1) if flat else tensor.detach()
    if tensor.nbytes <= BATCH_BYTES:
        return [tensor]
    return torch.split(tensor, max(BATCH_BYTES // (tensor.nbytes // len(tensor)), 1))


def batches(parts: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """The indices of the parts that are to be read together."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for index, part in enumerate(parts):
        if part.nbytes >= _ALONE_BYTES:
            yield [index]
            continue
        batch, size = filling.get(kind := (part.device, part.dtype), ([], 0))
        if batch and size + part.nbytes > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(index)
        filling[kind] = batch, size + part.nbytes
    yield from (batch for batch, _ in filling.values())


def joined(batch: Sequence[torch.Tensor]) -> torch.Tensor:
    """A copy of the tensors' elements, in one dimension."""
    flat = [part if part.dim() == 1 else part.reshape(-1) for part in batch]
    return torch.cat(flat) if len(flat) > 1 else flat[0].clone(memory_format=torch.contiguous_format)


def of_batch(batch: Sequence[torch.Tensor]) -> torch.Tensor:
    """A checksum as bytes: the words are laid out as a table, and it has each row's and column's sum, and the rest.

    A change goes unseen only if it cancels in every row and in every column, which takes four words at least.
    """
    first = batch[0]
    is_readable = first.dim() == 1 == first.stride(0) and not (first.is_conj() or first.is_neg())
    in_place = len(batch) == 1 and is_readable and first.storage_offset() * first.itemsize % _WORD == 0
    data = (first if in_place else joined(batch)).view(torch.uint8)
    whole = len(data) - len(data) % (_ROW * _WORD)
    if not whole:
        return data.clone()
    table = data[:whole].view(torch.int64).view(-1, _ROW)
    return torch.cat([table.sum(1).view(torch.uint8), table.sum(0).view(torch.uint8), data[whole:]])


def of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors' checksums: one for each batch, on that batch's device."""
    parts = [part for each in tensors if each.numel() for part in split(each, each.is_contiguous())]
    return [of_batch([parts[index] for index in batch]) for batch in batches(parts)]
