"""The sizes at which RRP.tla is checked. `python -m tests.specs.models NAME` prints TLC's output for one."""

import sys
from dataclasses import dataclass

from tests.harness import tlc

INVARIANTS = ("OneOwner", "NoDeadBranch", "EpochsAreFew", "ShardsCanBeHad", "StopsLoseNoStep")
ACTIONS = (
    "NoTheft",
    "EpochsRise",
    "SealsAreCurrent",
    "SealsAreComplete",
    "OwnLineage",
    "MembersAreFit",
    "NewcomersAreSound",
    "EpochsEndForCause",
    "SurvivorsKeepRanks",
    "NewestIsRestored",
    "GroupsHaveOneEpoch",
    "ZombiesAreInert",
    "LiveRunsStand",
    "NoFalseLoss",
    "MovesLoseNoStep",
    "StopsAreForced",
    "StopsStand",
    "RestartsTakeEffect",
    "HoldsStand",
    "KeepsToRecords",
)
LIVENESS = ("Recovers", "Vacates", "Grows")

DEATH, KILL, CRASH, EXPIRY = "node dies", "job is killed", "worker crashes", "lease expires"
LINK, ROT, EXIT, FATAL, CLOCK = "link breaks", "copy rots", "script ends", "fatal error", "clock errs"
HANG, DELAY, NOTICE, RETURN = "worker hangs", "step is slow", "notice", "node returns"
SICKNESS, CURE, STRAGGLE, GUESS = "node sickens", "node recovers", "node straggles", "guess"
DRAIN, UNDO, DEFRAG, STOP, INTERRUPT = "drain", "undo", "defrag", "stop", "interrupt"
CUT, HEAL, ISOLATE = "cut is reported", "cut heals", "cut is judged"
RESTART, NOW, BLAME = "restart", "restart now", "new code is blamed"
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
    replenished: bool = False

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
            "Replenished": str(self.replenished).upper(),
            "Relaunch": str(self.relaunch).upper(),
        }
        invariants, actions = ([name for name in names if only in (None, name)] for names in (INVARIANTS, ACTIONS))
        liveness = "Settles" if only is None else only if only in LIVENESS else None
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
    "going cold": Model(2, [ONE], [{DEATH, EXPIRY, ROT}, {CRASH}], steps=1, cold=True),
    "contention": Model(2, [ONE, LATE], [{DEATH}]),
    "race": Model(2, [LATE, LATE], []),
    "old news": Model(2, [ONE, LATE], [{KILL}, {CRASH}]),
    "desertion": Model(1, [ONE, LATE], [{KILL, EXPIRY}]),
    "relaunch": Model(2, [Gang(2, 2)], [{KILL, EXIT, FATAL, CLOCK}], steps=1, relaunch=True),
    "hanging": Model(2, [PAIR], [{HANG, DELAY}, {DELAY, EXIT}]),
    "second thoughts": Model(2, [ONE], [{DRAIN, SICKNESS, NOTICE}, {UNDO, CURE, SICKNESS}], steps=1),
    "notices": Model(3, [Gang(1, 3, (1, 2, 3))], [{NOTICE}, {NOTICE}]),
    "growing": Model(3, [Gang(1, 2, (1,))], [{DRAIN}]),
    "defrag": Model(3, [PAIR], [{DEFRAG, DRAIN}], located=True),
    "stopping": Model(2, [PAIR], [{STOP, INTERRUPT, NOTICE}], steps=1, cold=True),
    "a fault in a stop": Model(2, [ONE], [{STOP}, {CRASH, DEATH, EXIT}], steps=1, cold=True),
    "restarting": Model(2, [PAIR], [{RESTART}], steps=1),
    "a failed trial": Model(2, [ONE], [{NOW}, {CRASH}, {BLAME}, {RESTART, STOP, DEATH}], steps=1, cold=True),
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
    "a replacement to come": Model(2, [PAIR], [{NOTICE}, {RETURN, NOTICE}], replenished=True),
    "a move among steps": Model(3, [PAIR], [{DRAIN}], steps=2),
    "a cut": Model(3, [PAIR], [{CUT}, {ISOLATE}, {HEAL, DEATH}, {ISOLATE}]),
    "guesses": Model(2, [ONE], [{CRASH, STRAGGLE}, {GUESS}, {DEATH}]),
    "elastic relaunch": Model(2, [Gang(1, 2)], [{KILL, EXIT, FATAL, STOP, CLOCK}], steps=1, relaunch=True),
    "out of time": Model(3, [Gang(1, 2, (1, 2))], [{DEATH}, {CLOCK}], steps=1),
    "moving": Model(3, [PAIR], [{DEATH}], steps=1, located=True),
    "stranded": Model(3, [PAIR], [{NOTICE}, {CRASH, DEATH, SICKNESS}]),
    "a fault in a move": Model(3, [PAIR], [{DRAIN}, ANY | {HANG}]),
    "signals apart": Model(3, [PAIR], [{NOTICE, DRAIN}, {NOTICE, INTERRUPT}], steps=1, cold=True),
    "leaving as it grows": Model(4, [Gang(1, 3, (1,))], [{NOTICE}]),
    "two to one and back": Model(2, [Gang(1, 2, (1, 2))], [{DEATH, NOTICE, DRAIN}, {RETURN, UNDO}], steps=1),
    "growing against a rival": Model(2, [Gang(1, 2, (1,)), LATE], []),
}

if __name__ == "__main__":
    print((QUICK | FULL)[sys.argv[1]].check(timeout=None, workers=tlc.CORES).output)
