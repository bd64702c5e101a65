"""fusewright-run, on .npy files as NumPy writes them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fusewright
from running_plans import runner

SHAPE = (2, 3, 4)


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """For each dtype, a plan that gives back its input."""
    folder = tmp_path_factory.mktemp("plans")
    for name in ("float32", "float16", "bfloat16", "int16"):
        x = torch.zeros(SHAPE, dtype=getattr(torch, name))
        fusewright.export(lambda x: x, [x], folder / name)
    fusewright.export(
        lambda x, n, none: x * n + none.sum(),
        [torch.ones(3), torch.ones(()), torch.ones(0, 2)],
        folder / "odd",
    )
    return folder


def run(plan, *inputs, version=None):
    paths = [plan.with_name(f"{number}.npy") for number in range(len(inputs))]
    for path, array in zip(paths, inputs, strict=True):
        with path.open("wb") as file:
            np.lib.format.write_array(file, array, version)
    return runner(plan, *paths, "-o", plan.parent / "new/out", "--device", "cpu")


def result(plan):
    return np.load(plan.parent / "new/out/output.npy")


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    arrays.arrays(
        arrays.boolean_dtypes()
        | arrays.integer_dtypes()
        | arrays.unsigned_integer_dtypes()
        | arrays.floating_dtypes(sizes=(16, 32, 64)),
        SHAPE,
        fill=st.nothing(),
    ),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
    st.sampled_from(["float32", "float16"]),
)
def test_any_order_byte_order_version_and_dtype(plans, array, order, version, name):
    done = run(plans / name, np.asarray(array, order=order), version=version)
    assert done.returncode == 0, done.stderr
    assert ("was converted" in done.stderr) == (array.dtype.name != name)
    np.testing.assert_array_equal(result(plans / name), array.astype(name), strict=True)


def test_bfloat16_is_rounded_and_written_as_float32(plans):
    x = torch.randn(SHAPE) * torch.tensor([1e-39, 1, 300, 3e38])
    run(plans / "bfloat16", x.numpy())
    np.testing.assert_array_equal(result(plans / "bfloat16"), x.bfloat16().float().numpy())


def test_scalars_and_empty_arrays(plans):
    run(plans / "odd", np.arange(3), np.array(2.5), np.zeros((0, 2)))
    assert result(plans / "odd").tolist() == [0, 2.5, 5]
    assert run(plans / "float32", np.zeros((0, 3, 4))).returncode == 0
    assert result(plans / "float32").shape == (0, 3, 4)


def test_bad_input_is_named_and_leaves_the_outputs_alone(plans):
    plan = plans / "int16"
    run(plan, np.full(SHAPE, -32768.0))
    for array, said in (
        (np.zeros((2, 4, 3)), "input x has shape (2, 4, 3), and the plan takes (batch, 3, 4)"),
        (np.full(SHAPE, 32768), "it holds 32768, which i16 cannot"),
        (np.full(SHAPE, 0.5), "it holds 0.5"),
        (np.zeros(SHAPE, complex), "its dtype '<c16' is no boolean, integer or float"),
        (np.zeros(SHAPE, [("a", "f4")]), "it holds records"),
        (np.zeros(SHAPE, object), "its dtype '|O'"),
    ):
        done = run(plan, array)
        assert (done.returncode, said in done.stderr, "0.npy: " in done.stderr) == (1, True, True)
    assert "takes 1 inputs, and 0 were given" in run(plan).stderr
    np.save(plans / "0.npy", np.zeros(SHAPE))
    whole = (plans / "0.npy").read_bytes()
    for content, said in (
        (whole[:-1], "it has 191 bytes of data, and its shape needs 192"),
        (whole[:40], "cut short"),
        (whole[:6] + b"\4" + whole[7:], "format version 4"),
        (b"1,2,3\n" * 9, "not a .npy file"),
    ):
        (plans / "0.npy").write_bytes(content)
        assert said in runner(plan, plans / "0.npy", "--time", "--device", "cpu").stderr
    assert (result(plan) == -32768).all()
    assert [path.name for path in (plans / "new/out").iterdir()] == ["output.npy"]


def test_timing_and_usage(plans, device):
    np.save(plans / "x.npy", np.zeros(SHAPE, "f4"))
    done = runner(plans / "float32", plans / "x.npy", "--time", "--device", device)
    assert float(done.stdout.split()[0]) > 0
    for arguments in ([], [plans / "float32", "--seed", "x"], ["--absent"]):
        assert runner(*arguments).returncode == 2
    assert (
        "the device is cpu, cuda or cuda:N" in runner(plans / "float32", "--device", "tpu").stderr
    )
