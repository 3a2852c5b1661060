"""Command lines: what they mean, and that nonsense gets one line and exit code 2."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phalanx_launcher.options import parse_options
from phalanx_train.engine.settings import parse_conf
from phalanx_train.errors import UsageError
from phalanx_train.net.address import Address
from phalanx_train.store.endpoint import Endpoint

hosts = st.ip_addresses().map(str) | st.from_regex(r"[a-z][a-z0-9-]{0,9}(\.[a-z]{1,5}){0,2}", fullmatch=True)
addresses = st.builds(Address, hosts, st.integers(1, 65535))
VALUED = [
    *("nnodes", "nproc-per-node", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "rdzv-backend", "max-restarts", "node-rank"),
    *("master-addr", "master-port", "local-addr", "node-id", "snapshot-every", "replicas", "lease-ttl", "redirects"),
    *("tee", "local-ranks-filter", "signals-to-handle", "shutdown-timeout", "logs-specs", "monitor-interval"),
]


def parse(*flags):
    return parse_options([*flags, __file__])


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--nnodes=0", "--nnodes must be"),
        ("--nnodes=3:2", "--nnodes must be"),
        ("--nproc-per-node=0", "--nproc-per-node must be"),
        ("--nproc-per-node=many", "many"),
        ("--snapshot-every=0", "--snapshot-every.*: '0' is neither"),
        ("--replicas=two", "--replicas: 'two' is not a whole number"),
        ("--lease-ttl=0.5", "--lease-ttl.*: '0.5' is not a whole number from 2"),
        ("--max-restarts=-1", "--max-restarts cannot be -1"),
        ("--rdzv-endpoint=host:99999", "above 65535"),
        ("--rdzv-endpoint=::1:29400", "goes in brackets"),
        ("--rdzv-endpoint=zk://host", "neither HOST:PORT nor etcd://"),
        ("--rdzv-endpoint=etcd://host", "needs --rdzv-id"),
        ("--rdzv-conf=join_timeout=soon", "join_timeout must be a number of seconds"),
        ("--node-id=", "--node-id must be"),
        ("--signals-to-handle=SIGKILL", "not a signal that can be caught"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
    ],
)
def test_nonsense_is_refused_with_its_cause(flag, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse(flag)


@given(st.sampled_from(VALUED), st.text("0123456789:,=-./[]e aé\n", max_size=8))
def test_any_value_of_any_flag_is_taken_or_refused_and_nothing_else(flag, value):
    with contextlib.suppress(UsageError):
        assert parse("--nnodes=2", f"--{flag}={value}").command[-1] == __file__


def test_every_flag_of_ours_is_also_a_pet_variable(monkeypatch):
    for name, value in {
        "SNAPSHOT_EVERY": "7",
        "REPLICAS": "3",
        "LEASE_TTL": "9",
        "NODE_ID": "n",
        "NO_FENCE": "1",
    }.items():
        monkeypatch.setenv(f"PET_{name}", value)
    options = parse("--replicas=4")
    spec = options.settings.spec
    assert (spec.snapshot_every, spec.replicas, spec.lease_ttl) == (7, 4, 9)
    assert (options.settings.node, options.settings.shared, options.fence) == ("n", True, False)


@given(st.lists(addresses, min_size=1, max_size=3), st.booleans())
def test_an_endpoint_reads_back_as_it_is_written(members, embedded):
    endpoint = Endpoint(tuple(members[:1] if embedded else members), embedded)
    assert Endpoint.parse(str(endpoint)) == endpoint


@given(st.sampled_from(["", "etcd://", "["]), st.text())
def test_any_text_is_an_endpoint_or_is_refused(prefix, text):
    with contextlib.suppress(UsageError):
        endpoint = Endpoint.parse(prefix + text)
        assert Endpoint.parse(str(endpoint)) == endpoint


def test_rdzv_conf_is_sorted_into_what_it_sets_and_what_it_does_not():
    conf = {"join_timeout": "5", "is_host": "No", "worker_ports": "2000-2001", "store_type": "tcp"}
    assert parse_conf(conf) == (
        {"join_timeout": 5},
        {"is_host": False, "worker_ports": range(2000, 2002)},
        ["store_type"],
    )
