"""What a model does to Python's objects happens once a call, and a capture leaves no trace."""

import bisect
import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import logging
import queue
import random
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import einops
import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.utils import prune

from fusewright import FallbackWarning, FusionError, explain, fuse, stats
from fusewright.checking.promise import check
from support import captures, exactly

close = torch.testing.assert_close
CALLS = 0
VARIABLE = contextvars.ContextVar("variable", default=0)


class Effects(nn.Module):
    __slots__ = ("slot",)
    shared = 0

    def __init__(self, effect):
        super().__init__()
        self.effect = effect
        self.count, self.log, self.recent, self.seen = 0, [], collections.deque(maxlen=2), set()
        self.table, self.lists = {"a": 1, "b": 2}, collections.defaultdict(list)
        self.ticks, self.array, self.local = itertools.count(), np.zeros(2), threading.local()
        self.weight = nn.Parameter(torch.ones(2))
        self.register_buffer("total", torch.zeros(2))
        self.lock, self.queue = threading.Lock(), queue.Queue()

    def forward(self, x):
        return x + self.effect(self, x)

    def state(self):
        named = {name: value for name, value in vars(self).items() if name[0] != "_"}
        hidden = ("effect", "ticks", "local", "lock", "queue", "seen", "table")
        plain = {name: value for name, value in named.items() if name not in hidden}
        tensors = [plain, self.state_dict(), vars(self.local), getattr(self, "slot", 0)]
        others = sorted(self.seen), repr(self.table), self.queue.qsize(), self.lock.locked()
        return tensors, (*others, CALLS, type(self).shared, VARIABLE.get())


def counts(self, _):
    self.count += 1
    return self.count


def counts_globally(*_):
    global CALLS  # noqa: PLW0603
    CALLS += 1
    return CALLS


def counts_in_its_class(self, _):
    type(self).shared += 1
    return self.shared


def rebinds_a_buffer(self, x):
    self.total = self.total + x
    return self.total


def keeps_state(self, x):
    hidden, cell = getattr(self, "hidden", (x, x))
    self.hidden = self.slot = self.local.hidden = (hidden + x, cell * 2)
    return hidden + cell


def grows_a_cache(self, x):
    self.cache = torch.cat([self.cache, x]) if hasattr(self, "cache") else x * 2
    return self.cache.sum()


def caches_lazily(self, _):
    if not hasattr(self, "cached"):
        self.cached = torch.arange(2) * 2.0
    return self.cached


def reorders_a_table(self, _):
    first = next(iter(self.table))
    self.table[first] = self.table.pop(first)
    return self.table[first]


def sets_a_flag_for_a_while(self, _):
    before, self.count = self.count, 5
    token = VARIABLE.set(3)
    try:
        return self.count + VARIABLE.get()
    finally:
        self.count = before
        VARIABLE.reset(token)


def edits_a_list(self, x):
    self.log += [x * 2, x * 3]
    self.log[0] = self.log.pop() + 1
    del self.log[2:]
    return sum(self.log)


def refills(self, x):
    self.log.clear(), self.table.clear()
    self.log.extend(x * n for n in range(2))
    self.table.update(c=3), self.table.setdefault("d", 4)
    return self.log[1] + sum(self.table.values())


@functools.cache
def ramp(length):
    return torch.arange(length) * 2.0


REPEATABLE = [
    counts,
    counts_globally,
    counts_in_its_class,
    rebinds_a_buffer,
    keeps_state,
    grows_a_cache,
    caches_lazily,
    reorders_a_table,
    sets_a_flag_for_a_while,
    edits_a_list,
    refills,
    lambda self, x: self.log.append(x) or sum(self.log),
    lambda self, x: self.recent.append(x * 2) or sum(self.recent),
    lambda self, x: self.lists["a"].append({"x": x.exp()}) or 0,
    lambda self, _: self.seen.add(len(self.seen)) or 0,
    lambda self, x: self.register_buffer("total", x * 3) or self.total,
    lambda *_: VARIABLE.set(VARIABLE.get() + 1) and VARIABLE.get(),
    lambda *_: ramp(2),
]


