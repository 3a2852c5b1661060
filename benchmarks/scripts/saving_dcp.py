"""FSDP2, saved by `dcp.save` or by `dcp.async_save`: to files, and to Phalanx. See turns.py."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from turns import FOLDER, STEPS, TURNS, Clock, Transformer, samples, state_of

from phalanx_train import dcp as ram


class NoStorage(ram.Writer):
    """With this, `dcp.save` does only its own work: a plan for each tensor, and its collectives."""

    def write_data(self, plan, planner):
        (done := torch.futures.Future()).set_result([])
        return done


warnings.simplefilter("ignore")
dist.init_process_group("gloo")
mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
model = Transformer()
for module in (*model.layers, model):
    fully_shard(module, mesh=mesh)
optim = torch.optim.AdamW(model.parameters())
# It is kept, so that its shared memory is reused. Staging on a thread would only move the wait to the next step.
stager = DefaultStager(
    StagingOptions(
        use_pinned_memory=False, use_shared_memory=True, use_async_staging=False, use_non_blocking_copy=False
    )
)
assert ram.latest_step() is None
clock = Clock()
for step in range(1, STEPS + 1):
    model(samples(1))["loss"].backward()
    optim.step()
    optim.zero_grad()
    state = dict(zip(("model", "optim"), get_state_dict(model, optim), strict=True))  # every way of saving needs it
    match clock.begin(step, lambda: state_of(model, optim)):
        case "dcp.save":
            dcp.save(state, checkpoint_id=f"{FOLDER}/sync")
        case "dcp.save to nowhere":
            dcp.save(state, storage_writer=NoStorage(step))
        case "dcp.async_save":
            saving = dcp.async_save(state, checkpoint_id=f"{FOLDER}/async", async_stager=stager)
            clock.end()
            saving.result()
        case "snapshot" if "dcp.async_save" in TURNS:
            saving = dcp.async_save(state, storage_writer=ram.Writer(step))
            clock.end()
            saving.result()
        case "snapshot":
            dcp.save(state, storage_writer=ram.Writer(step))
    clock.end()
dist.barrier()
dist.destroy_process_group()
