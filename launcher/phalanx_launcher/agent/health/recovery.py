"""Which of a GPU's errors call for another node. The driver knows best, and from release 570 on it says."""

NONE = 0
FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION. Older bindings lack it, and these values of it
_LASTING = {
    1: "needs a reset",
    2: "needs its node rebooted",
    4: "needs to be drained and reset",
    6: "needs its PCIe bus reset",
    7: "needs its system rebooted",
}
_PASSING = {3: "needs its peer-to-peer traffic drained", 5: "needs its IMEX domain recovered"}
# Those after which NVIDIA's catalogue has the GPU reset or the machine restarted.
FATAL_XIDS = frozenset({46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158})


def need(action: int | None) -> str:
    """What the driver's recovery action says is wrong. None is a driver that does not say."""
    if action is None or action == NONE:
        return ""
    return (_LASTING | _PASSING).get(action, f"needs recovery action {action}")


def is_fatal(xid: int, action: int | None) -> bool:
    """Whether the GPU is of no use until it is mended, given the recovery action that followed the XID."""
    return xid in FATAL_XIDS if action is None else action in _LASTING
