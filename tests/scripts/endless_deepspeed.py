"""A DeepSpeed engine at ZeRO stage 2, until the test says "end"."""

import deepspeed
import torch
from endless_pace import digest, goes_on, training
from probe import point
from zero_models import Net, join

import phalanx_train as phalanx

torch.manual_seed(0)
net = Net()


@training
def train():
    join()
    optim = torch.optim.AdamW(net.parameters(), 0.01)
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
    engine, *_ = deepspeed.initialize(model=net, optimizer=optim, config=config)
    torch.manual_seed(engine.global_rank)
    state = phalanx.State(engine=engine)
    point("restored", step=state.step)
    while goes_on(state.step, digest(net, optim)):
        engine.backward(engine(torch.randn(4, 7)))
        engine.step()
        state.commit()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train()
