"""The storages of one trace, and the fake tensors that view them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily

from fusewright import _native
from fusewright.capture.records import Input, Viewed
from fusewright.capture.state import StateWatcher
from fusewright.capture.storage import Array, Storage
from fusewright.capture.symbols import layout_of
from fusewright.errors import UncapturableError, UnsupportedError
from fusewright.graph import DTYPE_NAMES, Graph, Node, window
from fusewright.guards import CALL, SAME, Guard
from fusewright.layouts import Layout
from fusewright.trees import map_leaves

VECTOR_BYTES = 16
# A CPU tensor this small reaches a GPU's kernel among its arguments.
_MOST_BYTES_BY_VALUE = 64


class OtherDeviceError(Exception):
    """The model works on a GPU, though its arguments are not on one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device


def alignment_of(tensor: torch.Tensor) -> int:
    """In bytes, up to the most that matters to a kernel."""
    address = tensor.data_ptr() | VECTOR_BYTES
    return address & -address


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Memory:
    def __init__(self, device: torch.device, watcher: StateWatcher, argument_count: int) -> None:
        self.graph = Graph()
        self.device = device
        self._watcher, self._argument_count = watcher, argument_count
        # A storage that is also viewed as another dtype has an entry for each.
        self._storages: dict[int, dict[torch.dtype, Storage]] = {}
        self._fakes: dict[int, torch.Tensor] = {}
        self._inputs: list[tuple[Storage, int, Layout]] = []
        self._outputs: dict[Storage, int] = {}
        # Addresses and ids identify only while their owners live.
        self._alive: list[torch.Tensor] = []

    def depend_on(self, setting: Callable[[], object]) -> object:
        """Reads one of PyTorch's settings, and makes the capture hold only while that stays."""
        if all(guard[2] is not setting for guard in self._watcher.guards):
            self._watcher.guards.append(Guard(CALL, SAME, setting, None, setting()))
        return setting()

    def is_native(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype in DTYPE_NAMES and tensor.device == self.device

    def has(self, tensor: torch.Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            raise UncapturableError("the model uses a sparse, conjugated or negated tensor")
        return tensor.dtype in self._storages.get(_address(tensor), ())

    def storage(self, tensor: torch.Tensor) -> Storage:
        if not self.has(tensor):
            raise UncapturableError("the model makes a tensor outside PyTorch's dispatcher")
        return self._storages[_address(tensor)][tensor.dtype]

    def array(self, tensor: torch.Tensor) -> Array:
        return Array(self.storage(tensor).contents, layout_of(tensor))

    def is_input(self, tensor: torch.Tensor) -> bool:
        return any(tensor is fake for fake in self._fakes.values())

    def input_fakes(self) -> list[torch.Tensor]:
        return list(self._fakes.values())

    def written_tensors(self) -> set[int]:
        return {number for storage, number, _ in self._inputs if storage.written}

    def forget_history(self) -> None:
        """Lets go of autograd's nodes, and keeps the storages."""
        self._alive = [x.detach() if isinstance(x, FakeTensor) else x for x in self._alive]

    def check_native(self, operands: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        storages = ((tensor, self.storage(tensor)) for tensor in operands)
        read = [tensor for tensor, own in storages if own.known is None and not own.by_value]
        for tensor in operands + outputs:
            if tensor.dtype not in DTYPE_NAMES:
                raise UnsupportedError(f"kernels do not take {tensor.dtype}")
        for tensor in read + outputs:
            if tensor.device != self.device:
                raise UnsupportedError(f"it uses a tensor on {tensor.device}, not {self.device}")

    def check_strided_access(self, args: Any) -> None:
        """An input's storage is known only from its first element to its last."""
        if (len(args) > 3 and args[3] is not None) or self.storage(args[0]).frozen:
            raise UncapturableError("as_strided addresses an input's storage directly")

    def define(self, tensor: torch.Tensor, contents: Node) -> Storage:
        if tensor.device.type == "cuda" and self.device.type != "cuda":
            raise OtherDeviceError(tensor.device)
        storage = Storage(contents, layout_of(tensor).extent, self.is_native(tensor))
        views = self._storages.setdefault(_address(tensor), {})
        views[tensor.dtype] = storage
        for view in views.values() if len(views) > 1 else ():
            view.frozen = "a tensor that is also viewed as another dtype"
        self._alive.append(tensor)
        return storage

    def assign(self, tensor: torch.Tensor, value: Array) -> None:
        """Gives a new or an existing tensor a value of its shape."""
        layout = layout_of(tensor)
        if value.dtype != tensor.dtype:
            value = Array(value.node.to(tensor.dtype), value.layout)
        if not self.has(tensor):
            self.define(tensor, self.graph.constant(0, tensor.dtype).expand((layout.extent,)))
        self.storage(tensor).write(layout, value)

    def define_known(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if tensor.dtype not in DTYPE_NAMES:
            raise UncapturableError(f"the model makes a {tensor.dtype} scalar")
        with unset_fake_temporarily():
            number = value.item()
        self.define(tensor, self.graph.constant(number, tensor.dtype)).known = value

    def compute_known(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def real(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            known = self.storage(leaf).known
            assert known is not None
            return known.expand(tuple(map(int, leaf.shape)))

        with unset_fake_temporarily():
            args, kwargs = map_leaves(real, (args, kwargs))
            return func(*args, **kwargs)

    def add_input(self, real: torch.Tensor, number: int, sizes: Any = None) -> torch.Tensor:
        """The fake that stands for a real tensor. `sizes` are a symbolic shape and strides."""
        if id(real) not in self._fakes:
            shape, strides = sizes or (real.shape, real.stride())
            fake = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
            layout = layout_of(fake)
            alignment = alignment_of(real)
            if alignment < real.element_size():
                raise UncapturableError("a tensor's address is no multiple of its element's size")
            by_value = (
                self.device.type == "cuda"
                and real.is_cpu
                and real.dtype in DTYPE_NAMES
                and isinstance(layout.extent, int)
                and 0 < layout.extent * real.element_size() <= _MOST_BYTES_BY_VALUE
            )
            node = self.graph.add(
                "input",
                real.dtype,
                (layout.extent,),
                attributes=f"align={real.element_size()} by_value"
                if by_value
                else f"align={alignment}",
                opaque=not (by_value or self.is_native(real)),
            )
            storage = self.define(fake, node)
            storage.input, storage.tensor_number = node, number
            storage.alignment, storage.by_value = alignment, by_value
            if not (storage.native and layout.is_dense):
                storage.frozen = "an input that has gaps, or that kernels cannot read"
            self._inputs.append((storage, number, layout))
            self._fakes[id(real)] = fake
            self._alive.append(real)
        return self._fakes[id(real)]

    def fake(self, leaf: Any) -> Any:
        """Parameters and other tensors of the model become inputs when first used."""
        if not isinstance(leaf, torch.Tensor) or isinstance(leaf, FakeTensor):
            return leaf
        if id(leaf) in self._fakes:
            return self._fakes[id(leaf)]
        if _native.fingerprint(leaf) is None:
            raise UncapturableError(f"the model uses an unusual tensor ({type(leaf).__name__})")
        # PyTorch gives a view the real tensor's version counter, which an inference tensor refuses.
        with (
            torch.inference_mode(False)
            if torch.is_inference_mode_enabled()
            else contextlib.nullcontext()
        ):
            return self.add_input(leaf, self._argument_count + self._watcher.bind(leaf))

    def lift(self, literal: torch.Tensor) -> torch.Tensor:
        """What torch.tensor() made: a constant, which each call is to get anew."""
        if literal.dim():
            fake: torch.Tensor = self.fake(literal)
            self.storage(fake).input = None
            del self._fakes[id(literal)]
            return fake
        fake = torch.empty((), dtype=literal.dtype, device=literal.device)
        self.define_known(fake, literal)
        return fake

    def output(self, tensor: torch.Tensor) -> Viewed | torch.Tensor:
        tensor = self.fake(tensor)
        storage, layout = self.storage(tensor), layout_of(tensor)
        if storage.input:
            return Viewed("tensor", storage.tensor_number, layout)
        if storage.known is not None and not storage.native and not tensor.dim():
            return storage.known
        if storage not in self._outputs:
            self._outputs[storage] = self.graph.output(storage.contents)
        return Viewed("output", self._outputs[storage], layout)

    def write_back(self) -> list[Input]:
        """Adds the writes to the inputs that the model changed, and lists all the inputs."""
        for storage, _, _ in self._inputs:
            for target in storage.written if storage.input else ():
                assert storage.input
                operands = [storage.input, storage.contents.view(target)]
                self.graph.add("write", storage.input.dtype, target.shape, operands, window(target))
        return [
            Input(number, layout, bool(storage.input and storage.written))
            for storage, number, layout in self._inputs
        ]
