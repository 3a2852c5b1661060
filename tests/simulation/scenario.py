"""Scenarios: drawn from a seed, replayed from a file, and shrunk when they fail."""

import random
from pathlib import Path

from tests.simulation.line import FATES
from tests.simulation.world import World

FOLDER = Path(__file__).parent / "scenarios"
_DRAWS = 6000
_STOP_RATE, _RESTART_RATE = 0.001, 0.006  # for each event

# Each {} is filled at random. The weights are of duties, which always go on, and of faults, which a seed picks from.
_DUTIES = {
    "{job} {node} hear job {how}": 60,
    "{job} {node} hear claims {how}": 6,
    "{job} {node} react": 40,
    "{job} {node} fetch": 25,
    "{job} {node} publish {fate}": 50,
    "{job} {node} decide {fate}": 40,
    "{job} {node} snapshot": 25,
    "{job} {node} replicate": 100,
    "{job} {node} seal {fate}": 40,
    "{job} {node} hand_over": 25,
    "{job} {node} watch": 6,
    "{job} {node} notice {fate}": 3,
    "{job} {node} answer {fate}": 15,
    "{job} {node} survey": 4,
    "launch {job} {node}": 3,
    "arrive {index}": 1.5,
    "heal {node}": 3,
    "undo {job} {node} {fate}": 0.5,
    "tick 0.1": 8,
    "tick 2": 5,
}
_FAULTS = {
    "kill {node}": 0.6,
    "pause {node}": 0.8,
    "disconnect {node}": 0.8,
    "isolate {node}": 0.4,
    "outage": 0.15,
    "tick 700": 0.03,
    "{job} {node} die": 0.6,
    "{job} {node} crash": 1.5,
    "{job} {node} rot {index}": 2,
    "{job} {node} slander {other} {fate}": 0.6,
    "{job} {node} finish": 1,
    "{job} {node} abort": 0.1,
    "{job} {node} hang": 0.4,
    "{job} {node} watch hasty": 4,
    "{job} {node} leave": 0.5,
    "{job} {node} feel suspect {answer}": 1,
    "{job} {node} feel cordoned {answer}": 0.4,
    "{job} {node} feel slow {answer}": 1,
    "drain {job} {node} {fate}": 0.7,
    "defrag {job} {fate}": 3,
}

# What the processes of a `recoverable` script do. One of these follows each `react`, `fetch` and `snapshot`.
_PROCESSES = {
    "work": 40,
    "work {index}": 50,
    "stand_by {local_rank}": 3,
    "assume {variable}": 3,
    "bind {index}": 4,
    "jam {index}": 1,
    "lose {index}": 1,
}


class ScenarioError(AssertionError):
    def __init__(self, seed, events, broken):
        self.seed, self.events, self.broken = seed, events, broken
        super().__init__(f"seed {seed} breaks {broken}; shrunk, as a file for {FOLDER.name}/:\n{self.text}")

    @property
    def text(self):
        return "\n".join([f"# {self.broken}", *self.events, ""])

    def save(self, folder=FOLDER):
        path = folder / f"seed-{self.seed}.txt"
        path.write_text(self.text)
        return path


def draw(seed):
    events = _with_cuts(_draw(random.Random(seed)), random.Random(f"cuts {seed}"))
    events = _with_single_actions(events, random.Random(f"actions {seed}"))
    events = _with_stops(events, random.Random(f"stops {seed}"))
    events = _with_restarts(events, random.Random(f"restarts {seed}"))
    return _with_survivors(events, random.Random(f"survivors {seed}"))


def explore(seed):
    """Play one seed to its end, and return the store's history."""
    played = []
    try:
        with World() as world:
            for event in draw(seed):
                played.append(event)
                if not world.play(event):
                    played.pop()
            return world.history
    except Exception as error:
        raise ScenarioError(seed, shrink(played, repr(error)), repr(error)) from error


def replay(events):
    with World() as world:
        for event in events:
            world.play(event)
        return world.history


def read(path):
    lines = (line.partition("#")[0].strip() for line in path.read_text(encoding="utf-8-sig").splitlines())
    return list(filter(None, lines))


