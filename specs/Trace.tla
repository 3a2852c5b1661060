------------------------------- MODULE Trace -------------------------------
(* Replays the histories of stores, one revision a step, so that TLC can hold *)
(* each step against the next-state relation of Records.tla.                  *)
EXTENDS Records

\* Each is [jobs |-> how many, revisions |-> a sequence of sequences of <<job, what was written, its value>>,
\* overdue |-> the indices of the revisions that were written after a join timeout had passed].
CONSTANT Histories
All == Histories    \* TLC evaluates a definition once, but a constant's substitute at every use

VARIABLES
    history, revision,
    views,      \* by job: what an engine may have read since the job's record was last written
    beliefs     \* by job: every set of nodes that other jobs have ever owned
vars == <<store, history, revision, views, beliefs>>

\* Short forms, in which histories are written.
P(node, life, workers, shared, located) ==
    [node |-> node, life |-> life, workers |-> workers, shared |-> shared, located |-> located]
R(peer, run, reserve, stopped, ready, done, ends, stall, fatal, holdings, leaving, stopping, cordoned, suspect, slow, bid, cuts) ==
    [peer |-> peer, run |-> run, reserve |-> reserve, stopped |-> stopped, ready |-> ready, done |-> done,
     ends |-> ends, stall |-> stall, fatal |-> fatal, holdings |-> holdings,
     leaving |-> leaving, stopping |-> stopping, cordoned |-> cordoned, suspect |-> suspect, slow |-> slow, bid |-> bid, cuts |-> cuts]
M(tighten, step, stop, restart) == [asked |-> TRUE, tighten |-> tighten, step |-> step, stop |-> stop, restart |-> restart]
S(min, max, replicas, grid, cold, timed, picky, replenished) ==
    [min |-> min, max |-> max, replicas |-> replicas, grid |-> grid, cold |-> cold,
     timed |-> timed, picky |-> picky, replenished |-> replenished]
J(run, epoch, phase, members, moved, keepers, silent, restore, sources, barred, move, generation, trial, spec) ==
    [run |-> run, epoch |-> epoch, phase |-> phase, members |-> members, moved |-> moved, keepers |-> keepers,
     silent |-> silent, restore |-> restore, sources |-> sources, barred |-> barred, move |-> move,
     generation |-> generation, trial |-> trial, spec |-> spec]

Write(s, what, value) ==
    CASE what = "job"      -> [s EXCEPT !.job = value]
      [] what = "claim"    -> [s EXCEPT !.claim = value]
      [] what = "report"   -> [s EXCEPT !.agents = {r \in @ : r.peer.node # value.peer.node} \cup {value}]
      [] what = "expiry"   -> [s EXCEPT !.agents = {r \in @ : r.peer.node # value}]
      [] what = "accuse"   -> [s EXCEPT !.accused = @ \cup {value}]
      [] what = "withdraw" -> [s EXCEPT !.accused = @ \ {value}]
      [] what = "seal"     -> [s EXCEPT !.seals = @ \cup {[name |-> value[1], ranks |-> value[2]]}]
      [] what = "unseal"   -> [s EXCEPT !.seals = {seal \in @ : seal.name # value}]

RECURSIVE Apply(_, _)
Apply(s, writes) ==
    IF writes = <<>> THEN s
    ELSE LET w == Head(writes) IN Apply([s EXCEPT ![w[1]] = Write(@, w[2], w[3])], Tail(writes))

Init ==
    /\ history \in DOMAIN All /\ revision = 0
    /\ store = [j \in 1..All[history].jobs |-> Empty]
    /\ views = [j \in DOMAIN store |-> {Empty}] /\ beliefs = [j \in DOMAIN store |-> {{}}]

Next ==
    /\ revision < Len(All[history].revisions) /\ revision' = revision + 1 /\ UNCHANGED history
    /\ store' = Apply(store, All[history].revisions[revision + 1])
    /\ views' = [j \in DOMAIN store |-> {v \in views[j] : v.job = store'[j].job} \cup {store'[j]}]
    /\ beliefs' = [j \in DOMAIN store |-> beliefs[j] \cup {Taken(j)'}]

Spec == Init /\ [][Next]_vars

KeepsToRecords ==
    [][\E j \in DOMAIN store :
        \/ Transaction(j, views[j], beliefs[j])
        \/ revision' \in All[history].overdue /\ \E v \in views[j], taken \in beliefs[j] : Hurry(j, v, taken)]_store
=============================================================================
