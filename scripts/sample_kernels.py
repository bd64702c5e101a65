"""Generated kernels that between them include every skeleton, for tidy.py."""

import torch

import fusewright
from fusewright import _native
from fusewright.capture.session import capture
from fusewright.core.targets import TARGETS, Gpu
from fusewright.mcmc import kernels
from fusewright.mcmc.starts import start_of
from fusewright.runtime.plans import Plan, Preference


def sample(x):
    """Uses both floating dtypes, an integer one, both kinds of draw and a split reduction."""
    noisy = (x + torch.randn_like(x)).tanh() + torch.rand_like(x, dtype=torch.float64)
    return noisy.softmax(1), noisy.argmax(1)


def chain(x, weight):
    """Two levels, with a reduction over the channels and a store of each kind."""
    pooled = torch.nn.functional.max_pool2d(torch.conv_transpose2d(x, weight, stride=2).exp(), 2)
    return pooled.sigmoid(), pooled.softmax(1).amax(1)


def network(x, first, second):
    """Two layers, a row reduction and a sum over the batch."""
    return ((x @ first).softmax(1) @ second).square().sum()


def first_kernel(target, model, *inputs):
    return target, fusewright.explain(model, *inputs, target=target).kernels[0].source


def sample_sources():
    fused, x = fusewright.fuse(sample, rng="fast"), torch.empty(2, 1 << 20)
    operands = torch.empty(8, 2, 8, 32), torch.empty(2, 8, 3, 3)
    for target in (None, "sm_90"):
        yield first_kernel(target, fused, x)
        yield first_kernel(target, torch.cumsum, x, 1)
    for target, preference in (
        (None, Preference.KERNELS),
        ("sm_120", Preference.KERNELS),
        ("sm_90", Preference.TENSOR_CORES),
    ):
        Plan.preference = preference
        yield first_kernel(target, chain, *operands)
    yield first_kernel("sm_90", torch.softmax, torch.empty(8, 1 << 17), 1)
    Plan.preference = Preference.IMPLICIT_GEMM
    yield first_kernel("sm_90", torch.conv_transpose2d, *operands)
    Plan.preference = Preference.KERNELS
    for product in (torch.mm, lambda a, b: (a @ b).logsumexp(1)):
        yield first_kernel("sm_90", product, torch.empty(9, 8), torch.empty(8, 201))
    halves = [
        torch.empty(*shape, dtype=torch.bfloat16) for shape in ((9000, 64), (768, 64), (768,))
    ]
    yield first_kernel("sm_90", torch.nn.functional.linear, *halves)
    yield first_kernel(
        "sm_90", torch.nn.functional.linear, torch.empty(64, 2048), torch.empty(512, 2048)
    )
    Plan.preference = Preference.NETWORKS
    for target, rows in ((None, 32), ("sm_90", 32), ("sm_90", 1 << 16)):
        operands = torch.empty(rows, 250), torch.empty(250, 128), torch.empty(256, 128).T
        yield first_kernel(target, network, *operands)
    yield from attention_sources()
    yield from loop_sources()
    yield from gemv_sources()
    yield from channels_last_sources()
    yield from sampler_sources()
    yield "sm_90", '#include "distance.cuh"\n'


def attention_sources():
    Plan.preference = Preference.FASTER
    attend, x = torch.nn.functional.scaled_dot_product_attention, torch.empty(2, 2, 300, 64)
    for target, q in ((None, x), ("sm_90", x), ("sm_90", x.half()), ("sm_90", x[:, :, :1].half())):
        yield first_kernel(
            target, attend, q, x.to(q), x.to(q), torch.empty(300, dtype=torch.bool)[None]
        )

    def backward(x, sums):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            x, x, x, x, x, sums, 0, True
        )

    for kernel in fusewright.explain(backward, x.half(), x[..., 0].clone(), target="sm_90").kernels[
        -2:
    ]:
        yield "sm_90", kernel.source