def shrink(events, broken):
    """Leave out ever shorter stretches of events, for as long as the same thing breaks."""

    def still_breaks(fewer):
        try:
            replay(fewer)
        except Exception as error:
            return repr(error) == broken
        return False

    for word in sorted({word for event in events for word in event.split()}):  # a node, a job, a kind of fault
        if still_breaks(fewer := [event for event in events if word not in event.split()]):
            events = fewer
    size = len(events)
    while size:
        before = len(events)
        for start in reversed(range(0, len(events), size)):
            if still_breaks(fewer := events[:start] + events[start + size :]):
                events = fewer
        size = size // 2 or int(len(events) < before)
    return events


def _with_cuts(events, dice):
    """In a quarter of the seeds, agents probe their links, and at some point a node loses some of its own for good."""
    cuts, nodes = dice.random() < 0.25, []
    for event in events:
        yield event
        job, *words = event.split()
        if cuts and job.isupper():
            nodes = [*nodes[-9:], words[0]]
            if dice.random() < 0.05:
                yield f"{job} {words[0]} probe {dice.choice(['new', 'lasting'])}"
            if dice.random() < 3 / _DRAWS:
                yield f"sever {words[0]}" + dice.choice(["", f" {dice.choice(nodes)}"])


def _with_single_actions(events, dice):
    """In a third of the seeds, agents often take only one action of their lifecycle before something else happens."""
    slow = dice.random() < 1 / 3
    for event in events:
        yield f"{event} one" if slow and event.endswith(" react") and dice.random() < 0.5 else event


def _with_survivors(events, dice):
    """In a third of the seeds, the scripts have a `recoverable` function, so workers may outlive their epoch."""
    survive = dice.random() < 1 / 3
    for event in events:
        words = event.split()
        yield event + " recoverable" * (survive and words[0] == "job")
        if survive and words[0].isupper() and words[2] in ("react", "fetch", "snapshot"):
            (template,) = dice.choices(list(_PROCESSES), list(_PROCESSES.values()))
            yield f"{words[0]} {words[1]} " + template.format(
                index=dice.randrange(4),
                local_rank=dice.choice(["any", 0, 1]),
                variable=dice.choice(["RANK", "LOCAL_RANK", "WORLD_SIZE"]),
            )


def _with_stops(events, dice):
    """In a fifth of the seeds, the jobs have a cold tier and are told to stop now and then."""
    stops = dice.random() < 0.2
    for event in events:
        words = event.split()
        yield event + " cold" * (stops and words[0] == "job")
        if stops and words[0].isupper() and dice.random() < _STOP_RATE:
            yield dice.choice([f"stop {words[0]} {dice.choice(FATES)}", f"{words[0]} {words[1]} interrupt"])


def _with_restarts(events, dice):
    """In a quarter of the seeds, the jobs are given new code now and then, which often fails."""
    restarts = dice.random() < 0.25
    for event in events:
        yield event
        job, *words = event.split()
        if restarts and job.isupper() and dice.random() < _RESTART_RATE:
            order = f"restart {job} {dice.choice(FATES)}"
            yield dice.choice([order, order, f"{order} now", f"{job} {words[0]} crash", f"{job} {words[0]} refusal"])


def _draw(dice):
    jobs = "AB"[: dice.randint(1, 2)]
    racks = dice.choice([[""], ["@r", "@s"]])
    nodes = [f"{dice.choice('nnnnnnpw')}{number}{dice.choice(racks)}" for number in range(dice.randint(2, 5))]
    sharing = "shared" if len(jobs) > 1 or dice.random() < 0.3 else "private"
    for job in jobs:
        most = dice.randint(1, max(1, min(3, len(nodes) - len(jobs) + 1)))
        least, replicas = dice.choice([most, max(most - 1, 1), 1]), dice.choice([1, 2, 2, 2, 3])
        yield f"job {job} {least} {most} {replicas} {sharing}" + dice.choice(["", "", " replenished"])
    yield from (f"launch {job} {node}" for job in jobs for node in nodes if dice.random() < 0.8)

    weights = _DUTIES | {fault: weight for fault, weight in _FAULTS.items() if dice.random() < 0.4}
    unlucky = dice.choice([0, 0.5, 2])
    for template in dice.choices(list(weights), list(weights.values()), k=_DRAWS):
        yield template.format(
            job=dice.choice(jobs),
            node=dice.choice(nodes),
            other=dice.choice(nodes),
            how=dice.choice(["one", "all", "all", "again", "afresh"]),
            fate=dice.choices(FATES, [10, unlucky, unlucky])[0],
            answer=dice.choice(["yes", "no"]),
            index=dice.randrange(3),
        )
    yield "settle"
