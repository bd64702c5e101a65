"""Runs clang-tidy on all the C code, and on the skeletons as generated kernels include them."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import fusewright
from fusewright.plans import Plan, Preference

ROOT = Path(__file__).parents[1]
KERNEL_FOLDERS = [f"-I{folder}" for folder in sorted(ROOT.glob("kernels/*"))]
C_FLAGS = ["-std=c11", "-D_GNU_SOURCE", f"-I{ROOT}/include", f"-I{ROOT}/src", *KERNEL_FOLDERS]
C_FLAGS += [f"-I{ROOT}/kernels"]
C_FLAGS += ["-isystem", sysconfig.get_path("include"), "-DPy_LIMITED_API=0x030B0000"]
CUDA_FLAGS = ["-xc++", "-std=c++17", "-include", ROOT / "scripts/cuda_builtins.h", *KERNEL_FOLDERS]
# A skeleton is a template: its macros take types and names, its conditions are constant for any one
# kernel, each hook has every parameter, and tiles are filled and read phase by phase.
NOT_FOR_KERNELS = [
    "bugprone-branch-clone",
    "bugprone-implicit-widening-of-multiplication-result",
    "bugprone-macro-parentheses",
    "clang-analyzer-*",
    "misc-redundant-expression",
    "misc-unused-parameters",
]


def sample(x):
    """Uses both floating dtypes, an integer one, both kinds of draw and a split reduction."""
    noisy = (x + torch.randn_like(x)).tanh() + torch.rand_like(x, dtype=torch.float64)
    return noisy.softmax(1), noisy.argmax(1)


def chain(x, weight):
    """Two levels, with a reduction over the channels and a store of each kind."""
    pooled = torch.nn.functional.max_pool2d(torch.conv_transpose2d(x, weight, stride=2).exp(), 2)
    return pooled.sigmoid(), pooled.softmax(1).amax(1)


def network(x, first, second):
    """Two layers, a row reduction and a sum over the batch."""
    return ((x @ first).softmax(1) @ second).square().sum()


def sample_sources():
    fused, x = fusewright.fuse(sample, rng="fast"), torch.empty(2, 1 << 20)
    operands = torch.empty(8, 2, 8, 32), torch.empty(2, 8, 3, 3)
    for target in (None, "sm_90"):
        yield target, fusewright.explain(fused, x, target=target).kernels[0].source
    for target, preference in (
        (None, Preference.KERNELS),
        ("sm_120", Preference.KERNELS),
        ("sm_90", Preference.TENSOR_CORES),
    ):
        Plan.preference = preference
        yield target, fusewright.explain(chain, *operands, target=target).kernels[0].source
    for product in (torch.mm, lambda a, b: (a @ b).logsumexp(1)):
        report = fusewright.explain(product, torch.empty(9, 8), torch.empty(8, 200), target="sm_90")
        yield "sm_90", report.kernels[0].source
    Plan.preference = Preference.NETWORKS
    for target, rows in ((None, 32), ("sm_90", 32), ("sm_90", 1 << 16)):
        operands = torch.empty(rows, 250), torch.empty(250, 128), torch.empty(256, 128).T
        yield target, fusewright.explain(network, *operands, target=target).kernels[0].source


def tidy(job):
    path, options, flags = job
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", *options, path]
    done = subprocess.run([*command, "--", *flags], capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stdout, done.stderr)
    return done.returncode


def main(folder):
    patterns = ("src/*/*.c", "python/binding/*.c", "tests/c/*.c")
    jobs = [(path, [], C_FLAGS) for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    relaxed = [f"--checks={','.join(f'-{check}' for check in NOT_FOR_KERNELS)}"]
    for number, (target, source) in enumerate(sample_sources()):
        path = Path(folder, f"kernel{number}.c")
        path.write_text(source)
        jobs.append((path, relaxed, CUDA_FLAGS if target else C_FLAGS))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(any(list(pool.map(tidy, jobs))))


with tempfile.TemporaryDirectory() as scratch:
    sys.exit(main(scratch))
