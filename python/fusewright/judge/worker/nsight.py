"""Profiles one call with Nsight Compute, which must start the process itself."""

from __future__ import annotations

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from fusewright.core.task_files import SEED
from fusewright.judge.worker import confinement
from fusewright.judge.worker.building import Build, Recipe

_MOST_LAUNCHES = 16


def is_installed() -> bool:
    return shutil.which("ncu") is not None


def _stock_sections() -> list[str]:
    """Confined, the profiler cannot copy them to where it would look for them."""
    folder = Path(shutil.which("ncu") or "").resolve().parent
    found = [
        *Path("/opt/nvidia/nsight-compute").glob("*/sections"),
        *folder.parent.glob("nsight-compute*/sections"),
        *folder.glob("sections"),
    ]
    return [f"--section-folder={path}" for path in found[-1:]]


def report(recipe: Recipe, cell: confinement.Cell | None) -> str:
    """The card's clocks are left as they are. The profiler has a home of its own, since it runs
    scripts that it finds there."""
    options = ["--profile-from-start=off", "--clock-control=none", "--set=basic"]
    options += ["--target-processes=application-only", *_stock_sections()]
    command = [
        "ncu",
        *options,
        f"--launch-count={_MOST_LAUNCHES}",
        sys.executable,
        "-P",
        "-c",
        f"import {__name__} as nsight; nsight.profile()",
    ]
    with tempfile.TemporaryDirectory() as home:
        done = subprocess.run(
            command,
            input=pickle.dumps((recipe, cell)),
            capture_output=True,
            check=False,
            cwd=home,
            env=os.environ | {"HOME": home},
        )
    return (done.stdout + done.stderr * bool(done.returncode)).decode(errors="replace")


@torch.no_grad()
def profile() -> None:
    recipe, cell = pickle.load(sys.stdin.buffer)
    build = Build(recipe)
    os.environ["HOME"] = str(recipe.file.parent)
    os.chdir(recipe.file.parent)
    if cell:
        # Once the profiler has taken hold, the candidate is confined as it is everywhere else.
        torch.ones(1, device=recipe.device).item()
        confinement.enter(cell)
    build.compile()
    model, inputs = build.model(), build.definition.inputs(build.recipe.device, SEED)
    model(*inputs)
    torch.cuda.synchronize()
    torch.cuda.profiler.start()
    model(*inputs)
    torch.cuda.synchronize()
    torch.cuda.profiler.stop()
