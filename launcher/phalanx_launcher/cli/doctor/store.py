"""The checks of the secret and the store. A job's embedded store is only read; etcd gets one key, under a lease."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from phalanx_launcher.cli.doctor.findings import CheckStage, CheckStatus, Finding, Reports, require
from phalanx_launcher.util.jobs import job_ids, view_of
from phalanx_launcher.util.text import some
from phalanx_train.engine.settings import check_timeout, parse_conf, split_conf
from phalanx_train.errors import PhalanxError
from phalanx_train.net.address import Address, family_of, is_local, listening_address
from phalanx_train.net.identity import own_address
from phalanx_train.protocol.keys import title_of
from phalanx_train.store import secret
from phalanx_train.store.access import PING, SecretError
from phalanx_train.store.endpoint import Endpoint, StoreLink
from phalanx_train.store.failures import RefusedError
from phalanx_train.store.types import Put, Span, Store, StoreError, Txn

_TIMEOUT = 5.0  # seconds for a request
_LEASE_TTL = 30
_GUESSABLE = 16  # characters
_SET_IT = f"set {secret.VARIABLE} to one long random value on every node"
_SAME_SECRET = "give this node the job's secret, or another --rdzv-endpoint or --rdzv-id for another job"


def check_secret(on_etcd: bool) -> Reports:
    """Check that this node has a secret that is hard to guess, or can make one."""
    found, path = secret.find(create=False), Path(os.path.expanduser(secret.FILE))
    source = secret.VARIABLE if found.from_variable else secret.FILE
    if on_etcd and not found.from_variable:
        detail = f"{secret.VARIABLE} is not set, so whoever can read etcd can fetch a job's checkpoints"
        yield Finding("secret", CheckStatus.WARNING, detail, _SET_IT)
    elif found.value and len(found.value) < _GUESSABLE:
        yield Finding("secret", CheckStatus.WARNING, f"{source} is short enough to be guessed", _SET_IT)
    elif found.value:
        yield Finding("secret", CheckStatus.OK, f"from {source}; spares and `phalanx` commands need the same")
    elif _can_be_made(path):
        yield Finding("secret", CheckStatus.OK, f"none yet; the first job will make {secret.FILE}")
    else:
        detail = f"no spare, latecomer or `phalanx` command could reach a job ({found.problem})"
        yield Finding("secret", CheckStatus.WARNING, detail, _SET_IT)


def _can_be_made(path: Path) -> bool:
    folder = path.parent if os.path.lexists(path.parent) else path.parent.parent
    return not os.path.lexists(path) and os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def check_store(address: str, job_id: str, conf: str, local_addr: str | None) -> Reports:
    """Check that this node can use the job's store, or serve it."""
    yield CheckStage("store", "reading the flags", "correct them: phalanx-run would refuse them too")
    settings = split_conf(conf)
    endpoint, is_host = Endpoint.parse(address, settings), parse_conf(settings)[1].get("is_host")
    if "timeout" in settings:
        check_timeout(settings["timeout"])
    yield CheckStage("store", "finding this node's address", "check the names in --rdzv-endpoint and --local-addr")
    here = asyncio.run(own_address(local_addr, endpoint.members, _TIMEOUT))
    if endpoint.embedded:
        fix = "check --rdzv-endpoint and the firewall; if another program has the port, choose another"
        yield CheckStage("store", f"trying {endpoint}", fix)
        finding = asyncio.run(_embedded(endpoint, is_host))
    else:
        yield CheckStage("store", f"trying {endpoint}", "check --rdzv-endpoint, and etcd's TLS files, user and health")
        finding = asyncio.run(_etcd(endpoint, job_id))
    yield Finding("store", finding.status, f"{finding.detail}; this node's address is {here}", finding.fix)


@contextlib.asynccontextmanager
async def _client(endpoint: Endpoint) -> AsyncIterator[Store]:
    store = endpoint.client(_TIMEOUT)
    try:
        yield store
    finally:
        await store.close()


