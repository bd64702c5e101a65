"""`fusewright export --candidate`."""

import ast
import shutil
from pathlib import Path

import pytest
import torch

from fusewright.checking.promise import check
from fusewright.cli.main import main
from fusewright.core import task_files
from fusewright.exporting.candidate import export
from fusewright.judge.entries import Candidate, Options, Origin, TaskFile
from fusewright.judge.judging import Stage
from judging import judge_on, passed, task_source
from support import ROOT, hopper

needs_nvcc = pytest.mark.skipif(
    not (shutil.which("nvcc") and torch.version.cuda), reason="needs nvcc and a CUDA PyTorch"
)
SIZES = {
    "cpu": {"voxel_head": {"batch": 2, "depth": 2}, "contraction": {"batch": 1, "rows": 2}},
    "cuda": {"voxel_head": {"batch": 8}, "contraction": {"batch": 1, "rows": 16}},
}


@pytest.fixture
def loaded(device, tmp_path, monkeypatch):
    """From a task's path and settings: its model, the exported one, and inputs."""
    if device.type == "cuda" and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))

    def load(path, settings):
        with torch.enable_grad():
            source, _, _, fallbacks = export(path, device, settings)
        assert "the whole model" not in fallbacks
        imports = [
            n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)
        ]
        assert not any("fusewright" in ast.unparse(node) for node in imports)
        names, definition = {}, task_files.Definition(path, settings)
        exec(source, names)  # As KernelBench does.
        exported = definition.model(device, names["ModelNew"])
        return definition.model(device), exported, definition.inputs(device, 0)

    return load


@pytest.mark.parametrize("name", ["logsumexp", "metropolis", "cvae", "voxel_head", "contraction"])
def test_the_founding_tasks(loaded, device, name):
    model, exported, inputs = loaded(ROOT / f"tasks/{name}.py", SIZES[device.type].get(name, {}))
    assert check(model, exported, inputs).problem is None


def test_a_mask_may_come_as_floats_as_kernelbench_casts_it(loaded, tmp_path):
    source = task_source("(x * y).cumsum(1)", "torch.rand(rows, 64), torch.rand(rows, 64) > 0.5")
    (tmp_path / "task.py").write_text(source)
    model, exported, (x, mask) = loaded(tmp_path / "task.py", {})
    torch.testing.assert_close(exported(x, mask.float()), model(x, mask))


def test_steps_left_to_pytorch_views_and_changed_buffers(loaded, tmp_path):
    init = "self.parts = nn.ModuleDict({'a b\\'\\n': nn.BatchNorm1d(64)})"
    forward = """
        normed = self.parts["a b'\\n"](x * y)
        values, places = normed.T.sort(1)
        running = (values[1:] + 1).clone().renorm_(2, 0, 1.0)
        return {"sum": running.clamp(max=float("inf")).logsumexp(0), "rest": [places, x[0], 3]}
    """
    (tmp_path / "task.py").write_text(task_source(forward, "torch.rand(rows, 64), 0.5", init))
    model, exported, (x, y) = loaded(tmp_path / "task.py", {"rows": 8})
    assert check(model, exported, [x, y]).problem is None
    model(x, y)
    torch.testing.assert_close(exported.state_dict(), model.state_dict())
    strided = x.T.contiguous().T
    torch.testing.assert_close(exported(strided, y), model(strided, y))
    with pytest.raises(ValueError, match=r"made for inputs\[1\] = 0.5"):
        exported(x, 2.0)
    with pytest.raises(ValueError, match=r"not torch.float32 \(4, 64\)"):
        exported(x[:4], y)


def test_a_model_that_cannot_be_captured_says_so(tmp_path, capsys):
    (tmp_path / "task.py").write_text(task_source("x if x.sum() > 0 else -x"))
    assert main(["export", str(tmp_path / "task.py"), "--candidate", str(tmp_path / "out.py")]) == 0
    assert "Kernels: 0. Left to PyTorch: the whole model." in capsys.readouterr().out
    assert "# Left to PyTorch, the whole model" in (tmp_path / "out.py").read_text()
    assert (
        main(["export", str(tmp_path / "task.py"), "--candidate", str(tmp_path / "task.py")]) == 2
    )
    assert "would replace the task" in capsys.readouterr().err


@needs_nvcc
def test_an_export_for_a_gpu_compiles_and_is_judged(device, tmp_path):
    task, out = ROOT / "tasks/metropolis.py", str(tmp_path / "out.py")
    target = ["--target", "sm_90"] if device.type == "cpu" else []
    assert main(["export", str(task), "--candidate", out, "--device", device.type, *target]) == 0
    entries = TaskFile.read(task, {}), Candidate.read(out, Origin())
    result = judge_on(device, Options()).judge(*entries, Stage.CORRECTNESS)
    if device.type == "cpu":
        assert (result.status, result.compiled) == ("not_run", True), result.message
    else:
        assert passed(result).random == "draw for draw"


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize(
    ("product", "shapes", "mark"),
    [
        ("linear({}, {})", "torch.randn(200, 256), torch.randn(520, 256)", "EncodeTiled"),
        ("linear({}, {})", "torch.randn(1, 256), torch.randn(520, 256)", "fw_gemv"),
        (
            "conv2d({}.movedim(3, 1), {}.movedim(3, 1), None, 2, 1).movedim(1, 3)",
            "torch.randn(3, 20, 17, 64), torch.randn(48, 3, 3, 64)",
            "EncodeIm2col",
        ),
    ],
    ids=["linear", "one row", "convolution"],
)
def test_an_export_launches_hoppers_products(product, shapes, mark, device, tmp_path):
    task, out = tmp_path / "task.py", str(tmp_path / "out.py")
    forward = f"torch.nn.functional.{product}.relu()".format("x.bfloat16()", "y.bfloat16()")
    task.write_text(task_source(forward, shapes))
    target = ["--target", "sm_90"] if device.type == "cpu" else []
    assert main(["export", str(task), "--candidate", out, "--device", device.type, *target]) == 0
    if device.type == "cpu" or torch.cuda.get_device_capability() == (9, 0):
        assert mark in Path(out).read_text()
    entries = TaskFile.read(task, {}), Candidate.read(out, Origin())
    result = judge_on(device, Options()).judge(*entries, Stage.CORRECTNESS)
    assert result.compiled if device.type == "cpu" else passed(result), result.message


@needs_nvcc
@hopper
@pytest.mark.slow
def test_an_export_launches_a_loop(device, tmp_path):
    task, out = tmp_path / "task.py", str(tmp_path / "out.py")
    forward = "torch.gru(x, x[:1] * 0, [y / 20, y / 30], False, 1, 0.0, False, False, False)[0]"
    task.write_text(task_source(forward, "torch.randn(5, 2, 400), torch.randn(1200, 400)"))
    target = ["--target", "sm_90"] if device.type == "cpu" else []
    assert main(["export", str(task), "--candidate", out, "--device", device.type, *target]) == 0
    assert "NonPortableCluster" in Path(out).read_text()
    entries = TaskFile.read(task, {}), Candidate.read(out, Origin())
    result = judge_on(device, Options()).judge(*entries, Stage.CORRECTNESS)
    assert result.compiled if device.type == "cpu" else passed(result), result.message
