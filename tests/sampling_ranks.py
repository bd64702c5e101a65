"""One rank of test_sampling.py's sharded run. The first saves all the draws, and one process's."""

import sys
from pathlib import Path

import torch
from torch import distributed

import process_group
from densities import kidiq, posterior
from fusewright import mcmc

CHAINS = 42

rank, share = process_group.join(), CHAINS // distributed.get_world_size()
torch.manual_seed(0)
log_prob, options = kidiq, posterior(kidiq, "cpu")[0] | {"seed": 1, "draws": 500}
pilot = mcmc.sample(log_prob, options.pop("init"), chains=CHAINS, **options)
init = {name: x[:, -1] for name, x in pilot.draws.items()}
options |= {"seed": 2, "warmup": 0, "tuning": pilot.tuning}
own = {name: x[rank * share :][:share] for name, x in init.items()}
draws = mcmc.sample(log_prob, own, first_chain=rank * share, **options).draws["beta"].contiguous()
shards = [torch.empty_like(draws) for _ in range(distributed.get_world_size())]
distributed.all_gather(shards, draws)
if rank == 0:
    alone = mcmc.sample(log_prob, init, **options).draws["beta"]
    torch.save({"sharded": torch.cat(shards), "alone": alone}, Path(sys.argv[1], "draws.pt"))
process_group.leave()
