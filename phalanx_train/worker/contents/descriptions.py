"""What a checkpoint records of each module for `phalanx export`, which has neither the script nor its classes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from phalanx_train.compat.modules import COMPILED
from phalanx_train.shards.tree import MAX_DEPTH
from phalanx_train.worker.contents.engines import PartitionedModel
from phalanx_train.worker.contents.holdings import at, items_of, label
from phalanx_train.worker.contents.peft_adapters import PeftAdapters, find_peft_model, own_class
from phalanx_train.worker.contents.tensors import buffers_in, data_pointer

_WRAPPING = {"", "module", COMPILED}

Keys = tuple[Any, ...]


class Descriptions:
    """Describes the modules that were given to a State, and those whose state dict is inside another object's.

    A description has these fields, of which a checkpoint of Phalanx 0.2.0 has the first three:

    - `wrappers`: the prefix of each DDP wrapper in the state dict's keys;
    - `buffers`: the keys of the buffers, which may differ between ranks;
    - `config`, `architecture`: a Hugging Face model's config.json, and its class;
    - `keys`: the keys that lead to the state dict;
    - `partitioned`: the parameters that ZeRO 3 keeps out of it, each with the path of its parts and its shape;
    - `peft`: what `PeftAdapters.capture` returns.
    """

    def __init__(self, given: Mapping[str, nn.Module], held: Iterable[nn.Module]) -> None:
        """`held` are all the outermost modules that the State's objects are or hold."""
        self._given = given
        self._others = [each for each in held if all(each is not module for module in given.values())]
        modules = (*given.values(), *self._others)
        peft_models = {id(module): model for module in modules if (model := find_peft_model(module)) is not None}
        adapters = {model: PeftAdapters(model) for model in set(peft_models.values())}
        self._adapters = {key: adapters[model] for key, model in peft_models.items()}
        self._configs = {id(module): _config(module) for module in modules}
        self._found: list[tuple[nn.Module, dict[str, Any]]] | None = None

    def capture(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The descriptions, by the path of each state dict in `state`. The first call finds where those are."""
        if self._found is None:
            places: dict[Keys, nn.Module] = {(name,): module for name, module in self._given.items()}
            places |= self._locate({name: each for name, each in state.items() if name not in self._given})
            self._found = [(module, self._describe(module, keys, at(state, keys))) for keys, module in places.items()]
        return {
            label(fields["keys"]): fields | {"peft": peft.capture() if (peft := self._adapters.get(id(each))) else None}
            for each, fields in self._found
        }

    def _locate(self, state: Mapping[str, Any]) -> dict[Keys, nn.Module]:
        """The dicts in `state` that have a held module's parameters, under that module's names for them."""
        owners: dict[tuple[str, int], nn.Module] = {}
        for module in self._others:
            for name, parameter in module.named_parameters():
                if not nn.parameter.is_lazy(parameter) and (address := data_pointer(parameter)):
                    owners.setdefault((_bare(name), address), module)
        places: dict[Keys, nn.Module] = {}
        for keys, key, tensor in _named_tensors(state) if owners else ():
            if keys and (owner := owners.get((_bare(key), data_pointer(tensor)))) is not None:
                places.setdefault(keys, owner)
        return places

    def _describe(self, module: nn.Module, keys: Keys, state: Any) -> dict[str, Any]:
        state = state if isinstance(state, Mapping) else {}
        inner = module.named_modules()
        wrappers = [name and f"{name}." for name, each in inner if isinstance(each, DistributedDataParallel)]
        if len(keys) > 1 or keys[0] not in self._given:
            # torch's `get_state_dict` has already taken the wrappers out of the names.
            wrappers = wrappers if any(name in state for name, _ in module.named_parameters()) else []
        return {
            "wrappers": wrappers,
            "buffers": sorted(buffers_in(state, module)),
            **self._configs[id(module)],
            "keys": list(keys),
            "partitioned": module.partitioned if isinstance(module, PartitionedModel) else None,
        }


def _config(module: nn.Module) -> dict[str, str | None]:
    """The configuration and the class of the Hugging Face model that the module is or wraps."""
    for name, each in module.named_modules():
        if set(name.split(".")) <= _WRAPPING and hasattr(config := vars(each).get("config"), "to_json_string"):
            architecture = own_class(each).__name__ if hasattr(each, "save_pretrained") else None
            return {"config": config.to_json_string(), "architecture": architecture}
    return {"config": None, "architecture": None}


def _bare(name: str) -> str:
    """A parameter's name, without any part that a wrapper may have added."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPING and not part.startswith("_"))


def _named_tensors(container: Any, keys: Keys = ()) -> Iterator[tuple[Keys, str, torch.Tensor]]:
    """Each tensor that a string names in nested containers: the keys that lead to its dict, its name, and itself."""
    for key, item in items_of(container) if len(keys) <= MAX_DEPTH else ():
        if isinstance(item, torch.Tensor):
            if isinstance(key, str) and not nn.parameter.is_lazy(item):
                yield keys, key, item
        elif isinstance(item, dict | list | tuple) and type(key) in (str, int):
            yield from _named_tensors(item, (*keys, key))
