"""The targets of saved plans, the C library and a run-time batch size."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch

import fusewright
from common import GPU, HERE, against, load, row, runners
from fusewright.checking import timing
from recurrent import lstm
from suite_cases import CASES, F32, Case

BUILD = HERE.parent / "build/bench"
TASKS = ["logsumexp", "metropolis", "cvae", "voxel_head", "contraction"]
SAVED = [f"{model}-bf16-b{batch}" for model in ("resnet50", "vit") for batch in (1, 64)]
SAVED += ["minilm-f32-b1", "decoder-bf16-b1", "lstm"]
LENGTH = {1: "length"}
# Near both ends of each range that one set of kernels serves.
BATCHES = [2, 7, 9, 16, 63, 65, 128, 200]


def built(target):
    for command in (
        ["-S", HERE.parent, "-B", BUILD],
        ["--build", BUILD, "-j8", "--target", target],
    ):
        subprocess.run(["cmake", *command], check=True, capture_output=True)


def under(figure, target, unit):
    return [f"{figure:.2f} {unit}", f"{target} {unit}", "met" if figure < target else "MISSED"]


def size():
    built("fusewright")
    subprocess.run(["strip", BUILD / "libfusewright.so", "-o", BUILD / "stripped.so"], check=True)
    megabytes = (BUILD / "stripped.so").stat().st_size / 1e6
    return [
        ["library", "size", "target", ""],
        ["libfusewright.so, stripped", *under(megabytes, 2, "MB")],
    ]


def saved_plans():
    """Each load is in a new process, and the figure is the median of three."""
    built("launch")
    rows = [["from C", "measured", "target", ""]]
    for name in TASKS:
        task, calls = load(name, GPU), ["calls"] * (name == "logsumexp")
        with tempfile.TemporaryDirectory() as folder:
            fusewright.export(task.model, task.inputs, plan := Path(folder, "model.fw"))
            command = [BUILD / "launch", plan, str(len(task.inputs[0])), *calls]
            runs = [list(map(float, subprocess.check_output(command).split())) for _ in range(3)]
        loading, *launches = sorted(runs)[1]
        rows.append([f"{name}: loading to the first result", *under(loading, 50, "ms")])
        if launches:
            label = f"{name}: a run, over a bare launch of {launches[1]:.2f} us"
            rows.append([label, *under(launches[0] - launches[1], 1, "us")])
    return rows


def runner_of(model, inputs, folder, **options):
    """The command that times a saved plan."""
    fusewright.export(model, inputs, folder / "model.fw", **options)
    paths = [folder / f"{number}.npy" for number in range(len(inputs))]
    for path, x in zip(paths, inputs, strict=True):
        numpy.save(path, (x.float() if x.is_floating_point() else x).cpu().numpy())
    runner = Path(sys.executable).with_name("fusewright-run")
    device = inputs[0].device.type
    return [runner, folder / "model.fw", *paths, "-o", folder, "--device", device, "--time"]


def time_from_c(model, inputs, folder, **options):
    command = runner_of(model, inputs, folder, **options)
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    due = model(*inputs).cpu()
    output = torch.from_numpy(numpy.load(folder / "output.npy"))
    if (output - due).norm() > (1e-5 if due.dtype == F32 else 0.05) * output.norm():
        sys.exit("a saved plan differs from eager")
    return 1e-6 * float(re.search(r"(\S+) us a run", printed)[1])


def saved_model(name):
    """A saved plan's inputs are row-major, so the fused call's are too."""
    model, inputs = (Case(lstm, 16, F32, 1) if name == "lstm" else CASES[name]).load(GPU)
    axes = dict.fromkeys(["ids", "mask"], LENGTH) if name.startswith("minilm") else None
    return model, [x.contiguous() for x in inputs], axes


def saved_models():
    rows = [["saved, on a GPU", "fused call", "from C", "over it", "target", ""]]
    for name in SAVED:
        model, inputs, axes = saved_model(name)
        times = timing.call_times(runners(inputs, fused=fusewright.fuse(model)), GPU)
        with (
            tempfile.TemporaryDirectory() as folder,
            torch.backends.cudnn.flags(True, allow_tf32=False),
        ):
            times["saved"] = time_from_c(model, inputs, Path(folder), axes=axes)
        verdict = against(times["fused"] / times["saved"], 0.95)
        rows.append([*row(name, times, "fused", "saved"), *verdict])
    return rows


def loss_row(label, task, general, make_special):
    first, losses = task.inputs[0], []
    for batch in BATCHES:
        inputs = [
            torch.randn(batch, *x.shape[1:], device=GPU) if len(x) == len(first) else x
            for x in task.inputs
        ]
        peers = runners(inputs, general=general, special=make_special(constant_batch(task.model)))
        times = timing.device_times(peers, GPU)
        losses.append(times["general"] / times["special"] - 1)
    verdict = "met" if max(losses) <= 0.15 else "MISSED"
    return [label, *(f"{loss:+.0%}" for loss in losses), "15%", verdict]


def constant_batch(model):
    """A range makes the size a constant of the capture."""
    return lambda *inputs: range(inputs[0].shape[0]) and model(*inputs)


def batches():
    """Device time over that of kernels for which the batch size is a constant."""
    rows = [["run-time batch size", *map(str, BATCHES), "target", ""]]
    for name in TASKS:
        task = load(name, GPU, **({"rows": 4} if name == "contraction" else {}))
        rows.append(loss_row(name, task, fusewright.fuse(task.model), fusewright.fuse))
    task = load("cvae", GPU, batch_size=BATCHES[-1] + 1)

    def step_of(model):
        optimizer = torch.optim.Adam(task.model.parameters(), capturable=True)
        return fusewright.train_step(model, optimizer)

    # A step's first batch size gets kernels of its own.
    (general := step_of(task.model))(*task.inputs)
    return [*rows, loss_row("cvae, training step", task, general, step_of)]


GPU_SECTIONS = {"saved-plans": saved_plans, "saved-models": saved_models, "batches": batches}
CPU_SECTIONS = {"size": size}
