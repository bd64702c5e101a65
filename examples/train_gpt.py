"""Trains a small GPT on the bytes of a text file, fused and in eager, and plots both losses.

Needs matplotlib and tqdm.
"""

import argparse
import copy
import itertools
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import fusewright

BYTES, CONTEXT, WIDTH, HEADS, DEPTH = 256, 64, 128, 4, 2
BATCH, ACCUMULATE, MAX_GRAD_NORM, PEAK_RATE = 16, 2, 1.0, 2e-3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(BYTES, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, ids):
        return F.linear(self.blocks(self.tokens(ids) + self.places), self.tokens.weight)


def next_byte_loss(logits, _ids, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def fused_step(model, optimizer):
    return fusewright.train_step(
        model, optimizer, loss=next_byte_loss, max_grad_norm=MAX_GRAD_NORM, accumulate=ACCUMULATE
    )


def eager_step(model, optimizer):
    """The same, written out."""
    calls = itertools.count(1)

    def step(ids, targets):
        loss = next_byte_loss(model(ids), ids, targets)
        (loss / ACCUMULATE).backward()
        if next(calls) % ACCUMULATE == 0:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def train(name, make_step, model, text, updates):
    """Returns each update's loss."""
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, (0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, updates)
    step, curve, times = make_step(model, optimizer), [], []
    windows = text.unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(1)
    for _ in (bar := tqdm(range(updates), desc=name, unit="update")):
        start = time.perf_counter()
        batches = windows[torch.randint(len(windows), (ACCUMULATE, BATCH))].long()
        curve.append(sum(step(x[:, :-1], x[:, 1:]) for x in batches).item() / ACCUMULATE)
        schedule.step()
        times.append(time.perf_counter() - start)
        bar.set_postfix(loss=f"{curve[-1]:.3f}", refresh=False)
    print(f"{name}: loss {curve[-1]:.4f}, {1e3 * sorted(times)[updates // 2]:.1f} ms an update")
    return curve


def draw(curves, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ("-", "--"), strict=True):
        axes.plot(range(1, len(curve) + 1), curve, style, label=name)
    axes.set(title="Training loss", xlabel="Update", ylabel="Nats a byte")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    docs = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    parser.add_argument("text", nargs="*", type=Path, default=docs, help="by default, the docs")
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--output", default="train_gpt.png")
    options = parser.parse_args()
    if options.updates < 1:
        parser.error("--updates is 1 or more")
    try:
        contents = b"".join(path.read_bytes() for path in options.text)
    except OSError as error:
        parser.error(str(error))
    if len(contents) <= CONTEXT:
        parser.error(f"the text has {len(contents)} bytes, and needs more than {CONTEXT}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.frombuffer(bytearray(contents), dtype=torch.uint8).to(device)
    torch.manual_seed(0)
    model = GPT().to(device)
    twin = copy.deepcopy(model)
    curves = {
        "fused": train("fused", fused_step, model, text, options.updates),
        "eager": train("eager", eager_step, twin, text, options.updates),
    }
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(*curves.values(), strict=True))
    print(f"The curves differ by at most {gap:.4%}")
    draw(curves, options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
