"""Trainer's own checkpoint folders, when the job goes back to before some of them were written."""

import json
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

log = logging.getLogger(__name__)

_KEPT = "-kept"  # ends the name of a best checkpoint from lost steps, so that repeating them does not overwrite it
_FOLDER = re.compile(rf"checkpoint-(\d+)({_KEPT})?")


class Saves:
    """Keeps a resumed Trainer's best checkpoint on disk.

    In the lost steps, Trainer may have found a better model and deleted the one that the resumed state names.

    The repeated steps need not find it again. So the better one stands in until there is a new best, while the score to
    beat stays as it was: a run that repeats itself then decides all as it did.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._output = Path(trainer.args.output_dir or ".")

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Delete half-written folders, and find a stand-in if the best one is gone.

        Every rank calls this, with the `TrainerState` that was saved.
        """
        trainer, named = self._trainer, saved.get("best_model_checkpoint")
        lost = Path(named) if named and not _is_whole(Path(named)) else None
        better = self._best_since(saved) if lost else None
        trainer.accelerator.wait_for_everyone()  # until all have looked
        kept = better and better.with_name(better.name.removesuffix(_KEPT) + _KEPT)
        if trainer.args.should_save:
            for folder, step in self._folders().items():
                if step > saved["global_step"] and not _state(folder):  # half written
                    shutil.rmtree(folder, ignore_errors=True)
            if lost and better and kept:
                log.warning("phalanx: Trainer deleted %s in the lost steps, so %s stands in for it", lost, kept)
                if lost != kept and lost in self._folders():  # half deleted, and Trainer would go back to it
                    shutil.rmtree(lost, ignore_errors=True)
                if better != kept:
                    shutil.rmtree(kept, ignore_errors=True)
                    better.rename(kept)
        trainer.accelerator.wait_for_everyone()
        (first_ranks,) = broadcast_object_list([kept])  # the folders have the timings of the rank that wrote them
        if kept := kept if trainer.args.should_save else first_ranks:
            trainer.state.best_model_checkpoint = str(kept)

    def tidy(self) -> None:
        """After a save, delete each stand-in that is no longer the best."""
        best = Path(self._trainer.state.best_model_checkpoint or "")
        if self._trainer.args.should_save and _FOLDER.fullmatch(best.name):
            for folder in self._folders():
                if folder.name.endswith(_KEPT) and folder.name != best.name:
                    shutil.rmtree(folder, ignore_errors=True)

    def finish(self) -> None:
        """If a stand-in is still the best at the end, give Trainer its score and step."""
        state = self._trainer.state
        if (best := state.best_model_checkpoint or "").endswith(_KEPT) and (its := _state(Path(best))):
            state.best_metric, state.best_global_step = its["best_metric"], its["best_global_step"]

    def _folders(self) -> dict[Path, int]:
        matches = ((path, _FOLDER.fullmatch(path.name)) for path in self._output.glob("checkpoint-*"))
        return {path: int(match[1]) for path, match in matches if match and path.is_dir()}

    def _best_since(self, saved: Mapping[str, Any]) -> Path | None:
        """The best folder that this run wrote after the saved step.

        Another run's folders are told apart by the timings that their log begins with.
        """
        logged = _timings(saved)
        scores = {}
        for folder, step in self._folders().items():
            its = _state(folder)
            if its and its["best_global_step"] == step > saved["global_step"] and _is_whole(folder):  # noqa: SIM102
                if _timings(its)[: len(logged)] == logged:
                    scores[folder] = its["best_metric"] * (1 if self._trainer.args.greater_is_better else -1)
        return max(sorted(scores), key=scores.__getitem__, default=None)


def _timings(state: Mapping[str, Any]) -> list[dict[str, float]]:
    """The timings in each entry of the log. A runtime alone is rounded too coarsely to differ between two runs."""
    kinds = "_runtime", "_per_second"
    return [{key: value for key, value in entry.items() if key.endswith(kinds)} for entry in state["log_history"]]


def _state(folder: Path) -> Any:
    """The `TrainerState` in a folder, which Trainer writes last; None if it has not."""
    try:
        return json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return None


def _is_whole(folder: Path) -> bool:
    """Whether Trainer finished writing it, and has deleted none of its weights."""
    weights = [path.name for path in folder.rglob("*model*") if path.suffix != ".json"]
    shards = [int(match[1]) for name in weights if (match := re.search(r"-of-(\d+)\.", name))]
    return bool(_state(folder) and weights) and len(shards) >= max(shards, default=0)
