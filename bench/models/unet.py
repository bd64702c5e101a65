"""A diffusion model's U-Net: residual blocks with group norms, and attention at coarse levels."""

import math

import torch
import torch.nn.functional as F
from torch import nn

GROUPS, HEAD_WIDTH = 32, 64


class Residual(nn.Module):
    def __init__(self, inputs, outputs, time_width):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(GROUPS, n) for n in (inputs, outputs))
        self.convs = nn.ModuleList(nn.Conv2d(n, outputs, 3, padding=1) for n in (inputs, outputs))
        self.time = nn.Linear(time_width, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        y = self.convs[0](F.silu(self.norms[0](x))) + self.time(F.silu(time))[:, :, None, None]
        return self.skip(x) + self.convs[1](F.silu(self.norms[1](y)))


class Attention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(GROUPS, channels)
        self.qkv, self.merge = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x):
        tokens = self.norm(x).flatten(2).mT
        q, k, v = self.qkv(tokens).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.merge(mixed).mT.reshape(x.shape)


class Block(nn.Module):
    def __init__(self, inputs, outputs, time_width, attends):
        super().__init__()
        self.residual = Residual(inputs, outputs, time_width)
        self.attention = Attention(outputs) if attends else nn.Identity()

    def forward(self, x, time):
        return self.attention(self.residual(x, time))


class Model(nn.Module):
    def __init__(self, channels, width, multiples):
        super().__init__()
        widths, time_width = [width * multiple for multiple in multiples], 4 * width
        rates = torch.exp(-math.log(10000) * torch.arange(width // 2) / (width // 2))
        self.register_buffer("rates", rates)
        self.time = nn.Sequential(
            nn.Linear(width, time_width), nn.SiLU(), nn.Linear(time_width, time_width)
        )
        self.stem = nn.Conv2d(channels, width, 3, padding=1)
        self.down, self.up, self.shrink, self.grow = (nn.ModuleList() for _ in range(4))
        for level, (before, own) in enumerate(zip([width, *widths], widths, strict=False)):
            attends = level >= len(widths) - 2
            for blocks, inputs in ((self.down, (before, own)), (self.up, (2 * own, 2 * own))):
                blocks.append(nn.ModuleList(Block(n, own, time_width, attends) for n in inputs))
            if level:
                self.shrink.append(nn.Conv2d(before, before, 3, 2, 1))
                self.grow.append(nn.Conv2d(own, before, 3, padding=1))
        self.middle = Block(widths[-1], widths[-1], time_width, True)
        self.head = nn.Sequential(
            nn.GroupNorm(GROUPS, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], channels, 3, padding=1)
        )

    def forward(self, x, steps):
        angles = steps[:, None] * self.rates
        time, x, skips = self.time(torch.cat([angles.sin(), angles.cos()], 1)), self.stem(x), []
        for level, blocks in enumerate(self.down):
            x = self.shrink[level - 1](x) if level else x
            for block in blocks:
                x = block(x, time)
                skips.append(x)
        x = self.middle(x, time)
        for level, blocks in reversed(list(enumerate(self.up))):
            for block in blocks:
                x = block(torch.cat([x, skips.pop()], 1), time)
            x = self.grow[level - 1](F.interpolate(x, scale_factor=2.0)) if level else x
        return self.head(x)


batch_size, channels, side, width, multiples = 16, 3, 64, 128, (1, 2, 3, 4)


def get_inputs():
    return [torch.randn(batch_size, channels, side, side), torch.randint(8, (batch_size,))]


def get_init_inputs():
    return [channels, width, multiples]
