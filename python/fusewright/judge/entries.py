"""What is judged: a task, a candidate, and the options that a verdict depends on."""

from __future__ import annotations

import ast
import functools
import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from fusewright import _native
from fusewright.core import task_files
from fusewright.core.task_files import FUNCTIONAL_ARGUMENTS, TaskError

MOST_SOURCE_BYTES = 1 << 20
OURS = "fusewright"
_GPU_PACKAGES = {"triton", "tilelang", "cutlass", "cupy", "pycuda"}

Kind = Literal["python", "cuda", "fusewright", "eager", "compile", "compile_tf32", "compile_graph"]
DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def read_source(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            code = file.read(MOST_SOURCE_BYTES + 1)
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror}") from None
    if len(code) > MOST_SOURCE_BYTES:
        raise TaskError(f"{path} is over the limit of {MOST_SOURCE_BYTES:,} bytes")
    return code


def _text(code: bytes) -> str:
    return code.decode("utf-8-sig", "replace").replace("\r\n", "\n")


@functools.cache
def _our_build() -> str:
    files = [Path(_native.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))]
    return digest(*(hashlib.sha256(path.read_bytes()).hexdigest() for path in files))


@dataclass(frozen=True)
class TaskFile:
    path: Path
    settings: dict[str, Any]
    source: str
    name: str
    level: int | None
    problem_id: int | None
    digest: str
    # What the model and the inputs are cast to.
    dtype: str | None = None
    # Further settings, each of which is judged.
    workloads: list[dict[str, Any]] | None = None

    @staticmethod
    def read(
        path: Path,
        settings: dict[str, Any],
        dtype: str | None = None,
        workloads: list[dict[str, Any]] | None = None,
    ) -> TaskFile:
        """KernelBench's names give the level and the problem: level2/17_Name.py."""
        source, path = _text(read_source(path)), path.absolute()
        arguments = path.with_name(FUNCTIONAL_ARGUMENTS)
        name = path.parent.name if path.name == "func_forward.py" else path.stem
        levels = (re.fullmatch(r"level_?(\d{1,9})", part) for part in path.parts[-3:-1])
        level = next((int(found[1]) for found in levels if found), None)
        problem = re.match(r"(?:task_)?(\d{1,9})(_|$)", name)
        variety = filter(None, (dtype, [sorted(each.items()) for each in workloads or ()]))
        functional = arguments.exists() and read_source(arguments)
        identity = digest(source, sorted(settings.items()), functional, *variety)
        number = int(problem[1]) if problem else None
        return TaskFile(path, settings, source, name, level, number, identity, dtype, workloads)

    def check_settings(self) -> None:
        for settings in filter(None, (self.settings, *(self.workloads or ()))):
            task_files.check_settings(settings, task_files.setting_names(self.path))

    def each_workload(self) -> list[TaskFile]:
        return [
            TaskFile.read(self.path, self.settings | x, self.dtype) for x in self.workloads or ()
        ]

    def definition(self) -> task_files.Definition:
        return task_files.Definition(self.path, self.settings, DTYPES.get(self.dtype or ""))

    @property
    def source_with_settings(self) -> str:
        try:
            return (
                task_files.source_with(self.path, self.settings) if self.settings else self.source
            )
        except TaskError:  # Judging it will say so.
            return self.source


@dataclass(frozen=True)
class Origin:
    """Who or what wrote a candidate."""

    author: str | None = None
    model: str | None = None
    temperature: float | None = None
    # The id of the result that it was made from.
    parent: str | None = None
    experiment: str | None = None
    sample_id: int = 0


@dataclass(frozen=True)
class Candidate:
    name: str
    kind: Kind
    code: bytes = b""
    origin: Origin = field(default_factory=Origin)

    @staticmethod
    def read(argument: str, origin: Origin) -> Candidate:
        if argument == OURS:
            return Candidate(OURS, "fusewright", origin=origin)
        path = Path(argument)
        if path.suffix not in (".py", ".cu"):
            raise TaskError(f"{argument} is not a .py file, a .cu file or the word {OURS}")
        return Candidate(
            path.name, "cuda" if path.suffix == ".cu" else "python", read_source(path), origin
        )

    @staticmethod
    def of_text(text: str, origin: Origin) -> Candidate:
        code = text.encode(errors="replace")
        if len(code) > MOST_SOURCE_BYTES:
            raise TaskError(f"the candidate is over the limit of {MOST_SOURCE_BYTES:,} bytes")
        is_cuda = "PYBIND11_MODULE" in text and "ModelNew" not in text
        return Candidate("kernel", "cuda" if is_cuda else "python", code, origin)

    @property
    def source(self) -> str:
        return _text(self.code)

    @property
    def file_name(self) -> str:
        return "candidate.py" if self.kind == "python" else "candidate.cu"

    @property
    def digest(self) -> str:
        return digest(self.kind, _our_build() if self.kind == OURS else self.code)

    @property
    def needs_gpu(self) -> bool:
        if self.kind != "python":
            return self.kind == "cuda"
        try:
            return any(map(_is_for_gpu, ast.walk(ast.parse(self.code))))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False


def _is_for_gpu(node: ast.AST) -> bool:
    if isinstance(node, ast.Import):
        return any(alias.name.partition(".")[0] in _GPU_PACKAGES for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return (node.module or "").partition(".")[0] in _GPU_PACKAGES
    if isinstance(node, ast.keyword) and node.arg == "cuda_sources":
        return ast.unparse(node.value) not in ("None", "[]", "''")
    return (
        isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and (re.search(r"__global__\s+(void|__launch_bounds__)", node.value) is not None)
    )


@dataclass(frozen=True)
class Options:
    precision: str = "full"
    backward: bool = False
    profile: bool = False
    # Whether torch.compile is timed too.
    compile: bool = True
    # Whether to replace the baselines that the database has.
    remeasure: bool = False
    # By default each judging draws a new one.
    seed: int | None = None
    # For all that one process is asked to do.
    seconds: float = 600
    # Of the host's, by default half.
    memory_bytes: int | None = None
    # Whether torch.compile is also timed with TF32 allowed for matrix products.
    compile_tf32: bool = False
    # Whether candidates are confined, and the results that they must not read.
    sandbox: bool = True
    database: Path | None = None
