"""A real etcd with TLS, client certificates and users: what gets in, and what each mistake is told."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from phalanx_train.errors import InfrastructureError, UsageError
from phalanx_train.store.endpoint import Endpoint, StoreLink
from phalanx_train.store.failures import CredentialsError
from phalanx_train.store.types import Put, Span, StoreUnavailableError, Txn
from tests.harness.certificates import Authority
from tests.harness.etcd import Etcd
from tests.harness.job import read_view
from tests.harness.machine import TIMEOUT, free_port, tool
from tests.store.test_failover import retry

PASSWORD = "öpen sesame"
KEY = "/phalanx/test/key"


@contextlib.contextmanager
def guarded_etcd(folder, **flags):
    """The cluster, its CA, and the `--rdzv-conf` of a user who has the least that Phalanx needs."""
    authority = Authority(folder / "ours")
    (folder / "password").write_text(PASSWORD + "\n")
    cert, key = authority.issue("client")
    conf = {"cacert": authority.cert, "cert": cert, "key": key, "user": "phalanx", "password_file": folder / "password"}
    with Etcd(folder, 1, authority, bcrypt_cost=4, **flags) as cluster:
        cluster.add_user("phalanx", PASSWORD, "/phalanx/")
        cluster.require_users()
        yield SimpleNamespace(cluster=cluster, endpoint=cluster.endpoint, authority=authority, conf=conf)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with guarded_etcd(tmp_path_factory.mktemp("guarded")) as etcd:
        etcd.cluster.add_user("reader", PASSWORD, "/phalanx/", "READ")
        etcd.cluster.add_user("stranger", PASSWORD, "/other/")
        etcd.other = Authority(tmp_path_factory.mktemp("other") / "theirs")
        yield etcd


@contextlib.asynccontextmanager
async def opened(endpoint, conf):
    """As an agent does it: with a long timeout for a store that does not answer."""
    link = StoreLink(Endpoint.parse(endpoint, {name: value for name, value in conf.items() if value}))
    try:
        yield await asyncio.wait_for(link.open(None, TIMEOUT, 10 * TIMEOUT), TIMEOUT / 4)
    finally:
        await link.close()


def write(store, value=b""):
    return store.transact(Txn((), (Put(KEY, value),)))


def flag(conf):
    return "--rdzv-conf=" + ",".join(f"{name}={value}" for name, value in conf.items())


def pair(files):
    return dict(zip(("cert", "key"), files, strict=True))


def file_of(folder, data):
    (folder / "file").write_bytes(data)
    return folder / "file"


MISTAKES = {
    "another CA": (lambda etcd, _: {"cacert": etcd.other.cert}, "is not trusted .*theirs/ca.crt"),
    "no CA": (lambda *_: {"cacert": None}, "is not trusted .* the system's roots"),
    "no certificate": (lambda *_: {"cert": None, "key": None}, "wants a client certificate"),
    "a foreign certificate": (lambda etcd, _: pair(etcd.other.issue("x")), "refuses the client certificate"),
    "an old certificate": (lambda etcd, _: pair(etcd.authority.issue("x", expired=True)), "refuses the client cert"),
    "a common name": (lambda etcd, _: pair(etcd.authority.issue("x", common_name="phalanx")), r"common name \(CN\)"),
    "no user": (lambda *_: {"user": None, "password_file": None}, "wants a user and a password"),
    "a wrong password": (lambda _, folder: {"password_file": file_of(folder, b"sesame")}, "refuses the password"),
    "a user of other keys": (lambda *_: {"user": "stranger"}, "denies user stranger .* readwrite on .* /phalanx/"),
    "a user who only reads": (lambda *_: {"user": "reader"}, "denies user reader"),
    "a missing key": (lambda _, folder: {"key": folder / "gone"}, "cannot read etcd's key file .*gone: No such file"),
    "a folder for a key": (lambda _, folder: {"key": folder}, "cannot read etcd's key file .*: Is a directory"),
    "a key for its path": (lambda *_: {"key": "-----BEGIN sesame"}, "must be the path of a file"),
    "no key": (lambda *_: {"key": None}, "client.crt is not a certificate and its key"),
    "another key": (lambda etcd, _: {"key": etcd.other.issue("x")[1]}, "is not that of the certificate"),
    "an encrypted key": (lambda etcd, _: pair(etcd.authority.issue("x", passphrase=b"x")), "x.key is encrypted"),
    "a key for a CA": (lambda etcd, _: {"cacert": etcd.conf["key"]}, "holds no certificate"),
    "a password for its path": (lambda *_: {"password_file": PASSWORD}, "cannot read etcd's password file"),
    "UTF-16": (lambda _, folder: {"password_file": file_of(folder, PASSWORD.encode("utf-16"))}, "one line of UTF-8"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
async def test_a_mistake_is_named_at_once_even_with_a_member_down(guarded, tmp_path, mistake):
    change, complaint = MISTAKES[mistake]
    endpoint = f"{guarded.endpoint},127.0.0.1:{free_port()}"
    with pytest.raises((UsageError, CredentialsError), match=complaint) as refusal:
        async with opened(endpoint, guarded.conf | change(guarded, tmp_path)) as store:
            await write(store)
    assert refusal.value.exit_code == 2 and "sesame" not in str(refusal.value)


async def test_a_member_whose_certificate_is_for_another_name_is_refused_and_the_next_is_tried(guarded):
    misnamed = guarded.endpoint.replace("127.0.0.1", "localhost")
    with pytest.raises(CredentialsError, match="not valid for 'localhost'"):
        async with opened(misnamed, guarded.conf):
            pass
    async with opened(f"{misnamed},127.0.0.1:{guarded.cluster.ports[0]}", guarded.conf) as store:
        assert await write(store)


async def test_the_wrong_scheme_is_hinted_at(guarded, etcd):
    for endpoint, right in ((guarded.endpoint, "etcds"), (etcd.endpoint, "etcd")):
        wrong = ("etcd" if right == "etcds" else "etcds") + endpoint.removeprefix(right)
        with pytest.raises(InfrastructureError, match=f"write {right}://"):
            await read_view(Endpoint.parse(wrong), "job")


async def test_the_systems_roots_serve_without_a_ca_file(guarded, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(guarded.authority.cert))
    async with opened(guarded.endpoint, guarded.conf | {"cacert": None}) as store:
        assert await write(store)


@pytest.mark.parametrize("order", [("cert", "key"), ("key", "cert")])
async def test_files_as_people_save_them(guarded, tmp_path, order):
    def saved(name, *parts):
        (tmp_path / name).write_text("".join(part.read_text() for part in parts), "utf-8-sig", newline="\r\n")
        return tmp_path / name

    conf = {
        "ca_cert": saved("bundle", guarded.authority.cert, guarded.other.cert),
        "ssl_cert": saved("both", *(guarded.conf[name] for name in order)),
        "user": "phalanx",
        "password_file": saved("password", guarded.conf["password_file"]),
    }
    async with opened(guarded.endpoint, conf) as store:
        assert await write(store)


async def test_a_watch_without_permission_is_told_so(guarded):
    async with opened(guarded.endpoint, guarded.conf) as store:
        with pytest.raises(CredentialsError, match="denies user phalanx"):
            await anext(store.watch(Span.prefix("/other/"), 0))


async def test_a_user_does_no_harm_where_etcd_has_none(etcd, guarded):
    async with opened(etcd.endpoint, {name: guarded.conf[name] for name in ("user", "password_file")}) as store:
        assert await store.read(Span(KEY))


def outdate(cluster, how):
    """Make useless every token that has been given."""
    if how == "the member restarts":
        cluster.kill(0)
        cluster.start(0)
        cluster.leader()
    elif how == "the users change":
        cluster.add_user(f"user-{time.monotonic()}", PASSWORD, "/other/")
    else:
        time.sleep(2.5)  # etcd looks once a second, and any use of a token would prolong it


@pytest.mark.parametrize("how", ["it expires", "the member restarts", "the users change"])
async def test_calls_and_watches_get_a_new_token_when(tmp_path, how):
    flags = {"auth_token_ttl": 1} if how == "it expires" else {}
    if how == "the users change":  # which only a JWT minds
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        signing_key = file_of(tmp_path, rsa.generate_private_key(65537, 2048).private_bytes(*form))
        flags = {"auth_token": f"jwt,priv-key={signing_key},sign-method=RS256"}
    with guarded_etcd(tmp_path, **flags) as etcd:
        async with opened(etcd.endpoint, etcd.conf) as writer, opened(etcd.endpoint, etcd.conf) as watcher:
            before = await write(writer)
            await asyncio.to_thread(outdate, etcd.cluster, how)
            assert await write(writer, b"new")
            async with contextlib.aclosing(watcher.watch(Span(KEY), before)) as watch:
                assert await anext(watch) == []
                assert [change.value for change in await anext(watch)] == [b"new"]


async def test_a_password_that_changes_under_a_job_is_an_outage_until_its_file_follows(guarded, tmp_path, caplog):
    guarded.cluster.add_user("changing", PASSWORD, "/phalanx/")
    conf = guarded.conf | {"user": "changing", "password_file": file_of(tmp_path, PASSWORD.encode())}
    async with opened(guarded.endpoint, conf) as store:
        await write(store)
        guarded.cluster.call("auth/user/changepw", name="changing", password="new sesame")
        for _ in range(3):
            with pytest.raises(StoreUnavailableError, match="refuses the password"):
                await write(store)
        file_of(tmp_path, b"new sesame")
        assert await retry(store, KEY, b"")
    assert len(caplog.messages) == 1 and "sesame" not in caplog.text


async def test_certificates_that_are_renewed_under_a_job_are_read_again(tmp_path):
    with guarded_etcd(tmp_path) as etcd:
        async with opened(etcd.endpoint, etcd.conf) as store:
            await write(store)
            etcd.cluster.kill(0)
            shutil.rmtree(tmp_path / "ours")
            successor = Authority(tmp_path / "ours")
            for name in ("etcd", "client"):
                successor.issue(name)
            etcd.cluster.start(0)
            assert await retry(store, KEY, b"")


def status(job, *flags):
    command = [tool("phalanx"), "status", "--json", f"--rdzv-endpoint={job.endpoint}", f"--rdzv-id={job.id}", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)


@pytest.mark.slow
def test_a_job_recovers_with_the_least_privilege_and_an_operator_reads_it(guarded, make_job):
    job = make_job(guarded.endpoint)
    hold = job.points.hold("step", epoch=1, step=3)
    job.configure("count.py", 5, nnodes=2, snapshot_every=1, no_warm_start=True)
    variables = {f"PHALANX_ETCD_{name.upper()}": str(guarded.conf[name]) for name in ("cacert", "cert", "key", "user")}
    a = job.start("a", flag(guarded.conf), LOGLEVEL="DEBUG")
    b = job.start("b", **variables, PHALANX_ETCD_PASSWORD=PASSWORD, LOGLEVEL="DEBUG")
    reader = flag(guarded.conf | {"user": "reader"})
    hold.reached(2)
    assert json.loads(status(job, reader).stdout)["epoch"] == 1
    refused, unknown = job.start("c", reader), status(job)
    assert refused.exit_code(TIMEOUT / 2) == 2 and "denies user reader" in refused.says("error")
    assert unknown.returncode == 2 and "is not trusted" in unknown.stderr
    job.kill_worker(hold)

    assert (a.exit_code(), b.exit_code()) == (0, 0)
    assert min(point.step for point in job.points.wait("restored", 2, epoch=2)) >= 1
    assert "sesame" not in a.log + b.log + refused.log


@pytest.mark.campaign
def test_stock_torchrun_takes_the_same_settings(guarded, make_job):
    job = make_job(guarded.endpoint)
    endpoint = guarded.endpoint.replace("etcds", "etcd")
    flags = ["--rdzv-backend=rrp", f"--rdzv-endpoint={endpoint}", flag(guarded.conf | {"protocol": "https"})]
    node = job.launch("a", [tool("torchrun"), *flags, f"--rdzv-id={job.id}", "--no-python", "true"], LOGLEVEL="INFO")
    assert node.exit_code() == 0 and "sesame" not in node.log
