"""The convolution skeleton's targets."""

import functools
import math
import statistics

import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from common import CPU, GPU, against, checked, kernelbench_paths, launches, load, row, runners
from fusewright.checking import timing
from fusewright.core import task_files
from fusewright.runtime.plans import Plan, Preference

# An H100's float32 multiply-adds a second, without tensor cores.
FLOAT32_PEAK = 132 * 128 * 1.98e9
MOST_INPUT_CHANNELS = 16


class SmoothHead(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.upsample, self.pool = head.upsample, head.pool

    def forward(self, volume):
        return F.gelu(self.pool(self.upsample(volume))).logsumexp(1)


def variants():
    """voxel_head, then the same chain with one thing changed."""
    yield "voxel_head", load("voxel_head", GPU)
    for name, counts in (("in_channels", (1, 4)), ("out_channels", (8, 21, 32))):
        for count in counts:
            yield f"{name} {count}", load("voxel_head", GPU, **{name: count})
    yield "15x33x47", load("voxel_head", GPU, depth=15, height=33, width=47)
    task = load("voxel_head", GPU)
    task.model.upsample = nn.ConvTranspose3d(3, 16, 4, stride=2, padding=1, device=GPU)
    yield "kernel 4", task
    task = load("voxel_head", GPU)
    task.model.pool = nn.AvgPool3d(2)
    yield "average pooling", task
    task = load("voxel_head", GPU)
    yield "GELU, logsumexp", task_files.Task(SmoothHead(task.model), task.inputs)


def convolution_of(model):
    return next(m for m in model.modules() if isinstance(m, nn.modules.conv._ConvNd))


def share_of_peak(task, seconds):
    """The convolution's multiply-adds, as eager does them, over the float32 peak."""
    layer, [x] = convolution_of(task.model), task.inputs
    positions = (x if layer.transposed else layer(x[:1])).shape[2:]
    products = len(x) * math.prod(positions) * layer.weight.numel()
    return f"{100 * products / seconds / FLOAT32_PEAK:.0f}%"


def beside_peers(task, device, *, strict=True):
    torch.compiler.reset()
    fused = checked(task.model, task.inputs, strict=strict)
    models = {"eager": task.model, "compile": torch.compile(task.model), "fused": fused}
    return timing.call_times(runners(task.inputs, **models), device), fused


def extra_bytes(fused, inputs):
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), fused(*inputs)
    kept = torch.cuda.memory_allocated() - before
    assert kept >= result.nbytes
    return torch.cuda.max_memory_allocated() - before - kept


def voxel():
    heading = ["call", "eager", "compile", "fused", "kernels", "extra bytes", "of peak"]
    rows = [[*heading, "vs compile", "target", ""]]
    for label, task in variants():
        times, fused = beside_peers(task, GPU)
        facts = [launches(task.model, task.inputs), str(extra_bytes(fused, task.inputs))]
        facts.append(share_of_peak(task, times["fused"]))
        verdict = against(times["compile"] / times["fused"], 30 if label == "voxel_head" else 10)
        rows.append([*row(label, times, *times), *facts, *verdict])
    return rows


def cpu_voxel():
    times, _ = beside_peers(load("voxel_head", CPU, batch=4), CPU)
    ratio = min(times["eager"], times["compile"]) / times["fused"]
    heading = [f"CPU call, {torch.get_num_threads()} threads", *times, "vs faster", "target", ""]
    return [heading, [*row("voxel_head, batch 4", times, *times), *against(ratio, 15)]]


def kernelbench_problems():
    for path in kernelbench_paths(2).values():
        if "Conv" in path.name and "Norm" not in path.read_text(encoding="utf-8"):
            task = task_files.load(path, GPU, {})
            if convolution_of(task.model).in_channels <= MOST_INPUT_CHANNELS:
                yield path.stem[:40], task


def kernelbench():
    heading = ["KernelBench level 2", "eager", "compile", "fused", "convolves", "of peak"]
    rows, ratios = [[*heading, "vs compile", "target", ""]], []
    for label, task in kernelbench_problems():
        times, _ = beside_peers(task, GPU, strict=False)
        ratios.append(times["compile"] / times["fused"])
        owner = "cuDNN" if fusewright.explain(task.model, *task.inputs).library else "kernel"
        facts = [owner, share_of_peak(task, times["fused"]), f"{ratios[-1]:.2f}x", "", ""]
        rows.append([*row(label, times, *times), *facts])
    return [*rows, ["geometric mean", *[""] * 5, *against(statistics.geometric_mean(ratios), 3)]]


def choice_cases(device):
    """Each family at channel counts on both sides of where the library starts to win."""
    batch = 64 if device == GPU else 4
    last, pooled = torch.channels_last, nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    for given in (4, 16, 32, 64):
        families = {
            "1d": (nn.Conv1d(given, 32, 5), nn.ReLU(), (8192,)),
            "2d": (nn.Conv2d(given, 64, 3, padding=1), nn.ReLU(), (96, 96)),
            "2d, pooled": (nn.Conv2d(given, 32, 3), pooled, (130, 130)),
            "2d, channels last": (nn.Conv2d(given, 32, 3), pooled, (130, 130)),
            "2d, small": (nn.Conv2d(given, 32, 3, padding=1), pooled, (14, 14)),
            "2d, transposed": (nn.ConvTranspose2d(given, 32, 4, 2, 1), nn.Tanh(), (64, 64)),
            "2d, depthwise": (nn.Conv2d(given, given, 3, groups=given), nn.ReLU(), (130, 130)),
            "3d": (nn.Conv3d(given, 16, 3), nn.Softmax(1), (12, 34, 34)),
        }
        for name, (layer, tail, space) in families.items():
            x = torch.randn(batch, given, *space, device=device)
            x = x.contiguous(memory_format=last) if "last" in name else x
            yield f"{name}, {given} channels", nn.Sequential(layer, tail).to(device), x


def forced(model, x, preference):
    Plan.preference = preference
    fused = checked(model, [x], strict=False)
    in_library = bool(fusewright.explain(model, x).library)
    Plan.preference = Preference.FASTER
    return fused, in_library


def choice(device):
    rows = [["cost rule, call", "kernel", "library", "chosen", "loss", "target", ""]]
    for label, model, x in choice_cases(device):
        chosen, in_library = forced(model, x, Preference.FASTER)
        other, also = forced(model, x, Preference.KERNELS if in_library else Preference.LIBRARY)
        if in_library and also:
            continue
        names = ("library", "kernel") if in_library else ("kernel", "library")
        times = timing.call_times(runners([x], **{names[0]: chosen, names[1]: other}), device)
        loss = 100 * (times[names[0]] / min(times.values()) - 1)
        verdict = [f"{loss:.0f}%", "5%", "met" if loss <= 5 else "MISSED"]
        rows.append([*row(label, times, "kernel", "library"), names[0], *verdict])
    return rows


GPU_SECTIONS = {
    "voxel": voxel,
    "choice": functools.partial(choice, GPU),
    "kernelbench": kernelbench,
}
CPU_SECTIONS = {"cpu-voxel": cpu_voxel, "cpu-choice": functools.partial(choice, CPU)}
