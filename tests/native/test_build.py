import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from amnn import adders
from amnn.adders.taps import chained_tap
from amnn.kernels import backends, native_backend, reference
from amnn.kernels.sliced.source import circuit_source
from amnn.multipliers import exact, l_mul
from amnn.native import build
from amnn.native import structs as records

ROOT = Path(__file__).parents[2]
PRODUCT = """
import torch, amnn
from amnn.kernels.backends import backend_for
x = torch.full((1, 2, 1, 1), 3, dtype=torch.uint8)
for _ in range(2):
    out = amnn.functional.lut_conv2d(x, x, amnn.multipliers.exact())
print(backend_for(x.device).name, out.item())
"""


def start(cache, **variables):
    env = {**os.environ, "AMNN_CACHE_DIR": str(cache), "AMNN_BACKEND": "portable", **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", PRODUCT], cwd=ROOT, env=env, start_new_session=True, **pipes)


def test_processes_that_start_together_after_a_killed_build(tmp_path):
    cache = tmp_path / "a $folder: with spaces"
    victim = start(cache)
    while not list(cache.glob("*/build.ninja")):
        assert victim.poll() is None, victim.communicate()
        time.sleep(0.01)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    assert not list(cache.glob("*.so"))
    processes = [start(cache) for _ in range(3)]
    assert [process.communicate(timeout=600)[0] for process in processes] == ["portable 18\n"] * 3
    assert len(list(cache.glob("*.so"))) == 1 and not list(cache.glob("*.build-*"))


@pytest.mark.parametrize(("compiler", "cause"), [("/missing/g++", "found no compiler"), ("false", "failed")])
def test_without_a_compiler_the_reference_runs_after_one_warning(tmp_path, compiler, cause):
    out, errors = start(tmp_path, CXX=compiler).communicate(timeout=600)
    assert out == "reference 18\n"
    assert errors.count("plain reference") == 1 and cause in errors


def test_unknown_backend():
    with backends.forced_backend("fast"), pytest.raises(ValueError, match="AMNN_BACKEND is 'fast'"):
        backends.backend_for(torch.device("cpu"))
    assert backends.backend_for(torch.device("meta")) is reference


@pytest.mark.skipif(not build.cuda_compilers() or torch.cuda.is_available(), reason="for nvcc without a GPU")
def test_cuda_sources_compile_and_their_structs_match():
    for norms in (False, True):
        library = native_backend.load(build.cuda_recipe(build.cuda_compilers()[0], 9, 0, norms))
        assert library.probe(records.Device()) != 0  # there is no driver


@pytest.mark.skipif(not build.cuda_compilers(), reason="needs nvcc")
@pytest.mark.parametrize("has_floats", [False, True])
def test_a_generated_kernel_compiles_for_a_gpu(has_floats):
    parts = (l_mul("bfloat16"), None) if has_floats else (exact(4), adders.saturating(12))
    source = circuit_source(chained_tap(*parts), is_masked=not has_floats)
    library = native_backend.load(build.sliced_recipe(build.cuda_recipe(build.cuda_compilers()[0], 9, 0), source))
    assert library.tile_pixels(records.Device()) == 32 * 32


def test_a_record_that_differs_from_its_struct_is_refused():
    recipe = build.cpu_recipe("portable")
    wrong = records._struct("Padding", ("left right top bottom", ctypes.c_int), ("mode", ctypes.c_float))
    structs = [wrong if struct is records.Padding else struct for struct in recipe.interface.structs]
    with pytest.raises(build.BuildError, match="Padding.mode has the offset, size and kind"):
        native_backend.load(recipe._replace(interface=recipe.interface._replace(structs=structs)))
