import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from amnn.training import models
from amnn.training.config import build
from amnn.training.folders import checkpoints
from amnn.training.folders.checkpoints import load_weights
from amnn.training.run import run
from tests.replay import check_sums
from tests.training.runs import ROOT, assert_same_end, configure, quick_run, small_data


def test_default_run_from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    program = "import amnn.training.app as app; assert 'site' in app.__file__; app.main()"
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", program, "output_dir=out"], cwd=tmp_path, env=env, check=True)

    folder = tmp_path / "out"
    metrics = json.loads((folder / "metrics.json").read_text())
    accuracy = metrics["accuracy"]
    # The swap costs 5 to 12 points, depending on the seed and on the processor's vector instructions.
    lost_by_swap = accuracy["float"] - accuracy["swapped"]
    assert accuracy["float"] > 84 and lost_by_swap > 3
    assert accuracy["float"] - accuracy["trained"] < min(3, lost_by_swap / 2)
    assert accuracy["exported"] == accuracy["trained"]
    assert all(table["changed_entries"] > 0 for table in metrics["tables"].values())
    assert metrics["backend"] != "reference" and f"backend {metrics['backend']}" in (folder / "train.log").read_text()
    assert check_sums(folder / "luts") == 4 and checkpoints.read(folder / "last.pt")["phase"] == "retrain"
    tags = EventAccumulator(str(folder)).Reload().Tags()
    assert "retrain/loss" in tags["scalars"] and tags["images"] == ["table_error/features.0"]


@pytest.mark.parametrize("learn", ["weights", "tables", "both"])
def test_what_is_learned(tmp_path, device, learn):
    options = f"retrain.learn={learn}", "convert.share=false", "retrain.table_lr=0.5", "keep=last", f"device={device}"
    tables = quick_run(tmp_path, *options)["tables"]
    before, after = (checkpoints.read(tmp_path / "run" / name)["model"] for name in ("float.pt", "best.pt"))
    assert torch.equal(before["classifier.weight"], after["classifier.weight"]) == (learn == "tables")
    assert len(tables) == 4 and all((table["changed_entries"] > 0) == (learn != "weights") for table in tables.values())


def test_weights_from_a_file_and_a_table_that_does_not_change(tmp_path, capsys):
    first = quick_run(tmp_path)
    state = checkpoints.read(tmp_path / "run/float.pt")["model"]
    np.savez(tmp_path / "weights.npz", **{key: value.numpy() for key, value in state.items()})
    for number, file in enumerate(["run/float.pt", "weights.npz"]):
        capsys.readouterr()
        again = quick_run(tmp_path, f"model.weights={tmp_path / file}", "retrain.table_lr=0", name=str(number))
        printed = capsys.readouterr().out
        assert again["accuracy"]["float"] == first["accuracy"]["float"]
        assert "did not change" in printed and "pretrain epoch" not in printed


def test_stored_checkpoint_opens():
    model, path = models.small_cnn(1, 10, width=4), ROOT / "tests/fixtures/checkpoint_v1.pt"
    load_weights(model, path)
    assert torch.equal(model.classifier.weight, checkpoints.read(path)["model"]["classifier.weight"])


@pytest.mark.parametrize("version", [4, None])
def test_a_checkpoint_of_an_unknown_version_is_refused(tmp_path, version):
    checkpoints.save(tmp_path / "last.pt", {"version": version})
    with pytest.raises(ValueError, match=f"last.pt has format version {version}, .* up to 3; upgrade amnn"):
        checkpoints.read(tmp_path / "last.pt")


def test_the_test_set_never_chooses(tmp_path):
    overrides = [*small_data(tmp_path), "pretrain.epochs=2", "retrain.epochs=3", "device=cpu"]
    run(configure(*overrides, f"output_dir={tmp_path / 'a'}"))
    arrays = dict(np.load(tmp_path / "small.npz"))
    np.savez(tmp_path / "small.npz", **{**arrays, "y_test": (arrays["y_test"] + 1) % 10})
    run(configure(*overrides, f"output_dir={tmp_path / 'b'}"))
    assert_same_end(tmp_path / "a", tmp_path / "b")


