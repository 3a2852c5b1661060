"""Finds the frozen weights of a PEFT model that loading its base model again would not bring back."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from phalanx_train.compat.deepspeed import whole_shape

_WRAPPING = re.compile(r"^base_model\.(model\.)?|\b(base_layer|original_module|token_adapter|_orig_mod)\.")


def not_from_files(model: torch.nn.Module, frozen: Mapping[str, Any]) -> set[str]:
    """The frozen weights that the base model's files lack or have in another shape, as a resized embedding is."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    shapes = {key.removeprefix(prefix): shape for key, shape in _shapes(getattr(model, "name_or_path", "")).items()}
    weights = {key: each for key, each in frozen.items() if isinstance(each, torch.nn.Parameter)}
    loaded = {
        id(each)  # of tied weights, the files have one
        for key, each in weights.items()
        if shapes.get(_WRAPPING.sub("", key).removeprefix(prefix)) == list(whole_shape(each))
        or not each.is_floating_point()
    }
    others = {key for key, each in weights.items() if id(each) not in loaded and not each.is_meta}
    # Where most are not found, the files name them otherwise, and the whole base model would be saved.
    return others if len(others) <= len(weights) / 4 else set()


def _shapes(source: str) -> dict[str, list[int]]:
    """The shapes of a pretrained model's weights, from the headers of those of its files that are on this machine."""
    from safetensors import SafetensorError, safe_open
    from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
    from transformers.utils.hub import cached_file

    def find(name: str) -> str | None:
        try:
            return cached_file(source, name, local_files_only=True) if source else None
        except (OSError, ValueError):
            return None

    shapes: dict[str, list[int]] = {}
    try:
        paths = [path] if (path := find(SAFE_WEIGHTS_NAME)) else []
        if not paths and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
            with open(index, "rb") as text:
                paths = [
                    os.path.join(os.path.dirname(index), name) for name in {*json.load(text)["weight_map"].values()}
                ]
        for path in paths:
            with safe_open(path, "pt") as file:
                shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, KeyError, SafetensorError):
        return {}
    return shapes
