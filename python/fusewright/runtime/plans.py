"""A compiled plan, as the C library describes it."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import torch

from fusewright import _native
from fusewright.capture.records import Capture, External, Fallback, Origin
from fusewright.core.graph import DTYPE_NAMES
from fusewright.core.sizes import Size, Sizes, at, polynomial
from fusewright.core.targets import preload_nvrtc
from fusewright.runtime import cpu_products
from fusewright.runtime.known_ops import is_well_known
from fusewright.runtime.libraries import LibraryCall, as_external

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class Kernel(NamedTuple):
    """One generated kernel, and the ATen ops that it does."""

    name: str
    ops: list[str]
    source: str
    # More than one if the kernel splits long rows among blocks, or prepares a product's operands.
    launches: int
    # The compiler's account of registers and spills.
    notes: str
    # Of the result of its last op.
    shape: tuple[int, ...]
    # The paths to the modules whose ops it does.
    modules: list[str]


class Buffer(NamedTuple):
    kind: str
    dtype: torch.dtype | None
    elements: Size
    # In bytes, if it lies in the workspace.
    offset: Size
    is_read_from_c: bool


class Step(NamedTuple):
    """An external step that the plan kept, with the buffers of its operands and of its results."""

    external: External
    operands: list[int]
    results: list[int]


class Preference(enum.IntEnum):
    """Who does a convolution or a matmul, as in src/skeletons/skeleton.h."""

    FASTER, KERNELS, LIBRARY, TENSOR_CORES = range(4)
    NETWORKS, IMPLICIT_GEMM, STREAMING, CHANNELS_LAST = range(4, 8)


def _kernel(name: str, origins: list[Origin], details: list[Any], sizes: Sizes) -> Kernel:
    source, launches, notes = details
    shape = tuple(at(size, sizes) for size in origins[-1].shape) if origins else ()
    modules = list(dict.fromkeys(origin.module for origin in origins if origin.module))
    return Kernel(name, [origin.op for origin in origins], source, launches, notes, shape, modules)


class Plan:
    # Tests and benchmarks of the cost rule overrule it here.
    preference = Preference.FASTER

    def __init__(
        self,
        capture: Capture,
        sizes: Sizes,
        inspected: tuple[int, int, int] | None = None,
        *,
        compiles: bool = True,
        hosts_libraries: bool = False,
    ) -> None:
        """With `inspected`, a Gpu or zeros for the CPU, the plan is compiled but cannot run.

        With `hosts_libraries`, PyTorch makes every call of a library, as in an exported candidate.
        """
        gpu = capture.device.index if capture.device.type == "cuda" else -1
        if gpu >= 0 or (inspected and inspected[0]):
            preload_nvrtc()
        lends = not hosts_libraries and all(is_well_known(x.op) for x in capture.externals)
        self.handle, kernels, externals, buffers, outputs, workspace, compiled = _native.compile(
            capture.text, gpu, sizes, inspected, self.preference, compiles, hosts_libraries, lends
        )
        self.kernels = [
            _kernel(name, [capture.origins[origin] for origin in sorted(origins)], rest, sizes)
            for name, origins, *rest in kernels
        ]
        # What PyTorch runs, by its number; what has no translation; and the calls of libraries.
        self.externals: dict[int, Step] = {}
        self.untranslated: list[External] = []
        self.library: list[Fallback] = []
        self.calls_from_c = False
        self._replaces_ops = gpu < 0 and not (inspected or hosts_libraries)
        for described in externals:
            self._add_external(capture, *described)
        self.buffers = [
            Buffer(
                kind, _DTYPES.get(dtype), polynomial(elements), polynomial(offset), is_read_from_c
            )
            for kind, dtype, elements, offset, is_read_from_c in buffers
        ]
        self.outputs: list[int] = outputs
        self.workspace_bytes = polynomial(workspace)
        self.compiled_count: int = compiled

    def _add_external(
        self,
        capture: Capture,
        number: int,
        is_hosted: bool,
        operands: list[int],
        results: list[int],
        library: Any,
    ) -> None:
        if library is None:
            external = capture.externals[number]
            self.externals[number] = Step(external, operands, results)
            if external.is_library:
                self.library.append(external.fallback)
            else:
                self.untranslated.append(external)
            return
        call = LibraryCall(*library)
        self.library.append(call.described(capture.origins[call.origin]))
        self.calls_from_c |= not is_hosted
        if is_hosted:
            external = as_external(call, capture.origins[call.origin])
            op = cpu_products.fastest_op(external) if self._replaces_ops else external.op
            self.externals[number] = Step(external._replace(op=op), operands, results)

    def serves(self, sizes: Sizes) -> bool:
        return _native.serves(self.handle, sizes)
