"""Each private torch call still does what amnn takes it to do."""

import inspect
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from amnn.native import internals
from tests.training.runs import ROOT


def test_no_other_file_makes_private_torch_calls():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|\._active_ddp|\._version\b|\._init_handles")
    files = [path for path in ROOT.glob("amnn/**/*.py") if private.search(re.sub("`.*?`", "", path.read_text()))]
    assert [path.name for path in files] == ["internals.py"]


def test_only_plain_tensors_outside_all_tracing_are_plain():
    x, seen = torch.ones(2), []

    def look(x):
        seen.append((internals.is_plain(x), internals.holds_data(x)))
        return x.sum()

    assert internals.is_plain(x, torch.nn.Parameter(x), None, [1]) and internals.holds_data(x)
    torch.func.grad(look)(x)
    torch.compile(look, backend="eager", fullgraph=True)(x)
    look(x.to("meta")), look(x.as_subclass(type("Mine", (torch.Tensor,), {})))
    assert seen == [(False, False)] * 4
    with FlopCounterMode(display=False):
        assert not internals.is_plain(x) and internals.holds_data(x)


def test_the_innermost_function_mode():
    outer, inner = torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode()
    with outer, inner:
        assert internals.innermost_function_mode() is inner
    assert internals.innermost_function_mode() is None


def test_quick_apply_and_the_backward_pass():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * (2 + internals.is_in_backward())

        @staticmethod
        def backward(ctx, grad):
            return grad * (2 + internals.is_in_backward())

    x = torch.ones((), requires_grad=True)
    (out := internals.quick_apply(Twice)(x)).backward()
    assert (out, x.grad) == (2, 3)


def test_versions_hooks_and_the_parallel_group():
    x, module = torch.ones(2), torch.nn.ReLU()
    assert internals.version_of(x) + 1 == internals.version_of(x.add_(1))
    with module.register_forward_hook(print):
        assert internals.has_hooks(module)
    assert not internals.has_hooks(module) and internals.parallel_group() is None


def test_stream_and_device(gpu):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_stream(internals.current_gpu()) == stream.cuda_stream


@pytest.mark.parametrize("value", [(1, {"a": [2, 3]}), 4])
def test_trees(value):
    assert internals.tree_unflatten(*internals.tree_flatten(value)) == value


def test_only_leaves_collect_a_gradient_and_a_stale_view_does_not_raise():
    weight, own_view = torch.nn.Parameter(torch.ones(4)), torch.ones(4).view(2, 2).requires_grad_()
    with torch.no_grad():
        stale = weight[:2]
        weight.add_(1)
    with pytest.raises(RuntimeError, match="view was created in no_grad mode"):
        assert stale.is_leaf
    tensors = weight, own_view, stale, weight[:2], 2 * weight, torch.ones(1)
    assert [internals.collects_gradient(x) for x in tensors] == [True, True, False, False, False, False]


def test_the_base_of_a_view_and_the_mark_of_a_sharded_module():
    x = torch.ones(4)
    assert internals.base_of(x[:2]) is x and internals.base_of(x) is x
    assert not internals.is_sharded(torch.nn.ReLU())  # tests/training/test_ranks.py runs a sharded one


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_repeats_the_wrapped_function(is_reentrant):
    outermost, repeats = inspect.currentframe(), []

    def counted(function):
        return lambda *arguments: (repeats.append(1), function(*arguments))[1]

    def square(x):
        if not internals.is_in_backward():
            internals.wrap_recomputations(outermost, counted)
        return x.sin().square()

    checkpoint(square, torch.ones(2, requires_grad=True), use_reentrant=is_reentrant).sum().backward()
    assert repeats == [1]
