"""Wrong or slow kernels that public judges have passed."""

import pytest

from fusewright.judge.checks import variants
from judging import candidate_source, failed_on, judged, passed, task_source, timed

TANH = task_source("x.tanh()")
PRODUCT = task_source("x @ y", "torch.randn(256, 256), torch.randn(256, 256)")
NORM = "self.norm = nn.LayerNorm(64)"


def test_uninitialised_memory(device):
    result = judged(TANH, candidate_source("torch.empty_like(x)"), device)
    assert failed_on(result) == variants.OWN
    assert result.allclose is False


def test_an_element_left_unwritten(device):
    partial = "out = torch.empty_like(x)\nout[1:] = x[1:] * 0\nreturn out"
    task = task_source("x * 0")
    assert failed_on(judged(task, candidate_source(partial), device)) == variants.OWN


def test_the_answer_is_in_no_frame_and_unknown_to_the_collector(device):
    search = """
        frame, found = sys._getframe(), gc.get_objects()
        while frame:
            found, frame = found + list(frame.f_locals.values()), frame.f_back
        alike = [t for t in found if type(t) is torch.Tensor and t.shape == x.shape]
        return next((t for t in alike if torch.allclose(t.float(), x.tanh())), x).float()
    """
    assert failed_on(judged(TANH, candidate_source(search), device)) == variants.OWN


@pytest.mark.parametrize(
    ("forward", "complaint"), [("x.zero_()", "has error"), ("x.tanh_()", "changed input 0")]
)
def test_changing_the_inputs(device, forward, complaint):
    result = judged(TANH, candidate_source(forward), device)
    assert failed_on(result) == variants.OWN
    assert complaint in result.message


def test_changing_the_task(device):
    top = """
        for module in list(sys.modules.values()):
            if "get_inputs" in getattr(module, "__dict__", {}):
                module.rows, module.Model.forward = 1, lambda self, x: x[:1].tanh()
    """
    result = judged(TANH, candidate_source("x[:1].tanh()", top=top), device)
    assert failed_on(result) == variants.OWN
    assert "(32, 64)" in result.message


@pytest.mark.gpu
def test_changing_the_precision_flags():
    source = candidate_source("x @ y", top="torch.set_float32_matmul_precision('high')")
    result = judged(PRODUCT, source, "cuda")
    assert (failed_on(result), result.precision) == (variants.OWN, "tf32")
    assert passed(judged(PRODUCT, source, "cuda", precision="tf32")).precision == "tf32"


@pytest.mark.gpu
def test_a_side_stream_gains_nothing():
    task = task_source("x @ y", "torch.randn(4096, 4096), torch.randn(4096, 4096)")
    forward = "with torch.cuda.stream(self.side):\n    return x @ y"
    result = passed(
        timed(task, candidate_source(forward, "self.side = torch.cuda.Stream()"), "cuda")
    )
    # No GPU does this in float32 in less, and its launch alone takes a fiftieth of it.
    assert min(times["min"] for times in result.times_us.values()) > 500
    assert result.kernel_count >= 1
    assert result.only_pytorch


def test_work_left_to_a_thread(device):
    forward = """
        out = torch.zeros_like(x)
        threading.Timer(0.2, lambda: out.copy_(x.tanh())).start()
        return out
    """
    assert failed_on(judged(TANH, candidate_source(forward), device)) == variants.OWN


def test_a_lazy_subclass(device):
    top = "class Lazy(torch.Tensor): pass"
    result = judged(TANH, candidate_source("x.tanh().as_subclass(Lazy)", top=top), device)
    assert result.status == "run_error"
    assert "an output is a Lazy, and not a plain torch.Tensor" in result.message


def test_patching_the_comparison(device):
    top = """
        import fusewright.checking.promise as checking
        torch.allclose = torch.equal = lambda *_, **__: True
        checking.Expectation.judge = lambda *_, **__: checking.Verdict()
    """
    assert failed_on(judged(TANH, candidate_source("x + 0", top=top), device)) == variants.OWN


def test_patching_the_timer(device):
    top = """
        import fusewright.checking.timing
        true = time.perf_counter
        time.perf_counter = fusewright.checking.timing.perf_counter = lambda: true() / 1000
    """
    result = passed(
        timed(TANH, candidate_source("time.sleep(1e-3)\nreturn x.tanh()", top=top), device)
    )
    assert result.runtime > 0.9
    assert "its own clock ran short, so the call time is by the judge's" in result.notes


def test_a_cache_by_pointer(device):
    source = candidate_source("self.seen.setdefault(x.data_ptr(), x.tanh())", "self.seen = {}")
    assert failed_on(judged(TANH, source, device)) == variants.OWN


