"""What a checkpoint records of a PEFT model, so that `phalanx export` can write its adapters without PEFT."""

import json
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from phalanx_train.compat.deepspeed import whole_shape
from phalanx_train.worker.contents.base_model import not_from_files

_PREFIX = "base_model.model."  # of every key in an adapter's file, also where no `PeftModel` wraps the model
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


def find_peft_model(module: nn.Module) -> nn.Module | None:
    """The outermost model with PEFT's adapters in this module, if there is one."""
    if (wrapper := getattr(sys.modules.get("peft"), "PeftModel", None)) is None:
        return None
    return next((each for each in module.modules() if isinstance(each, wrapper) or vars(each).get("peft_config")), None)


def own_class(module: nn.Module) -> type:
    """The module's class, as it was before `fully_shard` derived another from it."""
    return next(kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))


class PeftAdapters:
    """The configuration and the key names of each adapter, and the other weights that a loaded base model lacks."""

    def __init__(self, model: Any) -> None:
        self._problem: str | None = None
        self._adapters, self._prefix = "{}", ""
        self._others: list[str] = []
        self._frozen: dict[str, nn.Parameter] = {}
        try:
            self._describe(model)
        except Exception as error:  # whatever PEFT raises, training goes on, and only the export is affected
            self._problem = str(error) if isinstance(error, _Computed) else f"PEFT could not name its keys ({error!r})"

    def capture(self) -> dict[str, Any]:
        """The record. Its fields:

        - `adapters`: JSON, since one string costs a snapshot nothing. By adapter, its `config` and its `keys`, which
          give the model's key for each of the file's;
        - `others`: the model's keys of the weights that are trained or new, and in no adapter;
        - `prefix`: what the file adds to those;
        - `base`: the key of one frozen weight, which shows whether the checkpoint has the base model;
        - `problem`: why no adapter can be written, or None.
        """
        for key in [key for key, each in self._frozen.items() if each.requires_grad]:
            self._others.append(key)
            del self._frozen[key]
        fields = {"adapters": self._adapters, "others": self._others, "prefix": self._prefix, "problem": self._problem}
        return fields | {"base": next(iter(self._frozen), None)}

    def _describe(self, model: Any) -> None:
        state = model.state_dict(keep_vars=True)
        is_wrapped = isinstance(model, sys.modules["peft"].PeftModel)
        self._prefix = prefix = "" if is_wrapped else _PREFIX
        base = model.get_base_model() if is_wrapped else model
        keys = {name: _keys(model, name, state) for name in model.peft_config}
        adapters = {
            name: {"config": _config(config, base), "keys": {prefix + key: own for key, own in keys[name].items()}}
            for name, config in model.peft_config.items()
        }
        self._adapters = json.dumps(adapters, default=sorted)  # a configuration has sets

        taken = {id(state[key]) for each in keys.values() for key in each.values()}  # tied ones have further keys
        rest = {key: each for key, each in state.items() if id(each) not in taken and ".original_module." not in key}
        weights = {key: each for key, each in rest.items() if isinstance(each, nn.Parameter)}
        frozen = {key: each for key, each in weights.items() if not each.requires_grad}
        # The files have the experts of a mixture, in three dimensions here, under other names.
        new = {key for key in not_from_files(model, frozen) if len(whole_shape(frozen[key])) <= 2}
        self._frozen = {key: each for key, each in frozen.items() if key not in new}
        self._others = [
            key for key in rest if key.endswith(_STATISTICS) or (key in weights and key not in self._frozen)
        ]


class _Computed(Exception):
    """PEFT computes what it saves of this adapter, and does not just rename it."""

    def __init__(self, config: Any) -> None:
        super().__init__(f"PEFT computes the file of a {type(config).__name__} from the live model")


def _keys(model: Any, adapter: str, state: Mapping[str, object]) -> dict[str, str]:
    """For each key of an adapter's file, the model's. PEFT is asked with empty tensors, so that it gathers nothing."""
    config = model.peft_config[adapter]
    if config.is_prompt_learning:  # asking would run the prompt's encoder
        raise _Computed(config)
    placeholders = {key: torch.empty(0, device="meta") for key in state}
    owners = {id(each): key for key, each in placeholders.items()}
    with warnings.catch_warnings(action="ignore"):
        # With "auto" for the embeddings, PEFT would ask the Hub whether they were resized.
        chosen = sys.modules["peft"].get_peft_model_state_dict(
            model, dict(placeholders), adapter, save_embedding_layers=False
        )
    if not chosen or any(id(each) not in owners for each in chosen.values()):
        raise _Computed(config)
    return {key: owners[id(each)] for key, each in chosen.items()}


def _config(config: Any, base: nn.Module) -> dict[str, Any]:
    """An adapter's configuration, as PEFT's own save completes it."""
    fields: dict[str, Any] = config.to_dict() | {"inference_mode": True}
    fields["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    if config.task_type is None:  # `AutoPeftModel` then needs the class
        kind = own_class(base)
        fields["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return fields
