"""Saves and restores a DeepSpeed engine, as two objects: its model, and an `EngineState` with all the rest."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.optim import Optimizer

from phalanx_train.compat import deepspeed
from phalanx_train.compat.deepspeed import is_engine, is_partitioned, partition_of
from phalanx_train.compat.modules import map_leaves
from phalanx_train.errors import StateError
from phalanx_train.shards.partitions import Partitioning, Placement
from phalanx_train.worker.contents import optimizers
from phalanx_train.worker.contents.holdings import holdings, label, members
from phalanx_train.worker.contents.structure import mismatch
from phalanx_train.worker.contents.tensors import fill

# Optimizers that treat each element by itself, so that their state can be cut anywhere.
_ELEMENTWISE = {
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD"),
    *("DeepSpeedCPUAdagrad", "DeepSpeedCPUAdam", "DeepSpeedCPULion", "FusedAdam", "FusedLion"),
}


def expand(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The objects of a State, with each engine replaced by its model and an `EngineState`.

    An engine's optimizer and scheduler are dropped if the script has passed them too, since they are saved with it.
    """
    for keys, each in members(objects):
        if len(keys) > 1 and is_engine(each):
            raise StateError(
                f"State cannot save {label(keys)}, a DeepSpeed engine inside a dict or list; give each engine an "
                "argument of its own, as in phalanx.State(engine=engine)"
            )
    engines = {name: EngineState(name, each) for name, each in objects.items() if is_engine(each)}
    if not engines:
        return dict(objects)
    kept = {name: each for name, each in objects.items() if not any(one.owns(each) for one in engines.values())}
    given = {inner for each in kept.values() if isinstance(each, torch.nn.Module) for inner in each.modules()}
    kept |= {name: each.module for name, each in engines.items() if each.module not in given}
    paths = {key: path for each in engines.values() for key, path in each.weight_paths().items()}
    for name, each in kept.items():
        if isinstance(each, torch.nn.Module) and any(id(parameter) in paths for parameter in each.parameters()):
            kept[name] = PartitionedModel(each, paths)
    return kept | {each.name: each for each in engines.values()}


class PartitionedModel(torch.nn.Module):
    """A model under ZeRO 3, less its parameters, whose parts an `EngineState` saves.

    Attributes:
        partitioned: for `phalanx export`, by key of the model's state dict: the path under which each rank saves its
            part of the flattened parameter, and the whole shape. The parts are equal, and padded at the end.
    """

    def __init__(self, module: torch.nn.Module, paths: Mapping[int, str]) -> None:
        """`paths` has the saved path of each partitioned parameter, by its id."""
        super().__init__()
        self.module, self.training = module, module.training
        self.partitioned = {
            key: (paths[id(each)], deepspeed.whole_shape(each))
            for key, each in module.state_dict(keep_vars=True).items()
            if id(each) in paths
        }

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        """The model's buffers and extra state."""
        state = self.module.state_dict(keep_vars=True)
        for key in self.partitioned:
            state.pop(key, None)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        """Load the buffers and extra state."""
        return self.module.load_state_dict(state_dict, strict=False)


