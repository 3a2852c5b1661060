"""The sizes at which RRP.tla is checked. `python -m tests.specs.models NAME` prints TLC's output for one."""

import sys
from dataclasses import dataclass

from tests.harness import tlc

INVARIANTS = ("OneOwner", "NoDeadBranch", "EpochsAreFew")
ACTIONS = (
    "NoTheft",
    "EpochsRise",
    "SealsAreCurrent",
    "SealsAreComplete",
    "OwnLineage",
    "MembersAreFit",
    "EpochsEndForCause",
    "SurvivorsKeepRanks",
    "NewestIsRestored",
    "GroupsHaveOneEpoch",
    "ZombiesAreInert",
    "LiveRunsStand",
    "NoFalseLoss",
    "KeepsToRecords",
)
LIVENESS = "Recovers"

DEATH, KILL, CRASH, EXPIRY = "node dies", "job is killed", "worker crashes", "lease expires"
LINK, ROT, EXIT, SIGNAL, CLOCK = "link breaks", "copy rots", "script ends", "signal", "clock errs"
ANY = {DEATH, CRASH, EXPIRY, LINK, ROT}


@dataclass(frozen=True)
class Gang:
    least: int
    most: int
    start: tuple[int, ...] = ()


@dataclass(frozen=True)
class Model:
    nodes: int
    gangs: list[Gang]
    faults: list[set[str]]
    steps: int = 0
    relaunch: bool = False
    located: bool = False
    cold: bool = False

    def check(self, only=None, **options):
        """Check every property, or `only` one."""
        constants = {
            "Nodes": f"1..{self.nodes}",
            "Size": _sequence(f"[min |-> {gang.least}, max |-> {gang.most}]" for gang in self.gangs),
            "Gang": _sequence(_sequence(map(str, gang.start)) for gang in self.gangs),
            "Faults": _sequence("{" + ", ".join(f'"{kind}"' for kind in sorted(kinds)) + "}" for kinds in self.faults),
            "MaxStep": self.steps,
            "Located": str(self.located).upper(),
            "Cold": str(self.cold).upper(),
            "Relaunch": str(self.relaunch).upper(),
        }
        invariants, actions = ([name for name in names if only in (None, name)] for names in (INVARIANTS, ACTIONS))
        liveness = LIVENESS if only in (None, LIVENESS) else None
        return tlc.check("RRP", constants, invariants, actions, liveness, **options)


def _sequence(items):
    return f"<<{', '.join(items)}>>"


ONE, PAIR, LATE = Gang(1, 1, (1,)), Gang(2, 2, (1, 2)), Gang(1, 1)

QUICK = {
    "one fault": Model(3, [PAIR], [ANY], steps=1),
    "second fault": Model(3, [ONE], [{CRASH, DEATH}, {DEATH, EXPIRY}]),
    "lost copy": Model(2, [PAIR], [{ROT}, {CRASH}, {CRASH}], steps=1),
    "rollback": Model(1, [ONE], [{CRASH}, {ROT}, {ROT}], steps=3),
    "silence": Model(2, [ONE], [{EXPIRY, LINK}], steps=1),
    "slander": Model(2, [PAIR], [{LINK}, {LINK}]),
    "moving": Model(3, [PAIR], [{DEATH}], steps=1, located=True),
    "going cold": Model(2, [ONE], [{DEATH, EXPIRY, ROT}, {CRASH}], steps=1, cold=True),
    "contention": Model(2, [ONE, LATE], [{DEATH}]),
    "race": Model(2, [LATE, LATE], []),
    "old news": Model(2, [ONE, LATE], [{KILL}, {CRASH}]),
    "desertion": Model(1, [ONE, LATE], [{KILL, EXPIRY}]),
    "relaunch": Model(2, [Gang(1, 2)], [{KILL, EXIT, SIGNAL, CLOCK}], steps=1, relaunch=True),
}

FULL = {
    "two faults": Model(3, [PAIR], [ANY, ANY], steps=1),
    "two steps": Model(3, [PAIR], [ANY], steps=2),
    "dead branch": Model(3, [PAIR], [{ROT}, {EXPIRY}, {CRASH}], steps=2),
    "three ranks": Model(4, [Gang(2, 3, (1, 2, 3))], [ANY], steps=1),
    "shrinking": Model(3, [Gang(1, 2, (1, 2))], [{DEATH}, {DEATH}], steps=1),
    "two spares for two": Model(3, [ONE, LATE], [{DEATH}]),
    "one spare for two": Model(3, [ONE, Gang(1, 1, (2,))], [{DEATH}, {DEATH}]),
    "relaunch in an outage": Model(2, [ONE], [{DEATH}, {EXPIRY}], steps=1, relaunch=True),
}

if __name__ == "__main__":
    print((QUICK | FULL)[sys.argv[1]].check(timeout=None, workers=tlc.CORES).output)
