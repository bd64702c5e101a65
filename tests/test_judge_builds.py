"""Candidates in C++, CUDA and Triton. Most leave out PyTorch's headers, which take a minute."""

import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from fusewright.judge.entries import Candidate, Options, Origin, TaskFile
from fusewright.judge.judging import Stage
from fusewright.judge.worker import session
from judging import candidate_source, judge_on, judged, passed, task_source, timed
from support import ROOT

needs_nvcc = pytest.mark.skipif(
    not (shutil.which("nvcc") and torch.version.cuda), reason="needs nvcc and a CUDA PyTorch"
)
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
LOGSUMEXP = (ROOT / "tasks/logsumexp.py").read_text()
DOUBLED = task_source("x * 2")
FUNCTIONAL = """
import torch
def forward_fn(x, gain):
    return x * gain
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(width))
    def forward(self, x, fn=forward_fn):
        return fn(x, self.gain)
def get_inputs(rows=10**9, width=1):
    return [torch.randn(rows, width)]
"""
PYBIND = """
#include <torch/extension.h>
__global__ void scale(const float *x, const float *gain, float *out) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    out[at] = x[at] * gain[threadIdx.x];
}
torch::Tensor forward(torch::Tensor x, torch::Tensor gain) {
    auto out = torch::empty_like(x);
    scale<<<x.size(0), x.size(1)>>>(x.data_ptr<float>(), gain.data_ptr<float>(),
                                    out.data_ptr<float>());
    return out;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
"""


def inline(sources):
    return f"""
        import ctypes
        from torch.utils.cpp_extension import load_inline
        path = load_inline("own", {sources}, is_python_module=False, no_implicit_headers=True)
    """


def example(name):
    return Candidate.read(str(ROOT / f"examples/candidates/logsumexp_{name}.py"), Origin())


@pytest.fixture
def functional(tmp_path):
    (tmp_path / "task_7").mkdir()
    (tmp_path / "task_7/func_forward.py").write_text(FUNCTIONAL)
    sizes = {"single_input_configs": [{"rows": 5}], "single_shared_configs": [{"width": 96}]}
    (tmp_path / "task_7/config_forward.json").write_text(json.dumps(sizes))
    return TaskFile.read(tmp_path / "task_7/func_forward.py", {})


def test_cpp_is_compiled_once_even_after_a_killed_build():
    code = 'extern "C" void twice(float *x, float *y, int n) { while (n--) y[n] = 2 * x[n]; }'
    top = (
        inline(repr(code))
        + """
        print(path, os.stat(path).st_mtime_ns, file=open("built", "a"))
        open(os.path.dirname(path) + "/lock", "w")
        library = ctypes.CDLL(path)
    """
    )
    forward = """
        out = torch.empty_like(x)
        library.twice(*(ctypes.c_void_p(t.data_ptr()) for t in (x, out)), x.numel())
        return out
    """
    source = candidate_source(forward, top=top)
    assert not passed(timed(DOUBLED, source)).only_pytorch
    passed(judged(DOUBLED, source, seconds=60))
    [log] = Path(os.environ["FUSEWRIGHT_CACHE"]).glob("candidates/*/home/built")
    first, second = log.read_text().splitlines()
    assert first == second


@needs_nvcc
@pytest.mark.parametrize("verbose", [False, True])
def test_a_compile_error_that_mentions_blockidx(verbose):
    code = "__global__ void fill(float *x) { x[blockIdx.w] = 1; }"
    top = inline(f"[], cuda_sources={code!r}, verbose={verbose}")
    result = judged(DOUBLED, candidate_source("x", top=top))
    assert (result.status, result.compiled) == ("compile_error", False)
    assert 'has no member "w"' in result.message
    assert "x[blockIdx.w]" in result.metadata["compilation_error"]
    assert "-isystem" not in result.message


@needs_nvcc
def test_cuda_is_compiled_and_not_run_on_a_cpu(functional):
    top = inline("[], cuda_sources='__global__ void fill(float *x) { *x = 1; }'")
    result = judged(DOUBLED, candidate_source("x * 2", top=top))
    assert (result.status, result.compiled, result.correctness) == ("not_run", True, False)
    bare = """
        #include <Python.h>
        __global__ void nothing() {}
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "candidate"};
        PyMODINIT_FUNC PyInit_candidate() { return PyModule_Create(&definition); }
    """
    result = judge_on("cpu", Options()).judge(functional, Candidate("a.cu", "cuda", bare.encode()))
    assert result.message == "candidate.cu does not define forward"


@needs_triton
def test_triton_is_not_run_on_a_cpu():
    assert judged(LOGSUMEXP, example("triton")).status == "not_run"


def test_a_functional_task_takes_its_sizes_from_beside_it(functional):
    ours = Candidate.read("fusewright", Origin())
    result = passed(judge_on("cpu", Options()).judge(functional, ours, Stage.CORRECTNESS))
    assert (result.task, result.problem_id) == ("task_7", 7)


@needs_nvcc
@pytest.mark.gpu
def test_a_pybind_file(functional):
    candidate = Candidate("forward.cu", "cuda", PYBIND.encode())
    result = passed(judge_on("cuda", Options(compile=False)).judge(functional, candidate))
    assert (result.kernel_count, result.only_pytorch) == (1, False)
    assert result.kernel_names[0].startswith("scale(")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [pytest.param("cuda", marks=needs_nvcc), pytest.param("triton", marks=needs_triton)]
)
def test_the_example_candidates(name):
    result = passed(timed(LOGSUMEXP, example(name), "cuda", profile=True))
    assert (result.kernel_count, result.only_pytorch) == (1, False)
    assert (result.robustness["strided"] == "ok") == (name == "cuda")
    assert "merge" in result.files["profile.txt"]
    assert ("nsight.txt" in result.files) == bool(shutil.which("ncu"))


def test_old_builds_are_removed_and_recent_ones_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(session, "MOST_BUILDS", 1)
    (tmp_path / "cache").mkdir(mode=0o700)
    old, recent = (tmp_path / "cache/candidates" / name for name in ("old", "recent"))
    for folder in (old, recent):
        (folder / "objects").mkdir(parents=True)
    os.utime(old, (0, 0))
    passed(judged(DOUBLED, candidate_source("x * 2")))
    assert (old.exists(), recent.exists()) == (False, True)