def three_calls(effect, wrap):
    global CALLS  # noqa: PLW0603
    CALLS = Effects.shared = 0
    random.seed(0), np.random.seed(0), ramp.cache_clear(), VARIABLE.set(0)
    model = Effects(effect)
    call = wrap(model)
    results = [call(torch.full((2,), float(n))) for n in (1, 2, 3)]
    tensors, others = model.state()
    return [results, tensors], others


def agrees_with_eager(effect, wrap):
    actual, expected = three_calls(effect, wrap), three_calls(effect, lambda model: model)
    close(actual[0], expected[0])
    assert actual[1] == expected[1]


@pytest.mark.parametrize("effect", REPEATABLE)
def test_effects_are_repeated(effect):
    agrees_with_eager(effect, functools.partial(fuse, strict=True))


def swaps_data(self, _):
    self.weight.data = self.weight.data * 2
    return self.weight


def fills_an_array(self, _):
    self.array[:1] += 1
    return float(self.array[0])


def hides_the_failure(self, x):
    try:
        return x.sum().item()
    except BaseException:
        self.log.append(x)
        return 0


def writes_in_another_thread(self, x):
    worker = threading.Thread(target=self.log.append, args=(x,))
    worker.start(), worker.join()
    return len(self.log)


def holds_a_lock(self, x):
    with self.lock:
        return x * self.weight


def leaves_a_mode_on(*_):
    torch.set_autocast_cache_enabled(not torch.is_autocast_cache_enabled())
    return 0


UNREPEATABLE = [
    swaps_data,
    fills_an_array,
    hides_the_failure,
    writes_in_another_thread,
    holds_a_lock,
    lambda self, _: torch.from_numpy(self.array).add_(1).float(),
    lambda self, _: float(np.add(self.array, 1, out=self.array)[0]),
    lambda self, _: next(self.ticks),
    lambda self, _: sum(itertools.islice(self.ticks, 2)),
    lambda self, x: self.queue.put(x) or 0,
    lambda self, _: self.table.popitem()[1] if self.table else 0,
    lambda *_: random.random(),
    lambda *_: random.randint(0, 1000),
    lambda *_: functools.partial(random.random)(),
    lambda *_: sum(map(random.gauss, [0], [1])),
    lambda *_: np.random.rand(),
    lambda _, x: torch.manual_seed(1) and torch.rand_like(x),
]


@pytest.mark.parametrize("effect", UNREPEATABLE)
def test_other_effects_happen_once_a_call_in_pytorch(effect):
    with pytest.warns(FallbackWarning) as caught:
        agrees_with_eager(effect, fuse)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1


@pytest.mark.parametrize("effect", [*REPEATABLE, *UNREPEATABLE, leaves_a_mode_on])
def test_a_capture_leaves_no_trace(effect):
    def model(x):
        return layer(x).sum().item()

    layer = Effects(effect)
    before, attributes = Effects(effect).state(), list(vars(layer))
    with pytest.raises(FusionError):
        fuse(model, strict=True)(torch.ones(2))
    close(layer.state()[0], before[0])
    assert (layer.state()[1], list(vars(layer))) == (before[1], attributes)
    assert torch.is_autocast_cache_enabled()


def test_printing_logging_files_and_the_clock(capsys, caplog, tmp_path):
    log, x, path = logging.getLogger("model"), torch.ones(2), tmp_path / "gain.npy"
    for model in (
        lambda x: print("hello") or x,
        lambda x: log.warning("hello") or x,
        lambda x: x * 0 * time.time() + 1,
    ):
        fused = fuse(model)
        with pytest.warns(FallbackWarning):
            exactly(fused(x) + fused(x), [2, 2])
    assert capsys.readouterr().out == "hello\nhello\n"
    assert [name for name, _, _ in caplog.record_tuples].count("model") == 2
    exactly(fuse(lambda x: log.debug("quiet") or x + 1, strict=True)(x), [2, 2])
    fused = fuse(lambda x: x * float(np.load(path)))
    with pytest.warns(FallbackWarning):  # noqa: PT031
        for gain in (2, 3):
            np.save(path, gain)
            exactly(fused(x), [gain, gain])


