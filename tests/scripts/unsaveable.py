import sys

import torch

import phalanx_train as phalanx


class Callback:
    def state_dict(self):
        return {"files": [sys.stdout]}

    def load_state_dict(self, state):
        pass


candidates = {"loader": torch.utils.data.DataLoader([1]), "callback": Callback(), "meta": torch.eye(2, device="meta")}
state = phalanx.State(**{sys.argv[1]: candidates[sys.argv[1]]})
state.commit()
