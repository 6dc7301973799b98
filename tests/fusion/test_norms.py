import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

import amnn
from amnn.fusion import operators
from amnn.kernels.backends import backend_for

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
ACTIVATE = {None: lambda z: z, "relu": F.relu, "silu": F.silu}
dtypes = pytest.mark.parametrize("dtype", TOLERANCE)


def layouts(shape, dtype, device, mean=0.0):
    """Contiguous, channels-last, and a misaligned view with gaps."""
    x = (mean + torch.randn(shape)).to(device, dtype)
    yield x
    yield x.movedim(1, -1).contiguous().movedim(-1, 1) if len(shape) > 1 else x
    yield torch.cat([x[..., :1], x.repeat_interleave(2, -1)], -1)[..., 1::2]


def compare(module, plain, x, residual=False, activation=None, tolerance=None):
    """With torch's module in float64."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.uniform_(0.5, 1.5).mul_(torch.randn_like(parameter).sign())
    plain.double().train(module.training).load_state_dict(module.state_dict())
    inputs = [t.detach().requires_grad_() for t in (x, torch.randn_like(x))[: 1 + residual]]
    wide = [t.detach().cpu().double().requires_grad_() for t in inputs]
    out = module(inputs[0], **({"residual": inputs[1]} if residual else {}))
    before = plain(wide[0]) + (wide[1] if residual else 0)
    expected = ACTIVATE[activation](before)
    grad = (torch.randn(out.shape) * (activation != "relu" or before.abs() > 0.05)).to(x.dtype)  # ReLU's step
    found = out, *torch.autograd.grad(out, [*inputs, *module.parameters()], grad.to(x.device)), *module.buffers()
    wanted = expected, *torch.autograd.grad(expected, [*wide, *plain.parameters()], grad.double()), *plain.buffers()
    assert out.dtype == x.dtype and out.shape == expected.shape
    for number, (a, b) in enumerate(zip(found, wanted, strict=True)):
        allowed = (tolerance or TOLERANCE[x.dtype]) * (b.double().norm() if b.any() else 1)
        assert (a.cpu().double() - b).norm() < allowed, (number, module, x.shape, x.stride())


@dtypes
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(device, dtype, training):
    options = itertools.cycle(itertools.product([False, True], ACTIVATE))
    for shape in [(3, 16, 8, 8), (2, 5, 7, 3), (9, 24, 1, 1), (2, 264, 3, 4), (3, 8, 70, 72)]:
        for x in [*layouts(shape, dtype, device), *layouts(shape, dtype, device, mean=2)][: 6 if shape[1] == 16 else 3]:
            residual, activation = next(options)
            module = amnn.nn.BatchNorm2d(shape[1], activation=activation, device=device).train(training)
            module.running_mean.normal_(), module.running_var.uniform_(0.5, 2)
            compare(module, torch.nn.BatchNorm2d(shape[1]), x, residual, activation)


@pytest.mark.parametrize("options", [{"affine": False}, {"momentum": None}, {"track_running_stats": False}])
def test_batch_norm_options(device, options):
    module = amnn.nn.BatchNorm2d(4, **options, device=device)
    for training in (True, True, False):
        compare(module.train(training), torch.nn.BatchNorm2d(4, **options), torch.randn(3, 4, 5, 5, device=device))


@dtypes
def test_group_norm(device, dtype):
    options = itertools.cycle(itertools.product([True, False], ACTIVATE))
    for groups, shape in [(4, (3, 16, 40)), (3, (2, 6, 5, 7)), (1, (2, 304, 2, 4)), (8, (2, 8, 3, 40, 40))]:
        for x in layouts(shape, dtype, device):
            affine, activation = next(options)
            module = amnn.nn.GroupNorm(
                groups, shape[1], affine=affine, activation=activation, device=device, dtype=dtype
            )
            compare(module, torch.nn.GroupNorm(groups, shape[1], affine=affine), x, False, activation)


@dtypes
def test_rms_norm(device, dtype):
    options = itertools.cycle(itertools.product([True, False], ACTIVATE))
    for last, shape in [(1, (5,)), (1, (700, 24)), (2, (2, 3, 7, 11)), (1, (9, 1032)), (1, (5, 40000)), (1, (3, 4099))]:
        for x in layouts(shape, dtype, device):
            affine, activation = next(options)
            arguments = shape[-last:], 1e-5, affine
            module = amnn.nn.RMSNorm(*arguments, activation=activation, device=device, dtype=dtype)
            compare(module, torch.nn.RMSNorm(*arguments), x, False, activation)


def test_saved_tensors_may_come_back_in_another_layout(device):
    x = torch.randn(3, 16, 6, 6, device=device).to(memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
        compare(amnn.nn.BatchNorm2d(16, activation="relu", device=device), torch.nn.BatchNorm2d(16), x, True, "relu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_fill_the_gpu(gpu, dtype):
    for x in list(layouts((5, 72, 200, 168), dtype, gpu, mean=1))[:2]:
        compare(amnn.nn.BatchNorm2d(72, activation="relu", device=gpu), torch.nn.BatchNorm2d(72), x, True, "relu")
        compare(amnn.nn.GroupNorm(6, 72, device=gpu, dtype=dtype), torch.nn.GroupNorm(6, 72), x)


@dtypes
@pytest.mark.parametrize("shape", [(1, 24, 1, 2), (7, 40, 9, 11), (40, 72, 64, 60), (3, 2056, 5, 5)])
def test_batch_norm_in_one_kernel(gpu, dtype, shape):
    """The third shape does not fit in shared memory."""
    x = (1 + torch.randn(shape)).to(gpu, dtype, memory_format=torch.channels_last)
    for residual, activation in [(False, "relu"), (True, "relu"), (True, "silu")]:
        module = amnn.nn.BatchNorm2d(shape[1], eps=0.1, activation=activation, device=gpu)
        compare(module, torch.nn.BatchNorm2d(shape[1], eps=0.1), x, residual, activation)


def test_batch_norm_where_blocks_cannot_run_together(gpu, monkeypatch):
    backend = backend_for(torch.empty(0, device=gpu).device, True)
    monkeypatch.setattr(
        backend, "machine", backend.machine._replace(multiprocessors=16 * backend.machine.multiprocessors)
    )
    x = torch.randn(32, 128, 32, 32).to(gpu, memory_format=torch.channels_last)
    compare(amnn.nn.BatchNorm2d(128, device=gpu), torch.nn.BatchNorm2d(128), x)


def test_batch_counter_of_another_type(device):
    module = amnn.nn.BatchNorm2d(4, device=device)
    module.num_batches_tracked = torch.tensor(2, dtype=torch.int32)
    module(torch.randn(2, 4, 3, 3, device=device))
    assert module.num_batches_tracked == 3


def test_large_mean(gpu):
    for x in layouts((4, 32, 24, 24), torch.float32, gpu, mean=3000):
        for name, arguments in (("BatchNorm2d", [32]), ("GroupNorm", [4, 32]), ("RMSNorm", [24, 1e-5])):
            module, plain = (getattr(source, name)(*arguments) for source in (amnn.nn, torch.nn))
            compare(module.to(gpu), plain, x, tolerance=3e-4)


@dtypes
def test_reflection_pad(device, dtype, monkeypatch):
    monkeypatch.setattr("amnn.fusion.functions._HOST_BOUND_PADDING_BYTES", 0)
    for padding, shape in [
        (1, (2, 8, 6, 6)),
        ((1, 1, 2, 0), (2, 16, 9, 16)),
        ((4, 3, 0, 2), (3, 3, 5)),
        ((11, 2, 1, 3), (2, 3, 4, 24)),
        ((0, 7, 0, 0), (1, 2, 3, 8)),
        (7, (1, 2, 260, 300)),
    ]:
        for x in layouts(shape, dtype, device):
            module = amnn.nn.ReflectionPad2d(padding)
            compare(module, torch.nn.ReflectionPad2d(padding), x)
            assert torch.equal(module(x), F.pad(x, module.padding, "reflect"))


@pytest.mark.parametrize("bias", [False, True])
def test_float_convolution_with_a_residual(device, bias):
    for x in layouts((2, 8, 6, 6), torch.float32, device):
        compare(
            amnn.nn.Conv2d(8, 8, 3, 1, 1, bias=bias, device=device), torch.nn.Conv2d(8, 8, 3, 1, 1, bias=bias), x, True
        )


@pytest.mark.parametrize("groups", [1, 8])
def test_approximate_convolution_with_a_residual(backend_device, groups):
    conv = amnn.AMConv2d(
        8, 8, 3, padding=1, groups=groups, multiplier=amnn.multipliers.truncated(), device=backend_device
    )
    for x, residual in itertools.product(layouts((2, 8, 6, 6), torch.float32, backend_device), repeat=2):
        out = conv.train()(x, residual=(residual := residual.detach().requires_grad_()))
        assert torch.equal(out, conv.eval()(x) + residual)
        assert torch.equal(torch.autograd.grad(out, residual, x)[0], x)
    with pytest.raises(ValueError, match="residual must have the output's shape"):
        conv(x, residual=x[:1])


def test_compiles_without_a_graph_break(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pad, self.conv, self.rms = amnn.nn.ReflectionPad2d(1), amnn.nn.Conv2d(8, 8, 3), amnn.nn.RMSNorm(4)
            self.batch, self.group = (
                amnn.nn.BatchNorm2d(8, activation="relu"),
                amnn.nn.GroupNorm(2, 8, activation="silu"),
            )

        def forward(self, x):
            return self.rms(self.group(self.batch(self.conv(self.pad(x), residual=x), residual=x)))

    torch._dynamo.reset()
    eager, x = Block().to(device), torch.randn(2, 8, 4, 4, device=device, requires_grad=True)
    other = copy.deepcopy(eager)
    outs = eager(x), torch.compile(other, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, x.detach()) for out in outs))
    torch.testing.assert_close(eager.state_dict(), other.state_dict())


def test_opcheck(gpu):
    ops = torch.ops.amnn
    for x in list(layouts((2, 32, 4, 4), torch.float32, gpu))[:2]:
        weight, rows, last = torch.rand(32, device=gpu), x.reshape(-1, 32), operators.channels_are_last(x)
        running = weight.clone(), weight.clone(), torch.tensor(3, device=gpu)
        forward = x, weight, None, x, *running, 0, 1, True, last, 0.1, 1e-5
        _, saved = ops.channel_norm(*forward)
        for op, arguments in [
            (ops.channel_norm, forward),
            (ops.channel_norm_backward, (x, x, saved, None, 0, 1, True, last, True, True)),
            (ops.rms_norm, (rows, weight, 32, 2, 1e-5)),
            (ops.rms_norm_backward, (rows, rows, weight, rows[:, 0].contiguous(), 32, 2, True)),
            (ops.reflection_pad, (x, [1, 0, 1, 1], False)),
            (ops.reflection_pad, (x, [1, 0, 1, 0], True)),
        ]:
            assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_nan_and_empty_input(device):
    x = torch.full((2, 4, 4, 4), torch.nan, device=device)
    for module in (
        amnn.nn.BatchNorm2d(4, activation="relu"),
        amnn.nn.GroupNorm(2, 4, activation="relu"),
        amnn.nn.RMSNorm(4),
    ):
        assert module.to(device)(x).isnan().all() and module(x[:0]).shape == (0, 4, 4, 4)


def test_bad_input(device):
    x = torch.zeros(2, 6, 3, 3, device=device)
    for module, options, message in [
        (amnn.nn.ReflectionPad2d(3), {}, "smaller than the input's side"),
        (amnn.nn.GroupNorm(4, 8, affine=False), {}, "not divisible by 4 groups"),
        (amnn.nn.GroupNorm(2, 8), {}, "weight must have the shape"),
        (amnn.nn.BatchNorm2d(5), {}, "5 channels"),
        (amnn.nn.BatchNorm2d(6), {"residual": x[:1]}, "residual must have the shape"),
        (amnn.nn.Conv2d(6, 6, 3), {"residual": x}, "residual must have the shape"),
        (amnn.nn.RMSNorm(4), {}, "must end in"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.to(device)(x, **options)
    with pytest.raises(ValueError, match="activation"):
        amnn.nn.RMSNorm(4, activation="gelu")
