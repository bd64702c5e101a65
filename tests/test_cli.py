"""The `fusewright` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fusewright.cli import run
from fusewright.cli.main import main
from support import ROOT

TASK = """
import torch
print("loading")
rows, width = 10**6, 10**6
shape = (rows, width)
class Model(torch.nn.Module):
    def forward(self, x, scale):
        return (x * scale).softmax(1)
def get_inputs():
    return [torch.rand(shape), 0.5]
def get_init_inputs():
    return []
"""
SMALL = ["--set", "rows=3", "--set", "width=1_0"]


@pytest.fixture
def task(tmp_path):
    path = tmp_path / "1_my task; é.py"
    path.write_bytes(b"\xef\xbb\xbf" + TASK.replace("\n", "\r\n").encode())
    return str(path)


def test_run_as_json_with_sizes_that_others_derive_from(task, device, capsys):
    assert main(["run", task, "--json", "--device", device.type, *SMALL]) == 0
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert (result["correct"], result["kernels"], result["fallbacks"]) == (True, 1, [])
    assert result["settings"] == {"rows": 3, "width": 10}
    assert result["speedup"] == result["eager_us"] / result["fused_us"]
    assert "[1/1]" in printed.err


def test_run_takes_the_founding_tasks_and_names_its_sizes(capsys):
    assert main(["run", "--device", "cpu", "--set", "depth=2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    names = [line.split()[0] for line in lines[2:8]]
    assert names == ["logsumexp", "metropolis", "cvae", "voxel_head", "contraction", "transformer"]
    assert "voxel_head ran with batch=4, depth=2." in lines


def test_a_wrong_result_fails_the_run(task, capsys, monkeypatch):
    monkeypatch.setattr(run, "fuse", lambda model: lambda *inputs: model(*inputs) * 1.001)
    assert main(["run", task, *SMALL]) == 1
    assert "FAILED: output 0 has error 0.001" in capsys.readouterr().out


def test_one_bad_task_does_not_stop_the_others(task, tmp_path, capsys):
    (tmp_path / "empty.py").touch()
    assert main(["run", str(tmp_path / "empty.py"), task, "--json", *SMALL]) == 1
    bad, good = map(json.loads, capsys.readouterr().out.splitlines())
    assert "does not define Model" in bad["problem"]
    assert good["correct"]


def test_bad_arguments_are_named(task, capsys):
    assert main(["run", task, "--set", "height=3"]) == 2
    assert "no task has a module-level height; there is rows" in capsys.readouterr().err
    assert main(["explain", "absent.py"]) == 2
    assert "cannot read absent.py" in capsys.readouterr().err
    for bad in (["--set", "rows"], ["--set", "rows=exit()"], ["--device", "cuda:99"]):
        with pytest.raises(SystemExit):
            main(["run", task, *bad])
        assert bad[1] in capsys.readouterr().err


def test_explain_for_a_gpu_that_is_not_there(capsys):
    path = str(ROOT / "tasks/metropolis.py")
    assert main(["explain", path, "--device", "cpu", "--target", "sm_120", "--source"]) == 0
    printed = capsys.readouterr().out
    assert "sm_120: 1 kernel, 0 ops left to PyTorch" in printed
    assert "fw_normal_f32" in printed


def test_doctor_through_the_installed_command():
    command = [Path(sys.executable).with_name("fusewright"), "doctor"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "found    CPU kernels" in done.stdout


def test_doctor_says_how_to_get_a_compiler(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main(["doctor"]) == 1
    assert "missing  C compiler: no C compiler" in capsys.readouterr().out
