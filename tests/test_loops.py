"""Recurrent layers, each direction of which is one kernel."""

import random
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import fusewright
from fusewright import _native
from fusewright.checking.promise import check
from support import Differentiated, agree, backward_plans, hopper, kernels

pytestmark = [
    hopper,
    pytest.mark.filterwarnings("ignore:(LSTM with projections|RNN module weights)"),
]
KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}


@pytest.fixture(autouse=True)
def no_tf32(monkeypatch):
    """Eager's error then bounds ours closely."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")


def loops(found):
    return sum(kernel.name == "fw_loop" for kernel in found)


def random_case(seed, device):
    source = random.Random(seed)
    kind = list(KINDS)[seed % len(KINDS)]
    width, inputs = source.choice([1, 7, 32, 50, 96, 121]), source.randint(1, 40)
    steps, batch = source.choice([1, 2, 9, 33]), source.choice([1, 2, 3, 5, 19])
    options = {name: source.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    if kind == "lstm" and width > 1 and seed % 8:
        options["proj_size"] = source.randint(1, width - 1)
    model = KINDS[kind](inputs, width, source.randint(1, 3), **options).to(device)
    count = model.num_layers * (1 + model.bidirectional)
    shape = (batch, steps, inputs) if model.batch_first else (steps, batch, inputs)
    widths = [model.proj_size or width, width][: 1 + (kind == "lstm")]
    starts = [torch.randn(count, batch, each, device=device) for each in widths]
    return Started(model), [torch.randn(shape, device=device), *starts], count


class Started(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x, *starts):
        self.layers.flatten_parameters()
        return self.layers(x, starts if len(starts) > 1 else starts[0])


@pytest.mark.parametrize("seed", range(12))
def test_random_layers(seed, device):
    model, inputs, count = random_case(seed, device)
    assert loops(kernels(agree(model, *inputs, library=True))) == count


@pytest.mark.parametrize("seed", range(12, 20))
def test_the_gradients_of_random_layers(seed, device):
    model, inputs, count = random_case(seed, device)
    fused = fusewright.fuse(model, strict=True)
    assert check(Differentiated(model), Differentiated(fused), inputs).problem is None
    assert sum(loops(plan.kernels) for plan in backward_plans(fused)) == count


@pytest.mark.parametrize(
    ("kind", "width", "batch"),
    [("lstm", 256, 10), ("lstm", 512, 3), ("gru", 300, 14), ("tanh", 64, 700), ("lstm", 128, 61)],
)
def test_wide_states_and_large_batches(kind, width, batch, device):
    kind = "gru" if device.type == "cpu" and kind == "lstm" and batch > 4 else kind
    model, x = KINDS[kind](16, width).to(device), torch.randn(40, batch, 16, device=device)
    fused = fusewright.fuse(model, strict=True)
    assert check(Differentiated(model), Differentiated(fused), [x]).problem is None
    assert sum(loops(plan.kernels) for plan in backward_plans(fused)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    model = nn.LSTM(24, 72, 2, bidirectional=True).to("cuda", dtype)
    x = torch.randn(50, 6, 24, device="cuda", dtype=dtype)
    assert loops(kernels(agree(model, x, library=True))) == 4


@pytest.mark.parametrize("kind", ["lstm", "relu"])
def test_a_nan_stays_in_its_sample(kind, device):
    model, x = KINDS[kind](4, 70).to(device), torch.randn(6, 5, 4, device=device)
    x[2, 3, 1] = torch.nan
    outputs, _ = fusewright.fuse(model, strict=True)(x)
    expected = torch.zeros_like(outputs, dtype=torch.bool)
    expected[2:, 3] = True
    assert torch.equal(outputs.isnan(), expected)


@pytest.mark.parametrize("trains", [False, True])
def test_lengths_and_batches_that_vary_share_a_capture(trains, device):
    model = nn.GRU(6, 20, 2, batch_first=True, bidirectional=True).to(device)
    fused = fusewright.fuse(model, strict=True)
    pair = [Differentiated(each) if trains else each for each in (model, fused)]
    for batch, steps in [(3, 5), (4, 7), (5, 9), (7, 6), (6, 30), (3, 11)]:
        assert check(*pair, [torch.randn(batch, steps, 6, device=device)]).problem is None
    assert fusewright.stats(fused).captures <= 4


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_tied_weights_with_both_states_and_logits_returned(kind, device):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.layers = nn.Embedding(30, 12), KINDS[kind](12, 12)

        def forward(self, words):
            states, _ = self.layers(self.words(words))
            return states, states @ self.words.weight.T

    model, words = Tied().to(device), torch.randint(30, (7, 3), device=device)
    fused = fusewright.fuse(model, strict=True)
    assert check(Differentiated(model), Differentiated(fused), [words]).problem is None
    assert loops(kernels(fused)) == 1


class Packed(nn.Module):
    def __init__(self, layers, lengths):
        super().__init__()
        self.layers, self.lengths = layers, lengths

    def forward(self, x, *starts):
        first = self.layers.batch_first
        given = rnn.pack_padded_sequence(x, self.lengths, first, enforce_sorted=False)
        outputs, ends = self.layers(given, starts if len(starts) > 1 else next(iter(starts), None))
        return rnn.pad_packed_sequence(outputs)[0], ends


@pytest.mark.parametrize("seed", range(20, 32))
def test_packed_sequences(seed, device):
    model, (x, *starts), _ = random_case(seed, device)
    steps, batch = x.shape[:2][:: -1 if model.layers.batch_first else 1]
    lengths, fused = torch.randint(steps, [batch]) + 1, fusewright.fuse(model.layers, strict=True)
    pair = [Packed(each, lengths) for each in (model.layers, fused)]
    inputs = [x, *starts] if seed % 3 else [x]
    assert check(*pair, inputs).problem is None
    assert check(*map(Differentiated, pair), inputs).problem is None
    assert fusewright.stats(fused).captures == 2


@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
def test_packed_batches_share_a_capture_inside_a_model(device):
    layers = nn.LSTM(6, 20, 2, bidirectional=True).to(device)
    model = Packed(layers, None)
    fused = fusewright.fuse(model)
    for batch, steps in [(3, 5), (4, 7), (5, 9), (7, 6), (6, 30), (3, 11), (4, 12), (5, 13)]:
        model.lengths = torch.randint(2, steps, [batch])
        assert check(model, fused, [torch.randn(steps, batch, 6, device=device)]).problem is None
    found = fusewright.stats(fused)
    assert 0 < found.captures <= 4
    assert {each.op for each in found.fallbacks} == {"the whole model"}


def test_a_state_that_grows_does_not_overflow_in_the_padding(device):
    layers = nn.RNN(1, 1, nonlinearity="relu", bias=False).to(device)
    layers.weight_ih_l0.data.fill_(1), layers.weight_hh_l0.data.fill_(1e3)
    x, lengths = torch.tensor([-1.0, 1], device=device).repeat(40, 1)[..., None], [40, 2]
    pair = [Packed(each, lengths) for each in (layers, fusewright.fuse(layers, strict=True))]
    assert check(*map(Differentiated, pair), [x]).problem is None


def test_packed_sequences_that_no_loop_takes_are_reported():
    layers, x = nn.GRU(3, 5, 2, dropout=0.5), rnn.pack_sequence([torch.randn(4, 3)])
    with pytest.raises(fusewright.FusionError, match="packed"):
        fusewright.fuse(layers, strict=True)(x)
    with pytest.warns(fusewright.FallbackWarning, match="packed"):
        assert fusewright.fuse(layers)(x)[0].data.shape == (4, 5)
    assert fusewright.explain(layers, x).fallbacks
    with pytest.raises(RuntimeError, match="input_size"):
        fusewright.fuse(nn.GRU(4, 5))(x)


def test_explain_shows_the_loops_of_packed_sequences():
    report = fusewright.explain(nn.GRU(3, 5, 2), rnn.pack_sequence([torch.randn(4, 3)]))
    assert (loops(report.kernels), report.fallbacks) == (2, [])


def followers(found):
    return sum("FW_FOLLOWS 1" in kernel.source for kernel in found)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "width", "layers", "batch", "dtype"),
    [
        ("lstm", 256, 6, 10, torch.float32),
        ("gru", 200, 3, 7, torch.float32),
        ("gru", 96, 2, 33, torch.bfloat16),
        ("lstm", 130, 4, 1, torch.float16),
        ("tanh", 9, 5, 3, torch.float32),
    ],
)
def test_stacked_layers_run_side_by_side(kind, width, layers, batch, dtype):
    model = KINDS[kind](16, width, layers).to("cuda", dtype)
    fused = fusewright.fuse(model, strict=True)
    # The later calls are replays, and find the states of the one before in the workspace.
    for _ in range(5):
        x = torch.randn(70, batch, 16, device="cuda", dtype=dtype)
        assert check(model, fused, [x]).problem is None
    assert followers(kernels(fused)) == layers - 1


@pytest.mark.gpu
def test_a_nan_with_all_bits_set_does_not_stall_the_layer_above():
    model, x = KINDS["relu"](1, 8, 3).cuda(), torch.randn(9, 2, 1, device="cuda")
    start = torch.zeros(3, 2, 8, device="cuda")
    for each in (x[4, 1], start[0, 1]):
        each.view(torch.int32).fill_(-1)
    outputs, _ = fusewright.fuse(model, strict=True)(x, start)
    assert outputs[:, 1].isnan().all()
    assert outputs[:, 0].isfinite().all()


class Stacked(nn.Module):
    def __init__(self, link):
        super().__init__()
        self.below, self.above, self.link = nn.GRU(8, 32), nn.GRU(32, 32), link

    def forward(self, x):
        return self.above(*self.link(*self.below(x)))


LINKS = {
    "plain": (lambda states, last: [states], 1),
    "from the last state": (lambda states, last: [states, last], 0),
    "reversed": (lambda states, last: [states.flip(0)], 0),
    "through a function": (lambda states, last: [states.relu()], 0),
    "rounded": (lambda states, last: [states.bfloat16().float()], 0),
    "transposed": (lambda states, last: [states.transpose(0, 1)], 0),
}


@pytest.mark.parametrize("link", LINKS)
def test_a_layer_follows_only_the_states_of_its_own_step(link, device):
    model, x = Stacked(LINKS[link][0]), torch.randn(12, 12, 8)
    assert followers(fusewright.explain(model, x, target="sm_90").kernels) == LINKS[link][1]
    if link != "rounded":
        agree(model.to(device), x.to(device), library=True)


def test_the_graph_does_not_grow_with_the_steps():
    model = nn.LSTM(8, 16)
    graphs = [fusewright.explain(model, torch.randn(n, 2, 8)).graph for n in (5, 5000)]
    assert graphs[0].count("\n") == graphs[1].count("\n")


def test_a_second_derivative():
    class Penalty(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, x):
            (slope,) = torch.autograd.grad(self.layers(x)[0].sum(), x, create_graph=True)
            return slope.square()

    model, x = nn.GRU(3, 5), torch.randn(4, 2, 3)
    pair = [Differentiated(Penalty(each)) for each in (model, fusewright.fuse(model, strict=True))]
    assert check(*pair, [x]).problem is None


@torch.enable_grad()
def test_a_training_step(device):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.layers = nn.Embedding(30, 12), nn.LSTM(12, 30, 2, batch_first=True)

        def forward(self, words):
            scores, _ = self.layers(self.words(words))
            return nn.functional.cross_entropy(scores.flatten(0, 1), words.flatten())

    models = [Tagger().to(device), Tagger().to(device)]
    models[1].load_state_dict(models[0].state_dict())
    ours, theirs = (torch.optim.SGD(model.parameters(), 0.5) for model in models)
    step, words = (
        fusewright.train_step(models[0], ours, strict=True),
        torch.randint(30, (4, 9), device=device),
    )
    for _ in range(3):
        step(words)
        theirs.zero_grad()
        models[1](words).backward()
        theirs.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_dropout_between_layers_stays_with_pytorch():
    model, x = nn.GRU(3, 5, 2, dropout=0.5), torch.randn(4, 2, 3)
    assert not loops(fusewright.explain(model, x).kernels)
    assert loops(fusewright.explain(model.eval(), x).kernels) == 2


def test_weights_that_do_not_fit_the_call_raise_as_in_eager():
    def layer(x, start, *weights):
        return torch.gru(x, start, weights, False, 1, 0.0, False, False, False)

    with pytest.raises(RuntimeError):
        fusewright.fuse(layer, strict=True)(
            *map(torch.randn, [(4, 2, 3), (1, 2, 5), (15, 3), (15, 4)])
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "width", "batch"),
    [("lstm", 256, 10), ("lstm", 256, 128), ("lstm", 512, 32), ("gru", 384, 1), ("tanh", 20, 4)],
)
def test_hopper_has_the_registers(kind, width, batch):
    with torch.enable_grad():
        report = fusewright.explain(
            KINDS[kind](16, width), torch.empty(9, batch, 16), target="sm_90", backward=True
        )
    found = [
        kernel for kernel in (*report.kernels, *report.backward.kernels) if kernel.name == "fw_loop"
    ]
    assert [re.search(r"(\d+) bytes stack frame", kernel.notes)[1] for kernel in found] == [
        "0",
        "0",
    ]


def test_the_two_directions_are_adjacent_steps():
    model = nn.LSTM(64, 64, 2, bidirectional=True)
    report = fusewright.explain(model, torch.empty(300, 16, 64), target="sm_90", backward=True)
    for each in (report, report.backward):
        assert re.findall("1+", "".join(str(loops([k])) for k in each.kernels)) == ["11", "11"]


LOOP = """fusewright-graph 2
%0 = input f32[1,4,1,4] align=16
%1 = input f32[2,1,4] align=16
%2 = carried f32[3,2,4] value={place}
%3 = view f32[3,2,4] %2 strides=[8,4,{stride}] offset=0
%4 = loop f32[3,2,1,{width}] %0 %1 %3
%5 = sum_units f32[2,1,4] %1
output %{output}
"""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"place": 2}, "own unit"),
        ({"stride": 0}, "own unit"),
        ({"width": 5}, "disagrees"),
        ({"output": 3}, "no kernel stores"),
        ({"output": 5}, "only a loop's body"),
    ],
)
def test_a_bad_loop_is_refused(change, message):
    def plan(**change):
        text = LOOP.format(**{"place": 0, "stride": 1, "width": 4, "output": 4} | change)
        return _native.compile(text, -1, (), None, 0, False, False, False)

    assert plan()
    with pytest.raises((RuntimeError, ValueError, fusewright.FusionError), match=message):
        plan(**change)
