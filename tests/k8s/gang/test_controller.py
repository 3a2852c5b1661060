"""The controller as a process, under the RBAC that we ship, with the real scheduler and a real etcd."""

import signal

import pytest
import yaml

from phalanx_launcher.commands import phalanx
from phalanx_launcher.config.gang_api import GROUP, LEVELS_ANNOTATION, VERSION, gang_claim
from phalanx_launcher.config.pod_identity import ATTEMPT_LABEL, UID_LABEL
from phalanx_launcher.k8s.gang.api_server import PAGE
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Checkpoint, Claim, Job, Phase, Seal, Spec, encode
from phalanx_train.store.types import Put, Span, Txn
from tests.conftest import checked_job
from tests.harness.kube import RefusedError
from tests.harness.machine import ROOT, TIMEOUT, eventually
from tests.k8s.gang.ground import BLOCK, GPU, RACK, SITE


def never_two_at_once(history, last):
    eventually(lambda: history and history[-1] == last, "the watch to catch up")
    assert all(len(state) <= 1 for state in history)


def test_a_gang_waits_for_its_last_spare_and_then_takes_the_rack_that_holds_it(site):
    site.add_nodes("a1 a2 b1 b2 b3 c1 c2 c3 c4")
    site.add_claim("job", 2, spares=1, policy=site.add_policy())
    labels = {"labels": {UID_LABEL: "uid", ATTEMPT_LABEL: "2"}}
    for index in range(2):
        site.add_pod(f"job-{index}", "job", metadata=labels)
    controller = site.controller()
    site.reaches("job", "Gathering", "2 of 3 pods")
    assert (site.pins("job"), site.owned()) == ([], {})

    site.add_pod("job-2", "job", metadata=labels)
    assert site.bound("job", 3) == site.owned()["job"] == ["b1", "b2", "b3"]
    assert {pod["metadata"]["annotations"][LEVELS_ANNOTATION] for pod in site.pods("job")} == {f"{BLOCK},{RACK}"}
    site.reaches("job", "Placed")

    for job_id, epoch, step in ("uid-2", 3, 40), ("named", 7, 90):
        keys, sealed = Keys(job_id), [Checkpoint(epoch, step - 10), Checkpoint(epoch, step)]
        job = Job(run=1, key="k", spec=Spec("0", 2, 2, launch="uid-2"), epoch=epoch, phase=Phase.RUN)
        seals = [Put(keys.seal(each), encode(Seal(checkpoint=each, ranks=2, manifest=""))) for each in sealed]
        txn = Txn((), (Put(keys.job, encode(job)), *seals))
        site.on_store(lambda store, txn=txn: store.transact(txn))
    eventually(lambda: site.status("job").get("job"), "the job's progress")
    head, row = site.kube.kubectl("get", "gangs", f"--namespace={site.name}").splitlines()
    assert head.split()[:7] == ["NAME", "PHASE", "PODS", "SPAN", "JOB", "EPOCH", "SEALED"]
    assert row.split()[:7] == ["job", "Placed", "3/3", "near/b", "Run", "3", "40"]
    site.ask("PATCH", f"/apis/{GROUP}/{VERSION}/namespaces/{site.name}/gangclaims/job", {"spec": {"jobId": "named"}})
    eventually(lambda: site.status("job")["job"]["sealedStep"] == 90, "the progress of the job that the claim names")

    controller.process.send_signal(signal.SIGTERM)
    assert controller.process.wait(TIMEOUT) == 0


def test_two_gangs_never_hold_half_each_though_the_controller_is_killed_in_an_admission(site):
    site.add_nodes("a1 a2 a3 b1 b2 b3")
    history, relay = site.history(), site.relay()
    site.add_claim("early", 4)  # it is ahead in the queue, and will be whole before the next controller looks
    site.add_gang("first", 4)
    relay.hold_pins_after(2)
    controller = site.controller(relay)
    eventually(lambda: len(relay.held) == len(site.pins("first")) == 2, "half an admission")
    owned = site.owned()["first"]
    controller.kill()
    relay.release(drop=True)
    for index in range(4):
        site.add_pod(f"early-{index}", "early")

    site.controller()
    assert site.bound("first", 4) == owned
    site.reaches("early", "Queued", "4 nodes are needed, and 2 are free (4 owned by others")
    site.end("first")
    never_two_at_once(history, {"early": site.bound("early", 4)})
    site.reaches("first", "Ended")
    assert list(site.owned()) == ["early"]


