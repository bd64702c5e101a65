"""Measures a first call in this process: its time, and by how much it raises the peak of memory.

Usage: first_call.py WHAT inductor|fusewright
WHAT is a task's file, a case of the suite, layers:COUNT, or step:PARAMETERS.
"""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from torch import nn

import fusewright
from common import import_inductor
from fusewright.checking import timing
from fusewright.core import task_files
from suite_cases import CASES


class Deep(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


def load(what, device):
    if what in CASES:
        return CASES[what].load(device)
    kind, _, count = what.partition(":")
    if kind in ("layers", "step"):
        layers = int(count) if kind == "layers" else int(count) // 2
        return Deep(layers).to(device), [torch.randn(8, 16, device=device)]
    task = task_files.load(Path(what), device, {})
    return task.model, task.inputs


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@torch.no_grad()
def main(what, compiler):
    if compiler == "inductor":
        import_inductor()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, inputs = load(what, device)
    optimizer = torch.optim.Adam(model.parameters()) if what.startswith("step:") else None
    # A task is one op or a few. A whole model also loads PyTorch's libraries, whoever runs it.
    model(*inputs) if what in CASES else inputs[0].sum().item()
    timing.waiter(device)()
    start, peak = time.perf_counter(), peak_bytes()
    if optimizer:
        compiled = fusewright.train_step(model, optimizer)
    else:
        compiled = (torch.compile if compiler == "inductor" else fusewright.fuse)(model)
    compiled(*inputs)
    timing.waiter(device)()
    result = {"seconds": time.perf_counter() - start, "bytes": peak_bytes() - peak}
    if compiler == "fusewright":
        stats = fusewright.stats(compiled)
        result["compiled"] = stats.compiled - stats.cached
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
