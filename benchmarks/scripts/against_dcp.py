"""Times `commit()` and DCP's `async_save` on the same state, in turns. `against_dcp.py MIB`."""

import sys
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from probe import point
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import phalanx_train as phalanx

warnings.simplefilter("ignore")
dist.init_process_group("gloo")
model = torch.nn.ParameterList(torch.ones(128 << 10) for _ in range(2 * int(sys.argv[1])))  # of half a MiB each
state = phalanx.State(model=model)
# It is kept, so that its shared memory is reused. Staging on a thread would only move the wait to the next step.
stager = DefaultStager(
    StagingOptions(
        use_pinned_memory=False, use_shared_memory=True, use_async_staging=False, use_non_blocking_copy=False
    )
)
while True:
    point("idle", step=state.step)
    began = time.perf_counter()
    saving = dcp.async_save(model.state_dict(), checkpoint_id="dcp", async_stager=stager)
    theirs = time.perf_counter() - began
    saving.result()
    began = time.perf_counter()
    state.commit()
    point("timed", ours=time.perf_counter() - began, theirs=theirs)
