-------------------------------- MODULE RRP --------------------------------
(* The protocol as Phalanx runs it: engines, agents, workers, vaults and      *)
(* faults around the store of Records.tla. Each node has an agent for every   *)
(* job and one worker, and a shard's second copy is on the next member.       *)
EXTENDS Records

CONSTANTS
    Nodes,
    Size,       \* by job: [min |-> nodes, max |-> nodes]
    Gang,       \* by job: the nodes that it starts on, or <<>> if it starts by waiting for them
    Faults,     \* a sequence of sets: the kinds that the first, the second, ... fault may be of
    MaxStep,    \* each step is a snapshot. Workers go further only to the step of a move
    Located,    \* whether the nodes know their places, so that a gang may move
    Cold,       \* whether the jobs have a cold tier
    Replenished, \* whether a job waits for the replacement of an agent that leaves
    Relaunch    \* whether an agent that has ended may be started again
Jobs == DOMAIN Size

VARIABLES
    agent,      \* by job and node
    acked,      \* by job: the shards that the sealer has been told are stored
    view,       \* by job: what its slower engine last read...
    heard,      \* ...and which nodes it believes other jobs to own
    faults,     \* how many there have been
    lineage     \* by job, for the properties alone: the sealed checkpoints that its state descends from
nodes == <<agent, acked>>
vars == <<store, agent, acked, view, heard, faults, lineage>>

Peer(n, life) == [node |-> n, life |-> life, workers |-> 1, shared |-> TRUE, located |-> Located]
SpecOf(j) == [min |-> Size[j].min, max |-> Size[j].max, replicas |-> 1,    \* so no keepers
              grid |-> FALSE, cold |-> Cold, timed |-> TRUE, picky |-> TRUE, replenished |-> Replenished]

(* `report.stopped` is the fence of the agent's vault and workers. `epoch` is *)
(* the token of its workers, which live on as zombies until it starts others. *)
Fresh(peer, run, stopped) ==
    [up |-> TRUE, epoch |-> 0, gang |-> <<>>, step |-> 0, shards |-> {}, hung |-> FALSE,
     report |-> [peer |-> peer, run |-> run, reserve |-> FALSE, stopped |-> stopped, ready |-> 0, done |-> 0,
                 ends |-> 0, stall |-> 0, fatal |-> FALSE, holdings |-> {}, cuts |-> {},
                 leaving |-> FALSE, stopping |-> FALSE, cordoned |-> FALSE, suspect |-> FALSE, slow |-> FALSE, bid |-> Start]]
Down(a) == [Fresh(a.report.peer, 0, 0) EXCEPT !.up = FALSE]

Init ==
    LET gang(j) == [i \in DOMAIN Gang[j] |-> Peer(Gang[j][i], 1)]
        first(j, n) == Fresh(Peer(n, 1), 1, 0)
        started(j, n) == [first(j, n) EXCEPT !.epoch = 1, !.gang = gang(j), !.report.ready = 1]
        job(j) == [NoJob EXCEPT !.run = 1, !.spec = SpecOf(j), !.members = gang(j),
                                !.epoch = IF Gang[j] = <<>> THEN 0 ELSE 1,
                                !.phase = IF Gang[j] = <<>> THEN "Waiting" ELSE "Run"]
    IN /\ agent = [j \in Jobs |-> [n \in Nodes |-> IF n \in Range(Gang[j]) THEN started(j, n) ELSE first(j, n)]]
       /\ store = [j \in Jobs |-> [Empty EXCEPT !.job = job(j), !.claim = Range(Gang[j]),
                                                !.agents = {agent[j][n].report : n \in Nodes}]]
       /\ acked = [j \in Jobs |-> {}] /\ lineage = [j \in Jobs |-> {}]
       /\ view = [j \in Jobs |-> Empty] /\ heard = [j \in Jobs |-> Taken(j)]
       /\ faults = 0

Me(j, n)      == agent[j][n].report.peer
IsUp(j, p)    == agent[j][p.node].up /\ Me(j, p.node) = p
Leased(j, n)  == \E r \in store[j].agents : r.peer = Me(j, n)
InRun(j, n)   == agent[j][n].up /\ agent[j][n].report.run = store[j].job.run
Current(a, token) == token > a.report.stopped
Working(j, n) == agent[j][n].up /\ Current(agent[j][n], agent[j][n].epoch)
Rank(gang, p) == (CHOOSE i \in DOMAIN gang : gang[i] = p) - 1
Partner(gang, rank) == gang[((rank + 1) % Len(gang)) + 1]

\* Change an agent, and its record if it holds a lease.
Become(j, n, a) ==
    /\ agent' = [agent EXCEPT ![j][n] = a] /\ UNCHANGED acked
    /\ IF Leased(j, n) THEN Report(j, a.report) ELSE UNCHANGED store

Fenced(a, epoch) == [a EXCEPT !.report.stopped = epoch, !.report.holdings = a.shards]
Ending(a) == [Fenced(a, a.epoch) EXCEPT !.report.ends = a.epoch]
-----------------------------------------------------------------------------
(* Engines. One is always up to date, but may never act. The other decides on *)
(* what it last read. A third could do nothing new, since the first write to  *)
(* the job's record voids every other view of it.                             *)

Staffed(j) == \E n \in Nodes : InRun(j, n)

\* A view on which nothing could be decided is not kept, which only saves states.
Telling(j) == \E taken \in (IF Cardinality(Jobs) > 1 /\ Forming(store[j].job) THEN SUBSET Nodes ELSE {{}}) :
                  ENABLED Decide(j, store[j], taken)

\* Reading again is the retry after a failed guard.
Read(j) == view[j] # store[j] /\ Telling(j) /\ view' = [view EXCEPT ![j] = store[j]]
Hear(j) == heard[j] # Taken(j) /\ heard' = [heard EXCEPT ![j] = Taken(j)]

SlowEngine(j) == Staffed(j) /\ view[j] # Empty /\ Decide(j, view[j], heard[j]) /\ UNCHANGED nodes
FastEngine(j) == Staffed(j) /\ Decide(j, store[j], Taken(j)) /\ UNCHANGED nodes
Sweep(j) == (\E k \in Jobs \ {j} : Staffed(k)) /\ Evict(j) /\ UNCHANGED nodes
-----------------------------------------------------------------------------
(* Agents. A paused or cut-off one is one that takes no step for a while.     *)

Stop(j, n) ==
    /\ InRun(j, n) /\ Over(store[j].job) > agent[j][n].report.stopped
    /\ Become(j, n, Fenced(agent[j][n], Over(store[j].job)))

\* The fence on fetches.
Serves(a, token, shard) == Current(a, token) /\ shard \in a.shards

\* At another world size, the shards are dealt round the new ranks: fetch.py.
Saved(job) == IF job.restore = Start THEN {} ELSE 0..Max({0} \cup {source[2] : source \in job.sources})
Resized(job) == Cardinality(Saved(job)) # Len(job.members)
NewHolder(job, rank) == rank % Len(job.members)
Inherited(job, p) == {rank \in Saved(job) : p \in {job.members[NewHolder(job, rank) + 1], Partner(job.members, NewHolder(job, rank))}}
Lenders(job, rank) == {source[1] : source \in {s \in job.sources : s[2] = rank}}
                      \cup IF Resized(job) THEN {job.members[NewHolder(job, rank) + 1]} ELSE {}

\* Start workers, and fill the vault with this node's shards and with its copies of another's (rule 5).
Begin(j, n) ==
    LET job == store[j].job
        a == [agent[j][n] EXCEPT !.epoch = job.epoch, !.gang = job.members, !.step = job.restore[2], !.hung = FALSE,
                                 !.shards = {shard \in @ : ~Before(job.restore, shard[1])}]
        needs == {<<job.restore, rank>> : rank \in Inherited(job, Me(j, n))}
    IN /\ InRun(j, n) /\ Active(job) /\ Me(j, n) \in Range(job.members)
       /\ agent[j][n].epoch < job.epoch /\ a.report.stopped = Over(job)
       /\ IF \A shard \in needs \ a.shards : \E p \in Lenders(job, shard[2]) :
                 IsUp(j, p) /\ Serves(agent[j][p.node], job.epoch, shard)
          THEN Become(j, n, [a EXCEPT !.shards = @ \cup needs, !.report.ready = job.epoch])
          ELSE Become(j, n, Ending(a))    \* the retry when a source has died, or its copy is corrupt

\* A group steps as one here, so its bids are equal. Handover.tla has ranks that run freely.
Asked(j, a) == Active(store[j].job) /\ store[j].job.epoch = a.epoch /\ store[j].job.move.asked
Named(j, a) == IF Asked(j, a) THEN store[j].job.move.step ELSE 0

Bid(j, n) ==
    LET a == agent[j][n]
    IN /\ Working(j, n) /\ Asked(j, a) /\ a.report.bid[1] < a.epoch
       /\ Become(j, n, [a EXCEPT !.report.bid = <<a.epoch, a.step + 1>>])

HandOver(j, n) ==
    LET a == agent[j][n]
    IN /\ Working(j, n) /\ Named(j, a) > 0 /\ a.gang[1].node = n
       /\ <<a.epoch, Named(j, a)>> \in Sealed(store[j])
       /\ Become(j, n, Ending(a))

\* A member whose workers have taken no step in this epoch has none to save.
StopAtOnce(j, n) ==
    LET a == agent[j][n]
    IN /\ Working(j, n) /\ Asked(j, a) /\ Stopping(store[j].job)
       /\ a.step = store[j].job.restore[2]
       /\ Become(j, n, Ending(a))

\* Report a stall while a worker of the group has hung, and take back one that was only a slow step.
Watch(j, n) ==
    LET a == agent[j][n]
        stall == IF \E p \in Range(a.gang) : agent[j][p.node].hung /\ agent[j][p.node].epoch = a.epoch THEN a.epoch ELSE 0
    IN Working(j, n) /\ a.report.stall # stall /\ Become(j, n, [a EXCEPT !.report.stall = stall])

\* Rule 8.
Register(j, n) == agent[j][n].up /\ ~Leased(j, n) /\ Report(j, agent[j][n].report) /\ UNCHANGED nodes

\* Rule 9.
Answer(j, n) == agent[j][n].up /\ Withdraw(j, Me(j, n)) /\ UNCHANGED nodes
Notice(j) == /\ Staffed(j) /\ UNCHANGED nodes
             /\ \E p \in Holders(store[j]) : ~IsUp(j, p) /\ Accuse(j, p)

Lapse(j, n) == ~agent[j][n].up /\ Leased(j, n) /\ Expire(j, n) /\ UNCHANGED nodes

\* A replacement that is yet to be started comes only once the leaver has gone.
Replaced(j, n) == \/ store[j].job.phase = "Run" /\ Me(j, n) \notin Members(store[j])
                  \/ store[j].job.phase \in {"Waiting", "Held"} /\ Replenished

Quit(j, n) ==
    /\ agent[j][n].up /\ (Final(store[j].job) \/ ~InRun(j, n) \/ (agent[j][n].report.leaving /\ Replaced(j, n)))
    /\ agent' = [agent EXCEPT ![j][n] = Down(@)] /\ Expire(j, n) /\ UNCHANGED acked

\* Rule 10. Each node has two lives at most.
Launch(j, n) ==
    LET job == store[j].job
        founder == Fresh(Peer(n, 2), job.run + 1, job.epoch)
        joiner == Fresh(Peer(n, 2), job.run, Over(job))
    IN /\ ~agent[j][n].up /\ Me(j, n).life = 1 /\ UNCHANGED acked
       /\ \/ Found(j, SpecOf(j), founder.report) /\ agent' = [agent EXCEPT ![j][n] = founder]
          \/ /\ \E m \in Nodes : InRun(j, m) /\ Leased(j, m)
             /\ Report(j, joiner.report) /\ agent' = [agent EXCEPT ![j][n] = joiner]
-----------------------------------------------------------------------------
(* Workers and vaults. None of this asks the store, but for the seal.         *)

\* The fence on forming a group: workers meet at the store of their own epoch.
Meets(a, b) == a.epoch = b.epoch

\* One step of a group, with the fence on every collective, and its snapshot.
Train(j, n) ==
    LET a == agent[j][n]
        group == {p.node : p \in Range(a.gang)}
        stepped(b) == [b EXCEPT !.step = @ + 1,
                                !.shards = @ \cup {<< <<b.epoch, b.step + 1>>, Rank(b.gang, b.report.peer)>>}]
    IN /\ a.gang # <<>> /\ a.gang[1].node = n /\ (a.step < MaxStep \/ a.step < Named(j, a))
       /\ \A m \in group : LET b == agent[j][m] IN
              /\ b.gang # <<>> /\ Meets(a, b)
              /\ Current(b, b.epoch) /\ ~b.hung
              /\ b.report.bid[1] = b.epoch => b.step < Named(j, b)
       \* commit() waits until the last snapshot is settled.
       /\ \A m \in group : \A shard \in agent[j][m].shards : shard[1][1] = a.epoch => shard \in acked[j]
       /\ agent' = [agent EXCEPT ![j] = [m \in Nodes |-> IF m \in group THEN stepped(@[m]) ELSE @[m]]]
       /\ UNCHANGED <<store, acked>>

\* Copy a shard, with the fence on puts, and then acknowledge it.
Replicate(j, n) ==
    LET a == agent[j][n]
        rank == Rank(a.gang, Me(j, n))
        shard == << <<a.epoch, a.step>>, rank>>
        holder == Partner(a.gang, rank)
    IN /\ a.gang # <<>> /\ shard \in a.shards \ acked[j] /\ IsUp(j, holder)
       /\ Current(agent[j][holder.node], a.epoch)
       /\ agent' = [agent EXCEPT ![j][holder.node].shards = @ \cup {shard}]
       /\ acked' = [acked EXCEPT ![j] = @ \cup {shard}] /\ UNCHANGED store

\* The transaction may land at any time after the last acknowledgement, even if the sealer has died since.
SealOne(j) ==
    LET world == World(store[j].job.members)
    IN \E c \in {shard[1] : shard \in acked[j]} :
           /\ \A rank \in 0..(world - 1) : <<c, rank>> \in acked[j]
           /\ Seal(j, [name |-> c, ranks |-> world]) /\ UNCHANGED nodes
-----------------------------------------------------------------------------
(* Faults.                                                                    *)

Kill(Doomed(_, _)) ==
    /\ agent' = [j \in Jobs |-> [n \in Nodes |-> IF Doomed(j, n) THEN Down(agent[j][n]) ELSE agent[j][n]]]
    /\ agent' # agent /\ UNCHANGED <<store, acked>>

Say(j, n, field, value) == agent[j][n].report[field] # value /\ Become(j, n, [agent[j][n] EXCEPT !.report[field] = value])

Fault(kind) ==
    CASE kind = "node dies" -> \E n \in Nodes : Kill(LAMBDA k, m : m = n)
      [] kind = "job is killed" -> \E j \in Jobs : Kill(LAMBDA k, m : k = j)
      [] kind = "worker crashes" -> \E j \in Jobs, n \in Nodes : Working(j, n) /\ Become(j, n, Ending(agent[j][n]))
      [] kind = "lease expires" -> \E j \in Jobs, n \in Nodes : InRun(j, n) /\ Leased(j, n) /\ Expire(j, n) /\ UNCHANGED nodes
      [] kind = "link breaks" -> \E j \in Jobs, n \in Nodes : InRun(j, n) /\ Accuse(j, Me(j, n)) /\ UNCHANGED nodes
      [] kind = "copy rots" ->
             \E j \in Jobs, n \in Nodes : \E shard \in agent[j][n].shards :
                 /\ shard[1] \in Sealed(store[j])
                 /\ agent' = [agent EXCEPT ![j][n].shards = @ \ {shard}] /\ UNCHANGED <<store, acked>>
      [] kind = "script ends" ->
             \E j \in Jobs, n \in Nodes : Working(j, n) /\ Become(j, n, [agent[j][n] EXCEPT !.report.done = agent[j][n].epoch])
      [] kind = "interrupt" -> \E j \in Jobs, n \in Nodes : Working(j, n) /\ Say(j, n, "stopping", TRUE)
      [] kind = "stop" -> \E j \in Jobs : OrderStop(j, store[j]) /\ UNCHANGED nodes
      [] kind = "restart" -> \E j \in Jobs : OrderRestart(j, store[j], FALSE) /\ UNCHANGED nodes
      [] kind = "restart now" -> \E j \in Jobs : OrderRestart(j, store[j], TRUE) /\ UNCHANGED nodes
      [] kind = "new code is blamed" -> \E j \in Jobs : Hold(j, store[j], Taken(j)) /\ UNCHANGED nodes
      [] kind = "fatal error" -> \E j \in Jobs, n \in Nodes : Working(j, n) /\ Become(j, n, [agent[j][n] EXCEPT !.report.fatal = TRUE])
      [] kind = "worker hangs" ->
             \E j \in Jobs, n \in Nodes : Working(j, n) /\ Become(j, n, [agent[j][n] EXCEPT !.hung = TRUE])
      [] kind = "step is slow" -> \E j \in Jobs, n \in Nodes : Working(j, n) /\ Say(j, n, "stall", agent[j][n].epoch)
      [] kind = "notice" -> \E j \in Jobs, n \in Nodes : Me(j, n) \in Members(store[j]) /\ InRun(j, n) /\ Say(j, n, "leaving", TRUE)
      [] kind = "node sickens" -> \E j \in Jobs, n \in Nodes : InRun(j, n) /\ Say(j, n, "suspect", TRUE)
      [] kind = "node recovers" -> \E j \in Jobs, n \in Nodes : InRun(j, n) /\ Say(j, n, "suspect", FALSE)
      [] kind = "node returns" -> \E j \in Jobs, n \in Nodes : Launch(j, n)
      [] kind = "node straggles" -> \E j \in Jobs, n \in Nodes : Working(j, n) /\ Say(j, n, "slow", TRUE)
      [] kind = "guess" -> \E j \in Jobs : (Judge(j, store[j], Taken(j)) \/ Demote(j, store[j], Taken(j))) /\ UNCHANGED nodes
      [] kind = "cut is reported" -> \E j \in Jobs, n \in Nodes : \E m \in Nodes \ {n} : InRun(j, n) /\ Say(j, n, "cuts", {Me(j, m)})
      [] kind = "cut heals" -> \E j \in Jobs, n \in Nodes : InRun(j, n) /\ Say(j, n, "cuts", {})
      [] kind = "cut is judged" -> \E j \in Jobs : Isolate(j, store[j], Taken(j)) /\ UNCHANGED nodes
      [] kind = "drain" -> \E j \in Jobs, n \in Nodes : Drain(j, store[j], Taken(j), n) /\ UNCHANGED nodes
      [] kind = "undo" -> \E j \in Jobs : Pardon(j, store[j]) /\ UNCHANGED nodes
      [] kind = "defrag" -> \E j \in Jobs : Tighten(j, store[j], Taken(j)) /\ UNCHANGED nodes
      [] kind = "clock errs" -> \E j \in Jobs : (GiveUp(j) \/ Linger(j, view[j], heard[j]) \/ Hurry(j, view[j], heard[j])) /\ UNCHANGED nodes
-----------------------------------------------------------------------------
\* A view that can no longer pass its guard is forgotten, which only saves states.
Bookkeeping ==
    /\ UNCHANGED heard
    /\ view' = [j \in Jobs |-> IF SameJob(view[j], store'[j]) THEN view[j] ELSE Empty]
    /\ lineage' = [j \in Jobs |->
           IF store'[j].job.run # store[j].job.run THEN {}
           ELSE IF Commits(j) THEN {c \in lineage[j] : ~Before(store'[j].job.restore, c)}
           ELSE lineage[j] \cup (Sealed(store'[j]) \ Sealed(store[j]))]

Work(j) == SealOne(j) \/ \E n \in Nodes : Train(j, n) \/ Replicate(j, n)

Duty ==
    \E j \in Jobs :
        \/ Read(j) /\ UNCHANGED <<store, nodes, heard, faults, lineage>>
        \/ /\ \/ SlowEngine(j) \/ Sweep(j)
              \/ \E n \in Nodes : Stop(j, n) \/ Begin(j, n) \/ Register(j, n) \/ Answer(j, n) \/ Lapse(j, n) \/ Quit(j, n)
              \/ \E n \in Nodes : Bid(j, n) \/ HandOver(j, n) \/ StopAtOnce(j, n) \/ Watch(j, n)
              \/ store[j].job.move.step > 0 /\ Work(j)
           /\ Bookkeeping /\ UNCHANGED faults

Catchup(j) == Hear(j) /\ UNCHANGED <<store, nodes, view, faults, lineage>>

Chance ==
    /\ \E j \in Jobs : \/ FastEngine(j) \/ Notice(j)
                       \/ store[j].job.move.step = 0 /\ Work(j)
                       \/ Relaunch /\ \E n \in Nodes : Launch(j, n)
    /\ Bookkeeping /\ UNCHANGED faults

Strike == faults < Len(Faults) /\ (\E kind \in Faults[faults + 1] : Fault(kind)) /\ faults' = faults + 1 /\ Bookkeeping

Next == Duty \/ Chance \/ Strike \/ \E j \in Jobs : Catchup(j)

\* Things do not stand still for good while a duty is left to do. That is less than WF_vars(Duty), and quicker
\* to check. Nothing is asked of `Chance`: no accusation need be made, no second engine run, no node be relaunched.
Diligence == []<>(~ENABLED Duty) \/ []<><<TRUE>>_vars

Spec == Init /\ [][Next]_vars /\ Diligence /\ \A j \in Jobs : WF_vars(Catchup(j))
-----------------------------------------------------------------------------
(* Properties, besides those of Records.tla.                                  *)

\* So a history that Trace.tla accepts is one of the same transactions, on the same guards.
KeepsToRecords ==
    [][\E j \in Jobs : \/ Transaction(j, {store[j], view[j]}, {Taken(j), heard[j]})
                       \/ faults' > faults /\ "clock errs" \in Faults[faults'] /\ Hurry(j, view[j], heard[j])]_store

SealsAreComplete ==
    [][\A j \in Jobs : \A c \in Sealed(store'[j]) \ Sealed(store[j]) :
        LET gang == store[j].job.members
        IN \A rank \in 0..(Len(gang) - 1) : \A p \in {gang[rank + 1], Partner(gang, rank)} :
               IsUp(j, p) => <<c, rank>> \in agent[j][p.node].shards]_vars

NoDeadBranch == \A j \in Jobs : Sealed(store[j]) \subseteq lineage[j]

\* The start counts only while nothing has been sealed, or where it stands for the cold tier.
OwnLineage == [][\A j \in Jobs : Commits(j) =>
                  store'[j].job.restore \in (IF lineage[j] = {} THEN {Start} ELSE lineage[j])
                      \/ (Cold /\ store'[j].job.restore = Start)]_vars

\* Once an agent has fenced an epoch, none of that epoch's workers, puts or fetches involves it.
ZombiesAreInert ==
    [][\A j \in Jobs, n \in Nodes :
        LET old == agent[j][n]
            new == agent'[j][n]
            served(shard) == \E m \in Nodes : shard \in agent[j][m].shards /\ agent[j][m].report.stopped < new.epoch
        IN IF new.epoch = old.epoch
           THEN new.step > old.step \/ ~(new.shards \subseteq old.shards) => old.epoch > old.report.stopped
           ELSE \A shard \in new.shards \ old.shards : served(shard)]_vars

GroupsHaveOneEpoch ==
    [][\A j \in Jobs :
        LET stepped == {n \in Nodes : agent'[j][n].epoch = agent[j][n].epoch /\ agent'[j][n].step > agent[j][n].step}
        IN \A m, n \in stepped : agent[j][m].epoch = agent[j][n].epoch]_vars

\* Rule 10.
LiveRunsStand == [][\A j \in Jobs : store'[j].job.run # store[j].job.run => store[j].agents = {}]_store

\* Whether all that has happened so far was planned, or else harmless.
Calm == \A i \in 1..faults : Faults[i] \subseteq {"notice", "node sickens", "node recovers", "node returns", "node straggles",
                                                  "guess", "drain", "undo", "defrag", "interrupt", "stop", "restart"}

MovesLoseNoStep ==
    [][\A j \in Jobs : Calm /\ Commits(j) => \A n \in Nodes :
        agent[j][n].epoch = store[j].job.epoch => agent[j][n].step = store'[j].job.restore[2]]_vars

\* So a relaunch, from what the agents then write to the cold tier, repeats no step.
StopsLoseNoStep ==
    \A j \in Jobs : Calm /\ Cold /\ store[j].job.phase = "Stopped" => \A n \in Nodes :
        agent[j][n].epoch = store[j].job.epoch => agent[j][n].step <= Newest(Sealed(store[j]))[2]

\* At another world size a worker may want any shard, even after the nodes that handed over have gone.
ShardsCanBeHad ==
    \A j \in Jobs : LET job == store[j].job IN
        Calm /\ job.phase = "Run" /\ Resized(job) => \A m \in Members(store[j]), rank \in Saved(job) :
            \E p \in Lenders(job, rank) \cup {m} : IsUp(j, p) /\ <<job.restore, rank>> \in agent[j][p.node].shards

\* A notice stops a job only if too few nodes would be left, as far as the engine knew.
StopsAreForced ==
    [][\A j \in Jobs : store'[j].job.move.stop = "signal" /\ ~Stopping(store[j].job) => \E v \in {store[j], view[j]} \ {Empty} :
        \/ \E r \in v.agents : r.stopping
        \/ LET left == {r \in Live(v) : ~r.leaving /\ (Unfit(v, r.peer) => Seated(v, r.peer))}
           IN Cardinality({r.peer.node : r \in left} \ (Taken(j) \cup heard[j])) < Size[j].min]_vars

Runs(j) ==
    /\ store[j].job.phase = "Run" /\ ~store[j].job.move.asked
    /\ \A m \in Members(store[j]) : /\ IsUp(j, m) /\ Working(j, m.node)
                                    /\ agent[j][m.node].epoch = store[j].job.epoch /\ ~agent[j][m.node].hung

Intact(j) ==
    LET held == UNION {agent[j][n].shards : n \in {m \in Nodes : InRun(j, m)}}
    IN store[j].seals = {} \/ \E seal \in store[j].seals : \A rank \in 0..(seal.ranks - 1) : <<seal.name, rank>> \in held

\* How many nodes of a kind the job can count on. Other jobs may hold as many as they are allowed to.
Room(j, Is(_)) ==
    LET RECURSIVE Rivals(_)
        Rivals(jobs) == IF jobs = {} THEN 0 ELSE LET k == CHOOSE k \in jobs : TRUE IN Size[k].max + Rivals(jobs \ {k})
    IN Cardinality({n \in Nodes : InRun(j, n) /\ Is(Me(j, n))}) - Rivals({k \in Jobs \ {j} : Staffed(k)})
UsableRoom(j) == Room(j, LAMBDA p : Seated(store[j], p) \/ ~Unfit(store[j], p))
SoundRoom(j) == Room(j, LAMBDA p : ~Concerned(store[j], p))

\* No job moves once a member has finished.
Mobile(j) == Runs(j) /\ ~OneSays(store[j], LAMBDA r : r.done = store[j].job.epoch)

Recovered == \A j \in Jobs : UsableRoom(j) >= Size[j].min /\ Intact(j) /\ ~Final(store[j].job)
                                  => Runs(j) \/ (store[j].job.phase = "Held" /\ ~Stopping(store[j].job))
Vacated == \A j \in Jobs : Mobile(j) /\ SoundRoom(j) >= Size[j].min =>
               \A m \in Members(store[j]) : Concerned(store[j], m) => Slow(store[j], m) /\ SoundRoom(j) < Len(store[j].job.members)
Full == \A j \in Jobs : Mobile(j) => Len(store[j].job.members) = Size[j].max \/ Len(store[j].job.members) >= SoundRoom(j)

Recovers == <>[]Recovered
Vacates == <>[]Vacated
Grows == <>[]Full
Settles == <>[](Recovered /\ Vacated /\ Full)    \* all three, in one check

\* A checkpoint that exists is called lost only if a holder stands accused.
NoFalseLoss ==
    [][\A j \in Jobs : store'[j].job.phase = "Lost" /\ store[j].job.phase # "Lost" /\ Intact(j) =>
        \E n \in Nodes : agent[j][n].shards # {} /\ Me(j, n) \in store[j].accused]_vars

\* No fault is answered with one epoch after another. A job that starts below its maximum may also grow.
EpochsAreFew ==
    \A j \in Jobs : store[j].job.epoch <= 1 + 2 * faults + (IF Len(Gang[j]) < Size[j].max THEN Size[j].max - Size[j].min ELSE 0)
=============================================================================
