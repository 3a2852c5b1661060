"""Hugging Face's Trainer with DDP, saved by itself and by the callback. See turns.py."""

import os

from transformers import Trainer, TrainerCallback, TrainingArguments
from turns import FOLDER, STEPS, Clock, Transformer, samples, state_of

from phalanx_train.hf import PhalanxCallback

clock, ranks = Clock(), int(os.environ["WORLD_SIZE"])


class Turns(TrainerCallback):
    def on_step_end(self, args, state, control, model, optimizer, **_):
        control.should_save = clock.begin(state.global_step, lambda: state_of(model, optimizer)) == "Trainer's save"

    def on_step_begin(self, *_, **__):
        clock.end()


args = TrainingArguments(
    FOLDER,
    num_train_epochs=1,
    per_device_train_batch_size=1,
    save_strategy="no",
    use_cpu=True,
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
)
data = [{"inputs": each} for each in samples(STEPS * ranks)]
callback = PhalanxCallback()
trainer = Trainer(Transformer(), args, train_dataset=data, callbacks=[Turns(), callback])
trainer.train(resume_from_checkpoint=callback.resume_path())
