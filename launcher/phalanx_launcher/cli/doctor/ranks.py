"""The environment of the ranks that try collectives: on loopback, and clear of any job's files and ports."""

from phalanx_launcher.cli.doctor.children import Variables

_LOCAL: Variables = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_OOB_NET_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",  # it listens on a fixed port
    "NCCL_DEBUG": "WARN",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    **dict.fromkeys(("NCCL_COMM_ID", "NCCL_HOSTID", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE")),
    **dict.fromkeys(("NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE")),
}

FOR_ABORT: Variables = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # or the watchdog would end the process
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # after an error the watchdog sleeps for four times this
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "NCCL_NVLS_ENABLE": "0",
}


def environments(count: int, gpus: int) -> list[Variables]:
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    ranks: list[Variables] = [{**_LOCAL, "RANK": str(rank), "WORLD_SIZE": str(count)} for rank in range(count)]
    if 0 < gpus < count:
        return [{**each, "NCCL_HOSTID": f"doctor-{each['RANK']}", "NCCL_MNNVL_ENABLE": "0"} for each in ranks]
    return ranks
