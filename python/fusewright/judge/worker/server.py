"""A candidate's process. It is given inputs and asked for outputs, and never holds an answer."""

from __future__ import annotations

import functools
import json
import pickle
import socket
from collections.abc import Iterator
from typing import Any

import torch

from fusewright.checking import timing
from fusewright.checking.distances import Index
from fusewright.core.task_files import SEED, reseed
from fusewright.core.trees import ATOMS, leaves, tensors_in
from fusewright.judge import hardware, messages, parameters
from fusewright.judge.worker import nsight, profiler_trace, shared_buffer
from fusewright.judge.worker.building import Build, Recipe
from fusewright.judge.worker.confinement import Cell
from fusewright.judge.worker.graphed import Graphed
from fusewright.report import explain

_POISON = 0xFF


def _taken(output: Any) -> Any:
    """A copy, which nothing that the candidate left running can change."""
    if type(output) in (torch.Tensor, torch.nn.Parameter):
        return output.detach().clone()
    if not isinstance(output, ATOMS):
        raise TypeError(f"an output is a {type(output).__name__}, and not a plain torch.Tensor")
    return output


def _form(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return [str(output.dtype).removeprefix("torch."), list(output.shape), str(output.device)]
    return repr(output)


class Worker:
    """Its public methods are the judge's requests. One that yields does more after its reply."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._storages: list[torch.Tensor] = []
        self._sets: list[list[Any]] = []
        self._outputs: list[Any] = []
        self._clock: profiler_trace.DeviceClock | None = None

    def ping(self) -> None:
        pass

    def open_task(self, recipe: Recipe) -> None:
        self._build, self._device = Build(recipe), recipe.device
        self._wait = timing.waiter(recipe.device)

    def compile(self) -> None:
        self._build.compile()

    def open_window(self, handle: bytes | None) -> bool:
        self._shared_buffer = shared_buffer.SharedBuffer(self._device, self._memory)
        return handle is not None and self._shared_buffer.open(handle)

    def construct(
        self, perturbed: dict[str, int], arguments: dict[int, float]
    ) -> list[parameters.Held]:
        self._model = None
        self._model = model = self._build.model(arguments)
        held = parameters.inventory(model)
        parameters.perturb(model, perturbed)
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self._run: Any = model
        return held

    def amplify(self, names: list[str]) -> None:
        model: Any = self._model
        parameters.amplify(model, names)

    def rehearse(self) -> None:
        self._run(*self._build.definition.inputs(self._device, SEED))
        self._wait()
        self.release()

    def load_compiler(self) -> None:
        torch.compile(torch.neg)(torch.ones(1, device=self._device))
        self._wait()

    def probe(self, kind: type[parameters.Probe] | None, groups: list[list[str]]) -> None:
        """Has calls give gradients or state in place of the outputs, or with None no longer."""
        model: Any = self._model
        self._run = kind(model, groups) if kind else model

    def allocate(self, sets: list[list[Any]], sizes: list[int]) -> None:
        """Inputs keep their addresses when they can, as they do in a training loop."""
        self._outputs, self._sets = [], []
        if sizes != [storage.numel() for storage in self._storages]:
            self._storages = []
            if isinstance(self._model, Graphed):
                self._model.forget()
            self._storages = [
                torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes
            ]
        self._sets = shared_buffer.unpacked(sets, self._storages)

    def fill(self, pieces: list[shared_buffer.Piece]) -> None:
        for number, start, place, count in pieces:
            self._storages[number][start : start + count] = self._shared_buffer.bytes[
                place : place + count
            ]
        self._wait()

    def fetch(self, number: int, rows: slice | None, index: Index) -> None:
        piece = self._outputs[number] if rows is None else self._outputs[number][rows]
        piece = piece[index]
        self._shared_buffer.viewed(piece.dtype, piece.shape).copy_(piece)
        self._wait()

    def _restore(self, seed: int) -> None:
        model: Any = self._model
        for name, buffer in model.named_buffers():
            if name in self._buffers and buffer.shape == self._buffers[name].shape:
                buffer.copy_(self._buffers[name])
        reseed(seed, self._device)

    def _take(self, result: Any) -> None:
        self._outputs = list(map(_taken, leaves(result)))
        self._wait()

    def forms(self) -> list[Any]:
        return list(map(_form, self._outputs))

    def show_inputs(self) -> None:
        self._outputs = tensors_in(self._sets[0])

    def release(self) -> None:
        """Leaves room on the GPU for the judge."""
        torch.cuda.empty_cache()

    def release_all(self) -> None:
        self._storages, self._sets, self._outputs = [], [], []
        self.release()

    def call(self, seed: int, output_bytes: list[int]) -> None:
        """Memory that an output may be given holds NaN, so that an unwritten element shows."""
        self._outputs = []
        self._restore(seed)
        poison = [
            torch.full((size,), _POISON, dtype=torch.uint8, device=self._device)
            for size in output_bytes
        ]
        del poison
        self._wait()
        result = self._run(*self._sets[0])
        self._wait()
        self._take(result)

    def _capture_graphs(self) -> None:
        if isinstance(self._model, Graphed):
            self._model.capture(self._sets)

    def prepare_loop(self, seed: int, kept: int) -> None:
        """One call for each set of inputs. The one that is kept starts from the seed."""
        self._kept: Any = None
        self._capture_graphs()
        self._loop: list[timing.Runner] = [functools.partial(self._run, *x) for x in self._sets]
        run = self._loop[kept]

        def keep() -> None:
            if kept:
                reseed(seed, self._device)
            self._kept = run()

        self._loop[kept] = keep
        self._restore(seed)
        self._wait()

    def loop(self) -> Iterator[list[float]]:
        """Its seconds, and those in which one of its threads waited for a core."""
        before = hardware.seconds_kept_waiting()
        seconds = timing.elapsed(self._loop, self._wait)
        yield [seconds, max(hardware.seconds_kept_waiting() - before, 0)]
        self._take(self._kept)
        self._kept, self._loop = None, []

    def start_singles(self) -> None:
        self._evict = hardware.evictor(self._device)
        self._walls: list[float] = []
        if self._device.type == "cuda":
            self._clock = profiler_trace.DeviceClock(self._device)

    def single(self, seed: int, is_cold: bool) -> None:
        """Times a call on the last set of inputs. Any before it only bring in code and weights."""
        self._capture_graphs()
        for inputs in self._sets[:-1]:
            self._run(*inputs)
        self._wait()
        self._restore(seed)
        if is_cold:
            self._evict()
        mark, results = self._clock.mark if self._clock else tuple, []
        mark()
        run = [lambda: results.append(self._run(*self._sets[-1]))]
        self._walls.append(timing.elapsed(run, self._wait))
        mark()
        self._take(results.pop())

    def stop_singles(self) -> list[float]:
        clock, self._clock, self._evict = self._clock, None, tuple
        return clock.stop() if clock else self._walls

    def survey(self, keep: bool) -> dict[str, Any]:
        self._outputs = []
        return profiler_trace.survey(
            functools.partial(self._run, *self._sets[0]), self._device, keep=keep
        )

    def nsight(self, recipe: Recipe, cell: Cell | None) -> str:
        return nsight.report(recipe, cell)

    def explain(self) -> tuple[list[str], str]:
        report = explain(self._run, *self._sets[0])
        sources = [f"/* {kernel.name} */\n{kernel.source}" for kernel in report.kernels]
        return [fallback.op for fallback in report.library + report.fallbacks], "\n".join(sources)


@torch.no_grad()
def serve(channel: socket.socket, memory: int) -> None:
    worker, requests = Worker(memory), channel.makefile("rb")

    def reply(succeeded: bool, answer: Any) -> None:
        channel.sendall(json.dumps([succeeded, answer]).encode() + b"\n")

    while length := int.from_bytes(requests.read(8)):
        try:
            name, arguments = pickle.loads(requests.read(length))
            answer = getattr(worker, name)(*arguments)
            for each in answer if isinstance(answer, Iterator) else [answer]:
                reply(True, each)
        except BaseException as error:
            reply(False, messages.describe(error, "candidate.py"))
