"""Trains what `phalanx export` must find, and saves the whole weights beside the checkpoint, as expected.pt.

`loop` has a State with a Stateful under FSDP2 and a PEFT model under DDP, and `trainer` a Trainer with PEFT. `load`
loads a DCP export of the Stateful into a model that is split in another way.
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import phalanx_train as phalanx

mode, folder = sys.argv[1:]


class AppState:
    def __init__(self, model):
        self.model, self.optim = model, torch.optim.AdamW(model.parameters(), foreach=False)

    def state_dict(self, **options):
        model, optim = get_state_dict(self.model, self.optim, options=StateDictOptions(**options))
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optim, model_state_dict=state["model"], optim_state_dict=state["optim"])


def net():
    return nn.Sequential(nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 7), nn.BatchNorm1d(7))


def lora():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["model.norm"], task_type="CAUSAL_LM")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)


def loop(mesh):
    app, tuned, sharded = AppState(fully_shard(net(), mesh=mesh)), lora(), lora()
    for module in (*sharded.get_base_model().model.layers, sharded):
        fully_shard(module, mesh=mesh)
    wrapped, in_app = nn.parallel.DistributedDataParallel(tuned), AppState(sharded)
    optim = torch.optim.AdamW(each for each in tuned.parameters() if each.requires_grad)
    torch.manual_seed(1 + dist.get_rank())
    state = phalanx.State(app=app, tuned=wrapped, optim=optim, sharded=in_app)
    for _ in range(state.step, 3):
        tokens = torch.randint(20, (2, 8))
        app.model(torch.randn(4, 7)).pow(3).sum().backward()
        wrapped(tokens, labels=tokens).loss.backward()
        sharded(tokens, labels=tokens).loss.backward()
        for each in (app.optim, optim, in_app.optim):
            each.step()
            each.zero_grad()
        state.commit()
    wholes = [each.state_dict(full_state_dict=True) for each in (app, in_app)]
    return {"app": wholes[0], "tuned": tuned.state_dict(), "sharded": wholes[1]["model"]}


def trainer(_):
    from transformers import Trainer, TrainingArguments

    from phalanx_train.hf import PhalanxCallback

    args = TrainingArguments("out", max_steps=3, learning_rate=0.01, save_strategy="no", use_cpu=True)
    data, callback = [{"input_ids": row, "labels": row} for row in torch.randint(20, (64, 8))], PhalanxCallback()
    Trainer(model := lora(), args, train_dataset=data, callbacks=[callback]).train(callback.resume_path())
    return model.state_dict()


def load(mesh):
    app = AppState(parallelize_module(net(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}))
    dcp.load({"app": app}, checkpoint_id=folder)
    return app.state_dict(full_state_dict=True)


dist.init_process_group("gloo")
torch.manual_seed(0)
expected = globals()[mode](dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
if dist.get_rank() == 0:
    torch.save(expected, "expected.pt")
dist.barrier()
dist.destroy_process_group()
