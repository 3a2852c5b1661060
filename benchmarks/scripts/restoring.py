"""Snapshots a state, and says how much private memory it has before and after. `restoring.py MIB`."""

import re
import sys
from pathlib import Path

import torch
from probe import point

import phalanx_train as phalanx


def private() -> int:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


point("starting")
model = torch.nn.ParameterList(torch.ones(1 << 18) for _ in range(int(sys.argv[1])))
before = private()
state = phalanx.State(model=model)
state.commit()
point("saved", growth=private() - before)
