"""The founding tasks, and models that were not written for this project."""

import pytest
import torch
from torch import nn

from fusewright import explain
from fusewright.core import task_files
from support import ROOT, agree, hopper, kernels

TASKS = {path.stem: (path, sizes) for path, sizes in task_files.founding_tasks().items()}


@pytest.mark.parametrize("name", TASKS)
def test_founding_tasks(name, device):
    task = task_files.load(TASKS[name][0], device, TASKS[name][1])
    agree(task.model, *task.inputs, library=name in ("contraction", "transformer"))
    left = {fallback.op.split(".")[1] for fallback in explain(task.model, *task.inputs).fallbacks}
    assert left <= {"randn_like", "rand_like"}


@pytest.mark.parametrize("name", ["logsumexp", "metropolis", "voxel_head"])
def test_one_kernel_does_it_all(name):
    task = task_files.load(TASKS[name][0], torch.device("cpu"), {})
    report = explain(task.model, *task.inputs, target="sm_90")
    assert [kernel.launches for kernel in report.kernels] == [1]
    assert report.fallbacks == report.library == []


@pytest.mark.gpu
@pytest.mark.large
def test_two_million_chains():
    task = task_files.load(ROOT / "tasks/metropolis.py", torch.device("cuda"), {"chains": 2**21})
    assert len(kernels(agree(task.model, *task.inputs))) == 1


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_transformer_encoder_layer(batch_first, training, device):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=batch_first).train(training)
    # Dropout inside a fused attention kernel cannot be replayed in float64.
    layer.self_attn.dropout = 0.0
    x = torch.randn(5, 7, 32, device=device)
    fused = agree(layer.to(device), x, strict=False)
    assert sum(kernel.ops.count("aten.native_layer_norm") for kernel in kernels(fused)) == 2


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_recurrent_cells(cell, device):
    model, x = cell(10, 24).to(device), torch.randn(6, 10, device=device)
    state = torch.randn(6, 24, device=device)
    inputs = x, (state, -state) if cell is nn.LSTMCell else state
    agree(model, *inputs, library=True)


@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
def test_a_small_convolutional_network(memory, device):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Upsample(scale_factor=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
        nn.LogSoftmax(1),
    )
    x = torch.randn(4, 3, 9, 9, device=device).contiguous(memory_format=memory)
    agree(model.to(device, memory_format=memory), x, strict=False)


@hopper
def test_an_embedding_and_a_recurrent_network(device):
    model = nn.Sequential(nn.Embedding(20, 8), nn.Tanh(), nn.LSTM(8, 8)).to(device)
    agree(model, torch.randint(20, (3, 4), device=device), library=True)
