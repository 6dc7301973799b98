"""Machines other than this one, played by stand-ins."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import amnn
from amnn.cli import doctor
from amnn.deploy import description
from amnn.kernels import backends, native_backend, reference
from amnn.kernels.choice import Machine, Work, choose_kernel
from amnn.kernels.settings import NO_FACTORS
from amnn.native import build
from amnn.training import setup
from tests.training.runs import configure

GPU = torch.device("cuda", 0)


def nvcc(folder):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/nvcc").touch(0o755)
    return folder / "bin/nvcc"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An A100 without a toolkit. A library probes as `machine.results` says for its compiler."""
    card = SimpleNamespace(major=8, minor=0, multi_processor_count=108, shared_memory_per_block_optin=166912)
    results = {}

    def load(recipe):
        if isinstance(result := results[recipe.compiler[0]], Exception):
            raise result
        return mock.Mock(probe=lambda _: result, error_text=mock.Mock(return_value=b"driver version is insufficient"))

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(native_backend, "load", load)
    monkeypatch.setattr(native_backend, "current_gpu", lambda: 0)
    monkeypatch.setattr(native_backend, "current_stream", lambda _: 0)
    monkeypatch.setattr(build, "_USUAL_NVCC", str(tmp_path / "usual/bin/nvcc"))
    monkeypatch.setattr(build, "find_spec", lambda _: SimpleNamespace(submodule_search_locations=[tmp_path / "nvidia"]))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    return SimpleNamespace(results=results, backend=lambda: backends._load.__wrapped__(GPU, "auto", False))


def test_each_nvcc_is_tried_until_one_suits_the_card_and_the_driver(machine, tmp_path):
    old, new, wheel = (nvcc(tmp_path / name) for name in ("home", "path", "nvidia/cu13"))
    machine.results.update({str(old): build.BuildError("Unsupported gpu architecture"), str(new): 35, str(wheel): 0})
    assert machine.backend().compiler == wheel
    machine.results[str(wheel)] = 35
    with pytest.warns(RuntimeWarning, match="(?s)plain reference.*Unsupported gpu.*driver version.*CUDA_HOME"):
        assert machine.backend() is reference


def test_the_wheels_compiler_links_against_their_own_folder(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libcudart_static.a").touch()
    assert f"-L{tmp_path / 'lib'}" in build.cuda_recipe(nvcc(tmp_path), 7, 5).flags


def test_without_nvcc_the_advice_names_the_extra(machine):
    with pytest.warns(RuntimeWarning, match=r"(?s)found no nvcc.*\[cuda]"):
        assert machine.backend() is reference


def test_rocm_runs_the_reference(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9, minor=4))
    with pytest.warns(RuntimeWarning, match="ROCm"):
        assert machine.backend() is reference


class WithoutFloat64(torch.Tensor):
    """As on MPS. What is computed from it stays there, until `cpu` is called."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cpu:
            return args[0].as_subclass(torch.Tensor)
        out = super().__torch_function__(function, types, args, kwargs)
        if isinstance(out, cls) and out.as_subclass(torch.Tensor).dtype == torch.float64:
            raise TypeError("this device has no float64")
        return out


def test_report_and_export_need_no_float64_on_the_device(tmp_path, monkeypatch):
    layer, x = torch.nn.Conv2d(2, 3, 3), torch.rand(2, 2, 5, 5)
    amnn.convert(layer, amnn.multipliers.exact(4), quant=amnn.QuantConfig(scheme=("affine", "table")))
    amnn.calibrate(layer, x)
    pairs, quantized, arrays = amnn.report(layer, x, pairs=True).layers[""].pairs, layer.quantized, []

    def moved(record):
        return type(record)(*[v.as_subclass(WithoutFloat64) if torch.is_tensor(v) else v for v in record])

    layer.register_product_hook(lambda _, call, __: arrays.append((quantized(call), call.settings)))
    monkeypatch.setattr(layer, "quantized", lambda call: [r and moved(r) for r in quantized(call)])
    assert torch.equal(amnn.report(layer, x, pairs=True).layers[""].pairs, pairs)
    operands, settings = arrays[0]
    biases = [description._column_arrays(o, settings, 0)["bias"] for o in (operands, [*map(moved, operands)])]
    assert (biases[0] == biases[1]).all()


def test_bf16_on_a_t4_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.warns(UserWarning, match="bf16=false"):
        setup.check_bf16(configure("bf16=true"), GPU)


def test_the_doctor_says_what_ran_and_why(capsys, monkeypatch):
    doctor.main([])
    assert f"backend {backends.cpu_backends()[-1]}; a trial layer ran" in capsys.readouterr().out
    monkeypatch.setenv("CXX", "/missing/g++")
    monkeypatch.setattr(backends, "_load", backends._load.__wrapped__)
    doctor.main([])
    printed = capsys.readouterr().out
    assert "backend reference" in printed and "far more slowly: found no compiler" in printed


@pytest.mark.parametrize(
    ("shared_bytes", "per_kernel", "kernel"),
    [(49152, False, "direct"), (65536, False, "slab"), (65536, True, "direct"), (101376, True, "slab")],
)
def test_a_kernel_is_chosen_only_if_the_card_has_its_shared_memory(shared_bytes, per_kernel, kernel):
    work = Work(in_pixels=4096, pixels=4096, groups=1, channels=64, outputs=64, taps=9)
    card = Machine("cuda", False, 40, shared_bytes)
    assert choose_kernel(work, per_kernel, NO_FACTORS, card, "auto") == kernel
    if kernel == "direct":
        with pytest.raises(ValueError, match=f"shared memory, and the card has {shared_bytes}"):
            choose_kernel(work, per_kernel, NO_FACTORS, card, "slab")
