"""The model that TEST_WORKLOAD names: `network()` is its set-up, and `loss_of(model)` a step's forward pass."""

import os

import torch._dynamo  # noqa: F401  DDP would import it later, and a rank that waits in reserve should have it

if (name := os.environ.get("TEST_WORKLOAD", "mlp")) == "gpt2":
    from gpt2_model import loss_of, network
elif name == "compiled":
    from compiled_model import loss_of, network
else:
    from mlp_model import loss_of, network

__all__ = ["loss_of", "network"]
