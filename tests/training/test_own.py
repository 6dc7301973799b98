"""The user's own model and data."""

import json
import sys

import numpy as np
import pytest

from amnn.training import app
from tests.training.runs import command, small_data

MODULE = """
import torch
from torch import nn

class Waves(torch.utils.data.Dataset):
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, i): return (torch.arange(32.0) * (1 + i % 2) + 6 * torch.rand(())).sin()[None], i % 2

def listener(classes):
    return nn.Sequential(nn.Conv1d(1, 8, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, classes))

class Viewer(nn.Module):
    def __init__(self, outputs=10):
        super().__init__()
        self.conv, self.out = nn.Conv2d(1, 4, 5, 3), nn.Linear(64, outputs)
    def forward(self, x): return self.out(self.conv(x).view(len(x), -1))

def vit(channels, classes):
    import transformers
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=14)
    config = transformers.ViTConfig(**sizes, patch_size=7, num_channels=channels, num_labels=classes)
    return transformers.ViTForImageClassification(config)
"""
WAVES = "data=dataset", *(f"data.{p}._target_=mine.Waves" for p in ("train", "test")), "+data.train.count=400"


@pytest.fixture
def mine(here):
    (here / "mine.py").write_text(MODULE)
    yield [word for word in small_data(here) if not word.startswith("model.")]
    sys.modules.pop("mine", None)


def metrics(folder):
    return json.loads((folder / "o/metrics.json").read_text())


def test_a_module_and_a_dataset_in_the_working_folder(mine, here):
    job = *WAVES, "+data.test.count=40", "model=own", "model._target_=mine.listener", "convert.kinds=[all]"
    command(*job, "batch_size=8", "multiplier=exact", "output_dir=o")
    assert metrics(here)["approximate_share"] == 1 and metrics(here)["accuracy"]["exported"] > 90
    np.savez("t.npz", exact=np.outer(*[np.arange(16)] * 2))
    command(*job, "model.weights=o/float.pt", "screen.multipliers=t.npz", "output_dir=s", main=app.screen_main)
    assert float((here / "s/screen.csv").read_text().splitlines()[1].split(",")[1]) > 90


@pytest.mark.parametrize(
    "model",
    [
        "mine.Viewer",
        "mine.vit",
        "timm.create_model +model.model_name=test_resnet +model.in_chans=1 +model.num_classes=10",
    ],
)
def test_any_factory(model, mine, here):
    command(*mine, "model=own", *f"model._target_={model}".split(), "convert.kinds=[all]", "output_dir=o")
    found = metrics(here)
    assert found["approximate_share"] == 1 and found["accuracy"]["exported"] == found["accuracy"]["trained"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("mine.listener", r"cannot run on this data.*\[2, 1, 14, 14]"),
        ("mine.Viewer +model.outputs=3", "each of 10 classes"),
        ("mine.Waves +model.count=1", "not a torch module"),
        ("mine.absent", "absent"),
    ],
)
def test_a_model_that_does_not_fit(model, message, mine):
    with pytest.raises(SystemExit, match=message):
        command(*mine, "model=own", *f"model._target_={model}".split())
