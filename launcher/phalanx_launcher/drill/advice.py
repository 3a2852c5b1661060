"""What to try, given what a drill has seen."""

from collections.abc import Sequence

from phalanx_launcher.drill.compare import Parting

_SEEDING = {"python": "random.seed", "numpy": "numpy.random.seed", "torch": "torch.manual_seed"}
_SEEDING["cuda"] = _SEEDING["torch"]

NO_STATE = (
    "Under phalanx-run, a lost node starts it again from its first line, and a crashed worker fails the job unless "
    "--max-restarts is given. Whether it then resumes from files of its own, a drill cannot see.",
    "To resume from RAM, make `state = phalanx.State(model=model, optim=optim)` before the loop, start the loop at "
    "state.step, and call state.commit() after each step. A Trainer takes PhalanxCallback.",
)
NO_COMMIT = "Call state.commit() after each step, on every rank."
OTHER_END = "Start the loop at state.step, and pass to State whatever decides when it ends."
ENDLESS = "--stop-after STEP ends both runs at a step, and --timeout allows more time."


def on_files(written: Sequence[str]) -> str:
    seen = f"The clean run wrote {', '.join(written[:3])}{', ...' * (len(written) > 3)}. " if written else ""
    return f"{seen}If the script resumes from files of its own, give --reset a command that removes them."


def on_chance(parting: Parting, written: Sequence[str]) -> list[str]:
    """For runs that differ with no checkpoint to blame."""
    hints = [on_files(written)] if written else []
    if calls := ", ".join(dict.fromkeys(_SEEDING[name] for name in parting.unseeded)):
        hints.append(f"Some generators differ from run to run. If the script draws from them, call {calls}.")
    return [
        *hints,
        "Look also for a generator of its own with no seed, the clock, the order of a set or of a folder's files, "
        "and on GPUs for torch.use_deterministic_algorithms(True). --ignore leaves out an entry that is meant to vary.",
    ]


def on_state(parting: Parting) -> list[str]:
    """For runs that agree until one resumes from a checkpoint."""
    difference = parting.difference
    if difference.step is None:
        return [
            "After its loop, the script changes this from something that State does not hold, such as the best "
            "weights so far. Pass that to State too."
        ]
    if "/param_groups/" in difference.entry:
        return ["Whatever sets this starts afresh in a resumed script. Pass the scheduler to State, or use state.step."]
    if set(parting.generators) - set(parting.unseeded):
        return [
            "The resumed script draws other random numbers. Make the State last thing before the loop; and if a plain "
            "DataLoader begins its pass again, pass a torchdata StatefulDataLoader to State."
        ]
    if difference.clean is not None:
        name = difference.entry.partition("/")[0]
        return [f"Check that {name}'s load_state_dict puts this back, and that State holds all that it is made from."]
    return [
        "Pass to State all that one step leaves for the next: the optimizer, scheduler, scaler, averages, "
        "generators of the script's own and the position in the data. Start the loop at state.step."
    ]
