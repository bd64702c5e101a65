"""Reductions over rows in bfloat16, beside a copy. The tensors are far larger than the L2 cache."""

import sys

import torch
import torch.nn.functional as F

from common import GPU, against, checked, runners
from fusewright.checking import timing

WIDTHS = [384, 768, 1000, 4096, 11_008, 32_000, 50_304, 128_256]
ELEMENTS = 1 << 27

# Of two tensors, a row of weights and a class for each row; and how many tensors it moves.
MODELS = {
    "LayerNorm": (lambda x, y, w, classes: F.layer_norm(x, w.shape, w, w), 2),
    "residual, LayerNorm": (lambda x, y, w, classes: F.layer_norm(x + y, w.shape, w, w), 3),
    "RMSNorm": (lambda x, y, w, classes: F.rms_norm(x, w.shape, w), 2),
    "softmax": (lambda x, y, w, classes: x.softmax(1), 2),
    "cross-entropy": (lambda x, y, w, classes: F.cross_entropy(x, classes), 1),
}


def inputs_of(width):
    rows = ELEMENTS // width
    shapes = (rows, width), (rows, width), (width,)
    tensors = [torch.randn(shape, device=GPU, dtype=torch.bfloat16) for shape in shapes]
    return [*tensors, torch.randint(width, (rows,), device=GPU)]


def copy(x, y, *_):
    """`copy_` becomes a graph's memcpy node, which is slower than a kernel."""
    return torch.neg(x, out=y)


def half_rows():
    rows = [["bfloat16, device", "width", "TB/s", "of a copy", "target", ""]]
    for width in WIDTHS:
        inputs = inputs_of(width)
        fused = {name: checked(model, inputs) for name, (model, _) in MODELS.items()}
        times = timing.device_times(runners(inputs, **fused, copy=copy), GPU)
        for name, (_, tensors) in MODELS.items():
            rate, share = tensors * inputs[0].nbytes / times[name], tensors * times["copy"] / 2
            rows.append(
                [name, str(width), f"{rate / 1e12:.2f}", *against(share / times[name], 0.85, "")]
            )
            print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    return rows
