"""Writes the generated sources and launches of a corpus, a file for each model and target.

Usage: write_plans.py FOLDER. With KERNELBENCH set to a checkout, its problems join the corpus.
Nothing is compiled or run. compare_plans.py runs each commit's own copy of this script.
"""

import functools
import os
import sys
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

from fusewright import _native
from fusewright.capture.records import Refusal
from fusewright.capture.session import Request
from fusewright.core import task_files
from fusewright.core.targets import TARGETS
from fusewright.runtime.fused import capture_and_plan
from fusewright.runtime.plans import Plan

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "bench"))
import suite_cases as suite  # noqa: E402

CPU = torch.device("cpu")


class Unfilled(TorchFunctionMode):
    """A plan depends on no values, and filling large inputs takes most of the time."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.empty if func in (torch.rand, torch.randn) else func)(*args, **kwargs or {})


def task(path):
    with Unfilled():
        loaded = task_files.load(path, CPU, {})
    return loaded.model, loaded.inputs


def timm_model(name, **sizes):
    def build(batch):
        import timm

        return timm.create_model(name, **sizes), [torch.randn(batch, 3, 224, 224)]

    return build


def corpus():
    """Names, and functions that give a model and its inputs."""
    for path in sorted(ROOT.glob("tasks/*.py")):
        yield f"task-{path.stem}", functools.partial(task, path)
    models = {
        "bert": suite.bert(128, num_hidden_layers=2),
        "gpt": suite.plain("gpt", **suite.SMALL_GPT | {"depth": 2}),
        "vit": timm_model("vit_small_patch16_224", depth=2),
        "resnet": timm_model("resnet18"),
        "efficientnet": timm_model("efficientnet_b0"),
    }
    for name, build in models.items():
        for dtype, batch in ((suite.F32, 1), (suite.F32, 64), (suite.BF16, 64)):
            is_last = dtype == suite.BF16 and name.endswith("net")
            case = suite.Case(build, batch, dtype, 1, channels_last=is_last)
            yield f"{name}-{str(dtype)[6:]}-b{batch}", functools.partial(case.load, CPU)
    if checkout := os.environ.get("KERNELBENCH"):
        for path in sorted(Path(checkout).glob("KernelBench/level[12]/*.py")):
            yield f"{path.parent.name}-{path.stem}", functools.partial(task, path)


def described(request):
    def plan_of(found):
        return Plan(found, found.sizes, request.pretend or (0, 0, 0), compiles=False)

    outcome = capture_and_plan(request, plan_of)
    if isinstance(outcome, Refusal):
        return [f"refused: {outcome.fallback.reason}"]
    found, plan = outcome
    lines, kernels = [f"workspace {plan.workspace_bytes}"], iter(plan.kernels)
    for kind, details, _ in _native.launches(plan.handle, found.sizes):
        if kind == "external" and details not in plan.externals:
            lines.append("cuBLASLt")
        elif kind == "external":
            step = plan.externals[details].external
            lines.append(f"PyTorch {step.fallback.op}: {step.fallback.reason}")
        elif kind == "kernel":
            launches = details[3]
            if request.pretend:
                lines += ["launch ({1}, {2}) x {3}, {4} bytes".format(*each) for each in launches]
            else:
                lines.append(f"{len(launches)} calls")
            lines.append(next(kernels).source)
    return lines


@torch.no_grad()
def main(folder):
    for name, load in corpus():
        model, inputs = load()
        for target, gpu in (("sm_90", TARGETS["sm_90"]), ("cpu", None)):
            lines = described(Request(model, tuple(inputs), {}, "torch", pretend=gpu))
            Path(folder, f"{name}.{target}").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
