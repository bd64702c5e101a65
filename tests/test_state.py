"""A fused model is never stale."""

import abc
import argparse
import builtins
import collections
import contextlib
import contextvars
import copy
import functools
import gc
import importlib.util
import itertools
import logging
import math
import operator
import os
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

from fusewright import FallbackWarning, fuse, stats
from support import captures, exactly

GAIN = 1.0


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 1.0


class Knobs(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("shift", torch.randn(4))
        self.plain = torch.randn(4)
        self.step_size = 0.1
        self.layers = nn.ModuleList([nn.LeakyReLU(0.1)])
        self.config = types.SimpleNamespace(terms=[1.0], named={"a": 1.0}, slotted=Slotted())
        self.table, self.flags = np.ones(2), set()
        self.prior = torch.distributions.Normal(torch.zeros(()), 1.0, validate_args=False)
        self.history = 0

    @property
    def bonus(self):
        return sum(self.config.terms) + self.config.named["a"] + self.config.slotted.value

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = x * self.weight * self.step_size * GAIN * self.factor + self.shift + self.bonus
        x = x + self.plain.to(x) + float(self.table[0]) + len(self.flags) + self.prior.mean
        return x + self.training + hasattr(self, "extra")


CHANGES = {
    "in place": lambda m, _: m.weight.mul_(2),
    "through data": lambda m, _: setattr(m.weight, "data", torch.randn(4)),
    "state dict": lambda m, _: m.load_state_dict(Knobs().state_dict()),
    "assigned state": lambda m, _: m.load_state_dict(Knobs().state_dict(), assign=True),
    "buffer": lambda m, _: setattr(m, "shift", torch.randn(1)),
    "plain tensor": lambda m, _: setattr(m, "plain", torch.randn(4)),
    "dtype": lambda m, _: m.to(torch.float64),
    "eval": lambda m, _: m.eval(),
    "attribute": lambda m, _: setattr(m, "step_size", 0.5),
    "new attribute": lambda m, _: setattr(m, "extra", None),
    "shadowed": lambda m, _: setattr(m, "factor", 2.0),
    "class attribute": lambda _, patch: patch.setattr(Knobs, "factor", 3.0),
    "method": lambda _, patch: patch.setattr(Knobs, "bonus", property(lambda _: 9)),
    "forward": lambda m, _: setattr(m.layers[0], "forward", torch.tanh),
    "own forward": lambda m, _: setattr(m, "forward", torch.tanh),
    "parametrised": lambda m, _: parametrize.register_parametrization(m, "weight", nn.Tanh()),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 2.0),
    "child's attribute": lambda m, _: setattr(m.layers[0], "negative_slope", 0.7),
    "child": lambda m, _: m.layers.append(nn.Tanh()),
    "list": lambda m, _: m.config.terms.append(2.0),
    "dict": lambda m, _: m.config.named.update(a=5.0),
    "slot": lambda m, _: setattr(m.config.slotted, "value", 4.0),
    "array": lambda m, _: m.table.fill(3),
    "set": lambda m, _: m.flags.add("on"),
    "distribution": lambda m, _: setattr(m.prior, "loc", torch.ones(())),
    "hook": lambda m, _: m.register_forward_hook(lambda _m, _x, y: -y),
    "child's hook": lambda m, _: m.layers[0].register_forward_pre_hook(lambda _m, x: x[0] + 1),
}


@pytest.mark.parametrize("through_fused", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, through_fused, monkeypatch):
    model, x = Knobs(), torch.randn(3, 4) - 0.5
    fused = fuse(model, strict=True)
    before = fused(x)
    CHANGES[change](fused if through_fused else model, monkeypatch)
    after = fused(x)
    torch.testing.assert_close(after, model(x))
    assert after.dtype != before.dtype or not torch.equal(after, before)


def test_changes_that_need_no_new_capture():
    model, x = Knobs(), torch.randn(3, 4)
    fused = fuse(model, strict=True)
    for step in range(4):
        fused.train(step % 2 == 0)
        fused.history, fused.shift, fused.step_size = step, torch.randn(4), float("0.1")
        torch.testing.assert_close(fused(x), model(x))
    assert model.history == 3
    assert len(captures(fused)) == 2


