"""Python loops over two cells that PyTorch has no layer for."""

import torch
from torch import nn


class NormedLstm(nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.given = nn.Sequential(nn.Linear(features, 4 * width), nn.LayerNorm(4 * width))
        self.recalled = nn.Sequential(nn.Linear(width, 4 * width), nn.LayerNorm(4 * width))
        self.norm = nn.LayerNorm(width)

    def forward(self, x, hidden, memory):
        takes, keeps, new, shows = (self.given(x) + self.recalled(hidden)).chunk(4, 1)
        memory = keeps.sigmoid() * memory + takes.sigmoid() * new.tanh()
        return shows.sigmoid() * self.norm(memory).tanh(), memory


class EarlyResetGru(nn.Module):
    """It resets its state before the product, where nn.GRU does so after."""

    def __init__(self, features, width):
        super().__init__()
        self.gates = nn.Linear(features + width, 2 * width)
        self.new = nn.Linear(features + width, width)

    def forward(self, x, hidden, memory):
        keeps, resets = self.gates(torch.cat([x, hidden], 1)).sigmoid().chunk(2, 1)
        new = self.new(torch.cat([x, resets * hidden], 1)).tanh()
        return keeps * hidden + (1 - keeps) * new, memory


class Model(nn.Module):
    def __init__(self, kind, features, width):
        super().__init__()
        self.cell = {"normed-lstm": NormedLstm, "gru": EarlyResetGru}[kind](features, width)
        self.width = width

    def forward(self, x):
        hidden = memory = x.new_zeros(len(x), self.width)
        outputs = []
        for step in x.unbind(1):
            hidden, memory = self.cell(step, hidden, memory)
            outputs.append(hidden)
        return torch.stack(outputs, 1)


kind, batch_size, steps, features, width = "gru", 16, 50, 128, 256


def get_inputs():
    return [torch.randn(batch_size, steps, features)]


def get_init_inputs():
    return [kind, features, width]
