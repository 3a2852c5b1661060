"""A script that knows nothing of Phalanx, and with `litter` leaves a child behind in a session of its own."""

import os
import random
import subprocess
import sys

import numpy as np
import torch
import torch.distributed as dist
from probe import point

if "litter" in sys.argv:
    subprocess.Popen([sys.executable, "-Sc", "import signal; signal.pause()"], start_new_session=True)
point("start", master_port=os.environ["MASTER_PORT"], draws=[random.random(), np.random.rand(), torch.rand(1).item()])
dist.init_process_group("gloo")
point("formed")
total = torch.tensor(1 + dist.get_rank())
dist.all_reduce(total)
point("finished", total=total.item())
dist.destroy_process_group()
