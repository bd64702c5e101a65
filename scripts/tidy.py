"""Runs clang-tidy. Usage: tidy.py sources|package

`package` needs the package built. It reads the binding, with PyTorch's dlpack.h, and the skeletons
as generated kernels include them.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNEL_FOLDERS = [f"-I{folder}" for folder in sorted(ROOT.glob("kernels/**/"))]
C_FLAGS = ["-std=c11", "-D_GNU_SOURCE", f"-I{ROOT}/include", f"-I{ROOT}/src", *KERNEL_FOLDERS]
C_FLAGS += [f"-I{ROOT}/tools", '-DTESTS_FOLDER="tests"']
# A third of the analyzer's usual budget for a function, which recursive passes always use up.
C_FLAGS += ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=75000"]
C_FLAGS += ["-isystem", sysconfig.get_path("include"), '-DFW_PACKAGE_VERSION="0"']
CUDA_FLAGS = ["-xc++", "-std=c++17", "-include", ROOT / "scripts/cuda_builtins.h", *KERNEL_FOLDERS]
# A skeleton is a template: its macros take types and names, its conditions are constant for any one
# kernel, each hook has every parameter, and tiles are filled and read phase by phase. Some of its
# files are included once for each set of hooks.
NOT_FOR_KERNELS = [
    "bugprone-branch-clone",
    "bugprone-implicit-widening-of-multiplication-result",
    "bugprone-macro-parentheses",
    "clang-analyzer-*",
    "misc-redundant-expression",
    "misc-unused-parameters",
    "readability-duplicate-include",
]


def tidy(job):
    path, options, flags = job
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", *options, path]
    done = subprocess.run([*command, "--", *flags], capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stdout, done.stderr)
    return done.returncode


def sources(_folder):
    patterns = (
        "src/**/*.c",
        "tools/*.c",
        "tests/*/*.c",
        "bench/*.c",
        "examples/c/*.c",
    )
    return [(path, [], C_FLAGS) for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def package(folder):
    import torch
    from sample_kernels import sample_sources

    dlpack = ["-isystem", Path(torch.__file__).with_name("include") / "ATen"]
    yield from ((path, [], C_FLAGS + dlpack) for path in sorted(ROOT.glob("python/binding/*.c")))
    relaxed = [f"--checks={','.join(f'-{check}' for check in NOT_FOR_KERNELS)}"]
    for number, (target, source) in enumerate(sample_sources()):
        path = Path(folder, f"kernel{number}.c")
        path.write_text(source)
        yield path, relaxed, CUDA_FLAGS if target else C_FLAGS


with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
    jobs = {"sources": sources, "package": package}[sys.argv[1]](scratch)
    sys.exit(int(any(list(pool.map(tidy, jobs)))))
