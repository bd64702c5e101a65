"""The attention skeleton's targets."""

import functools
import math
import sys

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusewright
from common import CPU, GPU, against, checked, row, runners
from fusewright.checking import timing
from fusewright.core.tables import duration

BF16, F32 = torch.bfloat16, torch.float32
# Batch, heads, length and width; whether it is causal; and the forward target in bfloat16.
SHAPES = [
    ((64, 12, 197, 64), False, 1.15),
    ((8, 12, 1024, 64), True, 1.15),
    ((4, 32, 4096, 128), True, 0.95),
    ((2, 16, 8192, 128), False, 0.95),
]
BACKENDS = {BF16: SDPBackend.CUDNN_ATTENTION, F32: SDPBackend.EFFICIENT_ATTENTION}
WINDOW = 256


@torch.enable_grad()
def with_gradients(attend, upstream, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = attend(*inputs)
    return output.detach(), *torch.autograd.grad(output, inputs, upstream)


def check_last_head(attend, fused, inputs):
    """In float64, all the heads would not fit in memory."""
    exact = with_gradients(attend, *(x[-1:, -1:].double() for x in inputs))
    results = (with_gradients(each, *inputs) for each in (attend, fused))
    for right, *both in zip(exact, *results, strict=True):
        eagers, ours = ((y[-1:, -1:] - right).norm() for y in both)
        if not ours <= 2 * eagers:
            sys.exit(f"the error is {ours}, and eager's is {eagers}")


def both_passes(shape, is_causal, dtype):
    """Backward is the time of both passes less that of the forward."""
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal)
    inputs = [torch.randn(shape, device=GPU, dtype=dtype) for _ in range(4)]
    models = {"eager": attend, "fused": fusewright.fuse(attend, strict=True)}
    steps = {name: functools.partial(with_gradients, each) for name, each in models.items()}
    with sdpa_kernel([BACKENDS[dtype], SDPBackend.MATH], set_priority=True):
        check_last_head(*models.values(), inputs)
        models["fused"](*inputs[1:])
        forward = timing.device_times(runners(inputs[1:], **models), GPU)
        both = timing.device_times(runners(inputs, **steps), GPU)
    return forward, {name: both[name] - forward[name] for name in models}


def attention():
    rows = [["attention, device", "PyTorch", "fused", "vs PyTorch", "target", ""]]
    for dtype in (BF16, F32):
        for shape, is_causal, target in SHAPES:
            targets = (target, 0.9) if dtype == BF16 else (3, 2.5)
            passes = both_passes(shape, is_causal, dtype)
            for name, times, wanted in zip(("forward", "backward"), passes, targets, strict=True):
                label = f"{dtype} {shape}{' causal' * is_causal} {name}"
                ratio = times["eager"] / times["fused"]
                rows.append([*row(label, times, *times), *against(ratio, wanted)])
                print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    return rows


def written_out(q, k, v, bias):
    places = torch.arange(q.shape[2], device=q.device)
    scores = q @ k.mT / math.sqrt(q.shape[3]) + bias
    is_far = (places[:, None] - places).abs() > WINDOW
    return scores.masked_fill(is_far, -math.inf).softmax(-1) @ v


def attention_written_out():
    """FlexAttention is given its block mask ready made."""
    shape, length = (4, 16, 2048, 64), 2048
    shapes = shape, shape, shape, (16, length, length)
    inputs = [torch.randn(each, device=GPU, dtype=BF16) for each in shapes]
    near = create_block_mask(
        lambda _b, _h, i, j: (i - j).abs() <= WINDOW, None, None, length, length
    )

    def flex(q, k, v, bias):
        return flex_attention(q, k, v, lambda score, _b, h, i, j: score + bias[h, i, j], near)

    peers = {"compile": torch.compile(written_out), "FlexAttention": torch.compile(flex)}
    times = timing.device_times(runners(inputs, **peers, fused=checked(written_out, inputs)), GPU)
    rows = [["with a bias and a window, device", "peer", "fused", "vs peer", "target", ""]]
    for name, target in zip(peers, (3, 1), strict=True):
        cells = [duration(times[each]) for each in (name, "fused")]
        rows.append([name, *cells, *against(times[name] / times["fused"], target)])
    return rows


def causal_written_out(q, k, v):
    places = torch.arange(q.shape[2], device=q.device)
    scores = q @ k.mT / math.sqrt(q.shape[3])
    return scores.masked_fill(places > places[:, None], -math.inf).softmax(-1) @ v


def attention_written_out_gradient():
    rows = [["written out, both passes, device", "eager", "compile", "fused", "vs compile"]]
    for dtype in (BF16, F32):
        inputs = [torch.randn(SHAPES[1][0], device=GPU, dtype=dtype) for _ in range(4)]
        fused = fusewright.fuse(causal_written_out, strict=True)
        check_last_head(causal_written_out, fused, inputs)
        models = {
            "eager": causal_written_out,
            "compile": torch.compile(causal_written_out),
            "fused": fused,
        }
        steps = {name: functools.partial(with_gradients, each) for name, each in models.items()}
        times = timing.device_times(runners(inputs, **steps), GPU)
        rows.append([*row(str(dtype), times, *steps), f"{times['compile'] / times['fused']:.2f}x"])
    return rows


def cpu_attention():
    rows = [
        [
            f"CPU call, {torch.get_num_threads()} threads",
            "PyTorch",
            "fused",
            "vs PyTorch",
            "target",
            "",
        ]
    ]
    for shape in ((8, 12, 128, 64), (1, 12, 1024, 64)):
        for is_causal in (False, True):
            attend = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal)
            inputs = [torch.randn(shape) for _ in range(3)]
            peers = runners(inputs, eager=attend, fused=checked(attend, inputs))
            times = timing.call_times(peers, CPU, seconds=0.1)
            label = f"{shape}{' causal' * is_causal}"
            rows.append([*row(label, times, *peers), *against(times["eager"] / times["fused"], 1)])
    return rows


GPU_SECTIONS = {
    "attention": attention,
    "attention-written-out": attention_written_out,
    "attention-written-out-gradient": attention_written_out_gradient,
}
CPU_SECTIONS = {"cpu-attention": cpu_attention}
