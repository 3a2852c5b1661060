"""Sums over each dimension of the mesh at every step, so the result shows who was in which group."""

import os

import torch
import torch.distributed as dist
from probe import point

import phalanx_train as phalanx

mesh = phalanx.device_mesh()
groups = {name: mesh.get_group(name) for name in mesh.mesh_dim_names}
members = {name: dist.get_process_group_ranks(group) for name, group in groups.items()}
made = sorted(groups, key=lambda name: int(groups[name].group_name))
point("mesh", groups=members, made=made, local_rank=int(os.environ["LOCAL_RANK"]), again=phalanx.device_mesh() is mesh)
totals = torch.zeros(3, device=mesh.device_type)
state = phalanx.State(totals=totals)
point("restored", step=state.step)
while state.step < 4:
    for index, group in enumerate(groups.values()):
        dist.all_reduce(value := torch.tensor(2.0 ** dist.get_rank(), device=totals.device), group=group)
        totals[index] += value
    point("step", step=state.step + 1)
    state.commit()
assert totals.tolist() == [4 * sum(2**rank for rank in ranks) for ranks in members.values()]
point("finished")
dist.destroy_process_group()