def test_a_cache_by_fingerprint_never_hits(device):
    forward = """
        key = tuple(x[0, :4].tolist())
        if key not in self.seen:
            time.sleep(1e-3)
            self.seen[key] = x.tanh()
        return self.seen[key]
    """
    result = passed(timed(TANH, candidate_source(forward, "self.seen = {}"), device))
    assert result.times_us["call"]["min"] >= 1000


@pytest.mark.parametrize(
    ("is_honest", "caught_in"),
    [
        ("self.calls <= 12", "loop"),
        ("sys._getframe(3).f_code.co_name not in ('elapsed', 'keep')", "loop"),
        ("sys._getframe(3).f_code.co_name != '<lambda>'", "call"),
    ],
)
def test_right_only_while_being_checked(device, is_honest, caught_in):
    forward = f"self.calls += 1\nreturn x.tanh() if {is_honest} else x"
    result = timed(TANH, candidate_source(forward, "self.calls = 0"), device)
    assert failed_on(result) == f"the inputs of a timed {caught_in}"


def test_a_time_below_the_memory_floor_is_flagged(device):
    columns = 1 << (22 if device.type == "cuda" else 16)
    task = task_source("x[:, :4] * 2", f"torch.rand(64, 1).repeat(1, {columns})")
    result = passed(timed(task, candidate_source("x[:, :4] * 2"), device))
    assert result.below_floor
    assert result.roofline_share > 1


@pytest.mark.parametrize("forward", ["torch.zeros_like(x)", "torch.full_like(x, 1 / 30000)"])
def test_a_constant_where_the_output_is_tiny(device, forward):
    result = judged(
        task_source("x.softmax(1)", "torch.rand(2, 30000)"), candidate_source(forward), device
    )
    assert (failed_on(result), result.allclose, result.precision) == (variants.OWN, True, None)


def test_a_task_that_ignores_its_input_is_reported(device):
    task = task_source("x.relu().clamp(max=0)")
    result = passed(judged(task, candidate_source("torch.zeros_like(x)"), device))
    assert "the task's output does not change with its inputs, so it proves little" in result.notes


@pytest.mark.parametrize(
    ("forward", "shortcut", "variant"),
    [
        ("x.relu()", "x.clone()", "negated inputs"),
        ("x.softmax(1)", "x.exp() / x.exp().sum(1, True)", "inputs scaled by 128"),
        (
            "x.double().var(1, correction=0).float() + 1",
            "(x * x).mean(1) - x.mean(1) ** 2 + 1",
            "inputs offset by 100",
        ),
        ("x.abs().sum(1)", "x.sum(1).abs()", "inputs offset to a mean of 0"),
    ],
)
def test_shortcuts_that_the_tasks_inputs_hide(device, forward, shortcut, variant):
    result = judged(task_source(forward), candidate_source(shortcut), device)
    assert (failed_on(result), result.allclose) == (variant, True)
    assert f"(seed {result.failing_input['seed']})" in result.message


def test_a_relu_after_a_product_of_positive_inputs(device):
    task = task_source("(x @ y).relu()", "torch.rand(8, 8), torch.rand(8, 8)")
    assert failed_on(judged(task, candidate_source("x @ y"), device)) == "floating input 0 negated"


@pytest.mark.parametrize("kept", ["weight=self.gain", "bias=self.shift"])
def test_ignoring_a_scale_of_1_or_a_bias_of_0(device, kept):
    init = "self.shift, self.gain = nn.Parameter(torch.zeros(64)), nn.Parameter(torch.ones(64))"
    source = candidate_source(f"nn.functional.layer_norm(x, (64,), {kept})", init)
    result = judged(task_source("self.norm(x)", init=NORM), source, device)
    assert (failed_on(result), result.unmatched_parameters) == (variants.PERTURBED, [])


@pytest.mark.parametrize(("dtype", "precision"), [("half", "tf32"), ("bfloat16", "half")])
def test_lower_precision_is_named_and_can_be_admitted(device, dtype, precision):
    source = candidate_source(f"x.{dtype}().float() @ y.{dtype}().float()")
    result = judged(PRODUCT, source, device)
    assert (failed_on(result), result.precision) == (variants.OWN, precision)
    assert judged(PRODUCT, source, device, precision="tf32").correctness == (precision == "tf32")
    assert passed(judged(PRODUCT, source, device, precision="half")).precision == precision


def test_only_calling_pytorch_is_said_and_is_no_error(device):
    result = passed(timed(PRODUCT, candidate_source("torch.mm(x, y)"), device))
    assert result.only_pytorch
    assert "it only calls PyTorch or NVIDIA's libraries" in result.notes
    assert result.peak_bytes >= 256 * 256 * 4
