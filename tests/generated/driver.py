"""A worker of torchrun that runs scripts in turn, each in a fork, so that torch is imported once.

`driver.py SCRIPT:PORT...`. Rank 0 of each script serves that script's store on its port.
"""

import gc
import importlib
import os
import runpy
import signal
import sys
from pathlib import Path

from torch.distributed import TCPStore

TIME_LIMIT = 60  # seconds for one script

for module in (
    "torch._dynamo",
    "torch.distributed.optim",
    "torchdata.stateful_dataloader",
    "phalanx_train.worker.state",
):
    importlib.import_module(module)
gc.freeze()  # or each fork would spend a second collecting those modules as it ends
store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))  # torchrun's own

for script, _, port in (argument.rpartition(":") for argument in sys.argv[1:]):
    if not (child := os.fork()):
        os.setpgid(0, 0)
        signal.alarm(TIME_LIMIT)
        os.environ.update(MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="False", TEST_NODE=script)
        with open(Path(script).with_suffix(".log"), "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.argv, sys.path[0] = [script], str(Path(script).parent)
        runpy.run_path(script, run_name="__main__")
        break
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    os.killpg(child, signal.SIGKILL)  # one that met its time limit leaves its loader's workers
    os.waitpid(child, 0)
    # If one rank hung as it ended, it would otherwise stay a script behind the others, and all of those would time out.
    store.set(f"{script}/{os.environ['RANK']}", "ended")
    store.wait([f"{script}/{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))])
