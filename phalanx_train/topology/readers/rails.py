"""Which NIC each GPU gets."""

from collections import Counter
from collections.abc import Sequence

ASSUMED = "no NIC is known to be nearest to each GPU; rails are assumed to follow the GPUs' order by PCI address"


def share(nearest: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """From each GPU's nearest NICs, the least used. Empty unless every GPU has one."""
    if not all(nearest):
        return ()
    used: Counter[str] = Counter()
    rails = []
    for nics in nearest:
        rails.append(min(nics, key=used.__getitem__))
        used[rails[-1]] += 1
    return tuple(rails)
