"""`fuse`, `explain` and the torch.compile backend, as a user meets them."""

import collections
import copy
import dataclasses
import functools
import gc
import importlib.metadata
import inspect
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import fusewright
from fusewright import FallbackWarning, FusionError, explain, fuse, stats
from fusewright.cli.main import main
from support import agree, captures, exactly, plans

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Box:
    value: torch.Tensor
    scale: float = 2.0


class Bag(dict):
    pass


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x, *, power=1):
        return (x * self.weight + self.shift) ** power

    def doubled(self, x):
        return 2 * x


def test_a_fused_module_is_a_drop_in(device):
    model, x = Scaled().to(device), torch.randn(3, 4, device=device)
    fused = fuse(model, strict=True)
    assert isinstance(fused, Scaled)
    assert fused.weight is model.weight
    assert list(fused.state_dict()) == ["weight", "shift"]
    assert repr(fused) == repr(model)
    assert list(inspect.signature(fused.forward).parameters) == ["x", "power"]
    torch.testing.assert_close(fused(x, power=2), model(x, power=2))
    torch.testing.assert_close(fused.forward(x=x), model(x))
    exactly(fused.doubled(x), 2 * x)
    assert type(model) is Scaled


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda fused: pickle.loads(pickle.dumps(fused))])
def test_copies_are_independent_and_fused(clone):
    fused, x = fuse(Scaled(), strict=True), torch.randn(3, 4)
    before, twin = fused(x), clone(fused)
    twin.weight.zero_()
    exactly(twin(x), twin.shift.expand(3, 4))
    exactly(fused(x), before)
    assert len(plans(twin)) == 1


def test_containers_and_nesting_work():
    model, x = nn.Sequential(nn.ReLU(), fuse(nn.Tanh()), nn.Sigmoid()), torch.randn(5)
    fused = fuse(model, strict=True)
    torch.testing.assert_close(fused(x), x.relu().tanh().sigmoid())
    exactly(fused[:1](x), x.relu())
    assert len(explain(fused, x).kernels) == 1
    torch.testing.assert_close(fuse(fused)(x), fused(x))


def test_fuse_decorates_a_method():
    class Decorated(nn.Module):
        scale = 3

        @fuse
        def forward(self, x):
            return x * self.scale

    exactly(Decorated()(torch.ones(2)), [3, 3])


def test_nested_arguments_and_results(device):
    def model(pair, box, options, *, bag):
        total = pair.low + pair.high * box.scale + box.value * options["gain"][0]
        return Bag(total=total, rest=[Pair(*total.aminmax()), None, "text"]), Box(bag["x"] + 1)

    x = torch.randn(6, device=device)
    arguments = Pair(x, x + 1), Box(x * 2), {"gain": (0.5,)}
    bag, box = fuse(model, strict=True)(*arguments, bag=Bag(x=x))
    expected = model(*arguments, bag=Bag(x=x))[0]
    assert (type(bag), type(bag["rest"][0]), type(box)) == (Bag, Pair, Box)
    torch.testing.assert_close(bag["rest"][0], expected["rest"][0])
    assert bag["rest"][1:] == [None, "text"]
    exactly(box.value, x + 1)


def test_numbers_among_the_arguments_keep_their_types():
    fused, x = fuse(lambda x, k: x * k, strict=True), torch.tensor([1, 2])
    for k in (1, 1.0, True, 0.0, -0.0, 2):
        assert repr(fused(x, k)) == repr(x * k)


def test_one_plan_serves_several_batch_sizes(device):
    def model(x):
        return (x - x.sum(0) / x.shape[0]).reshape(-1, 16) * (1 / len(x[0])), x.shape[0]

    fused = agree(model, torch.randn(9, 32, device=device))
    for batch in (20, 61):
        x = torch.randn(batch, 32, device=device)
        torch.testing.assert_close(fused(x), model(x))
    assert len(plans(fused)) == 1


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 2 if x.shape[0] > 10 else x - 1,
        lambda x: x / len(x),
        lambda x: x + isinstance(x.shape[0], int),
        lambda x: x + int(f"{x.shape[0]}1") + len(str(x.shape)),
        lambda x: x[1:] - x[:-1],
        lambda x: x[:10].sum(0) + x[-1] * x.shape[0] ** -0.5,
        lambda x: x[:, None] - x,
        lambda x: x.view(2, -1) + 1 if x.shape[0] % 2 == 0 else -x,
        lambda x: x.T.contiguous() * (1.0 / x.shape[0]) + torch.arange(x.shape[0]),
    ],
)
def test_whatever_depends_on_the_batch_size_follows_it(model):
    fused = fuse(model, strict=True)
    for batch in (9, 12, 3, 1, 9):
        x = torch.randn(batch, 3)
        torch.testing.assert_close(fused(x), model(x))


def test_an_empty_batch_after_a_full_one(device):
    fused = fuse(lambda x: x.softmax(1) + 1, strict=True)
    assert fused(torch.ones(4, 3, device=device)).shape == (4, 3)
    assert fused(torch.ones(0, 3, device=device)).shape == (0, 3)


