"""The storages of one trace, and the fake tensors that view them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from fusewright import _native
from fusewright.capture.python.state import State
from fusewright.capture.records import Input, Viewed
from fusewright.capture.settings import Settings
from fusewright.core.errors import UncapturableError, UnsupportedError
from fusewright.core.graph import DTYPE_NAMES, Graph, Node, window
from fusewright.core.layouts import Layout
from fusewright.core.storage import Array, Storage
from fusewright.core.symbols import layout_of
from fusewright.core.trees import map_leaves

VECTOR_BYTES = 16
# A CPU tensor this small reaches a GPU's kernel among its arguments.
_MOST_BYTES_BY_VALUE = 64
# The fingerprint of whatever kernels cannot read.
_UNUSUAL = _native.fingerprint(None)


class OtherDeviceError(Exception):
    """The model works on a GPU, though its arguments are not on one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device


def alignment_of(tensor: torch.Tensor) -> int:
    """In bytes, up to the most that matters to a kernel."""
    address = tensor.data_ptr() | VECTOR_BYTES
    return address & -address


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is a strided CPU or CUDA tensor, of no subclass and of rank 8 or less."""
    return _native.fingerprint(tensor) != _UNUSUAL and (tensor.is_cpu or tensor.is_cuda)


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Memory:
    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        state: State,
        settings: Settings,
        fake_mode: FakeTensorMode,
        *,
        is_moved: bool,
    ) -> None:
        """With `is_moved`, the plan is for copies of the tensors: on a GPU, or in a file."""
        self.graph = graph
        self._is_moved = is_moved
        self.device = device
        self.state, self._fake_mode = state, fake_mode
        # Reads one of PyTorch's settings, and makes the capture hold only while that stays.
        self.depend_on = settings.read
        # A storage that is also viewed as another dtype has an entry for each.
        self._storages: dict[int, dict[torch.dtype, Storage]] = {}
        # Each input's fake by the id of its real tensor, and the other way.
        self._fakes: dict[int, torch.Tensor] = {}
        self._reals: dict[int, torch.Tensor] = {}
        self._inputs: dict[Storage, tuple[torch.Tensor, Layout]] = {}
        self._outputs: dict[Storage, int] = {}
        # Tensors on NumPy's memory, each with what it held when the model made it.
        self._shared: dict[Storage, tuple[torch.Tensor, torch.Tensor]] = {}
        # Addresses and ids identify only while their owners live.
        self._alive: list[torch.Tensor] = []

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        """For making fakes that are no ops of the model's."""
        with _disable_current_modes(), self._fake_mode, torch._C.DisableTorchFunction():
            yield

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
        return id(tensor) in self._reals

    def real_of(self, value: Any) -> Any:
        """The tensor that an input's fake stands for. Anything else is itself."""
        return self._reals.get(id(value), value)

    def input_under(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The real tensor of which a fake is a view, if any."""
        with torch._C.DisableTorchFunction():
            is_view = isinstance(tensor, FakeTensor) and tensor._is_view()
            return self._reals.get(id(tensor._base)) if is_view else None

    def is_written(self, real: torch.Tensor) -> bool:
        return id(real) in self._fakes and bool(self.storage(self._fakes[id(real)]).written)

    def input_fakes(self) -> list[torch.Tensor]:
        return list(self._fakes.values())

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
        if tensor.device.type == "cuda" and torch.version.hip:
            raise UncapturableError("its GPU is not NVIDIA's", "use a CPU or an NVIDIA GPU")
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

    def note_resize(self, tensor: torch.Tensor) -> None:
        """An op has given its `out=` another shape, as composite ops have done to an empty one."""
        storage, extent = self.storage(tensor), layout_of(tensor).extent
        if storage.input or storage.length != 0:
            raise UncapturableError(
                "the model gives `out=` a tensor of another shape", "leave it out"
            )
        storage.length = extent
        if storage.native:
            storage.contents = self.graph.constant(0, tensor.dtype).expand((extent,))
        elif extent != 0:
            raise UncapturableError("the model resizes a tensor that kernels cannot read")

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

    def add_input(self, real: torch.Tensor, sizes: Any = None) -> torch.Tensor:
        """Makes the fake for a real tensor. `sizes` are a symbolic shape and strides."""
        number = self.state.tensor(real)
        if not is_plain(real):
            raise UncapturableError(
                f"the model uses a {type(real).__name__} that is not a plain strided CPU or CUDA "
                "tensor of rank 8 or less",
                "convert it beforehand",
            )
        shape, strides = sizes or (real.shape, real.stride())
        # A fake counts its versions, which an inference tensor refuses.
        with self.untraced(), torch.inference_mode(False):
            fake = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
            fake.requires_grad_(real.requires_grad)
        layout, alignment = layout_of(fake), alignment_of(real)
        alignment = max(alignment, real.element_size()) if self._is_moved else alignment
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
        self._inputs[storage] = fake, layout
        self._fakes[id(real)], self._reals[id(fake)] = fake, real
        return fake

    def copy_of(self, tensor: torch.Tensor, array: Array | None = None) -> torch.Tensor:
        """A new tensor with what this one holds, or once held. A broadcast stays one."""
        node, (shape, strides, offset) = array or self.array(tensor)
        moves = [stride != 0 for stride in strides]
        own = tuple(size if does else 1 for size, does in zip(shape, moves, strict=True))
        with self.untraced():
            sizes = [size if does else 1 for size, does in zip(tensor.shape, moves, strict=True)]
            copy = torch.empty(sizes, dtype=tensor.dtype, device=tensor.device)
            whole = copy.expand(tensor.shape)
        self.assign(copy, Array(node, Layout(own, strides, offset)))
        return whole

    def stand_in(self, leaf: Any) -> Any:
        """Parameters and other tensors of the model become inputs when first used."""
        if not isinstance(leaf, torch.Tensor) or isinstance(leaf, FakeTensor):
            return leaf
        if id(leaf) in self._fakes:
            return self._fakes[id(leaf)]
        with torch._C.DisableTorchFunction():
            return self.add_input(leaf)

    def stand_ins(self, tree: Any, reals: dict[int, torch.Tensor]) -> Any:
        """Replaces the real tensors among an op's arguments, and notes each by its fake's id."""
        if isinstance(tree, torch.Tensor):
            fake = self.stand_in(tree)
            reals[id(fake)] = tree
            return fake
        if type(tree) is dict:
            return {name: self.stand_ins(value, reals) for name, value in tree.items()}
        if isinstance(tree, slice):
            return slice(*self.stand_ins((tree.start, tree.stop, tree.step), reals))
        if not isinstance(tree, list | tuple):
            return tree
        items = [self.stand_ins(item, reals) for item in tree]
        if all(map(operator.is_, items, tree)):
            return tree
        return items if isinstance(tree, list) else tuple(items)

    def lift(self, literal: torch.Tensor) -> torch.Tensor:
        """What torch.tensor() or from_numpy() made: a constant, which each call is to get anew."""
        with unset_fake_temporarily():
            is_shared = not literal.untyped_storage().resizable()
            constant = literal.clone() if is_shared else literal
        if literal.dim():
            fake = self.add_input(constant)
            self.storage(fake).input = None
            del self._fakes[id(constant)], self._reals[id(fake)]
        else:
            fake = torch.empty((), dtype=literal.dtype, device=literal.device)
            self.define_known(fake, constant)
        if is_shared:
            self.storage(fake).frozen = "a tensor that shares a NumPy array's memory"
            self._shared[self.storage(fake)] = literal, constant
        return fake

    def output(self, tensor: torch.Tensor) -> Viewed | torch.Tensor:
        storage, layout = self.storage(tensor), layout_of(tensor)
        if storage in self._shared and self.state.arrays:
            raise UncapturableError("the model returns a NumPy array's memory", "clone it")
        if storage.input:
            return Viewed("tensor", storage.tensor_number, layout)
        if storage.known is not None and not storage.native and not tensor.dim():
            return storage.known
        if storage not in self._outputs:
            self._outputs[storage] = self.graph.output(storage.contents)
        return Viewed("output", self._outputs[storage], layout)

    def write_back(self) -> list[Input]:
        """Adds the writes to the inputs that the model changed, and lists all the inputs."""
        if any(
            now.numpy().tobytes() != then.numpy().tobytes() for now, then in self._shared.values()
        ):
            raise UncapturableError("the model changes a NumPy array that a tensor shares")
        inputs = []
        for storage, (fake, layout) in self._inputs.items():
            written = storage.written if storage.input else []
            for target in written:
                assert storage.input
                operands = [storage.input, storage.contents.view(target)]
                self.graph.add("write", storage.input.dtype, target.shape, operands, window(target))
            is_written = bool(written)
            inputs.append(
                Input(storage.tensor_number, layout, is_written, is_written and fake._version > 0)
            )
        return inputs
