------------------------------ MODULE Records ------------------------------
(* The store's records, and every transaction on them: phalanx_train/protocol. *)
(* RRP.tla says who makes these transactions and when. Trace.tla holds the     *)
(* history of a real store against them. Rules are those of docs/protocol.md.  *)
(*                                                                             *)
(* There is no clock, so whatever the code does after a wait may happen at     *)
(* once. A guard compares values where the code compares revisions, so it      *)
(* passes whenever the code's does.                                            *)
EXTENDS Integers, Sequences, FiniteSets

\* By job: [job |-> its record, agents |-> reports, accused |-> peers, seals |-> seals, claim |-> nodes].
VARIABLE store

Range(sequence) == {sequence[i] : i \in DOMAIN sequence}

\* A checkpoint is <<epoch, step>>, and a shard is <<checkpoint, rank>>.
Start == <<0, 0>>
Before(c, d) == c[1] < d[1] \/ (c[1] = d[1] /\ c[2] < d[2])
Newest(checkpoints) == IF checkpoints = {} THEN Start
                       ELSE CHOOSE c \in checkpoints : \A d \in checkpoints : ~Before(c, d)

With(value, Use(_)) == UNION {Use(x) : x \in {value}}    \* TLC would evaluate a LET at every use
Max(numbers) == CHOOSE n \in numbers : \A m \in numbers : m <= n

\* A move's step is 0 until it is named. `barred` has pairs of a node and "drained", "unreachable", "quarantined" or "slow".
\* A move is a stop if the job is to end there, by a "signal" or an "order". A restart begins a generation of the code.
NoMove == [asked |-> FALSE, tighten |-> FALSE, step |-> 0, stop |-> "", restart |-> FALSE]
NoJob == [run |-> 0, epoch |-> 0, phase |-> "None", members |-> <<>>, moved |-> FALSE, keepers |-> {},
          silent |-> {}, restore |-> Start, sources |-> {}, barred |-> {}, move |-> NoMove, generation |-> 0, trial |-> FALSE,
          spec |-> [min |-> 0, max |-> 0, replicas |-> 0, grid |-> FALSE, cold |-> FALSE,
                    timed |-> FALSE, picky |-> FALSE, replenished |-> FALSE]]
Empty == [job |-> NoJob, agents |-> {}, accused |-> {}, seals |-> {}, claim |-> {}]

\* "Lost" is Failed for want of a checkpoint, and "Aborted" for an error that no restart can mend.
\* "Held" is Waiting for another try, after code that is on trial has failed.
Forming(job) == job.phase \in {"Waiting", "Held", "Plan"}
Active(job)  == job.phase \in {"Restore", "Run"}
Final(job)   == job.phase \in {"Succeeded", "Failed", "Lost", "Aborted", "Stopped"}
Stopping(job) == job.move.stop # ""
Over(job)    == IF Forming(job) THEN job.epoch ELSE job.epoch - 1

RECURSIVE World(_)
World(gang) == IF gang = <<>> THEN 0 ELSE Head(gang).workers + World(Tail(gang))

Taken(j) == UNION {store[k].claim : k \in DOMAIN store \ {j}}
-----------------------------------------------------------------------------
(* A view v is one job's records as they were at some revision. An engine     *)
(* hears of the nodes that other jobs have `taken` through another watch.     *)

Members(v)    == Range(v.job.members)
Sealed(v)     == {seal.name : seal \in v.seals}
Reports(v)    == {r \in v.agents : r.run = v.job.run}
Of(v, node)   == {r \in Reports(v) : r.peer.node = node}
Said(v, p)    == {r \in Reports(v) : r.peer = p}
Live(v)       == {r \in Reports(v) : r.peer \notin v.accused}
Answered(v)   == {r \in Live(v) : r.stopped >= v.job.epoch}
Peers(rs)     == {r.peer : r \in rs}
Lost(v, p)    == p \in v.accused \/ Said(v, p) = {}
Silent(v, p)  == p \notin v.accused /\ Of(v, p.node) = {}
Holders(v)    == Members(v) \cup v.job.keepers \cup v.job.silent \cup {source[1] : source \in v.job.sources}

IsTaken(p, taken) == p.shared /\ p.node \in taken
Gone(v, taken, p) == Lost(v, p) \/ IsTaken(p, taken)
Free(v, taken)    == {r \in Answered(v) : ~IsTaken(r.peer, taken)}
Seated(v, p)      == \E m \in Members(v) : m.node = p.node

\* A job that runs owns its members, whatever old news there is of claims.
Unowned(v, taken, rs) == {p \in Peers(rs) : ~IsTaken(p, taken) \/ (Active(v.job) /\ Seated(v, p))}

\* Why the job would do without a node. The script may be to blame for the last two, so they are only guesses.
Leaving(v, p)   == \E r \in Of(v, p.node) : r.leaving
Unfit(v, p)     == \/ \E why \in {"drained", "unreachable"} : <<p.node, why>> \in v.job.barred
                   \/ \E r \in Of(v, p.node) : r.leaving \/ r.cordoned \/ r.suspect
Concerned(v, p) == Unfit(v, p) \/ \E bar \in v.job.barred : bar[1] = p.node
Slow(v, p)      == ~Unfit(v, p) /\ <<p.node, "slow">> \in v.job.barred

AllSay(v, Says(_)) == \A m \in Members(v) : \E r \in Said(v, m) : Says(r)
OneSays(v, Says(_)) == \E m \in Members(v) : \E r \in Said(v, m) : Says(r)
AllStopped(v, taken) == \A m \in Members(v) : m \in Peers(Answered(v)) \/ Gone(v, taken, m)
AllHeard(v) == Answered(v) = Live(v)
AllLive(v) == Members(v) \subseteq Peers(Live(v))

\* While any node makes progress, the others may rightly be waiting for it. Only a chosen timeout limits the last ones.
Hung(v) ==
    /\ AllSay(v, LAMBDA r : IF r.done = v.job.epoch THEN v.job.spec.timed ELSE r.stall = v.job.epoch)
    /\ OneSays(v, LAMBDA r : r.done # v.job.epoch)

\* The guards.
SameJob(v, now) == v.job = now.job
Evidence(v, now, p) == IF p \in v.accused THEN p \in now.accused ELSE Of(v, p.node) = Of(now, p.node)
NoNews(v, now) == now.agents \subseteq v.agents /\ v.accused \subseteq now.accused
NoNewClaims(j, taken) == Taken(j) \subseteq taken /\ store[j].claim \cap taken = {}
-----------------------------------------------------------------------------
(* The planner may choose any gang that these allow.                          *)

RECURSIVE Lineups(_, _)
Lineups(peers, n) == IF n = 0 THEN {<<>>}
                     ELSE UNION {{<<p>> \o rest : rest \in Lineups(peers \ {p}, n - 1)} : p \in peers}

Placements(v, taken) ==
    LET sound == Peers({r \in Free(v, taken) : ~r.reserve /\ ~Concerned(v, r.peer)})
    IN UNION {Lineups(sound, n) : n \in v.job.spec.min..v.job.spec.max}

\* Rule 7. A node whose agent was started again takes its own place; a place that no spare fits is closed up.
RECURSIVE Mend(_, _, _)
Mend(v, gang, free) ==
    IF gang = <<>> THEN {<<>>}
    ELSE LET fits == {p \in free : p.workers = Head(gang).workers}
             own == {p \in fits : p.node = Head(gang).node}
             replacements == IF own # {} THEN own ELSE {p \in fits : \A m \in Members(v) : m.node # p.node}
             holes == {m \in Range(gang) : m.workers = Head(gang).workers /\ \A p \in fits : p.node # m.node}
         IN UNION {{<<p>> \o rest : rest \in Mend(v, Tail(gang), free \ {p})} : p \in replacements}
            \cup IF own = {} /\ Cardinality(replacements) < Cardinality(holes) THEN Mend(v, Tail(gang), free) ELSE {}

Mended(v, free) == {gang \in Mend(v, v.job.members, free) : Len(gang) >= v.job.spec.min}

Stayers(v, free) == {p \in free : Seated(v, p) /\ ~Leaving(v, p)}
Spares(v, free)  == {p \in free : ~Seated(v, p) /\ ~Unfit(v, p)}
Sound(v, free)   == {p \in Spares(v, free) : ~Concerned(v, p)}

\* The job does without as many members of concern as it can, but does not shrink for one that is only slow.
\* With a grid of TP and PP, fewer nodes may fit than this spec can tell.
Shed(v, stayers, sound) ==
    LET without(some) == Mended(v, (stayers \ some) \cup sound)
        sizes(some) == {Len(gang) : gang \in without(some)}
        shrinks(some) == (\E p \in some : Slow(v, p)) /\ sizes(some) # sizes({p \in some : ~Slow(v, p)})
        can(some) == without(some) # {} /\ ~shrinks(some)
        unwanted == {p \in stayers : Concerned(v, p)}
        most(some) == ~shrinks(some) /\ \A p \in unwanted \ some : ~can(some \cup {p})
    IN UNION {without(some) : some \in {some \in SUBSET unwanted : v.job.spec.grid \/ most(some)}}

\* New ranks come after the old ones.
Grown(v, gang, sound) ==
    LET rest == sound \ Range(gang)
        room == IF Len(gang) < Len(v.job.members) THEN 0 ELSE Max({n \in 0..Cardinality(rest) : Len(gang) + n <= v.job.spec.max})
    IN {gang \o more : more \in UNION {Lineups(rest, n) : n \in (IF v.job.spec.grid THEN 0..room ELSE {room})}}

\* A spare that is quarantined or slow is the last resort.
Repairs(v, free) ==
    LET resorts(shed) == IF shed = {} \/ v.job.spec.grid THEN Mended(v, Stayers(v, free) \cup Spares(v, free)) ELSE {}
        grown(shed, sound) == UNION {Grown(v, gang, sound) : gang \in shed \cup resorts(shed)}
    IN With(Stayers(v, free), LAMBDA stayers : With(Sound(v, free), LAMBDA sound :
           With(Shed(v, stayers, sound), LAMBDA shed : grown(shed, sound))))

Worth(v, gang) == <<Len(gang), Cardinality({p \in Range(gang) : ~Concerned(v, p)})>>
Worths(v, free) == {Worth(v, gang) : gang \in Repairs(v, free)}

\* With a topology, or a grid, a repair may move a block or the whole gang, and says so. So does a defragmentation.
Shaped(v) == v.job.spec.grid \/ \E p \in Members(v) \cup Peers(Reports(v)) : p.located
Moves(v, free) ==
    LET old == v.job.members
        eligible == Stayers(v, free) \cup Spares(v, free)
        changed(gang) == {i \in DOMAIN old : gang[i].node # old[i].node}    \* an agent may have been started again
        tighter(gang) == Len(gang) = Len(old) /\ changed(gang) # {} /\ \A i \in changed(gang) : ~Seated(v, gang[i])
        broken == \E m \in Members(v) : Concerned(v, m) \/ \A p \in free : p.node # m.node \/ p.workers # m.workers
    IN IF Shaped(v) /\ (broken \/ v.job.move.tighten)
       THEN With(Worths(v, free), LAMBDA worths :
                {gang \in UNION {Lineups(eligible, n) : n \in v.job.spec.min..v.job.spec.max} :
                    (broken \/ tighter(gang)) /\ (v.job.spec.grid \/ Worth(v, gang) \in worths)})
       ELSE {}

Gangs(v, taken) == IF v.job.members = <<>> THEN Placements(v, taken) ELSE Repairs(v, Peers(Free(v, taken)))

\* A spare that would save the job another epoch is waited for.
Ripe(v, taken, gang) ==
    IF v.job.members = <<>> \/ v.job.spec.grid \/ AllHeard(v) THEN TRUE
    ELSE Worth(v, gang) \in Worths(v, Unowned(v, taken, Live(v)))

\* The accused count until their accusations stand.
CanSpare(v, taken, node) ==
    \/ v.job.spec.grid
    \/ \E doubtful \in SUBSET (Reports(v) \ Live(v)) : \E gang \in Repairs(v, Unowned(v, taken, Live(v) \cup doubtful)) :
           \A p \in Range(gang) : p.node # node

\* Spares make up the number of replicas. One that is accused or has expired may keep its post for a moment.
\* No fit keeper makes way for another spare, but a gang that has grown needs fewer of them.
Keepers(v, gang) ==
    LET wanted == IF v.job.spec.replicas > Len(gang) THEN v.job.spec.replicas - Len(gang) ELSE 0
        fit(peers) == {p \in peers \ Range(gang) : ~Unfit(v, p)}
        spares == fit(Peers(Live(v)))
    IN IF wanted = 0 THEN {{}}
       ELSE {keepers \in SUBSET (spares \cup fit(v.job.keepers)) :
                /\ v.job.keepers \cap spares \subseteq keepers \/ keepers \subseteq v.job.keepers
                /\ Cardinality(keepers) <= wanted
                /\ Cardinality(keepers) = wanted \/ spares \subseteq keepers}

Available(v) ==
    LET held == UNION {r.holdings : r \in Answered(v)}
    IN {seal.name : seal \in {s \in v.seals : \A rank \in 0..(s.ranks - 1) : <<s.name, rank>> \in held}}

\* Rules 4 and 5. A seal is passed over only once every live agent has said what it holds.
\* With a cold tier, Start stands for the newest checkpoint there, of which this spec knows nothing.
Unrestorable(v) == v.seals # {} /\ AllHeard(v) /\ Available(v) = {}
MayReturn(v) == \E p \in Holders(v) : Silent(v, p)
GoesCold(v) == v.job.spec.cold /\ Unrestorable(v) /\ ~MayReturn(v)
CanRestore(v) == v.seals = {} \/ Newest(Sealed(v)) \in Available(v) \/ (AllHeard(v) /\ Available(v) # {}) \/ GoesCold(v)

\* Who may still hold the newest seal. An accusation too young to stand counts as silence.
StillSilent(v, taken) ==
    LET holders == IF v.seals = {} THEN {}
                   ELSE IF Newest(Sealed(v))[1] = v.job.epoch THEN Members(v) \cup v.job.keepers ELSE Holders(v)
        doubtful == {p \in holders \cap v.accused : p \notin Members(v) \/ IsTaken(p, taken)}
    IN {{p \in holders : Silent(v, p)} \cup some : some \in SUBSET doubtful}
-----------------------------------------------------------------------------
(* An engine's transactions, decided on a view that may be out of date.       *)

Rewrite(j, job) == store' = [store EXCEPT ![j].job = job]
Enter(j, v, phase) == Rewrite(j, [v.job EXCEPT !.phase = phase])
Conclude(j, v, phase) == store' = [store EXCEPT ![j].job = [v.job EXCEPT !.phase = phase], ![j].claim = {}]

Detect(j, v) ==
    /\ Active(v.job)    \* rule 3: in Restore as in Run
    /\ \/ \E m \in Members(v) : Lost(v, m) /\ Evidence(v, store[j], m)
       \/ OneSays(v, LAMBDA r : r.ends = v.job.epoch)
       \/ Hung(v) /\ AllLive(v) /\ \A m \in Members(v) : Evidence(v, store[j], m)
    /\ Enter(j, v, "Plan")

Run(j, v) == v.job.phase = "Restore" /\ AllSay(v, LAMBDA r : r.ready = v.job.epoch) /\ Enter(j, v, "Run")

AllDone(v) == Active(v.job) /\ AllSay(v, LAMBDA r : r.done = v.job.epoch)

\* Workers that exit 0 in a stop may have been signalled.
Succeed(j, v) == AllDone(v) /\ ~Stopping(v.job) /\ Conclude(j, v, "Succeeded")

Appoint(j, v) ==
    /\ Active(v.job)
    /\ \E keepers \in Keepers(v, v.job.members) \ {v.job.keepers} : Rewrite(j, [v.job EXCEPT !.keepers = keepers])

\* A planned move: off a member of concern, or onto more nodes.
Ask(j, v, taken) ==
    /\ Active(v.job) /\ ~v.job.move.asked
    /\ Len(v.job.members) = v.job.spec.max => \E m \in Members(v) : Concerned(v, m)
    /\ AllLive(v) /\ AllSay(v, LAMBDA r : r.done # v.job.epoch)
    /\ \/ v.job.spec.grid \/ OneSays(v, LAMBDA r : r.leaving)
       \/ Repairs(v, Unowned(v, taken, Live(v))) \ {v.job.members} # {}
    /\ Taken(j) \ taken = {}    \* or an engine with old news would end epoch after epoch for a rival's node
    /\ Rewrite(j, [v.job EXCEPT !.move.asked = TRUE])

\* Handover.tla shows why this is the step.
Halt(j, v) ==
    /\ Active(v.job) /\ v.job.move.asked /\ v.job.move.step = 0
    /\ AllLive(v) /\ AllSay(v, LAMBDA r : r.bid[1] = v.job.epoch)
    /\ LET bids == {r.bid[2] : r \in UNION {Said(v, m) : m \in Members(v)}}
       IN Rewrite(j, [v.job EXCEPT !.move.step = Max(bids \cup {v.job.restore[2] + 1})])

\* Workers that have committed no step may hang before their first, so a restart does not wait for one.
CutShort(j, v) ==
    /\ Active(v.job) /\ v.job.move.restart /\ v.job.move.step = 0 /\ ~Stopping(v.job)
    /\ AllLive(v) /\ AllSay(v, LAMBDA r : r.bid[1] = v.job.epoch /\ r.bid[2] <= v.job.restore[2] + 1)
    /\ Enter(j, v, "Plan")

\* The new code has sealed a step. A script that seals none is on trial for a time.
Accept(j, v) ==
    /\ ~Final(v.job) /\ v.job.trial
    /\ IF v.seals = {} THEN v.job.phase = "Run" ELSE Newest(Sealed(v))[1] = v.job.epoch
    /\ Rewrite(j, [v.job EXCEPT !.trial = FALSE])

Wait(j, v, taken) ==
    /\ v.job.phase = "Plan" /\ AllStopped(v, taken)
    /\ \/ Unrestorable(v) /\ MayReturn(v)
       \/ CanRestore(v) /\ Gangs(v, taken) = {}
    /\ Enter(j, v, "Waiting")

Resume(j, v, taken) ==
    /\ v.job.phase = "Waiting" /\ AllStopped(v, taken) /\ CanRestore(v) /\ Gangs(v, taken) # {}
    /\ Enter(j, v, "Plan")

\* Rule 2: free, claim, raise the epoch and name the checkpoint, at once. `overdue`: the join timeout has passed.
Commit(j, v, taken, overdue) ==
    /\ v.job.phase = "Plan" /\ AllStopped(v, taken) /\ CanRestore(v)
    /\ ~Stopping(v.job)    \* a stop is never taken back
    /\ \E moved \in BOOLEAN : \E gang \in (IF moved THEN Moves(v, Peers(Free(v, taken))) ELSE Gangs(v, taken)) :
       \E keepers \in Keepers(v, gang), silent \in StillSilent(v, taken) :
        LET restore == Newest(Available(v))
            claim == {p.node : p \in {m \in Range(gang) : m.shared}}
            sources == UNION {{<<r.peer, shard[2]>> : shard \in {s \in r.holdings : s[1] = restore}} : r \in Answered(v)}
        IN /\ overdue \/ Ripe(v, taken, gang)
           /\ \A p \in Range(gang) : Evidence(v, store[j], p)
           /\ \A p \in Members(v) \ Range(gang) : Evidence(v, store[j], p)
           /\ store' = [store EXCEPT
                  ![j].job = [v.job EXCEPT !.epoch = @ + 1, !.phase = "Restore", !.members = gang,
                                           !.moved = moved, !.keepers = keepers, !.silent = silent,
                                           !.restore = restore, !.sources = sources, !.move = NoMove,
                                           !.generation = IF v.job.move.restart THEN @ + 1 ELSE @,
                                           !.trial = @ \/ v.job.move.restart],
                  ![j].claim = claim,
                  ![j].seals = {seal \in @ : ~Before(restore, seal.name)}]    \* rule 6

Mourn(j, v, taken) ==
    /\ Forming(v.job) /\ AllStopped(v, taken) /\ Unrestorable(v) /\ ~MayReturn(v) /\ ~v.job.spec.cold
    /\ NoNews(v, store[j])
    /\ Conclude(j, v, "Lost")

Abort(j, v) == ~Final(v.job) /\ OneSays(v, LAMBDA r : r.fatal) /\ Conclude(j, v, "Aborted")

\* A move that is under way becomes the stop, and keeps its step.
AskStop(j, v, by) == ~Final(v.job) /\ ~Stopping(v.job) /\ Rewrite(j, [v.job EXCEPT !.move.asked = TRUE, !.move.stop = by])

\* A signal that stops the job whatever spares it has: Ctrl-C, or SIGTERM to the embedded store's host.
Interrupt(j, v) == OneSays(v, LAMBDA r : r.stopping) /\ AskStop(j, v, "signal")

\* With a cold tier the job waits for a member to end the epoch, as the first does once the stop's step is sealed.
EndStop(j, v) ==
    /\ ~Final(v.job) /\ Stopping(v.job)
    /\ Forming(v.job) \/ ~v.job.spec.cold \/ AllDone(v) \/ OneSays(v, LAMBDA r : r.ends = v.job.epoch)
    /\ Conclude(j, v, "Stopped")

\* A signal to a member that the job cannot do without. Where agents are replenished, it waits while anyone stays.
Strand(j, v, taken) ==
    /\ \E m \in Members(v) : \E r \in Said(v, m) : r.leaving /\ Evidence(v, store[j], m)
    /\ v.job.spec.replenished => \A r \in Live(v) : r.leaving
    /\ v.job.spec.grid \/ Repairs(v, Unowned(v, taken, Live(v))) = {}
    /\ AskStop(j, v, "signal")

Decide(j, v, taken) ==
    /\ SameJob(v, store[j])    \* rule 1
    /\ \/ Detect(j, v) \/ Run(j, v) \/ Succeed(j, v) \/ Abort(j, v) \/ Appoint(j, v)
       \/ Ask(j, v, taken) \/ Halt(j, v) \/ Strand(j, v, taken) \/ Interrupt(j, v) \/ EndStop(j, v)
       \/ CutShort(j, v) \/ Accept(j, v)
       \/ /\ Forming(v.job) /\ NoNewClaims(j, taken)
          /\ Wait(j, v, taken) \/ Resume(j, v, taken) \/ Commit(j, v, taken, FALSE) \/ Mourn(j, v, taken)

\* By this engine's clock, it is too early to start without the most nodes that the job may have;
\* or no gang has the shape that it needs, of which this spec knows nothing.
Linger(j, v, taken) ==
    /\ SameJob(v, store[j]) /\ v.job.phase = "Plan"
    /\ Shaped(v) \/ (v.job.members = <<>> /\ \A gang \in Gangs(v, taken) : Len(gang) < v.job.spec.max)
    /\ Enter(j, v, "Waiting")

\* The code on trial is to blame for the epoch's end, by a root cause of which this spec knows nothing.
Hold(j, v, taken) ==
    /\ SameJob(v, store[j]) /\ v.job.phase = "Plan" /\ AllStopped(v, taken)
    /\ v.job.trial /\ ~v.job.move.restart /\ Newest(Sealed(v))[1] < v.job.epoch
    /\ Enter(j, v, "Held")

Barring(v, node, why) == [v EXCEPT !.job.barred = {bar \in @ : bar[1] # node} \cup {<<node, why>>}]

\* Guesses, from a count of failures and from timings, of which this spec knows nothing.
Judge(j, v, taken) ==
    /\ SameJob(v, store[j]) /\ Forming(v.job) /\ AllStopped(v, taken)
    /\ \E m \in Members(v) :
        /\ \A bar \in v.job.barred : bar[1] # m.node
        /\ \/ Rewrite(j, Barring(v, m.node, "quarantined").job)
           \/ \E wronged \in SUBSET {bar \in v.job.barred : bar[2] = "quarantined"} \ {{}} :
                  Rewrite(j, [v.job EXCEPT !.barred = @ \ wronged])

Demote(j, v, taken) ==
    /\ SameJob(v, store[j]) /\ Active(v.job) /\ v.job.spec.picky /\ ~v.job.move.asked /\ AllLive(v)
    /\ \E m \in Members(v) : LET w == Barring(v, m.node, "slow") IN
           ~Concerned(v, m) /\ (\E r \in Said(v, m) : r.slow) /\ CanSpare(w, taken, m.node) /\ Rewrite(j, w.job)

\* A report's `cuts` are the peers to which its link stays broken. Any ends of such links may be barred, and the others
\* are let back. No step can be sealed across a cut, so a member is barred only together with the end of its epoch.
Isolate(j, v, taken) ==
    /\ SameJob(v, store[j]) /\ ~Final(v.job)
    /\ \E some \in SUBSET {p.node : p \in UNION {r.cuts \cup {r.peer} : r \in {r \in Reports(v) : r.cuts # {}}}} :
        LET w == [v EXCEPT !.job.barred = {bar \in @ : bar[2] # "unreachable"} \cup {<<n, "unreachable">> : n \in some}]
            leavers == {m \in Members(v) : m.node \in some}
        IN /\ \A m \in leavers : CanSpare(w, taken, m.node)
           /\ IF leavers = {} \/ Forming(v.job) THEN w # v /\ Rewrite(j, w.job)
              ELSE /\ AllLive(v)
                   /\ \E m \in Members(v) : \E r \in Said(v, m) : r.cuts \cap Members(v) # {} /\ Evidence(v, store[j], m)
                   /\ Enter(j, w, "Plan")

\* The join timeout has passed, or the restarts are used up.
GiveUp(j) == Forming(store[j].job) /\ Conclude(j, store[j], "Failed")

\* The join timeout has passed, so the job takes the gang that it can have, and waits for no spare.
\* This is no part of `Transaction`: whoever has a clock says when it is allowed.
Hurry(j, v, taken) == SameJob(v, store[j]) /\ NoNewClaims(j, taken) /\ Commit(j, v, taken, TRUE)

\* By another job's engine. The epoch ends too, since the agents may only be cut off.
Evict(j) ==
    /\ store[j].claim # {} /\ store[j].agents = {}
    /\ store' = [store EXCEPT ![j].claim = {}, ![j].job.phase = "Plan"]
-----------------------------------------------------------------------------
(* An operator's transactions.                                                *)

Heeds(j, v) == SameJob(v, store[j]) /\ ~Final(v.job)

Drain(j, v, taken, node) ==
    LET w == Barring(v, node, "drained")
    IN /\ Heeds(j, v) /\ w # v
       /\ (\E m \in Members(v) : m.node = node) => CanSpare(w, taken, node)
       /\ Rewrite(j, w.job)

Pardon(j, v) == Heeds(j, v) /\ \E bar \in v.job.barred : Rewrite(j, [v.job EXCEPT !.barred = {b \in @ : b[1] # bar[1]}])

OrderStop(j, v) == Heeds(j, v) /\ AskStop(j, v, "order")

\* A move that is under way keeps its step. With `now`, no step is waited for.
OrderRestart(j, v, now) ==
    /\ Heeds(j, v) /\ ~Stopping(v.job)
    /\ Rewrite(j, [v.job EXCEPT !.move.asked = TRUE, !.move.restart = TRUE,
                                !.phase = IF @ = "Held" THEN "Waiting" ELSE IF now /\ Active(v.job) THEN "Plan" ELSE @])

Tighten(j, v, taken) ==
    /\ Heeds(j, v) /\ v.job.phase = "Run" /\ ~v.job.move.asked /\ Shaped(v)
    /\ Spares(v, Unowned(v, taken, Live(v))) # {}
    /\ Rewrite(j, [v.job EXCEPT !.move.asked = TRUE, !.move.tighten = TRUE])
-----------------------------------------------------------------------------
(* An agent's own transactions.                                               *)

\* Rule 10.
Found(j, spec, r) ==
    /\ store[j].agents = {}
    /\ LET job == [NoJob EXCEPT !.run = store[j].job.run + 1, !.epoch = store[j].job.epoch,
                                !.phase = "Waiting", !.spec = spec]
       IN r.run = job.run /\ store' = [store EXCEPT ![j] = [Empty EXCEPT !.job = job, !.agents = {r}]]

Others(j, node) == {r \in store[j].agents : r.peer.node # node}

Report(j, r) == store' = [store EXCEPT ![j].agents = Others(j, r.peer.node) \cup {r}]
Expire(j, node) == store' = [store EXCEPT ![j].agents = Others(j, node)]

\* Rule 9. An engine also withdraws an accusation, once no record names the accused.
Accuse(j, p)   == p \notin store[j].accused /\ store' = [store EXCEPT ![j].accused = @ \cup {p}]
Withdraw(j, p) == p \in store[j].accused /\ store' = [store EXCEPT ![j].accused = @ \ {p}]

\* The fence on seals. The seal before this one is kept, and older ones are deleted.
Seal(j, seal) ==
    LET job == store[j].job
        previous == Newest(Sealed(store[j]))
    IN /\ job.phase = "Run" /\ seal.name[1] = job.epoch
       /\ seal.name[2] > previous[2] /\ seal.ranks = World(job.members)
       /\ store' = [store EXCEPT ![j].seals = {s \in @ : s.name = previous} \cup {seal}]

\* What a report may say: RRP.tla shows that its agents keep to this.
Credible(j, r) ==
    LET job == store'[j].job
    IN /\ r.run <= job.run /\ \A epoch \in {r.stopped, r.ready, r.done, r.ends, r.stall, r.bid[1]} : epoch <= job.epoch
       /\ Active(job) /\ r.stopped = job.epoch => r.ends = job.epoch \/ r.fatal
       /\ Active(job) /\ job.epoch \in {r.ready, r.done, r.stall, r.bid[1]} => r.peer \in Range(job.members)
       /\ Active(job) /\ r.bid[1] = job.epoch => job.move.asked
       /\ \A shard \in r.holdings : shard[1][1] <= r.stopped
       /\ \A old \in store[j].agents : old.peer = r.peer =>
              /\ r.stopped >= old.stopped /\ r.ready >= old.ready /\ r.done >= old.done /\ r.ends >= old.ends
              /\ r.stopped = old.stopped => r.holdings = old.holdings
              /\ r.bid = old.bid \/ r.bid[1] > old.bid[1]
              /\ old.leaving => r.leaving
              /\ old.stopping => r.stopping
-----------------------------------------------------------------------------
(* The next-state relation, for engines that may hold any of `views` and      *)
(* believe any of `beliefs` to be taken.                                      *)

Transaction(j, views, beliefs) ==
    \/ \E r \in store'[j].agents \ store[j].agents :
           Credible(j, r) /\ (Report(j, r) \/ Found(j, store'[j].job.spec, r))
    \/ \E r \in store[j].agents : Expire(j, r.peer.node)
    \/ \E p \in store'[j].accused : Accuse(j, p)
    \/ \E p \in store[j].accused : Withdraw(j, p)
    \/ \E seal \in store'[j].seals : Seal(j, seal)
    \/ GiveUp(j) \/ Evict(j)
    \/ \E v \in views, taken \in beliefs :
           \/ Decide(j, v, taken) \/ Linger(j, v, taken) \/ Judge(j, v, taken) \/ Demote(j, v, taken) \/ Isolate(j, v, taken)
           \/ Pardon(j, v) \/ Tighten(j, v, taken) \/ OrderStop(j, v)
           \/ Hold(j, v, taken) \/ \E now \in BOOLEAN : OrderRestart(j, v, now)
           \/ \E bar \in store'[j].job.barred : Drain(j, v, taken, bar[1])
-----------------------------------------------------------------------------
(* What can be seen to hold in the store alone.                               *)

Uses(j) == IF Active(store[j].job) THEN {p.node : p \in {m \in Members(store[j]) : m.shared}} ELSE {}
Owns(j) == store[j].claim \cup Uses(j)
Commits(j) == store'[j].job.epoch # store[j].job.epoch /\ Active(store'[j].job)

OneOwner == \A j, k \in DOMAIN store : j = k \/ Owns(j) \cap Owns(k) = {}

\* A job gives a node up by its own Commit or verdict, or when it has no agent left.
NoTheft == [][\A j \in DOMAIN store : store[j].claim \subseteq store'[j].claim
                  \/ Commits(j) \/ Final(store'[j].job) \/ store[j].agents = {}]_store

EpochsRise == [][\A j \in DOMAIN store :
                  LET old == store[j].job
                      new == store'[j].job
                  IN /\ new.epoch >= old.epoch
                     /\ Active(new) /\ new.epoch = old.epoch => Active(old) /\ new.members = old.members]_store

SealsAreCurrent == [][\A j \in DOMAIN store : \A c \in Sealed(store'[j]) \ Sealed(store[j]) :
                       /\ store[j].job.phase = "Run" /\ c[1] = store[j].job.epoch
                       /\ Before(Newest(Sealed(store[j])), c)]_store

\* Commit names agents that hold a lease, and that have fenced the epoch before.
MembersAreFit == [][\A j \in DOMAIN store : Commits(j) => \A m \in Members(store'[j]) :
                     \E r \in Said(store[j], m) : r.stopped >= store[j].job.epoch]_store

\* No ranks are given to a node that is drained, suspect or leaving, and none are left with one that is leaving.
NewcomersAreSound == [][\A j \in DOMAIN store : Commits(j) => \A m \in Members(store'[j]) :
                         ~Leaving(store[j], m) /\ (Unfit(store[j], m) => Seated(store[j], m))]_store

\* Rule 8: an agent that has come back in time keeps its epoch and its place. So does one that has got going again.
EpochsEndForCause ==
    [][\A j \in DOMAIN store : Active(store[j].job) /\ store'[j].job.phase = "Plan" =>
        LET v == store[j]
        IN \/ \E m \in Members(v) : Lost(v, m) \/ \E r \in Said(v, m) : r.ends = v.job.epoch \/ r.cuts \cap Members(v) # {}
           \/ AllSay(v, LAMBDA r : v.job.epoch \in {r.stall, r.done})
           \/ store'[j].job.move.restart]_store

\* Rule 7. Only a job that was evicted has members that it does not own. A move is the other exception.
SurvivorsKeepRanks ==
    [][\A j \in DOMAIN store : Commits(j) => \A i \in DOMAIN store[j].job.members :
        LET old == store[j].job.members
            new == store'[j].job.members
        IN \/ Lost(store[j], old[i]) \/ (old[i].shared /\ old[i].node \notin store[j].claim)
           \/ Concerned(store[j], old[i]) /\ old[i] \notin Range(new)
           \/ store'[j].job.moved /\ Shaped(store[j])
           \/ IF Len(new) >= Len(old) THEN new[i] = old[i] ELSE old[i] \in Range(new)]_store

\* A job that is told to stop begins no other epoch, and does not claim success.
StopsStand ==
    [][\A j \in DOMAIN store : Stopping(store[j].job) /\ store'[j].job.run = store[j].job.run =>
        Stopping(store'[j].job) /\ ~Commits(j) /\ store'[j].job.phase # "Succeeded"]_store

\* The epoch after a restart is of a new generation, on trial, and nothing else changes the generation.
RestartsTakeEffect ==
    [][\A j \in DOMAIN store : store'[j].job.run = store[j].job.run =>
        LET old == store[j].job
            new == store'[j].job
        IN IF Commits(j) /\ old.move.restart THEN new.generation > old.generation /\ new.trial
           ELSE new.generation = old.generation /\ (old.move.restart => new.move.restart)]_store

\* Code that has failed its trial is not run again without an order, unless the job has lost every agent.
HoldsStand ==
    [][\A j \in DOMAIN store : store[j].job.phase = "Held" /\ store[j].agents # {} =>
        store'[j].job.phase = "Held" \/ Final(store'[j].job) \/ store'[j].job.move.restart]_store

\* Rule 5: no rollback passes a seal that the new members hold whole.
NewestIsRestored ==
    [][\A j \in DOMAIN store : Commits(j) => \A seal \in store[j].seals :
        LET held == UNION {r.holdings : r \in {r \in Reports(store[j]) : r.peer \in Members(store'[j])}}
        IN Before(store'[j].job.restore, seal.name) => \E rank \in 0..(seal.ranks - 1) : <<seal.name, rank>> \notin held]_store
=============================================================================
