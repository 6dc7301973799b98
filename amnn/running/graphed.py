"""This module holds `amnn.graphed`, which replays a function from a CUDA graph."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amnn.native.internals import collects_gradient, tree_flatten, tree_map_only, tree_unflatten, version_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_WARM_UP_CALLS = 2  # real calls before a capture, in which kernels are built and cuDNN chooses its own
_KEPT_GRAPHS = 4
_KEPT_COUNTS = 64
_PATIENCE = 20  # calls in a row that meet something new, after which a warning says so


class CaptureError(RuntimeError):
    """The function does something that a CUDA graph cannot hold."""


def _module_key(module: Any) -> tuple[Any, ...]:
    tensors = [*module._parameters.values(), *module._buffers.values()]
    extra_key = module.graph_key() if hasattr(type(module), "graph_key") else ()
    addresses = [None if x is None else (x.data_ptr(), x.requires_grad) for x in tensors]
    return module.training, *module._modules.values(), *addresses, *extra_key


def _argument_key(value: Any) -> Any:
    if not isinstance(value, Tensor):
        try:
            return type(value), value, hash(value)
        except TypeError:
            raise TypeError(f"amnn.graphed takes tensors and hashable values, not a {type(value).__name__}") from None
    if not value.is_cuda or value.requires_grad:
        problem = "requires a gradient" if value.is_cuda else f"is on the device {value.device}, and others on a GPU"
        raise ValueError(f"amnn.graphed cannot capture this call: an argument of shape {tuple(value.shape)} {problem}")
    return value.shape, value.stride(), value.dtype, value.device


def _leaves() -> list[Tensor]:
    """Returns every tensor on a GPU that a backward pass could give a `.grad`, whether or not a module holds it."""
    tensors = (value for value in gc.get_objects() if type(value) in (Tensor, nn.Parameter))
    return [x for x in tensors if x.is_cuda and collects_gradient(x)]


class _Watched:
    """The modules, optimizers and gradients that the function has been seen to use."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, None] = {}
        self.optimizers: dict[Optimizer, None] = {}
        self.leaves: dict[Tensor, None] = {}

    def _saw_module(self, module: nn.Module, _: Any) -> None:
        if module not in self.modules:
            self.modules.update(dict.fromkeys(module.modules()))

    def _saw_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        self.optimizers[optimizer] = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes what the block uses. Compiled code runs uncompiled here, so that its modules show."""
        with (
            torch.compiler.set_stance("force_eager"),
            nn.modules.module.register_module_forward_pre_hook(self._saw_module),
            register_optimizer_step_pre_hook(self._saw_optimizer),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            yield

    def key(self) -> tuple[Any, ...]:
        """Changes whenever a graph that was captured before would now do the wrong thing."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        options = [value for group in groups for value in group.values() if isinstance(value, float | tuple)]
        states = [id(optimizer.state) for optimizer in self.optimizers]
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cuda")
        modules = map(_module_key, self.modules)
        return (
            *modes,
            torch.get_autocast_dtype("cuda"),
            *options,
            *states,
            *modules,
            *[x.grad is None for x in self.leaves],
        )


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    arguments: list[Any]
    result: Any
    sums: list[tuple[Tensor, Tensor]]  # leaves whose gradient the graph adds to, each with that gradient
    grads: list[tuple[Tensor, Tensor | None]]  # what each leaf's gradient is afterwards

    def replay(self, arguments: list[Any]) -> Any:
        for captured, given in zip(self.arguments, arguments, strict=True):
            if isinstance(captured, Tensor):
                captured.copy_(given)
        for leaf, grad in self.sums:
            if leaf.grad is not grad and leaf.grad is not None:
                grad.copy_(leaf.grad)
        self.graph.replay()
        for leaf, result in self.grads:
            if leaf.grad is not result:
                leaf.grad = result
        return tree_map_only(Tensor, Tensor.clone, self.result)


