"""Profiles one call with Nsight Compute, which must start the process itself."""

from __future__ import annotations

import pickle
import shutil
import subprocess
import sys

import torch

from fusewright.judge.building import Build, Recipe
from fusewright.task_files import SEED

_MOST_LAUNCHES = 16


def is_installed() -> bool:
    return shutil.which("ncu") is not None


def report(recipe: Recipe) -> str:
    """The card's clocks are left as they are."""
    options = ["--profile-from-start=off", "--clock-control=none", "--set=basic"]
    command = ["ncu", *options, f"--launch-count={_MOST_LAUNCHES}", sys.executable, "-m", __name__]
    done = subprocess.run(command, input=pickle.dumps(recipe), capture_output=True, check=False)
    return (done.stdout + done.stderr * bool(done.returncode)).decode(errors="replace")


@torch.no_grad()
def _main() -> None:
    build = Build(pickle.load(sys.stdin.buffer))
    build.compile()
    model, inputs = build.model(), build.definition.inputs(build.recipe.device, SEED)
    model(*inputs)
    torch.cuda.synchronize()
    torch.cuda.profiler.start()
    model(*inputs)
    torch.cuda.synchronize()
    torch.cuda.profiler.stop()


if __name__ == "__main__":
    _main()
