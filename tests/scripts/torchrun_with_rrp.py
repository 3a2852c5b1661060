"""Stock torchrun, with our handler registered."""

from torch.distributed.elastic.rendezvous import rendezvous_handler_registry
from torch.distributed.run import main

from phalanx_train.engine.rendezvous import create_handler

rendezvous_handler_registry.register("rrp", create_handler)
main()
