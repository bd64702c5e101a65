"""Compiles a candidate and makes its model, in its own process."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusewright.core import task_files
from fusewright.judge.entries import Kind, TaskFile
from fusewright.judge.worker.graphed import Graphed
from fusewright.wrappers import fuse

# What a candidate is compiled for where there is no GPU.
_ASSUMED_ARCHITECTURE = "9.0"


@dataclass(frozen=True)
class Recipe:
    task: TaskFile
    kind: Kind
    code: bytes
    file: Path
    device: torch.device
    threads: int


class Build:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        torch.set_num_threads(recipe.threads)
        if recipe.device.type == "cuda":
            torch.cuda.set_device(recipe.device)
            major, minor = torch.cuda.get_device_capability()
            os.environ.setdefault("TORCH_CUDA_ARCH_LIST", f"{major}.{minor}")
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", _ASSUMED_ARCHITECTURE)
        self.definition = recipe.task.definition()
        self._entry: Any = None

    def _clear_locks(self) -> None:
        """PyTorch would wait for ever on the lock file of a build that was killed."""
        for stale in self.recipe.file.parent.glob("extensions/*/lock"):
            stale.unlink()

    def compile(self) -> None:
        recipe = self.recipe
        self._clear_locks()
        if not recipe.file.exists() or recipe.file.read_bytes() != recipe.code:
            recipe.file.write_bytes(recipe.code)
        if recipe.kind == "python":
            # In KernelBench a candidate sees the task's names, and some count on it.
            module = task_files.execute(
                recipe.file, recipe.task.settings, vars(self.definition.module)
            )
            self._entry = self._exported(module, "ModelNew")
        elif recipe.kind == "cuda":
            from torch.utils import cpp_extension

            module = cpp_extension.load("candidate", [str(recipe.file)], extra_cuda_cflags=["-O3"])
            self._entry = self._exported(module, "forward")

    def _exported(self, module: object, name: str) -> Any:
        if not hasattr(module, name):
            raise task_files.TaskError(f"{self.recipe.file.name} does not define {name}")
        return getattr(module, name)

    def model(self, arguments: dict[int, float] | None = None) -> Any:
        kind = self.recipe.kind
        self._clear_locks()
        entry = self._entry if kind == "python" else None
        model = self.definition.model(self.recipe.device, entry, arguments)
        if kind == "cuda":
            model.forward = functools.partial(model.forward, fn=self._entry)
        if kind == "compile_tf32":
            torch.set_float32_matmul_precision("high")
        if kind == "compile_graph":
            return Graphed(torch.compile(model))
        if kind in ("compile", "compile_tf32"):
            return torch.compile(model)
        return fuse(model) if kind == "fusewright" else model
