"""Each guard and each retry of the spec, taken out, and the property that TLC must then report broken."""

from typing import NamedTuple


class Mutant(NamedTuple):
    without: str
    breaks: str
    model: str  # one of those in which the whole spec holds
    module: str
    text: str
    replacement: str = "TRUE"


GUARDS = [
    Mutant("the guard on the job's record", "EpochsRise", "one fault", "Records", "v.job = now.job"),
    Mutant("Commit's guard on claims", "OneOwner", "contention", "Records", r"Taken(j) \subseteq taken"),
    Mutant("the same guard on the job's own claim", "SurvivorsKeepRanks", "old news", "Records",
           r"store[j].claim \cap taken = {}"),
    Mutant("the choice of the newest seal", "NewestIsRestored", "rollback", "Records",
           "restore == Newest(Available(v))", r"restore == Newest({c \in Available(v) : c = <<1, 1>>})"),
    Mutant("Commit's guard on its members", "MembersAreFit", "second fault", "Records",
           r"\A p \in Range(gang) : Evidence(v, store[j], p)"),
    Mutant("Commit's guard on the replaced", "SurvivorsKeepRanks", "one fault", "Records",
           r"\A p \in Members(v) \ Range(gang) : Evidence(v, store[j], p)"),
    Mutant("Detect's guard on the lost", "EpochsEndForCause", "one fault", "Records",
           r"Lost(v, m) /\ Evidence(v, store[j], m)", "Lost(v, m)"),
    Mutant("the wait for agents to stop", "MembersAreFit", "one fault", "Records", "r.stopped >= v.job.epoch"),
    Mutant("the cause with which an agent stops early", "KeepsToRecords", "one fault", "RRP",
           "!.report.ends = a.epoch]", "!.report.ends = 0]"),
    Mutant("the fence on seals", "SealsAreCurrent", "one fault", "Records",
           r'job.phase = "Run" /\ seal.name[1] = job.epoch'),
    Mutant("the guard against a later seal", "SealsAreCurrent", "rollback", "Records", "seal.name[2] > previous[2]"),
    Mutant("the wait for every acknowledgement", "SealsAreComplete", "one fault", "RRP",
           r"\A rank \in 0..(world - 1) : <<c, rank>> \in acked[j]"),
    Mutant("the fence on forming a group", "GroupsHaveOneEpoch", "one fault", "RRP", "Meets(a, b) == a.epoch = b.epoch",
           "Meets(a, b) == TRUE"),
    Mutant("the fence on collectives", "ZombiesAreInert", "one fault", "RRP", "Current(b, b.epoch)"),
    Mutant("the fence on puts", "ZombiesAreInert", "one fault", "RRP", "Current(agent[j][holder.node], a.epoch)"),
    Mutant("the fence on fetches", "ZombiesAreInert", "lost copy", "RRP", r"Current(a, token) /\ shard", "shard"),
    Mutant("the deletion of later seals", "NoDeadBranch", "rollback", "Records", "~Before(restore, seal.name)"),
    Mutant("the test that shards can be had", "EpochsAreFew", "rollback", "Records", r"<<s.name, rank>> \in held"),
    Mutant("the refusal to go back to the start", "OwnLineage", "rollback", "Records",
           r"(AllHeard(v) /\ Available(v) # {})", "AllHeard(v)"),
    Mutant("the wait for silent holders", "NoFalseLoss", "silence", "Records", r"~MayReturn(v) /\ ~v.job.spec.cold"),
    Mutant("Mourn's guard against news", "NoFalseLoss", "silence", "Records", "NoNews(v, store[j])"),
    Mutant("Evict's guard on agents", "NoTheft", "desertion", "Records",
           r"claim # {} /\ store[j].agents = {}", "claim # {}"),
    Mutant("Evict's end of the epoch", "OneOwner", "desertion", "Records", ', ![j].job.phase = "Plan"', ""),
    Mutant("Found's guard on agents", "LiveRunsStand", "relaunch", "Records", "    /\\ store[j].agents = {}\n", ""),
    Mutant("Found's keeping of the epoch", "EpochsRise", "relaunch", "Records",
           "!.epoch = store[j].job.epoch", "!.epoch = 0"),
    Mutant("Found's deletion of seals", "NoDeadBranch", "relaunch", "Records",
           "[Empty EXCEPT !.job = job,", "[@ EXCEPT !.job = job,"),
]  # fmt: skip

