"""The ops of PyTorch's whose habits a plan may count on when it leaves one to PyTorch."""

from __future__ import annotations

import re
from typing import Any

import torch

_BESIDE_POINTWISE = re.compile(
    r"_*(scaled_dot_product_\w+|(cudnn_)?convolution\w*|(add|badd)?b?m[mv]|dot|sort|topk"
    r"|cum(sum|prod|max|min)|logcumsumexp|(index|scatter)(_add|_copy|_fill|_reduce|_put|_put_impl)?"
    r"|index_select|gather|embedding(_dense_backward)?|\w+_(pool|pad)\dd\w*|upsample_\w+"
    r"|grid_sampler_\w+|(cudnn|native)_batch_norm\w*|im2col|col2im|unfold_backward)_?"
)


def is_well_known(op: Any) -> bool:
    """Such an op launches the same kernels whatever the values, and keeps none of its operands."""
    return getattr(op, "namespace", None) == "aten" and bool(
        torch.Tag.pointwise in op.tags or _BESIDE_POINTWISE.fullmatch(op.overloadpacket.__name__)
    )
