"""The row-network skeleton's targets: forward passes, and whole training steps."""

import copy
import functools
import sys

import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from common import COMPILE_MODES, CPU, GPU, against, checked, launches, load, row, runners
from fusewright.checking import timing


class WideVAE(nn.Module):
    """784-400-20, with binary cross-entropy."""

    def __init__(self):
        super().__init__()
        self.encode, self.mean, self.log_variance = (
            nn.Linear(784, 400),
            nn.Linear(400, 20),
            nn.Linear(400, 20),
        )
        self.decode = nn.Sequential(
            nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784), nn.Sigmoid()
        )

    def forward(self, x):
        hidden = self.encode(x).relu()
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        rebuilt = self.decode(mean + torch.randn_like(mean) * (0.5 * log_variance).exp())
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
        return (F.binary_cross_entropy(rebuilt, x, reduction="sum") + divergence,)


def compared(label, times, target, *peers):
    best = min(peers, key=times.get)
    return [
        *row(label, times, "eager", best, "fused"),
        best,
        *against(times[best] / times["fused"], target),
    ]


HEADING = ["eager", "peer", "fused", "the peer", "vs peer", "target", ""]


def forward():
    rows = [["cvae forward", *HEADING]]
    for batch, modes in ((128, COMPILE_MODES), (65536, ["default"])):
        torch.compiler.reset()
        task = load("cvae", GPU, batch_size=batch)
        plain = {"eager": task.model, "fused": checked(task.model, task.inputs)}
        compiled = {mode: torch.compile(task.model, mode=mode) for mode in modes}
        label = f"batch {batch}, {launches(task.model, task.inputs)} kernel"
        calls = timing.call_times(runners(task.inputs, **plain, **compiled), GPU, rounds=21)
        device = timing.device_times(
            runners(task.inputs, **plain, default=compiled["default"]), GPU
        )
        rows.append(compared(f"{label}, call", calls, 5 if batch == 128 else 2, *modes))
        rows.append(compared(f"{label}, device", device, 4 if batch == 128 else 2, "default"))
    return rows


def usual_step(model, mode=None, **options):
    """With PyTorch's fused Adam, which is its fastest."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True, **options)
    forward = torch.compile(model, mode=mode) if mode else model

    @torch.enable_grad()
    def step(*inputs):
        optimizer.zero_grad()
        loss = forward(*inputs)[0]
        loss.backward()
        optimizer.step()
        return (loss.detach(),)

    return step


def fused_step(model, rng="torch", **options):
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    return fusewright.train_step(model, optimizer, rng=rng, strict=True)


def check_steps(model, inputs):
    """A step that trains wrongly is not worth timing."""
    steps = usual_step(model), fused_step(model)
    for seed in range(5):
        theirs, ours = ((torch.manual_seed(seed), step(*inputs)[0].item())[1] for step in steps)
        if abs(ours - theirs) > 1e-4 * abs(theirs):
            sys.exit(f"after {seed} steps the loss is {ours}, and eager's is {theirs}")


def training():
    task, rows = load("cvae", GPU), [["training step with Adam", *HEADING]]
    wide = WideVAE().to(GPU), [torch.rand(128, 784, device=GPU)]
    for name, model, inputs, target in (
        ("cvae", task.model, task.inputs, 20),
        ("784-400-20", *wide, 8),
    ):
        torch.compiler.reset()
        check_steps(model, inputs)
        steps = {mode: usual_step(model, mode) for mode in COMPILE_MODES}
        steps |= {"eager": usual_step(model), "fused": fused_step(model)}
        times = timing.call_times(runners(inputs, **steps), GPU, rounds=15)
        rows.append(compared(f"{name}, call", times, target, *COMPILE_MODES))
        if name == "cvae":
            steps = {
                "eager": usual_step(model, capturable=True),
                "default": usual_step(model, "default", capturable=True),
                "fused": fused_step(model, capturable=True),
            }
            times = timing.device_times(runners(inputs, **steps), GPU)
            rows.append(compared(f"{name}, device", times, 3, "default"))
    return rows


def cpu():
    torch.compiler.reset()
    task, rows = load("cvae", CPU), [[f"cvae, {torch.get_num_threads()} threads", *HEADING]]
    measure = functools.partial(timing.call_times, device=CPU, rounds=21, seconds=0.05)
    model, inputs = task.model, task.inputs
    checked(model, inputs)
    check_steps(model, inputs)
    fused = fusewright.fuse(model, rng="fast", strict=True)
    times = measure(runners(inputs, eager=model, default=torch.compile(model), fused=fused))
    rows.append(compared("forward", times, 1.3, "eager", "default"))
    steps = {"eager": usual_step(model), "default": usual_step(model, "default")}
    times = measure(runners(inputs, **steps, fused=fused_step(model, "fast")))
    return [*rows, compared("training step", times, 1.3, "eager", "default")]


GPU_SECTIONS = {"cvae": forward, "training": training}
CPU_SECTIONS = {"cpu-cvae": cpu}
