----------------------------- MODULE Survivors -----------------------------
(* Processes that outlive an epoch, in a script with a `recoverable`          *)
(* function: protocol/survivors.py, and what a worker does to leave and enter.*)
(* RRP.tla stops a node's workers in one step. Here that takes many, and a    *)
(* worker's word that it is quiet takes the place of its death.               *)
(*                                                                            *)
(* The store does anything that Records.tla might: an epoch ends at any time, *)
(* and the next has any nodes that have reported. A member has one rank.      *)
(* Nothing rests on the fence on collectives, or on how long an agent waits.  *)
EXTENDS Integers

CONSTANTS
    Home,       \* by process: its node. One that has died may be started again
    Epochs
Pids == DOMAIN Home
Nodes == {Home[p] : p \in Pids}

VARIABLES
    job,
    seal,       \* the newest
    agent,      \* by node
    process     \* by pid
vars == <<job, seal, agent, process>>

(* `work` is the epochs whose steps are in some tensors, apart from those that *)
(* came with a restored checkpoint. `page` is the epoch of the step that was   *)
(* last written to the control page, which bears no token.                     *)
Nothing == [epoch |-> 0, work |-> {}]
Idle == [epoch |-> 0, fence |-> 0, stopped |-> 0, running |-> FALSE, worker |-> 0, page |-> 0, shard |-> Nothing]

(* `stage` is what the agent believes, and `at` is the truth. `word` (that it  *)
(* is quiet) and `entry` (an epoch) are messages under way. `epoch` is that of *)
(* its connection, `group` that of its process group, and `copy` the work in a *)
(* snapshot that one of its threads is copying.                                *)
Dead == [at |-> "dead", stage |-> "Dead", word |-> FALSE, entry |-> 0, epoch |-> 0, group |-> 0, work |-> {}, copy |-> {}]

Init ==
    /\ job = [epoch |-> 0, active |-> FALSE, gang |-> {}, restore |-> 0] /\ seal = Nothing
    /\ agent = [n \in Nodes |-> Idle] /\ process = [p \in Pids |-> Dead]
-----------------------------------------------------------------------------
(* The store.                                                                 *)

Detect == job.active /\ job.epoch < Epochs /\ job' = [job EXCEPT !.active = FALSE] /\ UNCHANGED seal

\* A node that is left out may not have heard yet, and its workers go on as zombies.
Commit ==
    /\ ~job.active /\ UNCHANGED seal
    /\ \E gang \in SUBSET {n \in Nodes : agent[n].stopped = job.epoch} \ {{}} :
           job' = [epoch |-> job.epoch + 1, active |-> TRUE, gang |-> gang, restore |-> seal.epoch]

Seal ==
    /\ job.active /\ (\A n \in job.gang : agent[n].shard.epoch = job.epoch) /\ UNCHANGED job
    /\ seal' = [epoch |-> job.epoch, work |-> UNION {agent[n].shard.work : n \in job.gang}]
-----------------------------------------------------------------------------
(* Agents.                                                                    *)

Over == IF job.active THEN job.epoch - 1 ELSE job.epoch
Mine(p) == agent[Home[p]]
MayOutlive(p) == process[p].stage \in {"SetUp", "Quiet"}

Become(n, a) == agent' = [agent EXCEPT ![n] = a] /\ UNCHANGED process
Turn(p, new) == process' = [process EXCEPT ![p] = new] /\ UNCHANGED agent

\* The rank goes to a survivor, a standby or a new process: `assign` may prefer any.
StartWorkers(n) ==
    /\ job.active /\ n \in job.gang /\ agent[n].epoch < job.epoch
    /\ \E p \in Pids : /\ Home[p] = n /\ MayOutlive(p)
                       /\ Become(n, [agent[n] EXCEPT !.epoch = job.epoch, !.running = TRUE, !.worker = p, !.page = 0])

Fence(n) == agent[n].running /\ Become(n, [agent[n] EXCEPT !.fence = agent[n].epoch])

StopWorkers(n) ==
    /\ agent[n].running /\ agent[n].fence = agent[n].epoch
    /\ agent' = [agent EXCEPT ![n].running = FALSE]
    /\ process' = [p \in Pids |-> IF Home[p] = n /\ ~MayOutlive(p) THEN Dead ELSE process[p]]

ReportStopped(n) ==
    /\ ~agent[n].running /\ agent[n].stopped < Over
    /\ Become(n, [agent[n] EXCEPT !.fence = Over, !.stopped = Over])

Spawn(p) == process[p] = Dead /\ Turn(p, [Dead EXCEPT !.at = "set-up", !.stage = "SetUp"])
Hear(p) == process[p].word /\ Turn(p, [process[p] EXCEPT !.word = FALSE, !.stage = "Quiet"])

HasRank(p) == Mine(p).running /\ Mine(p).worker = p

\* The agent counts a process as inside before it tells it the epoch, and tells it only in answer to its word.
Admit(p) ==
    /\ HasRank(p) /\ process[p].stage = "Quiet" /\ Mine(p).fence < Mine(p).epoch
    /\ Turn(p, [process[p] EXCEPT !.stage = "Inside", !.entry = Mine(p).epoch])

\* A set-up asks for the epoch, as to make a group.
Bind(p) ==
    /\ HasRank(p) /\ process[p].at = "set-up"
    /\ Turn(p, [process[p] EXCEPT !.stage = "Bound", !.at = "bound", !.epoch = Mine(p).epoch])
-----------------------------------------------------------------------------
(* Workers.                                                                   *)

Die(p) == process[p] # Dead /\ Turn(p, Dead)
Call(p) == process[p].at = "set-up" /\ Turn(p, [process[p] EXCEPT !.at = "call", !.word = TRUE])

Enter(p) ==
    LET w == process[p]
    IN w.at = "call" /\ w.entry > 0 /\ Turn(p, [w EXCEPT !.at = "entering", !.epoch = w.entry, !.entry = 0])

\* Make a group at the epoch's store, unless there is one, and restore. With no checkpoint, nothing undoes its steps.
Resume(p) ==
    LET w == process[p]
    IN /\ w.at = "entering" /\ w.epoch = job.epoch
       /\ job.restore = 0 => w.work = {}
       /\ Turn(p, [w EXCEPT !.at = "training", !.group = IF @ = 0 THEN w.epoch ELSE @,
                            !.work = IF job.restore > 0 THEN {} ELSE @])

\* A collective mixes the work of all who hold the group.
Train(p) ==
    LET w == process[p]
        peers == {q \in Pids : process[q].group = w.group}
    IN w.at = "training" /\ Turn(p, [w EXCEPT !.work = {w.epoch} \cup UNION {process[q].work : q \in peers}])

WriteStep(p) == process[p].at \in {"training", "bound"} /\ Become(Home[p], [Mine(p) EXCEPT !.page = process[p].epoch])

Snapshot(p) ==
    LET w == process[p]
    IN w.at = "training" /\ w.epoch \in w.work /\ w.copy = {} /\ Turn(p, [w EXCEPT !.copy = w.work])

\* The thread uses whichever connection its process has by then, so the vault's fence cannot tell that it is old.
Put(p) ==
    LET w == process[p]
    IN /\ w.copy # {} /\ process' = [process EXCEPT ![p].copy = {}]
       /\ agent' = IF w.epoch > Mine(p).fence THEN [agent EXCEPT ![Home[p]].shard = [epoch |-> w.epoch, work |-> w.copy]]
                   ELSE agent

Leave(p) ==
    LET w == process[p]
    IN w.at \in {"entering", "training"} /\ Mine(p).fence >= w.epoch /\ Turn(p, [w EXCEPT !.at = "leaving"])

DestroyGroup(p) == process[p].at = "leaving" /\ Turn(p, [process[p] EXCEPT !.group = 0])

SayQuiet(p) ==
    LET w == process[p]
    IN /\ w.at = "leaving"
       /\ w.group = 0     \* destroyed
       /\ w.copy = {}     \* joined
       /\ Turn(p, [w EXCEPT !.at = "call", !.epoch = 0, !.word = TRUE])

Next ==
    \/ (Detect \/ Commit \/ Seal) /\ UNCHANGED <<agent, process>>
    \/ /\ UNCHANGED <<job, seal>>
       /\ \/ \E n \in Nodes : StartWorkers(n) \/ Fence(n) \/ StopWorkers(n) \/ ReportStopped(n)
          \/ \E p \in Pids : \/ Spawn(p) \/ Hear(p) \/ Admit(p) \/ Bind(p) \/ Die(p) \/ Call(p) \/ Enter(p) \/ Resume(p)
                             \/ Train(p) \/ WriteStep(p) \/ Snapshot(p) \/ Put(p)
                             \/ Leave(p) \/ DestroyGroup(p) \/ SayQuiet(p)

Spec == Init /\ [][Next]_vars
-----------------------------------------------------------------------------
\* What RRP.tla takes for granted: no process has, or is about to have, a part in an epoch that its node has reported.
StoppedMeansQuiet ==
    \A p \in Pids : LET w == process[p] IN \A e \in ({w.entry, w.epoch, w.group} \cup w.copy) \ {0} : e > Mine(p).stopped

\* Bids are read from the page, and so is whether a stop has a step to save.
PagesAreFresh == \A n \in Nodes : agent[n].page \in {0, agent[n].epoch}

GroupsAreFresh ==
    \A p \in Pids : LET w == process[p] IN w.at = "training" => w.group = w.epoch /\ w.work \subseteq {w.epoch}

ShardsAreFresh == \A n \in Nodes : agent[n].shard.work \subseteq {agent[n].shard.epoch}
SealsAreFresh == seal.work \subseteq {seal.epoch}
=============================================================================
