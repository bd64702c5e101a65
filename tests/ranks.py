"""One rank of test_training.py's distributed run. It saves its weights, and one process's."""

import copy
import sys
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

import fusewright
import process_group
from networks import Classifier

rank = process_group.join()
torch.manual_seed(0)
model = Classifier()
alone = copy.deepcopy(model).double()
parallel = DistributedDataParallel(fusewright.fuse(model, strict=True))
optimizer, alones = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (parallel, alone))
step = fusewright.train_step(parallel, optimizer, max_grad_norm=0.1, accumulate=2, strict=True)
for turn in range(4):
    x, labels = torch.randn(2, 8, 35), torch.randint(10, (2, 8))
    if turn % 2:
        step(x[rank, :4], labels[rank, :4])
        step(x[rank, 4:], labels[rank, 4:])
    else:
        parallel(x[rank], labels[rank])[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    alone(x.flatten(0, 1).double(), labels.flatten())[0].backward()
    if turn % 2:
        torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
    alones.step()
    alones.zero_grad()
weights = {"trained": model.state_dict(), "alone": alone.state_dict()}
torch.save(weights, Path(sys.argv[1], f"{rank}.pt"))
process_group.leave()
