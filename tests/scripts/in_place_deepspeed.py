"""A DeepSpeed engine at ZeRO stage 3 in a recoverable function."""

import deepspeed
import torch
from probe import point
from zero_models import Net, digest, join

import phalanx_train as phalanx

point("set-up")
torch.manual_seed(0)
net = Net()


@phalanx.recoverable
def train():
    join()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}}
    engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters(), 0.01), config=config)
    torch.manual_seed(engine.global_rank)
    state = phalanx.State(engine=engine)
    point("restored", step=state.step)
    for step in range(state.step + 1, 11):
        engine.backward(engine(torch.randn(4, 7)))
        engine.step()
        point("step", step=step)
        state.commit()
    return digest([each.ds_tensor for each in net.parameters()])


point("finished", digest=train())
torch.distributed.barrier()
