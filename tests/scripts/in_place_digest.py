"""The final state of a script that trains with a framework."""

import hashlib

import torch


def digest(model, optim, *values):
    moments = [tensor for each in optim.state.values() for tensor in each.values()]
    tensors = [*model.state_dict().values(), *moments, torch.get_rng_state()]
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors) + repr(values).encode()).hexdigest()
