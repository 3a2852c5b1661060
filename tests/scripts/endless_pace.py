"""What the endless scripts share. Their arguments are the seconds between steps, and then habits such as `untidy`."""

import functools
import hashlib
import sys
import time

from probe import point

rest, *habits = sys.argv[1:]


def goes_on(step, digest):
    """Report the state after `step`, and rest. False if the test says that this was the last."""
    if point("step", step=step, digest=digest) == "end":
        point("finished", digest=digest)
        return False
    if point("rest") != "sprint":
        time.sleep(float(rest))
    return True


def digest(model, optim, *others):
    moments = (tensor for each in optim.state.values() for _, tensor in sorted(each.items()))
    tensors = [*others, *model.state_dict().values(), *moments]
    local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in local)).hexdigest()


def training(function):
    @functools.wraps(function)
    def run():
        point("start")
        try:
            function()
        finally:
            point("left")

    return run