def test_literals_in_the_model_are_made_anew(device):
    def model(x):
        steps = torch.tensor([1.0, 2.0], device=x.device)
        steps += x / torch.tensor(4.0).sqrt()
        return steps, torch.tensor(3), torch.tensor([5, 6], device=x.device)

    fused, x = fuse(model, strict=True), torch.ones(2, device=device)
    for _ in range(2):
        outputs = fused(x)
        torch.testing.assert_close(outputs, model(x))
        for output in outputs:
            output.zero_()


def test_pytorch_runs_between_kernels(device):
    def model(x):
        values, order = (x * 2).sort(1)
        return torch.fft.rfft(values.exp()).abs().sum(1) + order.amax(1), x.view(torch.int32) + 1

    x = torch.randn(5, 8, device=device)
    agree(lambda x: model(x)[0], x, strict=False)
    exactly(fuse(model)(x)[1], model(x)[1])
    report = explain(model, x)
    assert [fallback.op for fallback in report.fallbacks][:2] == [
        "aten.sort.default",
        "aten._fft_r2c.default",
    ]
    assert "aten.mul" in report.kernels[0].ops
    assert "no skeleton takes this op" in str(report)
    assert "fw_map_row" in report.kernels[0].source


def test_strict_names_the_op_and_the_line():
    def model(x):
        return x.sort().values

    line = model.__code__.co_firstlineno + 1
    with pytest.raises(FusionError, match=rf"aten\.sort.*test_interface\.py:{line}"):
        fuse(model, strict=True)(torch.ones(3))


@pytest.mark.parametrize(
    "model",
    [lambda x: x + 1 if x.sum() > 0 else x - 1, lambda x: x[x > 0], lambda x: x * x.tolist()[0]],
)
def test_control_flow_on_values_runs_in_pytorch_with_one_warning(model):
    fused = fuse(model)
    with pytest.warns(FallbackWarning) as caught:  # noqa: PT031
        for x in (torch.ones(3), -torch.ones(3), torch.ones(5)):
            exactly(fused(x), model(x))
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(FusionError, match=r"test_interface\.py:\d+"):
        fuse(model, strict=True)(torch.ones(3))
    assert explain(model, torch.ones(3)).fallbacks[0].op == "the whole model"


def test_gradients_are_recorded_only_when_needed(device):
    model, x = Scaled().to(device), torch.randn(3, 4, device=device)
    fused = fuse(model)
    assert not fused(x).requires_grad
    with torch.enable_grad():
        fused(x).sum().backward()
        torch.testing.assert_close(model.weight.grad, x.sum(0))
        linear = nn.Linear(4, 4).to(device)
        assert not fuse(torch.no_grad()(lambda x: linear(x).relu()))(x).requires_grad
        model.requires_grad_(False)
        assert not fuse(model, strict=True)(x).requires_grad


def test_inference_mode_and_a_default_device(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1)).to(device)
    fused = fuse(lambda x: model(x) + torch.ones(4) + model[0].weight[:, 0])
    with torch.inference_mode(), device:
        x = torch.randn(3, 4)
        torch.testing.assert_close(fused(x), model(x) + 1 + model[0].weight[:, 0])
    assert len(plans(fused)[0].kernels) == 1


def test_unusual_tensors_and_transforms_run_in_pytorch():
    x = torch.randn(2, 3)
    negated = torch.complex(x, x).conj().imag
    for call in (
        lambda f: f(x.to_sparse()).to_dense(),
        lambda f: -f(negated),
        lambda f: f(x.view(2, 3, *[1] * 7)).view(2, 3),
        lambda f: torch.vmap(f)(x),
        lambda f: torch.func.jvp(f, (x,), (x,))[1],
    ):
        fused = fuse(lambda x: x * 2)
        fused(x), fused(torch.complex(x, x).imag)
        with pytest.warns(FallbackWarning):
            exactly(call(fused), x * 2)


@pytest.mark.parametrize("strict", [False, True])
def test_bad_input_is_named_and_harmless(strict, device):
    fused = fuse(Scaled().to(device), strict=strict)
    with pytest.raises(RuntimeError, match=r"size|broadcast"):
        fused(torch.ones(3, 5, device=device))
    with pytest.raises(TypeError, match="missing"):
        fused()
    assert fused(torch.ones(3, 4, device=device)).shape == (3, 4)


def test_an_axis_out_of_range_raises_as_in_eager():
    for reduce in (torch.softmax, torch.sum, torch.logsumexp, torch.argmax):
        with pytest.raises(IndexError, match="out of range"):
            fuse(reduce)(torch.ones(2, 2), 3)


