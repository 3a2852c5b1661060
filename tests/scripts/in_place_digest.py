"""The device of a script that trains with a framework, and its final state."""

import hashlib
import os

import torch

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
if DEVICE == "cuda":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)


def digest(model, optim, *values):
    moments = [tensor for each in optim.state.values() for tensor in each.values()]
    tensors = [*model.state_dict().values(), *moments, torch.get_rng_state()]
    tensors += [torch.cuda.get_rng_state()] if DEVICE == "cuda" else []
    data = b"".join(each.cpu().numpy().tobytes() for each in tensors)
    return hashlib.sha256(data + repr(values).encode()).hexdigest()
