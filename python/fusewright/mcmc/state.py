"""All that a run needs to go on, and its file."""

from __future__ import annotations

import dataclasses
import math
import os
import pickle
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch

from fusewright.mcmc.kernels import METHODS
from fusewright.mcmc.parameters import Parameter
from fusewright.mcmc.space import Space

Tensor = torch.Tensor

FORMAT, VERSION = "fusewright-mcmc", 2
MOST_DENSE_DIMENSIONS = 32
_FIRST_STEP_SIZE = 0.1
MOST_CHAINS, MOST_STEPS = 2**31 - 1, 2**40 - 1
# The columns of the tallies, as in kernels/abi.h.
DENSITY_NOW, CAUTION, ACCEPTANCE, DIVERGENCES, TALLIES = range(5)
# What is kept beside each draw, in the order of kernels/abi.h and under ArviZ's names. The last is
# a running count.
STATISTICS = ("lp", "energy", "acceptance_rate", "n_steps", "diverging")


@dataclass(frozen=True, eq=False)
class Tuning:
    """What warm-up finds. Lengths are in units of the scale, over the free coordinates.

    Attributes:
        step_size: Of a proposal, or of one leap of HMC or NUTS.
        trajectory_length: HMC's trajectories are spread evenly up to this. NUTS finds its own.
        scale: Each coordinate's sd, or a lower Cholesky factor of their covariance. None is ones.
        precise: Compute the density in float64, though the points are float32.
    """

    step_size: float
    trajectory_length: float = 2.0
    scale: Tensor | None = None
    precise: bool = False


def first_tuning(dimensions: int, is_dense: bool) -> Tuning:
    return Tuning(_FIRST_STEP_SIZE, scale=torch.eye(dimensions, device="cpu") if is_dense else None)


def packed(tuning: Tuning, dimensions: int) -> Tensor:
    """As fw_tuning in src/mcmc/lesson.h."""
    lengths = [tuning.step_size, tuning.trajectory_length]
    if not all(isinstance(length, int | float) and 0 < length < math.inf for length in lengths):
        raise ValueError(f"a step size and a trajectory length are positive numbers, not {lengths}")
    if tuning.scale is None:
        return torch.from_numpy(numpy.array(lengths + [1.0] * dimensions, numpy.float64))
    scale = torch.as_tensor(tuning.scale).detach().to("cpu", torch.float64)
    is_dense = scale.shape == (dimensions, dimensions) and dimensions <= MOST_DENSE_DIMENSIONS
    if not is_dense and scale.shape != (dimensions,):
        raise ValueError(
            f"the scale has shape ({dimensions},), or is a square of at most "
            f"{MOST_DENSE_DIMENSIONS} rows; it has shape {tuple(scale.shape)}"
        )
    diagonal = scale.diagonal() if is_dense else scale
    if not scale.isfinite().all() or (diagonal <= 0).any() or (is_dense and scale.triu(1).any()):
        raise ValueError("the scale is finite and lower triangular, with a positive diagonal")
    return torch.cat([scale.new_tensor(lengths), scale.flatten()])


