"""Command lines: what they mean, and that nonsense gets one line and exit code 2."""

import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.run import get_args_parser

from phalanx_launcher.config.flags import parse_flags
from phalanx_launcher.config.options import parse_options
from phalanx_train.engine.settings import parse_conf
from phalanx_train.errors import UsageError
from phalanx_train.net.address import Address
from phalanx_train.store.endpoint import Endpoint
from tests.harness.releases import skip_unless_torchrun_has

hosts = st.ip_addresses().map(str) | st.from_regex(r"[a-z][a-z0-9-]{0,9}(\.[a-z]{1,5}){0,2}", fullmatch=True)
addresses = st.builds(Address, hosts, st.integers(1, 65535))
VALUED = [
    *("nnodes", "nproc-per-node", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "rdzv-backend", "max-restarts", "node-rank"),
    *("master-addr", "master-port", "local-addr", "node-id", "snapshot-every", "replicas", "lease-ttl", "redirects"),
    *("tee", "local-ranks-filter", "signals-to-handle", "shutdown-timeout", "logs-specs", "monitor-interval"),
]


@pytest.fixture(autouse=True, scope="module")
def scratch(tmp_path_factory):
    """Parsing makes a log folder, and may set OMP_NUM_THREADS."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("logs")))
        yield


def parse(*flags):
    return parse_options([*flags, __file__])


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--nnodes=0", "--nnodes must be"),
        ("--nnodes=3:2", "--nnodes must be"),
        ("--nnodes=1:2 --spares-in-nnodes=2", "none of 2 nodes can train"),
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
        ("--numa-binding=node --nproc-per-node=99", "binds each worker near its GPU"),
        ("--event-log-handler=kafka", "must be null or console"),
        ("--standalone --nnodes=2", "--standalone is for one node"),
        ("--rdzv-conf=protocol=https", "the embedded store has no TLS"),
        ("--rdzv-endpoint=etcd://host --rdzv-conf=protocol=ftp", "must be http or https"),
        ("--rdzv-endpoint=etcds://host --rdzv-conf=protocol=http", "must be https with etcds://"),
        ("--rdzv-endpoint=etcd://host --rdzv-conf=cacert=ca.pem", "cacert is for TLS"),
        ("--rdzv-endpoint=etcds://host --rdzv-conf=cacert", "cacert needs a value"),
        ("--rdzv-endpoint=etcds://host --rdzv-conf=key=key.pem", "a key needs its certificate"),
        ("--rdzv-endpoint=etcds://host --rdzv-conf=user=me", "needs a password"),
        ("--rdzv-conf=store_type=file", "store_type must be tcp"),
        ("--rdzv-backend=zeus", "--rdzv-backend must be one of"),
        ("--log-dir=/dev/null --duplicate-stdout-filters=x", "need a --log-dir"),
        ("--tee=9", "9"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
    ],
)
def test_nonsense_is_refused_with_its_cause(flag, complaint):
    skip_unless_torchrun_has(*re.findall(r"--numa-binding|--duplicate-stdout-filters", flag))
    with pytest.raises(UsageError, match=complaint):
        parse(*flag.split())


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


@pytest.mark.parametrize(
    "flags",
    [
        "--monitor-interval=1",
        "--start-method=fork",
        "--rdzv-id=x --standalone",
        "--master-port=1234 --rdzv-backend=c10d",
        "--no-python --run-path",
        "--rdzv-conf=keep_alive_interval=1",
    ],
)
def test_a_flag_without_effect_gets_one_line(flags, caplog):
    parse(*flags.split())
    (line,) = caplog.messages
    assert re.match(r"--[a-z-]+", flags)[0] in line and "no effect" in line


def test_everything_after_the_script_is_the_scripts():
    arguments = ("--r=16", "--nnodes", "7", "-m", "--", "-h")
    options = parse_options(["--role", "x", __file__, *arguments])
    assert options.command[2:] == (__file__, *arguments) and options.settings.spec.max_nodes == 1


@pytest.mark.parametrize("backend", ["etcd", "etcd-v2"])
def test_torchruns_etcd_backends_mean_our_etcd_store(backend):
    endpoint = parse(f"--rdzv-backend={backend}", "--rdzv-endpoint=host", "--rdzv-id=x").settings.endpoint
    assert str(endpoint) == "etcd://host:2379"


def test_torchruns_way_to_ask_for_tls_is_ours_too(caplog):
    flags = "--rdzv-backend=etcd-v2", "--rdzv-endpoint=host", "--rdzv-id=x", "--rdzv-conf=protocol=https"
    assert str(parse(*flags).settings.endpoint) == "etcds://host:2379"
    assert not caplog.messages


@pytest.mark.parametrize(
    "flag",
    [
        "--rdzv-endpoint=etcds://me:sesame@host",
        "--rdzv-endpoint=https://me:open,sesame@host",
        "--rdzv-endpoint=me:sesame@host:2379",
        "--rdzv-conf=user=me,password=open,sesame",
        "--rdzv-conf=user=me:sesame",
    ],
)
def test_a_password_among_the_arguments_is_refused_and_not_repeated(flag):
    with pytest.raises(UsageError, match="PHALANX_ETCD_PASSWORD") as refusal:
        parse("--rdzv-endpoint=etcds://host", "--rdzv-id=x", flag)
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("endpoint", "warnings"), [("etcd://localhost,host", 1), ("etcd://localhost,[::1]", 0), ("etcds://host", 0)]
)
def test_a_password_that_would_cross_the_network_in_the_clear_gets_one_line(monkeypatch, caplog, endpoint, warnings):
    monkeypatch.setenv("PHALANX_ETCD_PASSWORD", "sesame")
    options = parse(f"--rdzv-endpoint={endpoint}", "--rdzv-id=x", "--rdzv-conf=user=me")
    assert ["unencrypted" in line for line in caplog.messages] == [True] * warnings
    assert "sesame" not in repr(options) + caplog.text


def test_every_abbreviation_that_torchrun_takes_means_the_same():
    parser = get_args_parser()
    spellings = {flag: action for action in parser._actions for flag in action.option_strings if flag[1] == "-"}
    del spellings["--help"]
    for flag, action in spellings.items():
        if action.dest == "print_completion":  # which is refused
            continue
        value = [] if action.nargs == 0 else [next(iter(action.choices or "3"))]
        for short in (flag[:length] for length in range(3, len(flag) + 1)):
            if short == flag or sum(other.startswith(short) for other in [*spellings, "--help"]) == 1:
                line = [short, *value, "train.py"]
                assert getattr(parse_flags(line), action.dest) == getattr(parser.parse_args(line), action.dest), short


@pytest.mark.parametrize(("nodes", "counts"), [("5", (3, 3)), ("2:5", (2, 3)), ("4:5", (3, 3))])
def test_spares_may_be_counted_in_nnodes(nodes, counts):
    spec = parse(f"--nnodes={nodes}", "--spares-in-nnodes=2").settings.spec
    assert (spec.min_nodes, spec.max_nodes) == counts