def loop_sources():
    for target, width in ((None, 50), ("sm_90", 20), ("sm_90", 500)):
        report = fusewright.explain(torch.nn.LSTM(8, width), torch.empty(9, 12, 8), target=target)
        yield from ((target, each.source) for each in report.kernels if each.name == "fw_loop")
    # Only a saved plan has a loop on other GPUs, so this is Hopper's graph.
    graph = fusewright.explain(torch.nn.GRU(8, 50), torch.empty(9, 12, 8), target="sm_90").graph
    found = _native.compile(graph, -1, (9,), TARGETS["sm_80"], Preference.FASTER)[1]
    yield from (("sm_80", source) for name, _, source, *_ in found if name == "fw_loop")


def gemv_sources():
    def gate(x, weights):
        normed = torch.nn.functional.layer_norm(x, x.shape[1:])
        return (normed @ weights[0].to(x).T).relu() * (normed @ weights[1].to(x).T)

    x, weights = torch.empty(2, 272), torch.empty(2, 300, 272)
    yield first_kernel("sm_90", gate, x.half(), weights.to(torch.int8))
    yield first_kernel("sm_90", torch.nn.functional.linear, x, weights[0])


def channels_last_sources():
    Plan.preference = Preference.CHANNELS_LAST
    x = torch.empty(2, 9, 9, 64).half().movedim(-1, 1)
    many = torch.empty(512, 9, 9, 64).half().movedim(-1, 1)

    def normed(x, weight):
        y = torch.conv2d(x, weight, groups=64 // weight.shape[1]).relu()
        return torch.nn.functional.batch_norm(y, None, None, training=True)

    for images, inputs in ((x, 64), (many, 8), (x, 1)):
        weight = torch.empty(64, 3, 3, inputs).half().movedim(-1, 1)
        found = fusewright.explain(normed, images, weight, target="sm_90").kernels
        yield "sm_90", next(kernel.source for kernel in found if kernel.launches > 1)

    def mapped(x, weight):
        return torch.conv2d((x * weight[:, :1, 0, :1]).relu(), weight, groups=64 // weight.shape[1])

    def over_channels(x, weight):
        return torch.conv2d(x, weight, groups=64).movedim(1, -1).softmax(-1)

    def pooled(x, weight):
        return torch.nn.functional.max_pool2d(torch.conv2d(x, weight).relu(), 2)

    for model, size, inputs, part in (
        (mapped, 1, 64, "FW_HAS_MAPPING"),
        (mapped, 3, 1, "FW_HAS_MAPPING"),
        (over_channels, 3, 1, "FW_LAST_PHASE 2"),
        (pooled, 3, 64, "tma_squares.cuh"),
        (lambda x, _: (x + 1).contiguous(), 1, 1, "FW_LINE "),
    ):
        weight = torch.empty(64, size, size, inputs).half().movedim(-1, 1)
        found = fusewright.explain(model, many, weight, target="sm_90").kernels
        yield "sm_90", next(kernel.source for kernel in found if part in kernel.source)


def regression(point, x):
    return -(x @ point).square().sum()


def grouped(point, x):
    return point.cumsum(0)[x.long()].square().sum()


def factored(point, x):
    matrix = point.view(5, 5).cumsum(0)
    return torch.linalg.cholesky(matrix).cholesky_inverse().sum() + matrix.logdet()


def sampler_sources():
    for method, log_prob, size in (
        ("hmc", regression, 3),
        ("nuts", factored, 25),
        ("nuts", grouped, 99),
    ):
        space, points, _ = start_of(torch.zeros(16, size), None)
        shape = kernels.Shape(kernels.METHODS.index(method), False, 16, size, size, size < 9)
        request = kernels.density_request(log_prob, space, shape, points[0], (torch.ones(999, 3),))
        for target, gpu in ((None, Gpu(0, 0, 0)), ("sm_90", TARGETS["sm_90"])):
            yield target, kernels.make_sampler(capture(request), shape, gpu).source