def test_closures_and_global_hooks_take_effect():
    scale, layer, x = 2.0, nn.ReLU(), torch.ones(2)
    fused = fuse(lambda x: layer(x) * scale, strict=True)
    exactly(fused(x), [2, 2])
    scale = 3.0
    exactly(fused(x), [3, 3])
    with nn.modules.module.register_module_forward_hook(lambda _m, _x, y: y + 1):
        exactly(fused(x), [6, 6])
    exactly(fused(x), [3, 3])


@pytest.mark.gpu
def test_moving_between_devices():
    fused, x = fuse(nn.LayerNorm(4), strict=True), torch.randn(3, 4)
    on_cpu = fused(x)
    torch.testing.assert_close(fused.cuda()(x.cuda()).cpu(), on_cpu)
    exactly(fused.cpu()(x), on_cpu)


def test_autocast_takes_effect(device):
    first, second = nn.Linear(8, 8).to(device), nn.Linear(8, 8).to(device)

    def model(x):
        hidden = first(x).relu()
        with torch.autocast(device.type, enabled=False):
            return hidden, second(hidden.float()).softmax(1)

    fused, x = fuse(model), torch.randn(3, 8, device=device)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            torch.testing.assert_close(fused(x), model(x))


def test_the_garbage_collectors_callbacks_are_not_the_models():
    def model(x):
        return x + len([[] for _ in range(5000)])

    def note(*_):
        time.perf_counter()

    gc.callbacks.append(note)
    try:
        exactly(fuse(model, strict=True)(torch.zeros(2)), [5000, 5000])
    finally:
        gc.callbacks.remove(note)
    assert gc.isenabled()


def follows(read, change):
    """A fused function that multiplies by `read()` gives eager's result after `change()`."""
    x = torch.ones(2)
    fused = fuse(lambda x: x * read(), strict=True)
    before = fused(x)
    exactly(before, x * read())
    change()
    exactly(fused(x), x * read())
    assert not torch.equal(before, x * read())


def test_not_implemented_is_a_value():
    box = types.SimpleNamespace(value=NotImplemented)
    follows(lambda: 2 + hasattr(box, "value"), functools.partial(delattr, box, "value"))


TABLES = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": functools.partial(collections.defaultdict, int),
    "Counter": collections.Counter,
    "UserDict": collections.UserDict,
    "ChainMap": lambda **items: collections.ChainMap({}, items),
}
TABLE_READS = [
    lambda table: table["a"],
    lambda table: table.get("b", 3),
    lambda table: 1 + ("b" in table),
    lambda table: sum(table.values()),
    lambda table: sum(value for _, value in table.items()),
    lambda table: len(table) + 1,
    lambda table: len([*table]),
    lambda table: {**table}["a"],
    lambda table: dict(table)["a"],
    lambda table: (lambda a, b=0: a + b)(**table),
    lambda table: max(map(table.get, ["a"])),
    lambda table: operator.itemgetter("a")(table) + 1,
    lambda table: len(f"{table}"),
    lambda table: 1 + (table == {"a": 2}),
    lambda table: copy.copy(table)["a"],
    lambda table: copy.deepcopy(table)["a"],
    lambda table: types.MappingProxyType(table)["a"],
    lambda table: sum(dict(pair for pair in [("key", table)])["key"].values()),
]


@pytest.mark.parametrize("kind", TABLES)
def test_every_way_to_read_a_table(kind):
    for read in TABLE_READS:
        table = TABLES[kind](a=2)
        follows(functools.partial(read, table), functools.partial(table.update, a=5, b=7))


SEQUENCE_READS = [
    lambda rows: rows[-1][0],
    lambda rows: rows[0][0] + len(rows),
    lambda rows: sum(sum(rows, [])),  # noqa: RUF017
    lambda rows: sum(map(sum, rows)),
    lambda rows: sum(next(zip(*rows, strict=True))),
    lambda rows: sum(itertools.chain.from_iterable(row for row in rows)),
    lambda rows: sum(sum(iter(rows), [])),  # noqa: RUF017
    lambda rows: max(rows, key=len)[0],
    lambda rows: sorted(rows, key=operator.itemgetter(0))[-1][0],
    lambda rows: functools.reduce(operator.add, rows)[0],
    lambda rows: torch.tensor(list(rows)).sum(),
    lambda rows: float(np.sum(list(rows))),
    lambda rows: 1 + ([2] in rows),
    lambda rows: sum(row[0] * n for n, row in enumerate(reversed(rows), 1)),
]


