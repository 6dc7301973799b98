import errno
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from amnn.training import loop, signals
from amnn.training.folders import checkpoints
from amnn.training.run import run
from tests.training.runs import ROOT, assert_same_end, configure, quick_run, small_data

LONGER = "pretrain.epochs=2", "retrain.epochs=4", "retrain.table_lr=0.3", "checkpoint_steps=3", "device=cpu"


def test_sigkill_at_a_random_moment_changes_nothing(tmp_path):
    options = *small_data(tmp_path), *LONGER, "retrain.epochs=12"
    run(configure(*options, f"output_dir={tmp_path / 'whole'}"))
    folder = tmp_path / "killed"
    victim = subprocess.Popen(
        [sys.executable, "train.py", *options, f"output_dir={folder}"], cwd=ROOT, stdout=subprocess.DEVNULL
    )
    while not (folder / "last.pt").exists():
        assert victim.poll() is None
        time.sleep(0.005)
    time.sleep(random.Random(0).uniform(0.1, 0.5))
    victim.kill()
    assert victim.wait() == -signal.SIGKILL
    saved = checkpoints.read(folder / "last.pt")
    run(configure(*options, f"output_dir={folder}", "resume=true"))
    assert f"resuming {saved['phase']} after step {saved['step']}" in (folder / "train.log").read_text()
    assert_same_end(tmp_path / "whole", folder)


@pytest.mark.parametrize(
    ("number", "extra"), [(signal.SIGTERM, []), (signal.SIGINT, ["multiplier=circuit", "multiplier.budget=900"])]
)
def test_signals_save_and_no_step_is_repeated(tmp_path, monkeypatch, number, extra):
    steps, original = [], loop.Descent.step

    def step(self, *batch):
        steps.append(torch.rand(()).item())  # as dropout would, this depends on the random state
        if interrupt and len(steps) % 10 == 0:
            os.kill(os.getpid(), number)
        return original(self, *batch)

    monkeypatch.setattr(loop.Descent, "step", step)
    interrupt = False
    whole = quick_run(tmp_path, *LONGER, *extra, name="whole")
    expected, interrupt = steps.copy(), True
    steps.clear()
    for _ in range(len(expected) // 10):
        with pytest.raises(signals.Interrupted, match=number.name):
            quick_run(tmp_path, *LONGER, *extra, "resume=true")
    assert quick_run(tmp_path, *LONGER, *extra, "resume=true")["accuracy"] == whole["accuracy"]
    assert steps == expected
    assert_same_end(tmp_path / "whole", tmp_path / "run")


def test_checkpoints_that_cannot_be_resumed_stay_untouched(tmp_path):
    quick_run(tmp_path)
    path = tmp_path / "run/last.pt"
    good = path.read_bytes()
    weights = checkpoints.read(path)["model"]["classifier.weight"].numpy().tobytes()
    for contents, override, message in [
        (good, "optimizer.lr=0.5", "optimizer.lr was 0.001 and is 0.5"),
        (good[:-100], "seed=0", "damaged"),
        (good.replace(weights, bytes(len(weights))), "seed=0", "damaged"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            quick_run(tmp_path, "resume=true", override)
        assert path.read_bytes() == contents


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    written, original = [], Path.write_bytes

    def write(path, data):
        written.append(original(path, data if len(written) < 2 else data[:100]))
        if len(written) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write)
    with pytest.raises(OSError, match="last.pt: No space left"):
        quick_run(tmp_path, *LONGER)
    assert checkpoints.read(tmp_path / "run/last.pt")["step"] == 3
    assert [path.name for path in (tmp_path / "run").glob(".*")] == [".lock"]


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="last good state"):
        quick_run(tmp_path, "optimizer=sgd", "optimizer.lr=1e30")
    saved = checkpoints.read(tmp_path / "run/last.pt")
    assert saved["phase"] == "retrain" and all(value.isfinite().all() for value in saved["model"].values())
