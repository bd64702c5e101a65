"""What a task's output depends on besides its inputs, and what a call of it changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from fusewright.checking import seeded, twin
from fusewright.judge import parameters
from fusewright.judge.subject import Subject, are_apart
from fusewright.task_files import SEED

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


def needed(subject: Subject, names: list[str], inputs: list[Any]) -> list[str]:
    def run(seeds: dict[str, int]) -> list[Any]:
        model: Any = twin(subject.model)
        parameters.perturb(model, seeds)
        return seeded(model, inputs, SEED)

    return those_that_matter(names, run)


def other_arguments(subject: Subject) -> dict[str, tuple[int, float, float]]:
    """The constructor's floats by name: each one's place, its value, and another to try."""
    given = subject.definition.arguments(subject.device)
    names = inspect.signature(subject.definition.module.Model).parameters
    floats = [
        (name, (place, value, 0.75 * value or 0.25))
        for place, (name, value) in enumerate(zip(names, given, strict=False))
        if type(value) is float
    ]
    return dict(floats[:_MOST_ARGUMENTS])