def test_two_replicas_admit_one_gang_at_a_time(site):
    site.add_nodes("a1 a2 a3 b1 b2 b3")
    history, relays, waiting = site.history(), [site.relay(), site.relay()], {"one", "two", "three"}
    for controller in [site.controller(relay) for relay in relays]:
        controller.says("following")
    for name in sorted(waiting):
        site.add_claim(name, 4)
    for index in range(4):
        for name in sorted(waiting):
            site.add_pod(f"{name}-{index}", name)
    while waiting:
        (name,) = eventually(lambda: waiting & site.owned().keys(), "the next admission")
        site.bound(name, 4)
        site.reaches(name, "Placed")
        site.end(name)
        waiting.remove(name)
    never_two_at_once(history, {})
    assert sum(controller.log.count("Admit:") for controller in site.controllers) == 3


def test_a_replica_whose_watches_lag_frees_nothing(site):
    site.add_nodes("a1 a2 a3")
    site.add_claim("late", 2)
    relay = site.relay()
    relay.hold(lambda call: call.is_watch)
    stale = site.controller(relay).says("following")
    site.add_gang("job", 2)
    site.controller()
    nodes = site.bound("job", 2)

    def looks():
        return sum("metadata.name%3Djob" in call.path for call in relay.calls)

    eventually(lambda: looks() >= 2, "the stale replica to doubt a record whose claim it has not heard of")
    assert "Free:" not in stale.log
    assert site.owned() == {"job": nodes}


def test_a_replacement_is_placed_by_replan_ahead_of_the_queue(site):
    site.add_nodes("a1 b1 b2 b3 c1")
    policy = site.add_policy()
    site.add_gang("job", 2, policy=policy)
    site.controller()
    assert site.bound("job", 2) == ["b1", "b2"]
    site.add_gang("next", 4, policy=policy)
    site.reaches("next", "Queued")

    site.delete_pod("job-0")
    site.reaches("job", "Degraded", "1 of 2 pods")
    assert site.owned() == {"job": ["b1", "b2"]}
    site.add_pod("job-0-again", "job")
    assert site.bound("job", 2) == ["b1", "b2"]

    site.ask("DELETE", f"/api/v1/nodes/{site.node('b2')}")
    site.delete_pod("job-1")
    site.reaches("job", "Degraded")
    site.add_pod("job-1-again", "job")
    assert site.bound("job", 2) == site.owned()["job"] == ["b1", "b3"]  # the queue would have chosen a1
    assert site.pins("next") == []


