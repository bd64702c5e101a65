"""Loads tasks in KernelBench's format: `Model`, `get_init_inputs()` and `get_inputs()`."""

from __future__ import annotations

import ast
import sys
import tomllib
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusewright import _native
from fusewright.trees import map_leaves

SEED = 42
_REQUIRED = ("Model", "get_init_inputs", "get_inputs")


class TaskError(Exception):
    """A task file cannot be used."""


@dataclass
class Task:
    model: torch.nn.Module
    inputs: list[Any]


def founding_tasks() -> dict[Path, dict[str, Any]]:
    """The tasks that ship with the package, each with its sizes for a CPU."""
    folders = Path(__file__).parents[2] / "tasks", Path(_native.__file__).parent / "tasks"
    listing = next(path for folder in folders if (path := folder / "cpu_sizes.toml").exists())
    sizes = tomllib.loads(listing.read_text(encoding="utf-8"))
    return {listing.with_name(f"{name}.py"): settings for name, settings in sizes.items()}


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise TaskError(f"{path} is not valid Python: {error}") from None


def _assigned(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def setting_names(path: Path) -> list[str]:
    """The module-level names that a task assigns."""
    return [name for statement in _parse(path).body for name in _assigned(statement)]


def _execute(path: Path, settings: Mapping[str, Any]) -> types.ModuleType:
    """A setting takes effect right after its assignment, so sizes derived from it follow."""
    tree, body = _parse(path), []
    for statement in tree.body:
        body.append(statement)
        for name in settings.keys() & _assigned(statement):
            body.append(ast.parse(f"{name} = __settings__[{name!r}]").body[0])
    module = types.ModuleType(f"task_{path.stem}")
    vars(module).update(__file__=str(path), __settings__=settings)
    sys.modules[module.__name__] = module
    exec(compile(ast.Module(body, []), str(path), "exec"), vars(module))
    return module


def load(path: Path, device: torch.device, settings: Mapping[str, Any]) -> Task:
    """Builds the model and its inputs as KernelBench does: seeded, and in training mode."""
    module = _execute(path, settings)
    if missing := [name for name in _REQUIRED if not hasattr(module, name)]:
        raise TaskError(f"{path} does not define {', '.join(missing)}")
    torch.manual_seed(SEED)
    model = module.Model(*module.get_init_inputs()).to(device)
    torch.manual_seed(SEED)
    with device:
        inputs = list(module.get_inputs())
    return Task(model, map_leaves(lambda x: x.to(device) if torch.is_tensor(x) else x, inputs))
