"""What to try, given what a drill has seen."""

from collections.abc import Sequence

from phalanx_launcher.cli.drill.compare import Parting

_SEEDING = {"python": "random.seed", "numpy": "numpy.random.seed", "torch": "torch.manual_seed"}
_SEEDING["cuda"] = _SEEDING["torch"]

NO_STATE = (
    "Under phalanx-run, a lost node starts it again from its first line, and a crashed worker fails the job unless "
    "--max-restarts is given. Whether it then resumes from files of its own, a drill cannot see.",
    "To resume from RAM, make `state = phalanx.State(model=model, optim=optim)` before the loop, loop over "
    "state.epochs(n) and state.batches(loader), or from state.step, and call state.commit() after each step. "
    "A Trainer takes PhalanxCallback.",
)
NO_COMMIT = "Call state.commit() after each step, on every rank."
OTHER_END = (
    "Loop over state.epochs(n) and state.batches(loader), or from state.step, and keep whatever else decides when the "
    "loop ends, such as an early stop's patience, in a dict that is passed to State."
)
ON_RESULTS = (
    "What a resume begins afresh has reached a file. Pass it to State: an average or another module as it is, even if "
    "it is now marked untracked; a best score or a counter in a dict, as in State(..., best=best) with "
    'best = {"loss": math.inf}.',
    "--ignore FILE, or FILE/ENTRY, leaves out what is meant to differ.",
)
ENDLESS = "--stop-after STEP ends both runs at a step, and --timeout allows more time."


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def on_files(written: Sequence[str]) -> str:
    seen = f"The clean run wrote {some(written)}. " if written else ""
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
            "weights so far. Keep that in a dict, and pass the dict to State."
        ]
    if "/param_groups/" in difference.entry:
        return [
            "Whatever sets this starts afresh in a resumed script. Pass the scheduler to State, even if it is now "
            "marked untracked, or work the value out from state.step."
        ]
    if set(parting.generators) - set(parting.unseeded):
        return [
            "The resumed script draws other random numbers. Make the State last thing before the loop, and take a "
            "DataLoader's batches from state.batches(loader). What draws only at the start belongs under "
            "`if not state.restored:`."
        ]
    if difference.clean is not None:
        name = difference.entry.partition("/")[0]
        return [
            f"Check that State holds all that this is made from, and that the script does not set it anew after "
            f"making its State. If {name} has a load_state_dict, that must put it back."
        ]
    return [
        "Pass to State all that one step leaves for the next: whatever is marked untracked, random generators of "
        "the script's own, and counters and other plain values in a dict. Take a DataLoader's batches from "
        "state.batches(loader), which also repeats the random draws in its data set."
    ]