@pytest.mark.parametrize("kind", [list, tuple, collections.deque, collections.UserList])
def test_every_way_to_read_a_nested_sequence(kind):
    for read in SEQUENCE_READS:
        rows = kind([[2]])
        follows(functools.partial(read, rows), functools.partial(rows[0].__setitem__, 0, 9))


class Plain:
    pass


class Derived(Plain):
    def inherited(self):
        return getattr(super(), "scale", 2)


ATTRIBUTE_READS = [
    lambda owner: getattr(owner, "scale", 2),
    lambda owner: 1 + hasattr(owner, "scale"),
    lambda owner: vars(owner).get("scale", 2),
    lambda owner: owner.__dict__.get("sc" + "ale", 2),
    lambda owner: 1 + ("scale" in vars(owner)),
]


@pytest.mark.parametrize(
    "make",
    [
        types.SimpleNamespace,
        argparse.Namespace,
        threading.local,
        Plain,
        nn.Identity,
        lambda: types.ModuleType("settings"),
        lambda: type("Settings", (), {}),
        lambda: lambda: None,
        lambda: torch.ones(1),
        lambda: nn.Parameter(torch.ones(1)),
    ],
)
def test_absence_is_guarded(make):
    for read in ATTRIBUTE_READS:
        owner = make()
        follows(functools.partial(read, owner), functools.partial(setattr, owner, "scale", 5))
        follows(functools.partial(read, owner), functools.partial(delattr, owner, "scale"))


def test_a_class_gains_a_member(monkeypatch):
    gain = functools.partial(monkeypatch.setattr, raising=False)
    instance, slotted = Derived(), Slotted()
    follows(instance.inherited, lambda: gain(Plain, "scale", 3))
    follows(lambda: instance.scale, lambda: gain(Derived, "scale", 4))
    follows(lambda: 1 + bool(instance), lambda: gain(Plain, "__len__", lambda _: 0))
    follows(lambda: getattr(instance, "other", 1), lambda: gain(Plain, "__getattr__", lambda *_: 7))
    follows(lambda: getattr(slotted, "value", 3), lambda: delattr(slotted, "value"))


def test_an_abstract_class_gains_a_subclass():
    abstract = abc.ABCMeta("Abstract", (), {})
    follows(lambda: 1 + isinstance(Slotted(), abstract), lambda: abstract.register(Slotted))


def test_each_thread_has_its_own_local_state():
    local, x = threading.local(), torch.ones(1)
    fused, local.scale = fuse(lambda x: x * getattr(local, "scale", 2), strict=True), 5
    exactly(fused(x), [5])
    with ThreadPoolExecutor(1) as pool:
        exactly(pool.submit(fused, x).result(), [2])


def test_functions_change():
    def scale(base=2, *, offset=0):
        return base + offset

    def other(base=2, *, offset=0):
        return base * 10 + offset

    follows(scale, lambda: setattr(scale, "__defaults__", (3,)))
    follows(scale, lambda: scale.__kwdefaults__.update(offset=4))
    follows(scale, lambda: setattr(scale, "__code__", other.__code__))
    bound = functools.partial(scale, offset=1)
    follows(bound, lambda: bound.keywords.update(offset=2))


def test_a_graph_module_is_recompiled():
    module, x = torch.fx.symbolic_trace(lambda x: torch.relu(x)), torch.tensor([-1.0, 2.0])  # noqa: PLW0108
    fused = fuse(module, strict=True)
    exactly(fused(x), [0, 2])
    next(node for node in module.graph.nodes if node.op == "call_function").target = torch.neg
    module.recompile()
    exactly(fused(x), [1, -2])


