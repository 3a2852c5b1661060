"""Where the secret comes from, that it never travels, and where we listen."""

import base64
import os
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from phalanx_train.net import address
from phalanx_train.store import gateway, secret, server
from phalanx_train.store.access import SecretError
from phalanx_train.store.endpoint import Endpoint, StoreLink
from phalanx_train.store.failures import NotAStoreError
from phalanx_train.store.types import Span, StoreError
from tests.harness.machine import TIMEOUT
from tests.harness.relay import Relay
from tests.store.conftest import embedded


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".phalanx" / "secret"


def test_agents_that_share_a_new_home_all_get_the_one_private_file(file):
    together = threading.Barrier(16, timeout=TIMEOUT)

    def find(_):
        together.wait()
        return secret.find(create=True).value

    with ThreadPoolExecutor(16) as pool:
        (value,) = set(pool.map(find, range(16)))
    assert file.read_text() == value + "\n" and len(value) == 64
    assert list(file.parent.iterdir()) == [file]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]


def test_the_variable_wins_and_neither_it_nor_a_command_makes_the_file(file, monkeypatch):
    assert secret.find(create=False).value == ""
    monkeypatch.setenv("PHALANX_SECRET", "sesame\n")
    assert secret.find(create=True) == secret.Secret("sesame", from_variable=True)
    assert not file.parent.exists() and "sesame" not in repr(secret.find(create=True))


@pytest.mark.parametrize("content", [b"sesame", b"sesame\r\n", b"\xef\xbb\xbfsesame\n\n"])
def test_a_copied_file_is_read_and_made_private(file, content):
    file.parent.mkdir()
    file.write_bytes(content)
    file.chmod(0o644)
    assert secret.find(create=True).value == "sesame"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda file: file.write_bytes(b""), "one line"),
        (lambda file: file.write_bytes(b"a\nb\n"), "one line"),
        (lambda file: file.write_bytes(b"\xff\xfes\0"), "one line"),
        (lambda file: file.write_bytes(b"x" * 5000), "at most 4096 bytes"),
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "Is a directory"),
        (lambda file: (file.parent.rmdir(), file.parent.touch()), "File exists"),
        (lambda file: (file.parent.rmdir(), file.parent.parent.rmdir()), "No such file"),
    ],
)
def test_a_file_or_a_home_that_cannot_be_used_gives_no_secret_and_says_why(file, spoil, problem):
    file.parent.mkdir()
    spoil(file)
    found = secret.find(create=True)
    assert found.value == "" and problem in found.problem and str(file) in found.problem


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a file away needs root")
def test_another_users_file_is_not_used(file):
    secret.find(create=True)
    os.chown(file, 12345, 12345)
    assert secret.find(create=True) == secret.Secret(problem=f"{file}: it belongs to another user")


async def test_a_host_without_a_home_serves_a_closed_store(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    link = StoreLink(Endpoint.parse("127.0.0.1:0"))
    try:
        assert await (await link.open(None, TIMEOUT, TIMEOUT)).grant(5)
        command = link.endpoint.client(TIMEOUT)
        with pytest.raises(SecretError, match="launch the job again with PHALANX_SECRET"):
            await command.read(Span("/"))
        await command.close()
    finally:
        await link.close()


async def test_the_secret_does_not_travel_and_an_answer_opens_one_store_only(connect, monkeypatch):
    value = "open sesame, please"
    async with embedded(value) as one, embedded(value) as other, Relay(one) as relay:
        client = connect(relay.address, secret=value)
        assert await client.grant(5)
        forms = value.encode(), value.encode().hex().encode(), base64.b64encode(value.encode())
        assert b"lease/grant" in relay.carried and not any(form in relay.carried for form in forms)
        second = connect(other, secret=value)
        monkeypatch.setattr(second, "_token", lambda _: client._token(relay.address))
        with pytest.raises(SecretError):
            await second.grant(5)


@pytest.mark.parametrize("path", ["kv/txn", "watch", "phalanx/prove", "phalanx/key"])
async def test_a_malformed_request_from_a_holder_of_the_secret_is_refused_and_the_store_goes_on(connect, path):
    async with embedded() as served:
        store = connect(served)
        with pytest.raises(StoreError, match=r"Expected|no such call"):
            await store._call(path, ["junk"], gateway.Response)
        assert await store.grant(5)


async def test_a_store_that_takes_any_answer_is_told_nothing(connect, monkeypatch):
    monkeypatch.setattr(server, "matches", lambda *_: True)
    async with embedded("another") as served:
        with pytest.raises(NotAStoreError, match="not a store that has this secret"):
            await connect(served, secret="sesame").grant(5)


@pytest.mark.parametrize(
    ("host", "resolves_to", "expected"),
    [
        ("localhost", [], "127.0.0.1"),
        ("127.0.0.7", ["127.0.0.7"], "127.0.0.7"),
        ("10.0.0.1", ["10.0.0.1"], "10.0.0.1"),
        ("node1", ["10.0.0.1"], "10.0.0.1"),
        ("debian", ["127.0.1.1"], address.EVERY_INTERFACE),
        ("two-cards", ["10.0.0.1", "10.1.0.1"], address.EVERY_INTERFACE),
        ("proxy", ["10.9.9.9"], address.EVERY_INTERFACE),
        ("unknown", [], address.EVERY_INTERFACE),
    ],
)
def test_we_listen_where_the_others_dial(monkeypatch, host, resolves_to, expected):
    def getaddrinfo(*_, **__):
        if not resolves_to:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, 0)) for ip in resolves_to]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(address, "is_local", lambda ip: ip != "10.9.9.9")
    assert address.listening_address(host) == expected