async def _embedded(endpoint: Endpoint, is_host: bool | None) -> Finding:
    (address,) = endpoint.members
    if address.port:
        try:
            async with _client(endpoint) as store:
                jobs = some(len(await job_ids(store)), "job")
            return Finding(
                "store", CheckStatus.OK, f"the embedded store at {address} takes this secret, and has {jobs}"
            )
        except SecretError as error:
            return Finding("store", CheckStatus.FAILED, str(error), _SAME_SECRET)
        except RefusedError:
            if not (is_local(address.host) if is_host is None else is_host):
                detail = f"{address.host} can be reached, and no store listens on port {address.port} yet"
                return Finding(
                    "store", CheckStatus.SKIPPED, detail, "run this again once the job's first node has started"
                )
        _bind(address)
    # On another port than the job's, where an agent that starts now would take it for its own store.
    link = StoreLink(Endpoint.parse("localhost:0"), given=secret.Secret(secrets.token_hex(32)))
    try:
        await _exercise(await link.open(True, _TIMEOUT, _TIMEOUT))
    finally:
        await link.close()
    where = f"at {address}" if address.port else "of a job of one node; give --rdzv-endpoint to check another"
    return Finding("store", CheckStatus.OK, f"this node can serve the embedded store {where}")


def _bind(address: Address) -> None:
    """Check that the port can be bound. The socket does not listen, so it keeps no starting agent off the port."""
    ip = listening_address(address.host)
    with socket.socket(family_of(ip)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((ip, address.port))


async def _etcd(endpoint: Endpoint, job_id: str) -> Finding:
    answers = await asyncio.gather(*(_ping(replace(endpoint, members=(each,))) for each in endpoint.members))
    problems = "; ".join(filter(None, answers))
    working = tuple(member for member, problem in zip(endpoint.members, answers, strict=True) if not problem)
    require(working, problems)
    async with _client(replace(endpoint, members=working)) as store:
        await _exercise(store)
        if await _has_another_secret(store, endpoint, job_id):
            detail = f"{title_of(job_id)} runs, and its nodes differ from this one in {secret.VARIABLE}"
            return Finding("store", CheckStatus.FAILED, detail, _SAME_SECRET)
    if problems:
        detail = f"{endpoint} works through {len(working)} of its {len(answers)} members: {problems}"
        return Finding(
            "store", CheckStatus.WARNING, detail, "bring the others back, or correct them in --rdzv-endpoint"
        )
    return Finding("store", CheckStatus.OK, f"{endpoint} takes reads, writes, leases and watches")


async def _ping(member: Endpoint) -> str:
    """The error of a read from this etcd member, or ""."""
    async with _client(member) as store:
        try:
            await store.read(PING)
        except StoreError as error:
            return str(error)
    return ""


async def _exercise(store: Store) -> None:
    """Try each operation that an agent needs of a store, on a key that no job reads or watches."""
    key, lease = f"{PING.start}doctor/{secrets.token_hex(8)}", await store.grant(_LEASE_TTL)
    try:
        async with contextlib.aclosing(store.watch(Span(key), (await store.read(Span(key))).revision)) as watch:
            try:
                async with asyncio.timeout(4 * _TIMEOUT):
                    await anext(watch)
                    await store.transact(Txn((), (Put(key, b"", lease),)))
                    while not await anext(watch):
                        pass
            except TimeoutError:
                raise StoreError("a watch stays silent after a write; a proxy may be holding its answers") from None
        await store.renew(lease)
    finally:
        with contextlib.suppress(StoreError):  # then it expires
            await store.revoke(lease)


async def _has_another_secret(store: Store, endpoint: Endpoint, job_id: str) -> bool:
    try:
        view = await view_of(store, endpoint, job_id)
    except StoreError:
        raise
    except PhalanxError:  # there is no such job
        return False
    return bool(view.agents) and secret.fingerprint(secret.from_variable().value, view.job.key) != view.job.fingerprint