def test_a_gang_gets_only_nodes_that_the_scheduler_will_give_it(site):
    taints = {effect: [{"key": "for", "value": "others", "effect": effect}] for effect in ("NoSchedule", "NoExecute")}
    site.add_nodes("a1 a2 a3 b1 b2")
    site.add_node("a4", spec={"unschedulable": True})
    site.add_node("a5", ready="Unknown")
    site.add_node("a6", spec={"taints": taints["NoExecute"]})
    site.add_node("a7", labels={"model": "old"})
    site.add_node("a8", labels={SITE: site.name, "pool": "other"})
    site.add_node("b3", spec={"taints": taints["NoSchedule"]})
    sidecar = {"name": "side", "image": "x", "restartPolicy": "Always", "resources": {"requests": {"memory": "300Gi"}}}
    site.add_pod("gpu", asks={GPU: "1"}, nodeName=site.node("a1"))
    site.add_pod("cpu", asks={"cpu": "60001m"}, nodeName=site.node("a2"))
    site.add_pod("memory", asks={"memory": "200Gi"}, nodeName=site.node("a3"), initContainers=[sidecar])
    site.add_pod("small", asks={"cpu": "60"}, nodeName=site.node("b1"))
    wanted = [{"key": "model", "operator": "NotIn", "values": ["old"]}, {"key": "pool", "operator": "DoesNotExist"}]
    terms = [
        {},
        {"matchExpressions": [{"key": "size", "operator": "Gt", "values": ["3"]}]},
        {"matchExpressions": wanted},
    ]
    pod = {
        "asks": {GPU: "8", "cpu": "4", "memory": "64Gi"},
        "tolerations": [{"key": "for", "value": "others", "effect": "NoSchedule"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
    }
    site.add_gang("job", 4, pod)
    site.controller()
    message = site.reaches("job", "Queued", "4 nodes are needed, and 3 are free")["conditions"][0]["message"]
    assert "1 short of cpu" in message
    site.delete_pod("gpu")
    assert site.bound("job", 4) == ["a1", "b1", "b2", "b3"]


def test_a_pod_that_cannot_be_bound_is_replaced_elsewhere_or_its_gang_gives_every_node_back(lws_crd, site):
    site.add_nodes("a1 a2 a3")
    port = {"container": {"ports": [{"containerPort": 80, "hostPort": 80}]}}  # which the controller does not consider
    site.add_pod("squatter", asks={}, nodeName=site.node("a1"), **port)
    site.add_gang("job", 2, port, min_nodes=1, spec={"bindTimeoutSeconds": 1})
    relay = site.relay()
    site.controller(relay)
    site.reaches("job", "Degraded", "1 of 2 pods")
    site.add_pod("job-again", "job", **port)
    assert site.bound("job", 2) == site.owned()["job"] == ["a2", "a3"]
    assert any(reason == "Evicting" and "free ports" in message for _, reason, message in site.events("job"))

    site.end("job")
    site.add_gang("hopeless", 3, port, spec={"bindTimeoutSeconds": 1})
    site.add_gang("next", 3)
    site.reaches("hopeless", "Ended")
    for pod in site.pods("hopeless"):  # as the kubelet would
        assert pod["metadata"]["deletionTimestamp"]
        site.delete_pod(pod["metadata"]["name"])
    assert site.bound("next", 3) == ["a1", "a2", "a3"]

    # The controller has now used every verb that it is granted, and needed no other.
    (role,) = (each for each in yaml.safe_load_all((ROOT / "k8s/controller/rbac.yaml").read_text()) if "rules" in each)
    granted = {(kind, verb) for rule in role["rules"] for kind in rule["resources"] for verb in rule["verbs"]}
    assert set(map(permission, relay.calls)) == granted
    assert all(status != 403 for _, status in relay.answers)


@pytest.mark.campaign
def test_a_gang_whose_pins_an_admission_policy_refuses_says_so_and_gives_its_nodes_back(site):
    def manifest(kind, **spec):
        return {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": site.name},
            "spec": spec,
        }

    def is_refused():
        return not site.kube.kubectl("label", "pod", "job-0", "a=b", "--dry-run=server", "-n", site.name, check=False)

    rules = [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]}]
    ours = {"resourceRules": rules, "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": site.name}}}
    refusal = {"expression": "object.metadata.name != 'job-0'", "message": "hands off"}
    site.add_nodes("a1 a2")
    site.add_gang("job", 2, spec={"bindTimeoutSeconds": 1})
    site.kube.apply(
        manifest("ValidatingAdmissionPolicy", matchConstraints=ours, validations=[refusal]),
        manifest("ValidatingAdmissionPolicyBinding", policyName=site.name, validationActions=["Deny"]),
    )
    eventually(is_refused, "the policy to take effect")
    site.controller()
    site.reaches("job", "Ended")
    assert any(reason == "PinRefused" and "hands off" in message for _, reason, message in site.events("job"))
    assert site.owned() == {}


