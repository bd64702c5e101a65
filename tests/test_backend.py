"""`torch.compile(model, backend="fusewright")`."""

import pytest
import torch
from torch import nn

from fusewright import FusionError, fuse, stats
from fusewright.backend import compile_graph

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled(model, **options):
    """With a list that gets what the backend makes of each graph."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(compile_graph(graph, inputs, {"strict": True}))
        return graphs[-1]

    return torch.compile(model, backend=backend, **options), graphs


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_found_by_name(dynamic, device):
    model = nn.Sequential(nn.LayerNorm(4), nn.Tanh()).to(device)
    fused = torch.compile(model, backend="fusewright", dynamic=dynamic, options={"strict": True})
    for batch in (3, 5):
        x = torch.randn(batch, 4, device=device)
        close(fused(x), model(x))
        model[0].weight.add_(1)
    with pytest.raises(FusionError, match="sort"):
        torch.compile(lambda x: x.sort(), backend="fusewright", options={"strict": True})(x)


@pytest.mark.parametrize("dynamic", [None, True])
def test_symbolic_sizes_share_a_capture(dynamic, device):
    def model(weight, x):
        return (x * weight).reshape(x.shape[0], 2, -1).sum(0) / x.shape[0]

    fused, graphs = compiled(model, dynamic=dynamic)
    weight = nn.Parameter(torch.randn(6, device=device))
    for batch in (3, 5, 7, 11, 13):
        x = torch.randn(batch, 6, device=device)
        close(fused(weight, x), model(weight, x))
    assert [stats(graph).captures for graph in graphs] == [1] * (1 if dynamic else 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_symbolic_floats_share_a_capture(dtype, device):
    def model(x, scale):
        return (x * scale + (1 - scale) / 3).tanh()

    fused, graphs = compiled(model)
    x = torch.randn(3, 4, device=device, dtype=dtype)
    for scale in (0.1, 0.2, 0.3, 0.7, 1e-3):
        close(fused(x, scale), model(x, scale))
    assert sum(stats(graph).captures for graph in graphs) == 2


def test_a_float_that_an_op_needs_as_a_number(device):
    def model(x, slope):
        return nn.functional.leaky_relu(x, slope) + (x > 0).long() * slope

    fused, x = compiled(model)[0], torch.randn(5, device=device)
    for slope in (0.1, 0.2, 0.3):
        close(fused(x, slope), model(x, slope))


def test_a_branch_on_values_is_fused_on_both_sides(device):
    def model(x):
        y = x.exp() - 1
        return y.sin() if y.sum() > 0 else y.cos()

    fused, graphs = compiled(model)
    for x in (torch.ones(3, device=device), -torch.ones(3, device=device)):
        close(fused(x), model(x))
    assert [stats(graph).compiled for graph in graphs] == [1, 1, 1]


def test_a_model_that_makes_a_module_is_fused_after_torch_compile_has_run():
    x = torch.randn(5)
    torch.compile(torch.neg, backend="eager")(x)

    def model(x):
        layer = nn.Softmax(0)
        return layer(x)

    fused = fuse(model, strict=True)
    for _ in range(2):
        torch.testing.assert_close(fused(x), x.softmax(0))
    assert stats(fused).captures == 1
