"""The C function that launches an exported kernel."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.runtime.plans import Kernel, Plan


class Launch(NamedTuple):
    """As binding/launches.c describes it."""

    # Each buffer's number, its offset if it is in the workspace, and its bytes if it goes by value.
    buffers: list[tuple[int, int, int]]
    draws: list[int]
    partials_offset: int
    # For each launch.
    splits: list[int]
    blocks: int
    block_threads: int
    shared_bytes: int
    is_threaded: bool


def own_buffers(launch: Launch, plan: Plan) -> list[int]:
    """Those that are tensors, and so the launcher's first parameters."""
    numbers = (number for number, _, _ in launch.buffers)
    return [n for n in dict.fromkeys(numbers) if plan.buffers[n].kind != "workspace"]


def _filled(launch: Launch, plan: Plan, batch: int) -> list[str]:
    lines = ["fw_arguments a = {0};", f"a.batch = {batch};"]
    lines.append(f"a.partials = workspace + {launch.partials_offset};")
    for place, (number, offset, by_value) in enumerate(launch.buffers):
        field, in_workspace = f"a.buffer{place}", plan.buffers[number].kind == "workspace"
        address = f"(workspace + {offset})" if in_workspace else f"b{number}"
        lines.append(
            f"memcpy({field}, {address}, {by_value});"
            if by_value
            else f"{field} = (__typeof__({field})){address};"
        )
    for place, draw in enumerate(launch.draws):
        lines.append(f"a.stream{place}.key = key, a.stream{place}.counter = counter{draw};")
    return lines


def _loop(launch: Launch, call: str) -> list[str]:
    return [
        f"static const unsigned splits[] = {{{', '.join(map(str, launch.splits))}}};",
        f"for (a.launch = 0; a.launch < {len(launch.splits)}; a.launch++) {{",
        "    a.splits = splits[a.launch];",
        f"    {call};",
        "}",
    ]


def launcher(kernel: Kernel, launch: Launch, plan: Plan, batch: int, *, on_gpu: bool) -> str:
    parameters = [*(f"void *b{number}" for number in own_buffers(launch, plan)), "char *workspace"]
    parameters += [f"fw_u64 {name}" for name in draw_names(launch)]
    lines, name = _filled(launch, plan, batch), kernel.name
    if on_gpu:
        head, last = 'extern "C"', "cudaStream_t stream"
        if shared := launch.shared_bytes:
            limit = "cudaFuncAttributeMaxDynamicSharedMemorySize"
            lines.append(f"cudaFuncSetAttribute({name}, {limit}, {shared});")
        grid = f"dim3({launch.blocks}, splits[a.launch]), {launch.block_threads}, {shared}, stream"
        lines += [*_loop(launch, f"{name}<<<{grid}>>>(a)"), "return cudaGetLastError();"]
    else:
        head, last = '__attribute__((visibility("default")))', "fw_i64 threads"
        lines += ["fw_i64 fault = 0;", "a.fault = &fault;"]
        lines.append(f"a.threads = {'threads' if launch.is_threaded else 1};")
        lines += [*_loop(launch, f"{name}(&a)"), "return (int)fault;"]
    body = "".join(f"    {line}\n" for line in lines)
    return f"{head} int fw_launch({', '.join([*parameters, last])}) {{\n{body}}}\n"


def draw_names(launch: Launch) -> list[str]:
    return ["key", *(f"counter{draw}" for draw in launch.draws)] if launch.draws else []
