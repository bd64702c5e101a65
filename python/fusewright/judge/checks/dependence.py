"""What a task's output depends on besides its inputs, and what a call of it changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from fusewright.checking.promise import seeded
from fusewright.checking.twins import twin
from fusewright.core.task_files import SEED
from fusewright.judge import parameters
from fusewright.judge.checks.loaded_task import LoadedTask, are_apart

_MOST_ARGUMENTS = 4
# Past this many tensors, all are perturbed at once.
_MOST_TRIED_ALONE = 16


def those_that_matter(names: list[str], run: Callable[[dict[str, int]], list[Any]]) -> list[str]:
    """`run` gives the outputs with some tensors perturbed, each by a seed."""
    if not names:
        return []
    usual = run({})
    if not are_apart(run(dict.fromkeys(names, SEED)), usual):
        return []
    if len(names) > _MOST_TRIED_ALONE or len(names) == 1:
        return names
    return [name for name in names if are_apart(run({name: SEED}), usual)]


def needed(loaded_task: LoadedTask, names: list[str], inputs: list[Any]) -> list[str]:
    def run(seeds: dict[str, int]) -> list[Any]:
        model: Any = twin(loaded_task.model)
        parameters.perturb(model, seeds)
        return seeded(model, inputs, SEED)

    return those_that_matter(names, run)


def other_arguments(loaded_task: LoadedTask) -> dict[str, tuple[int, float, float]]:
    """The constructor's floats by name: each one's place, its value, and another to try."""
    given = loaded_task.definition.arguments(loaded_task.device)
    names = inspect.signature(loaded_task.definition.module.Model).parameters
    floats = [
        (name, (place, value, 0.75 * value or 0.25))
        for place, (name, value) in enumerate(zip(names, given, strict=False))
        if type(value) is float
    ]
    return dict(floats[:_MOST_ARGUMENTS])
