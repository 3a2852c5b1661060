import sys

import torch

import phalanx_train as phalanx


class Callback:
    def state_dict(self):
        return {"hooks": [print]}

    def load_state_dict(self, state):
        pass


candidates = {"loader": torch.utils.data.DataLoader([1]), "callback": Callback(), "sparse": torch.eye(2).to_sparse()}
state = phalanx.State(**{sys.argv[1]: candidates[sys.argv[1]]})
state.commit()
