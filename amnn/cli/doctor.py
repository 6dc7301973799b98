"""This module is `amnn-doctor`, which says what amnn finds and builds, and why anything falls back."""

import argparse
import platform
import shutil
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version

import torch

from amnn.kernels.backends import backend_for, forced
from amnn.kernels.native_backend import CudaBackend
from amnn.methods.report import report
from amnn.multipliers.families import truncated
from amnn.native import build
from amnn.nn.layers import AMConv2d

_PACKAGES = {
    "torch": "",
    "pyosys": "netlists and costs need the extra `hardware`",
    "onnx": "the export of an integer model needs the extra `onnx`",
}


def _findings() -> Iterator[tuple[str, object]]:
    yield "system", f"{platform.platform()}, Python {platform.python_version()}"
    for package, consequence in _PACKAGES.items():
        try:
            yield package, version(package)
        except PackageNotFoundError:
            yield package, f"not installed; {consequence}"
    yield "iverilog", shutil.which("iverilog") or "not found; an exported test bench needs a Verilog simulator"
    try:
        yield "C++ compiler", " ".join(build.host_compiler())
    except build.BuildError as error:
        yield "C++ compiler", error
    yield "nvcc", ", ".join(map(str, build.cuda_compilers())) or "not found; a GPU needs it, or the extra `cuda`"
    yield "build folder", build.cache_folder()
    yield "AMNN_BACKEND", forced()


def _trial(device: torch.device) -> str:
    """Builds the kernels and runs a layer that suits the fastest of them."""
    layer = AMConv2d(64, 128, 3, multiplier=truncated(8, 2)).to(device)
    x = torch.rand(8, 64, 16, 16, device=device)
    layer(x)
    backend = backend_for(device)
    kernel = report(layer, x).layers[""].kernel
    compiler = f", built by {backend.compiler}" if isinstance(backend, CudaBackend) else ""
    return f"backend {backend.name}{compiler}; a trial layer ran the {kernel} kernel"


def main(arguments: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(prog="amnn-doctor", description=__doc__).parse_args(arguments)
    for name, finding in _findings():
        print(f"{name:<14}{finding}")
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    for device in map(torch.device, devices + ["mps"] * torch.backends.mps.is_available()):
        card = f"{torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
        print(f"{device!s:<14}{card}", end="", flush=True)
        with warnings.catch_warnings(record=True) as fallbacks:
            warnings.simplefilter("always")
            try:
                print(_trial(device))
            except (RuntimeError, ValueError, TypeError) as error:
                print(f"a trial layer failed: {error}")
        for fallback in fallbacks:
            print(f"{'':<14}{fallback.message}")
    if not torch.cuda.is_available():
        cause = "torch finds no card with a working driver" if torch.version.cuda else "this torch is built without it"
        print(f"{'cuda':<14}not available: {cause}")


if __name__ == "__main__":
    main()
