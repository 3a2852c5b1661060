"""Writes weights as safetensors: one file, a folder for `from_pretrained`, or a folder for PEFT."""

import json
import logging
import mmap
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from phalanx_train.checkpoint.export.destination import Plan
from phalanx_train.checkpoint.export.tensors import Tensors
from phalanx_train.checkpoint.export.weights import Weights, plain
from phalanx_train.shards.layout import view_as

log = logging.getLogger(__name__)

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"

# The index goes before the single file, which hides it from `from_pretrained` for as long as it is there.
_MODEL_FILES = r"model\.safetensors\.index\.json", r"model\.safetensors", r"model-\d+-of-\d+\.safetensors"
_ADAPTER_FILES = r"adapter_config\.json", r"adapter_model\.safetensors"


def write_safetensors(path: Path, tensors: Tensors, keys: Sequence[str], limit: int) -> None:
    """Write some of the tensors to one file. If they are over `limit` bytes, they are joined on disk and not in RAM."""
    if len(keys) > 1 and sum(tensors.wholes[key].nbytes for key in keys) > limit:
        tensors.fill(joined := _on_disk(path.parent, tensors, keys))
    else:
        joined = tensors.read(keys)
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(joined, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)  # safetensors may have put a file there that only its owner can read


def plan_folder(weights: Weights, folder: Path, limit: int, force: bool) -> Plan:
    """The export for `from_pretrained`: of the adapters if it is a PEFT model, and else of the whole model."""
    if record := weights.description.get("peft"):
        adapters, problem = _adapters(record, weights.tensors)
        if adapters:
            return _plan_adapters(weights.tensors, adapters, record, folder, limit)
        log.warning(
            "this is no adapter folder, since %s. Build the PEFT model, load %s with "
            "load_state_dict(..., strict=False), and call its save_pretrained",
            *(problem, WEIGHTS),
        )
    # A config.json that is there may be the user's own, made for these weights.
    return _plan_model(weights, limit, _config(weights) if force or not (folder / CONFIG).exists() else None)


def _plan_model(weights: Weights, limit: int, config: Mapping[str, Any] | None) -> Plan:
    tensors, groups = weights.tensors, weights.tensors.split(limit)
    files = {f"model-{n:05}-of-{len(groups):05}.safetensors": keys for n, keys in enumerate(groups, start=1)}
    documents = {CONFIG: config} if config else {}
    if len(groups) == 1:
        files = {(main := WEIGHTS): groups[0]}
    else:
        documents[main := INDEX] = {
            "metadata": {"total_size": sum(whole.nbytes for whole in tensors.wholes.values())},
            "weight_map": {key: name for name, keys in files.items() for key in keys},
        }

    def write(folder: Path) -> None:
        for name, keys in files.items():
            write_safetensors(folder / name, tensors, keys, limit)
        for name, document in documents.items():
            _write_json(folder / name, document)

    names = [name for name in (*files, *documents) if name != main] + [main]
    return Plan(names, main, len(tensors.wholes), write, _MODEL_FILES, foreign=_ADAPTER_FILES[:1])


def _adapters(record: Mapping[str, Any], tensors: Tensors) -> tuple[dict[str, Any], str]:
    """The adapters whose weights the checkpoint has, by name; or else none, and the reason."""
    found = {}
    for name, adapter in json.loads(record["adapters"]).items():
        keys = {plain(key): plain(own) for key, own in adapter["keys"].items()}
        missing = [own for own in keys.values() if own not in tensors.wholes]
        if len(missing) == len(keys):  # it is frozen, as a reference for DPO is, and the script loads it anew
            continue
        if missing:
            return {}, f"the checkpoint leaves out {missing[0]}, which is frozen"
        if "/" in name or name.startswith("."):
            return {}, f"no folder can be named after the adapter {name!r}"
        found[name] = adapter | {"keys": keys}
    return found, record["problem"] or "the PEFT model is only a part of this module"


def _plan_adapters(
    tensors: Tensors, adapters: Mapping[str, Any], record: Mapping[str, Any], folder: Path, limit: int
) -> Plan:
    """As PEFT lays them out: `default`, or the only adapter, at the top, and each other in a folder of its name."""
    others = {record["prefix"] + key: key for key in map(plain, record["others"]) if key in tensors.wholes}
    places = {name: "" if name == "default" or len(adapters) == 1 else f"{name}/" for name in adapters}
    names = sorted(adapters, key=places.__getitem__, reverse=True)  # the one at the top comes last
    files = {places[name] + ADAPTER_WEIGHTS: tensors.renamed(adapters[name]["keys"] | others) for name in names}
    main = places[names[-1]] + ADAPTER_WEIGHTS
    if not record["base"] or plain(record["base"]) not in tensors.wholes:
        files = {WEIGHTS: tensors} | files  # the Trainer callback's, which `load_state_dict` takes as they are
    documents = {places[name] + ADAPTER_CONFIG: adapters[name]["config"] for name in names}

    def write(draft: Path) -> None:
        for name, chosen in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            write_safetensors(draft / name, chosen, list(chosen.wholes), limit)
        for name, document in documents.items():
            _write_json(draft / name, document)

    superseded, foreign = [*_ADAPTER_FILES], [r"config\.json", _MODEL_FILES[0]]
    is_adapters = WEIGHTS in files or (folder / ADAPTER_CONFIG).exists()  # or else that file is a whole model
    (superseded if is_adapters else foreign).append(_MODEL_FILES[1])
    return Plan([*files, *documents], main, len(files[main].wholes), write, superseded, foreign)


def _config(weights: Weights) -> dict[str, Any] | None:
    """A Hugging Face model's config.json, with the class and the dtype that the weights now have."""
    if not (text := weights.description.get("config")):
        return None
    config: dict[str, Any] = json.loads(text)
    dtypes = (whole.torch_dtype for whole in weights.tensors.wholes.values())
    if dtype := next((each for each in dtypes if each.is_floating_point), None):
        config["dtype"] = str(dtype).removeprefix("torch.")
    if architecture := weights.description.get("architecture"):
        config["architectures"] = [architecture]
    return config


def _on_disk(folder: Path, tensors: Tensors, keys: Sequence[str]) -> dict[str, torch.Tensor]:
    """Empty tensors in a mapped file without a name, whose pages the kernel can write out when RAM is short."""
    starts, size = {}, 0
    for key in keys:
        starts[key], size = size, size + -(-tensors.wholes[key].nbytes // 64) * 64
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would be a SIGBUS
        memory = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    wholes = {key: tensors.wholes[key] for key in keys}
    return {key: view_as(memory[starts[key] :], whole.torch_dtype, whole.shape) for key, whole in wholes.items()}


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
