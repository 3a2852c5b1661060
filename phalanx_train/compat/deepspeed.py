"""The one module that looks inside DeepSpeed's engine. It knows the classes by name, and so never imports DeepSpeed.

The engine's own checkpoints are of no use here: they go through files, are pickled, issue collectives, and leave out
the count of micro-steps.
"""

import contextlib
import functools
import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from phalanx_train.compat.ddp import Wrapper
from phalanx_train.compat.modules import class_names
from phalanx_train.errors import StateError

TESTED = "0.20"
COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")

_FIELDS = (
    *COUNTERS,
    *("_step_applied", "_global_grad_norm", "_is_gradient_accumulation_boundary", "_unmanaged_backward_count"),
)
_WRAPPER_FIELDS = ("overflow", "custom_loss_scaler", "external_loss_scale", "_global_grad_norm")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# For each class in which DeepSpeed wraps an optimizer: the attributes with the model's parameters and with the scaler.
_WRAPPERS = {
    "DeepSpeedZeroOptimizer": ("round_robin_bit16_groups", "loss_scaler"),
    "DeepSpeedZeroOptimizer_Stage3": ("fp16_groups", "loss_scaler"),
    "BF16_Optimizer": ("bf16_groups", None),
    "FP16_Optimizer": ("fp16_groups", "loss_scale_config"),
    "FP16_UnfusedOptimizer": ("fp16_groups", "loss_scale_config"),
}
_NEGLIGIBLE = 2.0**-30  # subtracting less than this from 1 leaves a float as it is

Layout = list[list[tuple[torch.Tensor, int]]]  # for each master: its parameters, with their offsets


def is_engine(value: object) -> bool:
    """Whether it is a `DeepSpeedEngine`."""
    module = sys.modules.get("deepspeed.runtime.engine")
    return module is not None and issubclass(type(value), getattr(module, "DeepSpeedEngine", ()))


def is_partitioned(tensor: object) -> bool:
    """Whether it is a parameter under ZeRO 3, which is empty except while it is gathered."""
    return hasattr(tensor, "ds_tensor")


def partition_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a parameter under ZeRO 3; any other tensor itself."""
    part: torch.Tensor | None = getattr(tensor, "ds_tensor", None)
    return tensor if part is None else part


def whole_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """A parameter's shape when it is gathered."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def has_optimizer(engine: Any) -> bool:
    """Whether an engine has an optimizer, and does not only run its model."""
    return vars(engine).get("basic_optimizer") is not None


def optimizer_of(engine: Any) -> Optimizer | None:
    """The torch optimizer that an engine steps; None if it has none."""
    outer = vars(engine).get("optimizer")
    inner = outer if isinstance(outer, Optimizer) else getattr(outer, "optimizer", None)
    return inner if isinstance(inner, Optimizer) else None


def parts_of(engine: Any) -> list[Any]:
    """An engine's optimizer, in each of its forms, and its scheduler."""
    parts = (optimizer_of(engine), *map(vars(engine).get, ("optimizer", "basic_optimizer", "lr_scheduler")))
    return list({id(each): each for each in parts if each is not None}.values())


@contextlib.contextmanager
def required_names() -> Iterator[None]:
    """Within, a name that this DeepSpeed lacks raises `StateError`."""
    try:
        yield
    except AttributeError as error:
        raise StateError(
            f"State does not work with deepspeed {getattr(sys.modules['deepspeed'], '__version__', '')}, "
            f"which has no {error.name or error}; it is tested with {TESTED}"
        ) from None