MOVES = [
    Mutant("the test that a spare is sound", "NewcomersAreSound", "second thoughts", "Records",
           r"{p \in Spares(v, free) : ~Concerned(v, p)}", r"{p \in free : ~Seated(v, p)}"),
    Mutant("the guard on a spare that falls sick", "NewcomersAreSound", "second thoughts", "Records",
           r"\A p \in Range(gang) : Evidence(v, store[j], p)"),
    Mutant("the release of a leaver", "NewcomersAreSound", "stranded", "Records", r" /\ ~Leaving(v, p)}", "}"),
    Mutant("a reason to shed a member", "SurvivorsKeepRanks", "growing", "Records",
           r"{p \in stayers : Concerned(v, p)}", "stayers"),
    Mutant("new ranks coming last", "SurvivorsKeepRanks", "growing", "Records", r"gang \o more", r"more \o gang"),
    Mutant("every member's stall", "EpochsEndForCause", "hanging", "Records",
           "AllSay(v, LAMBDA r : IF r.done", "OneSays(v, LAMBDA r : IF r.done"),
    Mutant("the guard on stalls", "EpochsEndForCause", "hanging", "Records",
           r"AllLive(v) /\ \A m \in Members(v) : Evidence(v, store[j], m)", "AllLive(v)"),
    Mutant("a cut between two members", "EpochsEndForCause", "a cut", "Records",
           r"r.cuts \cap Members(v) # {} /\ Evidence(v, store[j], m)"),
    Mutant("the test that a leaver is needed", "StopsAreForced", "second thoughts", "Records",
           "Repairs(v, Unowned(v, taken, Live(v))) = {}"),
    Mutant("the wait for the move's seal", "MovesLoseNoStep", "growing", "RRP",
           r"<<a.epoch, Named(j, a)>> \in Sealed(store[j])"),
    Mutant("the gate", "MovesLoseNoStep", "a move among steps", "RRP", "b.step < Named(j, b)"),
    Mutant("the dealing out of shards", "ShardsCanBeHad", "notices", "RRP",
           r"{rank \in Saved(job) : p", r"{rank \in Saved(job) : rank < Len(job.members) /\ p"),
    Mutant("a shard's new holder among the peers to ask", "ShardsCanBeHad", "leaving as it grows", "RRP",
           "IF Resized(job) THEN", "IF FALSE THEN"),
    Mutant("the test that a move has somewhere to go", "EpochsAreFew", "second thoughts", "Records",
           r"Repairs(v, Unowned(v, taken, Live(v))) \ {v.job.members} # {}"),
    Mutant("the wait for the spare that a move is for", "EpochsAreFew", "growing", "Records", "Ripe(v, taken, gang)\n",
           "TRUE\n"),
    Mutant("Ask's guard on claims", "EpochsAreFew", "growing against a rival", "Records", r"Taken(j) \ taken = {}"),
]  # fmt: skip

STOPS = [
    Mutant("the wait for a member to end a stop", "StopsLoseNoStep", "stopping", "Records",
           r"\/ ~v.job.spec.cold \/ AllDone(v)", r"\/ TRUE \/ AllDone(v)"),
    Mutant("the wait for the stop's seal", "StopsLoseNoStep", "stopping", "RRP",
           r"<<a.epoch, Named(j, a)>> \in Sealed(store[j])"),
    Mutant("the test that a stop has no step to save", "StopsLoseNoStep", "stopping", "RRP",
           "a.step = store[j].job.restore[2]"),
    Mutant("Commit's test for a stop", "StopsStand", "a fault in a stop", "Records",
           r"~Stopping(v.job)    \* a stop", r"TRUE    \* a stop"),
    Mutant("Succeed's test for a stop", "StopsStand", "a fault in a stop", "Records",
           r"AllDone(v) /\ ~Stopping(v.job)", "AllDone(v)"),
]  # fmt: skip

RESTARTS = [
    Mutant("the test that a restart has no step to save", "MovesLoseNoStep", "restarting", "Records",
           r"r.bid[2] <= v.job.restore[2] + 1"),
    Mutant("the wait for a restart's named step", "MovesLoseNoStep", "restarting", "Records",
           r"v.job.move.restart /\ v.job.move.step = 0", "v.job.move.restart"),
    Mutant("Commit's new generation", "RestartsTakeEffect", "restarting", "Records",
           "IF v.job.move.restart THEN @ + 1 ELSE @", "@"),
    Mutant("the wait for another try", "HoldsStand", "a failed trial", "Records",
           r'v.job.phase = "Waiting" /\ AllStopped', r'v.job.phase \in {"Waiting", "Held"} /\ AllStopped'),
]  # fmt: skip

RETRIES = [
    Mutant("Detect", "Recovers", "one fault", "Records", r"\/ Detect(j, v) ", ""),
    Mutant("Detect in Restore", "Recovers", "second fault", "Records",
           r"Active(v.job)    \* rule 3", r'v.job.phase = "Run"    \* rule 3'),
    Mutant("reading again after a failed guard", "Recovers", "one fault", "RRP",
           "view[j] # store[j]", "view[j] = Empty"),
    Mutant("hearing of claims again", "Recovers", "race", "RRP", "heard[j] # Taken(j)", "FALSE"),
    Mutant("leaving Waiting", "Recovers", "desertion", "Records", r"\/ Resume(j, v, taken) ", ""),
    Mutant("a new epoch after a failed fetch", "Recovers", "rollback", "RRP",
           "ELSE Become(j, n, Ending(a))", "ELSE FALSE"),
    Mutant("registering again", "Recovers", "silence", "RRP", r"\/ Register(j, n) ", ""),
    Mutant("answering an accusation", "Recovers", "slander", "RRP", r"\/ Answer(j, n) ", ""),
    Mutant("freeing a deserted job's nodes", "Recovers", "desertion", "RRP", r" \/ Sweep(j)", ""),
    Mutant("the detection of hangs", "Recovers", "hanging", "Records", r"\/ Hung(v)", r"\/ FALSE"),
    Mutant("naming a move's step", "Recovers", "growing", "Records", r"\/ Halt(j, v) ", ""),
    Mutant("the end of a move at Commit", "EpochsAreFew", "growing", "Records",
           "sources, !.move = NoMove,", "sources, !.move.step = 0,"),
    Mutant("asking to leave a node", "Vacates", "defrag", "Records",
           r"=> \E m \in Members(v) : Concerned(v, m)", "=> FALSE"),
    Mutant("the end of a stop whose epoch is over", "Recovers", "a fault in a stop", "Records",
           r"Forming(v.job) \/ ~v.job.spec.cold", "~v.job.spec.cold"),
    Mutant("asking to grow", "Grows", "growing", "Records", "Len(v.job.members) = v.job.spec.max => ", ""),
]  # fmt: skip

MUTANTS = GUARDS + MOVES + STOPS + RESTARTS + RETRIES
FOREMOST = list({mutant.breaks: mutant for mutant in reversed(MUTANTS)}.values())  # the first for each property
