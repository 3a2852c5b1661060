"""Runs an example as it is, with a point at each commit. The job's first workers run it undisturbed beforehand."""

import contextlib
import io
import os
import runpy
import sys
from unittest import mock

import torch.distributed as dist
from probe import point

from phalanx_train import State

del sys.argv[0]
commit = State.commit


def watched_commit(state, **options):
    point("step", step=state.step + 1)
    commit(state, **options)


def run(name):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    point(name, output=output.getvalue())


if os.environ["PHALANX_EPOCH"] == "1":
    from accelerate.state import AcceleratorState

    with (
        mock.patch("phalanx_train.worker.session.current", return_value=None),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        run("undisturbed")
    AcceleratorState._reset_state(reset_partial_state=True)

State.commit = watched_commit
run("finished")
