"""The model that TEST_WORKLOAD names: `network()` is its set-up, and `loss_of(model)` a step's forward pass."""

import os

import torch._dynamo  # DDP would import it later, and a rank that waits in reserve should have it

if (name := os.environ.get("TEST_WORKLOAD", "mlp")) == "gpt2":
    from gpt2_model import loss_of, network
elif name == "compiled":
    from compiled_model import loss_of, network
else:
    from mlp_model import loss_of, network

__all__ = ["load_file", "loss_of", "network", "save_file"]


def load_file(model, optim):
    """Returns the step of the checkpoint that `save_file` has left; 0 if there is none."""
    if not os.path.exists("checkpoint.pt"):
        return 0
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optim.load_state_dict(saved["optim"])
    return saved["step"]


def save_file(model, optim, step):
    """Rank 0 saves every 20 steps."""
    if step % 20 == 0 and torch.distributed.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optim": optim.state_dict(), "step": step}, "checkpoint.tmp")
        os.replace("checkpoint.tmp", "checkpoint.pt")