def test_a_warning_is_given_at_each_call():
    fused = fuse(lambda x: warnings.warn("careful", stacklevel=1) or x + 1, strict=True)
    with pytest.warns(UserWarning, match="careful") as caught:
        fused(torch.ones(1)), fused(torch.ones(1))
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_hook_keeps_real_activations(needs_gradients, device):
    model, seen = nn.Sequential(nn.ReLU(), nn.Tanh()), []
    fused = fuse(model, strict=True)
    model[0].register_forward_hook(lambda _m, _x, y: seen.append(y))
    with torch.enable_grad():
        for value in (1.0, 2.0, 3.0):
            y = fused(torch.full((2,), value, device=device, requires_grad=needs_gradients))
        if needs_gradients:
            close(torch.autograd.grad(y.sum(), seen[-1])[0], 1 - y * y)
    exactly(torch.cat(seen), [1, 1, 2, 2, 3, 3])
    assert stats(fused).captures == 1


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "prepare",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.spectral_norm,
    ],
)
def test_weights_that_a_hook_computes(prepare, device):
    def train(wrap):
        torch.manual_seed(0)
        layer, x = prepare(nn.Linear(4, 4).to(device)), torch.randn(3, 4, device=device)
        model, optimizer = (
            wrap(nn.Sequential(layer, nn.Tanh())),
            torch.optim.SGD(layer.parameters(), 0.1),
        )
        for _ in range(3):
            with torch.enable_grad():
                model(x).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        assert not isinstance(layer.weight, FakeTensor)
        return layer.state_dict(), layer.weight

    close(train(fuse), train(lambda model: model))


def test_einops_keeps_its_memos():
    def model(x):
        heads = einops.rearrange(x, "b n (h d) -> b h n d", h=2)
        return einops.reduce(heads.exp(), "b h n d -> b (h d)", "mean")

    fused = fuse(model, strict=True)
    counts = []
    for batch in (3, 3, 1, 5, 7, 3):
        x = torch.randn(batch, 4, 6)
        close(fused(x), model(x))
        counts.append(stats(fused).captures)
    assert counts[2] == counts[-1] <= 3


def test_an_einsum_whose_order_is_planned_serves_other_batch_sizes(device):
    pytest.importorskip("opt_einsum")

    def model(x, a, b):
        return torch.einsum("bi,ij,jk->bk", x, a, b)

    fused = fuse(model, strict=True)
    factors = torch.randn(24, 40, device=device), torch.randn(40, 7, device=device)
    for batch in (50, 51, 52, 53):
        assert (
            check(model, fused, [torch.randn(batch, 24, device=device), *factors]).problem is None
        )
    assert len(captures(fused)) <= 2


def test_a_search_of_a_list_that_changes():
    edges = [1, 5, 9]
    fused = fuse(lambda x: x * bisect.bisect(edges, 6), strict=True)
    assert fused(torch.ones(1)) == 2
    edges[2] = 6
    assert fused(torch.ones(1)) == 3


def test_an_error_that_the_model_catches(device):
    def model(x):
        try:
            return torch.linalg.cholesky(x * 2)
        except torch.linalg.LinAlgError:
            return x - 1

    fused, good = fuse(model), torch.eye(2, device=device)
    for x in (good, -good, good):
        close(fused(x), model(x))


def test_an_error_that_a_model_with_writes_catches():
    def model(x, index):
        x += 1
        try:
            return x.gather(0, index)
        except KeyError:
            return x
        except (IndexError, RuntimeError):
            return -x

    with pytest.warns(FallbackWarning, match="catch"):
        exactly(fuse(model)(torch.ones(1), torch.tensor([7])), [-2])


def test_a_clause_for_another_error_is_no_obstacle():
    def model(x, index):
        try:
            x.index_copy_(0, index, x[:1] * 2)
        except (NotImplementedError, KeyError):
            x[index] = x[:1] * 2
        except AttributeError:
            pass
        return x + 1

    fused, x = fuse(model), torch.ones(2)
    exactly(fused(x, torch.tensor([1])), [2, 3])
    with pytest.raises(IndexError):
        fused(x, torch.tensor([2]))