class EngineState:
    """All of an engine's state that is not in its model's state dict.

    Its tensors are the engine's own, so a snapshot copies each once, and issues no collective.

    Attributes:
        name: its name in the checkpoint.
        held: the engine's objects and tensors that it saves.
        wrapper: tells which of them are the same on every rank; None at stage 3, where none is.
    """

    # With no `__dict__`, a search of what a State holds does not go on into the engine, but takes `held`.
    __slots__ = (
        *("name", "held", "wrapper", "_label", "_engine", "_weights", "_masters", "_own_masters", "_partitioning"),
        *("_encoded", "_first_batch", "_backward_at", "_committed_at", "_misplaced_commits", "_lacks_gradients"),
    )

    def __init__(self, name: str, engine: Any) -> None:
        """`name` is the engine's in the State. Refuses an engine that it could not restore."""
        self.name, self._label = f"{name}.deepspeed", name
        with deepspeed.required_names():
            if feature := deepspeed.unsupported(engine):
                raise self._refusal(f"with {feature}", "turn that off, or use DeepSpeed's own checkpoints and no State")
            self._engine = own = deepspeed.Engine(engine)
            names = {id(each): key for key, each in own.module.named_parameters()}
            if any(id(each) not in names for each in own.trained):
                raise self._refusal("that trains a parameter outside its model", "make that a part of the model")
            self._weights = {key: each for key, each in own.module.named_parameters() if is_partitioned(each)}
            with own.masters_in_groups():
                self._masters: list[torch.Tensor] = optimizers.parameters_of(own.optimizer) if own.optimizer else []
            # In fp32, the masters of stages 0 and 3 are the weights themselves.
            starts = {partition_of(each).data_ptr() for each in own.trained}
            self._own_masters = {i: each for i, each in enumerate(self._masters) if each.data_ptr() not in starts}
            self._partitioning = self._describe(names)
            self._encoded = msgspec.msgpack.encode(self._partitioning)
            self._first_batch = own.batch
            self._backward_at: int | None = None  # the engine's count of steps at its last backward pass
            self._committed_at: int = engine.global_steps
            self._misplaced_commits = 0
            self._lacks_gradients = False
            own.numbers()
            own.after_backward(self._on_backward)
        self.wrapper = deepspeed.EngineWrapper(own) if own.stage < 3 else None
        schedulers = holdings({"": own.scheduler}).values() if own.scheduler else ()
        self.held: list[Any] = [engine, *deepspeed.parts_of(engine), *schedulers, *self._own_masters.values()]

    @property
    def module(self) -> torch.nn.Module:
        """The model inside the engine."""
        return self._engine.module

    @property
    def optimizer(self) -> Optimizer | None:
        """The torch optimizer inside DeepSpeed's."""
        return self._engine.optimizer

    @property
    def is_partitioned(self) -> bool:
        """Whether its tensors depend on the world size."""
        return self._engine.stage > 0

    @property
    def accumulating(self) -> bool:
        """Whether it has gradients that no step has used yet."""
        return bool(self._backward_at == self._engine.engine.global_steps)

    @property
    def has_stepped(self) -> bool:
        """Whether it has stepped since the last commit, be it a step that the loss scaler skipped."""
        return bool(self._committed_at != self._engine.engine.global_steps)

    def owns(self, candidate: object) -> bool:
        """Whether it is the engine, its scheduler, or its optimizer in any wrapper."""
        if any(candidate is each for each in (self._engine.engine, *deepspeed.parts_of(self._engine.engine))):
            return True
        return isinstance(candidate, Optimizer) and self.owns(vars(candidate).get("optimizer"))

    def managed_gradients(self) -> list[torch.Tensor]:
        """The tensors whose `grad` is a buffer of DeepSpeed's, which holds nothing of use between two steps."""
        return [*self._own_masters.values(), *(self._engine.trained if self.is_partitioned else ())]

    def weight_paths(self) -> dict[int, str]:
        """By the id of each partitioned parameter, the path under which this rank's part is saved."""
        return {id(each): f"{self.name}/weights/{key}" for key, each in self._weights.items()}

    def commit(self) -> None:
        """Note a commit. Refuses a script whose commits never fall between two steps, as it would never be saved."""
        self._misplaced_commits = self._misplaced_commits + self.has_stepped if self.accumulating else 0
        self._committed_at = self._engine.engine.global_steps
        if self._misplaced_commits > max(self._engine.batch[1], 2):
            raise StateError(
                f"each commit() comes while the DeepSpeed engine `{self._label}` has gradients for its next step, so "
                f"no snapshot can be taken; call state.commit() after {self._label}.step()"
            )

    def check_resizable(self) -> None:
        """Refuse an engine whose checkpoint would load only at the world size that saved it."""
        kind = type(self.optimizer)
        is_known = kind.__name__ in _ELEMENTWISE and kind.__module__.startswith(("torch.optim.", "deepspeed.", "apex."))
        if self.is_partitioned and self.optimizer and not is_known:
            raise StateError(
                f"the DeepSpeed engine `{self._label}` cannot go on at another world size: ZeRO has partitioned the "
                f"state of {kind.__name__}, which may not be cut at other places. Keep the world size fixed, or use "
                "an optimizer such as AdamW"
            )

    def check(self, saved: Mapping[str, Any], resized: bool) -> None:
        """Raise `StateError` unless the saved state, with or without its tensors, fits this engine."""
        ours, theirs = self._partitioning, self._decode(saved)
        if ours.stage != theirs.stage:
            raise mismatch(f"{self._label} has ZeRO stage {ours.stage}, but {theirs.stage} in the checkpoint")
        if (self._engine.scheduler is None) != (saved["scheduler"] is None):
            where = "script" if saved["scheduler"] is None else "checkpoint"
            raise mismatch(f"{self._label} has a scheduler only in the {where}")
        for name in sorted(ours.parameters.keys() | theirs.parameters.keys()):
            if (one := _form(ours.parameters.get(name))) != (other := _form(theirs.parameters.get(name))):
                raise mismatch(f"{self._label}.{name} is {one} in the script, but {other} in the checkpoint")
        if resized:
            self.check_resizable()
        elif ours != theirs:
            raise mismatch(f"{self._label} has other parameter groups, or other ZeRO settings that partition them")

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the state."""
        own = self._engine
        if own.is_offloaded:
            raise self._refusal("after offload_states()", "call reload_states() before commit()")
        with own.masters_in_groups():
            optimizer = own.optimizer.state_dict() if own.optimizer else {}
        if len(optimizers.parameters_of(optimizer)) != len(self._masters):
            raise self._refusal("whose optimizer has been given more parameters", "give it all from the start")
        return {
            "partitioning": self._encoded,
            "weights": {key: partition_of(each) for key, each in self._weights.items()},
            "masters": dict(self._own_masters),
            "optimizer": optimizer,
            "scheduler": None if own.scheduler is None else own.scheduler.state_dict(),
            "numbers": own.numbers(),
            "batch": own.batch,
            "batch_was_set": own.batch != self._first_batch,
            "accumulating": self.accumulating,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Load a state that has this rank's partitioning, in place. The optimizer takes over its tensors."""
        own = self._engine
        for key, each in self._weights.items():
            fill(partition_of(each), saved["weights"][key])
        for index, master in self._own_masters.items():
            fill(master, saved["masters"][index])
        if own.optimizer:
            with own.masters_in_groups(), optimizers.uncast([own.optimizer]):
                own.optimizer.load_state_dict(saved["optimizer"])
        if own.scheduler is not None:
            own.scheduler.load_state_dict(saved["scheduler"])
        own.set_numbers(saved["numbers"])
        if saved["batch_was_set"]:
            own.batch = saved["batch"]
        engine, micro_batches = own.engine, own.batch[1]
        if micro_batches != saved["batch"][1] and not saved["accumulating"]:  # the next micro-step must begin a step
            engine.micro_steps += -engine.micro_steps % micro_batches
        self._committed_at = engine.global_steps
        self._backward_at = engine.global_steps if saved["accumulating"] else None
        self._lacks_gradients = saved["accumulating"] and self.is_partitioned

    def restored(self) -> None:
        """Finish a restore. Every rank calls this."""
        states = self.optimizer.state.values() if self.optimizer else ()
        with deepspeed.required_names():
            self._engine.refresh(max((int(each.get("step", 0)) for each in states), default=0))

    @torch.no_grad()
    def repartition(self, home: Mapping[str, Any], read: Callable[[int], Mapping[str, Any]]) -> dict[str, Any]:
        """This rank's state at a new world size. It fills the weights and the masters in place.

        `read` gives a saved rank's state, and `home` is any one of those.
        """
        ours, theirs = self._partitioning, self._decode(home)
        big = ("weights", "masters", "optimizer")
        state = map_leaves(torch.Tensor, torch.clone, {key: each for key, each in home.items() if key not in big})
        optimizer, cut = self._empty_optimizer_state(home["optimizer"], theirs)
        for rank, moves in ours.moves(theirs, dist.get_rank()).items():
            saved = read(rank)
            for name, source, target, source_in_part, target_in_part in moves:
                if name in self._weights:
                    partition_of(self._weights[name])[target_in_part].copy_(saved["weights"][name][source_in_part])
                index, old = ours.parameters[name].master, theirs.parameters[name].master
                if index in self._own_masters:
                    self._own_masters[index][target].copy_(saved["masters"][old][source])
                for key in cut.get(index, ()):
                    optimizer["state"][index][key][target].copy_(saved["optimizer"]["state"][old][key][source])
        weights = {key: partition_of(each) for key, each in self._weights.items()}
        return {**state, "weights": weights, "masters": dict(self._own_masters), "optimizer": optimizer}

    def _empty_optimizer_state(
        self, saved: Mapping[str, Any], theirs: Partitioning
    ) -> tuple[dict[str, Any], dict[int | None, list[str]]]:
        """The optimizer's state dict for this rank's masters, and by master the keys of the tensors still to fill."""
        if self.optimizer is None:
            return {}, {}
        copy = functools.partial(map_leaves, torch.Tensor, torch.clone)
        olds = {each.master: theirs.parameters[name].master for name, each in self._partitioning.parameters.items()}
        states: dict[int, dict[str, Any]] = {}
        cut: dict[int | None, list[str]] = {}
        for index, master in enumerate(self._masters):
            if (old := olds[index]) is not None and (values := saved["state"].get(old)):
                cut[index] = [key for key, each in values.items() if getattr(each, "shape", ()) == (theirs.sizes[old],)]
                states[index] = {
                    key: torch.zeros_like(master, dtype=each.dtype) if key in cut[index] else copy(each)
                    for key, each in values.items()
                }
        with self._engine.masters_in_groups():
            live = self.optimizer.state_dict()["param_groups"]
        if len(live) != len(saved["param_groups"]):
            raise mismatch(f"{self._label} has other parameter groups")
        groups = [copy(old) | {"params": new["params"]} for old, new in zip(saved["param_groups"], live, strict=True)]
        return {"state": states, "param_groups": groups}, cut

    def _describe(self, names: Mapping[int, str]) -> Partitioning:
        layout = self._engine.layout()
        places: dict[str, tuple[torch.Tensor, int | None, int]] = {
            key: (each, None, 0) for key, each in self._weights.items()
        }
        places |= {names[id(each)]: (each, i, offset) for i, group in enumerate(layout) for each, offset in group}
        parameters = {
            key: Placement(deepspeed.whole_shape(each), str(each.dtype), master, offset)
            for key, (each, master, offset) in places.items()
        }
        sizes = [each.numel() for each in self._masters] if layout else []
        return Partitioning(self._engine.stage, dist.get_world_size(), sizes, parameters)

    def _decode(self, saved: Mapping[str, Any]) -> Partitioning:
        try:
            return msgspec.msgpack.decode(saved["partitioning"], type=Partitioning)
        except (msgspec.DecodeError, LookupError, TypeError):
            raise mismatch(f"{self._label} is a DeepSpeed engine only in the script") from None

    def _on_backward(self) -> None:
        if self._lacks_gradients:
            raise StateError(
                f"the checkpoint is of a run that ended while the DeepSpeed engine `{self._label}` was accumulating "
                "gradients, which ZeRO keeps to itself, so training cannot go on from it. Go on from an earlier one "
                "with --cold-resume STEP, and end the run on a whole optimizer step"
            )
        self._backward_at = self._engine.engine.global_steps

    def _refusal(self, what: str, advice: str) -> StateError:
        return StateError(f"State cannot save {self._label}, a DeepSpeed engine {what}; {advice}")


def _form(place: Placement | None) -> str:
    if place is None:
        return "missing or frozen"
    return f"{'frozen ' if place.master is None else ''}{place.dtype} {place.shape}"
