"""What a worker runs under `--run-path`: the script through `runpy`, with its failure recorded."""

import runpy
import sys

from torch.distributed.elastic.multiprocessing.errors import record

if __name__ == "__main__":
    del sys.argv[0]
    if not sys.flags.safe_path:
        del sys.path[0]  # the working directory, which `-m` put there
    record(runpy.run_path)(sys.argv[0], run_name="__main__")
