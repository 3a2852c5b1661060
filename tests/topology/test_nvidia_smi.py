import socket

from phalanx_train.topology import Node
from tests.topology.inputs import MATRIX


def test_alone_it_describes_this_host_and_gpus_share_out_their_nearest_nics(compiled):
    found = compiled(MATRIX)
    assert found.nodes == (Node(socket.gethostname(), 3, rails=("ib1", "ib2", "ib0")),)
    assert not found.notices


def test_a_pasted_matrix_reads_the_same(compiled):
    assert compiled("$ nvidia-smi topo -m\n" + MATRIX.replace("\x1b", "").expandtabs()).nodes == compiled(MATRIX).nodes


def test_old_drivers_name_nics_in_the_header(compiled):
    assert compiled(" GPU0 mlx5_0 CPU Affinity\nGPU0 X PHB 0-3\nmlx5_0 PHB X").nodes[0].rails == ("mlx5_0",)


def test_a_machine_without_nvlink_or_nics_says_so(compiled):
    found = compiled(" GPU0 GPU1 CPU Affinity\nGPU0 X PHB 0-3\nGPU1 PHB X 0-3")
    assert (found.nodes[0].slots, found.nodes[0].rails) == (2, ())
    assert "NVLink does not join" in found.notices[0] and "assumed" in found.notices[1]
