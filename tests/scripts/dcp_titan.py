"""torchtitan's Llama, parallelized by torchtitan, with its own containers for the model, optimizer, schedule and data.

The arguments are the number of steps, and the degree of tensor parallelism. It saves at every second step, by
`save` and `async_save` in turn, and leaves its whole weights in expected.pt.
"""

import hashlib
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import without_triton  # noqa: F401
from probe import point
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torchtitan.components.checkpoint import ModelWrapper
from torchtitan.components.dataloader import ParallelAwareDataloader
from torchtitan.components.lr_scheduler import build_lr_schedulers
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.config import LRScheduler
from torchtitan.models.llama3.infra.parallelize import apply_fsdp, apply_tp
from torchtitan.models.llama3.model.args import TransformerModelArgs
from torchtitan.models.llama3.model.model import Transformer

from phalanx_train import dcp as ram


class Tokens(torch.utils.data.IterableDataset):
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def __iter__(self):
        while True:
            yield torch.randint(32, (9,), generator=self.generator)

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


def digest():
    """Of the whole weights, optimizer state and schedule, so it is the same however they are split."""
    values = wrapper.state_dict() | optimizers.state_dict() | {"epoch": schedulers.state_dict()["last_epoch"]}
    wholes = (each.full_tensor() if isinstance(each, DTensor) else each for _, each in sorted(values.items()))
    parts = (each.detach().numpy().tobytes() if torch.is_tensor(each) else repr(each).encode() for each in wholes)
    return hashlib.sha256(b"".join(parts)).hexdigest()


steps, tp = map(int, sys.argv[1:])
dist.init_process_group("gloo")
saving = dist.new_group()
dp = dist.get_world_size() // tp
mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
model = Transformer(TransformerModelArgs(dim=16, n_layers=1, n_heads=2, vocab_size=32, multiple_of=8, max_seq_len=8))
with torch.no_grad():
    model.init_weights()
if tp > 1:
    apply_tp(model, mesh["tp"], loss_parallel=False, enable_float8_tensorwise_tp=False)
apply_fsdp(model, mesh["dp"], torch.float32, torch.float32, pp_enabled=False)
for each in model.modules():
    if isinstance(each, FSDPModule):
        each.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM
optimizers = OptimizersContainer([model], torch.optim.AdamW, {"lr": 0.01})
schedulers = build_lr_schedulers(optimizers, LRScheduler(warmup_steps=3), 20)
loader = ParallelAwareDataloader(Tokens(mesh["dp"].get_local_rank()), mesh["dp"].get_local_rank(), dp, batch_size=2)
wrapper, progress = ModelWrapper(model), {"step": 0, "dp": dp}
others = {"optimizer": optimizers, "lr_scheduler": schedulers, "train_state": progress}

if ram.latest_step() is not None:
    dcp.load({"train_state": progress}, storage_reader=ram.Reader())
    state = wrapper.state_dict() | others | ({"dataloader": loader} if progress["dp"] == dp else {})
    dcp.load(state, storage_reader=ram.Reader())
    wrapper.load_state_dict(state)
    progress["dp"] = dp
    point("restored", step=progress["step"], digest=digest())

batches, futures = iter(loader), []
while progress["step"] < steps:
    progress["step"] += 1
    point("step", step=progress["step"])
    tokens = next(batches)
    optimizers.zero_grad()
    torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizers.step()
    schedulers.step()
    if progress["step"] % 2 == 0:
        state = wrapper.state_dict() | others | {"dataloader": loader}
        if progress["step"] % 4:
            dcp.save(state, storage_writer=ram.Writer(progress["step"]))
        else:
            futures.append(dcp.async_save(state, storage_writer=ram.Writer(progress["step"]), process_group=saving))

for future in futures:
    future.result()
weights = {key: each.full_tensor() for key, each in wrapper.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(weights, "expected.pt")
point("finished", digest=digest())
dist.barrier()
dist.destroy_process_group()
