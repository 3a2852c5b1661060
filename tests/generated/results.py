"""Imported by each generated script, to tell the test what it ended with."""

import hashlib

import torch
from probe import point


def report(**objects):
    states = {name: each.state_dict() if hasattr(each, "state_dict") else each for name, each in objects.items()}
    point(
        "finished",
        digest={name: hashlib.sha256(repr(_bits(state)).encode()).hexdigest() for name, state in states.items()},
        finite=all(bool(tensor.isfinite().all()) for tensor in states["model"].values()),
    )


def _bits(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.detach().flatten().view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: _bits(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, list | tuple):
        return [_bits(each) for each in value]
    return value
