"""One rank of test_training.py's run under FSDP2. It saves its weights, and one process's."""

import copy
import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusewright
import process_group

rank, mesh = process_group.join(), init_device_mesh("cpu", (2,))
torch.manual_seed(0)
blocks = [nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for _ in range(2)]
alone = copy.deepcopy(nn.Sequential(*blocks)).double()
model = nn.Sequential(*(fusewright.fuse(block, strict=True) for block in blocks))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, alone)]
for _ in range(3):
    x = torch.randn(2, 4, 16)
    for each, batch, optimizer in zip(
        (model, alone), (x[rank], x.double()), optimizers, strict=True
    ):
        each(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
trained = {name: x.full_tensor() for name, x in model.state_dict().items()}
captures = [fusewright.stats(block).captures for block in model]
saved = {"trained": trained, "alone": alone.state_dict(), "captures": captures}
torch.save(saved, Path(sys.argv[1], f"{rank}.pt"))
process_group.leave()
