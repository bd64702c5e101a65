"""PyTorch's part in replaying a plan as CUDA graphs: which of its ops may be captured, and where
their memory comes from. src/runtime/replay.c decides when to capture."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fusewright import _native
from fusewright.capture.records import External
from fusewright.core.sizes import Sizes
from fusewright.runtime.known_ops import is_well_known
from fusewright.runtime.plans import Plan

# The share of a GPU's memory that one stream's graphs may hold for the results of PyTorch's ops.
_POOL_SHARE = 1 / 16
_DEVICE_SYNCS = "_cuda_synchronize", "_accelerator_synchronizeDevice"

_capturing = threading.Lock()
EndCapture = Callable[[], None]


def _draws(step: External) -> bool:
    op: Any = step.op
    if torch.Tag.nondeterministic_seeded not in op.tags and "attention" not in op.__name__:
        return False
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, step.args, strict=False)) | step.kwargs
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def can_capture(step: External) -> bool:
    return step.is_on_device and is_well_known(step.op) and not _draws(step)


def _after_the_capture(synchronize: Callable[..., None], *args: Any) -> None:
    with _capturing:
        synchronize(*args)


@contextlib.contextmanager
def _holding_back_syncs() -> Iterator[bool]:
    """CUDA fails a thread that waits for the whole device while another one captures. So PyTorch's
    waits are made to wait for the capture first. Gives False if some thread is in one already."""
    originals = {name: getattr(torch._C, name) for name in _DEVICE_SYNCS}
    try:
        for name, original in originals.items():
            setattr(torch._C, name, functools.partial(_after_the_capture, original))
        yield all(frame.f_code.co_name != "synchronize" for frame in sys._current_frames().values())
    finally:
        for name, original in originals.items():
            setattr(torch._C, name, original)


class _Pool:
    """The memory of PyTorch's ops in all the graphs that one stream replays. None of it is live
    between two graphs, so they share it. PyTorch gets it back when the last graph has gone."""

    def __init__(self, device: int) -> None:
        self._device, self._id = device, torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.ExternalStream(_native.new_stream(), device)
        self._is_held = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream):
            # Each beginning takes a reference to the pool, and the first is kept.
            torch._C._cuda_beginAllocateCurrentStreamToPool(self._device, self._id)
            try:
                yield
            finally:
                torch._C._cuda_endAllocateToPool(self._device, self._id)
                release = functools.partial(torch._C._cuda_releasePool, self._device, self._id)
                if self._is_held:
                    release()
                else:
                    weakref.finalize(self, release).atexit = False
                self._is_held = True


class _Device:
    """What the replays on one GPU share. It lasts as long as any of them."""

    def __init__(self, number: int) -> None:
        self._number = number
        self.workspaces: dict[int, torch.Tensor] = {}
        self._pools: dict[int, _Pool] = {}

    def begin_capture(self) -> tuple[int, EndCapture] | None:
        """The stream to capture on, and what ends the capture. None if this is not the time."""
        if not _capturing.acquire(blocking=False):
            return None
        with contextlib.ExitStack() as stack:
            stack.callback(_capturing.release)
            if not stack.enter_context(_holding_back_syncs()):
                return None
            key = torch.cuda.current_stream(self._number).cuda_stream
            if key not in self._pools:
                self._pools[key] = _Pool(self._number)
            stack.enter_context(self._pools[key].in_use())
            return self._pools[key].stream.cuda_stream, stack.pop_all().close


_devices: weakref.WeakValueDictionary[int, _Device] = weakref.WeakValueDictionary()


class GraphMemory(NamedTuple):
    """The fields are in the order of binding/calls.c."""

    # For each stream's address, a workspace that no run is using.
    workspaces: dict[int, torch.Tensor]
    begin_capture: Callable[[], tuple[int, EndCapture] | None]


def _are_graphs_usable() -> bool:
    """Pools need PyTorch's own allocator, with its cache."""
    return (
        os.environ.get("FUSEWRIGHT_GRAPHS") != "0"
        and torch.cuda.get_allocator_backend() == "native"
        and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
    )


def replay_of(plan: Plan, device: torch.device, sizes: Sizes) -> tuple[object, GraphMemory | None]:
    """Nones if the plan is to run as plain launches."""
    if device.type != "cuda" or not _are_graphs_usable():
        return None, None
    capturable = [n for n, step in plan.externals.items() if can_capture(step.external)]
    most_bytes = int(torch.cuda.get_device_properties(device).total_memory * _POOL_SHARE)
    if (replay := _native.make_replay(plan.handle, sizes, capturable, most_bytes)) is None:
        return None, None
    shared = _devices.setdefault(device.index, _Device(device.index))
    return replay, GraphMemory(shared.workspaces, shared.begin_capture)
