"""Whole models at sizes that suit a CPU: fused, and saved and run from C."""

import functools
import importlib.util
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

from common import CPU, against, checked, row, runners
from fusewright.checking import timing
from recurrent import lstm
from saved_plans import time_from_c
from suite import checked_steps
from suite_cases import (
    F32,
    MINILM,
    SMALL_GPT,
    VIT,
    Case,
    bert,
    encoder,
    plain,
    resnet50_loss,
    vision,
)

SMALL_DECODER = {"vocabulary": 8192, "width": 512, "hidden": 1536, "heads": 8, "kv_heads": 2}


def narrow_mlp(rows):
    layers = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
    return layers, [torch.randn(rows, 128)]


def vit_tiny(batch):
    import timm

    return timm.create_model("vit_tiny_patch16_224"), [torch.randn(batch, 3, 224, 224)]


# What builds each, and its batch size.
MODELS = {
    "mlp": (narrow_mlp, 512),
    "minilm": (bert(32, **MINILM), 1),
    "minilm-b8": (bert(64, **MINILM), 8),
    "bert": (bert(128), 1),
    "vit-tiny": (vit_tiny, 1),
    "vit": (VIT, 1),
    "encoder": (encoder, 1),
    "smallgpt": (plain("gpt", **SMALL_GPT), 2),
    "decoder": (plain("decoder", **SMALL_DECODER, depth=6), 1),
    "resnet50": (vision("resnet50"), 1),
    "efficientnet": (vision("efficientnet_b0"), 1),
    "convnext": (vision("convnext_tiny"), 1),
}
TRAINED = {"train-smallgpt": MODELS["smallgpt"], "train-resnet50": (resnet50_loss, 2)}
SAVED = {
    name: MODELS[name]
    for name in ("minilm", "minilm-b8", "vit", "resnet50", "efficientnet", "convnext", "decoder")
} | {"lstm": (lstm, 1), "lstm-b16": (lstm, 16)}


def load(name):
    return Case(*(MODELS | SAVED)[name], F32, 1).load(CPU)


def timed_calls(name):
    model, inputs = load(name)
    models = {"eager": model, "compile": torch.compile(model)}
    models["fused"] = checked(model, inputs, strict=False)
    return timing.call_times(runners(inputs, **models), CPU, seconds=0.05)


@torch.enable_grad()
def timed_steps(name):
    case = Case(*TRAINED[name], F32, 1, trains=True)
    model, inputs = case.load(CPU)
    # With batch norms over two images, eager's own loss is 1% from float64's by the third step.
    steps = checked_steps(case, model, inputs, with_compile=True, tolerance=0.03)
    return timing.call_times(runners(inputs, **steps), CPU, seconds=0.05)


def fused_models():
    rows, ratios = (
        [["CPU call", "eager", "compile", "fused", "vs faster", "vs eager", "target", ""]],
        [],
    )
    for name in MODELS | TRAINED:
        torch.compiler.reset()
        times = (timed_steps if name in TRAINED else timed_calls)(name)
        ratios.append(min(times["eager"], times["compile"]) / times["fused"])
        verdict = against(times["eager"] / times["fused"], 0.97)
        rows.append(
            [*row(name, times, "eager", "compile", "fused"), f"{ratios[-1]:.2f}x", *verdict]
        )
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    mean, *verdict = against(statistics.geometric_mean(ratios), 1.1)
    return [*rows, ["geometric mean", "", "", "", mean, "", *verdict]]


def time_of_onnx_runtime(model, inputs, folder):
    import onnxruntime

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, tuple(inputs), folder / "model.onnx", verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return timing.call_times({"run": functools.partial(session.run, None, feed)}, CPU)["run"]


def saved_models():
    if not importlib.util.find_spec("onnxruntime"):
        return [["saved models: skipped, needs onnx, onnxscript and onnxruntime"]]
    rows = [["saved, on a CPU", "ONNX Runtime", "from C", "over it", "target", ""]]
    for name in SAVED:
        with tempfile.TemporaryDirectory() as folder:
            arguments = *load(name), Path(folder)
            times = {"ours": time_from_c(*arguments), "peer": time_of_onnx_runtime(*arguments)}
        rows.append(
            [*row(name, times, "peer", "ours"), *against(times["peer"] / times["ours"], 0.83)]
        )
    return rows


CPU_SECTIONS = {"cpu-models": fused_models, "cpu-saved-models": saved_models}
