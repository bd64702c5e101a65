"""SGD, Adam and AdamW as ops that a trace can hold, on the state of the PyTorch optimizer.

Hyperparameters reach kernels as run-time numbers, so a scheduler causes no new compilation.
"""

from __future__ import annotations

import math
import operator
from typing import Any, ClassVar

import torch

from fusewright.core.graph import working_dtype

State = dict[str, torch.Tensor]
_MOST_NUMBERS = 8


class Rule:
    """How one parameter group is updated."""

    settings: ClassVar[tuple[str, ...]]
    # As in ops/optimizers.py: the rule's name, and the settings that are its flags.
    name: ClassVar[str]
    flags: ClassVar[tuple[str, ...]]

    def __init__(self, group: dict[str, Any]) -> None:
        self.group = group
        self._get, self._values = operator.itemgetter(*self.settings), ()
        self._numbers = torch.zeros(_MOST_NUMBERS, dtype=torch.float64, device="cpu")
        self._room: Any = self._numbers.numpy().data
        # All that the ops of an update depend on.
        self.form: tuple[Any, ...] = ()
        self.refresh()

    @classmethod
    def takes(cls, group: dict[str, Any]) -> bool:
        values: list[Any] = [group.get(name) for name in cls.settings[1:]]
        values += values.pop(0) if isinstance(values[0], tuple | list) else []
        return not group.get("differentiable") and all(isinstance(v, int | float) for v in values)

    def refresh(self) -> bool:
        """Takes in changed settings. Returns whether the form is as it was."""
        values = self._get(self.group)
        if self._values and not any(map(operator.is_not, values, self._values)):
            return True
        if not self.takes(self.group):
            return False
        rate_is_tensor = isinstance(values[0], torch.Tensor)
        numbers, flags = self._read(*values[1:])
        for position, number in enumerate([0.0 if rate_is_tensor else values[0], *numbers]):
            self._room[position] = float(number)
        before, self.form = self.form, (id(values[0]) if rate_is_tensor else None, *flags)
        # A list of betas can change unseen.
        self._values = () if isinstance(values[1], list) else values
        return self.form == before

    def update(
        self,
        parameter: torch.Tensor,
        gradient: torch.Tensor,
        state: State,
        is_skipped: torch.Tensor | None,
    ) -> None:
        """With `is_skipped`, this also counts the step."""
        placed: dict[str, Any] = {
            "device": parameter.device,
            "dtype": working_dtype(parameter.dtype),
        }
        rate, *numbers = self._numbers.to(**placed).unbind()
        if isinstance(self.group["lr"], torch.Tensor):
            rate = self.group["lr"].to(**placed).reshape(())
        gradient = (-gradient if self.group["maximize"] else gradient).to(**placed)
        before = {name: state[name].to(**placed) for name in self.state_names()}
        flags = [bool(self.group[name]) for name in self.flags]
        operands = [parameter.to(**placed), gradient, *before.values()]
        value, *made = torch.ops.fusewright.update(self.name, flags, operands, [rate, *numbers])
        after = dict(zip([name for name in before if name != "step"], made, strict=True))
        if is_skipped is not None and "step" in state:
            after["step"] = before["step"] + 1
        for tensor, new in [(parameter, value), *((state[name], x) for name, x in after.items())]:
            tensor.copy_(new if is_skipped is None else torch.where(is_skipped, tensor, new))

    def _read(self, *values: Any) -> tuple[list[float], list[bool]]:
        raise NotImplementedError

    def state_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def first_state(self, parameter: torch.Tensor) -> State:
        """With which an update does what PyTorch's first one would."""
        return {name: torch.zeros_like(parameter) for name in self.state_names()}

    @property
    def starts_apart(self) -> bool:
        """Whether no state would do that."""
        return False


class Momentum(Rule):
    settings = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
    name, flags = "momentum", ("weight_decay", "nesterov")

    def _read(self, *values: Any) -> tuple[list[float], list[bool]]:
        momentum, dampening, decay, nesterov, maximize = values
        return [momentum, 1 - dampening, decay], [momentum != 0, decay != 0, nesterov, maximize]

    def state_names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.group["momentum"] else ()

    @property
    def starts_apart(self) -> bool:
        return bool(self.group["dampening"])


class Adam(Rule):
    settings = (
        "lr",
        "betas",
        "eps",
        "weight_decay",
        "decoupled_weight_decay",
        "amsgrad",
        "maximize",
    )
    name, flags = "adam", ("weight_decay", "decoupled_weight_decay")

    def _read(self, *values: Any) -> tuple[list[float], list[bool]]:
        (first, second), eps, decay, *flags = values
        logarithms = [math.log(beta) if beta > 0 else -math.inf for beta in (first, second)]
        return [eps, decay, 1 - first, second, 1 - second, *logarithms], [decay != 0, *flags]

    def state_names(self) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 + self.group["amsgrad"]]

    def first_state(self, parameter: torch.Tensor) -> State:
        on_device = self.group["capturable"] or self.group["fused"]
        is_double = torch.get_default_dtype() == torch.float64 and not self.group["fused"]
        step = torch.zeros(
            (),
            dtype=torch.float64 if is_double else torch.float32,
            device=parameter.device if on_device else "cpu",
        )
        return super().first_state(parameter) | {"step": step}


RULES: dict[type, type[Rule]] = {
    torch.optim.SGD: Momentum,
    torch.optim.Adam: Adam,
    torch.optim.AdamW: Adam,
}
