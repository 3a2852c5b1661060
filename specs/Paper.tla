------------------------------- MODULE Paper -------------------------------
(* The abstract protocol of the paper's section 6.2. It is here to reproduce *)
(* the paper's results; RRP.tla is the protocol that Phalanx runs.           *)
EXTENDS Naturals, FiniteSets

CONSTANTS Jobs, LeafCount, MaxFail
Leaves == 1..LeafCount

VARIABLES
    dead,   \* the leaves that have failed
    job     \* each job's leaves, epoch, phase, sealed epochs and latest plan
vars == <<dead, job>>

Theirs(j) == UNION {job[k].leaves : k \in Jobs \ {j}}

Splits == {split \in [Jobs -> {leaves \in SUBSET Leaves : Cardinality(leaves) > MaxFail}] :
              \A j, k \in Jobs : j = k \/ split[j] \cap split[k] = {}}

StartFrom(splits) ==
    /\ dead = {}
    /\ \E split \in splits :
           job = [j \in Jobs |-> [leaves |-> split[j], epoch |-> 0, phase |-> "Run", sealed |-> {0}, plan |-> {}]]

Move(j, from, to, record) ==
    /\ job[j].phase = from
    /\ job' = [job EXCEPT ![j] = [record EXCEPT !.phase = to]]
    /\ UNCHANGED dead

Fail == Cardinality(dead) < MaxFail /\ UNCHANGED job /\ \E leaf \in Leaves \ dead : dead' = dead \cup {leaf}

Contested(j) == job[j].plan \cap Theirs(j) # {}

Detect(j)  == job[j].leaves \cap dead # {} /\ Move(j, "Run", "Plan", job[j])
Plan(j)    == /\ job[j].phase = "Plan"
              /\ \E plan \in SUBSET (Leaves \ (dead \cup Theirs(j))) :
                     plan # {} /\ Move(j, "Plan", "Commit", [job[j] EXCEPT !.plan = plan])
Commit(j)  == ~Contested(j) /\ Move(j, "Commit", "Restore", [job[j] EXCEPT !.leaves = job[j].plan, !.epoch = @ + 1])
Abort(j)   == Contested(j) /\ Move(j, "Commit", "Plan", job[j])
Restore(j) == (\E e \in job[j].sealed : e < job[j].epoch) /\ Move(j, "Restore", "Run", job[j])
Seal(j)    == Move(j, "Run", "Run", [job[j] EXCEPT !.sealed = @ \cup {job[j].epoch}])

Reform(j) == Detect(j) \/ Plan(j) \/ Commit(j) \/ Abort(j) \/ Restore(j)
Next == Fail \/ \E j \in Jobs : Reform(j) \/ Seal(j)

\* A job's phase enables one of these actions at a time, so this is the paper's fairness for each of them.
Behaviour == [][Next]_vars /\ \A j \in Jobs : WF_vars(Reform(j))

Spec == StartFrom(Splits) /\ Behaviour

\* Every start is one of these but for the names of its leaves.
InOrder(split) == \A j, k \in Jobs : j < k => \A a \in split[j], b \in split[k] : a < b
Packed(split) == LET used == UNION {split[j] : j \in Jobs} IN used = 1..Cardinality(used)
CanonicalSpec == StartFrom({split \in Splits : InOrder(split) /\ Packed(split)}) /\ Behaviour
-----------------------------------------------------------------------------
OneOwner     == \A j \in Jobs : job[j].leaves \cap Theirs(j) = {}
SealBound    == \A j \in Jobs : job[j].sealed # {} /\ job[j].sealed \subseteq 0..job[j].epoch
RunWitness   == \A j \in Jobs : job[j].phase = "Run" /\ job[j].epoch > 0 => \E e \in job[j].sealed : e < job[j].epoch
RestoreReady == \A j \in Jobs : job[j].phase = "Restore" => \E e \in job[j].sealed : e < job[j].epoch

EpochMonotone == [][\A j \in Jobs : job'[j].epoch >= job[j].epoch]_vars
ReformLive    == \A j \in Jobs : job[j].phase = "Plan" ~> job[j].phase = "Run"
=============================================================================
