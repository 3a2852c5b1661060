"""ModelCheckpoint's own files, when the job goes back to before some of them were written."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from phalanx_train.lightning import internals
from phalanx_train.worker.loaders.kinds import replaced

log = logging.getLogger(__name__)


class _Written(NamedTuple):
    """A line of the journal."""

    path: str
    step: int  # the steps that were committed before it
    score: float | None


class Saves:
    """Has a resumed run write the files of its lost steps again under the same names, and keeps its best file.

    Rank 0 lists each file in a journal beside it, before it writes it. So the files of lost steps are told from those
    of other runs, which are never touched.
    """

    def __init__(
        self, trainer: Trainer, checkpoint: ModelCheckpoint, name: str, step: Callable[[], int], restored: bool
    ) -> None:
        """`name` tells the journal from those of other runs and callbacks. `step` gives the committed steps."""
        self._trainer, self._checkpoint, self._step, self._restored = trainer, checkpoint, step, restored
        self._files = get_filesystem(str(checkpoint.dirpath))
        self._journal = os.path.join(str(checkpoint.dirpath), f".phalanx-{name}.jsonl")
        self._written = {each.path: each for each in self._read()} if trainer.is_global_zero else {}
        self._lost = {path for path, each in self._written.items() if each.step >= step()}  # and not written again

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A context in which the callback's files are noted, and those of lost steps do not take up their names."""
        file_exists = self._checkpoint.file_exists

        def exists(filepath: str, trainer: Trainer) -> bool:
            # It is a collective in which only rank 0's answer counts. So that rank asks about another file instead.
            if filepath in self._checkpoint.best_k_models and filepath in self._written:
                return file_exists(self._journal, trainer)  # its name is taken, even if lost steps have deleted it
            return file_exists(f"{filepath}.lost" if filepath in self._lost else filepath, trainer)

        with replaced(self._checkpoint, "file_exists", exists), internals.before_writing(self._checkpoint, self._note):
            yield

    def finish(self) -> None:
        """If lost steps have deleted or overwritten the best file, name the best that is there. A collective.

        The repeated steps need not find the better model again, unless they have the same bits. Until the end, the
        score to beat stays as it was, so that a run that does repeat itself decides all as it did.
        """
        checkpoint = self._checkpoint
        if not (self._restored and checkpoint.monitor and checkpoint.best_k_models):
            return
        scores = self._trainer.strategy.broadcast(self._on_disk() if self._trainer.is_global_zero else None)
        if not scores:
            return
        device = checkpoint.kth_value.device
        checkpoint.best_k_models = {path: torch.tensor(score, device=device) for path, score in scores.items()}
        (checkpoint.best_model_path, checkpoint.best_model_score), *_ = checkpoint.best_k_models.items()
        *_, (checkpoint.kth_best_model_path, checkpoint.kth_value) = checkpoint.best_k_models.items()

    def _on_disk(self) -> dict[str, float] | None:
        """The best files and their scores, the best first; None if they are those that the callback has."""
        checkpoint = self._checkpoint
        named = {path: float(score) for path, score in checkpoint.best_k_models.items()}
        if not any(path in self._lost or not self._files.exists(path) for path in named):
            return None
        lost = {path: score for path in self._lost if (score := self._written[path].score) is not None}
        scores = {path: score for path, score in (named | lost).items() if self._files.exists(path)}
        best = sorted(sorted(scores), key=scores.__getitem__, reverse=checkpoint.mode == "max")[: len(named)]
        if best and best[0] in lost:
            log.warning("phalanx: the best checkpoint is %s, from steps that were lost and repeated", best[0])
        return {path: scores[path] for path in best}

    def _note(self, path: str) -> None:
        if self._trainer.is_global_zero:
            score = self._checkpoint.best_k_models.get(path)
            self._written[path] = _Written(path, self._step(), None if score is None else float(score))
            self._lost.discard(path)
            self._files.makedirs(os.path.dirname(self._journal), exist_ok=True)
            lines = "".join(f"{json.dumps(each)}\n" for each in self._written.values())
            self._files.pipe_file(f"{self._journal}.tmp", lines.encode())  # a kill must not cut the journal short
            self._files.mv(f"{self._journal}.tmp", self._journal)

    def _read(self) -> Iterator[_Written]:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            for line in self._files.cat_file(self._journal).splitlines():
                yield _Written(*json.loads(line))