def test_the_controllers_account_can_change_only_a_pod_that_waits_for_it(site):
    def is_refused(name):
        path = f"/api/v1/namespaces/{site.name}/pods/{name}?dryRun=All"
        try:
            site.kube.call("PATCH", path, {"metadata": {"labels": {"a": "b"}}}, token=site.token)
        except RefusedError as error:
            return "waits behind its gate" in str(error)
        return False

    site.add_pod("plain")
    site.add_pod("ungated", "job", schedulingGates=[])
    site.add_pod("gated", "job")
    eventually(lambda: is_refused("plain"), "the policy to take effect")
    assert is_refused("ungated") and not is_refused("gated")


def permission(call):
    parts = call.path.partition("?")[0].split("/")[3 if call.path.startswith("/api/") else 4 :]
    kind = "/".join((parts[2:] if parts[0] == "namespaces" else parts)[::2])
    return kind, "watch" if call.is_watch else {"GET": "list", "POST": "create", "PATCH": "patch"}[call.method]


def test_nodes_are_freed_for_what_happened_while_no_controller_ran(site):
    site.add_nodes("a1 a2 a3")
    for name in ("deleted", "ended", "running"):
        site.add_gang(name, 1)
    controller = site.controller()
    nodes = {name: site.bound(name, 1) for name in ("deleted", "ended", "running")}
    controller.kill()
    site.delete_claim("deleted")
    site.end("ended")
    site.controller()
    eventually(lambda: site.owned() == {"running": nodes["running"]}, "two claims to be freed")
    assert len(site.on_store(lambda store: store.read(Span.prefix("/phalanx/"))).entries) == 2

    site.wipe_store()
    eventually(lambda: site.owned() == {"running": nodes["running"]}, "the running gang to be recorded again")


def test_a_claim_that_cannot_be_met_says_why_and_blocks_no_other(site):
    site.add_nodes("a1 a2 b1")
    site.add_gang("a-large", 4)
    site.add_gang("b-greedy", 1, {"asks": {GPU: "9"}})
    site.add_gang("c-split", 1, workers=8, tp=3)
    site.add_gang("d-lost", 1, policy="missing")
    site.add_gang("e-aligned", 3, policy=site.add_policy(alignment=RACK))
    site.add_gang("f-wide", 2, workers=8, tp=16)
    site.add_gang("g-huge", 1, {"asks": {"memory": "1e40"}})
    site.add_gang("h-ungated", 1, {"asks": {}, "schedulingGates": []})
    site.add_gang("sound", 3)
    site.controller()
    site.bound("sound", 3)
    for name, phase, words in (
        ("a-large", "Impossible", "4 nodes are needed, and 3 are free"),
        ("b-greedy", "Impossible", f"3 short of {GPU}"),
        ("c-split", "Invalid", "cannot be split by tp 3"),
        ("d-lost", "Invalid", "there is no TopologyPolicy missing"),
        ("e-aligned", "Impossible", f"no one {RACK} has room"),
        ("f-wide", "Impossible", "each within one NVLink domain"),
        ("g-huge", "Impossible", "3 short of memory"),
    ):
        (condition,) = site.reaches(name, phase, words)["conditions"]
        assert (condition["type"], condition["status"], condition["reason"]) == ("Admitted", "False", phase)
        assert site.events(name) == [("Warning", phase, condition["message"])]
    site.reaches("h-ungated", "Gathering", "1 more lack the scheduling gate")


def test_the_api_server_refuses_what_a_schema_can_tell_is_wrong(site):
    for sizes, words in ({"max_nodes": 1}, "min must not be above max"), ({"tp": 0}, "spec.tp"):
        with pytest.raises(AssertionError, match=words):
            site.add_claim("job", 2, **sizes)
    for spec, words in (
        ({"leaderWorkerSet": "serve"}, "either nodes or leaderWorkerSet"),
        ({"nodes": None}, "either nodes or leaderWorkerSet"),
        ({"nodes": None, "leaderWorkerSet": "serve", "spares": 1}, "no spare pods"),
    ):
        with pytest.raises(AssertionError, match=words):
            site.add_claim("job", 2, spec)
    with pytest.raises(AssertionError, match="63"):
        site.kube.apply(gang_claim("x" * 64, site.name, min_nodes=1, max_nodes=1))
    for spec, words in (
        ({"alignment": "row"}, "alignment must be one of levels"),
        ({"spares": [{"level": "row", "nodes": 1}]}, "must be one of levels"),
        ({"levels": [RACK, RACK]}, "given twice"),
        ({"levels": ["a,b"]}, "should match"),
    ):
        with pytest.raises(AssertionError, match=words):
            site.add_policy(**spec)