@pytest.mark.gpu
def test_code_that_goes_round_the_dispatcher():
    code = "template <typename T> T twice(T x) { return x + x; }"
    twice, x = torch.cuda.jiterator._create_jit_fn(code), torch.ones(3, device="cuda")
    with pytest.warns(FallbackWarning):
        exactly(fuse(lambda x: twice(x + 1))(x), [4, 4, 4])


def test_other_threads_are_left_alone():
    shared, stop = types.SimpleNamespace(count=0, gain=2, log=[]), threading.Event()

    def count():
        draws = []
        while not stop.is_set():
            shared.count += 1
            shared.log.append(1), draws.append(np.random.rand()), time.sleep(1e-4)
        return draws

    def model(x):
        for _ in range(100):
            x = x.cos() * shared.gain
        shared.log.append(0)
        return x

    np.random.seed(0)
    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(count)
        try:
            fuse(model, strict=True)(torch.ones(2))
        finally:
            stop.set()
    draws = counting.result()
    assert shared.count == sum(shared.log) == len(shared.log) - 1 == len(draws) > 1
    assert draws == np.random.RandomState(0).rand(len(draws)).tolist()


@dataclasses.dataclass(slots=True)
class Layer:
    keys: torch.Tensor


class Cache:
    def __init__(self, batch):
        self.layers, self.owner = [Layer(torch.zeros(batch, 1))], self

    def update(self, x):
        self.layers[0].keys = torch.cat([self.layers[0].keys, x], 1)
        return self.layers[0].keys


class Batch(collections.UserDict):
    def __getattr__(self, name):
        return self.data[name] if name in self.data else object.__getattribute__(self, name)


def test_objects_go_in_by_structure_and_are_not_kept():
    def model(batch, cache, activation):
        return Batch(y=activation(cache.update(batch.x).sum(1)), cache=cache)

    fused, references = fuse(model, strict=True), []
    gc.disable()
    try:
        for size in (2, 3, 5, 7):
            batch, cache = Batch(x=torch.ones(size, 2), text=str(size), file=iter([])), Cache(size)
            result = fused(batch, cache, lambda y: y * 2)
            assert (type(result), result.cache) == (Batch, cache)
            exactly(result.y, [4] * size)
            exactly(cache.layers[0].keys, [[0, 1, 1]] * size)
            cache.owner = None
            references += map(weakref.ref, (batch, batch.x, cache, cache.layers[0].keys, result))
        del batch, cache, result
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()
    assert stats(fused).captures == 1


def test_objects_come_out_new_at_each_call():
    def model(x):
        cache, y = Cache(2), x + 1
        cache.update(y)
        y.note = "kept"
        parts = collections.deque([y], 3), {1, 2}, collections.defaultdict(list, a=[y]), np.ones(2)
        return (
            cache,
            cache.layers,
            types.SimpleNamespace(y=y),
            parts,
            y.max(1),
            y.shape,
            lambda: y * 2,
        )

    fused = fuse(model, strict=True)
    first, second = fused(torch.zeros(2, 1)), fused(torch.ones(2, 1))
    cache, layers, box, (recent, members, lists, array), largest, shape, twice = second
    assert (cache.owner, cache.layers is layers, cache is first[0]) == (cache, True, False)
    assert recent[0] is box.y is lists["a"][0]
    assert (recent.maxlen, members, lists["b"], box.y.note) == (3, {1, 2}, [], "kept")
    assert (type(shape), shape, array is first[3][3]) == (torch.Size, (2, 1), False)
    exactly(layers[0].keys, [[0, 2]] * 2)
    exactly(first[0].layers[0].keys, [[0, 1]] * 2)
    exactly(largest.values + twice()[:, 0], [6, 6])


def test_a_changed_argument_container():
    def model(x, out, other):
        out.append(x + 1)
        return x * len(other)

    fused, out = fuse(model, strict=True), []
    exactly(fused(torch.ones(1), out, []), [0])
    exactly(torch.cat(out), [2])
    same = []
    exactly(fused(torch.ones(1), same, same), [1])


def test_explain_has_no_effects():
    model = Effects(keeps_state)
    assert explain(model, torch.ones(2)).kernels
    assert not hasattr(model, "hidden")
