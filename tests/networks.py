"""Small networks for tests of forward passes, gradients and training. Each returns a loss first."""

import random

import torch
import torch.nn.functional as F
from torch import nn


class Autoencoder(nn.Module):
    def __init__(self, widths, *, logits=False):
        super().__init__()
        given, hidden, latent = widths
        self.encode = nn.Sequential(
            nn.Linear(given, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent)
        )
        self.decode = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, given))
        self.logits = logits

    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, 1)
        rebuilt = self.decode(mean + torch.randn_like(mean) * (0.5 * log_variance).exp())
        if self.logits:
            error = F.binary_cross_entropy_with_logits(rebuilt, x, reduction="sum")
        else:
            error = F.binary_cross_entropy(rebuilt.sigmoid(), x, reduction="sum")
        return (error - 0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum(),)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(35, 70), nn.LayerNorm(70), nn.GELU(), nn.Linear(70, 10)
        )

    def forward(self, x, labels):
        logits = self.layers(x)
        return F.cross_entropy(logits, labels), logits.argmax(1)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(50, 6, padding_idx=0), nn.Embedding(9, 5)
        self.trunk, self.gate = nn.Linear(21, 33, bias=False), nn.Linear(21, 33)
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(33, 1)

    def forward(self, users, items, target):
        joined = torch.cat([self.users(users), self.items(items).flatten(1)], 1)
        hidden = self.drop(F.silu(self.trunk(joined)) * self.gate(joined).sigmoid())
        scores = self.head(hidden).squeeze(1)
        return F.mse_loss(scores, target), scores


class Tokens(nn.Module):
    """Its rows are several times the batch, and it reduces groups within a row."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, x):
        y = x + self.down(self.up(x).unflatten(2, (4, 12)).softmax(3).flatten(2))
        return y.square().mean(), y


def _on(device, model, *inputs):
    return model.to(device), [x.to(device) for x in inputs]


NETWORKS = {
    "784-400-20": lambda n, device: _on(device, Autoencoder((784, 400, 20)), torch.rand(n, 784)),
    "logits": lambda n, device: _on(
        device, Autoencoder((19, 7, 3), logits=True), torch.rand(n, 19)
    ),
    "classifier": lambda n, device: _on(
        device, Classifier(), torch.randn(n, 5, 7), torch.randint(10, (n,))
    ),
    "towers": lambda n, device: _on(
        device, Towers(), torch.randint(50, (n,)), torch.randint(9, (n, 3)), torch.randn(n)
    ),
    "tokens": lambda n, device: _on(device, Tokens(), torch.randn(n, 3, 16)),
}

_BETWEEN = [
    torch.tanh,
    F.softplus,
    lambda x: x.log_softmax(1),
    lambda x: F.layer_norm(x, x.shape[1:], eps=0.1),
    lambda x: x * torch.rand_like(x),
    lambda x: x.flip(1) - x.mean(1, keepdim=True),
    lambda x: x - x.mean(0) / 2,
    lambda x: x.double().sin().to(x.dtype),
]


class RandomNetwork(nn.Module):
    """Each layer takes slices of two earlier results."""

    def __init__(self, choices, given):
        super().__init__()
        self.layers, self.wiring, widths = nn.ModuleList(), [], [given]
        for _ in range(choices.randint(2, 5)):
            sources = (len(widths) - 1, choices.randrange(len(widths)))
            cuts = [(source, choices.randrange(widths[source])) for source in sources]
            widths.append(choices.choice([1, 5, 16, 31, 64, 100, 257]))
            self.layers.append(nn.Linear(sum(widths[s] - cut for s, cut in cuts), widths[-1]))
            self.wiring.append((cuts, choices.choice(_BETWEEN)))

    def forward(self, x):
        results = [x]
        for layer, (cuts, between) in zip(self.layers, self.wiring, strict=True):
            results.append(between(layer(torch.cat([results[s][:, cut:] for s, cut in cuts], 1))))
        return (results[-1].square() + 1).mean(), results[-2], results[1].amax()


def random_network(seed, device):
    choices = random.Random(seed)
    given, batch = choices.choice([3, 32, 90]), choices.choice([2, 16, 100, 700, 5000])
    return _on(device, RandomNetwork(choices, given), torch.randn(batch, given))