def test_running_out_of_memory_is_harmless(device):
    fused = fuse(lambda x, n: x.expand(n, 4) + 1, strict=True)
    with pytest.raises(RuntimeError, match=r"memory"):
        fused(torch.ones(4, device=device), 2**43)
    exactly(fused(torch.ones(4, device=device), 1), [[2] * 4])


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="rng"):
        fuse(torch.relu, rng="quick")
    with pytest.raises(TypeError, match="module or a function"):
        fuse(Scaled)
    with pytest.raises(ValueError, match="sm_90"):
        explain(torch.relu, torch.ones(1), target="h100")
    with pytest.raises(TypeError, match="fuse or train_step"):
        stats(torch.relu)


def test_limits_of_nesting():
    def innermost(nest):
        while isinstance(nest, list):
            [nest] = nest
        return nest + 1

    deep = [torch.ones(1)]
    for _ in range(100):
        deep = [deep]
    exactly(fuse(innermost, strict=True)(deep), [2])
    with pytest.raises(FusionError, match="nested more than 64"):
        fuse(copy.deepcopy, strict=True)(functools.reduce(lambda x, _: [x], range(70), 0))


@pytest.mark.gpu
def test_mixed_devices():
    fused, x = fuse(lambda x, y: (x * y).relu()), torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="device"):
        fused(x, torch.ones(3))
    exactly(fused(x, torch.tensor(2.0)), [2] * 3)
    exactly(fuse(lambda x: ((x + 1).cuda() * 2).cpu() - 1)(torch.ones(3)), [3] * 3)


@pytest.mark.gpu
def test_calls_use_the_current_stream():
    fused, side = fuse(lambda x: x + 1, strict=True), torch.cuda.Stream()
    x = torch.zeros(1000, device="cuda")
    fused(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        exactly(fused(x.fill_(5)), [6] * 1000)


@pytest.mark.gpu
def test_a_first_call_can_be_captured_in_a_cuda_graph():
    x, graph = torch.zeros(4, 300_001, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fuse(lambda x: (x * 0.37).softmax(1), strict=True)(x)
    gc.collect()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, (x * 0.37).softmax(1))


def test_threads_share_a_fused_model(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)).to(device).requires_grad_(False)
    fused, worst = fuse(model), {}

    def work(number):
        x = torch.randn(8 + number, 64, device=device)
        worst[number] = max((fused(x) - model(x)).abs().max().item() for _ in range(50))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(worst) == 6
    assert max(worst.values()) < 1e-5
    assert len(captures(fused)) == 1


def test_nothing_is_kept_alive():
    model, x = Scaled(), torch.ones(3, 4)
    fused = fuse(model, strict=True)
    results = weakref.ref(x), weakref.ref(fused(x)), weakref.ref(fused(x))
    del x
    gc.collect()
    assert [result() for result in results] == [None] * 3
    weight = weakref.ref(model.weight)
    del model, fused
    gc.collect()
    assert weight() is None


def misaligned(tensor):
    """As a tensor may lie in a checkpoint's file."""
    memory = bytearray(tensor.nbytes + 64)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % 16 + 1
    flat = torch.frombuffer(memory, dtype=tensor.dtype, offset=start, count=tensor.numel())
    return flat.view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_at_any_address(dtype):
    model = nn.Sequential(
        nn.Embedding(9, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.Conv1d(3, 4, 3), nn.PReLU(4)
    ).to(dtype)
    ids, fused = torch.randint(9, (5, 3)), fuse(model)
    expected = fused(ids)
    for parameter in model.parameters():
        parameter.data = misaligned(parameter)
    torch.testing.assert_close(fused(misaligned(ids)), expected)
    assert stats(fused).captures == 2


def test_stats():
    fused = fuse(lambda x: (x * 0.8127).sort().values.exp())
    assert (stats(fused).captures, stats(fused).compiled, stats(fused).fallbacks) == (0, 0, [])
    for shape in ((2, 3), (4, 3), (2, 5)):
        fused(torch.ones(shape))
    found = stats(fused)
    assert (found.captures, found.compiled) == (2, 4)
    assert [(each.op, each.reason) for each in found.fallbacks] == [
        ("aten.sort.default", "no skeleton takes this op")
    ]
    assert "test_interface.py" in str(found)


def test_explain_takes_keywords():
    model, x = Scaled(), torch.randn(3, 4)
    assert "aten.pow" in explain(model, x, power=3).kernels[0].ops
    assert "aten.pow" in explain(model, x=x, power=3, target="sm_90").kernels[0].ops


def test_kernels_appear_in_the_profiler(device):
    fused, x = fuse(lambda x: x.softmax(1) + 1), torch.randn(3, 4, device=device)
    [kernel] = explain(fused, x).kernels
    fused(x)
    with torch.profiler.profile() as profile:
        fused(x)
    assert any(kernel.name in event.name for event in profile.events())


def test_the_version(capsys):
    assert fusewright.__version__ == importlib.metadata.version("fusewright")
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"fusewright {fusewright.__version__}\n"


def test_the_public_names():
    names = "FallbackWarning FusionError explain export fuse judge mcmc stats train_step"
    assert fusewright.__all__ == names.split()
    names = "ConvergenceWarning Result Summary Tuning load resume sample"
    assert fusewright.mcmc.__all__ == names.split()
