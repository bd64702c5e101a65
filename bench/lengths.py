"""BERT-base in bfloat16, at batch sizes and lengths that change with every call."""

import functools
import os
import random
import tempfile
from unittest import mock

import torch

import fusewright
from common import GPU, row, runners
from fusewright.checking import promise, timing
from fusewright.core.tables import duration
from saved_plans import constant_batch
from suite_cases import CASES

CALLS, MOST_BATCH, LENGTHS = 200, 32, (8, 512)
# The sizes lie in each range that one plan serves.
SHAPES = [(1, 24), (1, 128), (1, 301), (5, 50), (8, 128), (19, 301), (32, 512)]


def padded_batch(batch, length):
    """The last place is padding, so that no batch is spared the mask."""
    mask = (torch.arange(length) < torch.randint(length // 2, length, (batch, 1))).long()
    return [(torch.randint(30000, (batch, length)) * mask).to(GPU), mask.to(GPU)]


def random_batches():
    source = random.Random(0)
    shapes = [(source.randint(1, MOST_BATCH), source.randint(*LENGTHS)) for _ in range(CALLS)]
    return [padded_batch(*shape) for shape in shapes]


def seconds_for(model, batches):
    return timing.elapsed([functools.partial(model, *x) for x in batches], timing.waiter(GPU))


def changing_shapes(model, fused, compiled):
    """The first pass of each includes its compiling. Eager's follows a warm-up."""
    batches = random_batches()
    seconds_for(model, batches)
    rows = [[f"{CALLS} random shapes", "first pass", "second pass", "captures", "", ""]]
    for label, each in (("eager", model), ("fused", fused), ("compile, dynamic", compiled)):
        times = [duration(seconds_for(each, batches)) for _ in range(2)]
        captures = str(fusewright.stats(fused).captures) if each is fused else ""
        rows.append([label, *times, captures, "", ""])
    return rows


def lengths():
    model, _ = CASES["bert-bf16-b1"].load(GPU)
    fused, compiled = fusewright.fuse(model), torch.compile(model, dynamic=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, FUSEWRIGHT_CACHE=folder),
    ):
        rows = changing_shapes(model, fused, compiled)
    rows.append(["one shape, call", "compile, dynamic", "fused", "one size", "vs compile", "loss"])
    for shape in SHAPES:
        inputs = padded_batch(*shape)
        if problem := promise.check(model, fused, inputs).problem:
            raise SystemExit(problem)
        own = fusewright.fuse(constant_batch(model))
        peers = runners(inputs, compile=compiled, fused=fused, own=own)
        times = timing.call_times(peers, GPU)
        ratios = times["compile"] / times["fused"], times["fused"] / times["own"] - 1
        rows.append([*row(str(shape), times, *peers), f"{ratios[0]:.2f}x", f"{ratios[1]:+.0%}"])
    return rows
