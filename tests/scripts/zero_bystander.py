"""A script that does not use DeepSpeed. accelerate imports it all the same, wherever it is installed."""

import sys

import torch
from accelerate import Accelerator
from probe import point

import phalanx_train as phalanx

model = torch.nn.Linear(2, 2)
state = phalanx.State(model=model)
point("made", has_deepspeed="deepspeed" in sys.modules)
Accelerator(cpu=True).unwrap_model(model)
point("unwrapped", has_deepspeed="deepspeed" in sys.modules)