def _obstacle(error: BaseException) -> CaptureError:
    libraries = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])
    while error.__context__ is not None and isinstance(error.__context__, RuntimeError):
        error = error.__context__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f"{frames[-1].filename}, line {frames[-1].lineno} ({frames[-1].line})" if frames else "the function"
    return CaptureError(
        f"amnn.graphed cannot capture {place}: {str(error).splitlines()[0]}. "
        "A graph cannot wait for the GPU, as .item(), "
        "printing, boolean indexing and copies from or to the CPU do; move that outside the function. "
        "An optimizer's step belongs outside too, unless the optimizer is capturable"
    )


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Turns a wait into an error before the driver sees it, so the capture ends in good order."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _keeping_garbage() -> Iterator[None]:
    """Stops the garbage collector, since collecting an older graph would spoil the capture."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


class _Replayer:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._watched = _Watched()
        self._graphs: dict[Any, _Graph] = {}  # the one used last comes last
        self._calls: dict[Any, int] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._novelties = 0

    def _call(self, arguments: list[Any], structure: Any) -> Any:
        positional, named = tree_unflatten(arguments, structure)
        torch.clear_autocast_cache()  # a graph must make its own casts
        try:
            return tree_map_only(Tensor, Tensor.detach, self._function(*positional, **named))
        finally:
            torch.clear_autocast_cache()

    def _warm_up(self, key: Any, arguments: list[Any], structure: Any, stream: torch.cuda.Stream) -> Any:
        """Runs the function for real.

        The first call of its kind is watched. It also counts for the state that it leaves to the next one.
        """
        signature, _ = key
        is_new = key not in self._calls
        self._novelties = self._novelties + 1 if is_new else 0
        if self._novelties == _PATIENCE:
            warnings.warn(
                "amnn.graphed captures nothing, because every call differs from those before: in an argument's shape "
                "or plain value, or in the rate of an optimizer that steps inside the function",
                stacklevel=4,
            )
        outer = torch.cuda.current_stream(stream.device)
        stream.wait_stream(outer)
        try:
            with torch.cuda.stream(stream), self._watched.watching() if is_new else nullcontext():
                result = self._call(arguments, structure)
        finally:
            outer.wait_stream(stream)
        self._calls[key] = self._calls.pop(key, 0) + 1
        self._calls.setdefault((signature, self._watched.key()), 1)
        while len(self._calls) > _KEPT_COUNTS:
            del self._calls[next(iter(self._calls))]
        return result

    def _capture(self, arguments: list[Any], structure: Any, stream: torch.cuda.Stream) -> _Graph:
        """Captures a graph. Nothing runs, so gradients are left as they were."""
        gc.collect()
        captured = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
        graph = torch.cuda.CUDAGraph()
        before = {x: x.grad for x in _leaves()}
        versions = {x: version_of(grad) for x, grad in before.items() if grad is not None}
        try:
            with (
                _keeping_garbage(),
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
                _refusing_to_wait(),
            ):
                result = self._call(captured, structure)
            after = {x: x.grad for x in before}
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise _obstacle(error) from error
        finally:
            for x, grad in before.items():
                x.grad = grad
        sums = [(x, g) for x, g in after.items() if g is not None and g is before[x] and version_of(g) != versions[x]]
        grads = [*sums, *((x, grad) for x, grad in after.items() if grad is not before[x])]
        self._watched.leaves.update((x, None) for x, _ in grads)
        return _Graph(graph, captured, result, sums, grads)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        arguments, structure = tree_flatten((positional, named))
        device = next((x.device for x in arguments if isinstance(x, Tensor) and x.is_cuda), None)
        if device is None or torch.cuda.is_current_stream_capturing():
            return self._function(*positional, **named)
        signature = repr(structure), *map(_argument_key, arguments)
        key = signature, self._watched.key()
        graph = self._graphs.pop(key, None)
        if graph is None:
            stream = self._streams.get(device) or self._streams.setdefault(device, torch.cuda.Stream(device))
            if self._calls.get(key, 0) < _WARM_UP_CALLS:
                return self._warm_up(key, arguments, structure, stream)
            if len(self._graphs) >= _KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            graph = self._capture(arguments, structure, stream)
            key = signature, self._watched.key()  # with the gradients that only the capture has shown
        self._graphs[key] = graph
        self._novelties = 0
        return graph.replay(arguments)


def graphed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Replays `function` from a CUDA graph, which takes Python out of a step. Without a GPU it just calls it.

    The function takes tensors and plain values, and may run a backward pass. The tensors that it returns are detached
    copies. Each new shape of the arguments, mode of a module or reloaded table runs as it is a few times, and then gets
    a graph of its own. Other Python state that the function reads is fixed at that moment.
    """
    replayer = _Replayer(function)

    @wraps(function, updated=())
    def call(*positional: Arguments.args, **named: Arguments.kwargs) -> Result:
        return replayer(*positional, **named)

    return call
