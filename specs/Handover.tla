------------------------------ MODULE Handover ------------------------------
(* How ranks that run freely come to halt after one step, in a planned move:  *)
(* Session.commit, the launcher's Handover, and plan_move. Each action reads  *)
(* or writes one word of a node's control page, or one record in the store.   *)
(* Words are taken to be sequentially consistent.                             *)
EXTENDS Integers

CONSTANTS
    Home,       \* by rank: its node
    Restored,   \* the step that the epoch starts from
    Last        \* the step after which the script ends
Ranks == DOMAIN Home
Nodes == {Home[r] : r \in Ranks}
Open == 0
Closed == -1
Max(numbers) == CHOOSE n \in numbers : \A m \in numbers : m <= n

VARIABLES
    lockstep,   \* whether each step has a collective
    known,      \* what the engine knows of the restored step: nothing, after the cold tier
    at, step,   \* by rank: where it is in its loop, and the step that it is working on or committing
    word,       \* by rank: the step that it has written to the page
    gate, duty, \* by node: the gate, and what its agent does next
    seen,       \* by node: the words that its agent has read, by rank
    named       \* the move's step, or 0
workers == <<at, step, word>>
agents == <<gate, duty, seen>>
vars == <<lockstep, known, at, step, word, gate, duty, seen, named>>

Init ==
    /\ lockstep \in BOOLEAN /\ known \in {0, Restored} /\ named = 0
    /\ at = [r \in Ranks |-> "compute"] /\ step = [r \in Ranks |-> Restored + 1] /\ word = [r \in Ranks |-> 0]
    /\ gate = [n \in Nodes |-> Open] /\ duty = [n \in Nodes |-> "close"] /\ seen = [n \in Nodes |-> {}]
-----------------------------------------------------------------------------
Go(r, from, to) == at[r] = from /\ at' = [at EXCEPT ![r] = to]
Gate(r) == gate[Home[r]]

Compute(r) == (lockstep => \A s \in Ranks : step[s] >= step[r]) /\ Go(r, "compute", "write") /\ UNCHANGED <<step, word>>
Write(r) == Go(r, "write", "look") /\ word' = [word EXCEPT ![r] = step[r]] /\ UNCHANGED step
Look(r) == Go(r, "look", IF Gate(r) = Closed THEN "ask" ELSE "heed") /\ UNCHANGED <<step, word>>
Admit(r) == Gate(r) # Closed /\ Go(r, "ask", "heed") /\ UNCHANGED <<step, word>>

Heed(r) ==
    LET to == IF Open < Gate(r) /\ Gate(r) <= step[r] THEN "halted" ELSE IF step[r] = Last THEN "finished" ELSE "compute"
    IN Go(r, "heed", to) /\ step' = [step EXCEPT ![r] = IF to = "compute" THEN @ + 1 ELSE @] /\ UNCHANGED word

Worker(r) == Compute(r) \/ Write(r) \/ Look(r) \/ Admit(r) \/ Heed(r)
-----------------------------------------------------------------------------
Do(n, from, to) == duty[n] = from /\ duty' = [duty EXCEPT ![n] = to]
Unread(n) == {r \in Ranks : Home[r] = n /\ \A pair \in seen[n] : pair[1] # r}

\* A worker that has found the gate open had written its step before, so none is past the bid.
Close(n) == Do(n, "close", "bid") /\ gate' = [gate EXCEPT ![n] = Closed] /\ UNCHANGED seen
Read(n) == duty[n] = "bid" /\ \E r \in Unread(n) : seen' = [seen EXCEPT ![n] = @ \cup {<<r, word[r]>>}] /\ UNCHANGED <<gate, duty>>
Publish(n) == Unread(n) = {} /\ Do(n, "bid", "wait") /\ UNCHANGED <<gate, seen>>
Hear(n) == named > 0 /\ Do(n, "wait", "done") /\ gate' = [gate EXCEPT ![n] = named] /\ UNCHANGED seen

Bid(n) == Max({pair[2] : pair \in seen[n]}) + 1
Name == /\ named = 0 /\ \A n \in Nodes : duty[n] = "wait"
        /\ named' = Max({Bid(n) : n \in Nodes} \cup {known + 1})

Next == /\ UNCHANGED <<lockstep, known>>
        /\ \/ \E r \in Ranks : Worker(r) /\ UNCHANGED <<agents, named>>
           \/ \E n \in Nodes : (Close(n) \/ Read(n) \/ Publish(n) \/ Hear(n)) /\ UNCHANGED <<workers, named>>
           \/ Name /\ UNCHANGED <<workers, agents>>

Spec == Init /\ [][Next]_vars
-----------------------------------------------------------------------------
Goal == Max({named, Restored + 1})

NonePasses == named > 0 => \A r \in Ranks : step[r] <= Goal

\* No state comes twice, so every behaviour ends; and then all have halted at one step, or all have finished.
AllHalt == ~ENABLED Next => \/ \A r \in Ranks : at[r] = "halted" /\ step[r] = Goal
                            \/ \A r \in Ranks : at[r] = "finished"
=============================================================================
