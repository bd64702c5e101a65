"""Memory that the judge shares with a candidate's process. Tensors pass through it in pieces.

On a GPU it is an allocation of its own, since PyTorch would share a whole segment of its allocator,
with whatever else lies there. Where the driver shares none, it is the host's memory.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.checking.distances import SLICE_ELEMENTS
from fusewright.checking.timing import waiter
from fusewright.core.trees import Leaf, map_leaves

_WIDEST_ELEMENT = 16
_LAZILY_ENABLE_PEER_ACCESS = 1

# A storage's number, a place in it, a place in the shared buffer, and a count of bytes.
Piece = tuple[int, int, int, int]


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def _capacity(device: torch.device) -> int:
    return SLICE_ELEMENTS[device.type] * _WIDEST_ELEMENT


def shared_file(device: torch.device) -> int:
    """It cannot shrink, which would fault the judge's reads."""
    descriptor = os.memfd_create("fusewright", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, _capacity(device))
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return descriptor


class SharedBuffer:
    def __init__(self, device: torch.device, descriptor: int) -> None:
        self.device, self.capacity, self.wait = device, _capacity(device), waiter(device)
        self.bytes = torch.frombuffer(mmap.mmap(descriptor, self.capacity), dtype=torch.uint8)
        self._owned: ctypes.c_uint64 | None = None

    def _driver(self) -> ctypes.CDLL:
        self.wait()  # This makes the device's context current.
        return ctypes.CDLL("libcuda.so.1")

    def _on_gpu(self, address: ctypes.c_uint64) -> torch.Tensor:
        interface = {"shape": (self.capacity,), "typestr": "|u1", "data": (address.value, False)}
        memory = types.SimpleNamespace(__cuda_array_interface__=interface | {"version": 2})
        return torch.as_tensor(memory, device=self.device)

    def offer(self) -> bytes | None:
        """A handle to memory on the GPU, which `accept` then puts to use."""
        if self.device.type != "cuda":
            return None
        driver, address, handle = self._driver(), ctypes.c_uint64(), _Handle()
        if driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(self.capacity)):
            return None
        self._owned = address
        self._on_gpu(address).zero_()
        self.wait()
        return None if driver.cuIpcGetMemHandle(ctypes.byref(handle), address) else bytes(handle)

    def accept(self) -> None:
        assert self._owned is not None
        self.bytes = self._on_gpu(self._owned)

    def open(self, handle: bytes) -> bool:
        address, given = ctypes.c_uint64(), _Handle.from_buffer_copy(handle)
        if self._driver().cuIpcOpenMemHandle_v2(
            ctypes.byref(address), given, _LAZILY_ENABLE_PEER_ACCESS
        ):
            return False
        self.bytes = self._on_gpu(address)
        return True

    def close(self) -> None:
        if self._owned is not None:
            self._driver().cuMemFree_v2(self._owned)
        self._owned, self.bytes = None, torch.empty(0)

    def viewed(self, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        return self.bytes[: shape.numel() * dtype.itemsize].view(dtype).view(shape)

    def loads(self, sizes: Sequence[int]) -> Iterator[list[Piece]]:
        """Storages of these sizes as pieces, one windowful at a time."""
        load: list[Piece] = []
        used = 0
        for number, size in enumerate(sizes):
            start = 0
            while start < size:
                count = min(size - start, self.capacity - used)
                load.append((number, start, used, count))
                start, used = start + count, used + count
                if used == self.capacity:
                    yield load
                    load, used = [], 0
        if load:
            yield load


@dataclass(frozen=True)
class _Stored(Leaf):
    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def packed(tree: Any) -> tuple[Any, list[torch.Tensor]]:
    """A tree without its tensors, and their storages as bytes. Strides and aliasing are kept."""
    numbers: dict[int, int] = {}
    storages: list[torch.Tensor] = []

    def stored(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        storage = leaf.untyped_storage()
        number = numbers.setdefault(storage._cdata, len(storages))
        if number == len(storages):
            storages.append(leaf.new_empty(0, dtype=torch.uint8).set_(storage))
        offset = int(leaf.storage_offset())
        return _Stored(number, leaf.dtype, offset, tuple(leaf.shape), leaf.stride())

    return map_leaves(stored, tree), storages


def unpacked(tree: Any, storages: list[torch.Tensor]) -> Any:
    def tensor(leaf: Any) -> Any:
        if not isinstance(leaf, _Stored):
            return leaf
        held = storages[leaf.storage]
        return held.new_empty(0, dtype=leaf.dtype).set_(
            held.untyped_storage(), leaf.offset, leaf.shape, leaf.strides
        )

    return map_leaves(tensor, tree)
