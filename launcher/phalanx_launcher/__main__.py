"""`python -m phalanx_launcher` is `phalanx-run`."""

import sys

from phalanx_launcher.commands import phalanx_run

if __name__ == "__main__":
    sys.exit(phalanx_run())
