"""Classifies the errors of torch's collectives by their text.

Their types do not tell: Gloo raises a plain RuntimeError for a timeout, for a lost peer and for a bad argument alike.
tests/compat/test_collective_errors.py provokes the real errors, and fails if torch rewords them.
"""

import re

# How Gloo, NCCL and the TCPStore say that another rank has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Connection (refused|was likely closed)|Broken pipe|Read error \["
    r"|Socket unexpectedly closed|remote process exited|ncclRemoteError|DistNetworkError"
)
# How they say that they have waited too long. Any error of NCCL's may follow its watchdog's abort.
_TIMEOUT = re.compile(
    r"Timed out waiting|Application timeout|Operation timed out!|[Ww]ait timeout|monitoredBarrier"
    r"|NCCL|DistBackendError|DistStoreError"
)


def mentions_lost_peer(text: str) -> bool:
    """Whether an error's text says that another rank has gone."""
    return bool(_LOST_PEER.search(text))


def mentions_timeout(text: str) -> bool:
    """Whether an error's text or traceback may be that of a collective that timed out."""
    return bool(_TIMEOUT.search(text))
