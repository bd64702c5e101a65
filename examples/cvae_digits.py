"""Trains a conditional VAE on scikit-learn's digits, fused and in eager, and draws the results.

Needs scikit-learn, matplotlib and tqdm. The digits are from the UCI repository's "Optical
Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import fusewright

SIDE, CLASSES, HIDDEN, LATENT, BATCH, SAMPLES = 8, 10, 128, 8, 128, 8


class ConditionalVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(SIDE**2 + CLASSES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2 * LATENT)
        )
        self.decoder = nn.Sequential(
            nn.Linear(LATENT + CLASSES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, SIDE**2)
        )

    def forward(self, images, labels):
        classes = F.one_hot(labels, CLASSES).float()
        mean, log_variance = self.encoder(torch.cat([images, classes], 1)).chunk(2, 1)
        codes = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
        logits = self.decoder(torch.cat([codes, classes], 1))
        error = F.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
        return (error + divergence) / len(images)

    def sample(self, labels):
        codes = torch.randn(len(labels), LATENT, device=labels.device)
        return self.decoder(torch.cat([codes, F.one_hot(labels, CLASSES).float()], 1)).sigmoid()


def eager_step(model, optimizer):
    def step(*inputs):
        optimizer.zero_grad()
        loss = model(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def train(name, make_step, model, images, labels, epochs):
    """Returns each epoch's mean loss."""
    step, curve = make_step(model, torch.optim.Adam(model.parameters(), 3e-3)), []
    torch.manual_seed(1)
    start = time.perf_counter()
    for _ in (bar := tqdm(range(epochs), desc=name, unit="epoch")):
        order = torch.randperm(len(images)).to(images.device)
        batches = zip(images[order].split(BATCH), labels[order].split(BATCH), strict=True)
        curve.append(torch.stack([step(*batch) for batch in batches]).mean().item())
        bar.set_postfix(loss=f"{curve[-1]:.3f}", refresh=False)
    print(f"{name}: loss {curve[-1]:.4f} after {time.perf_counter() - start:.1f} s")
    return curve


def draw(digits, curves, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    sheet, losses = figure.subplots(1, 2)
    tiles = F.pad(digits.view(SAMPLES, CLASSES, SIDE, SIDE), (0, 1, 0, 1))
    sheet.imshow(tiles.transpose(1, 2).flatten(2).flatten(0, 1), cmap="gray_r")
    sheet.set_xticks([(SIDE + 1) * n + SIDE // 2 for n in range(CLASSES)], range(CLASSES))
    sheet.set(title="Generated digits", xlabel="Class", yticks=[])
    for (name, curve), style in zip(curves.items(), ("-", "--"), strict=True):
        losses.plot(range(1, len(curve) + 1), curve, style, label=name)
    losses.set(title="Training loss", xlabel="Epoch", ylabel="Negative ELBO for an image")
    losses.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--output", default="cvae_digits.png")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs is 1 or more")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pixels, classes = load_digits(return_X_y=True)
    data = (
        torch.tensor(pixels / 16, dtype=torch.float32, device=device),
        torch.tensor(classes, device=device),
    )
    torch.manual_seed(0)
    model = ConditionalVAE().to(device)
    twin = copy.deepcopy(model)
    curves = {
        "fused": train("fused", fusewright.train_step, model, *data, options.epochs),
        "eager": train("eager", eager_step, twin, *data, options.epochs),
    }
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(*curves.values(), strict=True))
    print(f"The curves differ by at most {gap:.4%}")
    with torch.no_grad():
        digits = fusewright.fuse(model.sample)(torch.arange(CLASSES, device=device).repeat(SAMPLES))
    draw(digits.cpu(), curves, options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
