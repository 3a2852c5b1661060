"""Lightning's Trainer with DDP, saved by itself and by the callback. See turns.py."""

import os

import lightning
import torch
from torch.utils.data import DataLoader
from turns import FOLDER, STEPS, Clock, Transformer, samples, state_of

from phalanx_train.lightning import PhalanxCallback

clock, ranks = Clock(), int(os.environ["WORLD_SIZE"])


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Transformer()

    def training_step(self, batch, _):
        return self.model(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_batch_start(self, *_):  # after the callbacks'
        clock.end()


class Turns(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        turn = clock.begin(trainer.global_step, lambda: state_of(module, trainer.optimizers[0]))
        if turn == "Trainer.save_checkpoint":
            trainer.save_checkpoint(f"{FOLDER}/own.ckpt")


callback = PhalanxCallback()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=ranks,
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    callbacks=[Turns(), callback],
)
trainer.fit(Module(), DataLoader(samples(STEPS * ranks)), ckpt_path=callback.resume_path())
