"""Recurrent layers, beside cuDNN in a CUDA graph and beside eager on a CPU."""

import sys

import torch
from torch import nn

from common import CPU, GPU, against, checked, row, runners
from fusewright.checking import timing

INPUTS = 128
# The kind, width, layers, directions, batch and steps. The first four have the sizes of
# KernelBench's problems 35 to 42 of level 3.
GPU_CASES = [(kind, 256, 6, ways, 10, 512) for kind in (nn.LSTM, nn.GRU) for ways in (1, 2)]
GPU_CASES += [
    (nn.LSTM, width, 2, 1, batch, 100)
    for width, batch in ((64, 32), (256, 32), (256, 128), (512, 1), (512, 32))
]
CPU_CASES = [(kind, width, 2, 1, 16, 100) for kind in (nn.LSTM, nn.GRU) for width in (32, 128)]


class Outputs(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)[0]


def lstm(batch):
    return Outputs(nn.LSTM(INPUTS, 256, 2, batch_first=True)), [torch.randn(batch, 100, INPUTS)]


def measure(cases, device, times_of, target):
    rows = [["width, layers, directions, batch, steps", "eager", "fused", "over it", "target", ""]]
    for kind, *sizes in cases:
        width, layers, ways, batch, steps = sizes
        model = Outputs(kind(INPUTS, width, layers, batch_first=True, bidirectional=ways == 2))
        inputs = [torch.randn(batch, steps, INPUTS, device=device)]
        fused = checked(model.to(device), inputs)
        times = times_of(runners(inputs, eager=model, fused=fused), device)
        label = f"{kind.__name__} {sizes}"
        rows.append(
            [
                *row(label, times, "eager", "fused"),
                *against(times["eager"] / times["fused"], target),
            ]
        )
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    return rows


def recurrent():
    return measure(GPU_CASES, GPU, timing.device_times, 3)


def cpu_recurrent():
    return measure(CPU_CASES, CPU, timing.call_times, 1)
