"""This module builds the kernels in csrc/ into a shared library, on first use.

The kernels include no torch header, so one build serves every torch version. Only the autograd node is built for each.
A library's name holds a hash of its sources, compiler and flags. It is built in a folder of its own and then renamed,
so a killed build leaves nothing that could be mistaken for a result, and the lock is the operating system's, so it dies
with its holder.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, cast

import ninja
import torch
from filelock import FileLock

from amnn.native import structs
from amnn.native.resources import shipped_folder

_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fwrapv"]
_CPU_FLAGS = ["-O3", "-std=c++17", "-fno-math-errno", "-fno-trapping-math", *_HOST_FLAGS]
_ISA_FLAGS = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512"],
    "avx2": ["-mavx2"],
    "portable": [],
}
_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"


class BuildError(RuntimeError):
    """The kernels could not be built."""


class Recipe(NamedTuple):
    name: str
    compiler: list[str]
    flags: list[str]
    sources: list[Path]
    interface: structs.Interface
    circuit: str = ""  # the text of circuit.h, for a kernel that is generated from a netlist
    libraries: tuple[str, ...] = ()  # the flags that link it with others

    @property
    def fields(self) -> str:
        """The text of fields.h, which csrc/binding.h includes."""
        return "".join(f"{line}\n" for _, line, _ in self.interface.layouts())


def host_compiler() -> list[str]:
    candidates = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++", "clang++"]
    for candidate in candidates:
        program = shutil.which(candidate)
        if program:
            return [program]
        words = shlex.split(candidate)  # such as "ccache g++"
        if words and (program := shutil.which(words[0])):
            return [program, *words[1:]]
    raise BuildError(f"found no compiler (tried {', '.join(candidates)}); install g++, or point CXX at a C++17 one")


def cpu_recipe(isa: str) -> Recipe:
    threads = [] if sys.platform == "darwin" else ["-fopenmp"]  # Apple's clang comes without OpenMP
    flags = [*_CPU_FLAGS, *threads, *_ISA_FLAGS[isa]]
    return Recipe(isa, host_compiler(), flags, sorted(shipped_folder("csrc").glob("cpu/*.cpp")), structs.CPU)


def gates_recipe(isa: str) -> Recipe:
    """Returns the recipe of the gate-level simulation and search.

    Their vectors have one width, so every instruction set agrees.
    """
    isa = "portable" if isa == "portable" else "avx2"
    sources = sorted(shipped_folder("csrc").glob("gates/*.cpp"))
    return Recipe(f"gates-{isa}", host_compiler(), [*_CPU_FLAGS, *_ISA_FLAGS[isa]], sources, structs.GATES)


def node_recipe() -> Recipe:
    """Returns the recipe of the autograd node, for the torch that is running."""
    folder = Path(torch.__file__).parent
    release = (
        f"-DAMNN_TORCH={torch.__version__}-{torch.version.git_version}"  # so that the library's name depends on it
    )
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = ["-O1", "-std=c++20", *_HOST_FLAGS, release, abi, f"-isystem{folder / 'include'}"]
    sources = [shipped_folder("csrc") / "node" / "layer_node.cpp"]
    libraries = f"-L{folder / 'lib'}", "-lc10", "-ltorch_cpu"
    return Recipe("node", host_compiler(), flags, sources, structs.NODE, libraries=libraries)


def cuda_compilers() -> list[Path]:
    """Returns every nvcc: that of CUDA_HOME, of the path, of the usual folder, and of NVIDIA's wheels."""
    wheels = getattr(find_spec("nvidia"), "submodule_search_locations", None) or []
    candidates: list[Any] = [
        *([Path(home, "bin", "nvcc")] if (home := os.environ.get("CUDA_HOME")) else []),
        "nvcc",
        _USUAL_NVCC,
        *(path for folder in wheels for path in sorted(Path(folder).glob("cu*/bin/nvcc"), reverse=True)),
    ]
    programs = [Path(program) for candidate in candidates if (program := shutil.which(candidate))]
    return [path for i, path in enumerate(programs) if not any(map(path.samefile, programs[:i]))]


