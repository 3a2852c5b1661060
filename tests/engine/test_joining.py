"""Who may join a job: by the secret, and by the command. Production agents without workers, in one process."""

import asyncio
import contextlib
import os
import secrets
from unittest import mock

import pytest
from msgspec.structs import replace

from phalanx_train.engine.client import JobClient
from phalanx_train.errors import ExitCode, UnfitError
from phalanx_train.net.address import Address
from phalanx_train.net.peers import dial
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.commands import mismatch, with_commands
from phalanx_train.protocol.keys import JOBS, Keys
from phalanx_train.protocol.records import AgentRecord, Fault, Job, Peer, Phase, Spec, encode
from phalanx_train.store import secret
from phalanx_train.store.access import Guest, SecretError
from phalanx_train.store.client import GatewayStore
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.types import Delete, LeaseLostError, Put, StoreUnavailableError, Txn
from phalanx_train.util.command import describe
from tests.engine.crowd import LongTimeoutSettings
from tests.harness.machine import TIMEOUT, free_port


class Agents(contextlib.AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.endpoint, self.id = folder, f"127.0.0.1:{free_port()}", secrets.token_hex(4)
        self.keys, self.spec = Keys(self.id), Spec("0", 2, 2, lease_ttl=TIMEOUT)
        self.clients = {}

    async def join(self, node, home="shared", variable="", job_id=None, **settings):
        endpoint, job_id = Endpoint.parse(self.endpoint), job_id or self.id
        (self.folder / home).mkdir(exist_ok=True)
        with mock.patch.dict(os.environ, HOME=str(self.folder / home), PHALANX_SECRET=variable):
            client = self.clients[node] = JobClient(
                LongTimeoutSettings(endpoint, job_id, self.spec, node=node, **settings)
            )
            self.push_async_callback(client.leave, 0)
            agent = await soon(client.join())
        agent.start()
        return agent

    def guest(self, job_id=None):
        """A bare client that has no secret."""
        guest = Guest.new(job_id or self.id)
        store = GatewayStore(Endpoint.parse(self.endpoint).members, TIMEOUT, "", guest=guest)
        self.push_async_callback(store.close)
        return store, AgentRecord(run=1, peer=Peer("g", guest.incarnation, "127.0.0.1", 1, 1), position=9, guest=True)

    def secret(self):
        return (self.folder / "shared/.phalanx/secret").read_text()


@pytest.fixture
async def agents(tmp_path):
    async with Agents(tmp_path) as made:
        yield made


def soon(work):
    return asyncio.wait_for(work, TIMEOUT)


async def lose(agent):
    await agent.runtime.tasks.close()
    await agent.store.revoke(agent.lease.id)


async def formed(*members):
    for member in members:
        assert member.view.me in (await soon(member.next_epoch())).members


async def opens(key, agent):
    with contextlib.suppress(ConnectionError):
        (await dial(Address(agent.view.me.host, agent.view.me.port), agent.view.me.incarnation, key)).close()
        return True
    return False


async def test_without_the_secret_an_agent_joins_the_first_gang_and_at_no_other_time(agents):
    a, b = await agents.join("a"), await agents.join("b", home="b")
    await formed(a, b)
    assert await opens(a.view.key, b) and await opens(b.view.key, a) and not await opens(a.view.job.key, a)
    with pytest.raises(SecretError, match=r"needs its secret: copy ~/\.phalanx/secret .* or set PHALANX_SECRET"):
        await agents.join("c", home="c")
    await b.runtime.tasks.close()
    await b.store.revoke(b.lease.id)
    await soon(a.runtime.until(lambda: a.view.job.phase.forming))
    with pytest.raises(SecretError):  # not even where the job is short of a node
        await agents.join("b", home="b")
    for spare in (await agents.join("d"), await agents.join("e", home="e", variable=agents.secret())):
        assert await opens(spare.view.key, a)


async def test_an_agent_without_the_secret_that_came_early_and_got_no_ranks_is_refused(agents):
    a, early = await agents.join("a"), await agents.join("early", home="early", position=9)
    await formed(a, await agents.join("b"))
    with pytest.raises(SecretError, match="needs its secret"):
        await soon(early.next_epoch())
    assert early.view.key == "" and not early.view.job.members
    assert len((await a.store.read(agents.keys.agents)).entries) == 2


async def test_the_first_gang_forms_though_its_founder_has_left_and_the_others_lack_the_secret(agents):
    await agents.join("host", job_id="other")
    agents.spec = replace(agents.spec, min_nodes=4, max_nodes=4, lease_ttl=5)
    founder = await agents.join("z")
    guests = [await agents.join(name, home=name) for name in "ab"]
    await founder.runtime.tasks.close()
    await founder.store.revoke(founder.lease.id)
    await formed(await agents.join("y"), await agents.join("c", home="c"), *guests)


async def test_a_job_of_one_node_takes_nobody_without_the_secret(agents):
    agents.spec = replace(agents.spec, min_nodes=1, max_nodes=1)
    await agents.join("a", position=9)
    with pytest.raises(SecretError):
        await agents.join("b", home="b")


async def test_an_agent_without_the_secret_hears_that_the_first_gang_never_came(agents):
    agents.spec = replace(agents.spec, min_nodes=3, max_nodes=3, join_timeout=TIMEOUT)
    a, b = await agents.join("a"), await agents.join("b", home="b")
    failed = replace(a.view.job, phase=Phase.FAILED, exit_code=ExitCode.INFRASTRUCTURE)
    await a.store.transact(Txn((), actions.publish(agents.keys, None, failed)))
    assert (await soon(b.next_epoch())).exit_code is ExitCode.INFRASTRUCTURE
    with pytest.raises(StoreUnavailableError, match="has not been started"):  # so it waits for the next launch
        await agents.guest()[0].grant(5)


async def test_while_the_first_gang_forms_a_guest_can_do_nothing_but_apply(agents):
    a, other = await agents.join("a"), await agents.join("o", job_id="other")
    (store, record), keys = agents.guest(), agents.keys
    lease = await store.grant(TIMEOUT)
    assert await store.transact(actions.report(keys, record, 0, lease))
    watch = store.watch(keys.everything, (await store.read(keys.everything)).revision)
    await anext(watch)
    for write in (
        Put(keys.job, encode(a.view.job), lease),
        Put(keys.agent("a"), encode(a.view.record), lease),
        Put(keys.agent("g"), encode(record)),
        Put(other.view.keys.agent("g"), encode(record), lease),
        Delete(keys.agents),
    ):
        with pytest.raises(StoreUnavailableError, match="only its own record"):
            await store.transact(Txn((), (write,)))
    for span in (JOBS, other.view.keys.everything):
        with pytest.raises(StoreUnavailableError, match="only the records of job"):
            await store.read(span)
        with pytest.raises(StoreUnavailableError, match="only the records of job"):
            await anext(store.watch(span, 0))
    with pytest.raises(LeaseLostError):
        await store.transact(Txn((), (Put(keys.agent("g"), encode(record), a.lease.id),)))
    await store.revoke(a.lease.id)
    await a.store.renew(a.lease.id)
    for call in (store.vault_key(), store.compact(1)):
        with pytest.raises(SecretError):
            await call
    with pytest.raises(StoreUnavailableError, match="has not been started"):
        await agents.guest("its own")[0].grant(5)

    await formed(a, await agents.join("b"))
    with pytest.raises(StoreUnavailableError, match="ended the watch"):
        async with asyncio.timeout(TIMEOUT):
            async for changes in watch:
                assert b'"phase":"Restore"' not in b"".join(change.value or b"" for change in changes)
    for call in (store.vault_key(), store.read(keys.everything), store.grant(5)):
        with pytest.raises(SecretError):
            await call


@pytest.mark.parametrize("store", ["embedded", "etcd"])
async def test_with_the_variable_all_need_it_and_the_store_opens_no_vault(agents, etcd, store):
    agents.endpoint = etcd.endpoint if store == "etcd" else agents.endpoint
    a = await agents.join("a", variable="sesame")
    for offered in ("", "a guess"):
        with pytest.raises(UnfitError, match=r"PHALANX_SECRET is missing, or is not .* set .* to the value"):
            await agents.join("x", variable=offered)
    b = await agents.join("b", home="b", variable="sesame")
    await formed(a, b)
    stored = b"".join(entry.value for entry in (await a.store.read(agents.keys.everything)).entries)
    assert a.view.key.encode() not in stored and b"sesame" not in stored
    assert await opens(b.view.key, a) and not await opens(a.view.job.key, a)


@pytest.mark.parametrize("store", ["embedded", "etcd"])
async def test_an_agent_with_the_variable_joins_no_job_that_lacks_it(agents, etcd, store):
    agents.endpoint = etcd.endpoint if store == "etcd" else agents.endpoint
    await agents.join("a")
    with pytest.raises(UnfitError, match="PHALANX_SECRET"):
        await agents.join("b", home="b", variable="sesame")


async def test_on_etcd_without_the_variable_homes_do_not_matter(agents, etcd):
    agents.endpoint = etcd.endpoint
    a, b = await agents.join("a"), await agents.join("b", home="b")
    await formed(a, b)
    assert await opens((await agents.join("c", home="c")).view.key, a)
    assert (
        not list(agents.folder.rglob("secret")) and a.view.key == secret.vault_key("", a.view.job.key) == a.view.job.key
    )


async def test_the_first_gang_may_differ_in_its_commands_and_a_spare_may_not(agents):
    a = await agents.join("a", script=("train.py", "0"))
    early = await agents.join("early", script=("sweep.py",), position=9)
    await formed(a, b := await agents.join("b", script=("train.py", "1")))
    with pytest.raises(UnfitError, match=r"runs `train\.py 0` \(or .*given `sweep\.py`"):
        await soon(early.next_epoch())
    for position in (None, 0, 1, 2):  # a and b, whose places are 0 and 1, are alive
        with pytest.raises(UnfitError, match=r"runs `train\.py 0` \(or .*given `train\.py 2`"):
            await agents.join("late", script=("train.py", "2"), position=position)
    await agents.join("same", script=("train.py", "1"))
    await lose(b)
    await agents.join("for-b", script=("train.py", "2"), position=1)


async def test_node_rank_0_excuses_a_command_only_where_the_agent_would_not_have_served_the_store(agents):
    await agents.join("host", script=("train.py", "0"), position=9)
    a = await agents.join("a", script=("train.py", "0"), position=0, is_host=False)
    await formed(a, await agents.join("b", script=("train.py", "1"), position=1))
    await lose(a)
    assert agents.clients["host"].link.server
    with pytest.raises(UnfitError, match=r"given `train\.py 3`"):
        await agents.join("rival", script=("train.py", "3"), position=0)
    await agents.join("for-a", script=("train.py", "3"), position=0, is_host=False)


async def test_of_two_commands_for_one_place_in_the_first_gang_the_other_is_no_spare(agents):
    async def take_part(name):
        agent = await agents.join(name, script=("train.py", name), position=1)
        return await soon(agent.next_epoch())

    await agents.join("a", script=("train.py", "a"), position=0)
    with mock.patch.dict(os.environ, HOME=str(agents.folder / "shared"), PHALANX_SECRET=""):
        outcomes = await asyncio.gather(take_part("b"), take_part("c"), return_exceptions=True)
    assert {type(each) for each in outcomes} == {Job, UnfitError}


async def test_an_agent_that_learns_of_the_verdict_and_that_it_is_unfit_at_once_leaves_with_its_error(agents):
    a, b = await agents.join("a"), await agents.join("b")
    await soon(asyncio.gather(a.next_epoch(), b.next_epoch()))
    spare = await agents.join("c")
    a.reporter.propose(Fault.ABORT, "the test is over")
    assert await spare.view.notifier.until(lambda: spare.view.job.phase.final, TIMEOUT)
    spare.runtime.fail(UnfitError("it runs another command"))
    with pytest.raises(UnfitError):
        await soon(spare.next_epoch())


async def ended(agents, **settings):
    """End the job and lose its agents, but keep the store open, as the lease of an agent that is joining does."""
    a, b = await agents.join("a", **settings), await agents.join("b", **settings)
    await formed(a, b)
    a.reporter.propose(Fault.ABORT, "the test is over")
    assert await a.view.notifier.until(lambda: a.view.job.phase.final, TIMEOUT)
    await lose(a)
    await lose(b)
    return a.view.job


async def test_a_spare_that_comes_as_the_last_agent_leaves_the_embedded_store_takes_the_verdict(agents):
    verdict = await ended(agents, script=("train.py",))
    with pytest.raises(UnfitError, match=r"it runs `train\.py`"):
        await agents.join("stranger", script=("other.py",))
    assert (await agents.join("late", script=("train.py",))).view.job == verdict


async def test_an_id_is_launched_again_on_an_embedded_store_that_another_job_keeps_open(agents):
    verdict = await ended(agents)
    await agents.join("neighbour", job_id="another")
    again = (await agents.join("again")).view.job
    assert again.run == verdict.run + 1 and not again.phase.final


async def test_a_token_in_the_arguments_is_in_no_record_and_still_tells_commands_apart(agents):
    script = ("train.py", "--lr=0.1", "--hub-token", "sesame")
    a = await agents.join("a", script=script)
    await formed(a, await agents.join("b", script=script))
    await agents.join("spare", script=script)
    stored = b"".join(entry.value for entry in (await a.store.read(agents.keys.everything)).entries)
    assert b"train.py --lr=0.1 --hub-token" in stored and b"sesame" not in stored
    with pytest.raises(UnfitError, match="differs in a part that is not shown") as refusal:
        await agents.join("late", script=(*script[:-1], "barley"))
    assert "sesame" not in str(refusal.value) and "barley" not in str(refusal.value)


def recorded(script):
    command = describe(script, "salt") if script else None
    return (str(command), command.typed_digest) if command else ("", "")


@pytest.mark.parametrize(
    ("members", "script", "taken"),
    [
        (["a.py", "x y"], ["a.py", "x y"], True),
        (["a.py", "x y"], ["a.py", "x", "y"], False),
        (["a.py", "x"], ["b.py", "x"], False),
        (["a.py", *"x" * 10**4], ["a.py", *"x" * 10**4, "y"], False),
        (["a.py", "\udcff"], ["a.py", "\udcff"], True),
        (["a.py", "\udcff"], ["a.py", "\udcfe"], False),
        (["a.py", "x" * 10**6, "1"], ["a.py", "x" * 10**6, "1"], True),
        (["a.py", "x" * 10**6, "1"], ["a.py", "x" * 10**6, "2"], False),
        ([], ["a.py"], True),  # torch's own agent does not tell its command
        (["a.py"], [], True),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_commands_are_told_apart_whatever_they_hold(members, script, taken):
    (text, digest), command = recorded(members), recorded(script)
    member = AgentRecord(run=1, peer=Peer("a", "1", "", 0, 1), command=text, command_digest=digest)
    job = with_commands(Job(run=1, key="", spec=Spec("0", 1, 1), epoch=1), [member])
    assert (mismatch(job, *command, None) is None) == taken
    assert len(encode(job)) < 4000
    assert mismatch(job, *command, 0) is None
    assert (mismatch(replace(job, phase=Phase.SUCCEEDED), *command, 0) is None) == taken  # or it would exit 0
