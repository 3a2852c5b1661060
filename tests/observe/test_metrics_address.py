import sys
from types import SimpleNamespace

import psutil
import pytest

from phalanx_launcher.observe.observer import Observer
from tests.harness.machine import free_port


@pytest.mark.parametrize(
    ("host", "address"), [("", "127.0.0.5"), pytest.param("127.0.0.6:", "127.0.0.6", marks=pytest.mark.campaign)]
)
def test_metrics_listen_on_the_advertised_address_unless_a_host_is_given(job, host, address):
    port, hold = free_port(), job.points.hold("step", step=1)
    job.configure("count.py", 1, local_addr="127.0.0.5", metrics_port=f"{host}{port}")
    node = job.start("a")
    assert node.says("metrics at").endswith(f"http://{address}:{port}/metrics")
    sockets = psutil.Process(node.agent.pid).net_connections("tcp")
    assert [each.laddr.ip for each in sockets if each.laddr.port == port and not each.raddr] == [address]
    hold.reached()
    hold.release()
    assert node.exit_code() == 0


@pytest.mark.parametrize("is_wanted", [False, True])
def test_the_metrics_are_imported_before_the_agent_joins_and_only_if_wanted(monkeypatch, is_wanted):
    module = "phalanx_launcher.observe.metrics"
    monkeypatch.delitem(sys.modules, module, raising=False)
    observer = Observer(SimpleNamespace(metrics_port=str(free_port()) if is_wanted else None, events_file=None))
    observer.close(0, None)
    assert (module in sys.modules) is is_wanted
