"""The C function that launches an exported kernel."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from fusewright.core.sizes import Sizes
from fusewright.runtime.plans import Plan


class Launch(NamedTuple):
    entry: str
    blocks: int
    splits: int
    threads: int
    shared_bytes: int
    has_large_clusters: bool


class TensorMap(NamedTuple):
    # The buffer's place among the kernel's.
    buffer: int
    element_bytes: int
    rounds: bool
    # The rest count elements.
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    # For each axis of a convolution's space: its stride, and its lower and upper corners.
    windows: list[tuple[int, int, int]]


class KernelStep(NamedTuple):
    """As binding/launches.c describes it."""

    # Each buffer's number, its offset if it is in the workspace, and its bytes if it goes by value.
    buffers: list[tuple[int, int, int]]
    draws: list[int]
    scratch_offset: int
    # The fields of a Launch, for each.
    launches: list[tuple[Any, ...]]
    # The fields of a TensorMap, for each.
    maps: list[tuple[Any, ...]]
    is_threaded: bool


def own_buffers(step: KernelStep, plan: Plan) -> list[int]:
    """Those that are tensors, and so the launcher's first parameters."""
    numbers = (number for number, _, _ in step.buffers)
    return [n for n in dict.fromkeys(numbers) if plan.buffers[n].kind != "workspace"]


def _filled(step: KernelStep, plan: Plan, sizes: Sizes) -> list[str]:
    lines = ["fw_arguments a = {0};", *(f"a.batch = {batch};" for batch in sizes)]
    lines.append(f"a.partials = workspace + {step.scratch_offset};")
    for place, (number, offset, by_value) in enumerate(step.buffers):
        field, in_workspace = f"a.buffer{place}", plan.buffers[number].kind == "workspace"
        address = f"(workspace + {offset})" if in_workspace else f"b{number}"
        lines.append(
            f"memcpy({field}, {address}, {by_value});"
            if by_value
            else f"{field} = (__typeof__({field})){address};"
        )
    for place, draw in enumerate(step.draws):
        lines.append(f"a.stream{place}.key = key, a.stream{place}.counter = counter{draw};")
    return lines


def _braced(numbers: Iterable[int]) -> str:
    return f"{{{', '.join(map(str, numbers))}}}"


def _encoded(place: int, matrices: TensorMap) -> str:
    """As src/runtime/cuda.c does."""
    kind = "TFLOAT32" if matrices.rounds else {2: "UINT16", 4: "FLOAT32"}[matrices.element_bytes]
    strides = (stride * matrices.element_bytes for stride in matrices.strides)
    if matrices.windows:
        steps, lower, upper = zip(*matrices.windows, strict=True)
        mode, steps = "Im2col", (1, *steps, 1)
        arrays = f"const int lower[] = {_braced(lower)}, upper[] = {_braced(upper)}"
        box = f"lower, upper, {matrices.box[0]}, {matrices.box[1]}"
    else:
        mode, steps = "Tiled", (1,) * len(matrices.box)
        arrays, box = f"const cuuint32_t box[] = {_braced(matrices.box)}", "box"
    return (
        f"{{ static decltype(&cuTensorMapEncode{mode}) encode; "
        f'if (!encode && cudaGetDriverEntryPointByVersion("cuTensorMapEncode{mode}", '
        "(void **)&encode, 12000, cudaEnableDefault)) return cudaGetLastError(); "
        f"const cuuint64_t extents[] = {_braced(matrices.extents)}, "
        f"strides[] = {_braced(strides)}; const cuuint32_t steps[] = {_braced(steps)}; {arrays}; "
        f"if (encode((CUtensorMap *)&maps.items[{place}], CU_TENSOR_MAP_DATA_TYPE_{kind}, "
        f"{len(steps)}, a.buffer{matrices.buffer} + {matrices.offset}, extents, strides, {box}, "
        "steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, "
        "CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) "
        "return cudaErrorInvalidValue; }"
    )


def _tensor_maps(step: KernelStep) -> list[str]:
    encoded = (_encoded(place, TensorMap(*fields)) for place, fields in enumerate(step.maps))
    return ["alignas(CUtensorMap) tensor_maps maps;", *encoded]


def _launched(place: int, launch: Launch, arguments: str, *, on_gpu: bool) -> list[str]:
    lines = [f"a.launch = {place}, a.splits = {launch.splits};"]
    if not on_gpu:
        return [*lines, f"{launch.entry}(&a);"]
    if shared := launch.shared_bytes:
        limit = "cudaFuncAttributeMaxDynamicSharedMemorySize"
        lines.append(f"cudaFuncSetAttribute({launch.entry}, {limit}, {shared});")
    if launch.has_large_clusters:
        permit = "cudaFuncAttributeNonPortableClusterSizeAllowed"
        lines.append(f"cudaFuncSetAttribute({launch.entry}, {permit}, 1);")
    grid = f"dim3({launch.blocks}, {launch.splits}), {launch.threads}, {shared}, stream"
    return [*lines, f"{launch.entry}<<<{grid}>>>({arguments});"]


def launcher(step: KernelStep, plan: Plan, sizes: Sizes, *, on_gpu: bool) -> str:
    parameters = [*(f"void *b{number}" for number in own_buffers(step, plan)), "char *workspace"]
    parameters += [f"fw_u64 {name}" for name in draw_names(step)]
    lines = _filled(step, plan, sizes)
    if on_gpu:
        head, last, status = 'extern "C"', "cudaStream_t stream", "cudaGetLastError()"
    else:
        head, last, status = (
            '__attribute__((visibility("default")))',
            "fw_i64 threads",
            "(int)fault",
        )
        lines += ["fw_i64 fault = 0;", "a.fault = &fault;"]
        lines.append(f"a.threads = {'threads' if step.is_threaded else 1};")
    if step.maps:
        head = f"#include <cuda.h>\n{head}"
        lines += _tensor_maps(step)
    for place, fields in enumerate(step.launches):
        lines += _launched(place, Launch(*fields), "a, maps" if step.maps else "a", on_gpu=on_gpu)
    lines.append(f"return {status};")
    body = "".join(f"    {line}\n" for line in lines)
    return f"{head} int fw_launch({', '.join([*parameters, last])}) {{\n{body}}}\n"


def draw_names(step: KernelStep) -> list[str]:
    return ["key", *(f"counter{draw}" for draw in step.draws)] if step.draws else []