def unsupported(engine: Any) -> str | None:
    """The first feature of the engine whose state is not saved; None if there is none."""
    kinds, optimizer, config = class_names([engine]), optimizer_of(engine), engine._config
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    ranks, wrapper = torch.distributed.get_world_size(), type(engine.optimizer).__name__
    parts = [(each.ds_tensor, each) for each in engine.module.parameters() if is_partitioned(each)]
    features = {
        "a pipeline engine": "PipelineEngine" in kinds,
        "the hybrid engine": "DeepSpeedHybridEngine" in kinds,
        "MoE layers": engine.has_moe_layers,
        "tensor or model parallelism": engine.seq_dp_world_size != ranks,
        "offload to NVMe": any(each is not None and each.device == "nvme" for each in offloads),
        "an offload_optimizer.ratio below 1": engine.zero_partial_offload() != 1,
        "zero_quantized_nontrainable_weights": engine.zero_quantized_nontrainable_weights(),
        "quantized training": any(getattr(each, "enabled", False) for _, each in config.quantization_config),
        "curriculum learning": engine.curriculum_learning_enabled(),
        "random-LTD": engine.random_ltd_enabled(),
        "autotuning": engine.autotuning_enabled(),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "the Muon optimizer": "MuonWithAuxAdam" in class_names([optimizer]),
        "an optimizer that is no torch.optim.Optimizer": has_optimizer(engine) and optimizer is None,
        f"the optimizer {wrapper}": optimizer not in (None, engine.optimizer) and wrapper not in _WRAPPERS,
        "parameters that are partitioned over only some ranks, or quantized": any(
            (part.numel(), part.dtype) != (-(-whole.ds_numel // ranks), whole.dtype) for part, whole in parts
        ),
    }
    return next((feature for feature, applies in features.items() if applies), None)


class Engine:
    """A `DeepSpeedEngine` that `unsupported` has passed.

    Attributes:
        optimizer: the torch optimizer inside DeepSpeed's. It steps the masters, which at stage 0 in fp32 are the
            model's own parameters.
    """

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.module: torch.nn.Module = engine.module
        self.stage = int(engine.zero_optimization_stage())
        self.optimizer = optimizer_of(engine)
        self.scheduler: Any = engine.lr_scheduler
        self._wrapper = None if self.optimizer in (None, engine.optimizer) else engine.optimizer
        groups, scaler = _WRAPPERS.get(type(self._wrapper).__name__, (None, None))
        self._groups: list[list[torch.Tensor]] = getattr(self._wrapper, groups) if groups else []
        self._scaler = scaler
        self._first_groups = [dict(group) for group in (self.optimizer.param_groups if self.optimizer else ())]

    @property
    def trained(self) -> list[torch.Tensor]:
        """The model's parameters that the optimizer changes."""
        groups = self._groups or [group["params"] for group in self._first_groups]
        return [each for group in groups for each in group]

    @property
    def batch(self) -> tuple[int, int]:
        """The samples in a rank's micro-batch, and the micro-batches in a step."""
        return self.engine.train_micro_batch_size_per_gpu(), self.engine.gradient_accumulation_steps()

    @batch.setter
    def batch(self, batch: tuple[int, int]) -> None:
        self.engine.set_train_micro_batch_size(batch[0])
        self.engine.set_train_batch_size(batch[0] * batch[1] * self.engine.dp_world_size)

    @property
    def is_offloaded(self) -> bool:
        """Whether the script has called `offload_states`, and not yet `reload_states`."""
        return bool(getattr(self._wrapper, "offloaded_states", ()))

    def layout(self) -> Layout:
        """Where the parameters lie, as `shards.partitions.Placement` has it. It is empty at stage 0."""
        if self.stage == 0:
            return []
        offsets = getattr(self._wrapper, "round_robin_bit16_offsets", None) or [
            itertools.accumulate((partition_of(each).numel() for each in group), initial=0) for group in self._groups
        ]
        return [list(zip(*pair, strict=False)) for pair in zip(self._groups, offsets, strict=True)]

    @contextlib.contextmanager
    def masters_in_groups(self) -> Iterator[None]:
        """Within, the optimizer's groups have the masters. Stage 3 otherwise puts each there only to step it."""
        if self.stage < 3 or self._wrapper is None:
            yield
            return
        self._wrapper._set_fp32_optimizer_param_groups()
        try:
            yield
        finally:
            self._wrapper._clear_fp32_optimizer_param_groups()

    def numbers(self) -> dict[str, dict[str, Any]]:
        """The counters, the loss scale, and what the engine reports of its last step."""
        found = {
            key: {name: getattr(owner, name) for name in names if key == "engine" or hasattr(owner, name)}
            for key, (owner, names) in self._owners().items()
        }
        return found | {key: scaler.state_dict() for key, scaler in self._autocast_scalers().items()}

    def set_numbers(self, saved: dict[str, dict[str, Any]]) -> None:
        """Put back what `numbers` returned."""
        for key, (owner, names) in self._owners().items():
            for name in saved[key].keys() & names:
                setattr(owner, name, saved[key][name])
        for key, scaler in self._autocast_scalers().items():
            scaler.load_state_dict(saved[key])

    def after_backward(self, call: Callable[[], None]) -> None:
        """Have each backward pass end with `call`, whether `engine.backward` or `loss.backward` began it."""
        finish = self.engine._backward_epilogue

        @functools.wraps(finish)
        def finish_and_call() -> None:
            finish()
            call()

        self.engine._backward_epilogue = finish_and_call

    def refresh(self, steps: int) -> None:
        """Renew what DeepSpeed derives from its state, once that is restored. At stage 3 it is a collective.

        `steps` is how often the optimizer has stepped.
        """
        if self.stage == 3:
            getattr(self._wrapper, "parameter_offload", self.engine.optimizer).partition_all_parameters()
        if self._wrapper is not None and self.stage == 3:
            self._wrapper.checkpoint_event_epilogue()  # small parameters stay gathered from one step to the next
        elif self._wrapper is not None and self.stage:
            self._wrapper._relink_hp_params_optimizer_state()
        self._replay_bias_correction(steps)

    def _owners(self) -> dict[str, tuple[object, tuple[str, ...]]]:
        return {
            "engine": (self.engine, _FIELDS),
            "optimizer": (self._wrapper, _WRAPPER_FIELDS),
            "scaler": (self._scaler and getattr(self._wrapper, self._scaler), _SCALER_FIELDS),
            "scheduler": (self.scheduler, ("_last_lr",)),  # which DeepSpeed's own leave out of their state
        }

    def _autocast_scalers(self) -> dict[str, torch.amp.GradScaler]:
        scaler = self.engine.torch_autocast_z0_gradscaler or getattr(self._wrapper, "torch_autocast_gradscaler", None)
        return {"autocast": scaler} if scaler else {}

    @torch.no_grad()
    def _replay_bias_correction(self, steps: int) -> None:
        """Take `steps` steps on stand-in parameters, if the optimizer is DeepSpeed's Adam for CPUs.

        Its C++ keeps the powers of the betas as running products. If the count of steps jumps it calls `pow`, which
        gives other last bits.
        """
        optimizer: Any = self.optimizer
        kinds = class_names([optimizer])
        if not ("DeepSpeedCPUAdam" in kinds or ("FusedAdam" in kinds and self.engine.device.type == "cpu")):
            return
        if max(max(group["betas"]) for group in self._first_groups) ** steps < _NEGLIGIBLE:
            return
        kept = optimizer.param_groups, optimizer.state
        optimizer.param_groups = [group | {"params": [_stand_in()], "step": 0} for group in self._first_groups]
        optimizer.state = defaultdict(dict)
        try:
            step = inspect.unwrap(type(optimizer).step)  # without the hooks
            for _ in range(steps):
                step(optimizer)
        finally:
            optimizer.param_groups, optimizer.state = kept


class EngineWrapper(Wrapper):
    """An engine below stage 3, as a data-parallel wrapper: what its ranks keep identical is stored once, as DDP's is.

    It has no reducer whose state a resume would need.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def group(self) -> torch.distributed.ProcessGroup:
        """The process group over which it reduces gradients."""
        return self._engine.engine.seq_data_parallel_group  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        """The device of its parameters."""
        return torch.device(self._engine.engine.device)

    @property
    def has_uneven_inputs(self) -> bool:
        """False: DeepSpeed has no `join()`."""
        return False

    @property
    def comm_hooks(self) -> list[tuple[Any, Any]]:
        """It has none."""
        return []

    def wraps(self, ddp: object) -> bool:
        """False: it stands for no DDP module."""
        return False

    def identical(self, optimizers: Iterable[Optimizer]) -> list[list[torch.Tensor]]:
        """The trained parameters; the frozen ones; and at stage 0 the masters, with the optimizer's state."""
        engine, trained = self._engine, set(self._engine.trained)
        frozen: list[torch.Tensor] = [each for each in engine.module.parameters() if each not in trained]
        kinds: list[list[torch.Tensor]] = [list(trained), frozen]
        if engine.stage == 0 and engine.optimizer:
            masters = (each for group in engine.optimizer.param_groups for each in group["params"])
            state = (each for values in engine.optimizer.state.values() for each in values.values())
            kinds.append([each for each in (*masters, *state) if torch.is_tensor(each) and each not in trained])
        return kinds

    def observe(self) -> None:
        """There is nothing to observe."""

    def capture(self) -> Any:
        """There is nothing to save."""

    def reinstate(self, captured: Any) -> None:
        """There is nothing to restore."""


def _stand_in() -> torch.Tensor:
    parameter = torch.zeros(1, dtype=torch.float32, device="cpu")
    parameter.grad = torch.zeros_like(parameter)
    return parameter
