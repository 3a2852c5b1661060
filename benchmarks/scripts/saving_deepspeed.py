"""DeepSpeed's ZeRO 2 in bf16, saved by the engine and by `State`. See turns.py."""

import os

import torch
import torch.distributed as dist
from turns import FOLDER, STEPS, Clock, Transformer, samples, state_of

import phalanx_train as phalanx

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain Gloo, and nothing to compile
deepspeed.init_distributed("gloo")
model = Transformer()
optim = torch.optim.AdamW(model.parameters())
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
engine, *_ = deepspeed.initialize(model=model, optimizer=optim, config=config)
state = phalanx.State(engine=engine)
clock = phalanx.untracked(Clock())
for step in range(state.step + 1, STEPS + 1):
    clock.end()  # here, since a snapshot may wait for the end of the iteration
    engine.backward(engine(samples(1).bfloat16())["loss"])
    engine.step()
    if clock.begin(step, lambda: state_of(model, optim)) == "engine.save_checkpoint":
        engine.save_checkpoint(FOLDER)
    state.commit()
dist.barrier()
dist.destroy_process_group()
