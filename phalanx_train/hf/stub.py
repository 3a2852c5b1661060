"""The folder that Trainer resumes from.

Only `resume_from_checkpoint` can tell Trainer which epoch to begin with and how many batches to skip. The folder
holds just `trainer_state.json`: the tensors go straight from the checkpoint into the model and the optimizer.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from phalanx_train.errors import StateError
from phalanx_train.hf import internals


class Stub:
    def __init__(self, trainer_state: str, restorer: TrainerCallback) -> None:
        self.step: int = json.loads(trainer_state)["global_step"]
        self.taken = False
        self._restorer = restorer
        self._stack = contextlib.ExitStack()
        self.path = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="resume-", dir=_attempt_folder()))
        Path(self.path, TRAINER_STATE_NAME).write_text(trainer_state, encoding="utf-8")
        self._stack.enter_context(internals.loading_nothing_from(self.path, self._take))

    def close(self) -> None:
        self._stack.close()

    def _take(self, trainer: Trainer) -> None:
        if self._restorer not in trainer.callback_handler.callbacks:
            raise StateError("the PhalanxCallback that gave resume_path() must be among the Trainer's callbacks")
        self.taken = True


def _attempt_folder() -> str | None:
    """This worker's folder among the agent's logs, so that a kill leaves nothing anywhere else."""
    folder = os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return folder if os.access(folder, os.W_OK) else None