def cuda_recipe(compiler: Path, major: int, minor: int, norms: bool = False) -> Recipe:
    """Returns the recipe for a card. The `norms` are a library of their own, which only their users wait for."""
    card = "90a" if (major, minor) == (9, 0) else f"{major}{minor}"  # with Hopper's own instructions
    target = f"-gencode=arch=compute_{card},code=sm_{card}"
    flags = ["-O3", "-std=c++17", "-fmad=false", "-lineinfo", target, "-Xcompiler=" + ",".join(_HOST_FLAGS)]
    libraries = compiler.parents[1] / "lib"
    if (libraries / "libcudart_static.a").exists():  # the wheels' nvcc looks in lib64
        flags.append(f"-L{libraries}")
    folder = shipped_folder("csrc") / "cuda"
    sources = [folder / "errors.cu", *folder.glob("fused/*.cu")] if norms else folder.glob("*.cu")
    return Recipe(
        f"sm{major}{minor}-norms" if norms else f"sm{major}{minor}",
        [str(compiler)],
        flags,
        sorted(sources),
        structs.NORMS if norms else structs.CUDA,
    )


def sliced_recipe(base: Recipe, circuit: str) -> Recipe:
    """Returns the recipe of a generated kernel, with the compiler and the flags of a device's other kernels."""
    is_cuda = base.interface is structs.CUDA
    source = shipped_folder("csrc") / "sliced" / ("library.cu" if is_cuda else "library.cpp")
    # One long run of logic gains nothing from the higher levels, which take many times as long to build.
    flags = base.flags if is_cuda else [*base.flags, "-O1", "-ftree-vectorize"]
    return Recipe(f"sliced-{base.name}", base.compiler, flags, [source], structs.SLICED, circuit)


def cache_folder() -> Path:
    chosen = os.environ.get("AMNN_CACHE_DIR")
    if chosen:
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "amnn"


def _fingerprint(recipe: Recipe) -> str:
    version = subprocess.run([*recipe.compiler, "--version"], capture_output=True, check=False).stdout
    digest = hashlib.sha256(
        repr((version, recipe.flags, recipe.fields, recipe.circuit, platform.machine(), platform.libc_ver())).encode()
    )
    folders = {folder for source in recipe.sources for folder in source.parents[:2]}
    for path in [
        *recipe.sources,
        *sorted(p for folder in folders for p in folder.iterdir() if p.suffix in (".h", ".cuh")),
    ]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _run_ninja(recipe: Recipe, folder: Path) -> Path:
    command = ninja.escape(shlex.join(recipe.compiler + recipe.flags))
    objects = [f"{source.stem}.o" for source in recipe.sources]
    (folder / "fields.h").write_text(recipe.fields, encoding="utf-8")
    (folder / "circuit.h").write_text(recipe.circuit, encoding="utf-8")
    with (folder / "build.ninja").open("w", encoding="utf-8") as file:
        writer: Any = ninja.Writer(cast(Any, file))
        writer.rule("compile", f"{command} -I. -c $in -o $out")
        writer.rule("link", f"{command} -shared $in {ninja.escape(shlex.join(recipe.libraries))} -o $out")
        for source, target in zip(recipe.sources, objects, strict=True):
            writer.build(target, "compile", str(source))
        writer.build("kernels.so", "link", objects)
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    result = subprocess.run([program], cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise BuildError(f"{recipe.compiler[0]} failed:\n{(result.stdout + result.stderr)[-2000:]}")
    return folder / "kernels.so"


def build(recipe: Recipe) -> Path:
    """Builds the library, unless that has been done, and returns its path."""
    try:
        cache = cache_folder()
        library = cache / f"{recipe.name}-{_fingerprint(recipe)}.so"
        if not library.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):
                for abandoned in cache.glob(f"{library.stem}.build-*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                if not library.exists():
                    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build-", dir=cache) as folder:
                        _run_ninja(recipe, Path(folder)).replace(library)
    except OSError as error:
        raise BuildError(f"{error}; AMNN_CACHE_DIR chooses the build folder") from error
    return library
