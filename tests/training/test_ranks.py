"""Two CPU processes over gloo on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import amnn
from amnn.training import setup
from amnn.training.config import build
from amnn.training.folders import checkpoints
from amnn.training.loop import accuracy
from tests.training.runs import ROOT, configure, small_data

KEEP_EACH_RANK = """
import os, sys, torch
from amnn.training import app, run
original = run._Run.train
def train(self):
    starts = original(self)
    torch.save(self.model.state_dict(), f"{self.config.output_dir}/rank{os.environ['RANK']}.pt")
    return starts
run._Run.train = train
app.main()
"""
LIBRARY = """
import sys, torch, amnn
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
lut = amnn.LearnedMultiplier(amnn.multipliers.exact(4))
model = amnn.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), lut)
parallel = torch.nn.parallel.DistributedDataParallel(model)
parallel = torch.compile(parallel, backend="aot_eager") if sys.argv[2] == "compiled" else parallel
parallel(torch.randn(8, 4).chunk(2)[rank]).square().mean().backward()
torch.save([model.state_dict(), model[0].multiplier.entries.grad], f"{sys.argv[1]}/rank{rank}.pt")
torch.distributed.destroy_process_group()
"""


def two_ranks(folder, program, *arguments):
    (folder / "program.py").write_text(program)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    env = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, *launcher, folder / "program.py", *arguments], cwd=folder, env=env, check=True, timeout=600
    )


@pytest.mark.parametrize("execution", ["eager", "compiled"])
def test_ranks_share_ranges_and_average_the_table_gradient(tmp_path, execution):
    two_ranks(tmp_path, LIBRARY, tmp_path, execution)
    lut = amnn.LearnedMultiplier(amnn.multipliers.exact(4))
    model = amnn.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), lut)
    model(torch.randn(8, 4)).square().mean().backward()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"rank{rank}.pt"), [model.state_dict(), lut.entries.grad])


def test_two_ranks_end_identical_in_one_folder(tmp_path):
    options = (
        *small_data(tmp_path),
        "pretrain.epochs=2",
        "retrain.epochs=2",
        "eval_batch_size=64",
        "keep=last",
        "device=cpu",
    )
    two_ranks(tmp_path, KEEP_EACH_RANK, *options)
    (folder,) = (tmp_path / "outputs").iterdir()
    torch.testing.assert_close(*(torch.load(folder / f"rank{rank}.pt") for rank in range(2)), rtol=0, atol=0)
    config = configure(*options)
    data = build("data", config.data, device=torch.device("cpu"))
    model = setup.approximate(setup.float_model(config, data), config)
    model.load_state_dict(checkpoints.read(folder / "best.pt")["model"])
    assert (
        accuracy(model, data, data.test, 64) == json.loads((folder / "metrics.json").read_text())["accuracy"]["trained"]
    )


SHARDED = """
import sys, torch, amnn
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = amnn.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), amnn.multipliers.exact(4))
torch.manual_seed(rank)
sizes = torch.logspace(0, -3 * rank, 4)  # only one rank has reason to equalize
amnn.calibrate(model, [torch.randn(64, 4) * sizes])
fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
for _ in range(2):
    model(torch.randn(8, 4) * (1 + 9 * rank)).square().mean().backward()
torch.save(dict(model.named_buffers()), f"{sys.argv[1]}/rank{rank}.pt")
torch.distributed.destroy_process_group()
"""


def test_ranges_agree_under_fsdp_although_each_rank_has_other_batches(tmp_path):
    two_ranks(tmp_path, SHARDED, tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["0.activation_range.bounds"][1] > first["0.activation_range.extremes"][1] / 2
