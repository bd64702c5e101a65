"""One rank of test_training.py's run of a deep model. It saves its weights, one process's, and the
order in which buckets were handed over and the pieces of the backward pass began."""

import copy
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import fusewright
import process_group
from fusewright.runtime.autograd import Passes


class Tower(nn.Module):
    """With residuals, and a weight that its two ends share."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(10, 32)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Tanh()) for _ in range(4)
        )

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = x + block(x)
        return F.linear(x, self.tokens.weight) / 8


def loss(logits, _, labels):
    return F.cross_entropy(logits, labels)


def noted(name, function):
    return lambda *args: (events.append(name), function(*args))[1]


def hand_over(state, bucket):
    return noted("bucket", allreduce_hook)(state, bucket)


rank, events = process_group.join(), []
torch.manual_seed(0)
model = Tower()
alone = copy.deepcopy(model).double()
parallel = DistributedDataParallel(model, bucket_cap_mb=4000 / 2**20)
parallel.register_comm_hook(None, hand_over)
Passes.run = noted("piece", Passes.run)
optimizer, alones = (torch.optim.AdamW(x.parameters(), 0.01, eps=1e-3) for x in (model, alone))
step = fusewright.train_step(parallel, optimizer, loss=loss, strict=True)
for batch in (8, 8, 5, 7):
    events.clear()
    ids, labels = torch.randint(10, (2, 2, batch))
    step(ids[rank], labels[rank])
    loss(alone(ids.flatten()), None, labels.flatten()).backward()
    alones.step()
    alones.zero_grad()
saved = {"trained": model.state_dict(), "alone": alone.state_dict(), "events": events}
torch.save(saved, Path(sys.argv[1], f"{rank}.pt"))
process_group.leave()
