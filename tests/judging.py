"""Small tasks and candidates for the judge's tests."""

import dataclasses
import functools
import os
import textwrap
from pathlib import Path

import torch

from fusewright.judge.entries import Candidate, Options, Origin, TaskFile, digest
from fusewright.judge.judging import Judge, Stage
from fusewright.judge.results import Result
from fusewright.judge.store.database import Store

PRELUDE = "import gc, os, sys, threading, time\nimport torch\nfrom torch import nn\n"


def _indented(code):
    return textwrap.indent(textwrap.dedent(code).strip(), " " * 8)


def module_source(name, forward, init="pass", top=""):
    forward = forward if "return" in forward else f"return {forward}"
    return (
        f"{PRELUDE}{textwrap.dedent(top)}\nclass {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{_indented(init)}\n"
        f"    def forward(self, x, y=None):\n{_indented(forward)}\n"
    )


def task_source(forward, inputs="torch.rand(rows, 64)", init="pass"):
    return (
        module_source("Model", forward, init, "rows = 32")
        + f"def get_inputs():\n    return [{inputs}]\ndef get_init_inputs():\n    return []\n"
    )


def candidate_source(forward, init="pass", top=""):
    return module_source("ModelNew", forward, init, top)


def _folder():
    return Path(os.environ["FUSEWRIGHT_TEST_CACHE"])


@functools.cache
def judge_on(device, options):
    """The tests share a database, and so their baselines."""
    return Judge(torch.device(device), options, Store(_folder() / "results.db"))


def task_file(source):
    path = _folder() / f"task_{os.getpid()}_{digest(source)}.py"
    path.write_text(source)
    return TaskFile.read(path, {})


def judged(task, candidate, device="cpu", stage=Stage.CORRECTNESS, **options):
    """`candidate` is source, or a Candidate."""
    if isinstance(candidate, str):
        candidate = Candidate("kernel.py", "python", candidate.encode(), Origin())
    options = Options(**{"compile": False, "seed": 1} | options)
    return judge_on(device, options).judge(task_file(task), candidate, stage)


def timed(task, candidate, device="cpu", **options):
    return judged(task, candidate, device, Stage.TIMING, **options)


def failed_on(result):
    assert (result.status, result.correctness, result.runtime) == ("wrong", False, -1), result
    return result.failing_input["name"]


def passed(result):
    assert (result.status, result.correctness) == ("correct", True), result.message
    return result


def made_up(candidate, runtime=None, spread=0.0, **fields):
    """A result with no judging behind it. With no runtime, it is wrong."""
    result = Result("task", candidate, "wrong", "it is wrong", candidate_digest=candidate)
    result.hardware, result.files = "A card", {"task.py": task_source("x"), "candidate.py": "pass"}
    if runtime:
        result.status, result.correctness, result.message = "correct", True, None
        result.runtime = runtime
        result.runtime_stats = {"spread": spread, "min": runtime, "max": runtime + 2 * spread}
        result.eager_runtime, result.speedup = 8.0, 8 / runtime
    return dataclasses.replace(result, **fields)
