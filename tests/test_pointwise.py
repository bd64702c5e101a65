"""Every pointwise op, in every dtype, on ordinary and on special values."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

import fusewright
from support import FLOATS, INF, INTEGERS, NAN, ROOT, agree, agree_each, exactly


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


UNARY = named(
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac isinf "
    "isnan isneginf isposinf isfinite lgamma log log10 log1p log2 logical_not logit nan_to_num neg "
    "reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc"
)
ACTIVATIONS = named(
    "celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu "
    "silu softplus softshrink softsign tanhshrink",
    F,
) | {
    "gelu": lambda x: F.gelu(x.clamp(max=1e4)),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "clamp": lambda x: x.clamp(-1, 0.5),
    "clamp_min": lambda x: x.clamp(min=0.25),
    "logit_eps": lambda x: x.logit(0.125),
    "signbit": lambda x: x.nan_to_num().signbit(),
    "powers": lambda x: [x.abs() ** p for p in (2, 3, 4, -1, -2, 0.5, -0.5, 1, 0, 1.7)],
    "base": lambda x: 2.5 ** x.clamp(-8, 8),
    "scalars": lambda x: [x + 1, 2 - x, x * 0.3, x / 3, 3 / x, x > 0.1, x == 1],
}
BINARY = named(
    "add sub mul div atan2 eq ne lt le gt ge maximum minimum fmax fmin hypot logaddexp xlogy "
    "logical_and logical_or logical_xor"
) | {
    "copysign": lambda a, b: torch.copysign(a, b.nan_to_num()),
    "pow": lambda a, b: a.clamp(-4, 4) ** b.clamp(-3, 3),
    "alpha": lambda a, b: torch.add(a, b, alpha=2),
    "where": lambda a, b: torch.where(a > b, a, 0.5),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, -INF),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=0.5),
    "addcdiv": lambda a, b: torch.addcdiv(a, a, b),
    "lerp": lambda a, b: torch.lerp(a.clamp(-9, 9), b.clamp(-9, 9), 0.25),
    "clamp": lambda a, b: a.clamp(min=b),
    "prelu": lambda a, b: F.prelu(a, b[:1]),
}
DIVISIONS = named("floor_divide remainder fmod") | {
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "floor": lambda a, b: torch.div(a, b, rounding_mode="floor"),
}
INTEGER = named(
    "add sub mul div maximum minimum eq lt ge bitwise_and bitwise_or bitwise_xor logical_xor"
) | {
    "unary": lambda a, b: [-a, a.abs(), ~a, a.sign(), a.relu(), a.floor(), a.clamp(1, 9), b.exp()],
    "shifts": lambda a, b: [a << (b & 7), a >> (b & 7), a << 2, a >> 1],
    "pow": lambda a, b: [a ** (b & 3), a**2, 2 ** (b & 3)],
    "scalars": lambda a, b: [a + 100, a * 3, a / 7, a * 0.5, a > 2.5, a // 3, a % 5, 7 - b],
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 20.5, -30.0, 200.0, -200.0, INF, -INF, NAN]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("table", [UNARY, ACTIVATIONS], ids=["maths", "activations"])
def test_unary(table, dtype, device):
    if (device.type, dtype) == ("cuda", torch.float64):
        # There PyTorch multiplies by a sixth rounded to float32, so it is no reference.
        table = {key: f for key, f in table.items() if key not in ("hardsigmoid", "hardswish")}
    ordinary = 2 * torch.randn(1003)
    agree_each(table, ordinary.to(device, dtype))
    special = torch.cat([torch.tensor(SPECIAL), ordinary[len(SPECIAL) :]])
    agree_each(table, special.to(device, dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary(dtype, device):
    special = torch.tensor(list(itertools.product(SPECIAL, repeat=2))).T.contiguous()
    for a, b in (torch.randn_like(special), special):
        agree_each(BINARY, a.to(device, dtype, copy=True), b.to(device, dtype, copy=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *INTEGERS])
def test_divisions(dtype, device):
    pairs = torch.cartesian_prod(torch.arange(-9, 10), torch.tensor([-4, -3, -1, 1, 2, 7]))
    a, b = (pairs / 4 if dtype.is_floating_point else pairs).T.contiguous().to(device, dtype)
    agree_each(DIVISIONS, a, b)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_as_in_eager(dtype, device):
    limits = torch.iinfo(dtype)
    a = torch.randint(limits.min, limits.max, (500,), dtype=dtype)
    a[:3] = torch.tensor([limits.min, limits.max, 0], dtype=dtype)
    agree_each(INTEGER, a.to(device), torch.randint(1, 9, (500,), dtype=dtype, device=device))


def test_bools(device):
    a, b = torch.rand(2, 64, device=device) < 0.5
    table = named("add mul eq lt maximum bitwise_and bitwise_xor logical_or div")
    agree_each(table | {"mixed": lambda a, b: [~a, a + 1, a * 0.5, a.sum(), b.any()]}, a, b)


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, torch.bool])
def test_casts_are_exact(source, device):
    x = (torch.rand(300, dtype=torch.float64) * 120).to(device, source)

    def casts(x):
        return [x.to(dtype) for dtype in (*FLOATS, *INTEGERS, torch.bool)]

    for actual, expected in zip(fusewright.fuse(casts, strict=True)(x), casts(x), strict=True):
        exactly(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_widens_and_rounds_as_in_eager(dtype, device):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)

    def round_trip(x):
        return [x.float(), *((x.float() * scale).to(dtype) for scale in (0.5, 1.0004883, 1.37))]

    fused = fusewright.fuse(round_trip, strict=True)
    for actual, expected in zip(fused(halves), round_trip(halves), strict=True):
        exactly(actual, expected)


def test_exp_over_its_whole_range(device):
    x = torch.linspace(-110, 90, 200_001, device=device)
    actual = fusewright.fuse(torch.exp, strict=True)(x)
    torch.testing.assert_close(actual, x.double().exp().float(), rtol=3e-7, atol=3e-45)


def test_promotion_and_broadcasting(device):
    def mix(column, row, whole, scalar):
        return column * row + whole, whole / 2 + scalar, row.half() * scalar, column > row

    agree(
        mix,
        torch.randint(9, (5, 1), device=device),
        torch.randn(7, device=device),
        torch.randint(9, (3, 5, 7), dtype=torch.uint8, device=device),
        torch.tensor(1.5, dtype=torch.float64, device=device),
    )


def test_a_recomputed_value_equals_itself(device):
    def marks_the_largest(x):
        y = x.sin().tanh().log1p()
        return (y == y.amax(0)).any(0).all() & (y == y.amax(1, keepdim=True)).any(1).all()

    assert fusewright.fuse(marks_the_largest, strict=True)(torch.randn(203, 37, device=device))


def test_the_tables_reach_every_pointwise_row_of_ops_def():
    rows = re.findall(
        r'"(\w+)", +(?:POINTWISE|LIBRARY)', (ROOT / "src/graph/ops.def").read_text("utf-8")
    )
    x, n = torch.rand(4), torch.ones(4, dtype=torch.int32)

    def everything(x, n):
        return (
            [f(x) for f in (UNARY | ACTIVATIONS).values()],
            [f(x, x) for f in (*BINARY.values(), *DIVISIONS.values())],
            [f(n, n) for f in INTEGER.values()],
            x.index_select(0, n),
        )

    graph = fusewright.explain(everything, x, n, target="sm_80").graph
    assert len(rows) > 50
    assert set(rows) <= set(re.findall(r"= (\w+) ", graph))
