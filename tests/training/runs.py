from pathlib import Path
from unittest import mock

import numpy as np
import torch
from hydra import compose, initialize_config_dir

from amnn.training import app
from amnn.training.config import validated
from amnn.training.folders import checkpoints
from amnn.training.run import run

ROOT = Path(__file__).parents[2]


def configure(*overrides):
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        return validated(compose("train", list(overrides)))


def small_data(folder):
    """Overrides for a few hundred of the sample's images, at half their size."""
    sample = np.load(ROOT / "amnn/training/data/sample/fashion_mnist.npz")
    arrays = {name: values[:300, ::2, ::2] if name[0] == "x" else values[:300] for name, values in sample.items()}
    np.savez(folder / "small.npz", **arrays)
    return ["data=npz", f"data.path={folder / 'small.npz'}", "data.shift=1", "batch_size=32", "model.width=4"]


def quick_run(folder, *overrides, name="run"):
    common = "pretrain.epochs=1", "retrain.epochs=1", "device=cpu", f"output_dir={folder / name}"
    return run(configure(*small_data(folder), *common, *overrides))


def assert_same_end(first, second):
    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(
            *(checkpoints.read(folder / name)["model"] for folder in (first, second)), rtol=0, atol=0
        )


def command(*arguments, main=app.main):
    """Runs a command in this process, on `small_data` in the working folder. A failure raises SystemExit."""
    common = "pretrain.epochs=1", "retrain.epochs=1", "calibration.batches=1", "device=cpu"
    own_data = any(word.startswith("data=") for word in arguments)
    with mock.patch("sys.argv", ["amnn", *([] if own_data else small_data(Path())), *common, *arguments]):
        main()
