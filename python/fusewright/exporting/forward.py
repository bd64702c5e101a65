"""A plan's steps as the body of a Python method. calls.py does the same with closures."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterator
from typing import Any

import torch

from fusewright import _native
from fusewright.capture.records import Blank, Capture, Changed, Viewed
from fusewright.capture.session import Request
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Varying, at
from fusewright.core.task_files import TaskError
from fusewright.exporting.launchers import KernelStep, draw_names, launcher, own_buffers
from fusewright.runtime.calls import BufferLayouts
from fusewright.runtime.plans import Plan

_MOST_CONSTANT_ELEMENTS = 4096
_MOST_DEPTH = 16


def comment(text: str) -> str:
    return "# " + ascii(" ".join(text.split()))[1:-1]


def _member(owner: str, name: str) -> str:
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{owner}.{name}" if is_plain and name[:2] != "__" else f"getattr({owner}, {name!r})"


def _places(node: Any, path: str, depth: int = 0) -> Iterator[tuple[Any, str]]:
    """Each leaf of a module or a container, with an expression for it."""
    if isinstance(node, torch.nn.Module):
        own = {name: value for name, value in vars(node).items() if name[:1] != "_"}
        named = node._parameters | node._buffers | node._modules | own
        children = [(child, _member(path, name)) for name, child in named.items()]
    elif isinstance(node, dict | list | tuple):
        items = node.items() if isinstance(node, dict) else enumerate(node)
        children = [(x, f"{path}[{key!r}]") for key, x in items if isinstance(key, str | int)]
    else:
        yield node, path
        return
    for child, place in children if depth < _MOST_DEPTH else ():
        yield from _places(child, place, depth + 1)


class Forward(BufferLayouts):
    def __init__(self, request: Request, capture: Capture, plan: Plan, *, on_gpu: bool) -> None:
        super().__init__(capture, plan)
        self.sizes = capture.sizes
        self._on_gpu, self._made = on_gpu, set(range(len(capture.inputs)))
        self.lines: list[str] = []
        # Each kernel's source with its launcher, and how many arguments that takes.
        self.kernels: list[tuple[str, int]] = []
        self._counters: dict[int, str] = {}
        self._write_inputs(request)
        workspace = at(plan.workspace_bytes, self.sizes)
        self._workspace = "workspace.data_ptr()" if workspace else "0"
        if workspace:
            self.lines.append(
                f"workspace = torch.empty({workspace}, dtype=torch.uint8, device=device)"
            )
        writers: dict[str, Any] = {
            "kernel": self._kernel,
            "external": self._external,
            "seed": self._seed,
        }
        for kind, details, ended in _native.launches(plan.handle, self.sizes):
            writers[kind](details)
            if names := [f"b{number}" for number in ended if number in self._made]:
                self.lines.append(f"del {', '.join(names)}")
        self._write_outputs()

    def _write_inputs(self, request: Request) -> None:
        arguments = list(_places(request.args, "inputs"))
        places = {
            id(x): path for x, path in reversed([*arguments, *_places(request.target, "self")])
        }
        self._bound = request.check(self.capture.checklist) or []
        tensors = {n: x for n, x in enumerate(self._bound) if isinstance(x, torch.Tensor)}
        self._given = {n: places.get(id(x)) or self._constant(x) for n, x in tensors.items()}
        self._places = {id(x): self._given[n] for n, x in tensors.items()}
        here = (self._given[n] for n, x in tensors.items() if x.device == self.capture.device)
        first = next((path for path in here if not path.startswith("torch.")), None)
        self.lines.append(f"device = {first}.device" if first else self._fixed_device())
        for value, path in arguments:
            if not isinstance(value, torch.Tensor):
                said = f"the kernels are made for {path} = {value!r}"
                self.lines += [
                    f"if {path} != {self._value(value)}:",
                    f"    raise ValueError({said!r})",
                ]
        for number, item in enumerate(self.capture.inputs):
            x = tensors[item.tensor_number]
            form = f"{x.dtype}, {tuple(x.shape)}, {x.stride()}"
            self.lines.append(f"b{number} = laid_out({self._given[item.tensor_number]}, {form})")

    def _fixed_device(self) -> str:
        index = ", torch.cuda.current_device()" if self._on_gpu else ""
        return f"device = torch.device({'cuda' if self._on_gpu else 'cpu'!r}{index})"

    def _constant(self, tensor: torch.Tensor) -> str:
        if tensor.numel() > _MOST_CONSTANT_ELEMENTS:
            raise TaskError(
                f"cannot export a tensor of shape {tuple(tensor.shape)} that is neither an input "
                "nor the model's: make it a buffer"
            )
        where = ", device=device" if tensor.device == self.capture.device and tensor.dim() else ""
        return f"torch.tensor({self._value(tensor.tolist())}, dtype={tensor.dtype}{where})"

    def _buffer(self, number: int) -> str:
        if number not in self._made and (allocation := self.allocation(number, self.sizes)):
            self.lines.append(f"b{number} = {self._empty(*allocation)}")
        self._made.add(number)
        return f"b{number}"

    @staticmethod
    def _empty(shape: Any, strides: Any, dtype: torch.dtype) -> str:
        return (
            f"torch.empty_strided({tuple(shape)}, {tuple(strides)}, dtype={dtype}, device=device)"
        )

    def _view(self, tensor: str, layout: Layout, natural: Layout | None) -> str:
        shape, strides, offset = layout.at(self.sizes)
        viewed = f"view_of({tensor}, {tuple(shape)}, {tuple(strides)}, {offset})"
        return tensor if layout == natural else viewed

    def _tensor(self, leaf: Viewed | Blank | Changed, buffers: list[int]) -> str:
        if isinstance(leaf, Viewed) and leaf.source == "tensor":
            [number] = (
                n for n, x in enumerate(self.capture.inputs) if x.tensor_number == leaf.number
            )
            given = self._given[leaf.number]
            is_whole = leaf.layout == self.layouts[number]
            return given if is_whole else self._view(f"b{number}", leaf.layout, None)
        if isinstance(leaf, Viewed):
            number = buffers[leaf.number]
            return self._view(self._buffer(number), leaf.layout, self.layouts[number])
        shape, strides, _ = leaf.layout.at(self.sizes)
        if isinstance(leaf, Blank):
            return self._empty(shape, strides, leaf.dtype)
        source = self._value(leaf.operand, buffers)
        if not isinstance(leaf.operand, Blank):
            source = f"{source}.new_empty_strided({tuple(shape)}, {tuple(strides)}).copy_({source})"
        self._changed.append(f"changed{len(self._changed)}")
        self.lines.append(f"{self._changed[-1]} = {source}")
        return self._changed[-1]

    def _value(self, leaf: Any, buffers: list[int] | None = None) -> str:
        if isinstance(leaf, Viewed | Blank | Changed):
            return self._tensor(leaf, buffers or [])
        if isinstance(leaf, torch.Tensor):
            return self._places.get(id(leaf)) or self._constant(leaf)
        if isinstance(leaf, list | tuple):
            items = ", ".join(self._value(item, buffers) for item in leaf)
            return f"[{items}]" if isinstance(leaf, list) else f"({items}{',' * (len(leaf) == 1)})"
        if isinstance(leaf, dict):
            pairs = (f"{self._value(key)}: {self._value(x, buffers)}" for key, x in leaf.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(leaf, torch.device):
            return "device" if leaf == self.capture.device else f"torch.device({str(leaf)!r})"
        if isinstance(leaf, float) and not math.isfinite(leaf):
            return f"float({str(leaf)!r})"
        plain = bool, int, float, complex, str, type(None), torch.dtype, torch.layout
        if isinstance(leaf, Varying) or type(leaf) in (*plain, torch.memory_format):
            return repr(at(leaf, self.sizes) if isinstance(leaf, Varying) else leaf)
        raise TaskError(f"cannot export a value of type {type(leaf).__name__}")

    def _seed(self, draws: list[tuple[int, int]]) -> None:
        total = 0
        for draw, blocks in draws:
            self._counters[draw] = f"counter{draws[0][0]}{f' + {total}' * bool(total)}"
            total += blocks
        if draws:
            self.lines.append(f"key, counter{draws[0][0]} = reserve_draws(device, {total})")

    def _kernel(self, details: tuple[Any, ...]) -> None:
        step, number = KernelStep(*details), len(self.kernels)
        kernel = self.plan.kernels[number]
        ops = ", ".join(dict.fromkeys(op.removeprefix("aten.") for op in kernel.ops))
        self.lines.append(comment(f"{kernel.name}: {ops or 'a copy'}"))
        arguments = [f"{self._buffer(n)}.data_ptr()" for n in own_buffers(step, self.plan)]
        arguments += [
            self._workspace,
            *draw_names(step)[:1],
            *map(self._counters.__getitem__, step.draws),
        ]
        arguments.append("stream_of(device)" if self._on_gpu else "torch.get_num_threads()")
        self.lines.append(f"check_launch(launch{number}({', '.join(arguments)}))")
        function = launcher(step, self.plan, self.sizes, on_gpu=self._on_gpu)
        self.kernels.append((f"{kernel.source.strip()}\n\n{function}", len(arguments)))

    def _external(self, number: int) -> None:
        step, operands, results = self.plan.externals[number]
        op: Any = step.op
        self.lines.append(comment(f"Left to PyTorch: {step.fallback.reason}"))
        self._changed: list[str] = []
        given = [self._value(leaf, operands) for leaf in step.args]
        given += [f"{name}={self._value(leaf, operands)}" for name, leaf in step.kwargs.items()]
        path = "torch.ops"
        for name in str(op).split("."):
            path = _member(path, name)
        call = f"{path}({', '.join(given)})"
        is_single = [str(each.type) for each in op._schema.returns] == ["Tensor"]
        made = f"[{call}]" if is_single else f"tree_leaves({call})"
        self.lines.append(f"made = {made}{''.join(f' + [{name}]' for name in self._changed)}")
        for (position, layout), buffer in zip(step.results, results, strict=True):
            shape, strides, _ = layout.at(self.sizes)
            form = f"made[{position}].dtype, {tuple(shape)}, {tuple(strides)}"
            conforms = buffer in self.reinterpreted
            value = f"laid_out(made[{position}], {form})" if conforms else f"made[{position}]"
            self.lines.append(f"b{buffer} = {value}")
            self._made.add(buffer)

    def _write_outputs(self) -> None:
        for number, item in enumerate(self.capture.inputs):
            if item.written:
                given = self._given[item.tensor_number]
                self.lines += [f"if b{number} is not {given}:", f"    {given}.copy_(b{number})"]
        if self.capture.has_effects:
            raise TaskError("cannot export a model that changes Python objects")
        result = self.capture.result(self._bound)
        self.lines.append(f"return {self._value(result, self.plan.outputs)}")
