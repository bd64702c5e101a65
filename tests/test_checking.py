"""The checker passes right results and fails wrong ones."""

import pytest
import torch

from fusewright.checking.promise import Expectation, check
from support import NAN


def model(x):
    return (x + torch.randn_like(x)).softmax(1), x.argmax(1)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda y, n: (y * (1 + 1e-5), n), "output 0 has error"),
        (lambda y, n: (y.half().float(), n), "output 0 has error"),
        (lambda y, n: (y.index_fill(0, torch.tensor([0]), NAN), n), "in 40 places"),
        (lambda y, n: (y, n + (torch.arange(30) == 3)), "output 1 differs from eager's in 1"),
        (lambda y, n: (y.double(), n), "float64"),
        (lambda y, n: (y.T.contiguous().T, n), "strides"),
        (lambda y, n: y, "1 outputs"),
    ],
)
def test_wrong_results_fail(spoil, complaint):
    assert complaint in check(model, lambda x: spoil(*model(x)), [torch.randn(30, 40)]).problem


def test_draws_are_replayed_into_the_reference():
    verdict = check(model, model, [torch.randn(30, 40)])
    assert verdict.problem is None
    assert 0 < verdict.error == verdict.eager_error < 2e-7
    assert check(model, lambda x: (model(x), model(x))[1], [torch.randn(30, 40)]).problem


def test_only_comparisons_near_a_tie_are_set_aside():
    def positive(x):
        return x * 0.1 - 0.3 > 0

    x = torch.cat([torch.tensor([3.0000005]), torch.randn(99) * 9])
    flips = [torch.arange(100) == place for place in (0, 1)]
    verdict = check(positive, lambda x: positive(x) ^ flips[0], [x])
    assert (verdict.problem, verdict.set_aside) == (None, 1)
    assert check(positive, lambda x: positive(x) ^ flips[1], [x]).problem


def test_the_bound_is_absolute_where_values_cancel():
    x = torch.tensor([1000.0, -1000.0] * 8)
    assert check(torch.sum, lambda x: x.sum() + 1e-4, [x]).problem is None
    assert check(torch.sum, lambda x: x.sum() + 0.1, [x]).problem


def test_the_reference_has_layers_that_only_a_closure_calls():
    class Closed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer = torch.nn.Linear(4, 4)
            self.calls = [lambda x, layer=layer: layer(x)]
            self.call = lambda x: layer(self.calls[0](x))

        def forward(self, x):
            return self.call(x)

    model, x = Closed(), torch.randn(3, 4)
    assert check(model, model, [x]).problem is None
    assert check(model, lambda x: model(x) * 1.001, [x]).problem


@pytest.mark.parametrize(("turns", "is_admitted"), [(60, True), (3, False)])
def test_a_lucky_eager_fails_nobody_where_the_model_is_chaotic(turns, is_admitted):
    def logistic_map(x):
        for _ in range(turns):
            x = 3.9 * x * (1 - x)
        return x

    x = torch.rand(500)
    exact = logistic_map(x.double()).float()
    expectation = Expectation(logistic_map, [x], 0, eager=[exact * 1.001])
    verdict = expectation.classify([exact * 1.1], conditioned=False, any_order=False)
    assert verdict.admitted("full") == verdict.is_excused == is_admitted


@pytest.mark.parametrize(("factor", "is_admitted"), [(1, True), (10, False)])
def test_a_rounding_that_eager_is_spared_by_luck_fails_nobody(factor, is_admitted):
    def rounded_twins(x):
        """Both lie on a tie between two float16 values, whatever the last bits of x."""
        twins = torch.full((2, 1), 1 + 2**-11, dtype=x.dtype) @ x.sign()
        twins = twins if x.dtype == torch.float64 else twins.half().float()
        return twins[0] - twins[1] + 1e-20

    x = torch.rand(1, 1) + 1
    expectation = Expectation(rounded_twins, [x], 0, [rounded_twins(x) * 2])
    one_flip = torch.tensor([2.0**-10])
    verdict = expectation.classify([one_flip * factor], conditioned=False, any_order=False)
    assert verdict.admitted("full") == is_admitted
