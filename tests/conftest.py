import os
import tempfile

import pytest
import torch

pytest.register_assert_rewrite("support", "products")

# A cold cache, so that every kernel is compiled. Workers of one run inherit it.
if "FUSEWRIGHT_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="fusewright-tests-")
    os.environ["FUSEWRIGHT_TEST_CACHE"] = _cache.name
os.environ["FUSEWRIGHT_CACHE"] = os.environ["FUSEWRIGHT_TEST_CACHE"]
# Idle threads would spin on other workers' cores. OpenMP reads this as PyTorch loads it, so a
# worker must inherit it.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("slow") and "FUSEWRIGHT_TEST_FULL" not in os.environ:
            item.add_marker(pytest.mark.skip(reason="is slow: `make test FULL=1` runs it"))
        if item.get_closest_marker("large"):
            item.add_marker(pytest.mark.xdist_group("large"))


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    from support import COMPILED_OR_ON_HOPPER

    if "device" in metafunc.fixturenames and metafunc.definition.get_closest_marker("for_hopper"):
        devices = pytest.mark.parametrize("device", COMPILED_OR_ON_HOPPER, indirect=True)
        metafunc.definition.add_marker(devices)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def _channels_last(monkeypatch):
    from fusewright.runtime.plans import Plan, Preference

    monkeypatch.setattr(Plan, "preference", Preference.CHANNELS_LAST)


@pytest.fixture
def plan(tmp_path):
    """Where a test saves a plan."""
    return tmp_path / "model.fw"


@pytest.fixture(autouse=True)
def _one_thread_beside_other_processes(request, monkeypatch):
    """Two processes whose threads spin for each other on few cores are many times slower."""
    threads = torch.get_num_threads()
    if request.path.stem.startswith(("test_judge", "test_server", "test_search", "test_examples")):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def _with_gradients(_seeded_without_gradients):
    with torch.enable_grad():
        yield