def check_count(name: str, value: Any, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is an int, not {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} is from {least} to {most}, not {value}")


@dataclass
class State:
    space: Space
    method: str
    seed: int
    first_chain: int
    warmup: int
    thin: int
    draws: int
    moments_only: bool
    adapts: bool
    position: Tensor
    tuning: Tensor
    target_accept: float | None = None
    precise: bool = False
    step: int = 0
    # These are made when the run starts.
    tallies: Tensor | None = None
    adaptation: Tensor | None = None
    # [chains, draws so far, values]; or [chains, 2, values] of moments.
    kept: Tensor | None = None
    # [chains, draws so far, STATISTICS], unless only moments are kept.
    statistics: Tensor | None = None

    def check(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method is one of {', '.join(METHODS)}, not {self.method!r}")
        target = self.target_accept
        if target is not None and not (isinstance(target, float) and 0 < target < 1):
            raise ValueError(f"target_accept is a number between 0 and 1, not {target!r}")
        check_count("the number of chains", self.position.shape[0], 1, MOST_CHAINS)
        check_count("first_chain", self.first_chain, 0, MOST_CHAINS - self.position.shape[0])
        check_count("seed", self.seed, 0, 2**64 - 1)
        check_count("warmup", self.warmup, 0, MOST_STEPS)
        check_count("thin", self.thin, 1, MOST_STEPS)
        check_count("draws", self.draws, 0, MOST_STEPS)
        check_count("warmup + draws * thin", self.steps, self.step, MOST_STEPS)

    @property
    def steps(self) -> int:
        return self.warmup + self.draws * self.thin

    @property
    def drawn(self) -> int:
        return max(self.step - self.warmup, 0) // self.thin

    @property
    def is_dense(self) -> bool:
        return self.tuning.numel() > 2 + self.position.shape[1]

    def unpacked_tuning(self) -> Tuning:
        scale = self.tuning[2:].view((self.space.dimensions,) * (1 + self.is_dense)).clone()
        return Tuning(float(self.tuning[0]), float(self.tuning[1]), scale, self.precise)

    def begun_precisely(self, position: Tensor) -> State:
        """This run at its first step again, with its density in float64."""
        dimensions = self.space.dimensions
        tuning = packed(first_tuning(dimensions, self.is_dense), dimensions)
        unmade: dict[str, Any] = dict.fromkeys(["tallies", "adaptation", "kept", "statistics"])
        return dataclasses.replace(
            self, position=position, tuning=tuning, precise=True, step=0, **unmade
        )


def save(state: State, path: str | os.PathLike[str]) -> None:
    """Replaces the file at once, so that a failure leaves the old one."""
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    fields["space"] = [
        tuple(each._replace(depends=bool(each.depends))) for each in state.space.parameters
    ]
    fields |= {name: x.cpu() for name, x in fields.items() if isinstance(x, Tensor)}
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            torch.save({"format": FORMAT, "version": VERSION, "state": fields}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _check_tensors(state: State) -> None:
    """The kernels trust these sizes."""
    chains, dimensions, double = len(state.position), state.space.dimensions, torch.float64
    dtype = double if state.position.dtype == double else torch.float32
    scale_length = dimensions ** (1 + (state.is_dense and dimensions <= MOST_DENSE_DIMENSIONS))
    kept = (2, double) if state.moments_only else (state.drawn, dtype)
    check_count("step", state.step, 0, MOST_STEPS)
    forms = [
        ("position", (chains, dimensions), dtype),
        ("tallies", (chains, TALLIES), double),
        ("tuning", (2 + scale_length,), double),
        ("kept", (chains, kept[0], state.space.values), kept[1]),
    ]
    if not state.moments_only:
        forms.append(("statistics", (chains, state.drawn, len(STATISTICS)), dtype))
    for name, shape, due in forms:
        tensor = getattr(state, name)
        if (tensor.shape, tensor.dtype) != (shape, due):
            raise ValueError(f"{name} is not {due} of shape {shape}")
    packed(state.unpacked_tuning(), dimensions)


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its draws have no statistics. A warm-up that it had begun goes on from the tuning alone."""
    space = [
        (name, shape, "ordered" if is_ordered else "interval", low, high)
        for name, shape, low, high, is_ordered in fields["space"]
    ]
    kept = fields["kept"]
    unknown = kept.new_full((*kept.shape[:2], len(STATISTICS)), math.nan)
    statistics = None if fields["moments_only"] else unknown
    return fields | {"space": space, "adaptation": None, "statistics": statistics}


def load(path: str | os.PathLike[str]) -> State:
    with Path(path).open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise ValueError(f"{path} is damaged, or is not a saved run") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{path} is not a saved run")
    if saved.get("version") not in (1, VERSION):
        raise ValueError(
            f"{path} has format version {saved.get('version')}, and this reads 1 and {VERSION}"
        )
    try:
        fields = saved["state"] if saved["version"] == VERSION else _from_version_1(saved["state"])
        state = State(**fields | {"space": Space(tuple(Parameter(*p) for p in fields["space"]))})
        state.check()
        _check_tensors(state)
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return state
