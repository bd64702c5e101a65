"""The kernel cache, and a missing compiler."""

import os
import resource

import pytest
import torch

import fusewright
from fusewright import _native
from fusewright.capture.session import Request, capture
from fusewright.core.targets import TARGETS, Gpu
from fusewright.runtime.plans import Plan
from support import output_of, start_python

PROGRAM = """
    import os
    from fusewright.wrappers import fuser_of
    # This does the slow imports once, and has no kernel.
    fusewright.explain(torch.sort, torch.ones(2, 2))
    for _ in range({forks}):
        os.fork()
    fused = fusewright.fuse(lambda x: x.exp().sum(1), strict=True)
    x = torch.ones(4, 5, device="{device}")
    torch.testing.assert_close(fused(x), x.exp().sum(1))
    [[compiled]] = fuser_of(fused).compiled.values()
    os.write(1, b"%d" % compiled.plans[0].compiled_count)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def compiled_count(target=(0, 0, 0)):
    """A plan for inspection always goes to the disk."""
    captured = capture(Request(torch.neg, (torch.ones(1),), {}, "torch"))
    return Plan(captured, (), target).compiled_count


def runs_a_new_kernel(seed):
    return fusewright.fuse(lambda x: x + seed, strict=True)(torch.zeros(1)).item() == seed


@pytest.mark.slow
def test_eight_processes_at_once_and_then_one_that_compiles_nothing(folder, device):
    forks = 3 if device.type == "cpu" else 0
    counts = output_of(start_python(PROGRAM.format(device=device, forks=forks)))
    assert len(counts) == 2**forks
    assert max(counts) == "1"
    assert [entry.suffix for entry in folder.iterdir()] == [".kernel"]
    assert folder.stat().st_mode & 0o077 == 0
    assert output_of(start_python(PROGRAM.format(device=device, forks=0))) == "0"


@pytest.mark.parametrize("target", [(0, 0, 0), TARGETS["sm_90"]], ids=["cpu", "sm_90"])
def test_a_damaged_entry_is_a_miss(folder, target):
    assert [compiled_count(target), compiled_count(target)] == [1, 0]
    [entry] = folder.iterdir()
    whole = entry.read_bytes()
    flipped = whole[:-900] + bytes([whole[-900] ^ 1]) + whole[-899:]
    for damaged in (b"", whole[:20], whole[:-1], whole + b"x", flipped, b"\xff" * 40 + whole[40:]):
        entry.write_bytes(damaged)
        assert [compiled_count(target), compiled_count(target)] == [1, 0]


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    def compiled(name):
        captured = capture(Request(getattr(torch, name), (torch.ones(1),), {}, "torch"))
        return Plan(captured, (), (0, 0, 0)).compiled_count

    assert [compiled("neg"), compiled("abs")] == [1, 1]
    room = 1.25 * sum(entry.stat().st_size for entry in folder.iterdir())
    monkeypatch.setenv("FUSEWRIGHT_CACHE_MIB", str(room / 2**20))
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    (folder / "notes.kernel").write_bytes(bytes(1 << 20))
    assert [compiled(name) for name in ("neg", "floor", "neg", "abs")] == [0, 1, 0, 1]
    assert len(list(folder.iterdir())) == 3
    assert (folder / "notes.kernel").exists()


def test_a_folder_that_others_can_write_is_not_used(folder):
    assert compiled_count() == 1
    folder.chmod(0o777)
    assert compiled_count() == 1


def test_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "read-only").mkdir(0o500)
    for seed, path in enumerate(["file/kernels", "read-only", "/proc"], 7001):
        monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / path))
        assert runs_a_new_kernel(seed)


def test_a_full_folder_keeps_no_partial_entry(folder):
    """A limit on file sizes fails the writes as a full disk would. NVRTC needs no files."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        assert compiled_count(TARGETS["sm_90"]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(folder.iterdir()) == []


def test_no_compiler_is_a_clear_error(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", os.devnull)
        with pytest.raises(RuntimeError, match=r"no C compiler.*install gcc"):
            runs_a_new_kernel(7011)
    monkeypatch.setenv("FUSEWRIGHT_CC", "false")
    with pytest.raises(RuntimeError, match=r"C compiler .*false failed"):
        runs_a_new_kernel(7011)
    monkeypatch.delenv("FUSEWRIGHT_CC")
    assert runs_a_new_kernel(7011)


def test_an_interrupted_compiler_stores_nothing(folder, tmp_path, monkeypatch):
    """Only its first run is stopped, so a second with other flags would succeed."""
    compiler, mark = tmp_path / "cc", tmp_path / "interrupted"
    compiler.write_text(f'#!/bin/sh\n[ -e "{mark}" ] && exec cc "$@"\ntouch "{mark}"\nkill $$\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("FUSEWRIGHT_CC", str(compiler))
    with pytest.raises(RuntimeError, match="was stopped"):
        compiled_count()
    assert list(folder.glob("*.kernel")) == []
    assert compiled_count() == 1


def test_a_gpu_that_nvrtc_does_not_know(folder):
    assert compiled_count(TARGETS["sm_100"]._replace(architecture=109)) == 1
    with pytest.raises(ValueError, match="does not know sm_190"):
        compiled_count(TARGETS["sm_100"]._replace(architecture=190))


def test_a_gpu_of_an_unknown_family_is_left_to_pytorch(monkeypatch):
    monkeypatch.setitem(TARGETS, "sm_190", Gpu(190, 132, 2048))
    [fallback] = fusewright.explain(torch.neg, torch.ones(1), target="sm_190").fallbacks
    assert fallback.op == "the whole model"
    assert "does not know sm_190" in fallback.reason


def test_a_deep_models_first_block_is_compiled_ahead_and_once(folder, monkeypatch):
    def counted(*arguments):
        *rest, count = compile_graph(*arguments)
        counts.append(count)
        return *rest, count

    counts, compile_graph = [], _native.compile
    monkeypatch.setattr(_native, "compile", counted)
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(5000) for _ in range(4)))
    fusewright.explain(model, torch.ones(3, 5000), target="sm_90")
    assert len(counts) == 2
    assert sum(counts) == len(list(folder.iterdir()))