@pytest.mark.campaign
def test_a_job_outside_kubernetes_and_a_gang_respect_each_others_nodes(site):
    site.add_nodes("a1 a2")
    site.add_gang("gang", 1)
    controller = site.controller()
    assert site.bound("gang", 1) == ["a1"]
    controller.says("Start:").kill()
    assert phalanx(["defrag", f"--rdzv-endpoint={site.endpoint}"]) == 0
    # An engine frees deserted claims in the order of their keys, so the gang's has its turn before this one.
    dead = Put(Keys("zombie").claim, encode(Claim(nodes=(site.node("a1"),))))
    site.on_store(lambda store: store.transact(Txn((), (dead,))))
    with checked_job(site.folder / "job", site.endpoint) as job:
        job.configure("plain.py", no_warm_start=True, lease_ttl=2)
        hold = job.points.hold("formed")
        agent = job.start("a", f"--node-id={site.node('a1')}")
        agent.says("other jobs own")
        job.until(lambda view: "zombie" not in view.claims, "the dead job's claim to be freed")
        assert site.owned() == {"gang": ["a1"]}

        site.end("gang")
        site.controller()
        hold.reached()
        site.add_gang("next", 2)
        site.reaches("next", "Queued", "1 owned by others")
        hold.release()
        assert agent.exit_code() == 0
        site.bound("next", 2)


def test_a_paged_list_an_expired_watch_and_a_line_that_breaks_are_survived(site):
    site.add_nodes("a1 a2")
    for index in range(PAGE):
        site.add_pod(f"filler-{index}", asks={}, nodeName=site.node("a1"))
    site.add_pod("tenant", nodeName=site.node("a2"))  # on the second page
    site.add_gang("job", 2)
    relay = site.relay()
    site.controller(relay)
    site.reaches("job", "Queued", f"1 short of {GPU}")
    assert any("/pods?" in call.path and "continue=" in call.path for call in relay.calls)

    relay.hold(lambda call: call.is_watch)
    relay.end_watches()
    watched = {(kind, "watch") for kind in ("nodes", "pods", "gangclaims", "topologypolicies")}
    eventually(lambda: watched <= set(map(permission, relay.held)), "the watches to be asked for again")
    site.delete_pod("tenant")
    site.delete_pod("filler-0")
    site.add_nodes("z1")
    site.change_node("z1", unschedulable=True)
    etcd = site.kube._etcd
    etcd.call("kv/compaction", revision=etcd.call("maintenance/status")["header"]["revision"], physical=True)
    relay.release()
    assert site.bound("job", 2) == ["a1", "a2"]
    assert relay.expiries

    site.add_gang("odd", 1, {"metadata": {"annotations": {"note": "one\x85two"}}})
    site.change_node("z1", unschedulable=False)
    assert site.bound("odd", 1) == ["z1"]


def test_a_restart_of_the_api_server_in_an_admission_is_survived(site):
    site.add_nodes("a1 a2 a3")
    site.add_gang("job", 2)
    relay = site.relay()
    relay.hold_pins_after(1)
    controller = site.controller(relay)
    eventually(lambda: relay.held and site.pins("job"), "half an admission")
    site.kube.kill("kube-apiserver")
    try:
        relay.release()
        controller.says("cannot follow")
    finally:
        site.kube.start_api_server()
    site.add_gang("next", 1)
    assert sorted(site.bound("job", 2) + site.bound("next", 1)) == ["a1", "a2", "a3"]
