"""Copies a model, so that a check may change the copy."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from typing import Any, TypeVar

import torch

Model = TypeVar("Model")


def _rebound(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    def cell_for(cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError, KeyError):  # It is empty, or no part of the model.
            return types.CellType(copies[id(cell.cell_contents)])
        return cell

    made = types.FunctionType(
        function.__code__,
        function.__globals__,
        argdefs=tuple(copies.get(id(each), each) for each in function.__defaults__ or ()),
        closure=tuple(map(cell_for, function.__closure__ or ())),
    )
    made.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(made, function)  # type: ignore[return-value]


def twin(model: Model) -> Model:
    """`deepcopy` alone would leave a module's lambdas and hooks with the original's layers."""
    if not isinstance(model, torch.nn.Module):
        return model
    copies: dict[int, Any] = {}
    made = copy.deepcopy(model, copies)
    for holder in [each for each in copies.values() if isinstance(each, torch.nn.Module)]:
        tables = [each for each in vars(holder).values() if isinstance(each, dict | list)]
        for table in (vars(holder), *tables):
            entries: Any = table.items() if isinstance(table, dict) else enumerate(table)
            for key, value in list(entries):
                if isinstance(value, types.FunctionType):
                    table[key] = _rebound(value, copies)
    return made
