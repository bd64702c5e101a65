"""The processes of one `torchrun`, or a process by itself."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import distributed

# A rank may wait for a slower one for most of a sweep.
_PATIENCE = datetime.timedelta(days=7)


class Ranks(NamedTuple):
    own: int = 0
    size: int = 1

    def gathered(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values


def own_device(device: torch.device) -> torch.device:
    """The ranks of a machine are dealt to its GPUs."""
    if device.type != "cuda" or device.index is not None or "LOCAL_RANK" not in os.environ:
        return device
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def local_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    if not distributed.is_torchelastic_launched():
        yield Ranks()
        return
    distributed.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
