"""A call's peak of GPU memory, beside eager's."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

import fusewright
from common import GPU
from suite_cases import BF16, CASES, F32, Case, vision

VISION = "alexnet densenet121 densenet201 googlenet inception_v3 mobilenet_v2 mobilenet_v3_large \
regnet_y_800mf resnet18 resnext50_32x4d shufflenet_v2_x1_0 squeezenet1_1 swin_t vgg16"
MODELS = {name: case for name, case in CASES.items() if case.batch > 1 and not case.trains}
MODELS |= {f"{name}-f32-b10": Case(vision(name), 10, F32, 1) for name in VISION.split()}
MODELS |= {"densenet201-bf16-b64": Case(vision("densenet201"), 64, BF16, 1, channels_last=True)}


def peak_of(call, inputs):
    """Of a second call, whose launches are plain: PyTorch does not count what a graph reuses."""
    torch.cuda.reset_peak_memory_stats()
    call(*inputs)
    return torch.cuda.max_memory_allocated()


@torch.no_grad()
def _peaks(name):
    """Over the weights, the inputs and what the libraries keep."""
    model, inputs = MODELS[name].load(GPU)
    model(*inputs)
    held = torch.cuda.memory_allocated()
    eager, fused = peak_of(model, inputs), fusewright.fuse(model)
    fused(*inputs)
    return [eager - held, peak_of(fused, inputs) - held]


def memory():
    rows = [["peak memory", "eager", "fused", "over eager's"]]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(os.cpu_count(), context, max_tasks_per_child=1) as pool:
        for name, (eager, fused) in zip(MODELS, pool.map(_peaks, MODELS), strict=True):
            sizes = (f"{peak / 1e6:.0f} MB" for peak in (eager, fused))
            rows.append([name, *sizes, f"{fused / eager:.2f}x"])
    return rows
