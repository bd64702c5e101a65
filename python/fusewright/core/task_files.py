"""Loads tasks in KernelBench's format: `Model`, `get_init_inputs()` and `get_inputs()`.

A functional task, as in robust-kbench, may give its arguments in a file beside it instead.
"""

from __future__ import annotations

import ast
import importlib.util
import json
import sys
import tomllib
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusewright import _native
from fusewright.core.trees import map_leaves

SEED = 42
_REQUIRED = ("Model", "get_init_inputs", "get_inputs")
FUNCTIONAL_ARGUMENTS = "config_forward.json"


class TaskError(Exception):
    """A task file cannot be used."""


@dataclass
class Task:
    model: torch.nn.Module
    inputs: list[Any]


def founding_tasks() -> dict[Path, dict[str, Any]]:
    """The tasks that ship with the package, each with its sizes for a CPU."""
    folders = Path(__file__).parents[3] / "tasks", Path(_native.__file__).parent / "tasks"
    listing = next(path for folder in folders if (path := folder / "cpu_sizes.toml").exists())
    sizes = tomllib.loads(listing.read_text(encoding="utf-8"))
    return {listing.with_name(f"{name}.py"): settings for name, settings in sizes.items()}


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        line = (
            f"\n    {error.text.strip()}" if isinstance(error, SyntaxError) and error.text else ""
        )
        raise TaskError(f"{path} is not valid Python: {error}{line}") from None


def _assigned(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def setting_names(path: Path) -> list[str]:
    """The module-level names that a task assigns."""
    return [name for statement in _parse(path).body for name in _assigned(statement)]


def check_settings(settings: Mapping[str, Any], names: list[str]) -> None:
    for name in settings:
        if name not in names:
            known = ", ".join(dict.fromkeys(names)) or "none"
            raise TaskError(f"no task has a module-level {name}; there is {known}")


def _settled(path: Path, values: Mapping[str, str]) -> ast.Module:
    """A setting takes effect right after its assignment, so sizes derived from it follow."""
    body = []
    for statement in _parse(path).body:
        body.append(statement)
        for name in values.keys() & _assigned(statement):
            body.append(ast.parse(f"{name} = {values[name]}").body[0])
    return ast.Module(body, [])


def source_with(path: Path, settings: Mapping[str, Any]) -> str:
    """A task's source, with its settings written in."""
    tree = _settled(path, {name: ast.unparse(ast.Constant(x)) for name, x in settings.items()})
    if settings:
        return ast.unparse(tree) + "\n"
    return importlib.util.decode_source(path.read_bytes())


def execute(
    path: Path, settings: Mapping[str, Any], names: Mapping[str, Any] | None = None
) -> types.ModuleType:
    """Runs a file as a module that starts with `names`."""
    tree = _settled(path, {name: f"__settings__[{name!r}]" for name in settings})
    module = types.ModuleType(f"task_{path.stem}")
    vars(module).update({**(names or {}), **vars(module)})
    vars(module).update(__file__=str(path), __settings__=settings)
    sys.modules[module.__name__] = module
    exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _functional_keywords(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the model's constructor, and those of get_inputs."""
    listing = path.with_name(FUNCTIONAL_ARGUMENTS)
    try:
        given = json.loads(listing.read_bytes()) if listing.exists() else {}
        shared, model, inputs = (
            (given.get(f"single_{kind}_configs") or [{}])[0] for kind in ("shared", "init", "input")
        )
        return shared | model, shared | inputs
    except (OSError, ValueError, AttributeError, TypeError, KeyError) as error:
        raise TaskError(f"cannot use {listing}: {error}") from None


def reseed(seed: int, device: torch.device) -> None:
    """As torch.manual_seed does for one device, in a hundredth of its time."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.init()
        number = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[number].manual_seed(seed)


class Definition:
    """A task's code, which makes models and inputs as KernelBench does."""

    def __init__(
        self, path: Path, settings: Mapping[str, Any], dtype: torch.dtype | None = None
    ) -> None:
        """With a `dtype`, models and floating inputs are cast to it."""
        self.module, self._dtype = execute(path, settings), dtype
        self._model_keywords: dict[str, Any] = {}
        self._input_keywords: dict[str, Any] = {}
        if hasattr(self.module, "forward_fn") and not hasattr(self.module, "get_init_inputs"):
            vars(self.module)["get_init_inputs"] = list
            self._model_keywords, self._input_keywords = _functional_keywords(path)
        if missing := [name for name in _REQUIRED if not hasattr(self.module, name)]:
            raise TaskError(f"{path} does not define {', '.join(missing)}")

    def arguments(self, device: torch.device) -> list[Any]:
        reseed(SEED, device)
        return _moved(list(self.module.get_init_inputs()), device, self._dtype)

    def model(
        self,
        device: torch.device,
        kind: Callable[..., Any] | None = None,
        changes: Mapping[int, Any] | None = None,
    ) -> Any:
        """Seeded, and in training mode. `kind` stands in for the task's class, and `changes` for
        some of the constructor's arguments."""
        arguments = [(changes or {}).get(*pair) for pair in enumerate(self.arguments(device))]
        reseed(SEED, device)
        model = (kind or self.module.Model)(*arguments, **self._model_keywords).to(device)
        return model.to(self._dtype) if self._dtype else model

    def model_on_the_host(self) -> Any:
        """As its constructor leaves it."""
        return self.module.Model(*self.module.get_init_inputs(), **self._model_keywords)

    def inputs(self, device: torch.device, seed: int) -> list[Any]:
        reseed(seed, device)
        with device:
            return _moved(list(self.module.get_inputs(**self._input_keywords)), device, self._dtype)


def _moved(values: list[Any], device: torch.device, dtype: torch.dtype | None) -> list[Any]:
    def moved(x: Any) -> Any:
        return x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x

    return list(map_leaves(moved, values))


def load(
    path: Path, device: torch.device, settings: Mapping[str, Any], dtype: torch.dtype | None = None
) -> Task:
    definition = Definition(path, settings, dtype)
    return Task(definition.model(device), definition.inputs(device, SEED))
