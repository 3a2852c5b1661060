"""Nodes find each other, or say why not. Names are resolved by a stand-in, or from a private /etc/hosts."""

import subprocess

import pytest

from tests.harness.machine import TIMEOUT, free_port, tool

LATE_NAME = """
import os, socket
resolve = socket.getaddrinfo
def getaddrinfo(host, *args, **kwargs):
    if host == "head.test" and not os.path.exists("name-is-there"):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return resolve("127.0.0.1" if host == "head.test" else host, *args, **kwargs)
socket.getaddrinfo = getaddrinfo
"""


def test_ranks_follow_node_rank_and_then_the_natural_order_of_names_over_ipv6(make_job):
    job = make_job(f"[::1]:{free_port()}")
    job.configure("plain.py", nnodes=3)
    nodes = [job.start("node66"), job.start("node7"), job.start("z", "--node-rank=0")]
    assert [node.exit_code() for node in nodes] == [0, 0, 0]
    assert {point.rank: point.node for point in job.points.seen("finished")} == {0: "z", 1: "node7", 2: "node66"}


def test_a_node_that_nobody_joins_says_who_was_missing(job):
    job.configure("plain.py", nnodes=3, node_rank=1, rdzv_conf="join_timeout=2", no_warm_start=True)
    node = job.start("a")
    assert node.exit_code() == 75
    assert f"1 of 3 nodes are here ({job.named('a')}); missing are those of --node-rank 0, 2" in node.says("job failed")


@pytest.mark.slow
@pytest.mark.parametrize("appears", [True, False], ids=["late", "never"])
def test_an_endpoint_whose_name_does_not_resolve_yet(etcd, make_job, appears):
    job = make_job()
    (job.folder / "sitecustomize.py").write_text(LATE_NAME)
    endpoint = f"etcd://head.test:{etcd.ports[0]}"
    conf = "" if appears else "read_timeout=3"
    job.configure("witness.py", rdzv_endpoint=endpoint, rdzv_conf=conf, local_addr="127.0.0.1", no_warm_start=True)
    node = job.start("a", PYTHONPATH=str(job.folder))
    assert "head.test" in node.says("waiting up to") and "Name or service not known" in node.says("waiting up to")
    if appears:
        (job.folder / "name-is-there").touch()
    assert node.exit_code() == (0 if appears else 75)
    assert appears or f"no store answered at {endpoint} within 3 s" in node.says("error")


class Host:
    """A network, a host name and an /etc/hosts of its own, with no way out."""

    def __init__(self, folder, name, hosts, within=()):
        (folder / f"{name}.hosts").write_text(f"127.0.0.1 localhost\n{hosts}\n")
        setup = f"hostname {name} && mount --bind {name}.hosts /etc/hosts && ip link set lo up && echo && exec cat"
        command = [*within, tool("unshare"), *([] if within else ["--map-root-user"]), "--net", "--uts", "--mount"]
        self.holder = subprocess.Popen(
            [*command, "sh", "-c", setup], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.holder.stdout.readline(), "this machine does not allow namespaces"
        self.enter = [tool("nsenter"), f"--target={self.holder.pid}", "-U", "-n", "-u", "-m", f"--wd={folder}"]
        self.enter.append("--preserve-credentials")

    def run(self, command):
        subprocess.run([*self.enter, "sh", "-ec", command], check=True, timeout=TIMEOUT)


@pytest.mark.slow
def test_two_hosts_whose_own_names_are_of_no_use_to_each_other(job):
    # The first knows its name as a loopback address, as Debian sets it up. The second's resolves nowhere.
    one = Host(job.folder, "one", "127.0.1.1 one")
    with one.holder:
        two = Host(job.folder, "two", "10.0.0.1 one", within=one.enter)
        with two.holder:
            one.run(f"ip link add wire type veth peer name wire netns {two.holder.pid}")
            for number, host in enumerate((one, two), start=1):
                host.run(f"ip address add 10.0.0.{number}/24 dev wire; ip link set wire up")
            (job.folder / "sum.py").write_text(
                "import torch, torch.distributed as dist\n"
                "dist.init_process_group('gloo')\n"
                "dist.all_reduce(total := torch.ones(1))\n"
                "print('total', total.item())\n"
            )
            command = [tool("phalanx-run"), "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=one", "sum.py"]
            nodes = [job.launch("host", [*host.enter, *command], GLOO_SOCKET_IFNAME=None) for host in (one, two)]
            assert [node.exit_code() for node in nodes] == [0, 0]
            assert all("total 2.0" in node.log for node in nodes)