@pytest.mark.parametrize(
    ("owner", "name", "patched"),
    [
        (F, "relu", lambda x, **_: x * 3),
        (torch, "relu", torch.neg),
        (nn.ReLU, "forward", lambda _, x: x + 5),
        (torch.Tensor, "__mul__", lambda x, _: x - 1),
        (torch.Tensor, "abs", lambda x: -x),
        (math, "sqrt", lambda _: 7.0),
        (builtins, "round", lambda _: 9),
    ],
)
def test_patches_of_libraries_hold_during_their_block(owner, name, patched):
    layer, x = nn.ReLU(), torch.tensor([-1.0, 2.0])

    def model(x):
        return layer(x).abs() * math.sqrt(4) + round(1.2)

    for first_call_is_patched in (False, True):
        fused = fuse(model, strict=True)
        if not first_call_is_patched:
            exactly(fused(x), [1, 5])
        with mock.patch.object(owner, name, patched):
            actual, expected = fused(x), model(x)
        exactly(actual, expected)
        assert not torch.equal(actual, model(x))
        exactly(fused(x), [1, 5])


def test_state_that_a_library_holds(monkeypatch):
    follows(
        lambda: float(os.environ.get("FW_GAIN", "2")), lambda: monkeypatch.setenv("FW_GAIN", "3")
    )
    follows(lambda: float(os.getenv("FW_GAIN")), lambda: monkeypatch.setenv("FW_GAIN", "4"))
    variable = contextvars.ContextVar("gain")
    follows(lambda: variable.get(2), lambda: variable.set(3))
    follows(variable.get, lambda: variable.set(4))
    optimizer = torch.optim.SGD([torch.ones(1)], 8.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    follows(lambda: scheduler.get_last_lr()[0], lambda: (optimizer.step(), scheduler.step()))
    log = logging.getLogger("gain")
    follows(lambda: 1 + log.isEnabledFor(5), lambda: log.setLevel(1))
    referent = Plain()
    referent.value = 1.0
    reference = weakref.ref(referent)
    follows(lambda: reference().value, lambda: setattr(referent, "value", 3.0))


def test_pytorchs_settings(monkeypatch):
    cudnn = torch.backends.cudnn
    follows(lambda: 1 + cudnn.benchmark, lambda: monkeypatch.setattr(cudnn, "benchmark", True))
    fused, x = fuse(F.scaled_dot_product_attention), [torch.randn(1, 2, 4, 8)] * 3
    fused(*x)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(fused(*x), F.scaled_dot_product_attention(*x))
    assert len(captures(fused)) == 2


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_function_is_fused(device):
    @torch.jit.script
    def scaled(x: torch.Tensor, factor: int):
        return x.tanh() * (x.size(-1) * factor)

    x = torch.randn(3, 4, device=device)
    torch.testing.assert_close(fuse(lambda x: scaled(x, 2) + 1, strict=True)(x), scaled(x, 2) + 1)


def test_a_model_may_change_settings_for_a_while():
    def model(x):
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.no_grad(),
            torch.device("cpu"),
            torch.inference_mode(),
            torch.autograd.profiler.record_function("attention"),
        ):
            return F.scaled_dot_product_attention(x, x, x) + torch.ones(8)

    x = torch.randn(1, 2, 4, 8)
    torch.testing.assert_close(fuse(model)(x), model(x))


def test_a_memo_is_state():
    gains = [2]
    gain = functools.lru_cache(lambda: gains[0])
    fused, x = fuse(lambda x: x * gain(), strict=True), torch.ones(1)
    exactly(fused(x), [2])
    gains[0] = 3
    exactly(fused(x), [2])
    gain.cache_clear()
    exactly(fused(x), [3])


