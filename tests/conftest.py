from functools import partial

import pytest
import torch

from amnn.hardware.search import rivals
from amnn.kernels import reference
from amnn.kernels.backends import backend_for, cpu_backends, forced_backend

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = pytest.param("cuda", marks=needs_gpu)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=["cpu", CUDA])
def device(request, full_precision):
    return request.param


@pytest.fixture
def gpu(full_precision):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(params=[*cpu_backends(), CUDA])
def backend_device(request, full_precision):
    """Runs a test on every backend of this machine, with several threads, and gives it the device to use."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    device = "cuda" if request.param == "cuda" else "cpu"
    with forced_backend("auto" if device == "cuda" else request.param):
        assert (backend_for(torch.device(device)) is reference) == (request.param == "reference")
        yield device


def pytest_collection_modifyitems(items):
    """`-m gpu` selects the tests that need one."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "gpu" in item.fixturenames or "cuda" in (parameters.get("device"), parameters.get("backend_device")):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture
def few_rivals(monkeypatch):
    """Leaves three hand-made multipliers, since each takes a second to cost."""
    ladders = [[rivals.named("exact_2x2")], [rivals.named("shifter_3x3"), rivals.named("shifter_4x4")]]
    monkeypatch.setattr(rivals, "_ladders", lambda: ladders)
