"""A whole model: a sentence encoder of MiniLM's sizes."""

import torch
from torch import nn

batch_size, length = 4, 32
vocabulary, width, heads, depth = 8192, 384, 12, 6


class Model(nn.Module):
    def __init__(self, vocabulary: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(512, width)
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, dropout=0, activation="gelu", batch_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.places.weight[: ids.shape[1]]
        return nn.functional.normalize(self.encoder(x).mean(1))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(vocabulary, (batch_size, length))]


def get_init_inputs() -> list[int]:
    return [vocabulary, width, heads, depth]
