"""The line that names the settings which a checkpoint overrides."""

import argparse
import copy

import pytest
import torch

from phalanx_train.worker.contents.tracked import TrackedObjects, load_into, state_of
from phalanx_train.worker.restore.overrides import Overrides


def script(lr=0.1, betas=(0.9, 0.99), gamma=0.5, clip=1.0, token="one"):
    model = torch.nn.Linear(2, 2)
    optim = torch.optim.AdamW(model.parameters(), lr, betas)
    values = {"best": float("inf"), "args": argparse.Namespace(clip=clip, token=token)}
    return {"optim": optim, "sched": torch.optim.lr_scheduler.StepLR(optim, 1, gamma), "values": values}


@pytest.mark.parametrize(
    ("changes", "recorded", "said"),
    [
        ({}, True, None),
        ({}, False, None),
        ({"lr": 0.01}, True, "optim.param_groups[0].lr is 0.1, not 0.01"),
        ({"lr": 0.01}, False, "optim.param_groups[0].lr is 0.1, not 0.01"),
        ({"betas": (0.8, 0.9)}, True, "optim.param_groups[0].betas is (0.9, 0.99), not (0.8, 0.9)"),
        ({"gamma": 0.9, "clip": 2.0}, True, "sched.gamma is 0.5, not 0.9; values.args.clip is 1.0, not 2.0"),
        ({"token": "two"}, True, "values.args.token"),
    ],
)
def test_it_names_what_the_user_changed_and_not_what_training_did(caplog, changes, recorded, said):
    first = script()
    saved = Overrides(TrackedObjects(first)).capture()
    first["optim"].step()
    first["sched"].step()
    first["values"]["best"] = 0.3

    second = script(**changes)
    overrides = Overrides(TrackedObjects(second))
    for name, each in second.items():
        load_into(each, copy.deepcopy(state_of(first[name])))
    if recorded:
        overrides.reinstate(saved, False)
    overrides.report()
    assert [message.partition("script: ")[2] for message in caplog.messages] == ([said] if said else [])
