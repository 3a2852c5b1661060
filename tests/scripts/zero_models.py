"""Small DeepSpeed engines, one for each way in which DeepSpeed lays out its state."""

import contextlib
import gc
import hashlib
import sys

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

BF16 = {"bf16": {"enabled": True}}
# The scale is so high that steps overflow, and it grows again after two good ones.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2, "hysteresis": 1}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
SPLIT = {"sub_group_size": 40, "stage3_param_persistence_threshold": 10}

# By name: the stage, its settings, and the rest of the configuration.
VARIANTS = {
    "zero0": (0, {}, {}),
    "zero0_bf16": (0, {}, BF16),
    "zero0_fp16": (0, {}, FP16),
    "zero1_bf16": (1, {}, BF16),
    "zero1_fp32_gradients": (1, {}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2": (2, {"round_robin_gradients": True}, {}),
    "zero2_fp16": (2, {}, FP16),
    "zero2_offload": (2, OFFLOAD, BF16),
    "zero3": (3, SPLIT, {}),
    "zero3_bf16": (3, SPLIT, BF16),
    "zero3_fp16": (3, {}, FP16),
    "zero3_offload": (3, SPLIT | OFFLOAD | {"offload_param": {"device": "cpu"}}, BF16),
}


class Net(nn.Module):
    """It has tied weights, frozen ones, a buffer, a counter, dropout, and a bias that is shorter than the world.

    One layer is used in only two steps of three.
    """

    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.tied = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.rare, self.wide, self.last = nn.Linear(7, 7), nn.Linear(7, 19), nn.Linear(19, 1)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("mean", torch.zeros(7))
        self.calls = 0

    def forward(self, x):
        x = x.to(self.first.weight.dtype)
        if self.training:
            self.calls += 1
            self.mean.lerp_(x.mean(0).to(self.mean.dtype), 1 / self.calls)
        hidden = self.tied(self.frozen(self.first(x - self.mean.to(x.dtype)).tanh()))
        if (self.calls - 1) // 2 % 3 != 1:
            hidden = self.rare(hidden)
        guess = self.last(nn.functional.dropout(self.wide(hidden).tanh(), 0.2, self.training))
        return (guess.float() - x.float().sum(1, keepdim=True)).square().mean()


def join():
    deepspeed.ops.__compatible_ops__ = {}  # so that nothing is compiled
    deepspeed.ops.op_builder.builder.OpBuilder.jit_load = lambda builder, *_, **__: sys.exit(f"compiles {builder.name}")
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU, if slowly
    gc.freeze()  # DeepSpeed collects garbage many times as it makes an engine
    deepspeed.init_distributed("gloo")


def make_engine(stage, settings=None, rest=None, optimizer=torch.optim.AdamW, model=None, **arguments):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 3, "total_num_steps": 30}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100, **(settings or {})},
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        **(rest or {}),
    }
    config = {key: value for key, value in config.items() if value is not None}
    is_born_split = stage == 3 and rest == BF16
    with deepspeed.zero.Init(config_dict_or_path=config) if is_born_split else contextlib.nullcontext():
        model = model or Net()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    groups = [{"params": [each for name, each in trained.items() if name.endswith(end)]} for end in ("weight", "bias")]
    return deepspeed.initialize(
        model=model, optimizer=optimizer and optimizer(groups, lr=0.02), config=config, **arguments
    )[0]


def digest(tensors):
    flat = (each.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes() for each in tensors)
    return hashlib.sha256(b"".join(flat)).hexdigest()[:16]


def whole_state(engine):
    """What must be the same at any world size, as DeepSpeed's own functions gather it."""
    trained = [each for each in engine.parameters() if each.requires_grad]
    optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)
    has_stepped = any(optimizer.state.values())
    if engine.zero_optimization_stage() == 0:
        masters = [each for group in optimizer.param_groups for each in group["params"]]
        moments = [each["exp_avg_sq"] for each in map(optimizer.state.get, masters) if each]
    elif hasattr(engine.optimizer, "round_robin_bit16_groups"):  # DeepSpeed's functions miss a second group's state
        masters, moments = _in_model_order(engine, None), _in_model_order(engine, "exp_avg_sq") if has_stepped else []
    else:
        masters = [safe_get_full_fp32_param(each) for each in trained]
        moments = [safe_get_full_optimizer_state(each, "exp_avg_sq") for each in trained if has_stepped]
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        weights = digest(engine.parameters())
    return {
        "weights": weights,
        "masters": digest(masters),
        "moments": digest(moments),
        "adam steps": sorted({int(each["step"]) for each in optimizer.state.values() if each}),
        "counters": [engine.global_steps, engine.micro_steps, engine.global_samples, engine.skipped_steps],
        "rates": [engine.get_lr(), engine.lr_scheduler.get_last_lr()],
        "scale": float(getattr(getattr(engine.optimizer, "loss_scale_config", engine.optimizer), "cur_scale", 1)),
        "calls": engine.module.calls,
    }


def _in_model_order(engine, key):
    zero, found = engine.optimizer, {}
    for master, group in zip(zero.single_partition_of_fp32_groups, zero.round_robin_bit16_groups, strict=True):
        part = zero.optimizer.state[master][key] if key else master.detach()
        parts = [torch.empty_like(part) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(parts, part)
        sizes = [each.numel() for each in group]
        found |= dict(zip(group, torch.cat(parts)[: sum(sizes)].split(sizes), strict=True))
    return [found[each] for each in engine.parameters() if each in found]
