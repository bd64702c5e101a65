"""Takes a kernel's share of the random stream from PyTorch's generators."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fusewright import _native

# From a count of Philox blocks, and whether a CUDA graph is being captured: the key, the first
# counter, and perhaps a tensor whose value the kernel adds to the counter.
Reserve = Callable[[int, bool], tuple[int, int, torch.Tensor | None]]

_WORDS_IN_A_BLOCK = 4


def _random_word(device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device).random_()


def reserver(device: torch.device) -> Reserve:
    if device.type != "cuda":
        return lambda _blocks, _capturing: (int(_random_word(device)), 0, None)
    generator = torch.cuda.default_generators[device.index]._cdata  # type: ignore[attr-defined]

    def reserve(blocks: int, capturing: bool) -> tuple[int, int, torch.Tensor | None]:
        if capturing:
            # The offset cannot be read now, and a replay must not repeat it.
            return 0, 0, _random_word(device)
        seed, offset = _native.reserve_offsets(generator, _WORDS_IN_A_BLOCK * blocks)
        return seed, offset // _WORDS_IN_A_BLOCK, None

    return reserve
