"""What is saved of a PEFT model, and the test that the script has loaded the rest as it was."""

from collections.abc import Mapping
from typing import Any

import torch

from phalanx_train.compat.dtensors import is_dtensor
from phalanx_train.errors import StateError
from phalanx_train.worker.contents.base_model import not_from_files
from phalanx_train.worker.drill.digests import checksum


class Adapters(torch.nn.Module):
    """A PEFT model less the frozen weights that the script loads again, which may be quantized.

    Args:
        saved: the checkpoint's `Progress`, if the job resumes. What it left out is left out again.
    """

    def __init__(self, model: torch.nn.Module, saved: Mapping[str, Any] | None) -> None:
        super().__init__()
        self.model = model
        changing = {id(each) for each in model.parameters() if each.requires_grad} | set(map(id, model.buffers()))
        frozen = {key: each for key, each in model.state_dict(keep_vars=True).items() if id(each) not in changing}
        if saved is None:
            left_out = frozen.keys() - not_from_files(model, frozen)
        else:
            left_out = frozen.keys() & saved.get("frozen", frozen)  # version 0.2.0 left out all, with no checksums
        self._left_out = {key: each for key, each in frozen.items() if key in left_out}
        self._checksums = {key: _checksum(key, each) for key, each in self._left_out.items()}

    def checksums(self) -> dict[str, int]:
        """The checksums of the weights that are left out. One that the script has since unfrozen is not left out."""
        thawed = {key for key, each in self._left_out.items() if getattr(each, "requires_grad", False)}
        return {key: value for key, value in self._checksums.items() if key not in thawed}

    def check(self, saved: Mapping[str, int], resized: bool) -> None:
        """Raise `StateError` if the frozen weights differ from those that the checkpoint was trained over."""
        # After a resize, a rank holds another part of a sharded weight.
        keys = [key for key in saved if not (resized and is_dtensor(self._left_out.get(key)))]
        if differing := [key for key in keys if self._checksums.get(key) != saved[key]]:
            more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
            raise StateError(
                f"the adapters in the checkpoint were trained over other frozen weights: {differing[0]}{more} "
                "changed since the last start. Load the same base model, and if the script draws frozen weights at "
                "random, call transformers.set_seed(0) before it makes the model"
            )

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        """The model's state dict, without the weights that are left out."""
        left_out = self.checksums()
        return {key: value for key, value in self.model.state_dict().items() if key not in left_out}

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        """Load what was saved, and leave the other weights as the script has loaded them."""
        return self.model.load_state_dict(state_dict, strict=False)


def _checksum(key: str, value: object) -> int:
    """A weight's checksum; 0 if it is offloaded, or quantized in a class that cannot be saved."""
    try:
        return checksum(key, value) if isinstance(value, torch.Tensor) and not value.is_meta else 0
    except StateError:
        return 0
