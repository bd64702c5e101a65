from collections.abc import Callable
from typing import Any

from torch import Tensor

class Dispatcher:
    def __new__(
        cls,
        calls: dict[Any, Any],
        target: Callable[..., Any],
        miss: Callable[..., Any],
        flatten: Callable[..., Any],
        modes: tuple[Callable[[], object], ...],
        /,
    ) -> Any: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def configure(
    exchange: object, tensor: type, parameter: type, is_grad_enabled: Callable[[], bool], /
) -> None: ...
def fingerprint(tensor: Tensor, grad_enabled: bool = False, /) -> bytes | None: ...
def checklist(guards: tuple[Any, ...], /) -> tuple[Any, bytes]: ...
def check_guards(checklist: tuple[Any, bytes], /) -> list[Tensor] | None: ...
def compile(
    text: str, gpu: int, batch: int, inspected: tuple[int, int, int] | None, preference: int, /
) -> tuple[Any, ...]: ...
def serves(plan: object, batch: int, /) -> bool: ...
def launches(plan: object, batch: int, /) -> list[tuple[Any, ...]]: ...
def ingredients() -> tuple[list[tuple[str, str]], list[list[str]]]: ...
def save(
    ports: list[Any], input_count: int, variants: list[Any], weights: bytes, targets: list[Any], /
) -> bytes: ...
def locate(name: str, /) -> str: ...
def run(call: tuple[Any, ...], tensors: list[Tensor], /) -> Any: ...
def make_sampler(
    text: str | None,
    gpu: int,
    shape: tuple[int, bool, int, int, bool],
    inspected: tuple[int, int, int] | None,
    /,
) -> tuple[Any, ...]: ...
def advance(
    sampler: object,
    schedule: tuple[int, ...],
    buffers: tuple[Tensor | None, ...],
    data: tuple[Tensor, ...],
    evaluate: Callable[[int, memoryview, memoryview], None] | None,
    gpu: int,
    threads: int,
    step: int,
    seconds: float,
    /,
) -> int: ...
def admits(call: tuple[Any, ...], tensors: list[Tensor], /) -> bool: ...
def compare(
    slices: tuple[Tensor, Tensor, Tensor],
    aside: Tensor | None,
    partials: Tensor | None,
    count: int,
    are_integers: bool,
    scale: float,
    tolerance: float,
    gpu: int,
    /,
) -> tuple[float, float, float, float, float, float]: ...
