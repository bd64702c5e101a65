"""How the scripts that `support.run_two_ranks` starts begin and end."""

import os

from torch import distributed


def join():
    """Returns the process's rank."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo")
    return distributed.get_rank()


def leave():
    distributed.barrier()
    # While a model holds the group, gloo's threads outlive `destroy_process_group`. One that frees
    # a tensor as Python shuts down aborts the process, with or without a fused model.
    os._exit(0)