def test_image_folder_and_torchvision_model(tmp_path):
    for part in ("train", "val"):
        for number in range(8):
            (folder := tmp_path / part / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.random.default_rng(number).integers(256, size=(40, 50, 3), dtype=np.uint8)).save(
                folder / f"{number}.png"
            )
    data = "data=folder", f"data.path={tmp_path}", "data.size=32", "data.workers=0"
    model = "model=torchvision", "model.name=squeezenet1_1", "pretrain.epochs=0", "retrain.epochs=1"
    accuracy = run(configure(*data, *model, f"output_dir={tmp_path / 'run'}"))["accuracy"]
    assert accuracy["exported"] == accuracy["trained"] and check_sums(tmp_path / "run/luts") == 26


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*/*.yaml")), ids=lambda p: f"{p.parent.name}={p.stem}")
def test_every_config_composes(path):
    group, required = path.parent.name, OmegaConf.missing_keys(OmegaConf.load(path))
    config = configure(f"{group}={path.stem}", *[f"{group}.{key}=somewhere" for key in required])
    if group == "model" and not required:
        target = {key: value for key, value in config.model.items() if key != "weights"}
        assert build("model", target, channels=1, classes=7)(torch.zeros(2, 1, 32, 32)).shape == (2, 7)
    if "path" not in config.multiplier:
        assert build("multiplier", config.multiplier).table.dim() == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+retrain.epoch=3", "retrain.epoch"),
        ("+quant.bits=4", "quant.*bits"),
        ("+optimizer.rate=1", "optimizer.*rate"),
        ("+data.colour=1", "data.*colour"),
        ("batch_size=many", "batch_size"),
        ("retrain.learn=nothing", "retrain.learn"),
        ("multiplier.bits=17", "multiplier.*2 to 16 bits"),
        ("convert.skip=[conv7]", "conv7"),
        ("calibration.method=guess", "calibration method"),
        ("data.path=missing.npz", "missing.npz"),
        ("device=abacus", "abacus"),
    ],
)
def test_mistakes_are_named_before_any_training(tmp_path, override, message):
    with pytest.raises(ValueError, match=message):
        quick_run(tmp_path, override)
    assert not (tmp_path / "run").exists()


def test_weight_files_are_never_unpickled(tmp_path):
    torch.save({"model": torch.nn.ReLU()}, tmp_path / "module.pt")
    with pytest.raises(ValueError, match="more than tensors"):
        quick_run(tmp_path, f"model.weights={tmp_path / 'module.pt'}")


def test_an_earlier_run_is_kept_unless_asked(tmp_path):
    quick_run(tmp_path)
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}
    with pytest.raises(ValueError, match="earlier run"):
        quick_run(tmp_path, "seed=1")
    assert {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")} == before
    quick_run(tmp_path, "seed=1", "overwrite=true")
    assert "seed: 1" in (tmp_path / "run/config.yaml").read_text()


def test_a_learned_circuit_ends_as_verilog_with_the_same_accuracy(tmp_path):
    pytest.importorskip("pyosys")
    options = (
        "multiplier=circuit",
        "multiplier.bits=5",
        "multiplier.budget=600",
        "hardware.verilog=true",
        "hardware.cost=true",
    )
    metrics = quick_run(tmp_path, *options, "retrain.epochs=2")
    (table,) = metrics["tables"].values()
    assert metrics["accuracy"]["exported"] == metrics["accuracy"]["trained"] and table["changed_entries"]
    assert table["cost"]["ratio"] < 0.85 and metrics["relative_cost"] == pytest.approx(table["cost"]["ratio"], rel=0.02)
    assert "case" not in (tmp_path / "run/luts/table_0.v").read_text()
