"""Times a task's first call in this process. Usage: first_call.py TASK.py inductor|fusewright"""

import importlib
import json
import sys
import time
from pathlib import Path

import torch

import fusewright
from fusewright import task_files
from fusewright.wrappers import fuser_of

# What torch.compile would import during its first call is imported ahead, as Fusewright is.
INDUCTOR_MODULES = ["compile_fx", "scheduler", "codegen.triton", "codegen.cpp", "async_compile"]


@torch.no_grad()
def main(path, compiler):
    for module in INDUCTOR_MODULES if compiler == "inductor" else ():
        importlib.import_module(f"torch._inductor.{module}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    task = task_files.load(Path(path), device, {})
    task.inputs[0].sum().item()
    start = time.perf_counter()
    model = (torch.compile if compiler == "inductor" else fusewright.fuse)(task.model)
    model(*task.inputs)
    if device.type == "cuda":
        torch.cuda.synchronize()
    seconds, fuser = time.perf_counter() - start, fuser_of(model)
    captures = [item for items in fuser.compiled.values() for item in items] if fuser else []
    compiled = sum(plan.compiled_count for item in captures for plan in item.plans)
    print(json.dumps({"seconds": seconds, "compiled": compiled}))


if __name__ == "__main__":
    main(*sys.argv[1:])
