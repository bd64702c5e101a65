"""How many seeded faults the judge misses, beside KernelBench's allclose, on shrunk problems."""

import collections
import copy
import itertools
import random
import sys
import time

import torch

import injection
from common import CPU, HERE, kernelbench_paths
from fusewright.core import task_files
from fusewright.core.trees import tensors_in
from fusewright.judge import evaluate

PROBLEMS = {
    1: [1, 3, 14, 20, 23, 33, 36, 40, 42, 47, 63, 89],
    2: [1, 4, 9, 12, 18, 22, 33, 37, 52, 64, 76, 99],
    3: [1, 3, 4, 6, 17, 43],
}
FAULTS_OF_A_KIND = 3
# A fault changes a result if it moves a float64 output by this share, which float32 can show.
LEAST_CHANGE = 1e-5
CANDIDATE = """
class ModelNew(Model):
    def forward(self, *inputs):
        with Injection({change}, {number}):
            return super().forward(*inputs)
"""
FUSED = """
import fusewright
class ModelNew(Model):
    def forward(self, *inputs):
        return fused(self, *inputs)
fused = fusewright.fuse(Model.forward)
"""


def shrunk(name, value):
    if isinstance(value, tuple | list):
        return type(value)(shrunk(name, each) for each in value)
    if "groups" in name:
        return min(value, 4)
    is_space = any(word in name for word in ("height", "width", "depth"))
    return (
        min(value, 4 if "batch" in name else 16 if is_space else 64)
        if type(value) is int
        else value
    )


def settings_of(path):
    names = vars(task_files.execute(path, {}))
    pairs = ((name, names[name]) for name in task_files.setting_names(path))
    return {name: shrunk(name, value) for name, value in pairs if shrunk(name, value) != value}


def changes_a_result(task, change, number):
    """On the task's inputs, or on normal ones of two sizes with every parameter moved. Zeros stay,
    since they are a task's triangles and masks."""
    model = copy.deepcopy(task.model).double()
    for scale in (None, 1, 10):
        inputs = [x.double() if x.is_floating_point() else x for x in task.inputs]
        if scale:
            inputs = [
                scale * torch.randn_like(x) * (x != 0) if x.is_floating_point() else x
                for x in inputs
            ]
            for parameter in model.parameters():
                parameter.add_(0.05 * torch.randn_like(parameter))
        right = tensors_in(model(*(x.clone() for x in inputs)))
        with injection.Injection(change, number) as injected:
            wrong = tensors_in(model(*(x.clone() for x in inputs)))
        if not injected.taken:
            return False
        if any((a - b).norm() > LEAST_CHANGE * b.norm() for a, b in zip(wrong, right, strict=True)):
            return True
    return False


def faults_for(task, source):
    with injection.Injection(lambda *_: None) as counting:
        copy.deepcopy(task.model)(*(x.clone() for x in task.inputs))
    for kind, change in injection.FAULTS.items():
        numbers = source.sample(range(counting.count), counting.count)
        changing = (number for number in numbers if changes_a_result(task, change, number))
        yield from ((kind, change, n) for n in itertools.islice(changing, FAULTS_OF_A_KIND))


def candidate(change, number=None):
    text = (HERE / "injection.py").read_text()
    return text + CANDIDATE.format(change=change.__name__, number=number)


def judge_faults():
    counts = collections.defaultdict(collections.Counter)
    for level, problems in PROBLEMS.items():
        for path in map(kernelbench_paths(level).get, problems):
            print(path.name, file=sys.stderr, flush=True)
            settings = settings_of(path)
            task = task_files.load(path, CPU, settings)
            right = [("right", candidate(change)) for change in injection.REWRITES.values()]
            faults = faults_for(task, random.Random(path.name))
            wrong = [(kind, candidate(*rest)) for kind, *rest in faults]
            for kind, source in (*right, ("right", FUSED), *wrong):
                result = evaluate(path, source, device=CPU, settings=settings, time=False, seed=1)
                if result["status"] not in ("correct", "wrong"):
                    sys.exit(f"{path.name}: {result['message']}")
                errs = {
                    name: result[name] != (kind == "right") for name in ("correctness", "allclose")
                }
                for row in (kind, *["all faults"] * (kind != "right")):
                    counts[row].update(errs | {"all": 1})
                if errs["correctness"]:
                    print(
                        path.name, kind, source.splitlines()[-2], result["message"], file=sys.stderr
                    )
    rows = [["candidates", "count", "the judge errs", "allclose errs"]]
    for kind in (*injection.FAULTS, "all faults", "right"):
        rows.append(
            [kind, *(str(counts[kind][name]) for name in ("all", "correctness", "allclose"))]
        )
    return rows


def warm_check():
    task, times = HERE.parent / "tasks/logsumexp.py", []
    for number in range(6):
        start = time.perf_counter()
        result = evaluate(task, f"ModelNew = Model\nnumber = {number}", time=False)
        times.append(time.perf_counter() - start)
        assert result["correctness"], result["message"]
    warm = sorted(times[1:])[2]
    figures = f"{times[0]:.2f} s", f"{warm:.2f} s", "1 s", "met" if warm < 1 else "MISSED"
    return [["evaluate, a check", "first", "then", "target", ""], [result["hardware"], *figures]]


CPU_SECTIONS = {"kernelbench-faults": judge_faults, "evaluate": warm_check}
