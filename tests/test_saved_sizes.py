"""Saved plans in which more than the batch size varies."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.cli.main import main
from running_plans import agrees, outputs_of, runner
from support import ROOT

LENGTH = {1: "length"}


def text(batch, length, device):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return torch.randint(99, (batch, length)).to(device), mask.to(device)


class Values(nn.Sequential):
    def forward(self, *inputs):
        return tuple(self[0](*inputs).values())


@pytest.mark.slow
def test_bert_at_any_batch_size_and_length(device, plan):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(**sizes, intermediate_size=48, max_position_embeddings=70)
    model = transformers.BertModel(config).to(device).eval()
    axes = {"input_ids": LENGTH, "attention_mask": LENGTH}
    fusewright.export(model, text(1, 12, device), plan, axes=axes)
    assert runner(plan).stdout.splitlines()[1:] == [
        "input   attention_mask: i64 (batch, length)",
        "output  last_hidden_state: f32 (batch, length, 32)",
        "output  pooler_output: f32 (batch, 32)",
    ]
    for batch, length in ((1, 12), (3, 70), (1, 1), (9, 1)):
        agrees(Values(model), plan, *text(batch, length, device))
    with pytest.raises(AssertionError, match="does not take batch = 2, length = 71"):
        outputs_of(plan, text(2, 71, device), device)


def centred(x, weights):
    return (x - x.mean(1, keepdim=True)).flatten(0, 1), torch.cat([weights, x[0, :, 0]])


def test_the_compiled_ranges_need_no_compiler(plan):
    inputs = torch.randn(2, 9, 3), torch.randn(5)
    axes, sizes = {"x": LENGTH, "weights": {-1: "terms"}}, {"length": [128]}
    fusewright.export(centred, inputs, plan, axes=axes, sizes=sizes, batches=[8])
    assert runner(plan).stdout.splitlines()[2:] == [
        "output  output.0: f32 (batch * length, 3)",
        "output  output.1: f32 (terms + length,)",
    ]
    for batch, length, terms in ((7, 63, 2), (2, 64, 7), (63, 511, 3), (8, 8, 5)):
        inputs = torch.randn(batch, length, 3), torch.randn(terms)
        cache = str(plan.with_name("cache"))
        agrees(centred, plan, *inputs, FUSEWRIGHT_CC="false", FUSEWRIGHT_CACHE=cache)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("is_batch_first", [False, True])
def test_recurrent_layers_at_any_length(kind, is_batch_first, device, plan):
    model = kind(5, 40, 2, bidirectional=True, batch_first=is_batch_first).to(device)
    axes = {"input": LENGTH if is_batch_first else {0: "length", 1: "batch"}}
    fusewright.export(model, torch.randn(4, 4, 5, device=device), plan, axes=axes)
    for sizes in ((3, 50), (1, 2), (2, 1)):
        agrees(model, plan, torch.randn(*sizes, 5, device=device))


def test_a_long_sequence_is_saved_as_a_short_one_is(plan):
    model, lengths = nn.LSTM(5, 8), []
    for steps in (10, 3000):
        fusewright.export(model, torch.randn(steps, 2, 5), plan, targets=["sm_80"])
        lengths.append(plan.stat().st_size)
    assert lengths[1] < 1.2 * lengths[0]


def test_images_of_any_size(device, plan):
    layers = nn.Conv2d(2, 4, 3, 2), nn.MaxPool2d(2, ceil_mode=True), nn.Upsample(scale_factor=2)
    model = nn.Sequential(*layers, nn.Conv2d(4, 4, 3, padding=1, groups=2)).to(device)
    axes = {"input": {2: "height", 3: "width"}}
    fusewright.export(model, torch.randn(2, 2, 20, 20, device=device), plan, axes=axes)
    assert "(batch, 4, ?, ?)" in runner(plan).stdout
    for batch, height, width in ((2, 21, 33), (1, 14, 19)):
        agrees(model, plan, torch.randn(batch, 2, height, width, device=device))


def branching(x):
    length = x.shape[1]
    if length % 4 == 3 or length > 40:
        return F.pad(x, (0, -length % 8)) * length
    return x[:, : max(length // 2, 1)] / length


def test_each_path_of_the_model_is_taken_or_refused(plan):
    listed = [7, 42]
    inputs, axes = torch.randn(2, 8), {"x": LENGTH}
    fusewright.export(branching, inputs, plan, axes=axes, sizes={"length": listed})
    refusals = {}
    for length in (1, 8, 10, *listed, *random.Random(0).sample(range(1, 64), 12)):
        x = torch.randn(2, length)
        try:
            [y] = outputs_of(plan, [x], "cpu")
        except AssertionError as error:
            refusals[length] = str(error)
        else:
            torch.testing.assert_close(y, branching(x))
    assert not refusals.keys() & {1, 8, 10, *listed}
    assert all(f"does not take batch = 2, length = {n}" in said for n, said in refusals.items())


def test_inputs_that_disagree_are_refused(plan):
    axes = {"x": LENGTH, "y": LENGTH}
    fusewright.export(lambda x, y: x + y, (torch.ones(2, 3), torch.ones(2, 3)), plan, axes=axes)
    said = r"takes \(batch, length\) with batch = 2, length = 4"
    with pytest.raises(AssertionError, match=said):
        outputs_of(plan, [torch.ones(2, 4), torch.ones(2, 5)], "cpu")
    with pytest.raises(AssertionError, match="does not take batch = 2, length = 0"):
        outputs_of(plan, [torch.ones(2, 0)] * 2, "cpu")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"axes": {"z": LENGTH}}, "no input 'z', only 'x', 'y'"),
        ({"axes": {"x": {2: "n"}}}, "x has no axis 2"),
        ({"axes": {"x": {1: "a b"}}}, "identifier"),
        ({"axes": {"x": {0: "n", 1: "n"}}}, "n is 2, but axis 1 of x is 3"),
        ({"axes": {"x": {0: "a", 1: "b"}, "y": {0: "c", 1: "d"}}}, "at most 3"),
        ({"sizes": {"length": [4]}}, "no axis is named 'length'"),
        ({"axes": {"x": LENGTH, "y": LENGTH}, "sizes": {"length": [0]}}, "at least 1"),
        ({"axes": {"x": LENGTH}}, "the model fixes it"),
        ({"axes": {"x": LENGTH, "y": {1: "other"}}}, "ties it"),
    ],
)
def test_bad_axes_are_refused(options, said, plan):
    with pytest.raises((ValueError, fusewright.FusionError), match=said):
        fusewright.export(lambda x, y: x + y, (torch.ones(2, 3), torch.ones(2, 3)), plan, **options)
    assert not plan.exists()


def test_the_command_names_axes(plan, capsys):
    task = [str(ROOT / "tasks/logsumexp.py"), "-o", str(plan), "--device", "cpu"]
    assert main(["export", *task, "--axis", "x:1=rows", "--size", "rows=100"]) == 0
    assert "x: f32 (batch, rows, 32)" in runner(plan).stdout
    assert main(["export", *task, "--axis", "y:1=rows"]) == 2
    assert "no input 'y'" in capsys.readouterr().err