def test_a_users_module_may_have_a_librarys_name(tmp_path):
    for name in ("wave", "queue", "random"):
        path = tmp_path / f"{name}.py"
        path.write_text("GAIN = 2\ndef gain():\n    return GAIN\n")
        spec = importlib.util.spec_from_file_location(name, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        follows(module.gain, functools.partial(setattr, module, "GAIN", 3))


def test_tensors_keep_their_python_side():
    weight = nn.Parameter(torch.ones(2))
    weight.mask = torch.tensor([1.0, 0.0])

    def model(x):
        kinds = isinstance(x, nn.Parameter), type(x) is torch.Tensor, type(x + 1) is torch.Tensor
        flags = (
            x.requires_grad,
            x[0].requires_grad,
            x.is_leaf,
            x.contiguous() is x,
            weight.grad is None,
        )
        return x * weight.mask * getattr(x, "scale", 1), kinds, flags, (x + 1).__class__

    fused, scaled = fuse(model, strict=True), torch.ones(2)
    scaled.scale = 3
    for x in (torch.ones(2), scaled, weight, torch.ones(2, requires_grad=True), torch.ones(2)):
        actual, expected = fused(x), model(x)
        exactly(actual[0], expected[0])
        assert actual[1:] == expected[1:]
        weight.mask, weight.grad = weight.mask + 1, torch.ones(2)


def test_objects_that_become_the_same_or_apart():
    first, second = [1], [1]
    box = types.SimpleNamespace(a=first, b=second)
    follows(lambda: 1 + (box.a is box.b), lambda: setattr(box, "b", first))
    follows(lambda: 1 + (box.a is box.b), lambda: setattr(box, "b", second))
    table = {id(first): 2, id(second): 3}
    follows(lambda: table[id(box.a)], lambda: setattr(box, "a", second))
    layers = nn.ModuleList([nn.Identity(), nn.Identity()])
    gains = {layers[0]: 2, layers[1]: 3}
    follows(lambda: gains[layers[0]], lambda: layers.__setitem__(0, layers[1]))


def test_pattern_matching_and_long_functions():
    box = Slotted()

    def matched():
        match box:
            case Slotted(value=1.0):
                return 2
        return 3

    follows(matched, lambda: setattr(box, "value", 4.0))
    # So many names that an instruction's argument takes two bytes.
    space = {"box": types.SimpleNamespace(**{f"a{n}": 0 for n in range(300)})}
    exec(f"def total(): return 1 + {'+'.join(f'box.a{n}' for n in range(300))}", space)
    follows(space["total"], lambda: setattr(space["box"], "a299", 1))


def test_what_never_runs_refuses_nothing():
    class Careful(nn.Module):
        def __init__(self):
            super().__init__()
            self.ticks, self.random, self.huge = (
                itertools.count(),
                np.random.default_rng(),
                [0] * 10**5,
            )

        @contextlib.contextmanager
        def quiet(self):
            yield

        def forward(self, x, unused=None):
            if self.training and self.huge[5]:
                print(next(self.ticks), self.random.random(), time.time(), x.item())
            with self.quiet():
                return x + 1

    exactly(fuse(Careful(), strict=True)(torch.ones(1), torch.ones(2).to_sparse()), [2])


def test_a_nested_fused_module_is_guarded():
    inner = fuse(nn.LeakyReLU(0.5))
    inner.gain = 2
    fused, x = fuse(lambda x: inner(x) * inner.gain, strict=True), -torch.ones(1)
    exactly(fused(x), [-1])
    inner.negative_slope = 2.0
    exactly(fused(x), [-4])
    inner.gain = 3
    exactly(fused(x), [-6])


def test_modes_count_after_a_plain_call(device):
    fused, x = fuse(F.dropout), torch.ones(64, device=device)
    fused(x)
    with pytest.warns(FallbackWarning, match="torch.func"):
        samples = torch.vmap(lambda _: fused(x), randomness="different")(torch.ones(16))
    assert len(samples.unique(dim=0)) == 16


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
def test_pytorchs_fast_paths_are_taken_as_in_eager(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = (
        nn.TransformerEncoder(layer, 2).to(device).eval(),
        torch.randn(3, 5, 16, device=device),
    )
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [2], [3]], device=device)
    actual = fuse(model)(x, src_key_padding_mask=padding)
    torch.testing.assert_close(actual, model(x, src_key_padding_mask=padding))
    assert not actual[padding].any()


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_a_layer_is_fused(norm_first, device):
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, 0, "gelu", batch_first=True, norm_first=norm_first
    )
    layer, x = layer.to(device).eval(), torch.randn(3, 5, 16, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [2], [3]], device=device)
    causal = nn.Transformer.generate_square_subsequent_mask(5, device)
    for model, arguments in (
        (layer, (x,)),
        (layer, (x, causal)),
        (layer, (x, None, padding)),
        (layer, (x, causal < 0, padding)),
        (layer.self_attn, (x, x, x)),
        (layer.self_attn, (x, x, x, padding, False)),
    ):
        fused = fuse(model)
        torch.testing.assert_close(fused(*arguments), model(*arguments))
        assert stats(fused).compiled
