"""A run's folder and inputs, and mistakes on the command line."""

import csv
import signal
from unittest import mock

import numpy as np
import pytest
import torch

import amnn
from amnn.training import app, models
from amnn.training.folders import folder
from amnn.training.run import run
from tests.training.runs import assert_same_end, command, configure, small_data


def test_resuming_notices_changed_files_but_not_a_new_spelling(here):
    job = *small_data(here), "multiplier=file", "multiplier.path=m.csv", "model.weights=w.pt", "output_dir=o"
    job = *job, "resume=true", "retrain.epochs=1", "device=cpu"
    amnn.multipliers.truncated(4, 3).save("m.csv")
    torch.save(models.small_cnn(1, 10, 4).state_dict(), "w.pt")
    first = run(configure(*job))
    (here / "m.csv").write_bytes((here / "m.csv").read_bytes().replace(b"\n", b"\r\n"))
    assert run(configure(*job))["accuracy"] == first["accuracy"]
    amnn.multipliers.exact(4).save("m.csv")
    torch.save({key: 2 * value for key, value in torch.load("w.pt").items()}, "w.pt")
    arrays = dict(np.load("small.npz"))
    np.savez("small.npz", **{**arrays, "y_train": arrays["y_train"][::-1]})
    with pytest.raises(ValueError, match="files of data and multiplier and model.weights have changed"):
        run(configure(*job))


def test_a_run_keeps_the_inputs_that_it_writes_over(here):
    command("output_dir=o", "multiplier.bits=4", "multiplier.columns=2")
    before = {name: (here / "o" / name).read_bytes() for name in ("best.pt", "luts/table_0.npz")}
    job = "model.weights=o/best.pt", "multiplier=file", "multiplier.path=o/luts/table_0.npz", "overwrite=true"
    command(*job, "output_dir=elsewhere")
    with mock.patch("amnn.training.signals.received", return_value=15), pytest.raises(SystemExit):
        command(*job, "output_dir=o")
    for _ in range(2):
        command(*job, "output_dir=o", "resume=true")
    assert_same_end(here / "o", here / "elsewhere")
    assert {name: (here / "o/inputs" / name).read_bytes() for name in before} == before


@pytest.mark.parametrize("flag", ["overwrite=true", "resume=true"])
def test_two_runs_cannot_share_a_folder(flag, here):
    with folder.locked(here / "o"), pytest.raises(SystemExit, match="another run is using o"):
        command("output_dir=o", flag)
    assert not list((here / "o").glob("[!.]*"))


def test_sigterm_ends_an_export_and_leaves_nothing_partial(here):
    def killed(*_, **__):
        signal.raise_signal(signal.SIGTERM)

    with mock.patch("numpy.savez_compressed", killed), pytest.raises(SystemExit, match="143"):
        command("output_dir=o")
    assert not list((here / "o").rglob("*partial*")) and not (here / "o/metrics.json").exists()
    (here / "o/luts/.partial-abcd1234/layers").mkdir(parents=True)  # as SIGKILL leaves it
    command("output_dir=o", "resume=true")
    assert not list((here / "o").rglob("*partial*")) and (here / "o/luts/manifest.json").exists()


@pytest.mark.parametrize("name", ["1.10", "007", "1e3", "1_000", "TRUE"])
def test_a_name_keeps_its_spelling(name, here):
    with mock.patch.object(app, "run") as work:
        command(f"output_dir={name}", f"model.weights={name}")
    assert work.call_args[0][0].output_dir == work.call_args[0][0].model["weights"] == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"seed: 3", "@package _global_"),
        (b"---\n# @package _global_\nseed: 3", "@package _global_"),
        (b"# @package _global_\nretrain:\n\tepochs: 1", r"(?s)mine.yaml.*line 3"),
        (b"# @package _global_\nseed: 1\nseed: 2", "duplicate key seed"),
        (b"# @package _global_\nretrain: 3", "retrain"),
        (b"# @package _global_\nseed: ${", "seed"),
        (b"# @package _global_\n# \xb5m\nseed: 1", "utf-8"),
    ],
)
def test_a_mistake_in_a_yaml_file_gets_a_message(text, message, here):
    (here / "experiment").mkdir()
    (here / "experiment/mine.yaml").write_bytes(text)
    with pytest.raises(SystemExit, match=message):
        command("experiment=mine", "--config-dir", str(here))


def test_screening_searches_subfolders_and_keeps_names_as_text(here, capsys):
    torch.save(models.small_cnn(1, 10, 4).state_dict(), "w.pt")
    for name in ("=1+1.csv", "deeper/layer.npy", "again/=1+1.csv"):
        amnn.multipliers.exact(4).save(f"t/{name}")
    (here / "t/README.txt").write_text("My multipliers")
    (here / "t/._a.csv").write_bytes(b"\0\5")
    (here / "t/power.csv").write_text("name,power\nlayer.npy,2\nother,1\n")
    job = "model.weights=w.pt", "screen.multipliers=t", "screen.sensitivity=true", "hardware.power=t/power.csv"
    command(*job, "output_dir=t/o", main=app.screen_main)
    warnings = capsys.readouterr().err
    assert "warning: skipped 1" in warnings and "README.txt" in warnings and "['other'] match no" in warnings
    rows = list(csv.DictReader((here / "t/o/screen.csv").read_text().splitlines()))
    assert [(row["name"], row["cost"], row["mae"]) for row in rows] == [("'=1+1", "", "0.0"), ("layer", "2.0", "0.0")]
    assert (here / "t/o/sensitivity.csv").read_text().splitlines()[1].startswith("features.0,")
